"""Data-parallel training on `torch.distributed`. See docs/scaling.md."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from pyg_kgrec.errors import WorkerError
from pyg_kgrec.nn.models.base import Shard

COLLECTIVE_TIMEOUT = timedelta(minutes=30)


@contextmanager
def join_process_group(device: torch.device) -> Iterator[Shard]:
    """Join the job that `torchrun` started, and yield this process's shard.

    Outside such a job, the shard is the whole.
    """
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Shard()
        return
    is_owner = not dist.is_initialized()
    if is_owner and device.type == "cuda":
        torch.cuda.set_device(device)
    if is_owner:
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo", timeout=COLLECTIVE_TIMEOUT
        )
    try:
        yield Shard(dist.get_rank(), dist.get_world_size())
    finally:
        if is_owner:
            dist.destroy_process_group()


@contextmanager
def _report_lost_workers(shard: Shard) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise WorkerError(
            f"Process {shard.index} of {shard.count} lost the connection to another worker. Run "
            f"the same command again to resume from --checkpoint-directory. Cause: {error}"
        ) from error


def sum_across_processes(tensor: Tensor, shard: Shard) -> Tensor:
    """Replace `tensor`, in place, by its sum over all processes."""
    if shard.count > 1:
        with _report_lost_workers(shard):
            dist.all_reduce(tensor)
    return tensor


def broadcast_from_writer[T](value: T, shard: Shard) -> T:
    """Return process 0's `value` in every process."""
    values = [value]
    if shard.count > 1:
        with _report_lost_workers(shard):
            dist.broadcast_object_list(values)
    return values[0]
