"""Saving, loading and serving, for every built-in model and for a user's own class."""

import contextlib

import numpy as np
import pandas as pd
import pytest
import torch

from pyg_kgrec import build_dataset, load_recommender, save_recommender, train_recommender
from pyg_kgrec.errors import InputError
from pyg_kgrec.registry import BUILT_IN_MODELS
from tests.recommender.helper import (
    BiasedFactorization,
    convert_to_frame,
    create_tables,
    get_dataset,
    get_pairs,
    get_recommender,
)

MODELS = [*BUILT_IN_MODELS, BiasedFactorization]
WITHOUT_NEW_USERS = {"kgat", "kgin", "cfkg", "bpr", BiasedFactorization}
WITH_PATHS = {"lightkg", "lightgcn", "itemknn", "ease", "lightpath", "ensemble"}
pytestmark = pytest.mark.parametrize("model", MODELS)


def reload_recommender(recommender, model, directory, device="cpu"):
    save_recommender(recommender, directory / "model.safetensors")
    model_class = None if isinstance(model, str) else model
    return load_recommender(directory / "model.safetensors", model_class, device=device)


def score_all_pairs(recommender):
    data = get_dataset()
    users, items = np.meshgrid(data["user"].external_id, data["item"].external_id, indexing="ij")
    return recommender.score_pairs(users.ravel(), items.ravel())


@pytest.mark.parametrize("refit", [True, False])
def test_a_loaded_model_recommends_the_same_unseen_items(model, refit, tmp_path):
    recommender = get_recommender(model, refit=refit)
    loaded = reload_recommender(recommender, model, tmp_path)
    frame = loaded.recommend_items()
    pd.testing.assert_frame_equal(frame, recommender.recommend_items())
    assert len(frame) == 61 * 10
    assert not get_pairs(frame) & get_pairs(convert_to_frame(get_dataset()))
    assert loaded.result == recommender.result


def test_scores_do_not_depend_on_the_batch(model):
    recommender = get_recommender(model, refit=True)
    frame = recommender.recommend_items()
    for user_id in ("u0", "u59", "idle"):
        expected = frame[frame["user_id"] == user_id].reset_index(drop=True)
        pd.testing.assert_frame_equal(recommender.recommend_items(user_id), expected, atol=1e-5)
    scores = recommender.score_pairs(frame["user_id"], frame["item_id"])
    np.testing.assert_allclose(scores, frame["score"], atol=1e-5)


def test_an_empty_history_gets_popular_items(model):
    recommender = get_recommender(model, refit=True)
    counts = convert_to_frame(get_dataset())["item_id"].value_counts()
    frame = recommender.recommend_items(["idle"], 5, user_histories={"new": []})
    assert counts[frame["item_id"]].tolist() == counts.tolist()[:5] * 2


def test_a_new_user_is_served_or_refused(model, tmp_path):
    recommender = get_recommender(model, refit=True)
    histories = {"a": ["i0", "i4"], "b": ["i1"]}
    if model in WITHOUT_NEW_USERS:
        with pytest.raises(InputError, match="cannot score a new user's history"):
            recommender.recommend_items(user_histories=histories)
        return
    frame = recommender.recommend_items(user_histories=histories)
    assert not get_pairs(frame) & {("a", "i0"), ("a", "i4"), ("b", "i1")}
    loaded = reload_recommender(recommender, model, tmp_path)
    alone = loaded.recommend_items(user_histories={"a": histories["a"]})
    pd.testing.assert_frame_equal(alone, frame[:10], atol=1e-5)


def test_similar_items_exclude_the_query(model):
    frame = get_recommender(model, refit=True).find_similar_items(["i0", "i1"], top_k=100)
    assert len(frame) == 2 * 47
    assert (frame["query_item_id"] != frame["item_id"]).all()


def test_a_model_has_paths_or_says_so(model):
    recommender = get_recommender(model, refit=True)
    item_id = recommender.recommend_items("u0")["item_id"][0]
    if model not in WITH_PATHS:
        with pytest.raises(InputError, match="has no paths"):
            recommender.explain_recommendation("u0", item_id)
        return
    history = create_tables()[0].query("user_id == 'u0'")["item_id"].tolist()
    for history_item_ids in (None, history):
        paths = recommender.explain_recommendation("u0", item_id, history_item_ids=history_item_ids)
        assert len(paths) > 0
        assert paths["contribution"].is_monotonic_decreasing
        assert all(path[0]["node_id"] in history for path in paths["path"])
        assert all(path[-1]["node_id"] == item_id for path in paths["path"])


def test_a_warm_start_accepts_new_nodes_and_relations(model):
    interactions, items = create_tables()
    added = pd.DataFrame({"user_id": "a", "item_id": ["0", *items["item_id"][:9]]})
    items.loc[len(items)] = ["0", "New film", "Genre 0", "Director A"]
    items["age"] = np.where(items.index % 2, "old", "new")
    data = build_dataset(pd.concat([interactions, added]), items=items)
    recommender = train_recommender(
        data, warm_start=get_recommender(model, refit=True), device="cpu", max_epochs=1, refit=False
    )
    assert recommender.result["warm_start"]["num_learned_interactions"] == len(interactions)
    assert len(recommender.recommend_items("a")) == 10


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_model_file_loads_on_the_other_device(model, tmp_path):
    on_cuda = train_recommender(get_dataset(), model, device="cuda", max_epochs=2)
    for source, device in ((on_cuda, "cpu"), (get_recommender(model, refit=True), "cuda")):
        loaded = reload_recommender(source, model, tmp_path, device)
        np.testing.assert_allclose(score_all_pairs(loaded), score_all_pairs(source), atol=1e-3)
        histories = None if model in WITHOUT_NEW_USERS else {"a": ["i0"]}
        frame = loaded.recommend_items(
            ["u0", "idle"], user_histories=histories, excluded_item_ids="i1"
        )
        assert len(frame) == (30 if histories else 20)
        assert len(loaded.find_similar_items("i0")) == 10
        assert loaded.evaluate_ranking(pd.DataFrame({"user_id": ["u0"], "item_id": ["i47"]}))
        with contextlib.suppress(InputError):
            loaded.explain_recommendation("u0", frame["item_id"][0])
