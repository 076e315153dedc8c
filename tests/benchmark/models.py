"""Cheap models that log each fit, and fail or block on request."""

import json
import math
import os
import time
from pathlib import Path

import torch

from pyg_kgrec.nn.hyperparameters import Hyperparameter
from pyg_kgrec.nn.models.popularity import Popularity


class LoggedModel(Popularity):
    """Popularity plus `weight` times the item co-occurrences with the history, plus noise."""

    search_space = {"weight": [0.0, 0.1, 1.0, 10.0], "noise": [0.0, 0.5, 1.0, 2.0]}

    weight = Hyperparameter(0.1)
    noise = Hyperparameter(1.0)

    def prepare_state(self, graph, generator):
        self.item_noise = torch.randn(graph.sizes.num_items, generator=generator)
        with Path(os.environ["FIT_LOG"]).open("a") as file:
            entry = [type(self).__name__, self.weight, self.noise, os.getpid()]
            file.write(json.dumps([*entry, torch.get_num_threads()]) + "\n")
        self.pause_fit()

    def pause_fit(self):
        """Block in the fit with the number BLOCKED_FIT of this process, and create BLOCKED_FILE."""
        type(self).fit_count = getattr(type(self), "fit_count", 0) + 1
        if str(self.fit_count) == os.environ.get("BLOCKED_FIT"):
            Path(os.environ["BLOCKED_FILE"]).touch()
            time.sleep(600)

    def score_items(self, encoding, queries):
        graph, sizes = encoding.graph, self.sizes
        matrix = torch.zeros(sizes.num_users, sizes.num_items)
        matrix[tuple(graph.interactions)] = 1
        history = torch.zeros(len(queries), sizes.num_items)
        history[queries.history_row, queries.history_item_index] = 1
        scores = super().score_items(encoding, queries) + self.noise * self.item_noise
        return scores + self.weight * history @ matrix.T @ matrix


class RendezvousModel(LoggedModel):
    """Each fit waits until two processes have started one."""

    def pause_fit(self):
        deadline = time.monotonic() + 120
        while time.monotonic() < deadline:
            lines = Path(os.environ["FIT_LOG"]).read_text().splitlines()
            if len({json.loads(line)[3] for line in lines}) > 1:
                break
            time.sleep(0.02)
        time.sleep(0.05)


class FailingModel(LoggedModel):
    search_space = {"failure": ["none", "nan", "allocator", "cuda"]}

    failure = Hyperparameter("none")

    def score_items(self, encoding, queries):
        if self.failure == "allocator":
            torch.empty(2**60, dtype=torch.uint8)
        if self.failure == "cuda":
            raise torch.OutOfMemoryError("CUDA out of memory")
        if self.failure == "bug":
            torch.ones(2) @ torch.ones(3)
        return super().score_items(encoding, queries) * (math.nan if self.failure == "nan" else 1)


class InvertedPopularity(Popularity):
    def score_items(self, encoding, queries):
        return -super().score_items(encoding, queries)
