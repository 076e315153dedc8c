"""What SimpleRec and PinSAGE share: new users, new items, and isolation from held-out rows."""

import copy

import pytest
import torch

from pyg_kgrec.data.schema import INTERACTION_EDGE_TYPE
from pyg_kgrec.data.splits import split_interactions
from pyg_kgrec.data.synthetic import generate_demo_dataset, generate_power_law_dataset
from pyg_kgrec.nn import CollaborativeGraph, PinSAGE, SimpleRec, UserQueries
from pyg_kgrec.training.evaluation import create_score_function
from pyg_kgrec.training.experiment import PreparedSplit, run_experiment
from pyg_kgrec.training.trainer import Trainer

SMALL = {"embedding_dim": 16, "num_factors": 8, "kg_feature_dim": 16, "max_epochs": 2}

pytestmark = pytest.mark.parametrize("model_class", [SimpleRec, PinSAGE])


def fit_model(model_class, split, **values):
    prepared = PreparedSplit(split, torch.device("cpu"))
    return run_experiment(prepared, model_class, SMALL | values, Trainer(), parts=["test"])


def test_parameter_count_is_independent_of_node_counts(model_class):
    splits = (split_interactions(generate_power_law_dataset(count)) for count in (500, 15_000))
    models = [fit_model(model_class, split, max_epochs=1).fit.model for split in splits]
    assert len({sum(p.numel() for p in model.parameters()) for model in models}) == 1


def test_new_user_scores_equal_those_of_a_known_user_with_that_history(model_class):
    experiment = fit_model(model_class, split_interactions(generate_power_law_dataset(2000)))
    graph = experiment.prepared.graph
    score_items, known = create_score_function(experiment.fit.model, graph), graph.user_queries
    new = UserQueries(known.user_index * 0 - 1, known.history_pointer, known.history_item_index)
    torch.testing.assert_close(score_items(new), score_items(known), atol=1e-4, rtol=1e-4)

    empty = UserQueries.from_pairs(torch.tensor([-1]), torch.empty(2, 0, dtype=torch.long), 1)
    order = graph.item_popularity.argsort()
    assert (score_items(empty)[0, order].diff() >= 0).all()


@pytest.mark.parametrize("protocol", ["transductive", "new-users", "new-items"])
def test_held_out_rows_do_not_affect_the_fit(model_class, protocol):
    split = split_interactions(generate_power_law_dataset(2000), protocol)

    def fit_without_rows(keys, **values):
        changed = copy.copy(split)
        store = changed[INTERACTION_EDGE_TYPE]
        for key in keys & set(store.keys()):
            store[key] = store[key][:, ::2]
        return fit_model(model_class, changed, **values).fit

    original, changed = fit_without_rows(set()), fit_without_rows({"test_edge_index"})
    assert changed.history.validation_scores == original.history.validation_scores
    torch.testing.assert_close(
        changed.model.state_dict(), original.model.state_dict(), atol=0, rtol=0
    )

    changed = fit_without_rows({"validation_edge_index", "history_edge_index"})
    assert changed.history.losses == original.history.losses


@pytest.mark.parametrize("protocol", ["transductive", "new-items"])
def test_items_without_interactions_are_ranked_through_the_kg(model_class, protocol):
    split = split_interactions(generate_demo_dataset(num_users=60, num_authors=12), protocol)
    values = {"max_epochs": 15, "kg_feature_dim": 32}
    with_kg, without_kg = (
        fit_model(model_class, split, use_kg=use_kg, **values).evaluations["test"].metrics
        for use_kg in (True, False)
    )
    assert with_kg["recall@10"] > max(0.4, 2.5 * without_kg["recall@10"])


def test_item_steps_hide_whole_items_and_rank_only_them(model_class):
    split = split_interactions(generate_power_law_dataset(2000), "new-items")
    graph = CollaborativeGraph.from_hetero_data(split)
    model = model_class(graph.sizes, new_item_step_share=1.0)
    (phase,) = model.get_training_phases(graph)
    for mask, _, item_offset in phase.sample_batches(torch.Generator().manual_seed(0)):
        is_candidate = item_offset == 0
        assert 0 < is_candidate.float().mean() < 0.5
        assert torch.equal(mask == 0, is_candidate[graph.interactions[1]])


def test_own_training_loop_updates_the_input_layer(model_class):
    graph = CollaborativeGraph.from_hetero_data(generate_power_law_dataset(1000))
    model = model_class(graph.sizes, **SMALL)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    pairs = graph.edge_index[:, :50]
    scores = model(graph, pairs)
    initial = {name: value.clone() for name, value in model.named_parameters()}
    model.recommendation_loss(scores[:25], scores[25:]).backward()
    optimizer.step()
    unchanged = [name for name, value in model.named_parameters() if value.equal(initial[name])]
    assert unchanged == ["popularity_offset"]
