"""Time serving and warm starts, each as a ratio to a reference in the same process.

python benchmarks/time_serving.py DATASET [--model lightkg] [--only serving|warm-start]
"""

import argparse
import copy
import itertools
import statistics
import time
from collections.abc import Callable

import numpy as np
import pandas as pd
import torch
from torch_geometric.data import HeteroData

from pyg_kgrec import load_dataset, train_recommender
from pyg_kgrec.data import INTERACTION_EDGE_TYPE, split_interactions
from pyg_kgrec.data.splits import merge_splits
from pyg_kgrec.recommender.warm_start import WarmStart

TOP_K = 10
ADDED_SHARE = 0.05


def time_functions(functions: list[Callable[[], object]], repeat_count: int) -> list[float]:
    """Return the median seconds of each function. Calls alternate, so that noise affects all."""
    samples: list[list[float]] = [[] for _ in functions]
    for _ in range(repeat_count + 1):
        for function, seconds in zip(functions, samples, strict=True):
            start_time = time.perf_counter()
            function()
            seconds.append(time.perf_counter() - start_time)
    return [statistics.median(seconds[1:]) for seconds in samples]


def print_ratio(name: str, seconds: float, reference_seconds: float, target: float) -> None:
    print(
        f"{name:<44}{seconds * 1e3:>11.3f} ms{reference_seconds * 1e3:>11.3f} ms"
        f"{seconds / reference_seconds:>7.2f}x  (target {target:.2f}x)"
    )


def time_serving(data: HeteroData, model: str) -> None:
    """Compare with bare products, which neither exclude seen items nor map ids."""
    recommender = train_recommender(data, model, device="cpu", refit=False, max_epochs=2)
    user_ids, users, item_ids, items = recommender.export_embeddings()
    users, items = (torch.from_numpy(x[:, :-2]).contiguous() for x in (users, items))

    def rank_all_users() -> object:
        return [(chunk @ items.t()).topk(TOP_K) for chunk in users.split(2**22 // len(items) + 1)]

    print_ratio(
        f"Top {TOP_K} for all {len(users):,} users",
        *time_functions([recommender.recommend_items, rank_all_users], 5),
        target=1.5,
    )
    user_indices = itertools.cycle(np.random.default_rng(0).permutation(len(users)).tolist())

    def recommend_to_one_user() -> object:
        return recommender.recommend_items([user_ids[next(user_indices)]], TOP_K)

    def rank_one_user() -> object:
        user_index = next(user_indices)
        score, index = (items @ users[user_index]).topk(TOP_K)
        return pd.DataFrame(
            {
                "user_id": user_ids[user_index],
                "rank": np.arange(1, TOP_K + 1),
                "item_id": item_ids[index.numpy()],
                "score": score.numpy(),
            }
        )

    print_ratio(
        f"Top {TOP_K} for one known user",
        *time_functions([recommend_to_one_user, rank_one_user], 500),
        target=3,
    )


def remove_added_rows(data: HeteroData, seed: int) -> HeteroData:
    """Return `data` as it was before its training rows grew by `ADDED_SHARE`."""
    earlier = copy.copy(data)
    rows = data[INTERACTION_EDGE_TYPE].edge_index
    is_kept = np.random.default_rng(seed).random(rows.size(1)) < 1 / (1 + ADDED_SHARE)
    earlier[INTERACTION_EDGE_TYPE].edge_index = rows[:, is_kept]
    return earlier


def time_warm_start(data: HeteroData, model: str, is_refitted: bool, seed_count: int) -> None:
    """Compare a warm and a cold start on the same training and validation rows."""
    data = merge_splits(data) if is_refitted else split_interactions(data)
    results: dict[str, list[dict]] = {"warm": [], "cold": []}
    for seed in range(seed_count):
        options = {"model": model, "device": "cpu", "seed": seed}
        earlier = train_recommender(remove_added_rows(data, seed), refit=is_refitted, **options)
        warm = train_recommender(data, warm_start=earlier, refit=False, **options)
        split, _ = WarmStart(earlier, data).exclude_learned_rows(split_interactions(data))
        results["warm"].append(warm.result)
        results["cold"].append(train_recommender(split, refit=False, **options).result)
    seconds = [statistics.mean(run["fit_seconds"] for run in runs) for runs in results.values()]
    name = "Warm start from a refitted model" if is_refitted else "Warm start on a fixed split"
    print_ratio(name, *seconds, target=1 / 3)
    for start, runs in results.items():
        recall = statistics.mean(run["validation"][f"recall@{TOP_K}"] for run in runs)
        epochs = [run["num_epochs"] for run in runs]
        print(f"  {start}: validation recall@{TOP_K} {recall:.4f}, epochs {epochs}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", help="A dataset name or a directory.")
    parser.add_argument("--model", default="lightkg", help="An embedding model.")
    parser.add_argument("--only", choices=("serving", "warm-start"))
    parser.add_argument("--num-seeds", type=int, default=3)
    arguments = parser.parse_args()
    data = load_dataset(arguments.dataset)
    print(f"{arguments.model} on {data.dataset_name}, {torch.get_num_threads()} threads")
    print(f"{'':<44}{'measured':>14}{'reference':>14}{'ratio':>8}")
    if arguments.only != "warm-start":
        time_serving(data, arguments.model)
    if arguments.only != "serving":
        for is_refitted in (False, True):
            time_warm_start(data, arguments.model, is_refitted, arguments.num_seeds)


if __name__ == "__main__":
    main()
