"""The autoencoder that compresses SimpleRec's features."""

import itertools
from typing import cast

import torch
from torch.nn import LeakyReLU, Linear, Sequential


class Autoencoder(torch.nn.Module):
    """Two mirrored perceptrons, with LeakyReLU after every layer but the decoder's last.

    Args:
        hidden_dim: The width of the hidden layers. 0 makes both parts linear maps.
        code_dim: The width of the encoder's output.
        has_decoder: Without a reconstruction loss, the decoder would be unused parameters.
    """

    def __init__(self, hidden_dim: int, code_dim: int, has_decoder: bool) -> None:
        super().__init__()
        widths = [1, hidden_dim, code_dim] if hidden_dim else [1, code_dim]
        encoder = _create_layers(widths)
        self.encoder = Sequential(*(encoder if hidden_dim else encoder[:-1]))
        self.decoder = Sequential(*(_create_layers(widths[::-1])[:-1] if has_decoder else ()))

    def resize_input(self, num_channels: int) -> None:
        """Reinitialise the outer layers for `num_channels` feature columns."""
        resize_linear(cast(Linear, self.encoder[0]), in_features=num_channels)
        if len(self.decoder):
            resize_linear(cast(Linear, self.decoder[-1]), out_features=num_channels)


def _create_layers(widths: list[int]) -> list[torch.nn.Module]:
    return [layer for size in itertools.pairwise(widths) for layer in (Linear(*size), LeakyReLU())]


def resize_linear(linear: Linear, in_features: int = 0, out_features: int = 0) -> None:
    """Reinitialise `linear` at a new size, where 0 keeps a size. Optimizers of it stay valid."""
    linear.in_features = in_features or linear.in_features
    linear.out_features = out_features or linear.out_features
    weight = torch.empty(linear.out_features, linear.in_features)
    linear.weight.data = torch.nn.init.xavier_uniform_(weight).to(linear.weight)
    linear.bias.data = linear.bias.new_zeros(linear.out_features)
