import json
import math

import pytest
import torch

from pyg_kgrec.data.schema import create_hetero_data
from pyg_kgrec.data.splits import split_interactions
from pyg_kgrec.data.synthetic import generate_power_law_dataset
from pyg_kgrec.training import ranking
from pyg_kgrec.training.analysis import compute_analyses, compute_sampled_ndcg
from pyg_kgrec.training.evaluation import evaluate_scores
from pyg_kgrec.training.experiment import PreparedSplit


def prepare_split(data, protocol="transductive"):
    return PreparedSplit(split_interactions(data, protocol), torch.device("cpu"))


def create_table_scorer(scores):
    return lambda queries: scores[queries.user_index].clone()


def create_small_split(num_items=6):
    data = create_hetero_data(
        {"user": ["a", "b"], "item": list(map(str, range(num_items)))},
        torch.tensor([[0, 1, 1], [0, 0, 1]]),
        validation_interactions=torch.tensor([[0], [2]]),
        test_interactions=torch.tensor([[0, 1, 1], [1, 2, 3]]),
    )
    return prepare_split(data)


def test_groups_match_manual_computation():
    prepared = create_small_split()
    scores = torch.tensor([[9.0, 5, 8, 1, 2, 3], [9, 8, 1, 4, 5, 0]])
    result = compute_analyses(create_table_scorer(scores), prepared.test, prepared.graph, [2], 0)

    assert json.loads(json.dumps(result, allow_nan=False)) == result
    assert [
        (group["minimum"], group["maximum"], group["num_users"], group["recall@2"])
        for group in result["by_history_length"]
    ] == [(1, 1, 1, 1.0), (2, 3, 1, 0.5)]
    assert [tuple(group.values()) for group in result["by_item_popularity"]] == [
        (0, 0, 4, 2, 0.5, 0.75),
        (1, 1, 1, 1, 1.0, 0.25),
        (2, 3, 1, 0, None, 0.0),
    ]


def test_sampled_ndcg_of_worst_ranking_counts_five_negatives_per_positive():
    prepared = create_small_split()
    scores = torch.tensor([[0.0, -1, 0, 0, 0, 0], [0, 0, -1, -1, 0, 0]])
    expected = 1 / math.log2(7) + (1 / math.log2(12) + 1 / math.log2(13)) / (1 + 1 / math.log2(3))
    actual = compute_sampled_ndcg(create_table_scorer(scores), prepared.test, seed=0)
    assert actual == pytest.approx(expected / 2)


def test_user_without_negatives_has_finite_sampled_ndcg():
    prepared = create_small_split(num_items=4)
    scores = torch.tensor([[0.0, 1, 0, 0], [0, 0, 0, 0]])
    assert compute_sampled_ndcg(create_table_scorer(scores), prepared.test, seed=0) == 1


@pytest.mark.parametrize("protocol", ["transductive", "new-items"])
def test_negatives_are_ranked_candidates_only(protocol):
    prepared = prepare_split(generate_power_law_dataset(3000), protocol)
    test = prepared.test
    scores = torch.zeros(prepared.graph.sizes.num_users, test.num_items)
    if test.candidate_mask is not None:
        scores[:, ~test.candidate_mask] = 2
    for table, value in ((test.excluded, 2), (test.relevant, 1)):
        scores[test.user_index[table.history_row], table.history_item_index] = value
    assert compute_sampled_ndcg(create_table_scorer(scores), test, seed=0) == pytest.approx(1)


def test_tied_scores_give_the_sampled_ndcg_of_a_random_ranking():
    prepared = prepare_split(generate_power_law_dataset(20_000))
    shape = (prepared.graph.sizes.num_users, prepared.test.num_items)
    random_scores = torch.rand(shape, generator=torch.Generator().manual_seed(0))
    tied_ndcg, random_ndcg = (
        compute_sampled_ndcg(create_table_scorer(scores), prepared.test, seed=0)
        for scores in (torch.zeros(shape), random_scores)
    )
    assert tied_ndcg == pytest.approx(random_ndcg, abs=0.03)


def test_new_user_groups_average_to_the_full_metric_at_any_chunk_size(monkeypatch):
    prepared = prepare_split(generate_power_law_dataset(10_000), "new-users")

    def score_items(queries):
        return prepared.graph.item_popularity.repeat(len(queries), 1)

    result = compute_analyses(score_items, prepared.test, prepared.graph, [5, 20], seed=1)
    total = sum(group["num_users"] * group["ndcg@5"] for group in result["by_history_length"])
    expected = evaluate_scores(score_items, prepared.test, [5]).metrics["ndcg@5"]
    assert total / len(prepared.test) == pytest.approx(expected)
    monkeypatch.setitem(ranking.CHUNK_SCORES, "cpu", 1)
    assert compute_analyses(score_items, prepared.test, prepared.graph, [5, 20], seed=1) == result


def test_empty_evaluation_set_has_no_analyses():
    prepared = create_small_split()
    empty_set = prepared.test.select_users(torch.empty(0, dtype=torch.long))
    assert compute_analyses(create_table_scorer(None), empty_set, prepared.graph, [1], 0) == {}
