from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from pyg_kgrec.data.synthetic import generate_power_law_dataset
from pyg_kgrec.nn import CollaborativeGraph, SimpleRec
from pyg_kgrec.nn.models import simplerec
from pyg_kgrec.nn.models.base import Shard
from pyg_kgrec.nn.neighborhoods import get_propagation_graph
from pyg_kgrec.training.presets import resolve_hyperparameters
from pyg_kgrec.training.trainer import Trainer
from tests.nn.conv.helper import compute_simplerec_output, count_edges

SMALL = {"embedding_dim": 4, "use_text": False, "kg_features": "spectral", "kg_feature_dim": 4}


@pytest.fixture(scope="module")
def graph():
    return CollaborativeGraph.from_hetero_data(generate_power_law_dataset(600))


def create_model(graph, preset=None, **values):
    model = SimpleRec(graph.sizes, **resolve_hyperparameters(SimpleRec, preset, "", SMALL | values))
    model.prepare_state(graph, torch.Generator().manual_seed(0))
    return model


def sample_batches(model, graph):
    (phase,) = model.get_training_phases(graph)
    return phase, list(phase.sample_batches(torch.Generator().manual_seed(0)))


@pytest.mark.parametrize("gate", ["concatenation", "inner-product"])
def test_paper_preset_equals_dense_equations(graph, gate):
    model, sizes = create_model(graph, "paper", gate=gate), graph.sizes
    features = model.features(graph, torch.arange(sizes.num_items + sizes.num_entities))
    first, _, second, _ = model.autoencoder.encoder
    code = F.leaky_relu(second(F.leaky_relu(first(features))))
    layers = [torch.cat([torch.zeros(sizes.num_users, 4), code])]
    adjacency = count_edges(graph.edge_index, graph.edge_type, layers[0], 6)
    for conv in model.convs:
        layers.append(compute_simplerec_output(conv, layers[-1], adjacency))
    expected = torch.cat(layers[1:], dim=1)[: sizes.num_users + sizes.num_items]
    assert len(model.convs) == 3
    torch.testing.assert_close(model.get_embedding(graph), expected)

    first, _, second = model.autoencoder.decoder
    error = (second(F.leaky_relu(first(code))) - features).square().mean()
    auxiliary_loss = model.compute_auxiliary_loss(graph, ())
    torch.testing.assert_close(auxiliary_loss, model.autoencoder_weight * error)


def test_masked_view_equals_graph_without_those_rows(graph):
    model = create_model(graph).eval()
    is_visible = torch.arange(graph.sizes.num_interactions) % 3 > 0
    sizes = replace(graph.sizes, num_interactions=int(is_visible.sum()))
    flat = replace(graph.flat, sizes=sizes, interactions=graph.interactions[:, is_visible])
    actual = model.get_embedding(graph.mask_interactions(is_visible.float()))
    torch.testing.assert_close(actual, model.get_embedding(CollaborativeGraph(flat)))


def test_checkpointed_layers_give_equal_parameters(graph, monkeypatch):
    def fit_parameters():
        values = SMALL | {"max_epochs": 1}
        return Trainer().fit_model(SimpleRec, values, graph, None).model.state_dict()

    expected = fit_parameters()
    monkeypatch.setattr(simplerec, "MIN_CHECKPOINTED_NODES", 0)
    torch.testing.assert_close(fit_parameters(), expected)


def test_sampled_layers_are_bounded_and_omit_target_edges(graph):
    model = create_model(graph, "paper", batch_size=32, num_neighbors=3)
    source, target = get_propagation_graph(graph, True, True, 1).relational_graph.edge_index
    for users, items, _, *layers in sample_batches(model, graph)[1][:4]:
        positives = items[:, 0] + graph.sizes.num_users
        forbidden = set(zip(users.tolist(), positives.tolist(), strict=True))
        for edges in layers:
            assert edges.unique().numel() == edges.numel()
            assert target[edges].bincount().max() == 3
            ends = torch.stack([source[edges], target[edges]]).sort(0).values
            assert forbidden.isdisjoint(map(tuple, ends.t().tolist()))


@pytest.mark.parametrize(
    ("preset", "values"), [("paper", {}), (None, {"objective": "bpr", "dropout": 0.0})]
)
def test_sampled_loss_with_all_neighbors_equals_full_graph_loss(graph, preset, values):
    model = create_model(
        graph, preset, batch_size=32, num_neighbors=200, autoencoder_weight=0.0, **values
    )
    phase, (batch, *_) = sample_batches(model, graph)
    users, items, mask = batch[:3]
    user, item, item_bias = model._compute_factors(graph.mask_interactions(mask))
    scores = (user @ item.t() + item_bias)[users].gather(1, items)
    expected = -(scores[:, 0] - scores[:, 1]).sigmoid().log().mean()
    torch.testing.assert_close(phase.compute_loss(batch, Shard()), expected)


def test_paper_preset_lowers_its_loss(graph):
    overrides = SMALL | {"max_epochs": 8, "batch_size": 128, "learning_rate": 0.02}
    values = resolve_hyperparameters(SimpleRec, "paper", "", overrides)
    losses = Trainer().fit_model(SimpleRec, values, graph, None).history.losses
    assert losses[-1] < losses[0] - 0.02


def test_ablations_remove_gates_relations_and_kg(graph):
    assert create_model(graph).convs[0].weight.size(0) == graph.sizes.num_directed_relations
    assert create_model(graph, use_relations=False).convs[0].weight.size(0) == 1
    assert create_model(graph, gate="none").convs[0].weight is None

    model = create_model(graph, use_kg=False).eval()
    flat = replace(graph.flat, triples=graph.triples[:, :0])
    assert model.features.content.size(1) == 0
    assert torch.equal(model.get_embedding(graph), model.get_embedding(CollaborativeGraph(flat)))


def test_propagation_omits_leaf_entities_and_user_triples(graph):
    user, item, entity = 0, graph.sizes.num_users, graph.sizes.get_node_slice("entity").start
    shared = [(item, 1, entity), (item + 1, 1, entity)]
    leaf = [(item, 1, entity + 1), (entity + 1, 2, item)]
    triples = torch.tensor([*shared, *leaf, (user, 1, entity), (user, 1, entity + 1)]).t()
    changed_graph = CollaborativeGraph(replace(graph.flat, triples=triples))
    propagation = get_propagation_graph(changed_graph, True, True, 2)
    assert propagation.num_triples == 2
    assert propagation.feature_rows.tolist() == list(range(graph.sizes.num_items + 1))
