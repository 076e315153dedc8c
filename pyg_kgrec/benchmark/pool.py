"""Local worker processes. The calling process is the first worker."""

import multiprocessing
import os
import pickle
import signal
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil
import torch

from pyg_kgrec.benchmark.worker import Job, Worker
from pyg_kgrec.errors import InputError, WorkerError
from pyg_kgrec.training.devices import resolve_device

CGROUP_CPU_LIMIT_FILE = Path("/sys/fs/cgroup/cpu.max")
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


@dataclass(frozen=True)
class WorkerResources:
    """One device per worker, and the threads of each."""

    devices: list[torch.device]
    num_threads: int


def count_usable_cores() -> int:
    """Return the core count under the affinity mask and a container's quota."""
    process = psutil.Process()
    count = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count() or 1
    if CGROUP_CPU_LIMIT_FILE.exists():
        quota, period = CGROUP_CPU_LIMIT_FILE.read_text().split()
        if quota.isdecimal():
            count = min(count, max(int(quota) // int(period), 1))
    return count


def assign_resources(num_workers: int, device: torch.device | str | None) -> WorkerResources:
    """Divide the cores among at most one worker per core, and deal out the GPUs in turn."""
    if isinstance(num_workers, bool) or not isinstance(num_workers, int) or num_workers < 1:
        raise InputError(f"num_workers (--num-workers) must be at least 1, got {num_workers!r}.")
    devices = [resolve_device(device)]
    if devices[0].type == "cuda" and ":" not in str(device) and num_workers > 1:
        devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    core_count = count_usable_cores()
    if num_workers > core_count:
        message = f"num_workers is reduced from {num_workers} to {core_count}, the usable cores."
        warnings.warn(message, stacklevel=3)
        num_workers = core_count
    return WorkerResources(
        [devices[index % len(devices)] for index in range(num_workers)],
        min(torch.get_num_threads(), core_count // num_workers),
    )


@contextmanager
def use_resources(device: torch.device, num_threads: int) -> Iterator[None]:
    previous_count = torch.get_num_threads()
    torch.set_num_threads(num_threads)
    try:
        # A negative index leaves CUDA untouched.
        with torch.cuda.device(device if device.type == "cuda" else -1):
            yield
    finally:
        torch.set_num_threads(previous_count)


@contextmanager
def _limit_child_threads(num_threads: int) -> Iterator[None]:
    """Set the variables that a child's BLAS libraries read when they are loaded."""
    previous_values = {name: os.environ[name] for name in THREAD_VARIABLES if name in os.environ}
    os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(num_threads)))
    try:
        yield
    finally:
        for name in THREAD_VARIABLES:
            del os.environ[name]
        os.environ.update(previous_values)


@contextmanager
def start_child_workers(job: Job, resources: WorkerResources) -> Iterator[Callable[[], None]]:
    """Start all workers but the first, and yield a function that raises if one has failed."""
    children: dict[Any, Connection] = {}
    context = multiprocessing.get_context("spawn")

    def check_children() -> None:
        for process, connection in list(children.items()):
            if connection.poll():
                _handle_exit(process, children.pop(process))

    try:
        payload = _serialize_job(job) if resources.devices[1:] else b""
        for device in resources.devices[1:]:
            connection, child_connection = context.Pipe()
            arguments = (child_connection, device, resources.num_threads)
            process = context.Process(target=_run_child, args=arguments)
            with _limit_child_threads(resources.num_threads), child_connection:
                process.start()
            children[process] = connection
            # The child reads only after its imports, and this process works meanwhile.
            threading.Thread(target=_send_payload, args=(connection, payload), daemon=True).start()
        yield check_children
    finally:
        for process in children:
            process.kill()
            process.join()


def _serialize_job(job: Job) -> bytes:
    try:
        return pickle.dumps(job)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise InputError(
            f"With num_workers above 1, a model must be importable or given as "
            f"my_model.py:MyModel: {error}"
        ) from error


def _send_payload(connection: Connection, payload: bytes) -> None:
    with suppress(OSError):
        connection.send_bytes(payload)


def _handle_exit(process: Any, connection: Connection) -> None:
    """Raise a child's error. A killed child's work returns to the other workers."""
    error = None
    with suppress(EOFError, OSError):
        error = connection.recv()
    process.join()
    if error is not None:
        raise error
    if process.exitcode > 0:
        raise WorkerError(
            f"A worker exited with status {process.exitcode} at its start. A script that sets "
            'num_workers must call run_benchmark under `if __name__ == "__main__":`.'
        )
    if process.exitcode < 0:
        message = f"A worker was killed by signal {-process.exitcode}; the others take its work."
        warnings.warn(message, stacklevel=2)


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _run_child(connection: Connection, device: torch.device, num_threads: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    warnings.simplefilter("ignore")  # The first worker shows the same warnings.
    try:
        job: Job = pickle.loads(connection.recv_bytes())
        with use_resources(device, num_threads), job.location.open_stores() as stores:
            Worker(job, *stores, device).run_until_finished()
    except (InputError, WorkerError) as error:
        connection.send(error)
    except Exception:
        connection.send(WorkerError(f"A worker failed:\n{traceback.format_exc()}"))
