import pytest
import torch
from torch_geometric.nn import LightGCN as PygLightGCN

from pyg_kgrec.nn import LightGCN, LightKG, UserQueries
from tests.graphs import create_random_graph


def test_lightgcn_equals_pyg_in_a_custom_loop():
    graph = create_random_graph()
    edge_index = graph.without_kg.edge_index
    options = {"embedding_dim": 8, "num_layers": 3}
    model = LightGCN(
        graph.sizes, similarity="dot", user_table_scale=1.0, initial_std=1.0, **options
    )
    reference = PygLightGCN(len(model.embedding), **options)
    reference.embedding.weight.data.copy_(model.embedding)
    losses = []
    for module in (model.eval(), reference):
        scores = module(edge_index, edge_index[:, :20])
        losses.append(module.recommendation_loss(*scores.chunk(2), edge_index[0, :5]))
    torch.testing.assert_close(model.get_embedding(edge_index), reference.get_embedding(edge_index))
    torch.testing.assert_close(*losses)


def test_lightkg_is_the_mean_of_its_layers():
    graph = create_random_graph()
    model = LightKG(graph.sizes, num_layers=2, similarity="dot", user_table_scale=1.0).eval()
    torch.nn.init.normal_(model.conv.weight)
    first = model.conv(model.embedding, graph.edge_index, graph.edge_type)
    second = model.conv(first, graph.edge_index, graph.edge_type)
    expected = (model.embedding + first + second)[
        : graph.sizes.num_users + graph.sizes.num_items
    ] / 3
    torch.testing.assert_close(model.get_embedding(graph.edge_index, graph.edge_type), expected)


@pytest.mark.parametrize("model_class", [LightGCN, LightKG])
@pytest.mark.parametrize("similarity", ["dot", "cosine"])
def test_new_user_scores_like_a_known_user_with_that_history(model_class, similarity):
    graph = create_random_graph()
    model = model_class(graph.sizes, similarity=similarity, user_table_scale=0.0, initial_std=1.0)
    encoding = model.eval().encode_graph(graph)
    has_no_triple = ~torch.isin(graph.user_queries.user_index, graph.triples[0])
    known = graph.user_queries.select_queries(has_no_triple.nonzero().flatten())
    new = UserQueries(known.user_index * 0 - 1, known.history_pointer, known.history_item_index)
    scores = (model.score_items(encoding, queries) for queries in (new, known))
    torch.testing.assert_close(*scores, rtol=1e-4, atol=1e-4)
