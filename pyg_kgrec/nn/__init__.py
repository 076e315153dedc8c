"""Layers, models and the graph structures that they run on."""

from pyg_kgrec.data.flatten import GraphSizes
from pyg_kgrec.nn.collaborative import CollaborativeGraph, UserQueries
from pyg_kgrec.nn.conv.base import RelationalConv
from pyg_kgrec.nn.conv.hetero_conv import HeteroKGConv
from pyg_kgrec.nn.conv.kgat_conv import KGATConv
from pyg_kgrec.nn.conv.kgin_conv import KGINConv
from pyg_kgrec.nn.conv.lightkg_conv import LightKGConv
from pyg_kgrec.nn.conv.simplerec_conv import SimpleRecConv
from pyg_kgrec.nn.conv.transform import AddEdgeNormalization
from pyg_kgrec.nn.graph import RelationalGraph
from pyg_kgrec.nn.hyperparameters import Hyperparameter
from pyg_kgrec.nn.models.base import GraphEncoding, RecommendationModel, TrainingPhase
from pyg_kgrec.nn.models.bpr import BPR
from pyg_kgrec.nn.models.cfkg import CFKG
from pyg_kgrec.nn.models.ease import EASE
from pyg_kgrec.nn.models.embedding import EmbeddingModel
from pyg_kgrec.nn.models.itemknn import ItemKNN
from pyg_kgrec.nn.models.kgat import KGAT
from pyg_kgrec.nn.models.kgin import KGIN
from pyg_kgrec.nn.models.lightgcn import LightGCN
from pyg_kgrec.nn.models.lightkg import LightKG
from pyg_kgrec.nn.models.lightpath import LightPath
from pyg_kgrec.nn.models.pinsage import PinSAGE
from pyg_kgrec.nn.models.popularity import Popularity
from pyg_kgrec.nn.models.simplerec import SimpleRec

__all__ = [
    "BPR",
    "CFKG",
    "EASE",
    "KGAT",
    "KGIN",
    "AddEdgeNormalization",
    "CollaborativeGraph",
    "EmbeddingModel",
    "GraphEncoding",
    "GraphSizes",
    "HeteroKGConv",
    "Hyperparameter",
    "ItemKNN",
    "KGATConv",
    "KGINConv",
    "LightGCN",
    "LightKG",
    "LightKGConv",
    "LightPath",
    "PinSAGE",
    "Popularity",
    "RecommendationModel",
    "RelationalConv",
    "RelationalGraph",
    "SimpleRec",
    "SimpleRecConv",
    "TrainingPhase",
    "UserQueries",
]
