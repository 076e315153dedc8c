"""A validated request: everything that a worker needs, resolved before any fit."""

from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from pyg_kgrec.benchmark.datasets import StudyDataset, load_datasets
from pyg_kgrec.benchmark.rankings import RankingDirectory
from pyg_kgrec.benchmark.records import FORMAT_VERSION, Cell, Manifest, convert_to_json
from pyg_kgrec.benchmark.settings import ModelVariant, StudySettings
from pyg_kgrec.benchmark.variants import (
    ResolvedModel,
    describe_variant,
    list_variants,
    resolve_variant,
)
from pyg_kgrec.errors import InputError
from pyg_kgrec.settings import FULL_TRAIN_RATIO
from pyg_kgrec.training.experiment import PreparedSplit
from pyg_kgrec.training.ranking import validate_top_k


@dataclass(frozen=True)
class StudyPlan:
    """`models` is keyed by dataset name and label, `rankings` by label, `user_ids` by dataset."""

    datasets: dict[str, StudyDataset]
    models: dict[tuple[str, str], ResolvedModel]
    rankings: dict[str, RankingDirectory]
    user_ids: dict[str, list[str]]
    request: Manifest


def create_plan(settings: StudySettings) -> StudyPlan:
    """Load the datasets and raise `InputError` for anything that would fail later."""
    for cutoff in settings.top_k:
        validate_top_k(cutoff)
    variants = list_variants(settings)
    datasets = load_datasets(settings)
    user_ids = {name: _list_test_users(dataset) for name, dataset in datasets.items()}
    models = {
        (name, variant.label): resolve_variant(variant, name)
        for variant in variants
        for name in datasets
        if variant.model is not None
    }
    rankings = {
        variant.label: RankingDirectory(Path(variant.rankings))
        for variant in variants
        if variant.rankings is not None
    }
    cells = []
    for name, dataset in datasets.items():
        for train_ratio in settings.train_ratios:
            for label in (variant.label for variant in variants):
                num_trials, rankings_hash = 0, ""
                if label in rankings:
                    rankings_hash = rankings[label].validate_files(dataset, train_ratio, settings)
                else:
                    num_points = models[name, label].space.count_points()
                    num_trials = int(min(settings.num_trials, num_points))
                budget = (num_trials, settings.num_seeds)
                cells.append(Cell(name, label, train_ratio, *budget, rankings_hash=rankings_hash))
    request = _describe_request(settings, datasets, variants, models, cells)
    return StudyPlan(datasets, models, rankings, user_ids, request)


def _list_test_users(dataset: StudyDataset) -> list[str]:
    prepared = PreparedSplit(dataset.create_split(FULL_TRAIN_RATIO, 0), torch.device("cpu"))
    for part in ("validation", "test"):
        if len(getattr(prepared, part)) == 0:
            raise InputError(
                f"Dataset {dataset.description['name']} has no {part} rows under protocol "
                f"{dataset.protocol}: no user has enough interactions."
            )
    return dataset.data["user"].external_id[prepared.test.user_index.numpy()].tolist()


def _describe_request(
    settings: StudySettings,
    datasets: dict[str, StudyDataset],
    variants: list[ModelVariant],
    models: dict[tuple[str, str], ResolvedModel],
    cells: list[Cell],
) -> Manifest:
    """Return the manifest of a new study with these settings."""
    model_entries = {}
    for variant in variants:
        resolutions = [(key[0], model) for key, model in models.items() if key[1] == variant.label]
        entry = describe_variant(variant, resolutions)
        model_entries[variant.label] = entry | {"revision": 0, "is_rerunning": False}
    return convert_to_json(
        {
            "format_version": FORMAT_VERSION,
            "description": settings.description,
            "identity": {
                name: getattr(settings, name)
                for name in ("protocol", "shares", "preset", "validation_metric", "sampler")
            },
            "top_k": settings.top_k,
            "diagnostics": settings.diagnostics,
            "reference_model": settings.reference_model,
            "datasets": {
                name: {
                    "identity": dataset.description,
                    "source": dataset.source,
                    "options": dict(settings.dataset_options),
                }
                for name, dataset in datasets.items()
            },
            "models": model_entries,
            "cells": list(map(asdict, cells)),
        }
    )
