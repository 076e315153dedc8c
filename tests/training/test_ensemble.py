import json
from functools import cache

import numpy as np
import pytest
import torch

from pyg_kgrec.data.splits import split_interactions
from pyg_kgrec.data.synthetic import generate_demo_dataset, generate_power_law_dataset
from pyg_kgrec.errors import DataWarning, InputError, InsufficientMemoryError
from pyg_kgrec.nn.models.ease import EASE
from pyg_kgrec.nn.models.itemknn import ItemKNN
from pyg_kgrec.nn.models.popularity import Popularity
from pyg_kgrec.training import ensemble_members
from pyg_kgrec.training.ensemble import Ensemble
from pyg_kgrec.training.ensemble_members import MEMBERS
from pyg_kgrec.training.ensemble_weights import CandidateTable, compute_history_mix, fit_weights
from pyg_kgrec.training.evaluation import create_score_function
from pyg_kgrec.training.experiment import PreparedSplit, run_experiment
from pyg_kgrec.training.trainer import Trainer

CPU = torch.device("cpu")
SHORT_FIT = {"max_epochs": 2, "embedding_dim": 16}


@cache
def get_split(protocol="transductive"):
    data = generate_power_law_dataset(10_000)
    return PreparedSplit(split_interactions(data, protocol, shares=(0.4, 0.2, 0.4)), CPU)


@cache
def get_experiment(protocol="transductive"):
    return run_experiment(get_split(protocol), Ensemble, SHORT_FIT, Trainer())


def fit_ensemble(trainer=None, **hyperparameters):
    prepared, trainer = get_split(), trainer or Trainer()
    values = SHORT_FIT | hyperparameters
    return trainer.fit_model(Ensemble, values, prepared.graph, prepared.validation).model


@torch.no_grad()
def score_users(model):
    graph = get_split().graph
    return create_score_function(model, graph)(graph.user_queries)


def create_table(true_weights, num_users=4000):
    """Draw one target per user from the softmax that [2, num_terms] `true_weights` define."""
    generator = torch.Generator().manual_seed(0)
    terms = torch.randn(num_users, len(true_weights[0]), 30, generator=generator)
    mix = compute_history_mix(torch.arange(num_users) % 20, [2, 17])
    logits = torch.einsum("ut,utc->uc", mix @ torch.tensor(true_weights), terms)
    index = torch.multinomial(logits.softmax(1), 1, generator=generator)
    target = torch.zeros_like(logits).scatter_(1, index, 1)
    return CandidateTable(terms, torch.zeros_like(logits), target, mix)


def test_weights_recover_the_generating_softmax():
    true_weights = [[-0.5, 1.0, 0.2, 0.0, -0.5], [0.5, 0.3, 0.9, 0.0, -0.5]]
    weights, removed = fit_weights(create_table(true_weights), [0, 0.3, 0.3, 0.3, 0.3], 1, True)
    assert sorted(removed) == [3, 4]
    np.testing.assert_allclose(weights[:, :3], np.array(true_weights)[:, :3], atol=0.12)
    assert not weights[:, 3:].any()


def test_few_users_keep_all_members_near_their_prior():
    weights, removed = fit_weights(create_table([[0.0, 0.0]] * 2, 2), [0.5, 0.5], 0, True)
    assert removed == []
    np.testing.assert_allclose(weights.mean(0), 0.5, atol=0.4)


@pytest.mark.parametrize("protocol", ["transductive", "new-users"])
def test_it_matches_the_best_simple_baseline(protocol):
    def get_recall(experiment):
        return experiment.evaluations["test"].metrics["recall@10"]

    baselines = [
        run_experiment(get_split(protocol), model_class, {}, Trainer())
        for model_class in (Popularity, ItemKNN, EASE)
    ]
    assert get_recall(get_experiment(protocol)) >= 0.99 * max(map(get_recall, baselines))


def test_a_kg_signal_is_recovered_and_useless_members_are_reported():
    prepared = PreparedSplit(split_interactions(generate_demo_dataset(150, 30)), CPU)
    experiment = run_experiment(prepared, Ensemble, SHORT_FIT, Trainer())
    assert experiment.evaluations["test"].metrics["recall@10"] > 0.9
    result = experiment.summarize_run()["hyperparameters"]
    assert result["omitted_members"]["ease"] == "it did not lower the validation loss"
    assert sorted([*result["members"], *result["omitted_members"]]) == sorted(MEMBERS)
    assert not any(".ease." in key for key in experiment.fit.model.state_dict())


def test_new_items_omit_the_members_that_cannot_score_them():
    omitted = get_experiment("new-items").fit.model.omitted_members
    assert omitted["ease"] == omitted["itemknn"] == "it cannot score new items"


