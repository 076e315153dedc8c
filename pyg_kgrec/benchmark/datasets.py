"""The datasets of a study, and their prepared splits."""

from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch_geometric.data import HeteroData

from pyg_kgrec.benchmark.settings import StudySettings
from pyg_kgrec.data.loading import load_dataset
from pyg_kgrec.data.schema import describe_dataset, validate_schema
from pyg_kgrec.data.splits import split_interactions
from pyg_kgrec.errors import InputError
from pyg_kgrec.settings import FULL_TRAIN_RATIO
from pyg_kgrec.training.experiment import PreparedSplit

MAX_CACHED_SPLITS = 2


@dataclass(frozen=True)
class StudyDataset:
    """A loaded dataset with the study's protocol. `source` is `None` for data given in memory."""

    data: HeteroData
    description: dict[str, Any]
    source: str | None
    protocol: str
    split_options: dict[str, Any]

    def create_split(self, train_ratio: float, seed: int) -> HeteroData:
        return split_interactions(self.data, self.protocol, train_ratio, seed, **self.split_options)


def load_datasets(settings: StudySettings) -> dict[str, StudyDataset]:
    """Return the datasets of `settings` by name."""
    split_options = {"shares": tuple(settings.shares)} if settings.shares else {}
    datasets = {}
    for entry in settings.datasets:
        source = str(entry) if isinstance(entry, str | Path) else None
        data = entry if source is None else load_dataset(source, **settings.dataset_options)
        validate_schema(data)
        description = describe_dataset(data)
        name = description["name"] = description["name"] or "dataset"
        if name in datasets:
            raise InputError(
                f"Two datasets are named {name!r}. Rename a directory, or set data.dataset_name."
            )
        datasets[name] = StudyDataset(data, description, source, settings.protocol, split_options)
    return datasets


class SplitCache:
    """The most recently used splits on one device. Workers order their fits to reuse them."""

    def __init__(self, datasets: dict[str, StudyDataset], device: torch.device) -> None:
        self.datasets, self.device = datasets, device
        self._splits: OrderedDict[tuple[str, float, int], PreparedSplit] = OrderedDict()

    def prepare_split(self, dataset: str, train_ratio: float, seed: int) -> PreparedSplit:
        # The full ratio keeps the same rows under every seed.
        key = (dataset, train_ratio, seed if train_ratio < FULL_TRAIN_RATIO else 0)
        if key not in self._splits:
            if len(self._splits) == MAX_CACHED_SPLITS:
                self._splits.popitem(last=False)
            split = self.datasets[dataset].create_split(train_ratio, seed)
            self._splits[key] = PreparedSplit(split, self.device)
        self._splits.move_to_end(key)
        return self._splits[key]
