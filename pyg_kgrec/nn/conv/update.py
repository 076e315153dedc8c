"""The learned aggregators that combine a node with its neighbourhood."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pyg_kgrec.errors import InputError, describe_unknown_name

AGGREGATORS = ("bi-interaction", "gcn", "graphsage")


class NodeUpdate(torch.nn.Module):
    """Maps a node's features `x` and its aggregated messages `n` to its output.

    - `gcn`: `LeakyReLU(W (x + n))`
    - `graphsage`: `LeakyReLU(W [x ; n])`
    - `bi-interaction`: `LeakyReLU(W (x + n)) + LeakyReLU(W' (x * n))`
    """

    def __init__(self, aggregator: str, in_channels: int, out_channels: int) -> None:
        super().__init__()
        if aggregator not in AGGREGATORS:
            raise InputError(describe_unknown_name("aggregator", aggregator, AGGREGATORS))
        self.aggregator = aggregator
        width = 2 * in_channels if aggregator == "graphsage" else in_channels
        self.linear = torch.nn.Linear(width, out_channels)
        has_product = aggregator == "bi-interaction"
        self.product_linear = torch.nn.Linear(width, out_channels) if has_product else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for linear in (self.linear, self.product_linear):
            if linear is not None:
                torch.nn.init.xavier_uniform_(linear.weight)
                torch.nn.init.zeros_(linear.bias)

    def forward(self, x: Tensor, aggregated: Tensor) -> Tensor:
        if self.aggregator == "graphsage":
            return F.leaky_relu(self.linear(torch.cat([x, aggregated], dim=1)))
        out = F.leaky_relu(self.linear(x + aggregated))
        if self.product_linear is not None:
            out = out + F.leaky_relu(self.product_linear(x * aggregated))
        return out
