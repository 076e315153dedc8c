import math
import statistics

import optuna
import pytest
from hypothesis import given
from hypothesis import strategies as st
from optuna.distributions import FloatDistribution

from pyg_kgrec.benchmark.pruning import ExtrapolationPruner
from pyg_kgrec.benchmark.records import TrialRecord
from pyg_kgrec.benchmark.search import NUM_STARTUP_TRIALS, SearchSpace, get_point_key
from pyg_kgrec.benchmark.store import silence_optuna
from pyg_kgrec.errors import InputError
from pyg_kgrec.training.loop import TrainingHistory


def run_search(space, num_trials, compute_value, sampler="tpe"):
    trials = []
    with silence_optuna():
        for index in range(num_trials):
            point = space.default_point
            if index > 0:
                point = next(space.propose_points(trials, sampler, index))
            value = compute_value(space.decode_point(point))
            trials.append(TrialRecord(index, point, "complete", 0.0, value))
    return trials


@given(st.lists(st.integers(1, 3), min_size=1, max_size=2), st.integers(0, 3))
def test_a_grid_is_exhausted_without_a_repeated_point(sizes, default):
    definitions = {f"p{index}": list(range(size)) for index, size in enumerate(sizes)}
    space = SearchSpace(definitions, dict.fromkeys(definitions, default))
    expected_count = math.prod(sizes) + (default >= min(sizes))
    assert space.count_points() == expected_count
    trials = run_search(space, expected_count, lambda values: sum(values.values()))
    assert len({get_point_key(trial.point) for trial in trials}) == expected_count
    with silence_optuna():
        assert list(space.propose_points(trials, "tpe", 0)) == []


def test_stepped_distributions_and_list_values_are_exhausted():
    definitions = {"rate": FloatDistribution(0.1, 0.4, step=0.1), "dims": [[8], [8, 4]]}
    space = SearchSpace(definitions, {"rate": 0.3, "dims": [8]})
    trials = run_search(space, space.count_points(), lambda values: values["rate"])
    points = [space.decode_point(trial.point) for trial in trials]
    assert sorted((round(point["rate"], 6), point["dims"]) for point in points) == [
        (rate, dims) for rate in (0.1, 0.2, 0.3, 0.4) for dims in ([8], [8, 4])
    ]


@pytest.mark.parametrize(("sampler", "num_trials"), [("tpe", 30), ("gp", 12)])
def test_samplers_approach_the_optimum(sampler, num_trials):
    space = SearchSpace({"x": {"low": 0.0, "high": 1.0}}, {"x": None})
    trials = run_search(space, num_trials, lambda v: -(((v["x"] or 0) - 0.3) ** 2), sampler)
    # Uniform sampling has a median error of 0.25.
    errors = [abs(trial.point["x"] - 0.3) for trial in trials[NUM_STARTUP_TRIALS + 1 :]]
    assert statistics.median(errors) < 0.18


@pytest.mark.parametrize("definition", [[], "abc", 3, {"low": 2, "high": 1}, {"low": 1}])
def test_an_invalid_definition_is_named(definition):
    with pytest.raises(InputError, match="search space of rate"):
        SearchSpace({"rate": definition}, {"rate": 1})


def find_pruned_epoch(compute_score, num_complete_trials=5):
    trial = TrialRecord(0, {}, "complete", 1.0, 0.3, best_epoch=10, best_epoch_score=0.3)
    pruner, history = ExtrapolationPruner([trial] * num_complete_trials), TrainingHistory()
    for epoch in range(1, 101):
        history.validation_scores.append(compute_score(epoch))
        try:
            pruner(history)
        except optuna.TrialPruned:
            return epoch
    return None


def test_a_trial_that_saturates_below_the_median_is_pruned():
    assert find_pruned_epoch(lambda epoch: 0.2 - 0.05 / epoch) == 10


def test_nothing_is_pruned_before_enough_trials_are_complete():
    assert find_pruned_epoch(lambda epoch: 0.0, num_complete_trials=3) is None


@pytest.mark.parametrize(
    "compute_score",
    [
        lambda epoch: 0.32 * (1 - math.exp(-epoch / 20)),
        lambda epoch: 0.1 + min(epoch, 60) / 270,
        lambda epoch: 0.05 + 0.3 / (1 + math.exp((20 - epoch) / 4)),
    ],
    ids=["concave", "linear", "sigmoid"],
)
def test_a_slow_trial_that_ends_above_the_median_is_kept(compute_score):
    assert find_pruned_epoch(compute_score) is None
