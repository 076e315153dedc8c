"""The members of `Ensemble`: their models, hyperparameters, prior weights and cost limits."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from pyg_kgrec.data.flatten import GraphSizes
from pyg_kgrec.nn.collaborative import CollaborativeGraph
from pyg_kgrec.nn.models.ease import EASE
from pyg_kgrec.nn.models.itemknn import ItemKNN
from pyg_kgrec.nn.models.lightkg import LightKG
from pyg_kgrec.nn.models.lightpath import LightPath
from pyg_kgrec.registry import ModelClass
from pyg_kgrec.settings import EvaluationProtocol
from pyg_kgrec.training.devices import get_available_memory_bytes


@dataclass(frozen=True)
class Member:
    """A model that the ensemble can include.

    Attributes:
        model_class: The model.
        prior_weight: Its weight without validation rows, towards which a fitted weight shrinks.
        get_hyperparameters: Returns the values that replace the model's defaults.
        log_offset: If set, a score enters the blend as `log1p(relu(score) / log_offset)`.
        max_user_edge_product: It is omitted beyond this `num_users * num_edges`.
    """

    model_class: ModelClass
    prior_weight: float
    get_hyperparameters: Callable[[GraphSizes], dict[str, Any]] = lambda sizes: {}
    log_offset: float | None = None
    max_user_edge_product: float | None = None

    def transform_scores(self, scores: Tensor) -> Tensor:
        """Convert the model's scores to logits, in place."""
        if self.log_offset is None:
            return scores
        return scores.clamp_(min=0).div_(self.log_offset).log1p_()

    def find_omission_reason(
        self, hyperparameters: Mapping[str, Any], graph: CollaborativeGraph
    ) -> str | None:
        """Return why the member is not fitted on `graph` with these complete hyperparameters."""
        sizes, limit = graph.sizes, self.max_user_edge_product
        has_new_items = not graph.flat.training_item_mask.all()
        if (
            has_new_items
            and EvaluationProtocol.NEW_ITEMS not in self.model_class.supported_protocols
        ):
            return "it cannot score new items"
        if limit is not None and sizes.num_users * sizes.num_edges > limit:
            return f"it is too slow where num_users * num_edges exceeds {limit:.0e}"
        required_bytes = self.model_class.estimate_memory_bytes(sizes, **hyperparameters)
        if required_bytes > get_available_memory_bytes(graph.device):
            return (
                f"it needs an estimated {required_bytes / 2**30:,.1f} GiB, more than is available"
            )
        return None


def _configure_ease(sizes: GraphSizes) -> dict[str, Any]:
    # The solve is cubic in the items, so only enough interactions justify a large one.
    max_items = min(max(sizes.num_interactions // 20, 4000), 10_000)
    return {"max_items": max_items, "degree_l2_weight": 1.0, "user_degree_exponent": 0.5}


def _configure_lightkg(sizes: GraphSizes) -> dict[str, Any]:
    """Widen the embeddings on a small graph, and keep the norms of their rows and steps."""
    cost = sizes.num_edges + 10 * sizes.num_nodes
    factor = 4 if cost < 300_000 else 2 if cost < 1_000_000 else 1
    defaults = LightKG.complete_hyperparameters({})
    scaled = {key: defaults[key] / factor**0.5 for key in ("learning_rate", "initial_std")}
    return {"embedding_dim": factor * defaults["embedding_dim"], **scaled}


def _configure_lightpath(sizes: GraphSizes) -> dict[str, Any]:
    # Longer paths help on sparse graphs. On large ones, the other members cover them.
    return {"num_layers": 2, "max_epochs": 5} if sizes.num_edges > 10**6 else {}


class DotProductLightKG(LightKG):
    """LightKG with inner-product scores. A warm start matches each member by its class."""

    default_hyperparameters = {
        "similarity": "dot",
        "num_layers": 2,
        "learning_rate": 0.005,
        "relation_learning_rate": 0.003,
        "initial_std": 0.003,
        "dropout": 0.1,
        "popularity_weight": 0.75,
        "early_stopping_epochs": 5,
    }


# In the order of fitting, so that an interrupted fit has the cheapest and most useful members.
MEMBERS = {
    "itemknn": Member(ItemKNN, 0.05, log_offset=0.03),
    "ease": Member(EASE, 0.1, _configure_ease, log_offset=0.01),
    "lightkg": Member(LightKG, 0.45, _configure_lightkg),
    "lightpath": Member(LightPath, 0.35, _configure_lightpath, max_user_edge_product=1e12),
    "lightkg_dot": Member(DotProductLightKG, 0.15, max_user_edge_product=1e11),
}
