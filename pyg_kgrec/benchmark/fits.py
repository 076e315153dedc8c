"""One trial or one final run, as a record."""

import platform
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import optuna
import torch
import torch_geometric

from pyg_kgrec import __version__
from pyg_kgrec.benchmark.diagnostics import compute_diagnostics
from pyg_kgrec.benchmark.pruning import ExtrapolationPruner
from pyg_kgrec.benchmark.rankings import read_ranking
from pyg_kgrec.benchmark.records import (
    Manifest,
    Point,
    RunRecord,
    TrialRecord,
    encode_user_metrics,
)
from pyg_kgrec.benchmark.variants import ResolvedModel
from pyg_kgrec.errors import DivergenceError, InsufficientMemoryError
from pyg_kgrec.nn.models.base import RecommendationModel
from pyg_kgrec.training.experiment import PreparedSplit, run_experiment
from pyg_kgrec.training.metrics import parse_metric
from pyg_kgrec.training.trainer import Trainer

SEARCH_SEED = 0
_MEMORY_ERRORS = (InsufficientMemoryError, MemoryError, torch.OutOfMemoryError)


@dataclass
class _Outcome:
    seconds: float = 0.0
    error: str | None = None


@contextmanager
def _catch_fit_failure() -> Iterator[_Outcome]:
    """Time a fit, and record divergence or exhausted memory. Any other exception propagates."""
    outcome, start_time = _Outcome(), time.perf_counter()
    try:
        yield outcome
    except DivergenceError as error:
        outcome.error = f"diverged: {error}"
    except (*_MEMORY_ERRORS, RuntimeError) as error:
        # The CPU allocator raises a plain RuntimeError.
        if not isinstance(error, _MEMORY_ERRORS) and "DefaultCPUAllocator" not in str(error):
            raise
        outcome.error = f"out of memory: {error!s:.400}"
    outcome.seconds = time.perf_counter() - start_time


def run_trial(
    model: ResolvedModel,
    prepared: PreparedSplit,
    index: int,
    point: Point,
    earlier_trials: Sequence[TrialRecord],
) -> TrialRecord:
    """Fit `point` and evaluate it on validation. The test part is never built."""
    hyperparameters = model.hyperparameters | model.space.decode_point(point)
    name, cutoff = parse_metric(hyperparameters["validation_metric"])
    # Members would report their own epochs to the same callback.
    has_members = model.model_class.fit_members is not RecommendationModel.fit_members
    pruner = None if has_members else ExtrapolationPruner(earlier_trials)
    trainer = Trainer(SEARCH_SEED, epoch_callback=pruner)
    trial = TrialRecord(index, point, "failed", 0.0)
    with _catch_fit_failure() as outcome:
        try:
            experiment = run_experiment(
                prepared, model.model_class, hyperparameters, trainer, [cutoff], ["validation"]
            )
        except optuna.TrialPruned:
            trial = replace(trial, state="pruned")
        else:
            history = experiment.fit.history
            trial = replace(
                trial,
                state="complete",
                value=experiment.evaluations["validation"].metrics[f"{name}@{cutoff}"],
                best_epoch=history.best_epoch,
                best_epoch_score=max(history.validation_scores, default=None),
            )
    return replace(trial, seconds=outcome.seconds, error=outcome.error)


def run_final_fit(
    run: RunRecord, model: ResolvedModel, prepared: PreparedSplit, point: Point, manifest: Manifest
) -> RunRecord:
    """Return `run` with the results of fitting `point` under `run.seed`."""
    hyperparameters = model.hyperparameters | model.space.decode_point(point)
    cutoffs = manifest["top_k"]
    with _catch_fit_failure() as outcome:
        experiment = run_experiment(
            prepared, model.model_class, hyperparameters, Trainer(run.seed), cutoffs
        )
        diagnostics = {}
        if manifest["diagnostics"] or prepared.protocol != "transductive":
            diagnostics = compute_diagnostics(experiment, cutoffs, run.seed)
        run = replace(
            run,
            summary=experiment.summarize_run(),
            diagnostics=diagnostics,
            encoded_user_metrics=encode_user_metrics(experiment.evaluations["test"].user_metrics),
        )
    return replace(run, seconds=outcome.seconds, error=outcome.error)


def evaluate_ranking_file(
    run: RunRecord, path: Path, prepared: PreparedSplit, cutoffs: Sequence[int]
) -> RunRecord:
    """Return `run` with the test metrics of the rankings in `path`."""
    ranking = read_ranking(path, prepared, max(cutoffs))
    evaluation = prepared.test.evaluate_ranking(ranking, cutoffs)
    return replace(
        run,
        summary={"test": evaluation.metrics, "device": "external"},
        encoded_user_metrics=encode_user_metrics(evaluation.user_metrics),
    )


@cache
def describe_environment(
    device: torch.device, num_threads: int, num_workers: int
) -> dict[str, Any]:
    is_cuda = device.type == "cuda"
    return {
        "hardware": torch.cuda.get_device_name(device) if is_cuda else f"{platform.machine()} CPU",
        "threads per worker": num_threads,
        "workers": num_workers,
        "python": platform.python_version(),
        "pyg_kgrec": __version__,
        **{module.__name__: str(module.__version__) for module in (torch, torch_geometric, optuna)},
    }
