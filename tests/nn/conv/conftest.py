from dataclasses import dataclass

import pytest
import torch

from tests.nn.conv import helper
from tests.nn.conv.helper import CASES


@dataclass
class LayerCase:
    name: str
    is_fused: bool

    def create_layer(self, dtype=torch.float64, **kwargs):
        conv = CASES[self.name][0](helper.CHANNELS, helper.NUM_RELATIONS, **kwargs).to(dtype)
        conv.min_fused_elements = 0
        if not self.is_fused:
            conv.register_message_forward_hook(lambda *arguments: None)
        generator = torch.Generator().manual_seed(0)
        for parameter in conv.parameters():
            parameter.data.uniform_(-0.7, 0.7, generator=generator)
        return conv

    def compute_expected(self, conv, x, edge_index, edge_type):
        return CASES[self.name][1](conv, x, helper.count_edges(edge_index, edge_type, x))

    def check_output(self, out, conv, x, edge_index, edge_type):
        expected = self.compute_expected(conv, x, edge_index, edge_type)
        helper.assert_equal_outputs(out, expected, [x, *conv.parameters()])


@pytest.fixture(params=CASES)
def fused_case(request):
    return LayerCase(request.param, True)


@pytest.fixture(params=[True, False], ids=["fused", "propagate"])
def case(request, fused_case):
    """Every layer, on each of its two aggregation paths."""
    return LayerCase(fused_case.name, request.param)
