"""The count of finished fits and the time left, on stderr."""

import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

from pyg_kgrec.benchmark.records import CellState
from pyg_kgrec.training.progress import create_progress

REFRESH_SECONDS = 1.0
LOG_LINE_SECONDS = 30.0


def estimate_remaining_seconds(states: Sequence[CellState]) -> float | None:
    """Price each pending fit at the mean of its cell, else of its model, else of all fits."""
    durations: dict[tuple, list[float]] = defaultdict(list)

    def list_groups(state: CellState) -> list[tuple]:
        cell = state.cell
        return [(cell.dataset, cell.model, cell.train_ratio), (cell.dataset, cell.model), ()]

    for state in states:
        for group in list_groups(state):
            durations[group] += [trial.seconds for trial in state.trials]
            durations[group] += [run.seconds for run in state.runs]
    if not durations[()]:
        return None
    return sum(
        state.num_pending_fits
        * statistics.fmean(next(durations[key] for key in list_groups(state) if durations[key]))
        for state in states
    )


@contextmanager
def track_progress(
    read_states: Callable[[], Sequence[CellState]], num_workers: int, is_enabled: bool
) -> Iterator[Callable[[], None]]:
    """Yield an update function. It draws a bar in a terminal, and else prints occasional lines."""
    next_update_time = 0.0
    with create_progress(is_enabled) as progress:
        task = progress.add_task("")

        def update_progress() -> None:
            nonlocal next_update_time
            if not is_enabled or time.monotonic() < next_update_time:
                return
            states = read_states()
            finished_count = sum(len(state.trials) + len(state.runs) for state in states)
            total_count = finished_count + sum(state.num_pending_fits for state in states)
            seconds = estimate_remaining_seconds(states)
            text = "estimating the time left"
            if seconds is not None:
                text = f"about {timedelta(seconds=round(seconds / num_workers))} left"
                interval = LOG_LINE_SECONDS if progress.disable else REFRESH_SECONDS
                next_update_time = time.monotonic() + interval
                if progress.disable:
                    print(f"{finished_count}/{total_count} fits, {text}", file=sys.stderr)
            progress.update(task, completed=finished_count, total=total_count, description=text)

        update_progress()
        yield update_progress
