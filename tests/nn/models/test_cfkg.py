import pytest
import torch
import torch.nn.functional as F

from pyg_kgrec.errors import InputError
from pyg_kgrec.nn import CFKG
from pyg_kgrec.nn.models.base import Shard
from pyg_kgrec.training.presets import resolve_hyperparameters
from tests.nn.conv.helper import assert_equal_outputs
from tests.nn.models.baseline_helper import NUM_USERS, create_graph, create_model


def compute_triple_loss(model, head, relation, tail, negative):
    x = model.embedding
    query = x[head] + model.relation_embedding[relation]
    if model.score_function == "transe":
        distances = [(query - x[node]).square().sum(1) for node in (tail, negative)]
        return F.softplus(distances[0] - distances[1]).mean()
    return -(
        F.logsigmoid((query * x[tail]).sum(1)) + F.logsigmoid(-(query * x[negative]).sum(1))
    ).mean()


@pytest.mark.parametrize("score_function", ["inner_product", "transe"])
def test_paper_loss_treats_interactions_as_triples(score_function):
    graph = create_graph()
    overrides = {"score_function": score_function, "kg_weight": 0.5, "kg_batch_size": 20}
    model = create_model(CFKG, graph, **resolve_hyperparameters(CFKG, "paper", "", overrides))
    (phase,) = model.get_training_phases(graph)
    (batch,) = phase.sample_batches(torch.Generator())
    user, item, negative_item, nodes, relation = batch
    head, tail, negative = nodes.t()
    sampled_triples = torch.stack([head, relation, tail], dim=1).tolist()
    assert all(triple in graph.triples.t().tolist() for triple in sampled_triples)
    expected = compute_triple_loss(
        model, user, 0, item + NUM_USERS, negative_item[:, 0] + NUM_USERS
    )
    expected = expected + 0.5 * compute_triple_loss(model, head, relation, tail, negative)
    loss = sum(phase.compute_loss(batch, Shard(index, 2)) for index in range(2))
    assert_equal_outputs(loss, expected, [model.embedding, model.relation_embedding])


def test_transe_rejects_cosine_similarity():
    with pytest.raises(InputError, match="similarity=dot"):
        CFKG(create_graph().sizes, score_function="transe", similarity="cosine")
