from pathlib import Path

import pandas as pd
import pytest
import torch

from pyg_kgrec import load_dataset
from pyg_kgrec.benchmark import datasets, pruning
from pyg_kgrec.data import split_interactions
from pyg_kgrec.errors import InputError
from pyg_kgrec.registry import resolve_model_class
from pyg_kgrec.training.evaluation import EvaluationSet
from pyg_kgrec.training.experiment import PreparedSplit, run_experiment
from pyg_kgrec.training.trainer import Trainer
from tests.benchmark.helper import (
    LOGGED_MODEL,
    MODELS_FILE,
    read_fits,
    read_state,
    run_study,
    write_dataset,
)
from tests.benchmark.models import FailingModel, InvertedPopularity, LoggedModel

pytestmark = pytest.mark.usefixtures("without_plots")


def test_final_runs_equal_direct_fits_of_the_best_trial():
    result = run_study(num_trials=6, train_ratios=[0.4], top_k=[10, 5])
    state = read_state()
    assert state.trials[0].point == {"weight": 0.1, "noise": 1.0}
    best_trial = max(state.trials, key=lambda trial: trial.value)
    rows = pd.read_csv("output/results.csv")
    assert rows[["model", "seed", "num_trials"]].values.tolist() == [
        ["LoggedModel", 0, 6], ["LoggedModel", 1, 6], ["popularity", 0, 0], ["popularity", 1, 0],
    ]  # fmt: skip
    assert set(rows.recipe) == {"default"} and set(rows.device) == {"cpu"}
    for seed in (0, 1):
        split = split_interactions(load_dataset("shop"), "transductive", 0.4, seed)
        prepared = PreparedSplit(split, torch.device("cpu"))
        experiment = run_experiment(prepared, LoggedModel, best_trial.point, Trainer(seed), [5, 10])
        expected = experiment.evaluations["test"].metrics
        assert dict(rows.loc[seed, list(expected)]) == pytest.approx(expected)
        assert dict(result.results.loc[seed, list(expected)]) == expected


def test_trials_never_evaluate_the_test_part(monkeypatch):
    evaluate_ranking, evaluated_rows = EvaluationSet.evaluate_ranking, []

    def record_rows(self, *arguments):
        evaluated_rows.append(self.relevant.history_item_index.tolist())
        return evaluate_ranking(self, *arguments)

    monkeypatch.setattr(EvaluationSet, "evaluate_ranking", record_rows)
    run_study(num_trials=4, num_seeds=1)
    test = EvaluationSet.from_split(split_interactions(load_dataset("shop")), "test")
    is_test = [rows == test.relevant.history_item_index.tolist() for rows in evaluated_rows]
    assert is_test == [False] * 4 + [False, True] * 2


def test_each_split_is_prepared_once(monkeypatch):
    splits = []

    def record_split(split, device):
        splits.append(split)
        return PreparedSplit(split, device)

    monkeypatch.setattr(datasets, "PreparedSplit", record_split)
    run_study(models=[LoggedModel, InvertedPopularity], train_ratios=[0.8, 0.4], num_seeds=3)
    assert len(splits) == 1 + 3


def test_a_small_space_stops_when_exhausted():
    result = run_study(num_trials=30, num_seeds=1, hyperparameters={"noise": 0.0})
    assert sorted(fit[1:3] for fit in read_fits()[:-1]) == [(0, 0), (0.1, 0), (1, 0), (10, 0)]
    assert result.results.num_trials[0] == 4


def test_a_pruned_trial_counts_and_is_never_selected(monkeypatch):
    monkeypatch.setattr(pruning, "MIN_COMPLETE_TRIALS", 1)
    variant = {"model": "lightgcn", "search_space": {"learning_rate": [1e-12]}}
    fixed = {"max_epochs": 40, "early_stopping_epochs": 40, "popularity_weight": 0.0}
    result = run_study(
        models=[variant], num_seeds=1, hyperparameters={"num_layers": 0, **fixed}, device="cpu"
    )
    state = read_state("lightgcn")
    assert [trial.state for trial in state.trials] == ["complete", "pruned"]
    assert state.best_trial.index == 0 and result.results.num_trials[0] == 2


def test_divergence_and_exhausted_memory_are_failed_trials():
    result = run_study(models=[FailingModel], num_trials=10)
    trials = read_state("FailingModel").trials
    assert {t.point["failure"]: (t.error or "").partition(":")[0] for t in trials} == {
        "none": "",
        "nan": "diverged",
        "allocator": "out of memory",
        "cuda": "out of memory",
    }
    assert "3 of 4 trials failed" in result.table
    assert "CUDA out of memory" in Path("output/report.html").read_text()
    assert list(result.results.num_trials) == [4, 4, 0, 0]


