"""Search spaces, and the proposal of points that no trial has used."""

import json
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
    distribution_to_json,
)
from optuna.trial import FrozenTrial, TrialState

from pyg_kgrec.benchmark.records import Point, TrialRecord, convert_to_json
from pyg_kgrec.errors import InputError

NUM_STARTUP_TRIALS = 6
MAX_REPEATED_PROPOSALS = 4
MAX_ENUMERATED_POINTS = 100_000
TRIAL_STATES = {
    "complete": TrialState.COMPLETE,
    "pruned": TrialState.PRUNED,
    "failed": TrialState.FAIL,
}


class SearchSpace:
    """Optuna distributions by hyperparameter name, and the model's defaults as a point.

    Optuna stores scalars only, so a point holds labels: a scalar itself, or else its JSON text.

    Args:
        definitions: For each name a list of choices, an Optuna distribution, or a mapping with
            `low`, `high` and optionally `log` or `step`.
        defaults: The values of the first trial. They may lie outside of the distributions.
    """

    def __init__(self, definitions: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        self._values: dict[tuple[str, Any], Any] = {}
        self.distributions = {
            name: self._parse_distribution(name, definition)
            for name, definition in sorted(definitions.items())
        }
        self.default_point = {name: self._add_label(name, defaults[name]) for name in definitions}

    def _add_label(self, name: str, value: Any) -> Any:
        label = convert_to_json(value)
        label = json.dumps(label) if isinstance(label, list | dict) else label
        self._values.setdefault((name, label), value)
        return label

    def _parse_distribution(self, name: str, definition: Any) -> BaseDistribution:
        if isinstance(definition, CategoricalDistribution):
            definition = definition.choices
        if isinstance(definition, list | tuple | range) and definition:
            labels = dict.fromkeys(self._add_label(name, value) for value in definition)
            return CategoricalDistribution(list(labels))
        if isinstance(definition, BaseDistribution):
            return definition
        try:
            is_integer = all(isinstance(definition[bound], int) for bound in ("low", "high"))
            return (IntDistribution if is_integer else FloatDistribution)(**definition)
        except (LookupError, TypeError, ValueError) as error:
            raise InputError(
                f"The search space of {name} must be a non-empty list, an Optuna distribution or "
                f"a table with low, high and optionally log or step, got {definition!r}."
            ) from error

    def decode_point(self, point: Point) -> dict[str, Any]:
        """Return the hyperparameter values of `point`."""
        return {name: self._values.get((name, label), label) for name, label in point.items()}

    def describe_distributions(self) -> dict[str, str]:
        return {name: distribution_to_json(entry) for name, entry in self.distributions.items()}

    def iterate_extreme_values(self) -> Iterator[dict[str, Any]]:
        """Yield each choice and each bound as a single hyperparameter."""
        for name, entry in self.distributions.items():
            bounds = (getattr(entry, "low", None), getattr(entry, "high", None))
            for label in getattr(entry, "choices", bounds):
                yield self.decode_point({name: label})

    def count_points(self) -> float:
        """Return the number of distinct trials, the defaults included. An empty space has none."""
        if not self.distributions:
            return 0
        has_extra_point = not contains_point(self.distributions, self.default_point)
        return self._count_grid_points() + has_extra_point

    def _count_grid_points(self) -> float:
        return math.prod(map(_count_values, self.distributions.values()))

    def propose_points(
        self, trials: Sequence[TrialRecord], sampler_name: str, seed: int
    ) -> Iterator[Point]:
        """Yield points that differ from the defaults and from all `trials`, best proposal first.

        A sampler that keeps repeating itself on a grid is replaced by the unused points nearest
        to its first proposal.
        """
        used_keys = {get_point_key(self.default_point), *(get_point_key(t.point) for t in trials)}
        sampler_class = {"tpe": optuna.samplers.TPESampler, "gp": optuna.samplers.GPSampler}
        sampler = sampler_class[sampler_name](seed=seed, n_startup_trials=NUM_STARTUP_TRIALS)
        study = create_memory_study(self.distributions, trials, sampler)
        is_enumerable = self._count_grid_points() <= MAX_ENUMERATED_POINTS
        proposals: list[Point] = []
        while len(proposals) < MAX_REPEATED_PROPOSALS or not is_enumerable:
            if len(proposals) == MAX_REPEATED_PROPOSALS:
                study.sampler = optuna.samplers.RandomSampler(seed)
            proposals.append(study.ask(self.distributions).params)
            if get_point_key(proposals[-1]) not in used_keys:
                yield proposals[-1]

        target = list(proposals[0].values())
        grid = list(product(*map(_list_values, self.distributions.values())))
        random.Random(seed).shuffle(grid)
        for labels in sorted(grid, key=lambda row: sum(map(_is_different, row, target))):
            point = dict(zip(self.distributions, labels, strict=True))
            if get_point_key(point) not in used_keys:
                yield point


def _round_label(label: Any) -> Any:
    """Equate `1` with `1.0`, and `0.3` with `0.1 + 0.2` from a stepped distribution."""
    is_number = isinstance(label, int | float) and not isinstance(label, bool)
    return float(f"{label:.12g}") if is_number else label


def _is_different(left: Any, right: Any) -> bool:
    return _round_label(left) != _round_label(right)


def get_point_key(point: Point) -> str:
    return json.dumps({name: _round_label(label) for name, label in point.items()}, sort_keys=True)


def _count_values(distribution: Any) -> float:
    if isinstance(distribution, CategoricalDistribution):
        return len(distribution.choices)
    if distribution.single():
        return 1
    if distribution.step is None:
        return math.inf
    return round((distribution.high - distribution.low) / distribution.step) + 1


def _list_values(distribution: Any) -> Sequence[Any]:
    if isinstance(distribution, CategoricalDistribution):
        return distribution.choices
    low, high, step = distribution.low, distribution.high, distribution.step or 0
    return [min(low + index * step, high) for index in range(int(_count_values(distribution)))]


def contains_point(distributions: Mapping[str, BaseDistribution], point: Point) -> bool:
    try:
        return all(
            entry._contains(entry.to_internal_repr(point[name]))
            for name, entry in distributions.items()
        )
    except ValueError:
        return False


def convert_trial(
    distributions: Mapping[str, BaseDistribution], trial: TrialRecord, **user_attrs: Any
) -> FrozenTrial:
    """Return the Optuna trial of a record. A point outside of `distributions` has no parameters."""
    is_inside = contains_point(distributions, trial.point)
    return optuna.trial.create_trial(
        state=TRIAL_STATES[trial.state],
        value=trial.value,
        params=trial.point if is_inside else {},
        distributions=dict(distributions) if is_inside else {},
        user_attrs=user_attrs,
    )


def create_memory_study(
    distributions: Mapping[str, BaseDistribution],
    trials: Sequence[TrialRecord],
    sampler: optuna.samplers.BaseSampler | None = None,
) -> optuna.Study:
    """Return an in-memory study of the `trials` inside of `distributions`.

    Samplers ignore failed trials and would return to their region, so those and the pruned ones
    count as complete, with the lowest value so far.
    """
    lowest_value = min((trial.value for trial in trials if trial.value is not None), default=0.0)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    for trial in trials:
        if trial.state != "complete":
            trial = TrialRecord(trial.index, trial.point, "complete", trial.seconds, lowest_value)
        if (optuna_trial := convert_trial(distributions, trial)).params:
            study.add_trial(optuna_trial)
    return study
