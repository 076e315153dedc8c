from pathlib import Path

import pandas as pd
import pytest
import torch

from pyg_kgrec import load_dataset
from pyg_kgrec.benchmark import export_splits
from pyg_kgrec.data import split_interactions
from pyg_kgrec.data.schema import get_interaction_parts
from pyg_kgrec.errors import DataWarning, InputError
from pyg_kgrec.nn.collaborative import CollaborativeGraph
from pyg_kgrec.nn.models.popularity import Popularity
from pyg_kgrec.training.evaluation import create_score_function
from pyg_kgrec.training.ranking import rank_items
from tests.benchmark.helper import read_fits, run_study

pytestmark = pytest.mark.usefixtures("without_plots")
SETTINGS = {"train_ratios": [0.4], "num_seeds": 2}


def write_popularity_rankings(directory, style):
    """Rank all items, seen ones included, from the exported files alone."""
    data = load_dataset(directory / "kgat")
    graph = CollaborativeGraph.from_hetero_data(data)
    num_users, num_items = graph.sizes.num_users, graph.sizes.num_items
    score_items = create_score_function(Popularity(graph.sizes), graph)
    items = rank_items(score_items, graph.user_queries, num_items, num_items).item_index.flatten()
    users = torch.arange(num_users).repeat_interleave(num_items)
    ranks = torch.arange(num_items).repeat(num_users).numpy()
    user_ids, item_ids = (data[name].external_id for name in ("user", "item"))
    ids = {"user_id": user_ids[users.numpy()], "item_id": item_ids[items.numpy()]}
    frame = {
        "row order": pd.DataFrame(ids),
        "rank": pd.DataFrame(ids | {"Rank": ranks}).sample(frac=1, random_state=0),
        "indices": pd.DataFrame({"user_index": users, "item_index": items, "score": -ranks})[::-1],
    }[style]
    frame.to_csv(directory / "rankings.csv", index=False, sep=";" if style == "rank" else ",")


def test_exported_splits_are_those_of_the_study():
    directories = export_splits("shop", output_directory="splits", **SETTINGS)
    assert directories == [Path(f"splits/shop/ratio-0.4/seed-{seed}") for seed in (0, 1)]
    for seed, directory in enumerate(directories):
        split = split_interactions(load_dataset("shop"), "transductive", 0.4, seed)
        exported = get_interaction_parts(load_dataset(directory / "recbole"))
        for name, rows in get_interaction_parts(split).items():
            assert sorted(exported[name].T.tolist()) == sorted(rows.T.tolist())


@pytest.mark.parametrize("style", ["row order", "rank", "indices"])
def test_external_popularity_equals_the_built_in_one(style):
    for directory in export_splits("shop", output_directory="splits", **SETTINGS):
        write_popularity_rankings(directory, style)
    results = run_study(models=None, rankings={"theirs": "splits"}, **SETTINGS).results
    theirs, ours = (rows for _, rows in results.groupby("recipe", sort=False))
    assert list(theirs.recipe) == ["external"] * 2
    metrics = ["recall@10", "mrr@10", "ndcg@10", "coverage@10"]
    assert theirs[metrics].values.tolist() == ours[metrics].values.tolist()


def test_an_updated_file_is_evaluated_again_and_missing_users_are_misses():
    settings = {"rankings": {"theirs": "splits"}, "num_seeds": 1}
    (directory,) = export_splits("shop", output_directory="splits", num_seeds=1)
    write_popularity_rankings(directory, "row order")
    run_study(models=None, **settings)
    test_rows = (directory / "recbole/recbole.test.inter").read_text().splitlines()
    (directory / "rankings.csv").write_text("\n".join(test_rows[:31]))
    with pytest.warns(DataWarning, match="60 of 60 test users have fewer than 10"):
        assert run_study(models=None, **settings).results["recall@10"][0] == 0.5


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "does not exist"),
        ("user,item\nu0,i0\n", "no column"),
        ("user_id,item_id\n", "no row ranks"),
        ("user_id,item_id\nu0,i0\nu0,7\n", "line 3: unknown item_id '7'"),
        ("user_id,item_id\nu0,i0\nu0,i0\n", "line 3: the item is ranked twice"),
        ("user_id,item_id,score\nu0,i0,nan\n", "line 2: score must be a number"),
    ],
)
def test_a_bad_file_fails_before_any_fit(content, message):
    directory = Path("splits/shop/ratio-0.8/seed-0")
    directory.mkdir(parents=True)
    if content is not None:
        (directory / "rankings.csv").write_text(content)
    with pytest.raises(InputError, match=message):
        run_study(rankings={"theirs": "splits"}, num_seeds=1)
    assert read_fits() == []
