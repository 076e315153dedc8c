import pytest
import torch

from pyg_kgrec.nn.collaborative import UserQueries
from pyg_kgrec.nn.models import item_item, itemknn
from pyg_kgrec.nn.models.ease import EASE
from pyg_kgrec.nn.models.itemknn import ItemKNN
from pyg_kgrec.nn.paths import SIMILARITY_RELATION
from pyg_kgrec.training.evaluation import create_score_function
from pyg_kgrec.training.trainer import Trainer
from tests.graphs import DEVICES, create_dense_matrix, create_random_graph


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("chunk_entries", [16, 2**21])
@pytest.mark.parametrize("num_neighbors", [3, 100])
def test_scores_sum_the_largest_similarities(device, chunk_entries, num_neighbors, monkeypatch):
    for module in (item_item, itemknn):
        monkeypatch.setattr(module, "CHUNK_ENTRIES", chunk_entries)
    graph = create_random_graph(device, num_items=30)
    values = {"num_neighbors": num_neighbors, "shrinkage": 2.0, "popularity_exponent": 0.2}
    model = Trainer().fit_model(ItemKNN, values, graph, None).model
    x = create_dense_matrix(graph.interactions, (12, 30)).float()
    popularity = x.sum(0)
    similarity = (x.t() @ x).fill_diagonal_(0) / (popularity.outer(popularity**0.25) ** 0.8 + 2)

    weight, index = model.neighbor_weight, model.neighbor_index.long()
    torch.testing.assert_close(weight, similarity.topk(min(num_neighbors, 30)).values)
    torch.testing.assert_close(weight, similarity.gather(1, index) * (weight > 0))
    expected = x @ torch.zeros_like(similarity).scatter_add_(1, index, weight)
    torch.testing.assert_close(create_score_function(model, graph)(graph.user_queries), expected)


@pytest.mark.parametrize("model_class", [ItemKNN, EASE])
def test_an_empty_history_is_ranked_by_popularity(model_class):
    graph = create_random_graph()
    model = Trainer().fit_model(model_class, {}, graph, None).model
    query = UserQueries.from_pairs(torch.tensor([-1]), torch.zeros(2, 0, dtype=torch.long), 15)
    order = create_score_function(model, graph)(query)[0].argsort()
    assert torch.equal(graph.item_popularity[order], graph.item_popularity.sort().values)


@pytest.mark.parametrize("model_class", [ItemKNN, EASE])
def test_path_contributions_sum_to_the_score(model_class):
    graph = create_random_graph(num_items=30)
    model = Trainer().fit_model(model_class, {}, graph, None).model
    encoding, query = model.encode_graph(graph), graph.user_queries.slice_queries(0, 1)
    find_paths = model.create_path_finder(encoding)
    for item, score in enumerate(model.score_items(encoding, query)[0].tolist()):
        paths = find_paths(query, item, 100)
        assert sum(path.contribution for path in paths) == pytest.approx(score, abs=1e-6)
        assert {path.nodes for path in paths} == {
            (12 + source, 12 + item) for source in query.history_item_index.tolist()
        }
        assert {path.relations for path in paths} == {(0, SIMILARITY_RELATION)}
