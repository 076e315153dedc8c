"""Checkpoint files of the training loop."""

import hashlib
import json
import pickle
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from pyg_kgrec.errors import InputError
from pyg_kgrec.files import write_atomically
from pyg_kgrec.nn.models.base import Shard
from pyg_kgrec.training.distributed import broadcast_from_writer

CHECKPOINT_VERSION = 1
MAX_WRITE_TIME_SHARE = 0.1


class CheckpointFile:
    """The checkpoint of one fit. Only process 0 reads and writes it.

    The file name holds a digest of `identity` and `tensors`, so fits with other data or settings
    can share a directory, and never resume from each other.
    """

    def __init__(
        self,
        directory: Path,
        identity: dict[str, Any],
        tensors: list[torch.Tensor],
        shard: Shard,
    ) -> None:
        digest = hashlib.sha256(json.dumps(identity, sort_keys=True, default=repr).encode())
        for tensor in tensors:
            digest.update(tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy())
        self.path = directory / f"{identity['model']}-{digest.hexdigest()[:16]}.pt"
        self.shard = shard
        self._next_write_time = 0.0
        if shard.index == 0:
            try:
                directory.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=directory).close()
            except OSError as error:
                raise InputError(
                    f"checkpoint_directory {directory} is not writable: {error.strerror}."
                ) from error

    def load_state(self) -> dict[str, Any] | None:
        return broadcast_from_writer(
            self._read_file() if self.shard.index == 0 else None, self.shard
        )

    def _read_file(self) -> dict[str, Any] | None:
        for stale_path in self.path.parent.glob(f".{self.path.name}.*.tmp"):
            stale_path.unlink()
        if not self.path.exists():
            return None
        try:
            state = torch.load(self.path, map_location="cpu", weights_only=True)
        except (RuntimeError, EOFError, OSError, pickle.UnpicklingError) as error:
            raise InputError(f"Checkpoint {self.path} is damaged. Delete it to restart.") from error
        if state["version"] > CHECKPOINT_VERSION:
            raise InputError(
                f"Checkpoint {self.path} has version {state['version']}, and this release reads "
                f"version {CHECKPOINT_VERSION}. Upgrade pyg_kgrec."
            )
        return state

    def save_state(self, get_state: Callable[[], dict[str, Any]], force: bool = False) -> None:
        """Write the state, unless writes would exceed `MAX_WRITE_TIME_SHARE` of the run time."""
        start_time = time.monotonic()
        if self.shard.index > 0 or (start_time < self._next_write_time and not force):
            return
        try:
            with write_atomically(self.path) as path, path.open("wb") as file:
                torch.save({"version": CHECKPOINT_VERSION, **get_state()}, file)
        except (OSError, RuntimeError) as error:
            raise OSError(
                f"Cannot write checkpoint {self.path}: {error.__context__ or error}. "
                "An earlier checkpoint is intact; free disk space and run the same command again."
            ) from error
        self._next_write_time = start_time + (time.monotonic() - start_time) / MAX_WRITE_TIME_SHARE
