"""The popularity baseline."""

from torch import Tensor

from pyg_kgrec.nn.collaborative import CollaborativeGraph, UserQueries
from pyg_kgrec.nn.models.base import GraphEncoding, RecommendationModel
from pyg_kgrec.settings import EvaluationProtocol


class Popularity(RecommendationModel[GraphEncoding]):
    """Scores an item by its number of training interactions. New items all tie."""

    supported_protocols = frozenset(EvaluationProtocol)
    new_user_method = "independent of the history"

    def encode_graph(self, graph: CollaborativeGraph) -> GraphEncoding:
        return GraphEncoding(graph)

    def score_items(self, encoding: GraphEncoding, queries: UserQueries) -> Tensor:
        return encoding.graph.item_popularity.repeat(len(queries), 1)
