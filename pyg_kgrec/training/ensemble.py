"""`Ensemble`, the default model: a weighted sum of its members' logits. See docs/ensemble.md."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from pyg_kgrec.data.flatten import GraphSizes
from pyg_kgrec.data.splits import EvaluationProtocol
from pyg_kgrec.errors import InputError, describe_unknown_name
from pyg_kgrec.nn.collaborative import CollaborativeGraph, UserQueries
from pyg_kgrec.nn.hyperparameters import Hyperparameter
from pyg_kgrec.nn.models.base import GraphEncoding, RecommendationModel
from pyg_kgrec.training.ensemble_members import MEMBERS, find_omission_reason
from pyg_kgrec.training.ensemble_weights import CandidateTable, fit_weights
from pyg_kgrec.training.evaluation import EvaluationSet
from pyg_kgrec.training.trainer import MAX_EPOCHS_WITHOUT_VALIDATION, Trainer

SHARED_HYPERPARAMETERS = (
    "embedding_dim", "num_layers", "learning_rate", "weight_decay", "dropout", "batch_size",
    "num_negatives", "early_stopping_epochs", "validation_metric",
)  # fmt: skip


@dataclass
class EnsembleEncoding(GraphEncoding):
    member_encodings: dict[str, GraphEncoding]


class Ensemble(RecommendationModel[EnsembleEncoding]):
    """Fits several models on the training graph, and their blend weights on validation."""

    supported_protocols = frozenset(EvaluationProtocol)
    new_user_method = "propagated from the history"

    members = Hyperparameter[list[str] | None](None, list)
    member_hyperparameters = Hyperparameter[dict[str, dict[str, Any]] | None](None, dict)
    weights = Hyperparameter[dict[str, float] | None](None, dict)
    omitted_members = Hyperparameter[dict[str, str] | None](None, dict)

    # `None` leaves each member its own value.
    embedding_dim = Hyperparameter[int | None](None, int, minimum=1)
    num_layers = Hyperparameter[int | None](None, int, minimum=1)
    learning_rate = Hyperparameter[float | None](None, float, above=0)
    weight_decay = Hyperparameter[float | None](None, float, minimum=0)
    dropout = Hyperparameter[float | None](None, float, minimum=0, below=1)
    batch_size = Hyperparameter[int | None](None, int, minimum=1)
    num_negatives = Hyperparameter[int | None](None, int, minimum=1)

    def __init__(self, sizes: GraphSizes, **hyperparameters: Any) -> None:
        super().__init__(sizes, **hyperparameters)
        for name in [*(self.members or ()), *(self.member_hyperparameters or ())]:
            if name not in MEMBERS:
                raise InputError(describe_unknown_name("ensemble member", str(name), MEMBERS))
        self.member_models = torch.nn.ModuleDict()

    def _resolve_member_hyperparameters(self, name: str) -> dict[str, Any]:
        member = MEMBERS[name]
        own_values = (self.member_hyperparameters or {}).get(name, {})
        values = member.model_class.complete_hyperparameters(
            {**member.hyperparameters, **own_values}
        )
        defaults = self.complete_hyperparameters({})
        for key in SHARED_HYPERPARAMETERS:
            if key in values and self.hyperparameters[key] != defaults[key]:
                values[key] = self.hyperparameters[key]
        return values | {"max_epochs": min(values["max_epochs"], self.max_epochs)}

    def _get_models(self) -> dict[str, RecommendationModel]:
        return cast(dict[str, RecommendationModel], dict(self.member_models.items()))

    def fit_members(
        self, graph: CollaborativeGraph, trainer: Trainer, validation: EvaluationSet | None
    ) -> None:
        omitted, resolved = dict(self.omitted_members or {}), {}
        for name in MEMBERS if self.members is None else self.members:
            values = self._resolve_member_hyperparameters(name)
            reason = find_omission_reason(MEMBERS[name], values, graph)
            if trainer.is_interrupted:
                omitted[name] = "the fit was interrupted"
            elif reason and self.members is None:
                omitted[name] = reason
            else:
                if validation is None and name not in (self.member_hyperparameters or {}):
                    values["max_epochs"] = min(values["max_epochs"], MAX_EPOCHS_WITHOUT_VALIDATION)
                fit = trainer.fit_model(MEMBERS[name].model_class, values, graph, validation)
                self.member_models[name], resolved[name] = fit.model, fit.refit_hyperparameters
        self.members, self.member_hyperparameters = list(resolved), resolved
        self.omitted_members = omitted
        if self.weights is None:
            prior = torch.tensor([0.0, *(MEMBERS[name].prior_weight for name in resolved)])
            weights = prior
            if validation:
                with torch.no_grad():
                    compute_terms = partial(self._compute_terms, self.encode_graph(graph))
                sample = validation.early_stopping_sample
                table = CandidateTable.from_validation(compute_terms, prior, sample)
                weights = fit_weights(table, prior, torch.ones_like(prior, dtype=torch.bool))
            self.weights = dict(zip(["popularity", *resolved], weights.tolist(), strict=True))

    def restore_state(self, state: Mapping[str, Tensor]) -> None:
        for name in self.members or ():
            values = self._resolve_member_hyperparameters(name)
            self.member_models[name] = MEMBERS[name].model_class(self.sizes, **values)
        super().restore_state(state)

    def encode_graph(self, graph: CollaborativeGraph) -> EnsembleEncoding:
        models = self._get_models()
        return EnsembleEncoding(graph, {n: m.eval().encode_graph(graph) for n, m in models.items()})

    def _compute_terms(self, encoding: EnsembleEncoding, queries: UserQueries) -> list[Tensor]:
        terms = [encoding.graph.item_popularity.log1p().repeat(len(queries), 1)]
        for name, model in self._get_models().items():
            scores = model.score_items(encoding.member_encodings[name], queries)
            terms.append(MEMBERS[name].transform_scores(scores))
        return terms

    def score_items(self, encoding: EnsembleEncoding, queries: UserQueries) -> Tensor:
        weights = self.weights or {}
        scores, *terms = self._compute_terms(encoding, queries)
        scores *= weights["popularity"]
        for name, term in zip(self.member_models, terms, strict=True):
            scores.add_(term, alpha=weights[name])
        return scores
