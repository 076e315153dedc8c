"""A layer's aggregation as one operator that `torch.compile` does not trace.

Tracing the cache lookup would recompile for every graph. The operator runs the eager kernel, and
its backward pass repeats the aggregation, as activation checkpointing does.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_layers: weakref.WeakValueDictionary[int, torch.nn.Module] = weakref.WeakValueDictionary()
_TAGS = (torch.Tag.cudagraph_unsafe,)


def create_layer_handle(layer: torch.nn.Module) -> Tensor:
    """Identify `layer` by a tensor, on whose value compiled code does not specialise."""
    _layers[id(layer)] = layer
    with torch.inference_mode(False):
        return torch.tensor(id(layer), device="cpu")


class _Aggregation(torch.nn.Module):
    """Exposes `aggregate_tensors` to `functional_call`, without the layer's forward hooks."""

    def __init__(self, handle: Tensor) -> None:
        super().__init__()
        self.layer: Any = _layers[int(handle)]

    def forward(self, *arguments: Tensor | None) -> Tensor:
        return self.layer.aggregate_tensors(*arguments)


def _run_layer(
    handle: Tensor, inputs: Sequence[Tensor | None], constants: Sequence[Tensor | None]
) -> Tensor:
    module = _Aggregation(handle)
    x, edge_weight, *parameters = inputs
    names = (name for name, _ in module.named_parameters())
    state: dict[str, Any] = dict(zip(names, parameters, strict=True))
    return torch.func.functional_call(module, state, (x, edge_weight, *constants))


@torch.library.custom_op("pyg_kgrec::aggregate", mutates_args=(), tags=_TAGS)
def aggregate_opaquely(
    handle: Tensor,
    x: Tensor,
    edge_weight: Tensor | None,
    parameters: list[Tensor],
    edge_index: Tensor,
    edge_type: Tensor,
    edge_mask: Tensor | None,
) -> Tensor:
    """Return `aggregate_tensors` of the layer behind `handle`, evaluated with `parameters`."""
    constants = (edge_index, edge_type, edge_mask)
    return _run_layer(handle, [x, edge_weight, *parameters], constants).contiguous()


@torch.library.custom_op("pyg_kgrec::aggregate_backward", mutates_args=(), tags=_TAGS)
def _compute_gradients(
    handle: Tensor,
    grad: Tensor,
    inputs: list[Tensor | None],
    constants: list[Tensor | None],
    gradient_indices: list[int],
) -> list[Tensor]:
    # Leaving inference mode also restores autograd, which is disabled inside an operator.
    with torch.inference_mode(False), torch.enable_grad():
        copies: list[Any] = [None if tensor is None else tensor.detach() for tensor in inputs]
        leaves = [copies[index].requires_grad_() for index in gradient_indices]
        out = _run_layer(handle, copies, constants)
        if not out.requires_grad:
            return [leaf.new_zeros(leaf.shape) for leaf in leaves]
        gradients = torch.autograd.grad(out, leaves, grad, materialize_grads=True)
    return [tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in gradients]


@aggregate_opaquely.register_fake
def _create_fake_output(handle: Tensor, x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


@_compute_gradients.register_fake
def _create_fake_gradients(
    handle: Tensor, grad: Tensor, inputs: Any, constants: Any, gradient_indices: list[int]
) -> list[Tensor]:
    return [inputs[index].new_empty(inputs[index].shape) for index in gradient_indices]


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    handle, x, edge_weight, parameters, *constants = inputs
    ctx.save_for_backward(handle, *constants, x, edge_weight, *parameters)


def _run_backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    handle, edge_index, edge_type, edge_mask, *inputs = ctx.saved_tensors
    _, needs_x, needs_weight, needs_parameters, *_ = ctx.needs_input_grad
    is_needed = [needs_x, needs_weight, *needs_parameters]
    indices = [index for index, value in enumerate(is_needed) if value]
    constants = [edge_index, edge_type, edge_mask]
    gradients = iter(_compute_gradients(handle, grad, inputs, constants, indices))
    x_grad, weight_grad, *parameter_grads = (next(gradients) if v else None for v in is_needed)
    return None, x_grad, weight_grad, parameter_grads, None, None, None


aggregate_opaquely.register_autograd(_run_backward, setup_context=_save_inputs)
