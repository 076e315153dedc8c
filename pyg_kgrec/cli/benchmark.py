"""The `benchmark`, `report` and `export-splits` commands."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pyg_kgrec import benchmark
from pyg_kgrec.benchmark.study_file import load_settings
from pyg_kgrec.cli.dataset_options import add_dataset_options
from pyg_kgrec.cli.options import (
    CutoffsOption,
    DeviceOption,
    HyperparametersOption,
    PresetOption,
    parse_hyperparameters,
)
from pyg_kgrec.errors import InputError

if TYPE_CHECKING:
    from pyg_kgrec.benchmark.report.build import BenchmarkResult


def _create_option(metavar: str, description: str, **keywords: Any) -> Any:
    return typer.Option(metavar=metavar, help=description, **keywords)


Datasets = Annotated[
    list[str] | None,
    typer.Argument(metavar="DATASET...", help="Dataset names, such as demo, or directories."),
]
TrainRatios = Annotated[
    str | None, _create_option("0.8,0.1", "Sparsity levels. Default: 0.8, all training rows.")
]
NumSeeds = Annotated[int | None, _create_option("N", "Final runs per row. Default: 5.")]
Protocol = Annotated[
    str | None, _create_option("transductive|new-users|new-items", "What is held out.")
]
Shares = Annotated[
    str | None, _create_option("0.7,0.1,0.2", "Training, validation and test users or items.")
]
StudyFile = Annotated[
    Path | None, _create_option("FILE", "Settings as TOML. Other options override them.")
]
ReferenceModel = Annotated[
    str | None, _create_option("MODEL", "What each model is tested against. Default: popularity.")
]


def _split_values(text: str | None) -> list[str] | None:
    return None if text is None else [part.strip() for part in text.split(",") if part.strip()]


def _parse_numbers(flag: str, text: str | None) -> list[float] | None:
    try:
        return None if text is None else list(map(float, _split_values(text) or [""]))
    except ValueError:
        raise InputError(f"{flag} must be comma-separated numbers, got {text!r}.") from None


def _parse_rankings(assignments: Sequence[str] | None) -> dict[str, str]:
    rankings = {}
    for assignment in assignments or ():
        label, _, directory = assignment.partition("=")
        if not (label and directory):
            raise InputError(f"--rankings must be LABEL=DIRECTORY, got {assignment!r}.")
        rankings[label] = directory
    return rankings


def _print_result(result: "BenchmarkResult") -> None:
    print(result.table)
    print(f"Report: {result.output_directory / 'report.html'}", file=sys.stderr)


@add_dataset_options
def benchmark_command(
    datasets: Datasets = None,
    models: Annotated[
        str | None,
        _create_option("A,B", "Names or my_model.py:MyModel. Default: lightkg,lightgcn,ease."),
    ] = None,
    train_ratios: TrainRatios = None,
    num_trials: Annotated[
        int | None, _create_option("N", "Trials per row; 0 runs the defaults. Default: 30.")
    ] = None,
    num_seeds: NumSeeds = None,
    protocol: Protocol = None,
    shares: Shares = None,
    preset: PresetOption = None,
    hyperparameters: HyperparametersOption = None,
    cutoffs: CutoffsOption = None,
    validation_metric: Annotated[
        str | None, _create_option("NAME@K", "Selects epochs and trials. Default: the recipe's.")
    ] = None,
    sampler: Annotated[str | None, _create_option("tpe|gp", "Default: tpe.")] = None,
    reference_model: ReferenceModel = None,
    rankings: Annotated[
        list[str] | None,
        _create_option("LABEL=DIRECTORY", "Add rankings from another framework; repeatable."),
    ] = None,
    diagnostics: Annotated[
        bool, typer.Option("--diagnostics", help="Also report weights, complexity and groups.")
    ] = False,
    study_file: StudyFile = None,
    rerun: Annotated[
        list[str] | None, _create_option("MODEL", "Replace this model's results; repeatable.")
    ] = None,
    storage_url: Annotated[
        str | None,
        _create_option(
            "URL", "postgresql://..., to share the work.", envvar="PYG_KGREC_STORAGE_URL"
        ),
    ] = None,
    study_name: Annotated[
        str | None, _create_option("NAME", "Separates the studies in one database.")
    ] = None,
    num_workers: Annotated[int, _create_option("N", "Local processes.", min=1)] = 1,
    device: DeviceOption = None,
    output_directory: Annotated[
        Path | None, _create_option("DIRECTORY", "Default: benchmark-output.")
    ] = None,
    *,
    dataset_options: dict[str, Any],
) -> None:
    """Compare models: search on validation, test over seeds, and write tables and a report.

    The same command resumes an interrupted study.
    """
    settings: dict[str, Any] = {
        "datasets": datasets or None,
        "dataset_options": dataset_options,
        "models": _split_values(models),
        "rankings": _parse_rankings(rankings),
        "train_ratios": _parse_numbers("--train-ratios", train_ratios),
        "num_trials": num_trials,
        "num_seeds": num_seeds,
        "protocol": protocol,
        "shares": _parse_numbers("--shares", shares),
        "preset": preset,
        "hyperparameters": parse_hyperparameters(hyperparameters),
        "top_k": cutoffs or None,
        "validation_metric": validation_metric,
        "sampler": sampler,
        "reference_model": reference_model,
        "diagnostics": diagnostics or None,
    }
    load_settings(study_file, settings)  # Reports usage errors before torch is imported.
    result = benchmark.run_benchmark(
        study_file=study_file,
        output_directory=output_directory,
        storage_url=storage_url,
        study_name=study_name,
        num_workers=num_workers,
        device=device,
        rerun=rerun or (),
        **settings,
    )
    _print_result(result)


def report_command(
    output_directory: Annotated[Path, typer.Argument(help="The output directory of a benchmark.")],
    reference_model: ReferenceModel = None,
) -> None:
    """Rebuild the tables and the report of a study, finished or not."""
    _print_result(benchmark.build_report(output_directory, reference_model))


@add_dataset_options
def export_splits_command(
    datasets: Datasets = None,
    train_ratios: TrainRatios = None,
    num_seeds: NumSeeds = None,
    protocol: Protocol = None,
    shares: Shares = None,
    study_file: StudyFile = None,
    *,
    output_directory: Annotated[Path, _create_option("DIRECTORY", "Receives the splits.")],
    dataset_options: dict[str, Any],
) -> None:
    """Write a benchmark's exact splits as RecBole and KGAT files, for other frameworks."""
    directories = benchmark.export_splits(
        datasets or None,
        output_directory=output_directory,
        study_file=study_file,
        dataset_options=dataset_options,
        train_ratios=_parse_numbers("--train-ratios", train_ratios),
        num_seeds=num_seeds,
        protocol=protocol,
        shares=_parse_numbers("--shares", shares),
    )
    print(*directories, sep="\n")
