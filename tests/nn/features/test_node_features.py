from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from pyg_kgrec.data.synthetic import generate_demo_dataset, generate_power_law_dataset
from pyg_kgrec.errors import DataWarning, InputError
from pyg_kgrec.nn import CollaborativeGraph
from pyg_kgrec.nn.features import node_features
from pyg_kgrec.nn.features.node_features import (
    FeatureOptions,
    NodeFeatures,
    compute_degree_features,
    standardize_columns,
)
from pyg_kgrec.nn.features.spectral import compute_singular_vectors
from pyg_kgrec.nn.sparse import SparseMatrix, SparsePattern

OPTIONS = FeatureOptions(
    use_kg=True,
    use_x=True,
    text_model=None,
    kg_features="spectral",
    kg_feature_dim=16,
    num_factors=8,
)


def fit_features(data, **options):
    graph = CollaborativeGraph.from_hetero_data(data)
    features = NodeFeatures(replace(OPTIONS, **options))
    features.fit_graph(graph, torch.Generator().manual_seed(0))
    return features, graph


@given(arrays(np.int8, st.tuples(st.integers(1, 8), st.integers(1, 8)), elements=st.integers(0, 1)))
def test_singular_vectors_span_the_dense_row_space(array):
    dense = torch.from_numpy(array).float()
    row, column = dense.nonzero().t()
    matrix = SparseMatrix(SparsePattern(row, column, array.shape), torch.ones(len(row)))
    vectors = compute_singular_vectors(matrix, 10, torch.Generator().manual_seed(0))
    expected = F.pad(torch.linalg.svdvals(dense), (0, 10 - min(array.shape)))
    torch.testing.assert_close((dense @ vectors).norm(dim=0), expected, atol=1e-3, rtol=0)
    assert vectors.any(0).sum() == torch.linalg.matrix_rank(dense)


@pytest.mark.parametrize("kg_features", ["spectral", "complex"])
def test_kg_features_are_closer_for_books_of_one_author(kg_features):
    data = generate_demo_dataset(num_users=40, num_authors=8)
    global_state = torch.get_rng_state()
    features, graph = fit_features(data, kg_features=kg_features)
    assert torch.equal(torch.get_rng_state(), global_state)
    x = F.normalize(features.content[: graph.sizes.num_items, :16])
    similarity, author = x @ x.t(), data["item", "written_by", "entity"].edge_index[1]
    is_same = author.unsqueeze(1) == author
    assert similarity[is_same].mean() > similarity[~is_same].mean() + 0.2


def test_degree_features_count_total_and_common_relations(monkeypatch):
    monkeypatch.setattr(node_features, "MAX_DEGREE_RELATIONS", 2)
    triples = torch.tensor([[0, 0, 1], [1, 1, 2], [2, 3, 2]])
    expected = torch.tensor([[2.0, 2, 0], [1, 0, 0], [2, 0, 1], [1, 0, 1], [0, 0, 0]])
    torch.testing.assert_close(compute_degree_features(triples, 5), expected.log1p())


def test_standardization_ignores_rows_without_values_and_constant_columns():
    values = torch.tensor([[1.0, 7], [3, 7], [100, 0]])
    scores = standardize_columns(values, torch.tensor([True, True, False]))
    assert scores.tolist() == [[-1, 0], [1, 0], [0, 0]]


def test_hidden_item_has_the_features_of_a_new_item():
    features, graph = fit_features(generate_power_law_dataset(2000))
    item = graph.item_popularity.argmax().view(1)
    view = graph.mask_interactions((graph.interactions[1] != item).float())
    width = features.content.size(1)
    assert features(graph, item)[0, width + 2 :].all()
    assert features(view, item)[0, width:].tolist() == [0, 1] + [0] * OPTIONS.num_factors


def test_x_of_items_and_entities_fills_separate_columns():
    data = generate_demo_dataset(num_users=10, num_authors=2)
    data["item"].x = torch.arange(60.0).view(-1, 1) % 2 * 1e6
    data["entity"].x = torch.arange(12).view(-1, 1) % 2
    data["user"].x = torch.ones(10, 5)
    content = fit_features(data, use_kg=False)[0].content
    assert content.tolist() == [[-1, 0], [1, 0]] * 30 + [[0, -1], [0, 1]] * 6
    assert fit_features(data, use_kg=False, use_x=False)[0].content.size(1) == 0


@pytest.mark.parametrize(
    ("x", "message"),
    [(torch.full((60, 1), torch.nan), "NaN"), (torch.ones(3, 2), r"shape \[60, channels\]")],
)
def test_invalid_x_is_an_input_error(x, message):
    data = generate_demo_dataset(num_users=10, num_authors=2)
    data["item"].x = x
    with pytest.raises(InputError, match=message):
        fit_features(data)


def test_complex_serves_only_nodes_without_text(monkeypatch):
    def encode_lengths(texts, model_name, device):
        return torch.tensor([[float(len(text))] for text in texts])

    monkeypatch.setattr(node_features, "encode_texts", encode_lengths)
    data = generate_demo_dataset(num_users=10, num_authors=2)
    data["item"].text = np.array(["a", "abc"] + [""] * 58, dtype=object)
    content = fit_features(data, text_model="lengths", kg_features="complex")[0].content
    assert content[:3, 0].tolist() == [-1, 1, 0]
    assert content[:60, 1:17].any(1).tolist() == [False] * 2 + [True] * 58


def test_text_model_without_text_warns():
    with pytest.warns(DataWarning, match="no item or entity has text"):
        fit_features(generate_demo_dataset(num_users=10), text_model="unused")
