"""Layers, models and the graph structures that they run on."""

from pyg_kgrec.data.flatten import GraphSizes
from pyg_kgrec.nn.collaborative import CollaborativeGraph, UserQueries
from pyg_kgrec.nn.conv.lightkg_conv import LightKGConv
from pyg_kgrec.nn.graph import RelationalGraph
from pyg_kgrec.nn.hyperparameters import Hyperparameter
from pyg_kgrec.nn.models.base import GraphEncoding, RecommendationModel, TrainingPhase
from pyg_kgrec.nn.models.embedding import EmbeddingModel
from pyg_kgrec.nn.models.lightgcn import LightGCN
from pyg_kgrec.nn.models.lightkg import LightKG

__all__ = [
    "CollaborativeGraph",
    "EmbeddingModel",
    "GraphEncoding",
    "GraphSizes",
    "Hyperparameter",
    "LightGCN",
    "LightKG",
    "LightKGConv",
    "RecommendationModel",
    "RelationalGraph",
    "TrainingPhase",
    "UserQueries",
]
