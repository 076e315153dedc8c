"""Optimizer steps, replayed as CUDA graphs where possible, and weight averaging."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from pyg_kgrec.nn.models.base import Batch, Shard, TrainingPhase
from pyg_kgrec.training.distributed import sum_across_processes

# Eager steps build the lazy layouts and Adam's state before a capture.
WARMUP_STEPS = 2


class _CapturedStep(NamedTuple):
    graph: torch.cuda.CUDAGraph
    batch: Batch
    loss: Tensor


class PhaseOptimizer:
    """Runs the optimizer steps of one training phase."""

    def __init__(self, phase: TrainingPhase, device: torch.device, shard: Shard) -> None:
        self.phase, self.device, self.shard = phase, device, shard
        self.is_captured = phase.is_capturable and device.type == "cuda" and shard.count == 1
        self.optimizer = torch.optim.Adam(
            phase.parameter_groups, fused=True, capturable=self.is_captured
        )
        self.parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
        self._step_counts: Counter[tuple[torch.Size, ...]] = Counter()
        self._captured_steps: dict[tuple[torch.Size, ...], _CapturedStep] = {}

    def run_step(self, batch: Batch) -> Tensor:
        """Update the parameters, and return this process's part of the loss."""
        if not self.is_captured:
            return self._run_eager_step(batch)
        shapes = tuple(tensor.shape for tensor in batch)
        self._step_counts[shapes] += 1
        if self._step_counts[shapes] <= WARMUP_STEPS:
            return self._run_eager_step(batch)
        if shapes not in self._captured_steps:
            graph, static_batch = torch.cuda.CUDAGraph(), tuple(tensor.clone() for tensor in batch)
            with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
                loss = self._run_eager_step(static_batch)
            self._captured_steps[shapes] = _CapturedStep(graph, static_batch, loss)
        step = self._captured_steps[shapes]
        torch._foreach_copy_(step.batch, batch)
        step.graph.replay()
        return step.loss

    def _run_eager_step(self, batch: Batch) -> Tensor:
        loss = self.phase.compute_loss(batch, self.shard)
        loss.backward(
            inputs=[parameter for parameter in self.parameters if parameter.requires_grad]
        )
        for parameter in self.parameters:
            if parameter.grad is not None:
                sum_across_processes(parameter.grad, self.shard)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()


@contextmanager
def use_capture_stream(device: torch.device) -> Iterator[None]:
    """On CUDA, run on a side stream of `device`: the default stream cannot be captured."""
    if device.type != "cuda":
        yield
        return
    outer_stream, stream = torch.cuda.current_stream(device), torch.cuda.Stream(device)
    stream.wait_stream(outer_stream)
    try:
        with torch.cuda.device(device), torch.cuda.stream(stream):
            yield
    finally:
        outer_stream.wait_stream(stream)


class WeightAverage:
    """A bias-corrected exponential moving average of parameters. `decay` 0 disables it."""

    def __init__(self, parameters: Iterable[Tensor], decay: float) -> None:
        self.decay = decay
        self.parameters = list(parameters) if decay > 0 else []
        self.averages = [parameter.detach().clone() for parameter in self.parameters]
        self.step_count = 0

    @torch.no_grad()
    def update_averages(self) -> None:
        self.step_count += 1
        if self.parameters:
            weight = (1 - self.decay) / (1 - self.decay**self.step_count)
            torch._foreach_lerp_(self.averages, self.parameters, weight)

    @contextmanager
    def apply_averages(self) -> Iterator[None]:
        """Give the parameters their averaged values for the duration of the block."""
        originals = [parameter.data for parameter in self.parameters]
        for parameter, average in zip(self.parameters, self.averages, strict=True):
            parameter.data = average
        try:
            yield
        finally:
            for parameter, original in zip(self.parameters, originals, strict=True):
                parameter.data = original
