"""`HeteroKGConv`, and sampled batches with `AddEdgeNormalization`."""

import pytest
import torch
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader import DataLoader, NeighborLoader
from torch_geometric.transforms import ToUndirected
from torch_geometric.typing import WITH_PYG_LIB, WITH_TORCH_SPARSE

from pyg_kgrec.data.synthetic import generate_demo_dataset
from pyg_kgrec.errors import InputError
from pyg_kgrec.nn import AddEdgeNormalization, HeteroKGConv, LightKGConv
from tests.nn.conv.helper import generate_edges, generate_features

requires_sampler = pytest.mark.skipif(
    not (WITH_PYG_LIB or WITH_TORCH_SPARSE), reason="NeighborLoader needs the sparse extra"
)
NODE_SLICES = {"reader": slice(0, 5), "book.v2": slice(5, 12)}
EDGE_TYPES = [
    ("reader", "http://example.org/ns#reads", "book.v2"),
    ("book.v2", "read__by", "reader"),
    ("book.v2", "cites / quotes", "book.v2"),
    ("reader", "follows", "reader"),
]


def create_graph():
    """Return `x_dict`, `edge_index_dict`, and the same graph's `x`, `edge_index`, `edge_type`."""
    x, (edge_index, _) = generate_features(), generate_edges()
    edge_type, edge_index_dict = torch.empty_like(edge_index[0]), {}
    for relation, key in reversed(list(enumerate(EDGE_TYPES))):
        bounds = torch.tensor(
            [[NODE_SLICES[name].start, NODE_SLICES[name].stop] for name in key[::2]]
        )
        is_selected = ((edge_index >= bounds[:, :1]) & (edge_index < bounds[:, 1:])).all(0)
        edge_type[is_selected] = relation
        edge_index_dict[key] = edge_index[:, is_selected] - bounds[:, :1]
    x_dict = {name: x[rows] for name, rows in reversed(NODE_SLICES.items())}
    return x_dict, edge_index_dict, (x, edge_index, edge_type)


def wrap_layer(conv):
    return HeteroKGConv(conv, (list(NODE_SLICES), EDGE_TYPES))


def test_output_equals_flat_equation(case):
    conv, (x_dict, edge_index_dict, flat) = case.create_layer(), create_graph()
    out = wrap_layer(conv)(x_dict, edge_index_dict)
    case.check_output(torch.cat([out[name] for name in NODE_SLICES]), conv, *flat)


def test_edge_types_may_be_absent(case):
    conv, (x_dict, edge_index_dict, (x, edge_index, edge_type)) = (
        case.create_layer(),
        create_graph(),
    )
    for relations in ([2], []):
        subset = {EDGE_TYPES[index]: edge_index_dict[EDGE_TYPES[index]] for index in relations}
        out = wrap_layer(conv)(x_dict, subset)
        is_kept = torch.isin(edge_type, torch.tensor(relations))
        out = torch.cat([out[name] for name in NODE_SLICES])
        case.check_output(out, conv, x, edge_index[:, is_kept], edge_type[is_kept])


def test_compile_has_no_graph_break():
    conv, (x_dict, edge_index_dict, _) = wrap_layer(LightKGConv(4).double()), create_graph()
    x_dict = {name: x.detach() for name, x in x_dict.items()}
    compiled = torch.compile(conv, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(x_dict, edge_index_dict), conv(x_dict, edge_index_dict))
    with pytest.raises(InputError, match="edge_index must be in"):
        compiled({**x_dict, "book.v2": x_dict["book.v2"][:3]}, edge_index_dict)


def test_invalid_input_names_the_type():
    conv, (x_dict, edge_index_dict, _) = wrap_layer(LightKGConv(4)), create_graph()
    for arguments, message in [
        ((x_dict, {("reader", "owns", "book.v2"): torch.zeros(2, 1)}), "owns.* not in metadata"),
        (({"reader": x_dict["reader"]}, edge_index_dict), "lacks a node type"),
        (({**x_dict, "reader": torch.zeros(5, 2)}, edge_index_dict), "same channels"),
        ((x_dict, {EDGE_TYPES[2]: torch.tensor([[0], [7]])}), "cites.* 7 target nodes"),
        ((x_dict, {EDGE_TYPES[2]: torch.tensor([0, 1])}), r"cites.* \[2, num_edges\]"),
        ((x_dict, edge_index_dict, {}), "edge_weight_dict must have"),
    ]:
        with pytest.raises(InputError, match=message):
            conv(*arguments)
    with pytest.raises(InputError, match="num_relations=3"):
        wrap_layer(LightKGConv(3))


@requires_sampler
def test_neighbor_loader_batch_equals_full_graph(case):
    conv, x = case.create_layer(torch.float32), generate_features(dtype=torch.float32).detach()
    edge_index, edge_type = generate_edges()
    data = AddEdgeNormalization()(Data(x=x, edge_index=edge_index, edge_type=edge_type))
    expected = conv(x, edge_index, edge_type)
    for batch in NeighborLoader(data, [-1], batch_size=3):
        # The other layers normalise over a target's edges, all of which the batch holds.
        weight = batch.edge_weight if isinstance(conv, LightKGConv) else None
        out = conv(batch.x, batch.edge_index, batch.edge_type, weight)
        torch.testing.assert_close(out[:3], expected[batch.n_id[:3]])


def create_undirected_dataset():
    data = ToUndirected()(generate_demo_dataset(num_users=12, num_authors=3))
    for store in data.node_stores:
        store.x = generate_features(store.num_nodes, torch.float32).detach()
    return data


@requires_sampler
def test_neighbor_loader_batch_of_dataset_equals_full_graph():
    data = create_undirected_dataset()
    conv = HeteroKGConv(LightKGConv(len(data.edge_types)), data.metadata())
    expected = conv(data.x_dict, data.edge_index_dict)["item"]
    for store in data.node_stores:
        del store.external_id
    loader = NeighborLoader(AddEdgeNormalization()(data), [-1], input_nodes="item", batch_size=8)
    for batch in loader:
        index = batch["item"].n_id
        out = conv(batch.x_dict, batch.edge_index_dict, batch.edge_weight_dict)
        torch.testing.assert_close(out["item"][:8], expected[index[:8]])


def test_dataset_passes_through_data_loader():
    data = create_undirected_dataset()
    conv = HeteroKGConv(LightKGConv(len(data.edge_types)), data.metadata())
    (batch,) = DataLoader([data, data], batch_size=2)
    expected = conv(data.x_dict, data.edge_index_dict)["user"].repeat(2, 1)
    torch.testing.assert_close(conv(batch.x_dict, batch.edge_index_dict)["user"], expected)


def test_transform_keeps_its_input_and_accepts_no_edges():
    data = Data(edge_index=torch.tensor([[0, 0, 0, 1], [1, 1, 2, 2]]), num_nodes=4)
    weight = AddEdgeNormalization("norm")(data).norm
    torch.testing.assert_close(weight, torch.tensor([2.0, 2.0, 4.0, 2.0]).rsqrt())
    assert "norm" not in data
    assert AddEdgeNormalization()(HeteroData()).edge_types == []
