"""Reads and writes the records of a study in an Optuna storage."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial, TrialState

from pyg_kgrec.benchmark.backends import Backend, FileBackend, connect_postgres
from pyg_kgrec.benchmark.records import (
    FORMAT_VERSION,
    Cell,
    CellState,
    Manifest,
    RunRecord,
    TrialRecord,
    compute_digest,
    convert_to_json,
)
from pyg_kgrec.benchmark.search import convert_trial
from pyg_kgrec.errors import InputError


@contextmanager
def silence_optuna() -> Iterator[None]:
    """Suppress Optuna's log line per created study."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(verbosity)


class StudyStore:
    """One Optuna study per cell holds its trials. Three more hold the manifest, users and runs."""

    def __init__(self, backend: Backend, namespace: str = "benchmark") -> None:
        self.backend, self.storage, self.namespace = backend, backend.storage, namespace
        self._study_ids: dict[str, int] = {}

    def acquire_lock(self, *name: Any, blocking: bool = False) -> AbstractContextManager[bool]:
        return self.backend.acquire_lock(self.namespace, *name, blocking=blocking)

    def _get_study_id(self, name: str) -> int:
        if name not in self._study_ids:
            study_name = f"{self.namespace}/{name}"
            with self.acquire_lock("create_study", blocking=True):
                try:
                    self._study_ids[name] = self.storage.get_study_id_from_name(study_name)
                except KeyError:
                    directions = [optuna.study.StudyDirection.MAXIMIZE]
                    self._study_ids[name] = self.storage.create_new_study(directions, study_name)
        return self._study_ids[name]

    def _read_optuna_trials(self, name: str) -> list[FrozenTrial]:
        return self.storage.get_all_trials(self._get_study_id(name), deepcopy=False)

    def _add_record(self, name: str, record: Mapping[str, Any]) -> None:
        trial = optuna.trial.create_trial(
            state=TrialState.COMPLETE, value=0.0, user_attrs={"record": convert_to_json(record)}
        )
        self.storage.create_new_trial(self._get_study_id(name), trial)

    def _read_records(self, name: str) -> list[dict[str, Any]]:
        return [trial.user_attrs["record"] for trial in self._read_optuna_trials(name)]

    def read_manifest(self) -> Manifest | None:
        manifests = self._read_records("manifest")
        if manifests and manifests[-1]["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"The study has format version {manifests[-1]['format_version']}, and this release "
                f"reads versions up to {FORMAT_VERSION}. Upgrade pyg_kgrec."
            )
        return convert_to_json(manifests[-1]) if manifests else None

    def write_manifest(self, manifest: Manifest) -> None:
        if convert_to_json(manifest) != self.read_manifest():
            self._add_record("manifest", manifest)

    def read_user_ids(self) -> dict[str, list[str]]:
        """Return the test users of each dataset hash, in the order of the per-user metrics."""
        return {row["dataset_hash"]: row["user_ids"] for row in self._read_records("users")}

    def add_user_ids(self, dataset_hash: str, user_ids: Sequence[str]) -> None:
        if self.read_user_ids().get(dataset_hash) != user_ids:
            self._add_record("users", {"dataset_hash": dataset_hash, "user_ids": user_ids})

    def read_trials(self, cell: Cell) -> list[TrialRecord]:
        """Return all trials of `cell` by index, including those beyond its budget."""
        records = self._read_records(_get_search_name(cell))
        trials = {record["index"]: TrialRecord(**record) for record in records[::-1]}
        return [trials[index] for index in sorted(trials)]

    def add_trial(
        self, cell: Cell, trial: TrialRecord, distributions: Mapping[str, BaseDistribution]
    ) -> None:
        optuna_trial = convert_trial(distributions, trial, record=asdict(trial))
        self.storage.create_new_trial(self._get_study_id(_get_search_name(cell)), optuna_trial)

    def add_run(self, run: RunRecord) -> None:
        self._add_record("runs", vars(run))

    def read_states(
        self, manifest: Manifest, cells: Sequence[Cell] | None = None
    ) -> list[CellState]:
        """Return the state of `cells`, by default of all cells of `manifest`."""
        records = defaultdict(list)
        for record in self._read_records("runs"):
            records[record["cell_key"]].append(record)
        evaluation_key = compute_digest([manifest["top_k"], manifest["diagnostics"]])
        return [
            CellState(
                cell,
                [trial for trial in self.read_trials(cell) if trial.index < cell.num_trials],
                [RunRecord(**record) for record in records[cell.key]],
                evaluation_key,
            )
            for cell in (list_cells(manifest) if cells is None else cells)
        ]

    def copy_records(self, source: "StudyStore") -> None:
        """Add the records of `source` that this store lacks. The manifest comes last."""
        manifest = source.read_manifest()
        assert manifest is not None
        for name in ("users", *map(_get_search_name, list_cells(manifest)), "runs"):
            copied = {trial.user_attrs["source_number"] for trial in self._read_optuna_trials(name)}
            for trial in source._read_optuna_trials(name):
                if trial.number not in copied:
                    duplicate = optuna.trial.create_trial(
                        state=trial.state,
                        value=trial.value,
                        params=trial.params,
                        distributions=trial.distributions,
                        user_attrs={**trial.user_attrs, "source_number": trial.number},
                    )
                    self.storage.create_new_trial(self._get_study_id(name), duplicate)
        self.write_manifest(manifest)


def list_cells(manifest: Manifest) -> list[Cell]:
    return [Cell(**values) for values in manifest["cells"]]


def _get_search_name(cell: Cell) -> str:
    return f"search/{cell.key}/{cell.dataset:.100}/{cell.model:.100}/{cell.train_ratio}"


@dataclass(frozen=True)
class StudyLocation:
    """Where a study is stored. With `storage_url`, `output_directory` receives a copy."""

    output_directory: Path
    storage_url: str | None = field(default=None, repr=False)
    study_name: str = ""

    @contextmanager
    def open_stores(self) -> Iterator[tuple[StudyStore, StudyStore]]:
        """Yield the store that the workers share and the local one, which may be the same."""
        with silence_optuna():
            if self.storage_url is None:
                local_store = StudyStore(FileBackend(self.output_directory))
                yield local_store, local_store
                return
            with connect_postgres(self.storage_url) as backend:
                shared_store = StudyStore(backend, self.study_name)
                yield shared_store, StudyStore(FileBackend(self.output_directory))