@pytest.mark.parametrize("search_space", [{}, {"weight": [0.1, 1.0]}])
def test_a_model_that_always_diverges_has_no_score(search_space):
    variant = {"model": FailingModel, "search_space": search_space}
    result = run_study(models=[variant], hyperparameters={"failure": "nan"})
    assert set(result.results.model) == {"popularity"}
    assert "failed (diverged); it has no result" in result.table
    assert "unfinished" not in result.table


def test_a_bug_stops_the_run_and_the_corrected_model_needs_no_rerun():
    with pytest.raises(RuntimeError, match="size"):
        run_study(models=[FailingModel], hyperparameters={"failure": "bug"})
    assert read_state("FailingModel").trials == []
    assert len(run_study(models=[FailingModel], hyperparameters={"failure": "none"}).results) == 4


@pytest.mark.parametrize("protocol", ["new-users", "new-items"])
def test_inductive_protocols_report_their_breakdowns(protocol):
    result = run_study(protocol=protocol, shares=[0.5, 0.2, 0.3], num_trials=0, top_k=5)
    assert set(result.results.protocol) == {protocol}
    assert "recall@5 by history length" in Path("output/results.md").read_text()
    if protocol == "new-users":
        assert pd.read_parquet("output/user_metrics.parquet").user_id.nunique() == 18


def test_the_paper_preset_selects_its_space_and_each_row_names_its_recipe():
    with pytest.warns(match="no published hyperparameters"):
        result = run_study(
            models=["lightkg"], preset="paper", num_seeds=1, hyperparameters={"max_epochs": 1}
        )
    assert list(result.results.recipe) == ["paper", "default"]
    expected_names = resolve_model_class("lightkg").paper_search_space.keys()
    assert read_state("lightkg").selected_point.keys() == expected_names


def test_data_in_memory_and_several_datasets():
    result = run_study([load_dataset("shop"), write_dataset(Path("other"), seed=1)], num_trials=0)
    assert result.results.groupby("dataset").dataset_hash.first().nunique() == 2


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"models": [LOGGED_MODEL, "lightgkc"]}, "Unknown model 'lightgkc'"),
        ({"models": [LOGGED_MODEL, "lightgcn"], "protocol": "new-items"}, "does not support"),
        ({"models": [f"{MODELS_FILE}:Missing"]}, "subclass of RecommendationModel"),
        ({"models": [LOGGED_MODEL, {"model": "bpr", "label": "LoggedModel"}]}, "Two models"),
        ({"models": [{"model": "bpr", "label": "popularity"}]}, "reserved"),
        ({"models": [{"model": "bpr", "search_space": {"dropout": [0.1, 2]}}]}, "dropout must be"),
        ({"models": [{"model": "bpr", "search_space": {"depth": [1]}}]}, "parameter 'depth'"),
        ({"hyperparameters": {"wieght": 1}}, "Did you mean 'weight'"),
        ({"dataset": ["shop", "shop"]}, "Two datasets are named"),
        ({"train_ratios": [0.8, 0.9]}, "train_ratio"),
        ({"train_ratios": []}, "must not be empty"),
        ({"protocol": "new-users", "shares": [0.9, 0.9, 0.9]}, "sum to at most 1"),
        ({"shares": [0.7, 0.1, 0.2]}, "needs protocol"),
        ({"num_seeds": 0}, "num_seeds"),
        ({"num_trials": 1.5}, "num_trials must be an integer"),
        ({"num_trails": 1}, "Did you mean 'num_trials'"),
        ({"top_k": 0}, "top_k"),
        ({"sampler": "cmaes"}, "Unknown sampler"),
        ({"preset": "best"}, "Unknown preset"),
        ({"validation_metric": "auc"}, "NAME@K"),
        ({"reference_model": "kgat"}, "Unknown reference model"),
        ({"rerun": "kgat"}, "Unknown model to rerun"),
        ({"num_workers": 0}, "num_workers"),
        ({"output_directory": "shop/triples.csv"}, "cannot write the output directory"),
        ({"storage_url": "sqlite:///study.db"}, "must be postgresql://"),
    ],
)
def test_bad_input_fails_before_any_fit(keywords, message):
    with pytest.raises(InputError, match=message):
        run_study(**keywords)
    assert read_fits() == []
