import pytest
import torch

from pyg_kgrec.nn import BPR, GraphEncoding, RecommendationModel
from pyg_kgrec.registry import BUILT_IN_MODELS
from pyg_kgrec.testing import check_model
from tests.nn.conv.helper import requires_cuda


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=requires_cuda)])
@pytest.mark.parametrize("name", BUILT_IN_MODELS)
def test_built_in_model_meets_contract(name, device):
    check_model(name, device=device, is_personalized=name != "popularity")


class ItemScores(RecommendationModel):
    def __init__(self, sizes):
        super().__init__(sizes)
        self.register_buffer("score", torch.zeros(sizes.num_items))

    def prepare_state(self, graph, generator):
        self.score += graph.item_popularity

    def encode_graph(self, graph):
        return GraphEncoding(graph)

    def score_items(self, encoding, queries):
        return self.score.repeat(len(queries), 1)


class UnsavedState(ItemScores):
    offset = 0

    def prepare_state(self, graph, generator):
        self.offset = graph.item_popularity

    def score_items(self, encoding, queries):
        return super().score_items(encoding, queries) + self.offset


class UnseededState(ItemScores):
    def prepare_state(self, graph, generator):
        unseeded_generator = torch.Generator()
        unseeded_generator.seed()
        self.score.uniform_(generator=unseeded_generator)


class BatchDependentScores(ItemScores):
    def score_items(self, encoding, queries):
        return super().score_items(encoding, queries) + len(queries)


class WrongIndexedState(ItemScores):
    def get_indexed_state(self):
        return {"score": ("user",)}


class WrongSearchSpace(ItemScores):
    search_space = {"num_heads": [1, 2]}


class RequiresTriples(ItemScores):
    def prepare_state(self, graph, generator):
        assert graph.sizes.num_triples > 0


@pytest.mark.parametrize(
    ("model_class", "message"),
    [
        (UnsavedState, "must be in state_dict"),
        (UnseededState, "same seed"),
        (BatchDependentScores, "other queries"),
        (WrongIndexedState, "get_indexed_state"),
        (WrongSearchSpace, "num_heads"),
        (RequiresTriples, "an empty KG"),
    ],
)
def test_check_model_reports_violation(model_class, message):
    with pytest.raises(AssertionError, match=message):
        check_model(model_class, is_personalized=False)


def test_check_model_requires_signal():
    check_model(ItemScores, is_personalized=False)
    with pytest.raises(AssertionError, match="synthetic signal"):
        check_model(ItemScores)


def test_check_model_applies_hyperparameters():
    with pytest.raises(AssertionError, match="synthetic signal"):
        check_model(BPR, learning_rate=1e-9)
