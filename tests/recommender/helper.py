"""Small datasets, a user's own model, and cached fits."""

import functools

import numpy as np
import pandas as pd
import torch

from pyg_kgrec import build_dataset, train_recommender
from pyg_kgrec.data.schema import merge_interactions
from pyg_kgrec.nn import EmbeddingModel
from pyg_kgrec.training.loop import TrainingLoop

NUM_USERS, NUM_ITEMS, NUM_GENRES = 60, 48, 4


class BiasedFactorization(EmbeddingModel):
    """A user's own model, with a plain keyword hyperparameter and two names for one parameter."""

    def __init__(self, sizes, scale=2.0, **hyperparameters):
        super().__init__(sizes, **hyperparameters)
        self.scale = scale
        self.users = torch.nn.Parameter(0.1 * torch.randn(sizes.num_users, self.embedding_dim))
        self.items = torch.nn.Parameter(0.1 * torch.randn(sizes.num_items, self.embedding_dim))
        self.tied_items = self.items

    def compute_embeddings(self, graph):
        return self.scale * self.users, self.items


def create_tables(seed=0):
    """Each user has 7 items of one genre and 1 other. Item `i47` has no interaction."""
    rng = np.random.default_rng(seed)
    genres = np.arange(NUM_ITEMS - 1) % NUM_GENRES
    rows = [
        (f"u{user}", f"i{item}")
        for user in range(NUM_USERS)
        for is_preferred, count in ((True, 7), (False, 1))
        for item in rng.permutation(np.flatnonzero((genres == user % NUM_GENRES) == is_preferred))[
            :count
        ]
    ]
    items = pd.DataFrame(
        [
            (
                f"i{item}",
                f"Film {item}",
                f"Genre {item % NUM_GENRES}",
                f"Director {'ABCDEFGHIJKL'[item % 12]}",
            )
            for item in range(NUM_ITEMS)
        ],
        columns=["item_id", "title", "genre", "director"],
    )
    return pd.DataFrame(rows, columns=["user_id", "item_id"]), items


@functools.cache
def get_dataset():
    """The tables of `create_tables`, and the user `idle`, who has no interaction."""
    interactions, items = create_tables()
    users = pd.DataFrame({"user_id": [*interactions["user_id"].unique(), "idle"]})
    return build_dataset(interactions, items=items, users=users)


@functools.cache
def get_recommender(model="lightkg", max_epochs=2, **options):
    return train_recommender(get_dataset(), model, device="cpu", max_epochs=max_epochs, **options)


def convert_to_frame(data, rows=None):
    """Return index pairs, by default all interactions, in external ids."""
    users, items = (merge_interactions(data) if rows is None else rows).numpy()
    return pd.DataFrame(
        {"user_id": data["user"].external_id[users], "item_id": data["item"].external_id[items]}
    )


def get_pairs(frame):
    return set(zip(frame["user_id"], frame["item_id"], strict=True))


def record_epochs(monkeypatch, interrupted_call=None):
    """Return the list that gets the row count of each epoch's graph."""
    row_counts, run_epoch = [], TrainingLoop.run_epoch

    def run_recorded_epoch(loop):
        if len(row_counts) + 1 == interrupted_call:
            raise KeyboardInterrupt
        row_counts.append(loop.graph.sizes.num_interactions)
        run_epoch(loop)

    monkeypatch.setattr(TrainingLoop, "run_epoch", run_recorded_epoch)
    return row_counts
