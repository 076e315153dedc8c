import pandas as pd
import pytest
import torch

from pyg_kgrec import build_dataset, save_recommender, train_recommender
from pyg_kgrec.data import INTERACTION_EDGE_TYPE, split_interactions
from pyg_kgrec.data.schema import get_interaction_parts
from pyg_kgrec.errors import DataWarning, InputError
from pyg_kgrec.recommender.warm_start import WarmStart
from tests.recommender.helper import (
    convert_to_frame,
    create_tables,
    get_dataset,
    get_pairs,
    get_recommender,
)

FROZEN = {"learning_rate": 1e-12, "relation_learning_rate": 0.0, "max_epochs": 1, "refit": False}


def create_later_dataset(**options):
    """Add rows, and a user, an item and a relation whose names shift every earlier index."""
    interactions, items = create_tables()
    added = pd.concat(
        [create_tables(seed=1)[0], pd.DataFrame({"user_id": ["0"], "item_id": ["0"]})]
    )
    items.loc[len(items)] = ["0", "New film", "Genre 0", "Director A"]
    items["age"] = "old"
    rows = pd.concat([interactions, added], ignore_index=True)
    return build_dataset(rows.assign(timestamp=rows.index), items=items, **options)


def get_rows_by_id(recommender):
    names = [
        (key, name) for key, ids in recommender.vocabularies.items() for name in ids.ids.to_pylist()
    ]
    relations = recommender.graph.flat.relation_names
    names += [(direction, name) for direction in ("forward", "inverse") for name in relations]
    model = recommender.model
    return dict(zip(names, [*model.embedding, *model.conv.weight], strict=True))


def test_rows_are_matched_by_id_and_relation_name(tmp_path):
    earlier = get_recommender(embedding_dim=8)
    save_recommender(earlier, tmp_path / "earlier")
    later = train_recommender(
        create_later_dataset(), warm_start=tmp_path / "earlier", device="cpu", **FROZEN
    )
    earlier_rows, later_rows = get_rows_by_id(earlier), get_rows_by_id(later)
    assert earlier_rows.keys() - later_rows.keys() == {("user", "idle")}
    assert {("user", "0"), ("item", "0"), ("inverse", "age")} < later_rows.keys()
    for name in earlier_rows.keys() & later_rows.keys():
        torch.testing.assert_close(later_rows[name], earlier_rows[name])


def test_a_closed_form_model_is_refitted():
    data = create_later_dataset()
    warm = train_recommender(data, warm_start=get_recommender("ease"), device="cpu")
    cold = train_recommender(data, "ease", device="cpu", **warm.hyperparameters)
    pd.testing.assert_frame_equal(warm.recommend_items(), cold.recommend_items())


@pytest.mark.parametrize("refit", [True, False])
@pytest.mark.parametrize("options", [{}, {"split_by_time": True}])
def test_no_learned_row_is_held_out(refit, options):
    earlier, data = get_recommender(refit=refit), create_later_dataset(**options)
    split, _ = WarmStart(earlier, data).exclude_learned_rows(split_interactions(data))
    train, validation, test = (
        get_pairs(convert_to_frame(data, rows)) for rows in get_interaction_parts(split).values()
    )
    assert get_pairs(convert_to_frame(get_dataset(), earlier.graph.interactions)) <= train
    assert min(len(validation), len(test)) >= 30
    assert sorted([*train, *validation, *test]) == sorted(get_pairs(convert_to_frame(data)))


def test_metrics_do_not_reward_memorized_rows():
    generator = torch.Generator().manual_seed(0)
    rows = pd.DataFrame(
        torch.randint(100, (1500, 2), generator=generator), columns=["user_id", "item_id"]
    )
    options = {"model": "bpr", "objective": "bpr", "learning_rate": 0.1, "max_epochs": 30}
    earlier = train_recommender(build_dataset(rows[:1000]), early_stopping_epochs=30, **options)
    later = train_recommender(build_dataset(rows), warm_start=earlier, learning_rate=1e-9)
    learned = earlier.recommend_items(exclude_seen=False)
    assert len(get_pairs(learned) & get_pairs(rows[:1000].astype(str))) > 0.3 * len(learned)
    # The rows are random, so an unbiased recall@10 is near 10 / 87.
    assert later.metrics["test"]["recall@10"] < 0.22


def test_a_split_without_learned_rows_is_kept():
    split = split_interactions(get_dataset())
    kept, summary = WarmStart(get_recommender(refit=False), split).exclude_learned_rows(split)
    assert not summary["is_split_redrawn"]
    assert (
        kept[INTERACTION_EDGE_TYPE].test_edge_index is split[INTERACTION_EDGE_TYPE].test_edge_index
    )


def test_without_new_rows_there_are_no_metrics():
    with pytest.warns(DataWarning) as record:
        later = train_recommender(get_dataset(), warm_start=get_recommender())
    assert "this run has no metrics" in str(record[0].message)
    assert later.metrics == {"validation": {}, "test": {}}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "lightgcn"}, "holds a lightkg model, but model is lightgcn"),
        ({"protocol": "new-users"}, "requires protocol transductive"),
        ({"train_ratio": 0.4}, "train_ratio 0.8"),
        ({"embedding_dim": 3}, "has embedding of shape"),
    ],
)
def test_an_incompatible_warm_start_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        train_recommender(create_later_dataset(), warm_start=get_recommender(), **options)
