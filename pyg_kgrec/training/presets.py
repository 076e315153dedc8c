"""Recipes: a model's defaults, or the published hyperparameters."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

from pyg_kgrec.errors import DataWarning
from pyg_kgrec.registry import ModelClass, get_model_name
from pyg_kgrec.settings import validate_preset


def resolve_recipe(model_class: ModelClass, preset: str | None) -> str:
    """Return the recipe that `preset` selects. A model without a published one keeps `default`."""
    validate_preset(preset)
    has_paper_recipe = bool(model_class.merge_class_mappings("paper_hyperparameters"))
    return "paper" if preset == "paper" and has_paper_recipe else "default"


def resolve_hyperparameters(
    model_class: ModelClass, preset: str | None, dataset_name: str, overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """Return all hyperparameters: the defaults, then the preset, then `overrides`."""
    values = {}
    if resolve_recipe(model_class, preset) == "paper":
        values = model_class.merge_class_mappings("paper_hyperparameters")
        values |= _select_published_row(model_class, dataset_name)
    return model_class.complete_hyperparameters({**values, **overrides})


def _select_published_row(model_class: ModelClass, dataset_name: str) -> Mapping[str, Any]:
    """Match `ml-1m-dbpedia` to `ml-1m`, and `Last.FM` to `lastfm`."""
    rows = model_class.paper_dataset_hyperparameters
    for name, row in rows.items():
        letters = "[^a-z0-9]?".join(re.sub("[^a-z0-9]", "", name))
        if re.search(f"(?<![a-z0-9]){letters}(?![a-z0-9])", dataset_name.lower()):
            return row
    if not rows:
        return {}
    fallback_name = next(iter(rows))
    warnings.warn(
        f"{get_model_name(model_class)} has no published hyperparameters for dataset "
        f"{dataset_name!r}; preset 'paper' uses those of {fallback_name}.",
        DataWarning,
        stacklevel=3,
    )
    return rows[fallback_name]
