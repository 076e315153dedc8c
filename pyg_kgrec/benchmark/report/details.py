"""The details of one table row: its command, hyperparameters, tests, trials and importances."""

import json
import shlex
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import optuna

from pyg_kgrec.benchmark.records import Manifest
from pyg_kgrec.benchmark.report.summary import Row
from pyg_kgrec.benchmark.report.tables import MISSING_VALUE, BestValue, Table, format_number
from pyg_kgrec.benchmark.search import create_memory_study

MIN_IMPORTANCE_TRIALS = 8


def _format_value(value: Any) -> str:
    """Return the text that `--hyperparameter` parses back to `value`."""
    return str(value) if value is None or isinstance(value, str) else json.dumps(value)


def _format_assignments(values: Mapping[str, Any]) -> list[str]:
    return [f"{name}={_format_value(value)}" for name, value in values.items()]


def create_command(manifest: Manifest, row: Row) -> str | None:
    """Return the shell command that repeats the row's run with seed 0."""
    cell, identity = row.state.cell, manifest["identity"]
    dataset, model = manifest["datasets"][cell.dataset], manifest["models"][cell.model]
    if not row.runs:
        return None
    source = dataset["source"] or "DATASET_DIRECTORY"
    options: list[tuple[str, Any]] = [
        ("protocol", identity["protocol"] if identity["protocol"] != "transductive" else None),
        ("shares", ",".join(map(str, identity["shares"] or ())) or None),
        *(("top-k", cutoff) for cutoff in manifest["top_k"]),
    ]
    for name, value in dataset["options"].items():
        flag = name.replace("_columns", "_column").replace("_", "-")
        options += [(flag, entry) for entry in (value if isinstance(value, list) else [value])]
    if row.recipe == "external":
        command = "benchmark"
        options += [("rankings", f"{cell.model}={model['source']}")]
        options += [("train-ratios", cell.train_ratio), ("num-seeds", cell.num_seeds)]
    else:
        command = "train"
        values = {**model["fixed_hyperparameters"], **(row.state.selected_point or {})}
        options = [
            ("model", model["source"]),
            ("preset", "paper" if row.recipe == "paper" else None),
            ("train-ratio", cell.train_ratio),
            *options,
            *(("hyperparameter", assignment) for assignment in _format_assignments(values)),
            ("device", row.runs[0].summary["device"].partition(":")[0]),
            ("seed", row.runs[0].seed),
        ]
    words = ["pyg-kgrec", command, f"./{source}" if source.startswith("-") else source]
    for flag, value in options:
        if value is not None and value is not False:
            words += [f"--{flag}"] if value is True else [f"--{flag}", str(value)]
    return shlex.join(words)


def get_validation_metric(manifest: Manifest, row: Row) -> str:
    hyperparameters = manifest["models"][row.model]["hyperparameters"]
    return hyperparameters[row.state.cell.dataset]["validation_metric"]


def compute_importances(manifest: Manifest, row: Row) -> dict[str, float]:
    """Return Optuna's PED-ANOVA importances, or none if too few trials differ."""
    trials = row.state.trials
    if len(trials) < MIN_IMPORTANCE_TRIALS or len({trial.value for trial in trials} - {None}) < 2:
        return {}
    space = manifest["models"][row.model]["identity"]["search_space"]
    distributions = {
        name: optuna.distributions.json_to_distribution(text) for name, text in space.items()
    }
    evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=0.25)
    with warnings.catch_warnings(action="ignore"):
        study = create_memory_study(distributions, trials)
        return optuna.importance.get_param_importances(study, evaluator=evaluator)


def describe_hyperparameters(row: Row) -> str:
    """Return all values of a final run, with those that the model resolved."""
    values = row.runs[0].summary.get("hyperparameters", {}) if row.runs else {}
    return "  ".join(_format_assignments(values))


def describe_selection(row: Row) -> str:
    return "  ".join(_format_assignments(row.state.selected_point or {}))


def create_detail_tables(manifest: Manifest, row: Row, reference_model: str) -> Iterator[Table]:
    state = row.state
    if row.comparisons:
        yield Table(
            f"Paired t-test against {reference_model}",
            ["metric", "difference", "p", "corrected p"],
            [
                [
                    name,
                    f"{test.difference:+.4f}",
                    f"{test.p_value:.2g}",
                    f"{test.adjusted_p_value:.2g}",
                ]
                for name, test in row.comparisons.items()
            ],
        )
    if errors := [[str(run.seed), run.error] for run in state.runs if run.error]:
        yield Table("Failed final runs", ["seed", "error"], errors, 2)
    if state.trials:
        names, best_trial = list(state.trials[0].point), state.best_trial
        metric = f"validation {get_validation_metric(manifest, row)}"
        yield Table(
            "Trials; the first one has the defaults",
            ["trial", "state", *names, metric, "best epoch", "seconds"],
            [
                [
                    str(trial.index + 1),
                    f"failed, {trial.error}" if trial.error else trial.state,
                    *(_format_value(trial.point[name]) for name in names),
                    (BestValue if trial is best_trial else str)(format_number(trial.value)),
                    str(trial.best_epoch or MISSING_VALUE),
                    f"{trial.seconds:.2f}",
                ]
                for trial in state.trials
            ],
            num_label_columns=2,
        )
