import pytest
import torch
import torch.nn.functional as F

from pyg_kgrec.nn import KGAT, KGATConv
from pyg_kgrec.nn.models.base import Shard
from pyg_kgrec.nn.models.triples import sample_triple_blocks
from tests.nn.conv.helper import (
    assert_equal_outputs,
    compute_dense_attention,
    compute_node_update,
    count_edges,
    generate_edges,
    generate_features,
)
from tests.nn.models.baseline_helper import NUM_SCORED_NODES, create_graph, create_model, mask_graph


def compute_dense_weights(model, graph):
    adjacency = count_edges(graph.edge_index, graph.edge_type, model.embedding, num_relations=6)
    if not model.use_attention:
        return adjacency.sum(0)
    return compute_dense_attention(model.attention, model.embedding, adjacency)


def compute_dense_embeddings(model, weights):
    x = model.embedding
    layers = [x]
    for update in model.node_updates:
        x = compute_node_update(update, x, weights @ x)
        layers.append(model.layer_scale * F.normalize(x))
    return torch.cat(layers, dim=1)[:NUM_SCORED_NODES]


@pytest.mark.parametrize(
    ("aggregator", "num_layers", "use_attention"),
    [("bi-interaction", 1, True), ("gcn", 2, False), ("graphsage", 3, True)],
)
def test_embeddings_equal_dense_equation(aggregator, num_layers, use_attention):
    graph = create_graph()
    model = create_model(
        KGAT, graph, aggregator=aggregator, num_layers=num_layers, use_attention=use_attention
    )
    expected = compute_dense_embeddings(model, compute_dense_weights(model, graph))
    assert_equal_outputs(
        torch.cat(model.compute_embeddings(graph)), expected, [*model.parameters()]
    )


@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize("use_attention", [False, True])
def test_attention_is_constant_within_an_epoch(is_masked, use_attention):
    graph = create_graph()
    view = mask_graph(graph) if is_masked else graph
    model = create_model(KGAT, graph, num_layers=2, use_attention=use_attention).train()
    phase, _ = model.get_training_phases(graph)
    for _ in range(2):
        next(iter(phase.sample_batches(torch.Generator())))
        weights = compute_dense_weights(model, view).detach()
        model.embedding.data *= 1.5
        expected = compute_dense_embeddings(model, weights)
        assert_equal_outputs(torch.cat(model.compute_embeddings(view)), expected, [model.embedding])


@pytest.mark.parametrize("batch_size", [1, 4, 100])
def test_transr_pass_covers_each_triple_with_its_equation(batch_size):
    graph = create_graph()
    model = create_model(KGAT, graph)
    batches = list(sample_triple_blocks(graph, batch_size, torch.Generator()))
    assert len({batch[0].shape for batch in batches}) == 1
    triples = []
    for batch in batches:
        nodes, block_relation, weight = batch
        head, tail, negative = nodes[weight > 0].t()
        relation = block_relation.unsqueeze(1).expand_as(weight)[weight > 0]
        triples += torch.stack([head, relation, tail], dim=1).tolist()
        assert negative.min() >= graph.sizes.num_users
        projected = model.embedding @ model.attention.projection
        query = projected[relation, head] + model.attention.relation_embedding[relation]
        distances = [(query - projected[relation, t]).square().sum(1) for t in (tail, negative)]
        expected = F.softplus(distances[0] - distances[1]).mean()
        loss = model.compute_kg_loss(batch, Shard())
        assert_equal_outputs(loss, expected, [*model.parameters()], rtol=1e-6, atol=1e-6)
    assert sorted(triples) == sorted(graph.triples.t().tolist())


def test_every_parameter_is_optimized():
    graph = create_graph()
    model = create_model(KGAT, graph)
    groups = [
        group for phase in model.get_training_phases(graph) for group in phase.parameter_groups
    ]
    assert {p for group in groups for p in group["params"]} == set(model.parameters())


def test_layer_attention_is_reusable_and_stable():
    conv, x, edges = KGATConv(6, 3, 4).double(), 1e4 * generate_features(), generate_edges()
    attention = conv.compute_attention(x, *edges)
    total = torch.zeros(len(x), dtype=x.dtype).index_add(0, edges[0][1], attention)
    torch.testing.assert_close(total, (edges[0][1].bincount(minlength=len(x)) > 0).double())
    assert conv(x, *edges).shape == (len(x), 3)
    torch.testing.assert_close(conv(x, *edges, attention), conv(x, *edges))
