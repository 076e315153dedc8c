"""Generated datasets with a known signal, for demonstrations, tests and scaling studies."""

import numpy as np
import torch
from torch_geometric.data import HeteroData

from pyg_kgrec.data.schema import create_hetero_data

RANDOM_STREAM = 2  # `split_interactions` draws from streams 0 and 1 of a seed.


def generate_demo_dataset(num_users: int = 300, num_authors: int = 60, seed: int = 0) -> HeteroData:
    """Generate a dataset whose signal only the KG carries.

    Each user consumes 6 books of one author, and no two users share a book. Interactions therefore
    say nothing about a held-out book, and `written_by` identifies it. `published_by` is noise.
    """
    rng = np.random.default_rng([seed, RANDOM_STREAM])
    books_per_user, num_publishers = 6, 10
    num_items = num_users * books_per_user
    user_index = np.repeat(np.arange(num_users), books_per_user)
    item_index = rng.permutation(num_items)
    publisher_index = num_authors + rng.integers(num_publishers, size=num_items)
    data = create_hetero_data(
        {
            "user": [f"user{index}" for index in range(num_users)],
            "item": [f"book{index}" for index in range(num_items)],
            "entity": [f"author{index}" for index in range(num_authors)]
            + [f"publisher{index}" for index in range(num_publishers)],
        },
        _stack_indices(user_index, item_index),
        {
            ("item", "written_by", "entity"): _stack_indices(item_index, user_index % num_authors),
            ("item", "published_by", "entity"): _stack_indices(item_index, publisher_index),
        },
        name="demo",
    )
    data.synthetic = True
    return data


def generate_power_law_dataset(num_interactions: int, seed: int = 0) -> HeteroData:
    """Generate about `num_interactions` rows with power-law degrees and community structure.

    There is one user per 20 rows and one item per 50, in communities of 100 items. Four fifths of
    a user's rows lie in the user's community, and the KG names each item's community. The
    difficulty of the task is therefore independent of its size.
    """
    rng = np.random.default_rng([seed, RANDOM_STREAM])
    community_size = 100
    num_users = max(num_interactions // 20, 1)
    num_communities = max(num_interactions // (50 * community_size), 2)
    num_items = num_communities * community_size
    num_brands = num_items // 10

    def draw_power_law(num_values: int, num_samples: int, exponent: float) -> np.ndarray:
        weights = np.arange(1, num_values + 1) ** -exponent
        return rng.choice(num_values, size=num_samples, p=weights / weights.sum())

    user_index = draw_power_law(num_users, num_interactions, 0.3)
    local_index = draw_power_law(community_size, num_interactions, 0.4) * num_communities
    item_index = np.where(
        rng.random(num_interactions) < 0.8,
        local_index + user_index % num_communities,
        draw_power_law(num_items, num_interactions, 0.6),
    )
    items = np.arange(num_items)
    user_order, item_order = rng.permutation(num_users), rng.permutation(num_items)
    brand_index = num_communities + draw_power_law(num_brands, num_items, 0.8)
    data = create_hetero_data(
        {
            "user": [f"user{index}" for index in range(num_users)],
            "item": [f"item{index}" for index in range(num_items)],
            "entity": [f"entity{index}" for index in range(num_communities + num_brands)],
        },
        _stack_indices(user_order[user_index], item_order[item_index]),
        {
            ("item", "category", "entity"): _stack_indices(item_order, items % num_communities),
            ("item", "brand", "entity"): _stack_indices(item_order, brand_index),
        },
        name=f"power-law-{num_interactions}",
    )
    data.synthetic = True
    return data


def _stack_indices(rows: np.ndarray, columns: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.stack([rows, columns]))
