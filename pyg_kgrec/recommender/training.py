"""`train_recommender`: split, fit, evaluate and refit."""

import os
import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch_geometric.data import HeteroData

from pyg_kgrec.data.schema import describe_dataset, validate_schema
from pyg_kgrec.data.splits import merge_splits, split_interactions
from pyg_kgrec.errors import InputError
from pyg_kgrec.nn.collaborative import CollaborativeGraph
from pyg_kgrec.nn.models.popularity import Popularity
from pyg_kgrec.recommender.evaluation import parse_cutoffs
from pyg_kgrec.recommender.model_file import load_recommender
from pyg_kgrec.recommender.queries import warn_caller
from pyg_kgrec.recommender.recommender import Recommender
from pyg_kgrec.recommender.warm_start import WarmStart, WarmStartTrainer, check_warm_start
from pyg_kgrec.registry import DEFAULT_MODEL, ModelClass, resolve_model_class
from pyg_kgrec.settings import FULL_TRAIN_RATIO
from pyg_kgrec.training.analysis import compute_analyses
from pyg_kgrec.training.devices import resolve_device
from pyg_kgrec.training.distributed import join_process_group
from pyg_kgrec.training.evaluation import create_score_function, evaluate_scores
from pyg_kgrec.training.experiment import Experiment, PreparedSplit, check_protocol, run_experiment
from pyg_kgrec.training.metrics import parse_metric
from pyg_kgrec.training.presets import resolve_hyperparameters, resolve_recipe
from pyg_kgrec.training.trainer import Trainer


def resolve_model(
    model: str | ModelClass | None,
    preset: str | None,
    protocol: str,
    train_ratio: float,
    warm_start: Recommender | None,
    hyperparameters: Mapping[str, Any],
) -> ModelClass:
    """Return the model class, after every check that needs no data."""
    if model is None:
        model = DEFAULT_MODEL if warm_start is None else type(warm_start.model)
    model_class = resolve_model_class(model)
    resolve_recipe(model_class, preset)
    check_protocol(model_class, protocol)
    parse_metric(model_class.complete_hyperparameters(hyperparameters)["validation_metric"])
    if warm_start is not None:
        check_warm_start(warm_start, model_class, protocol, train_ratio)
    return model_class


