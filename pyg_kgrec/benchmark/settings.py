"""What a study compares, and its budget. Importing this module does not import torch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import product
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from pyg_kgrec.errors import InputError, describe_unknown_name
from pyg_kgrec.registry import BUILT_IN_MODELS, ModelClass, get_model_name, validate_model_name
from pyg_kgrec.settings import (
    FULL_TRAIN_RATIO,
    parse_protocol,
    validate_preset,
    validate_train_ratio,
)

BASELINE_MODEL = "popularity"
SAMPLERS = ("tpe", "gp")
MAX_TRIALS = 10_000
MAX_SEEDS = 1_000
MAX_SWEEP_POINTS = 1_000


@dataclass(frozen=True)
class ModelVariant:
    """One row of the table: a model with fixed hyperparameters, or a directory of rankings.

    Attributes:
        label: The name in results.
        model: A built-in name, `my_model.py:MyModel` or a class.
        hyperparameters: Fixed values, which the search leaves out.
        search_space: Replaces the model's. An empty one disables the search.
        preset: Replaces the study's.
        rankings: A directory of rankings from another framework, in place of `model`.
    """

    label: str
    model: "str | ModelClass | None" = None
    hyperparameters: Mapping[str, Any] = field(default_factory=dict)
    search_space: Mapping[str, Any] | None = None
    preset: str | None = None
    rankings: str | Path | None = None


@dataclass(frozen=True, kw_only=True)
class StudySettings:
    """The keys of a study file, and the keywords of `run_benchmark`. See docs/benchmark.md."""

    description: str = ""
    datasets: Sequence[Any] = ()
    dataset_options: Mapping[str, Any] = field(default_factory=dict)
    models: Sequence[ModelVariant] = ()
    rankings: Mapping[str, str | Path] = field(default_factory=dict)
    train_ratios: Sequence[float] = (FULL_TRAIN_RATIO,)
    num_trials: int = 30
    num_seeds: int = 5
    protocol: str = "transductive"
    shares: Sequence[float] | None = None
    preset: str = "default"
    hyperparameters: Mapping[str, Any] = field(default_factory=dict)
    top_k: Sequence[int] = (10,)
    validation_metric: str | None = None
    sampler: str = "tpe"
    reference_model: str | None = None
    diagnostics: bool = False


_VALUE_TYPES: dict[str, Any] = {
    **dict.fromkeys(("dataset_options", "rankings", "hyperparameters"), Mapping),
    **dict.fromkeys(("num_trials", "num_seeds"), Integral),
    **dict.fromkeys(("description", "protocol", "preset", "validation_metric", "sampler"), str),
    "reference_model": str,
    "diagnostics": bool,
}
_VARIANT_TYPES: dict[str, Any] = {
    "label": str,
    "model": (str, type),
    **dict.fromkeys(("hyperparameters", "search_space", "sweep"), Mapping),
    "preset": str,
}
_ELEMENT_TYPES = {"train_ratios": Real, "shares": Real, "top_k": Integral}


def parse_settings(values: Mapping[str, Any]) -> StudySettings:
    """Validate the names, types and ranges of `values`. `None` selects a default."""
    known_names = [setting.name for setting in fields(StudySettings)]
    values = {name: value for name, value in values.items() if value is not None}
    for name, value in values.items():
        if name not in known_names:
            raise InputError(describe_unknown_name("study setting", name, known_names))
        if name in _VALUE_TYPES:
            _check_type(name, value, _VALUE_TYPES[name])
        else:
            values[name] = convert_to_list(value)
    for name, element_type in _ELEMENT_TYPES.items():
        if name in values:
            if not values[name]:
                raise InputError(f"{name} must not be empty.")
            for element in values[name]:
                _check_type(f"Each of {name}", element, element_type)
            values[name] = list(map(int if element_type is Integral else float, values[name]))
    values["models"] = parse_variants(values.get("models", ()))
    settings = StudySettings(**values)
    validate_preset(settings.preset)
    for train_ratio in settings.train_ratios:
        validate_train_ratio(train_ratio)
    _check_range("num_trials", settings.num_trials, 0, MAX_TRIALS)
    _check_range("num_seeds", settings.num_seeds, 1, MAX_SEEDS)
    if settings.sampler not in SAMPLERS:
        raise InputError(describe_unknown_name("sampler", settings.sampler, SAMPLERS))
    if settings.shares is not None:
        if len(settings.shares) != 3:
            raise InputError(f"shares must be training,validation,test, got {settings.shares}.")
        if settings.protocol == "transductive":
            raise InputError("shares (--shares) needs protocol new-users or new-items.")
    if not settings.datasets:
        raise InputError("No dataset: pass DATASET, or a study file (--study-file) with datasets.")
    return replace(
        settings,
        protocol=str(parse_protocol(settings.protocol)),
        train_ratios=list(dict.fromkeys(settings.train_ratios)),
        top_k=sorted(set(settings.top_k)),
        num_trials=int(settings.num_trials),
        num_seeds=int(settings.num_seeds),
    )


def convert_to_list(value: Any) -> list[Any]:
    """Return the elements of a sequence or an array, or else `[value]`."""
    value = value.tolist() if hasattr(type(value), "tolist") else value
    return list(value) if isinstance(value, list | tuple | range) else [value]


def _check_range(name: str, value: int, minimum: int, maximum: int) -> None:
    if not minimum <= value <= maximum:
        flag = "--" + name.replace("_", "-")
        raise InputError(f"{name} ({flag}) must be in [{minimum}, {maximum}], got {value}.")


def _check_type(name: str, value: Any, expected_type: Any) -> None:
    if not isinstance(value, expected_type) or isinstance(value, bool) != (expected_type is bool):
        names = {Integral: "an integer", Real: "a number", Mapping: "a table", bool: "a boolean"}
        raise InputError(f"{name} must be {names.get(expected_type, 'a string')}, got {value!r}.")


def parse_variants(entries: Sequence[Any]) -> list[ModelVariant]:
    """Convert names, classes and mappings to variants. A `sweep` gives one per combination."""
    variants = []
    for entry in entries:
        if isinstance(entry, ModelVariant):
            variants.append(entry)
            continue
        values = dict(entry) if isinstance(entry, Mapping) else {"model": entry}
        for name, value in values.items():
            if name not in _VARIANT_TYPES:
                raise InputError(describe_unknown_name("model setting", name, _VARIANT_TYPES))
            _check_type(name, value, _VARIANT_TYPES[name])
        if "model" not in values:
            raise InputError(f"An entry of models has no key 'model': {entry!r}.")
        sweep = {name: convert_to_list(row) for name, row in values.pop("sweep", {}).items()}
        if not 0 < math.prod(map(len, sweep.values())) <= MAX_SWEEP_POINTS:
            raise InputError(f"A sweep must have 1 to {MAX_SWEEP_POINTS} combinations: {entry!r}.")
        variant = ModelVariant(**{"label": _derive_label(values["model"]), **values})
        for combination in product(*sweep.values()):
            point = dict(zip(sweep, combination, strict=True))
            label = " ".join([variant.label, *(f"{name}={value}" for name, value in point.items())])
            hyperparameters = {**variant.hyperparameters, **point}
            variants.append(replace(variant, label=label, hyperparameters=hyperparameters))
    return variants


def _derive_label(model: "str | ModelClass") -> str:
    if not isinstance(model, str):
        return get_model_name(model)
    validate_model_name(model)
    return model.lower() if model.lower() in BUILT_IN_MODELS else model.rpartition(":")[2]


def find_label(kind: str, name: str, labels: Sequence[str]) -> str:
    """Return the label that `name` spells, in any letter case or as `my_model.py:MyModel`."""
    for candidate in (name, name.rpartition(":")[2]):
        matches = [label for label in labels if label.casefold() == candidate.casefold()]
        if matches:
            return candidate if candidate in matches else matches[0]
    raise InputError(describe_unknown_name(kind, name, labels))
