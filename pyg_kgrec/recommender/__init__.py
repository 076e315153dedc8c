"""The trained `Recommender`, its explanations and its model file, all in external ids."""

from pyg_kgrec.recommender.model_file import load_recommender, save_recommender
from pyg_kgrec.recommender.recommender import Recommender
from pyg_kgrec.recommender.training import train_recommender

__all__ = ["Recommender", "load_recommender", "save_recommender", "train_recommender"]
