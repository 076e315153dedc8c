import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pyg_kgrec import build_dataset, train_recommender
from pyg_kgrec.data import INTERACTION_EDGE_TYPE, split_interactions
from pyg_kgrec.errors import DataWarning, InputError
from pyg_kgrec.recommender import recommender as recommender_module
from tests.recommender.helper import (
    convert_to_frame,
    create_tables,
    get_dataset,
    get_pairs,
    get_recommender,
)

ITEM_IDS = st.sampled_from([f"i{index}" for index in range(48)])


def fit_rows(rows, model="popularity", **tables):
    data = build_dataset(pd.DataFrame(rows, columns=["user_id", "item_id"]), **tables)
    return train_recommender(data, model, device="cpu", max_epochs=2)


def get_test_rows():
    split = split_interactions(get_dataset())
    return convert_to_frame(split, split[INTERACTION_EDGE_TYPE].test_edge_index)


def test_two_tables_give_recommendations_of_the_preferred_genre():
    frame = get_recommender(max_epochs=15).recommend_items([f"u{user}" for user in range(60)], 3)
    assert list(frame) == ["user_id", "rank", "item_id", "score"]
    assert frame["rank"].tolist() == [1, 2, 3] * 60
    user_genre, item_genre = (frame[key].str[1:].astype(int) % 4 for key in ("user_id", "item_id"))
    assert (user_genre == item_genre).mean() > 0.8


def test_items_without_interactions_or_links_are_recommended():
    interactions, items = create_tables()
    with pytest.warns(DataWarning):
        data = build_dataset(interactions, items=items[1:])
    recommender = train_recommender(data, "lightkg", device="cpu", max_epochs=1)
    frame = recommender.recommend_items(user_histories={"new": ["i1"]}, top_k=100)
    assert {"i0", "i47"} <= set(frame["item_id"])


def test_a_user_an_item_and_an_entity_can_share_an_id():
    recommender = fit_rows(
        [("26", "a"), ("26", "b"), ("26", "c"), ("x", "26")],
        "lightkg",
        triples=pd.DataFrame({"head": list("ABCD"), "relation": "r", "tail": "26"}),
        item_entity_links=pd.DataFrame(
            {"item_id": ["a", "b", "c", "26"], "entity_id": list("ABCD")}
        ),
    )
    assert recommender.graph.sizes.num_nodes == 7
    assert recommender.recommend_items("26")["item_id"].tolist() == ["26"]


def test_ids_are_returned_as_written():
    ids = ["007", "7", "NA", "null", "1e3"]
    frame = fit_rows(zip(ids, ids, strict=True)).recommend_items(ids)
    assert get_pairs(frame) == {(user, item) for user in ids for item in ids if user != item}


@pytest.mark.parametrize(
    "user_ids", [7, [7], np.array([7]), pd.Series([7.0]), torch.tensor(7), {"7"}]
)
def test_integer_ids_are_their_decimal_strings(user_ids):
    recommender = fit_rows([("7", "1"), ("007", "2")])
    assert get_pairs(recommender.recommend_items(user_ids)) == {("7", "2")}
    assert get_pairs(recommender.recommend_items(user_histories={9: [2]})) == {("9", "1")}


def test_an_unknown_user_follows_the_policy_and_the_others_are_served():
    recommender = get_recommender()
    expected = recommender.recommend_items(["u1", "idle", "u2"]).replace("idle", "typo")
    with pytest.warns(DataWarning, match="1 unknown user id: 'typo'; served popular") as record:
        frame = recommender.recommend_items(["u1", "typo", "u2"])
    assert record[0].filename == __file__
    pd.testing.assert_frame_equal(frame, expected)
    with pytest.warns(DataWarning, match="'typo'; skipped"):
        frame = recommender.recommend_items(["u1", "typo", "u2"], unknown_users="skip")
    assert frame["user_id"].unique().tolist() == ["u1", "u2"]
    with pytest.raises(InputError, match="'typo'"):
        recommender.recommend_items(["u1", "typo"], unknown_users="error")


