import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric import metrics as pyg_metrics

from pyg_kgrec.data import INTERACTION_EDGE_TYPE, split_interactions
from pyg_kgrec.errors import DivergenceError
from pyg_kgrec.nn import UserQueries
from pyg_kgrec.training import ranking
from pyg_kgrec.training.evaluation import EvaluationSet, evaluate_scores
from pyg_kgrec.training.metrics import compute_user_metrics
from pyg_kgrec.training.ranking import rank_items
from tests.graphs import DEVICES, create_random_data


def rank_matrix(scores, top_k, is_seen=None):
    is_seen = torch.zeros_like(scores, dtype=torch.bool) if is_seen is None else is_seen
    user_index = torch.arange(len(scores), device=scores.device)
    queries = UserQueries.from_pairs(user_index, is_seen.nonzero().t(), scores.size(1))
    return rank_items(lambda q: scores[q.user_index], queries, scores.size(1), top_k, queries)


@pytest.mark.parametrize("device", DEVICES)
@given(st.sampled_from([1, 8, 997]), st.integers(1, 20), st.sampled_from([2, 200, 10**6]))
def test_ranking_equals_a_full_sort_at_any_chunk_size(device, num_items, top_k, num_values):
    generator = torch.Generator().manual_seed(top_k)
    scores = torch.randint(num_values, (90, num_items), generator=generator).float().to(device)
    is_seen = (torch.rand(scores.shape, generator=generator) < 0.4).to(device)
    result = rank_matrix(scores, top_k, is_seen)

    tie_order = rank_matrix(torch.zeros_like(scores[:1]), num_items).item_index[0]
    unseen_scores = scores.masked_fill(is_seen, -math.inf)[:, tie_order]
    values, order = unseen_scores.sort(descending=True, stable=True)
    expected = tie_order[order].masked_fill(values == -math.inf, -1)[:, :top_k]
    assert torch.equal(result.item_index, expected)
    assert torch.equal(result.score, values[:, :top_k])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ranking, "CHUNK_SCORES", {"cpu": 1})
        assert torch.equal(rank_matrix(scores, top_k, is_seen).item_index, expected)


def test_ties_do_not_follow_the_item_order():
    item_index = rank_matrix(torch.zeros(1, 1000), 100).item_index
    assert 400 < item_index.float().mean() < 600


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_non_finite_score_is_an_error(value):
    scores = torch.rand(100, 1000, generator=torch.Generator().manual_seed(0))
    scores[57, 123] = value
    with pytest.raises(DivergenceError):
        rank_matrix(scores, 10)


def test_metrics_of_worked_examples():
    hits = torch.tensor([[1, 0, 0, 0], [0, 1, 0, 1]], dtype=torch.bool)
    metrics = compute_user_metrics(hits, torch.tensor([3, 2]), [10, 1])
    assert metrics["ndcg@10"].tolist() == pytest.approx([0.469, 0.651], abs=5e-4)
    assert metrics["recall@10"].tolist() == pytest.approx([1 / 3, 1])
    assert metrics["mrr@10"].tolist() == [1, 0.5]
    assert metrics["precision@10"].tolist() == [0.1, 0.2]
    assert metrics["ndcg@1"].tolist() == [1, 0]


@given(st.integers(0, 99), st.integers(1, 12))
def test_test_metrics_equal_pyg_with_training_and_validation_items_excluded(seed, top_k):
    split = split_interactions(create_random_data(20, 90, 900, seed))
    store = split[INTERACTION_EDGE_TYPE]
    scores = torch.rand(20, 90, generator=torch.Generator().manual_seed(seed))
    test_set = EvaluationSet.from_split(split, "test")
    actual = evaluate_scores(lambda q: scores[q.user_index], test_set, [top_k]).metrics

    scores[tuple(torch.cat([store.edge_index, store.validation_edge_index], dim=1))] = -1
    for name, metric in {
        "recall": pyg_metrics.LinkPredRecall(top_k),
        "mrr": pyg_metrics.LinkPredMRR(top_k),
        "ndcg": pyg_metrics.LinkPredNDCG(top_k),
        "precision": pyg_metrics.LinkPredPrecision(top_k),
        "coverage": pyg_metrics.LinkPredCoverage(top_k, 90),
    }.items():
        metric.update(scores.topk(top_k).indices, store.test_edge_index)
        assert actual[f"{name}@{top_k}"] == pytest.approx(float(metric.compute()), abs=1e-6)


def test_padding_is_never_a_hit():
    test_set = EvaluationSet.from_split(split_interactions(create_random_data(40, 3, 200)), "test")
    metrics = test_set.evaluate_ranking(torch.full((len(test_set), 2), -1), [2]).metrics
    assert set(metrics.values()) == {0}


def test_new_items_are_ranked_among_themselves():
    split = split_interactions(create_random_data(20, 50, 400), "new-items")
    test_set = EvaluationSet.from_split(split, "test")
    evaluation = evaluate_scores(lambda q: torch.zeros(len(q), 50), test_set, [10])
    assert evaluation.metrics["recall@10"] == evaluation.metrics["coverage@10"] == 1