def train_recommender(
    data: HeteroData,
    model: str | ModelClass | None = None,
    *,
    preset: str | None = None,
    protocol: str = "transductive",
    train_ratio: float = FULL_TRAIN_RATIO,
    shares: tuple[float, float, float] | None = None,
    seed: int = 0,
    top_k: int | Iterable[int] = 10,
    analyses: bool | None = None,
    device: torch.device | str | None = None,
    refit: bool = True,
    warm_start: Recommender | str | os.PathLike[str] | None = None,
    checkpoint_directory: str | os.PathLike[str] | None = None,
    keep_best_on_interrupt: bool = True,
    show_progress: bool = True,
    **hyperparameters: Any,
) -> Recommender:
    """Fit a model with early stopping, evaluate it, and refit it on all interactions.

    Args:
        data: From `load_dataset`, `build_dataset` or `convert_hetero_data`.
        model: A built-in name, `my_model.py:MyModel` or a class. `None` selects the class of
            `warm_start`, or else `ensemble`.
        preset: `paper` selects the published recipe.
        protocol: `transductive`, `new-users` or `new-items`.
        train_ratio: Keeps `train_ratio / 0.8` of the training rows for the evaluated fit.
        shares: The training, validation and test shares under `new-users` and `new-items`.
        seed: Determines the kept rows, the initialisation and the batches.
        top_k: One or several metric cutoffs.
        analyses: Adds breakdowns of the test metrics. `None` adds them under `new-users`.
        device: `None` selects a GPU if there is one.
        refit: Trains again on all rows, for the selected epoch count. Metrics precede the refit.
        warm_start: An earlier recommender or model file, whose weights initialise the model.
        checkpoint_directory: Where a killed run resumes from.
        keep_best_on_interrupt: Ctrl-C returns the best model so far, without a refit.
        show_progress: Draws a progress bar in a terminal or a notebook.
        **hyperparameters: Replace the values of the recipe, or those of `warm_start`.
    """
    validate_schema(data)
    cutoffs = parse_cutoffs(top_k)
    if shares is not None and (protocol == "transductive" or len(shares) != 3):
        raise InputError(
            "shares (--shares) must be three numbers, under protocol new-users or new-items, "
            f"got {shares} under {protocol}."
        )
    device = resolve_device(device)
    if warm_start is not None and not isinstance(warm_start, Recommender):
        warm_start = load_recommender(warm_start, model, device=device)
    model_class = resolve_model(model, preset, protocol, train_ratio, warm_start, hyperparameters)

    with join_process_group(device) as shard:
        start_time = time.perf_counter()
        split_options: dict[str, Any] = (
            {} if shares is None else {"shares": list(map(float, shares))}
        )
        split = split_interactions(data, protocol, train_ratio, seed, **split_options)
        directory = None if checkpoint_directory is None else Path(checkpoint_directory)
        trainer = Trainer(
            seed=int(seed),
            show_progress=show_progress,
            checkpoint_directory=directory,
            keep_best_on_interrupt=keep_best_on_interrupt,
            shard=shard,
        )
        recipe = resolve_recipe(model_class, preset)
        details = {"seed": int(seed), "train_ratio": float(train_ratio), **split_options}
        if warm_start is not None:
            source = WarmStart(warm_start, data)
            split, details["warm_start"] = source.exclude_learned_rows(split)
            trainer = WarmStartTrainer.from_trainer(trainer, source)
            if preset is None:
                recipe = warm_start.result["recipe"]
                hyperparameters = source.get_hyperparameters() | hyperparameters
        name = getattr(data, "dataset_name", "")
        hyperparameters = resolve_hyperparameters(model_class, preset, name, hyperparameters)
        prepared = PreparedSplit(split, device).select_for_model(model_class)
        _ = prepared.graph, prepared.validation
        preparation_seconds = time.perf_counter() - start_time

        experiment = run_experiment(prepared, model_class, hyperparameters, trainer, parts=())
        has_analyses = protocol == "new-users" if analyses is None else analyses
        try:
            result = _evaluate_experiment(experiment, trainer, cutoffs, has_analyses)
        except KeyboardInterrupt:
            # The first Ctrl-C must not lose a finished fit. A second one ends the run.
            if trainer.is_interrupted or not keep_best_on_interrupt:
                raise
            trainer.is_interrupted = True
            result = _evaluate_experiment(experiment, trainer, cutoffs, has_analyses=False)
        result |= {"recipe": recipe, **details, "dataset": describe_dataset(data)}
        result["fit_seconds"] += preparation_seconds
        result["min_rating"] = getattr(data, "read_report", {}).get("min_rating")
        result |= {"is_interrupted": trainer.is_interrupted, "is_refitted": False}

        merged = merge_splits(data)
        recommender = Recommender.from_dataset(experiment.fit.model, prepared.graph, merged, result)
        if refit and not trainer.is_interrupted:
            recommender = _refit_model(recommender, experiment, merged, trainer)
    if result["is_interrupted"]:
        message = "Training was interrupted. The model is the best one so far, without a refit."
        warn_caller(message)
    return recommender


def _evaluate_experiment(
    experiment: Experiment, trainer: Trainer, cutoffs: list[int], has_analyses: bool
) -> dict[str, Any]:
    """Return the summary of a run, with the metrics of the model and of popularity."""
    prepared, graph = experiment.prepared, experiment.prepared.graph
    score_items = create_score_function(experiment.fit.model, graph)
    evaluations = {
        part: evaluate_scores(score_items, getattr(prepared, part), cutoffs, trainer.shard)
        for part in ("validation", "test")
    }
    result = replace(experiment, evaluations=evaluations).summarize_run()
    baseline = run_experiment(prepared, Popularity, {}, Trainer(shard=trainer.shard), cutoffs)
    result["popularity"] = {part: value.metrics for part, value in baseline.evaluations.items()}
    if has_analyses:
        result["analyses"] = compute_analyses(
            score_items, prepared.test, graph, cutoffs, trainer.seed
        )
    return result


def _refit_model(
    evaluated: Recommender, experiment: Experiment, merged: HeteroData, trainer: Trainer
) -> Recommender:
    """Return a recommender trained on all rows, or `evaluated` if the refit is interrupted."""
    fit, result = experiment.fit, evaluated.result
    try:
        graph = CollaborativeGraph.from_hetero_data(merged, experiment.prepared.device)
        refit = replace(trainer, keep_best_on_interrupt=False).fit_model(
            type(fit.model), fit.refit_hyperparameters, graph, validation=None
        )
    except KeyboardInterrupt:
        if not trainer.keep_best_on_interrupt:
            raise
        result["is_interrupted"] = True
        return evaluated
    result |= {"is_refitted": True, "refit_seconds": refit.fit_seconds}
    return Recommender(refit.model, graph, evaluated.vocabularies, graph.interactions, result)
