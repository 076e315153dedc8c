import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pyg_kgrec.nn import RelationalGraph, paths
from pyg_kgrec.nn.paths import PathSearch, ScoredPath, merge_paths


@given(seed=st.integers(0, 1000), length=st.integers(1, 3))
def test_the_search_finds_the_strongest_simple_paths(seed, length):
    generator = torch.Generator().manual_seed(seed)
    edge_index = torch.randint(7, (2, 24), generator=generator)
    weights, start_weights = torch.randn(24, generator=generator), torch.tensor([1.0, -2.0])
    source, target = edge_index.tolist()

    def compute_strength(edges):
        return float(start_weights[source[edges[0]]].mul(weights[list(edges)].prod()).abs())

    expected = [
        compute_strength(edges)
        for edges in itertools.product(range(24), repeat=length)
        if source[edges[0]] < 2
        and target[edges[-1]] == 6
        and all(target[left] == source[right] for left, right in itertools.pairwise(edges))
        and len({6, *(source[edge] for edge in edges)}) == length + 1
    ]
    search = PathSearch(RelationalGraph(edge_index, num_nodes=7), weights)
    found = search.find_paths(torch.arange(2), start_weights, 6, length, 5).tolist()
    assert sorted(map(compute_strength, found)) == pytest.approx(sorted(expected)[-5:])


def test_a_path_through_a_hub_is_found_without_expanding_the_hub(monkeypatch):
    monkeypatch.setattr(paths, "MAX_EXPANDED_EDGES", 8)
    edges = torch.stack([torch.arange(1, 1000), torch.zeros(999, dtype=torch.long)])
    graph = RelationalGraph(torch.cat([edges, edges.flip(0)], dim=1))
    search = PathSearch(graph, graph.normalization)
    found = search.find_paths(torch.tensor([500]), torch.ones(1), 900, 2, 3)
    assert search.target[found].tolist() == [[0, 900]]


def test_equal_paths_are_summed_and_negative_ones_dropped():
    first, second, third = (ScoredPath((node, 9), (0, -1), 2.0) for node in range(3))
    merged = merge_paths([first, second, second, third._replace(contribution=-1.0)], 5)
    assert merged == [second._replace(contribution=4.0), first]
