import pytest
import torch

from pyg_kgrec.data.splits import split_interactions
from pyg_kgrec.data.synthetic import generate_power_law_dataset
from pyg_kgrec.errors import InputError
from pyg_kgrec.nn import BPR, UserQueries
from pyg_kgrec.training.evaluation import create_score_function
from pyg_kgrec.training.experiment import PreparedSplit, run_experiment
from pyg_kgrec.training.presets import resolve_hyperparameters
from pyg_kgrec.training.trainer import Trainer
from tests.nn.models.baseline_helper import NUM_USERS, create_graph, create_model


def test_paper_scores_are_products_of_the_tables():
    graph = create_graph()
    model = create_model(BPR, graph, **resolve_hyperparameters(BPR, "paper", "", {}))
    scores = create_score_function(model, graph)(graph.user_queries)
    torch.testing.assert_close(
        scores, model.embedding[:NUM_USERS] @ model.embedding[NUM_USERS:].t()
    )


def test_new_users_are_served_by_retraining():
    split = split_interactions(generate_power_law_dataset(3000), "new-users")
    prepared = PreparedSplit(split, torch.device("cpu"))
    experiment = run_experiment(prepared, BPR, {"max_epochs": 2}, Trainer())
    history_count = split["user", "interacts", "item"].history_edge_index.size(1)
    expected_count = prepared.graph.sizes.num_interactions + history_count
    assert experiment.fit.model.sizes.num_interactions == expected_count
    assert "retrained" in experiment.summarize_run()["new_user_method"]


def test_unknown_user_is_an_error():
    graph = create_graph()
    queries = UserQueries.from_pairs(torch.tensor([-1]), torch.tensor([[0], [1]]), 5)
    with pytest.raises(InputError, match="not trained on"):
        create_score_function(create_model(BPR, graph), graph)(queries)
