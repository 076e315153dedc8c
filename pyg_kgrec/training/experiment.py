"""One fit on one split, from a dataset to its metrics."""

import copy
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch_geometric.data import HeteroData

from pyg_kgrec import __version__
from pyg_kgrec.data.schema import INTERACTION_EDGE_TYPE, EvaluationPart
from pyg_kgrec.errors import InputError
from pyg_kgrec.nn.collaborative import CollaborativeGraph
from pyg_kgrec.registry import BUILT_IN_MODELS, ModelClass, get_model_name, resolve_model_class
from pyg_kgrec.settings import parse_protocol
from pyg_kgrec.training.evaluation import (
    Evaluation,
    EvaluationSet,
    create_score_function,
    evaluate_scores,
)
from pyg_kgrec.training.ranking import validate_top_k
from pyg_kgrec.training.trainer import FitResult, Trainer


def check_protocol(model_class: ModelClass, protocol: str) -> None:
    """Raise `InputError`, with the reason, if the model does not support `protocol`."""
    protocol = parse_protocol(protocol)
    if protocol in model_class.supported_protocols:
        return
    reasons = {
        "new-users": "it learns parameters per user, and cannot score a history that it never saw",
        "new-items": "it scores an item only through that item's training interactions",
    }
    alternatives = [
        name
        for name in BUILT_IN_MODELS
        if protocol in resolve_model_class(name).supported_protocols
    ]
    raise InputError(
        f"{get_model_name(model_class)} does not support protocol {protocol}: "
        f"{reasons.get(protocol, 'it is not in supported_protocols')}. "
        f"Models that do: {', '.join(alternatives)}."
    )


class PreparedSplit:
    """A result of `split_interactions` on a device. Any number of fits can share it."""

    def __init__(self, split: HeteroData, device: torch.device) -> None:
        self.split, self.device = split, device
        self.protocol = parse_protocol(split.protocol)

    @cached_property
    def graph(self) -> CollaborativeGraph:
        return CollaborativeGraph.from_hetero_data(self.split, self.device)

    @cached_property
    def validation(self) -> EvaluationSet:
        return EvaluationSet.from_split(self.split, "validation", self.device)

    @cached_property
    def test(self) -> EvaluationSet:
        return EvaluationSet.from_split(self.split, "test", self.device)

    def select_for_model(self, model_class: ModelClass) -> "PreparedSplit":
        """Return `self`, or for a retrained model the split with the histories as training rows."""
        check_protocol(model_class, self.protocol)
        has_histories = "history_edge_index" in self.split[INTERACTION_EDGE_TYPE]
        if has_histories and model_class.is_retrained_with_new_users:
            return self._with_histories_in_training
        return self

    @cached_property
    def _with_histories_in_training(self) -> "PreparedSplit":
        split = copy.copy(self.split)
        store = split[INTERACTION_EDGE_TYPE]
        store.edge_index = torch.cat([store.edge_index, store.pop("history_edge_index")], dim=1)
        return PreparedSplit(split, self.device)


@dataclass(frozen=True)
class Experiment:
    """A fitted model, the split that it saw, and its evaluations by part."""

    fit: FitResult
    prepared: PreparedSplit
    evaluations: dict[str, Evaluation]

    def summarize_run(self) -> dict[str, Any]:
        """Return the JSON-serialisable result."""
        model, history = self.fit.model, self.fit.history
        is_inductive = self.prepared.protocol == "new-users"
        return {
            "model": get_model_name(type(model)),
            "protocol": str(self.prepared.protocol),
            **({"new_user_method": model.new_user_method} if is_inductive else {}),
            **{part: evaluation.metrics for part, evaluation in self.evaluations.items()},
            "hyperparameters": dict(model.hyperparameters),
            "num_epochs": history.num_epochs,
            "best_epoch": history.best_epoch,
            "fit_seconds": self.fit.fit_seconds,
            "median_epoch_seconds": statistics.median(history.epoch_seconds or [0.0]),
            "device": str(self.prepared.device),
            "version": __version__,
        }


def run_experiment(
    prepared: PreparedSplit,
    model_class: ModelClass,
    hyperparameters: Mapping[str, Any],
    trainer: Trainer,
    cutoffs: Sequence[int] = (10,),
    parts: Sequence[EvaluationPart] = ("validation", "test"),
) -> Experiment:
    """Fit a model with early stopping on validation, then evaluate it on `parts`.

    `hyperparameters` come from `resolve_hyperparameters`.
    """
    for cutoff in cutoffs:
        validate_top_k(cutoff)
    prepared = prepared.select_for_model(model_class)
    fit = trainer.fit_model(model_class, hyperparameters, prepared.graph, prepared.validation)
    score_items = create_score_function(fit.model, prepared.graph)
    evaluations: dict[str, Evaluation] = {
        part: evaluate_scores(score_items, getattr(prepared, part), cutoffs, trainer.shard)
        for part in parts
    }
    return Experiment(fit, prepared, evaluations)
