"""Dropout for large embedding tables."""

import torch
import torch.nn.functional as F
from torch import Tensor

NUM_OFFSETS = 2**16


class TableDropout(torch.nn.Module):
    """Dropout whose CPU mask is a window, at a random offset, into one stored Bernoulli sequence.

    Each mask has the distribution of `torch.nn.Dropout`'s. Drawing a new one on a CPU takes longer
    than the rest of a training step.
    """

    def __init__(self, probability: float) -> None:
        super().__init__()
        self.probability = probability
        self._sequence = torch.empty(0)

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.probability == 0:
            return x
        if not x.is_cpu:
            return F.dropout(x, self.probability)
        length = x.numel() + NUM_OFFSETS
        if self._sequence.numel() < length:
            # A fixed seed lets a resumed run see the same sequence.
            draws = torch.rand(length, generator=torch.Generator().manual_seed(0))
            self._sequence = draws.ge_(self.probability).div_(1 - self.probability)
        offset = int(torch.randint(NUM_OFFSETS, ()))
        return x * self._sequence[offset : offset + x.numel()].view(x.shape).to(x.dtype)
