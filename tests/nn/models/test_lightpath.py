import pytest
import torch

from pyg_kgrec.data.splits import split_interactions
from pyg_kgrec.data.synthetic import generate_demo_dataset
from pyg_kgrec.nn.collaborative import CollaborativeGraph
from pyg_kgrec.nn.models.base import Shard
from pyg_kgrec.nn.models.lightpath import COEFFICIENT_STEP, LightPath
from pyg_kgrec.nn.paths import merge_paths
from pyg_kgrec.training.experiment import PreparedSplit, run_experiment
from pyg_kgrec.training.trainer import Trainer
from tests.graphs import DEVICES, create_dense_matrix, create_random_graph


def create_random_model(graph, **hyperparameters):
    model = LightPath(graph.sizes, **hyperparameters)
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn(parameter.shape, generator=generator)
    return model.to(graph.device)


def compute_dense_terms(model, graph):
    """Return the [num_users, num_items] sum of the path terms, with one matrix per relation."""
    sizes = graph.sizes
    items, shape = sizes.get_node_slice("item"), (sizes.num_nodes, sizes.num_nodes)
    edges = graph.edge_index.flip(0)
    is_kept = create_dense_matrix(edges, shape).sum(1) > 1
    is_kept[items] = True
    history = create_dense_matrix(graph.interactions, (sizes.num_users, sizes.num_items)).float()
    exponent = 0.5 + COEFFICIENT_STEP * model.history_exponent
    x = history.new_zeros(sizes.num_nodes, sizes.num_users)
    x[items] = history.t() * history.sum(1).clamp(min=1) ** -exponent
    popularity = history.sum(0)
    features = torch.stack([popularity.log1p(), popularity == 0, popularity == 1])
    total = 0
    for layer in range(model.num_layers):
        messages = [0, 0]
        for relation in range(sizes.num_directed_relations):
            kind = int(relation % sizes.num_relations != 0)
            values = model.layer_coefficients[kind] + model.relation_coefficients[relation]
            source_exponent, target_exponent = 0.5 + COEFFICIENT_STEP * values[layer, 1:]
            index = tuple(edges[:, graph.edge_type == relation])
            matrix = x.new_zeros(shape).index_put_(index, x.new_ones(()), accumulate=True)
            source_scale = matrix.sum(0).clamp(min=1) ** -source_exponent
            target_scale = matrix.sum(1).clamp(min=1) ** -target_exponent
            matrix = values[layer, 0].exp() * matrix * target_scale.outer(source_scale)
            messages[kind] = messages[kind] + matrix @ x
        for kind, message in enumerate(messages):
            term = (model.log_scale[layer, kind].exp() * message[items]).log1p()
            offset = COEFFICIENT_STEP * model.term_coefficients[layer, kind] @ features
            total = total + (model.term_weight[layer, kind] + offset) * term.t()
        x = sum(messages) * is_kept.unsqueeze(1)
    return total


def compute_terms(model, graph):
    encoding = model.encode_graph(graph)
    return model.score_items(encoding, graph.user_queries) - encoding.item_bias


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("num_layers", [1, 2, 4])
@pytest.mark.parametrize("num_rows", [20, 70])
def test_scores_and_gradients_equal_the_dense_equation(device, num_layers, num_rows):
    graph = create_random_graph(device, num_rows=num_rows)
    model = create_random_model(graph, num_layers=num_layers)
    actual, expected = compute_terms(model, graph), compute_dense_terms(model, graph)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    gradients = [
        torch.autograd.grad(terms.square().mean(), [*model.parameters()], materialize_grads=True)
        for terms in (actual, expected)
    ]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_a_masked_interaction_affects_no_weight_or_prior():
    graph = create_random_graph(num_rows=150)
    model = create_random_model(graph)
    mask = (torch.arange(graph.sizes.num_interactions) % 4 > 0).float()
    view = graph.mask_interactions(mask)
    reduced = CollaborativeGraph(
        graph.flat.from_edges(graph.sizes, view.edge_index, view.edge_type)
    )
    scores = [
        model.score_items(model.encode_graph(g), reduced.user_queries) for g in (view, reduced)
    ]
    torch.testing.assert_close(*scores)


@pytest.mark.parametrize("shard_count", [2, 20])
def test_the_shards_of_a_loss_sum_to_the_loss(shard_count):
    graph = create_random_graph()
    (phase,) = create_random_model(graph).get_training_phases(graph)
    batch = next(iter(phase.sample_batches(torch.Generator().manual_seed(0))))
    parts = [phase.compute_loss(batch, Shard(index, shard_count)) for index in range(shard_count)]
    torch.testing.assert_close(sum(parts), phase.compute_loss(batch, Shard()))


def test_path_contributions_sum_to_the_terms():
    graph = create_random_graph(num_rows=40)
    model = create_random_model(graph, num_layers=2).requires_grad_(False)
    find_paths = model.create_path_finder(model.encode_graph(graph))
    query, terms = graph.user_queries.slice_queries(0, 1), compute_terms(model, graph)[0]
    # Only simple paths are listed, and a walk of two edges repeats a node only at a self-loop.
    heads, _, tails = graph.triples
    skipped = {*query.history_item_index.tolist(), *(heads[heads == tails] - 12).tolist()}
    for item in set(range(15)) - skipped:
        total = sum(path.contribution for path in find_paths(query, item, 1000))
        assert total == pytest.approx(float(terms[item]), abs=1e-4)


@pytest.mark.parametrize("protocol", ["transductive", "new-users", "new-items"])
def test_a_signal_in_the_kg_alone_is_recovered(protocol):
    split = split_interactions(generate_demo_dataset(100, 50, seed=1), protocol)
    prepared = PreparedSplit(split, torch.device("cpu"))
    experiment = run_experiment(prepared, LightPath, {"max_epochs": 2}, Trainer())
    assert experiment.evaluations["test"].metrics["recall@10"] > 0.9

    model, test = experiment.fit.model, prepared.test
    row = int(test.queries.history_length.argmax())
    item = int(test.relevant.slice_queries(row, row + 1).history_item_index[0])
    find_paths = model.create_path_finder(model.encode_graph(prepared.graph))
    (path,) = merge_paths(find_paths(test.queries.slice_queries(row, row + 1), item, 1), 1)
    assert prepared.graph.flat.relation_names[path.relations[1]] == "written_by"
