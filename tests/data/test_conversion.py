import pytest
import torch
from torch_geometric.data import HeteroData
from torch_geometric.transforms import RandomLinkSplit, ToUndirected

from pyg_kgrec.data import convert_hetero_data, describe_dataset, load_dataset
from pyg_kgrec.data.schema import INTERACTION_EDGE_TYPE, INTERACTION_KEYS, get_triples
from pyg_kgrec.errors import DataWarning, InputError
from tests.data.helper import get_named_triples, get_pairs

RATES = ("viewer", "rates", "movie")


@pytest.fixture
def graph():
    graph = HeteroData()
    graph["viewer"].num_nodes = 20
    graph["movie"].x = torch.arange(30.0).view(15, 2)
    graph["genre"].x = torch.ones(3, 1)
    graph["actor"].x = torch.full((2, 2), 2.0)
    keys = torch.randperm(300, generator=torch.Generator().manual_seed(0))[:80]
    graph[RATES].edge_index = torch.stack([keys // 15, keys % 15])
    movies = torch.arange(15)
    graph["movie", "has/a", "genre"].edge_index = torch.stack([movies, movies % 3])
    graph["movie", "has/a", "actor"].edge_index = torch.stack([movies, movies % 2])
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield graph


def convert_to_pairs(edge_index):
    return {(str(user), str(item)) for user, item in edge_index.T.tolist()}


def test_nodes_features_and_relations_are_kept(graph):
    data = convert_hetero_data(graph, RATES)
    assert data.validate()
    assert get_pairs(data) == convert_to_pairs(graph[RATES].edge_index)
    assert torch.equal(data["item"].x, graph["movie"].x)
    assert data["entity"].x.tolist() == [[2, 2, 0]] * 2 + [[0, 0, 1]] * 3
    assert ("item", "4", "movie has/a genre", "entity", "genre:1") in get_named_triples(data)
    assert describe_dataset(data)["num_relations"] == 2


def test_inverse_types_are_dropped(graph):
    expected = describe_dataset(convert_hetero_data(graph, RATES))
    undirected = ToUndirected()(graph)
    undirected["genre", "of", "movie"].edge_index = graph["movie", "genre"].edge_index.flip(0)
    assert describe_dataset(convert_hetero_data(undirected, RATES)) == expected


def test_other_user_item_edges_cannot_leak(graph):
    graph["movie", "seen_by", "viewer"].edge_index = graph[RATES].edge_index[:, :9].flip(0)
    with pytest.warns(DataWarning, match="seen_by"):
        data = convert_hetero_data(graph, RATES)
    assert all("user" not in edge_type for edge_type in get_triples(data))


@pytest.mark.parametrize(
    "options",
    [{}, {"disjoint_train_ratio": 0.3}, {"split_labels": True}, {"neg_sampling_ratio": 0.0}],
)
def test_random_link_split_is_kept(graph, options):
    splits = RandomLinkSplit(edge_types=RATES, **options)(ToUndirected()(graph))
    data = convert_hetero_data(splits, RATES)
    train, validation, test = (get_pairs(data, key) for key in INTERACTION_KEYS[:3])
    assert (len(train), len(validation), len(test)) == (56, 8, 16)
    assert train == convert_to_pairs(splits[1][RATES].edge_index)
    assert train | validation | test == convert_to_pairs(graph[RATES].edge_index)
    assert all("user" not in edge_type for edge_type in get_triples(data))

    assert get_pairs(convert_hetero_data(splits[0], RATES)) <= train
    single = convert_hetero_data(splits[2], RATES)
    assert get_pairs(single) == train | validation
    assert get_pairs(single, "test_edge_index") == test


@pytest.mark.parametrize("is_split", [False, True])
def test_label_zero_is_never_a_positive(graph, is_split):
    graph[RATES].edge_label = torch.arange(80) % 2
    expected = convert_to_pairs(graph[RATES].edge_index[:, 1::2])
    data = convert_hetero_data(
        RandomLinkSplit(edge_types=RATES)(graph) if is_split else graph, RATES
    )
    assert set().union(*(get_pairs(data, key) for key in INTERACTION_KEYS[:3])) == expected


def test_own_schema_converts_to_itself():
    data = load_dataset("demo")
    converted = convert_hetero_data(data, INTERACTION_EDGE_TYPE)
    assert describe_dataset(converted)["dataset_hash"] == describe_dataset(data)["dataset_hash"]


def test_invalid_graphs_are_refused(graph):
    with pytest.raises(InputError, match="is not in"):
        convert_hetero_data(graph, ("viewer", "likes", "movie"))
    assert len(graph.edge_types) == 3
    graph[RATES].edge_index[1, 0] = 15
    with pytest.raises(InputError, match=r"'movie' index outside \[0, 15\)"):
        convert_hetero_data(graph, RATES)