def test_unknown_history_items_are_dropped_and_named():
    recommender = get_recommender()
    with pytest.warns(DataWarning, match="'typo'"):
        frame = recommender.recommend_items(user_histories={"a": ["i4", "typo", "i0", "i4"]})
    expected = recommender.recommend_items(user_histories={"a": ["i0", "i4"]})
    pd.testing.assert_frame_equal(frame, expected)
    with pytest.raises(InputError, match="user 'b' has only 2 unknown item ids: 'x', 'y'"):
        recommender.recommend_items(user_histories={"a": ["i0"], "b": ["x", "y"]})


def test_an_empty_history_gets_popular_items_under_the_paper_recipe():
    with pytest.warns(DataWarning, match="no published hyperparameters"):
        recommender = train_recommender(get_dataset(), "lightkg", preset="paper", max_epochs=1)
    expected = get_recommender("popularity").recommend_items("idle")["item_id"]
    assert recommender.recommend_items(user_histories={"a": []})["item_id"].equals(expected)


def test_a_short_ranking_has_no_padding():
    rows = [("all", item) for item in "abcdefgh"] + [("six", item) for item in "abcdef"]
    frame = fit_rows(rows, "lightkg").recommend_items(top_k=20)
    assert get_pairs(frame) == {("six", "g"), ("six", "h")}
    assert frame["rank"].tolist() == [1, 2]


def test_no_users_give_an_empty_frame_with_the_usual_dtypes():
    recommender = get_recommender()
    expected = recommender.recommend_items("u0")[:0]
    pd.testing.assert_frame_equal(recommender.recommend_items([]), expected)
    pd.testing.assert_frame_equal(recommender.recommend_items(user_histories={}), expected)


@given(st.none() | st.sets(ITEM_IDS), st.sets(ITEM_IDS), st.booleans(), st.integers(1, 60))
def test_filters_select_from_the_full_ranking(candidates, excluded, exclude_seen, top_k):
    recommender = get_recommender()
    ranking = recommender.recommend_items("u3", 48, exclude_seen=False)["item_id"].tolist()
    seen = set(create_tables()[0].query("user_id == 'u3'")["item_id"]) if exclude_seen else set()
    allowed = set(ranking if candidates is None else candidates) - excluded - seen
    frame = recommender.recommend_items(
        "u3",
        top_k,
        candidate_item_ids=candidates,
        excluded_item_ids=excluded,
        exclude_seen=exclude_seen,
    )
    assert frame["item_id"].tolist() == [item for item in ranking if item in allowed][:top_k]


def test_unknown_filter_ids_are_named():
    recommender = get_recommender()
    with pytest.warns(DataWarning, match="candidate_item_ids has 1 unknown item id: 'x'"):
        frame = recommender.recommend_items("u0", candidate_item_ids=["i47", "x"])
    assert frame["item_id"].tolist() == ["i47"]
    with pytest.raises(InputError, match="no known one"):
        recommender.recommend_items("u0", candidate_item_ids=["x"])


def test_all_users_are_streamed_in_bounded_batches(monkeypatch):
    recommender = get_recommender()
    expected = recommender.recommend_items()
    monkeypatch.setattr(recommender_module, "MAX_BATCH_ROWS", 75)
    assert [len(frame) for frame in recommender.iterate_recommendations()] == [70] * 8 + [50]
    pd.testing.assert_frame_equal(recommender.recommend_items(), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("recommend_items", {"top_k": 0}, "top_k"),
        ("recommend_items", {"user_ids": [None]}, "user_ids must hold strings or integers"),
        ("recommend_items", {"user_ids": [float("nan")]}, "user_ids must hold"),
        ("recommend_items", {"user_ids": pd.DataFrame({"user_id": ["u0"]})}, "user_ids must hold"),
        ("recommend_items", {"user_ids": {"new": ["i0"]}}, "user_ids must hold"),
        ("recommend_items", {"user_histories": ["i0"]}, "must map user ids"),
        ("recommend_items", {"unknown_users": "skp"}, "Did you mean 'skip'"),
        ("score_pairs", {"user_ids": ["u0", "u1"], "item_ids": ["i0"] * 3}, "got 2 and 3"),
        ("score_pairs", {"user_ids": "u0", "item_ids": "x"}, "unknown item id: 'x'"),
        ("find_similar_items", {"item_ids": "x"}, "unknown item id: 'x'"),
        ("explain_recommendation", {"user_id": "x", "item_id": "i0"}, "unknown user id: 'x'"),
        ("explain_recommendation", {"user_id": "u0", "item_id": "i0", "num_paths": 0}, "num_paths"),
        ("evaluate_ranking", {"interactions": [("u0", "i0")]}, "DataFrame"),
    ],
)
def test_invalid_arguments_are_named(method, arguments, message):
    with pytest.raises(InputError, match=message):
        getattr(get_recommender(), method)(**arguments)


