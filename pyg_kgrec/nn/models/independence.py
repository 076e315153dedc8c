"""KGIN's losses that keep the rows of a small matrix independent of each other."""

import torch
import torch.nn.functional as F
from torch import Tensor

INDEPENDENCE_LOSSES = ("cosine", "distance_correlation", "mutual_information")
EPSILON = 1e-8  # Keeps the gradients of square roots finite.


def compute_independence_loss(rows: Tensor, kind: str, temperature: float) -> Tensor:
    """Return one of `INDEPENDENCE_LOSSES` for [num_intents, size] rows.

    `cosine` sums the squared cosines of all pairs, and `distance_correlation` their distance
    correlations. `mutual_information` is InfoNCE at `temperature`, with each row its own positive.
    """
    if kind == "distance_correlation":
        return _compute_distance_correlations(rows).triu(1).sum()
    unit_rows = F.normalize(rows, dim=1)
    cosines = unit_rows @ unit_rows.t()
    if kind == "cosine":
        return cosines.square().triu(1).sum()
    return -torch.log_softmax(cosines / temperature, dim=1).diagonal().sum()


def _compute_distance_correlations(rows: Tensor) -> Tensor:
    distance = (rows.unsqueeze(1) - rows.unsqueeze(2)).abs()
    distance = distance - distance.mean(1, keepdim=True)
    centered = (distance - distance.mean(2, keepdim=True)).flatten(1)
    covariance = ((centered @ centered.t() / centered.size(1)).clamp(min=0) + EPSILON).sqrt()
    scale = covariance.diagonal().rsqrt()
    return covariance * scale * scale.unsqueeze(1)
