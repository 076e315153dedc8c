"""Device selection and the memory check that precedes a fit."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
import torch

from pyg_kgrec.data.flatten import GraphSizes
from pyg_kgrec.errors import InputError, InsufficientMemoryError
from pyg_kgrec.registry import ModelClass, get_model_name

CGROUP_MEMORY_LIMIT_FILE = Path("/sys/fs/cgroup/memory.max")
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4  # From glibc's malloc.h.


def resolve_device(device: torch.device | str | None) -> torch.device:
    """Validate `device`. `None` selects a GPU if there is one: under `torchrun`, this rank's."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    device_type, _, index = str(device).lower().partition(":")
    if device_type not in ("cpu", "cuda") or not (index.isdecimal() or index == ""):
        raise InputError(f"device (--device) must be cpu, cuda or cuda:N, got {str(device)!r}.")
    if device_type == "cpu":
        return torch.device("cpu")
    device_index = int(index or os.environ.get("LOCAL_RANK", "0"))
    if device_index >= torch.cuda.device_count():
        raise InputError(
            f"device (--device) cuda:{device_index} is not available: "
            f"torch found {torch.cuda.device_count()} CUDA devices."
        )
    return torch.device("cuda", device_index)


@contextmanager
def retain_freed_memory() -> Iterator[None]:
    """Make glibc's allocator reuse large buffers inside the block, and release them after it.

    By default it returns them to the kernel, and page faults then take up to half of a CPU step.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_MAX, 0)
    libc.mallopt(M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        # The values that glibc's adaptive thresholds reach in a process with large buffers.
        libc.mallopt(M_MMAP_MAX, 2**16)
        libc.mallopt(M_MMAP_THRESHOLD, 2**25)
        libc.mallopt(M_TRIM_THRESHOLD, 2**26)
        libc.malloc_trim(0)


def get_available_memory_bytes(device: torch.device) -> int:
    """Return how much more memory this process can allocate on `device`."""
    if device.type == "cuda":
        cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached_bytes
    available_bytes = psutil.virtual_memory().available
    # In a container, psutil reports the host's memory.
    limit = (
        CGROUP_MEMORY_LIMIT_FILE.read_text().strip() if CGROUP_MEMORY_LIMIT_FILE.exists() else ""
    )
    if limit.isdecimal():
        return min(available_bytes, int(limit) - psutil.Process().memory_info().rss)
    return available_bytes


def check_memory(
    model_class: ModelClass,
    sizes: GraphSizes,
    hyperparameters: dict[str, Any],
    device: torch.device,
) -> None:
    """Raise `InsufficientMemoryError` if the model's estimate exceeds the available memory."""
    required_bytes = model_class.estimate_memory_bytes(sizes, **hyperparameters)
    available_bytes = get_available_memory_bytes(device)
    if required_bytes > available_bytes:
        raise InsufficientMemoryError(
            f"{get_model_name(model_class)} needs an estimated "
            f"{required_bytes / 2**30:,.1f} GiB of "
            f"memory for {sizes.num_users:,} users, {sizes.num_items:,} items and "
            f"{sizes.num_edges:,} edges, but {device} has {available_bytes / 2**30:,.1f} GiB "
            f"available. {model_class.suggest_memory_reduction()}"
        )