def test_a_single_id_is_paired_with_all_others():
    recommender = get_recommender()
    expected = recommender.score_pairs(["u1", "u1"], ["i3", "i2"])
    np.testing.assert_array_equal(recommender.score_pairs("u1", ["i3", "i2"]), expected)
    assert recommender.score_pairs([], []).shape == (0,)


@pytest.mark.parametrize("model", ["lightkg", "ease"])
def test_similar_items_share_the_genre(model):
    frame = get_recommender(model, max_epochs=15).find_similar_items("i0", top_k=3)
    assert (frame["item_id"].str[1:].astype(int) % 4 == 0).all()


def test_test_rows_shape_the_refitted_scores():
    evaluated, refitted = (get_recommender("itemknn", refit=refit) for refit in (False, True))
    history = create_tables()[0].query("user_id == 'u0'")["item_id"]
    expected = refitted.recommend_items(user_histories={"u0": history})
    pd.testing.assert_frame_equal(refitted.recommend_items("u0"), expected)
    assert not np.allclose(evaluated.recommend_items("u0")["score"], expected["score"])


def test_evaluate_ranking_repeats_the_test_metrics_without_a_refit():
    recommender = get_recommender(refit=False)
    assert recommender.evaluate_ranking(get_test_rows()) == recommender.metrics["test"]


def test_evaluate_ranking_names_the_overlap_with_refitted_rows():
    with pytest.raises(InputError, match=r"60 of 60 rows .* overlap .* user 'u0' with item 'i\d+'"):
        get_recommender().evaluate_ranking(get_test_rows())


def test_evaluate_ranking_counts_an_unknown_item_as_a_miss():
    recommender = get_recommender()
    best_item = recommender.recommend_items("u0")["item_id"][0]
    rows = pd.DataFrame({"user_id": "u0", "item_id": [best_item, "x", "y"]})
    with pytest.warns(DataWarning, match="2 unknown item ids"):
        metrics = recommender.evaluate_ranking(rows, top_k=[1, 10])
    assert metrics["recall@10"] == pytest.approx(1 / 3)
    assert metrics["ndcg@10"] == pytest.approx(0.469, abs=1e-3)
    assert metrics["mrr@1"] == 1


@pytest.mark.parametrize("similarity", ["dot", "cosine"])
def test_exported_embeddings_give_the_same_top_k(similarity):
    recommender = get_recommender(similarity=similarity)
    user_ids, users, item_ids, items = recommender.export_embeddings()
    frame = recommender.recommend_items(user_ids, exclude_seen=False)
    score, index = torch.from_numpy(users @ items.T).topk(10)
    np.testing.assert_allclose(score.flatten(), frame["score"], atol=1e-5)
    # Popularity ties, so an index may order the items of `idle` differently.
    has_history = (frame["user_id"] != "idle").to_numpy()
    assert item_ids[index.flatten()][has_history].tolist() == frame["item_id"][has_history].tolist()


def test_a_model_without_embeddings_says_so():
    with pytest.raises(InputError, match="ease does not score by inner product"):
        get_recommender("ease").export_embeddings()
