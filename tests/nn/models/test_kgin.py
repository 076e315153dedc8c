import itertools
import math

import pytest
import torch
import torch.nn.functional as F

from pyg_kgrec.nn import KGIN
from pyg_kgrec.nn.models.independence import INDEPENDENCE_LOSSES, compute_independence_loss
from tests.nn.conv.helper import assert_equal_outputs, count_edges
from tests.nn.models.baseline_helper import (
    NUM_SCORED_NODES,
    NUM_USERS,
    create_graph,
    create_model,
    mask_graph,
)


def compute_dense_embeddings(model, graph):
    total = x = model.embedding
    # A head receives from its tails, so edges are read from target to source.
    adjacency = count_edges(graph.edge_index.flip(0), graph.edge_type, x, num_relations=6)
    history = adjacency[0, :NUM_USERS].clone()
    adjacency[[0, 3]] = 0
    adjacency = adjacency[: len(model.relation_embedding)]
    intents = model.intent_logit.t().softmax(1) @ model.relation_embedding
    for _ in range(model.num_layers):
        attention = (x[:NUM_USERS] @ model.intent_key.t()).softmax(1)
        attention = attention if model.use_attention else torch.ones_like(attention)
        user = F.normalize(history, p=1) @ x * (1 + attention @ intents)
        x = torch.einsum("rc,rij,jc->ic", model.relation_embedding, adjacency, x)
        x = x / adjacency.sum((0, 2)).clamp(min=1).unsqueeze(1)
        x = x + F.pad(user, (0, 0, 0, len(x) - NUM_USERS))
        x = F.normalize(x) * x.any(1, keepdim=True)
        total = total + model.layer_scale * x
    return total[:NUM_SCORED_NODES]


@pytest.mark.parametrize("num_layers", [1, 2, 4])
@pytest.mark.parametrize("use_inverse_triples", [False, True])
@pytest.mark.parametrize(("use_attention", "is_masked"), [(True, False), (False, True)])
def test_embeddings_equal_dense_equation(num_layers, use_inverse_triples, use_attention, is_masked):
    graph = mask_graph(create_graph()) if is_masked else create_graph()
    model = create_model(
        KGIN,
        graph,
        num_layers=num_layers,
        use_inverse_triples=use_inverse_triples,
        use_attention=use_attention,
    )
    embeddings = torch.cat(model.compute_embeddings(graph))
    assert_equal_outputs(embeddings, compute_dense_embeddings(model, graph), [*model.parameters()])


def test_edge_dropout_acts_in_training_only():
    graph = create_graph()
    model = create_model(KGIN, graph, edge_dropout=0.999999, num_layers=1)
    item_rows = model.embedding[NUM_USERS:NUM_SCORED_NODES]
    assert not torch.equal(model.compute_embeddings(graph)[1], item_rows)
    assert torch.equal(model.train().compute_embeddings(graph)[1], item_rows)


def test_cosine_and_mutual_information_of_known_rows():
    rows = torch.tensor([[2.0, 0], [0, 1], [3, 3]])
    assert compute_independence_loss(rows, "cosine", 1).item() == pytest.approx(0.5 + 0.5)
    loss = compute_independence_loss(rows[:2], "mutual_information", 0.5)
    assert loss.item() == pytest.approx(2 * math.log(1 + math.exp(-2)))


def test_distance_correlation_equals_its_definition():
    rows = torch.randn(3, 7, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    centering = torch.eye(7, dtype=torch.float64) - 1 / 7
    matrices = [centering @ torch.cdist(row[:, None], row[:, None]) @ centering for row in rows]
    expected = sum(
        ((a * b).sum() / (a.norm() * b.norm())).sqrt()
        for a, b in itertools.combinations(matrices, 2)
    )
    torch.testing.assert_close(compute_independence_loss(rows, "distance_correlation", 1), expected)


@pytest.mark.parametrize("kind", INDEPENDENCE_LOSSES)
@pytest.mark.parametrize("shape", [(4, 1), (1, 5), (3, 3)])
def test_independence_gradient_is_finite_on_equal_rows(kind, shape):
    rows = torch.ones(shape, requires_grad=True)
    compute_independence_loss(rows, kind, 0.2).backward()
    assert rows.grad.isfinite().all()
