import pytest
import torch

from pyg_kgrec.data.flatten import GraphSizes
from pyg_kgrec.data.splits import split_interactions
from pyg_kgrec.data.synthetic import generate_power_law_dataset
from pyg_kgrec.errors import InsufficientMemoryError
from pyg_kgrec.nn.models import item_item
from pyg_kgrec.nn.models.ease import EASE
from pyg_kgrec.training.devices import check_memory
from pyg_kgrec.training.evaluation import create_score_function
from pyg_kgrec.training.experiment import PreparedSplit, run_experiment
from pyg_kgrec.training.trainer import Trainer
from tests.graphs import DEVICES, create_dense_matrix, create_random_graph


def solve_ridge_regressions(x, l2_weight, degree_l2_weight=0.0, user_degree_exponent=0.0):
    """Regress each column on the others, without EASE's closed form."""
    gram = x.t() @ (x * x.sum(1, keepdim=True).clamp(min=1) ** -user_degree_exponent)
    system = gram + torch.diag(l2_weight + degree_l2_weight * gram.diagonal())
    weight = torch.zeros_like(gram)
    for item in range(len(gram)):
        others = torch.arange(len(gram), device=x.device) != item
        weight[others, item] = torch.linalg.solve(system[others][:, others], gram[others, item])
    return weight


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("chunk_entries", [16, 2**21])
@pytest.mark.parametrize("options", [{}, {"degree_l2_weight": 0.5, "user_degree_exponent": 0.5}])
def test_scores_equal_ridge_regression(device, chunk_entries, options, monkeypatch):
    monkeypatch.setattr(item_item, "CHUNK_ENTRIES", chunk_entries)
    graph = create_random_graph(device, num_items=40)
    model = Trainer().fit_model(EASE, {"l2_weight": 2.0, **options}, graph, None).model
    x = create_dense_matrix(graph.interactions, (12, 40))
    assert len(model.weight) == x.any(0).sum() < 40
    scores = create_score_function(model, graph)(graph.user_queries)
    expected = x @ solve_ridge_regressions(x, 2.0, **options)
    torch.testing.assert_close(scores, expected.float(), atol=1e-5, rtol=1e-4)


def test_max_items_keeps_the_most_popular_items():
    graph = create_random_graph()
    model = Trainer().fit_model(EASE, {"l2_weight": 2.0, "max_items": 6}, graph, None).model
    popularity = graph.item_popularity
    assert popularity[model.item_index].sum() == popularity.topk(6).values.sum()
    x = create_dense_matrix(graph.interactions, (12, 15))[:, model.item_index]
    expected = torch.zeros(12, 15)
    expected[:, model.item_index] = (x @ solve_ridge_regressions(x, 2.0)).float()
    scores = create_score_function(model, graph)(graph.user_queries)
    torch.testing.assert_close(scores, expected, atol=1e-5, rtol=1e-4)


def test_l2_weight_is_a_local_optimum_on_validation():
    split = split_interactions(generate_power_law_dataset(4000))
    prepared = PreparedSplit(split, torch.device("cpu"))

    def fit_model(**hyperparameters):
        experiment = run_experiment(
            prepared, EASE, hyperparameters, Trainer(), [50], ["validation"]
        )
        return experiment.fit.model, experiment.evaluations["validation"].metrics["ndcg@50"]

    model, score = fit_model()
    grid = EASE.selection_grids["l2_weight"]
    index = grid.index(model.hyperparameters["l2_weight"])
    assert all(fit_model(l2_weight=x)[1] <= score for x in grid[index - 1 : index + 2])
    assert torch.equal(fit_model(l2_weight=grid[index])[0].weight, model.weight)


def test_a_large_catalogue_is_refused_with_an_alternative():
    sizes = GraphSizes(10**6, 10**6, num_interactions=10**7)
    with pytest.raises(InsufficientMemoryError, match="Use model itemknn or lightkg"):
        check_memory(EASE, sizes, EASE.complete_hyperparameters({}), torch.device("cpu"))
