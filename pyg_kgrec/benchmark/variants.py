"""Resolves the variants of a study to classes, hyperparameters and search spaces."""

import ast
import inspect
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from pyg_kgrec.benchmark.records import compute_digest, convert_to_json
from pyg_kgrec.benchmark.search import SearchSpace
from pyg_kgrec.benchmark.settings import BASELINE_MODEL, ModelVariant, StudySettings
from pyg_kgrec.errors import InputError, describe_unknown_name
from pyg_kgrec.registry import (
    BUILT_IN_MODELS,
    ModelClass,
    compute_source_hash,
    get_model_name,
    resolve_model_class,
)
from pyg_kgrec.settings import parse_protocol
from pyg_kgrec.training.experiment import check_protocol
from pyg_kgrec.training.metrics import parse_metric
from pyg_kgrec.training.presets import resolve_hyperparameters, resolve_recipe

DEFAULT_MODELS = ("lightkg", "lightgcn", "ease")


@dataclass(frozen=True)
class ResolvedModel:
    """A variant on one dataset. `hyperparameters` are complete, and precede the search."""

    variant: ModelVariant
    hyperparameters: dict[str, Any]
    space: SearchSpace

    @cached_property
    def model_class(self) -> ModelClass:
        assert self.variant.model is not None
        return resolve_model_class(self.variant.model)


def list_variants(settings: StudySettings) -> list[ModelVariant]:
    """Return all rows of the table, with the study's preset and fixed hyperparameters applied."""
    variants = list(settings.models)
    if not variants and not settings.rankings:
        protocol = parse_protocol(settings.protocol)
        variants = [
            ModelVariant(name, name)
            for name in DEFAULT_MODELS
            if protocol in resolve_model_class(name).supported_protocols
        ]
    variants += [ModelVariant(label, rankings=path) for label, path in settings.rankings.items()]
    if all(variant.label != BASELINE_MODEL for variant in variants):
        variants.append(ModelVariant(BASELINE_MODEL, BASELINE_MODEL))

    shared_values = dict(settings.hyperparameters)
    if settings.validation_metric is not None:
        name, cutoff = parse_metric(settings.validation_metric)
        shared_values["validation_metric"] = f"{name}@{cutoff}"
    known_names: set[str] = set()
    variants_by_label: dict[str, ModelVariant] = {}
    for variant in variants:
        if variant.model is not None:
            model_class = resolve_model_class(variant.model)
            check_protocol(model_class, settings.protocol)
            defaults = model_class.complete_hyperparameters({})
            known_names |= defaults.keys()
            values = {name: value for name, value in shared_values.items() if name in defaults}
            variant = replace(
                variant,
                hyperparameters={**values, **variant.hyperparameters},
                preset=resolve_recipe(model_class, variant.preset or settings.preset),
            )
        if variant.label == BASELINE_MODEL and _describe_source(variant) != BASELINE_MODEL:
            raise InputError(f"The label {BASELINE_MODEL!r} is reserved for that model.")
        if variants_by_label.setdefault(variant.label, variant) != variant:
            raise InputError(f"Two models have the label {variant.label!r}. Set distinct labels.")
    if unknown_names := shared_values.keys() - known_names:
        raise InputError(describe_unknown_name("hyperparameter", min(unknown_names), known_names))
    return list(variants_by_label.values())


def resolve_variant(variant: ModelVariant, dataset_name: str) -> ResolvedModel:
    """Validate the fixed hyperparameters and every value of the search space."""
    assert variant.model is not None
    model_class, fixed = resolve_model_class(variant.model), variant.hyperparameters
    definitions = variant.search_space
    if definitions is None:
        is_paper = variant.preset == "paper"
        definitions = model_class.paper_search_space if is_paper else model_class.search_space
    definitions = {name: entry for name, entry in definitions.items() if name not in fixed}
    try:
        values = resolve_hyperparameters(model_class, variant.preset, dataset_name, fixed)
        parse_metric(values["validation_metric"])
        for name in definitions:
            searchable_names = values.keys() - {"validation_metric"}
            if name not in searchable_names:
                raise InputError(describe_unknown_name("search parameter", name, searchable_names))
        space = SearchSpace(definitions, values)
        for extreme_value in space.iterate_extreme_values():
            model_class.complete_hyperparameters(extreme_value)
    except InputError as error:
        raise InputError(f"Model {variant.label}: {error}") from error
    return ResolvedModel(variant, values, space)


def describe_variant(variant: ModelVariant, models: Sequence[tuple[str, ResolvedModel]]) -> Any:
    """Return the manifest entry of a variant, given its resolution per dataset name."""
    entry: dict[str, Any] = {"source": _describe_source(variant)}
    if variant.model is None:
        return entry | {"identity": {"recipe": "external"}, "hyperparameters": {}}
    model_class = resolve_model_class(variant.model)
    entry["fixed_hyperparameters"] = dict(variant.hyperparameters)
    entry["identity"] = {
        "class": get_model_name(model_class),
        "recipe": variant.preset,
        "source_hash": _compute_code_hash(model_class),
        "search_space": models[0][1].space.describe_distributions(),
    }
    entry["hyperparameters"] = {name: model.hyperparameters for name, model in models}
    return convert_to_json(entry)


def _describe_source(variant: ModelVariant) -> str:
    """Return the value of `--model` that selects the variant's class, or its rankings."""
    if variant.model is None:
        return str(variant.rankings)
    model_class = resolve_model_class(variant.model)
    if (name := get_model_name(model_class)) in BUILT_IN_MODELS:
        return name
    if isinstance(variant.model, str):
        return variant.model
    return f"{getattr(sys.modules.get(model_class.__module__), '__file__', 'FILE.py')}:{name}"


def _compute_code_hash(model_class: ModelClass) -> str | None:
    """Digest a user's source. In a script or a notebook, the call of the benchmark is left out."""
    if model_class.__module__ != "__main__":
        return compute_source_hash(model_class)
    if (file_name := getattr(sys.modules["__main__"], "__file__", "")).endswith(".py"):
        statements = map(ast.dump, ast.parse(Path(file_name).read_bytes()).body)
        return compute_digest([text for text in statements if "run_benchmark" not in text])
    functions = inspect.getmembers(model_class, inspect.isfunction)
    try:
        return compute_digest(
            [inspect.getsource(entry) for _, entry in functions if entry.__module__ == "__main__"]
        )
    except OSError:
        return None
