"""Row normalisation with a fused backward pass."""

from typing import Any

import torch
from torch import Tensor


def normalize_rows(x: Tensor, length: float = 1.0, offset: float = 0.0) -> Tensor:
    """Return `length * row / sqrt(|row|^2 + offset^2)`. A zero row stays zero."""
    return _NormalizeRows.apply(x, length, offset)


class _NormalizeRows(torch.autograd.Function):
    """Autograd's own backward pass makes three times as many passes over `x`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, length: float, offset: float) -> Tensor:
        square = torch.linalg.vector_norm(x, dim=1, keepdim=True).square_().add_(offset**2)
        scale = square.rsqrt().mul_(length).masked_fill_(square < 1e-24, 0)
        out = x * scale
        ctx.save_for_backward(out, scale)
        ctx.length = length
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        out, scale = ctx.saved_tensors
        buffer = grad * out
        projection = buffer.sum(1, keepdim=True)
        torch.addcmul(grad, out, projection, value=-1 / ctx.length**2, out=buffer)
        return buffer.mul_(scale), None, None
