"""The members of `Ensemble`: their models, default hyperparameters, terms and cost limits."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from pyg_kgrec.data.splits import EvaluationProtocol
from pyg_kgrec.nn.collaborative import CollaborativeGraph
from pyg_kgrec.nn.models.ease import EASE
from pyg_kgrec.nn.models.itemknn import ItemKNN
from pyg_kgrec.nn.models.lightkg import LightKG
from pyg_kgrec.nn.models.lightpath import LightPath
from pyg_kgrec.registry import ModelClass
from pyg_kgrec.training.devices import get_available_memory_bytes

MAX_EASE_ITEMS = 10_000


@dataclass(frozen=True)
class Member:
    """A model that the ensemble can include.

    Attributes:
        model_class: The model.
        prior_weight: Its weight without validation rows, towards which a fitted weight shrinks.
        hyperparameters: Values that replace the model's defaults.
        log_offset: If set, scores enter the blend as `log1p(relu(score) / log_offset)`.
    """

    model_class: ModelClass
    prior_weight: float
    hyperparameters: Mapping[str, Any] = field(default_factory=dict)
    log_offset: float | None = None

    def transform_scores(self, scores: Tensor) -> Tensor:
        """Convert the model's scores to logits, in place."""
        if self.log_offset is None:
            return scores
        return scores.clamp_(min=0).div_(self.log_offset).add_(1).log_()


# In the order of fitting: the cheapest first, so that an interrupted fit has the most members.
MEMBERS = {
    "itemknn": Member(ItemKNN, 0.1, log_offset=0.03),
    "ease": Member(EASE, 0.2, {"max_items": MAX_EASE_ITEMS}, log_offset=0.01),
    "lightkg": Member(LightKG, 0.3, {"early_stopping_epochs": 5}),
    "lightpath": Member(LightPath, 0.3),
}


def find_omission_reason(
    member: Member, hyperparameters: Mapping[str, Any], graph: CollaborativeGraph
) -> str | None:
    """Return why `member` cannot be fitted on `graph` with these complete hyperparameters."""
    model_class = member.model_class
    has_new_items = not graph.flat.training_item_mask.all()
    if has_new_items and EvaluationProtocol.NEW_ITEMS not in model_class.supported_protocols:
        return "it cannot score new items"
    required_bytes = model_class.estimate_memory_bytes(graph.sizes, **hyperparameters)
    if required_bytes > get_available_memory_bytes(graph.device):
        return f"it needs an estimated {required_bytes / 2**30:,.1f} GiB, more than is available"
    return None
