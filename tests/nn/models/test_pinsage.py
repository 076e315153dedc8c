import torch
import torch.nn.functional as F

from pyg_kgrec.data.schema import create_hetero_data
from pyg_kgrec.data.splits import split_interactions
from pyg_kgrec.data.synthetic import generate_demo_dataset, generate_power_law_dataset
from pyg_kgrec.nn import CollaborativeGraph, PinSAGE, random_walks
from pyg_kgrec.nn.random_walks import sample_importance_matrix
from pyg_kgrec.training.experiment import PreparedSplit, run_experiment
from pyg_kgrec.training.presets import resolve_hyperparameters
from pyg_kgrec.training.trainer import Trainer

ROWS = torch.tensor([[0, 0, 0, 1, 1, 2, 2, 3], [0, 1, 2, 0, 1, 2, 3, 4]])


def create_graph():
    data = create_hetero_data({"user": list("abcd"), "item": list("uvwxyz")}, ROWS)
    return CollaborativeGraph.from_hetero_data(data)


def sample_dense_importance(graph, *arguments):
    matrix = sample_importance_matrix(graph, *arguments, torch.Generator().manual_seed(0))
    return matrix @ torch.eye(graph.sizes.num_items)


def test_visit_shares_converge_to_walk_probabilities_of_visible_rows():
    mask = torch.tensor([1.0, 1, 1, 1, 0, 1, 1, 1])
    dense = torch.zeros(4, 6).index_put(tuple(ROWS), mask)
    transition = F.normalize(dense.t(), p=1) @ F.normalize(dense, p=1)
    expected = F.normalize((transition + transition @ transition).fill_diagonal_(0), p=1)
    actual = sample_dense_importance(create_graph().mask_interactions(mask), 10_000, 2, 6)
    torch.testing.assert_close(actual, expected, atol=0.03, rtol=0)
    assert not actual[4:].any()


def test_only_the_most_visited_neighbors_are_kept_at_any_chunk_size(monkeypatch):
    importance = sample_dense_importance(create_graph(), 1000, 1, 1)
    assert importance.nonzero().tolist() == [[0, 1], [1, 0], [2, 3], [3, 2]]
    monkeypatch.setattr(random_walks, "CHUNK_VISITS", 1)
    assert torch.equal(sample_dense_importance(create_graph(), 1000, 1, 1), importance)


def test_embeddings_equal_dense_equations():
    graph = create_graph()
    model = PinSAGE(graph.sizes, use_skip=False).eval()
    user, item = model.compute_embeddings(graph)
    importance = sample_dense_importance(
        graph, model.num_walks, model.walk_length, model.num_neighbors
    )
    x = model.projection(model.features(graph, torch.arange(6)))
    for neighbor, update in zip(model.neighbor_linears, model.update_linears, strict=True):
        x = F.normalize(update(torch.cat([x, importance @ neighbor(x).relu()], dim=1)).relu())
    torch.testing.assert_close(item, F.normalize(model.output(x)))
    torch.testing.assert_close(user[0], item[:3].mean(0))


def test_max_margin_pairs_are_distinct_items_of_one_user():
    graph = CollaborativeGraph.from_hetero_data(generate_power_law_dataset(300))
    model = PinSAGE(graph.sizes, objective="max_margin", batch_size=1)
    (phase,) = model.get_training_phases(graph)
    users, items = graph.interactions
    for mask, query, positive, negatives, _ in phase.sample_batches(torch.Generator()):
        history = items[users == users[mask == 0]].tolist()
        assert items[mask == 0] == positive != query
        assert query in history and negatives.item() not in history


def test_paper_preset_recovers_the_kg_signal():
    split = split_interactions(generate_demo_dataset(num_users=60, num_authors=12), "new-items")
    overrides = {"use_text": False, "max_epochs": 30, "learning_rate": 0.005}
    values = resolve_hyperparameters(PinSAGE, "paper", "", overrides)
    prepared = PreparedSplit(split, torch.device("cpu"))
    experiment = run_experiment(prepared, PinSAGE, values, Trainer())
    assert experiment.evaluations["test"].metrics["recall@10"] > 0.4