@pytest.mark.parametrize("has_validation", [True, False])
def test_resolved_hyperparameters_repeat_the_fit(has_validation):
    model, prepared = get_experiment().fit.model, get_split()
    values = json.loads(json.dumps(model.hyperparameters))
    validation = prepared.validation if has_validation else None
    repeated = Trainer().fit_model(Ensemble, values, prepared.graph, validation).model
    assert repeated.hyperparameters == values
    assert torch.equal(score_users(repeated), score_users(model))


def test_shared_hyperparameters_reach_the_members_that_have_them():
    own_values = {"ease": {"l2_weight": 7.0}}
    model = fit_ensemble(
        members=list(MEMBERS), num_layers=1, learning_rate=0.002, member_hyperparameters=own_values
    )
    values = model.member_hyperparameters
    assert list(values) == list(MEMBERS)
    assert values["lightpath"]["num_layers"] == values["lightkg_dot"]["num_layers"] == 1
    assert values["lightkg_dot"]["embedding_dim"] == 16
    assert values["lightkg"]["learning_rate"] == 0.002 != values["lightpath"]["learning_rate"]
    assert values["ease"]["l2_weight"] == 7
    assert all(member["max_epochs"] <= 2 for member in values.values())


def test_a_member_that_exceeds_the_memory_is_omitted(monkeypatch):
    monkeypatch.setattr(ensemble_members, "get_available_memory_bytes", lambda device: 2**30)
    monkeypatch.setattr(EASE, "estimate_memory_bytes", lambda sizes, **values: 2**31)
    assert "2.0 GiB" in fit_ensemble().omitted_members["ease"]


def test_a_graph_that_fits_no_member_is_refused(monkeypatch):
    monkeypatch.setattr(ensemble_members, "get_available_memory_bytes", lambda device: 0)
    with pytest.raises(InsufficientMemoryError, match="lightkg: it needs an estimated"):
        fit_ensemble()


def test_an_interrupt_within_a_first_epoch_keeps_the_earlier_members(monkeypatch):
    def interrupt_fit(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(EASE, "prepare_state", interrupt_fit)
    assert fit_ensemble(Trainer(keep_best_on_interrupt=True)).members == ["itemknn"]
    with pytest.raises(KeyboardInterrupt):
        fit_ensemble()


def test_an_interrupt_keeps_the_fitted_members():
    def interrupt_fit(history):
        raise KeyboardInterrupt

    model = fit_ensemble(Trainer(keep_best_on_interrupt=True, epoch_callback=interrupt_fit))
    assert model.omitted_members["lightkg_dot"] == "the fit was interrupted"
    assert score_users(model).isfinite().all()


def test_an_empty_validation_part_keeps_the_prior_weights():
    prepared = get_split()
    validation = prepared.validation.select_users(torch.zeros(0, dtype=torch.long))
    with pytest.warns(DataWarning, match="keeps its prior weights"):
        model = Trainer().fit_model(Ensemble, SHORT_FIT, prepared.graph, validation).model
    assert all(model.weights[name] == [m.prior_weight] * 2 for name, m in MEMBERS.items())


def test_paths_and_item_terms_sum_to_the_score():
    model, graph = fit_ensemble(members=["itemknn"]), get_split().graph
    encoding, query = model.encode_graph(graph), graph.user_queries.slice_queries(0, 1)
    score, item = model.score_items(encoding, query)[0].max(0)
    mix = compute_history_mix(query.history_length, model.history_range)[0]
    prior = mix @ torch.tensor(model.weights["popularity"]) * graph.item_popularity[item].log1p()
    paths = model.create_path_finder(encoding)(query, int(item), 1000)
    assert sum(path.contribution for path in paths) == pytest.approx(float(score - prior), abs=1e-4)


@pytest.mark.parametrize(
    ("hyperparameters", "message"),
    [
        ({"members": ["eas"]}, "Did you mean 'ease'"),
        ({"members": []}, "at least one"),
        ({"member_hyperparameters": {"ease": {"l2": 1}}}, "Unknown EASE hyperparameter 'l2'"),
        ({"member_hyperparameters": {"ease": 1}}, "must be a dict"),
        ({"weights": {"ease": [1, 1]}}, "weights requires members"),
        ({"members": ["ease"], "history_range": [1, 2], "weights": {"ease": 1}}, "two numbers"),
    ],
)
def test_invalid_hyperparameters_are_refused(hyperparameters, message):
    with pytest.raises(InputError, match=message):
        fit_ensemble(**hyperparameters)
