import itertools
import random
from dataclasses import replace

import pandas as pd
import pytest
import torch

from pyg_kgrec import build_dataset, train_recommender
from pyg_kgrec.nn import CollaborativeGraph
from tests.recommender.helper import create_tables, get_recommender


def get_nodes(recommender, user_id, path):
    steps = [("user", user_id), *((step["node_type"], step["node_id"]) for step in path)]
    return [
        recommender.graph.sizes.get_node_slice(node_type).start
        + int(recommender.vocabularies[node_type].find_indices([node_id])[0])
        for node_type, node_id in steps
    ]


@torch.no_grad()
def score_without_path(recommender, nodes):
    """Set the weights of the path's edges to 0 in both directions, and keep all others."""
    graph = CollaborativeGraph(replace(recommender.graph.flat))
    relational = graph.relational_graph
    is_kept = torch.ones(relational.num_edges)
    for pair in itertools.pairwise(nodes):
        is_kept[
            (relational.edge_index.sort(dim=0).values.t() == torch.tensor(sorted(pair))).all(1)
        ] = 0
    graph.relational_graph = relational.mask_edges(is_kept, relational.degrees[0])
    model = recommender.model
    scores = model.score_items(model.encode_graph(graph), graph.user_queries)
    return float(scores[nodes[0], nodes[-1] - graph.sizes.num_users])


def test_removing_the_top_path_lowers_the_score_more_than_a_random_one():
    recommender, rng = get_recommender(max_epochs=15), random.Random(0)
    drops = []
    for row in recommender.recommend_items(top_k=1).query("user_id != 'idle'")[:30].itertuples():
        top_path, *others = recommender.explain_recommendation(row.user_id, row.item_id, 100)[
            "path"
        ]
        drops.append(
            [
                row.score
                - score_without_path(recommender, get_nodes(recommender, row.user_id, path))
                for path in (top_path, rng.choice(others))
            ]
        )
    top_drop, random_drop = torch.tensor(drops).t()
    assert (top_drop > 0).all()
    assert top_drop.mean() > random_drop.mean()
    assert (top_drop > random_drop).float().mean() >= 0.7


@pytest.mark.parametrize("num_layers", [2, 3])
def test_a_contribution_equals_the_sum_over_its_pairs_of_walks(num_layers):
    recommender = get_recommender(num_layers=num_layers, similarity="dot")
    model, graph = recommender.model, recommender.graph.relational_graph
    weights = (graph.normalization * model.conv.weight[graph.edge_type]).detach()
    matrix = torch.zeros(graph.num_nodes, graph.num_nodes)
    matrix[graph.edge_index[1], graph.edge_index[0]] = weights
    table = model.compute_layers(recommender.graph)[0].detach()

    def sum_walks(nodes):
        """Sum all messages into `nodes[0]` whose last edges are those of `nodes`."""
        weight = matrix[nodes[:-1], nodes[1:]].prod()
        powers = range(num_layers - len(nodes) + 2)
        return weight * sum((matrix.matrix_power(power) @ table)[nodes[-1]] for power in powers)

    paths = recommender.explain_recommendation("u3", "i47", 20)
    assert {len(path) for path in paths["path"]} >= {3}
    for contribution, path in zip(paths["contribution"], paths["path"], strict=True):
        nodes = get_nodes(recommender, "u3", path)
        expected = 0
        for stop in range(2, len(nodes) + 1):
            longer = sum_walks(nodes[: stop + 1]) if stop < len(nodes) else 0
            expected += (
                (sum_walks(nodes[:stop]) - longer) * sum_walks(nodes[stop - 1 :][::-1])
            ).sum()
        assert contribution == pytest.approx(float(expected) / (num_layers + 1) ** 2, rel=1e-3)


def test_a_path_is_told_in_the_labels_of_the_data():
    recommender = get_recommender(max_epochs=15)
    paths = recommender.explain_recommendation(None, "i47", 2, history_item_ids=["i11"])
    assert set(paths["explanation"]) == {
        'You liked "Film 11", which shares its director ("Director L") with "Film 47".',
        'You liked "Film 11", which shares its genre ("Genre 3") with "Film 47".',
    }


def test_a_known_and_a_new_user_with_one_history_have_the_same_paths():
    recommender = get_recommender(similarity="dot", num_layers=2)
    history = create_tables()[0].query("user_id == 'u3'")["item_id"]
    known = recommender.explain_recommendation("u3", "i47")
    new = recommender.explain_recommendation("new", "i47", history_item_ids=history)
    pd.testing.assert_frame_equal(new, known)


def test_a_sentence_does_not_identify_another_user():
    paths = get_recommender("lightgcn").explain_recommendation(None, "i4", history_item_ids=["i0"])
    sentence = 'You liked "Film 0", which was also liked by another user, who liked "Film 4".'
    assert paths["explanation"].tolist() == [sentence]


def test_user_attributes_and_original_relation_names_occur_in_paths():
    data = build_dataset(
        pd.DataFrame({"user_id": list("aaab"), "item_id": list("pqrs")}),
        users=pd.DataFrame({"user_id": ["a", "b"], "city": "Oslo"}),
        triples=pd.DataFrame(
            {"head": list("sq"), "relation": "film/sequel.of", "tail": list("pr")}
        ),
    )
    recommender = train_recommender(data, "lightkg", max_epochs=2, num_layers=2)
    assert set(recommender.explain_recommendation("a", "s", 10)["explanation"]) >= {
        'You liked "p", which is the film/sequel.of of "s".',
        'You share your user_city ("Oslo") with another user, who liked "s".',
    }


def test_without_a_connecting_path_the_history_items_carry_the_score():
    recommender = get_recommender(max_epochs=15, num_layers=1)
    paths = recommender.explain_recommendation(None, "i4", history_item_ids=["i0"])
    assert paths["explanation"].tolist() == [
        'You liked "Film 0", which the model finds similar to "Film 4".'
    ]


def test_a_user_without_a_history_has_no_paths():
    assert get_recommender().explain_recommendation("idle", "i0").empty
