"""`run_benchmark`: from settings to a finished study and its report."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from pyg_kgrec.benchmark.backends import JOURNAL_FILE
from pyg_kgrec.benchmark.manifest import find_study_conflicts, merge_request
from pyg_kgrec.benchmark.plan import StudyPlan, create_plan
from pyg_kgrec.benchmark.pool import (
    WorkerResources,
    assign_resources,
    start_child_workers,
    use_resources,
)
from pyg_kgrec.benchmark.progress import track_progress
from pyg_kgrec.benchmark.records import Cell, Manifest, compute_digest
from pyg_kgrec.benchmark.report.build import OUTPUT_FILES, BenchmarkResult, build_report
from pyg_kgrec.benchmark.settings import convert_to_list, find_label
from pyg_kgrec.benchmark.store import StudyLocation, StudyStore
from pyg_kgrec.benchmark.study_file import load_settings
from pyg_kgrec.benchmark.worker import Job, Worker
from pyg_kgrec.errors import InputError

DEFAULT_OUTPUT_DIRECTORY = Path("benchmark-output")


def run_benchmark(
    datasets: Any = None,
    models: Any = None,
    *,
    study_file: str | Path | None = None,
    output_directory: str | Path | None = None,
    storage_url: str | None = None,
    study_name: str | None = None,
    num_workers: int = 1,
    device: torch.device | str | None = None,
    rerun: str | Sequence[str] = (),
    show_progress: bool = True,
    **settings: Any,
) -> BenchmarkResult:
    """Search each model on validation, run its best trial over seeds on test, and write a report.

    A repeated call resumes or extends the stored study. See docs/benchmark.md.

    Args:
        datasets: One or more names, directories or `HeteroData`.
        models: Names, `my_model.py:MyModel`, classes, or mappings with `model` and any of `label`,
            `hyperparameters`, `search_space`, `sweep` and `preset`. Popularity is always added.
        study_file: A TOML file of settings, which the other arguments override.
        output_directory: Defaults to `benchmark-output`, or to a subdirectory of it if it holds
            another study.
        storage_url: A `postgresql://` URL, through which several machines share the work.
        study_name: Separates the studies in one database. Defaults to a dataset's name.
        num_workers: The number of local processes.
        device: `cpu`, `cuda` or `cuda:N`. Defaults to the GPUs, if there are any.
        rerun: The labels of models whose stored results are replaced.
        show_progress: Shows the finished fits and the time left on stderr.
        **settings: The fields of `StudySettings`, such as `train_ratios`, `num_trials`,
            `num_seeds`, `protocol`, `preset` and `top_k`.
    """
    study = load_settings(study_file, {"datasets": datasets, "models": models, **settings})
    resources = assign_resources(num_workers, device)
    plan = create_plan(study)
    labels = list(plan.request["models"])
    rerun_labels = [find_label("model to rerun", name, labels) for name in convert_to_list(rerun)]
    request: Manifest = plan.request | {"has_database": storage_url is not None}
    directory = Path(output_directory or _select_default_directory(request))
    _check_output_directory(directory)
    location = StudyLocation(directory, storage_url, study_name or min(plan.datasets))
    with location.open_stores() as (store, local_store):
        manifest = _register_request(store, local_store, plan, request, rerun_labels)
        cells = [
            Cell(**cell | {"revision": manifest["models"][cell["model"]]["revision"]})
            for cell in request["cells"]
        ]
        job = Job(plan, manifest, cells, location, len(resources.devices))
        _run_workers(job, store, local_store, resources, show_progress)
    return build_report(directory)


def _select_default_directory(request: Manifest) -> Path:
    """Return the default directory, unless it holds a study that `request` cannot extend."""
    if not (DEFAULT_OUTPUT_DIRECTORY / JOURNAL_FILE).exists():
        return DEFAULT_OUTPUT_DIRECTORY
    hashes = {name: row["identity"]["dataset_hash"] for name, row in request["datasets"].items()}
    digest = compute_digest([hashes, request["identity"], request["has_database"]])
    name = re.sub(r"[^\w-]+", "_", min(hashes))[:60]
    subdirectory = DEFAULT_OUTPUT_DIRECTORY / f"{name}-{digest[:6]}"
    with StudyLocation(DEFAULT_OUTPUT_DIRECTORY).open_stores() as (store, _):
        stored = store.read_manifest() or request
    if stored["has_database"] != request["has_database"] or find_study_conflicts(stored, request):
        return subdirectory
    return DEFAULT_OUTPUT_DIRECTORY


def _check_output_directory(directory: Path) -> None:
    """Refuse to overwrite a file that no study wrote. A study creates its journal first."""
    for name in OUTPUT_FILES:
        if (directory / name).exists() and not (directory / JOURNAL_FILE).exists():
            raise InputError(
                f"{directory / name} exists and would be overwritten, but {directory} holds no "
                "study. Use another --output-directory."
            )


def _register_request(
    store: StudyStore,
    local_store: StudyStore,
    plan: StudyPlan,
    request: Manifest,
    rerun_labels: Sequence[str],
) -> Manifest:
    with store.acquire_lock("manifest", blocking=True):
        # A local manifest is always a copy of an earlier shared one, so it is read first.
        local, stored = local_store.read_manifest(), store.read_manifest()
        if local and local["has_database"] and not request["has_database"]:
            raise InputError(
                "output_directory holds the copy of a study in a database. Pass --storage-url, "
                "or use another --output-directory."
            )
        if local and local["study_id"] != (stored or {}).get("study_id"):
            raise InputError(
                "output_directory holds a study that is not the one under this --storage-url and "
                "--study-name. Use another --output-directory."
            )
        states = store.read_states(stored) if stored else []
        fitted_labels = {state.cell.model for state in states if state.trials or state.all_runs}
        manifest = merge_request(stored, request, rerun_labels, fitted_labels)
        for name, user_ids in plan.user_ids.items():
            store.add_user_ids(plan.datasets[name].description["dataset_hash"], user_ids)
        store.write_manifest(manifest)
    return manifest


def _finish_reruns(store: StudyStore, job: Job) -> None:
    """Let the next `--rerun` of the job's models start anew."""
    with store.acquire_lock("manifest", blocking=True):
        manifest = store.read_manifest()
        assert manifest is not None
        for cell in job.cells:
            if manifest["models"][cell.model]["revision"] == cell.revision:
                manifest["models"][cell.model]["is_rerunning"] = False
        store.write_manifest(manifest)


def _run_workers(
    job: Job,
    store: StudyStore,
    local_store: StudyStore,
    resources: WorkerResources,
    show_progress: bool,
) -> None:
    device = resources.devices[0]
    with (
        use_resources(device, resources.num_threads),
        start_child_workers(job, resources) as check_children,
        track_progress(
            lambda: store.read_states(job.manifest, job.cells), job.num_workers, show_progress
        ) as update_progress,
    ):

        def report_progress() -> None:
            check_children()
            update_progress()

        worker = Worker(job, store, local_store, device, report_progress)
        worker.update_output_directory()
        worker.run_until_finished()
    _finish_reruns(store, job)
    worker.update_output_directory()
