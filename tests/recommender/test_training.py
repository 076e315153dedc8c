import pandas as pd
import pytest
import torch

from pyg_kgrec import train_recommender
from pyg_kgrec.errors import DataWarning, DivergenceError, InputError
from tests.recommender.helper import (
    BiasedFactorization,
    get_dataset,
    get_recommender,
    record_epochs,
)


def test_the_refit_repeats_the_selected_epoch_count_on_all_rows(monkeypatch):
    evaluated = get_recommender(max_epochs=6, refit=False)
    row_counts = record_epochs(monkeypatch)
    refitted = train_recommender(get_dataset(), "lightkg", device="cpu", max_epochs=6)
    assert row_counts == [360] * 6 + [480] * refitted.result["best_epoch"]
    assert refitted.metrics == evaluated.metrics
    assert (refitted.result["is_refitted"], evaluated.result["is_refitted"]) == (True, False)


def test_the_seed_and_the_resolved_hyperparameters_repeat_a_run():
    first = get_recommender(seed=3)
    state = torch.get_rng_state()
    second = train_recommender(
        get_dataset(), "lightkg", device="cpu", seed=3, **first.hyperparameters
    )
    assert torch.equal(torch.get_rng_state(), state)
    pd.testing.assert_frame_equal(
        first.recommend_items(), second.recommend_items(), check_exact=True
    )
    assert not first.recommend_items().equals(get_recommender().recommend_items())


def test_the_result_names_its_settings_and_the_baseline():
    result = get_recommender(train_ratio=0.4, seed=1, top_k=(5, 20)).result
    assert (result["recipe"], result["seed"], result["train_ratio"]) == ("default", 1, 0.4)
    assert {"recall@5", "ndcg@20"} <= set(result["test"])
    baseline = get_recommender("popularity", train_ratio=0.4, seed=1, top_k=(5, 20))
    assert result["popularity"] == baseline.metrics


@pytest.mark.parametrize("protocol", ["new-users", "new-items"])
def test_other_protocols_are_refitted_on_all_rows(protocol):
    recommender = get_recommender(protocol=protocol, shares=(0.5, 0.2, 0.3))
    assert recommender.graph.sizes.num_interactions == 480
    assert ("analyses" in recommender.result) == (protocol == "new-users")


@pytest.mark.parametrize("interrupted_call", [4, 5], ids=["fit", "refit"])
def test_an_interrupt_keeps_the_evaluated_model(monkeypatch, interrupted_call):
    expected = get_recommender(max_epochs=interrupted_call - 1, refit=False)
    record_epochs(monkeypatch, interrupted_call)
    with pytest.warns(DataWarning, match="interrupted"):
        recommender = train_recommender(get_dataset(), "lightkg", device="cpu", max_epochs=4)
    assert recommender.result["is_interrupted"]
    assert not recommender.result["is_refitted"]
    pd.testing.assert_frame_equal(recommender.recommend_items(), expected.recommend_items())
    with pytest.raises(KeyboardInterrupt):
        train_recommender(get_dataset(), "lightkg", max_epochs=4, keep_best_on_interrupt=False)


def test_an_interrupted_evaluation_keeps_the_model(monkeypatch):
    expected = get_recommender()

    def raise_interrupt(*arguments):
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr("pyg_kgrec.recommender.training.evaluate_scores", raise_interrupt)
    with pytest.warns(DataWarning, match="interrupted"):
        recommender = train_recommender(get_dataset(), "lightkg", device="cpu", max_epochs=2)
    assert recommender.metrics == expected.metrics
    assert not recommender.result["is_refitted"]


def test_a_diverged_run_is_an_error():
    with pytest.raises(DivergenceError):
        train_recommender(get_dataset(), BiasedFactorization, scale=float("nan"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "lightgk"}, "Did you mean 'lightkg'"),
        ({"num_layer": 1}, "Did you mean 'num_layers'"),
        ({"preset": "papr"}, "preset"),
        ({"protocol": "new"}, "protocol"),
        ({"model": "lightgcn", "protocol": "new-items"}, "does not support"),
        ({"train_ratio": 0.9}, "train_ratio"),
        ({"top_k": []}, "top_k"),
        ({"shares": (0.5, 0.2, 0.3)}, "shares"),
        ({"protocol": "new-users", "shares": (0.5, 0.5)}, "shares"),
        ({"data": "demo"}, "load_dataset"),
    ],
)
def test_invalid_options_are_reported_before_training(monkeypatch, options, message):
    row_counts = record_epochs(monkeypatch)
    with pytest.raises(InputError, match=message):
        train_recommender(**{"data": get_dataset(), "model": "lightkg", **options})
    assert row_counts == []
