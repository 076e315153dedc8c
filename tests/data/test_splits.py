import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pyg_kgrec.data import INTERACTION_EDGE_TYPE, split_interactions
from pyg_kgrec.data.schema import create_hetero_data, get_interaction_parts, merge_interactions
from pyg_kgrec.data.splits import merge_splits
from pyg_kgrec.errors import InputError
from pyg_kgrec.nn import CollaborativeGraph
from tests.graphs import create_random_data


def convert_to_set(edge_index):
    return set(map(tuple, edge_index.t().tolist()))


def get_parts(data):
    return {key: convert_to_set(rows) for key, rows in get_interaction_parts(data).items()}


@pytest.mark.parametrize(
    ("row_count", "expected_counts"),
    [(1, [1, 0, 0]), (2, [1, 0, 1]), (3, [1, 1, 1]), (10, [8, 1, 1]), (29, [25, 2, 2])],
)
def test_rows_are_divided_8_1_1_within_a_user(row_count, expected_counts):
    rows = torch.stack([torch.zeros(row_count, dtype=torch.long), torch.arange(row_count)])
    data = create_hetero_data({"user": ["u"], "item": list(map(str, range(row_count)))}, rows)
    assert list(map(len, get_parts(split_interactions(data)).values())) == expected_counts


def test_missing_validation_part_is_a_tenth_of_training():
    data = split_interactions(create_random_data(30, 60, 900))
    store = data[INTERACTION_EDGE_TYPE]
    store.validation_edge_index = store.edge_index[:, :0]
    parts = get_parts(split_interactions(data))
    assert len(parts["validation_edge_index"]) == store.edge_index.size(1) // 10
    assert parts["test_edge_index"] == convert_to_set(store.test_edge_index)


@given(st.sampled_from(["transductive", "new-users", "new-items"]), st.integers(0, 99))
def test_parts_partition_the_rows_and_leave_the_input_unchanged(protocol, seed):
    data = create_random_data(30, 40, 300, seed)
    original_parts = get_parts(data)
    split = split_interactions(data, protocol, split_seed=seed)
    parts = get_parts(split).values()
    assert sum(map(len, parts)) == len(original_parts["edge_index"])
    assert set.union(*parts) == original_parts["edge_index"]
    assert get_parts(data) == get_parts(merge_splits(split)) == original_parts
    assert "test_mask" not in data["user"]
    assert "test_mask" not in data["item"]


@given(st.integers(0, 99))
def test_lower_ratios_are_subsets_with_the_same_held_out_rows(seed):
    data = create_random_data(30, 40, 400)
    full = get_parts(split_interactions(data))
    half, eighth = (
        get_parts(split_interactions(data, train_ratio=r, seed=seed)) for r in (0.4, 0.1)
    )
    assert eighth["edge_index"] < half["edge_index"] < full["edge_index"]
    assert len(half["edge_index"]) == round(len(full["edge_index"]) / 2)
    for key in ("validation_edge_index", "test_edge_index"):
        assert eighth[key] == half[key] == full[key]


@pytest.mark.parametrize("protocol", ["transductive", "new-users", "new-items"])
def test_only_kept_rows_reach_the_graph_and_degrees(protocol):
    data = create_random_data(30, 40, 400)
    del data["user", "reviewed", "item"]
    split = split_interactions(data, protocol, train_ratio=0.2)
    graph, kept = CollaborativeGraph.from_hetero_data(split), get_parts(split)["edge_index"]
    edges = convert_to_set(graph.edge_index)
    assert {(source, target - 30) for source, target in edges if source < 30} == kept
    assert {(target, source - 30) for source, target in edges if target < 30} == kept
    assert graph.relational_graph.degrees[0][:30].sum() == graph.item_popularity.sum() == len(kept)
    assert convert_to_set(split.edge_index_dict[INTERACTION_EDGE_TYPE]) == kept


def test_new_users_have_a_history_and_no_training_row():
    data = create_random_data(50, 40, 600)
    split = split_interactions(data, "new-users")
    store, users = split[INTERACTION_EDGE_TYPE], split["user"]
    assert (users.validation_mask.sum(), users.test_mask.sum()) == (5, 10)
    assert not (users.validation_mask | users.test_mask)[store.edge_index[0]].any()
    expected_counts = (merge_interactions(data)[0].bincount() // 5).clamp(min=1) * users.test_mask
    assert torch.equal(store.test_edge_index[0].bincount(minlength=50), expected_counts)


def test_training_users_do_not_depend_on_the_test_share():
    data = create_random_data(100, 40, 900)
    few, many = (
        get_parts(split_interactions(data, "new-users", shares=(0.08, 0.02, share)))
        for share in (0.1, 0.9)
    )
    assert few["edge_index"] == many["edge_index"]
    assert few["test_edge_index"] < many["test_edge_index"]


def test_new_items_lose_their_interactions_and_keep_their_triples():
    data = create_random_data(50, 40, 600)
    graph = CollaborativeGraph.from_hetero_data(split_interactions(data, "new-items"))
    assert graph.flat.training_item_mask.sum() == 28
    assert graph.item_popularity[~graph.flat.training_item_mask].sum() == 0
    assert torch.equal(graph.triples, CollaborativeGraph.from_hetero_data(data).triples)


@pytest.mark.parametrize(
    "options",
    [
        {"train_ratio": 0},
        {"train_ratio": 0.9},
        {"train_ratio": float("nan")},
        {"protocol": "cold"},
        {"seed": -1},
        {"shares": (0.7, 0.3, 0.2)},
    ],
)
def test_invalid_option_is_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        split_interactions(create_random_data(), **options)
