"""The loop of one worker. Workers coordinate through the store's locks and nothing else."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

import torch

from pyg_kgrec.benchmark import fits
from pyg_kgrec.benchmark.datasets import SplitCache
from pyg_kgrec.benchmark.plan import StudyPlan
from pyg_kgrec.benchmark.records import Cell, CellState, Manifest, RunRecord
from pyg_kgrec.benchmark.report.results import write_results_file
from pyg_kgrec.benchmark.search import get_point_key
from pyg_kgrec.benchmark.store import StudyLocation, StudyStore

IDLE_SECONDS = 0.1


@dataclass(frozen=True)
class Job:
    """What the workers of one command share. `cells` are the requested ones of `manifest`."""

    plan: StudyPlan
    manifest: Manifest
    cells: list[Cell]
    location: StudyLocation
    num_workers: int = 1


@dataclass
class Worker:
    """Runs the pending fits of `job`. `report_progress` is called between fits, and may raise."""

    job: Job
    store: StudyStore
    local_store: StudyStore
    device: torch.device
    report_progress: Callable[[], None] = lambda: None
    splits: SplitCache = field(init=False)

    def __post_init__(self) -> None:
        self.splits = SplitCache(self.job.plan.datasets, self.device)

    def run_until_finished(self) -> None:
        """Return when every fit is stored, whichever worker ran it."""
        while cells := self._list_pending_cells():
            fit_count = 0
            for has_run in self._run_unclaimed_work(cells):
                fit_count += has_run
                self.report_progress()
            # Sharing a search comes last: a search with one worker is deterministic.
            if not fit_count and not any(map(self._run_next_trial, cells)):
                time.sleep(IDLE_SECONDS)
            self.report_progress()

    def _list_pending_cells(self) -> list[Cell]:
        states = self.store.read_states(self.job.manifest, self.job.cells)
        return [state.cell for state in states if state.num_pending_fits]

    def _read_state(self, cell: Cell) -> CellState:
        return self.store.read_states(self.job.manifest, [cell])[0]

    def _run_unclaimed_work(self, cells: Sequence[Cell]) -> Iterator[bool]:
        """Yield whether each attempted fit ran. Fits on the same split are consecutive."""
        for _, iterator in groupby(cells, lambda cell: (cell.dataset, cell.train_ratio)):
            group = list(iterator)
            for cell in group:
                with self.store.acquire_lock("search", cell.key) as is_locked:
                    while is_locked and self._run_next_trial(cell):
                        yield True
            for seed in range(group[0].num_seeds):
                for cell in group:
                    yield self._run_seed(cell, seed)

    def _run_next_trial(self, cell: Cell) -> bool:
        finished_indices = {trial.index for trial in self.store.read_trials(cell)}
        for index in range(cell.num_trials):
            if index not in finished_indices:
                with self.store.acquire_lock("trial", cell.key, index) as is_locked:
                    if is_locked and self._run_trial(cell, index):
                        return True
        return False

    def _run_trial(self, cell: Cell, index: int) -> bool:
        trials = self.store.read_trials(cell)
        if any(trial.index == index for trial in trials):
            return False
        model = self.job.plan.models[cell.dataset, cell.model]
        points = iter([model.space.default_point])
        if index > 0:
            points = model.space.propose_points(
                trials, self.job.manifest["identity"]["sampler"], seed=index
            )
        for point in points:
            key = get_point_key(point)
            with self.store.acquire_lock("point", cell.key, key) as is_locked:
                # Another worker may have stored this point since the proposal.
                trials = self.store.read_trials(cell)
                if is_locked and all(get_point_key(trial.point) != key for trial in trials):
                    split = self.splits.prepare_split(
                        cell.dataset, cell.train_ratio, fits.SEARCH_SEED
                    )
                    trial = fits.run_trial(model, split, index, point, trials)
                    self.store.add_trial(cell, trial, model.space.distributions)
                    return True
        return False

    def _run_seed(self, cell: Cell, seed: int) -> bool:
        plan, manifest = self.job.plan, self.job.manifest
        with self.store.acquire_lock("run", cell.key, seed) as is_locked:
            state = self._read_state(cell)
            point = state.selected_point
            if not is_locked or point is None or any(run.seed == seed for run in state.runs):
                return False
            environment = fits.describe_environment(
                self.device, torch.get_num_threads(), self.job.num_workers
            )
            run = RunRecord(cell.key, state.selection_key, seed, 0.0, environment=environment)
            split = self.splits.prepare_split(cell.dataset, cell.train_ratio, seed)
            if cell.model in plan.rankings:
                path = plan.rankings[cell.model].get_file(cell.dataset, cell.train_ratio, seed)
                run = fits.evaluate_ranking_file(run, path, split, manifest["top_k"])
            else:
                model = plan.models[cell.dataset, cell.model]
                run = fits.run_final_fit(run, model, split, point, manifest)
            self.store.add_run(run)
        self.update_output_directory()
        return True

    def update_output_directory(self) -> None:
        """Copy a database's new records to the local journal, and regenerate results.csv."""
        with self.local_store.acquire_lock("output", blocking=True):
            if self.store is not self.local_store:
                self.local_store.copy_records(self.store)
            write_results_file(self.local_store, self.job.location.output_directory)
