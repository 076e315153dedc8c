"""Study files: `StudySettings` as TOML."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pyg_kgrec.benchmark.settings import (
    StudySettings,
    convert_to_list,
    parse_settings,
    parse_variants,
)
from pyg_kgrec.errors import InputError


def load_settings(study_file: str | Path | None, overrides: Mapping[str, Any]) -> StudySettings:
    """Return the settings of `study_file`, replaced by the `overrides` that are not `None`.

    A name in `overrides["models"]` selects the file's variant with that label, if there is one.
    """
    overrides = {name: value for name, value in overrides.items() if value is not None}
    if study_file is None:
        return parse_settings(overrides)
    path = Path(study_file)
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        _resolve_paths(values, path.parent)
        stored = parse_settings({"datasets": overrides.get("datasets"), **values})
    except OSError as error:
        raise InputError(f"{path}: cannot read the study file: {error.strerror}.") from error
    except ValueError as error:
        raise InputError(f"{path}: {error}") from error
    if "models" in overrides:
        variants: dict[Any, Any] = {variant.label: variant for variant in stored.models}
        overrides["models"] = [
            variants.get(model, model) if isinstance(model, str) else model
            for model in convert_to_list(overrides["models"])
        ]
        labels = [variant.label for variant in parse_variants(overrides["models"])]
        if stored.reference_model not in labels:
            values.pop("reference_model", None)
    for name in ("hyperparameters", "dataset_options", "rankings"):
        overrides[name] = {**getattr(stored, name), **overrides.get(name, {})}
    return parse_settings({**values, **overrides})


def _resolve_paths(values: dict[str, Any], directory: Path) -> None:
    """Make the paths in `values` that exist under `directory` independent of the working one."""

    def resolve_path(entry: Any) -> Any:
        if isinstance(entry, dict) and "model" in entry:
            return {**entry, "model": resolve_path(entry["model"])}
        if isinstance(entry, str) and (directory / (entry.rpartition(":")[0] or entry)).exists():
            return str(directory / entry)
        return entry

    for name in values.keys() & {"datasets", "models"}:
        values[name] = [resolve_path(entry) for entry in convert_to_list(values[name])]
    if isinstance(rankings := values.get("rankings"), dict):
        values["rankings"] = {label: resolve_path(entry) for label, entry in rankings.items()}
