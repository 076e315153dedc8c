import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from pyg_kgrec.nn import RelationalGraph
from pyg_kgrec.nn.sparse import SparseMatrix, SparsePattern, compute_sort_order
from tests.graphs import DEVICES, create_random_graph


def draw_normal(generator, device, *shape):
    values = torch.randn(shape, dtype=torch.float64, generator=generator)
    return values.to(device).requires_grad_()


def assert_equal_with_gradients(actual, expected, inputs):
    torch.testing.assert_close(actual, expected)
    gradients = (torch.autograd.grad(out.sin().sum(), inputs) for out in (actual, expected))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("device", DEVICES)
@given(st.integers(1, 7), st.integers(1, 7), st.integers(0, 40), st.booleans())
def test_products_equal_the_dense_ones(device, num_rows, num_columns, num_entries, transpose):
    generator = torch.Generator().manual_seed(num_entries)
    shape = (num_rows, num_columns)
    row, column = (torch.randint(n, (num_entries,), generator=generator).to(device) for n in shape)
    values = draw_normal(generator, device, num_entries)
    left, right = (draw_normal(generator, device, size, 3) for size in shape)
    pattern = SparsePattern(row, column, shape)

    dense = values.new_zeros(shape).index_put((row, column), values, accumulate=True)
    x, dense = (left, dense.t()) if transpose else (right, dense)
    actual = SparseMatrix(pattern, values).multiply(x, transpose)
    assert_equal_with_gradients(actual, dense @ x, (values, x))
    expected = (left @ right.t())[row, column]
    assert_equal_with_gradients(pattern.sample_products(left, right), expected, (left, right))


def test_second_derivatives_are_exact():
    generator = torch.Generator().manual_seed(0)
    pattern = SparsePattern(*torch.randint(4, (2, 9), generator=generator), (4, 4))
    inputs = (draw_normal(generator, "cpu", 9), draw_normal(generator, "cpu", 4, 2))
    assert torch.autograd.gradgradcheck(lambda v, x: SparseMatrix(pattern, v) @ x, inputs)


@given(st.lists(st.integers(0, 5)))
def test_sort_order_is_stable(keys):
    keys = torch.tensor(keys, dtype=torch.long)
    assert torch.equal(compute_sort_order(keys, 6), keys.argsort(stable=True))


class AllocationRecorder(TorchDispatchMode):
    max_elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for tensor in result if isinstance(result, tuple) else [result]:
            if isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided:
                self.max_elements = max(self.max_elements, tensor.numel())
        return result


@pytest.mark.parametrize("num_relations", [2, 500])
def test_propagation_allocates_no_matrix_per_edge(num_relations):
    generator = torch.Generator().manual_seed(0)
    edge_index = torch.randint(100, (2, 4000), generator=generator)
    graph = RelationalGraph(edge_index, torch.arange(4000) % num_relations)
    weight, x = torch.ones(num_relations, requires_grad=True), torch.ones(100, 64).requires_grad_()
    with AllocationRecorder() as recorder:
        graph.create_propagation(weight)(x).sum().backward()
    assert recorder.max_elements <= 4000 * 64 // 4


@pytest.mark.parametrize("device", DEVICES)
@given(st.integers(0, 1000))
def test_masked_view_equals_the_graph_without_those_rows(device, seed):
    graph = create_random_graph(device, seed=seed)
    generator = torch.Generator().manual_seed(seed)
    mask = torch.randint(2, (graph.sizes.num_interactions,), generator=generator).to(device)
    view = graph.mask_interactions(mask.float())
    rebuilt = RelationalGraph(view.edge_index, view.edge_type, graph.sizes.num_nodes)
    assert rebuilt.num_edges == graph.sizes.num_edges - 2 * int((mask == 0).sum())

    x = torch.randn(graph.sizes.num_nodes, 4, generator=generator).to(device)
    weight = torch.randn(graph.sizes.num_directed_relations, generator=generator).to(device)
    torch.testing.assert_close(view.relational_graph.degrees, rebuilt.degrees)
    torch.testing.assert_close(
        view.relational_graph.create_propagation(weight)(x), rebuilt.create_propagation(weight)(x)
    )
    expected_popularity = graph.interactions[1, mask == 1].bincount(minlength=graph.sizes.num_items)
    assert torch.equal(view.item_popularity, expected_popularity.float())


def test_unevenly_filled_rows_give_the_same_product_on_several_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    generator = torch.Generator().manual_seed(0)
    row = (torch.rand(2**18, generator=generator) ** 4 * 90).long()
    column = torch.randint(50, row.shape, generator=generator)
    values, x = draw_normal(generator, "cpu", len(row)), draw_normal(generator, "cpu", 50, 3)
    dense = values.new_zeros(100, 50).index_put((row, column), values, accumulate=True)
    torch.testing.assert_close(
        SparseMatrix(SparsePattern(row, column, (100, 50)), values) @ x, dense @ x
    )
