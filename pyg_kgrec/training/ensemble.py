"""`Ensemble`, the default model: a weighted sum of its members' logits. See docs/ensemble.md."""

import math
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any, cast

import torch
from torch import Tensor

from pyg_kgrec.data.flatten import GraphSizes
from pyg_kgrec.errors import DataWarning, InputError, InsufficientMemoryError, describe_unknown_name
from pyg_kgrec.nn.collaborative import CollaborativeGraph, UserQueries
from pyg_kgrec.nn.hyperparameters import Hyperparameter
from pyg_kgrec.nn.models.base import GraphEncoding, RecommendationModel
from pyg_kgrec.nn.models.embedding import EmbeddingModel
from pyg_kgrec.nn.paths import ExplainableModel, PathFinder, ScoredPath
from pyg_kgrec.settings import EvaluationProtocol
from pyg_kgrec.training.distributed import broadcast_from_writer
from pyg_kgrec.training.ensemble_members import MEMBERS
from pyg_kgrec.training.ensemble_weights import (
    CandidateTable,
    compute_history_mix,
    compute_history_range,
    fit_weights,
    select_users,
)
from pyg_kgrec.training.evaluation import EvaluationSet
from pyg_kgrec.training.trainer import MAX_EPOCHS_WITHOUT_VALIDATION, Trainer

# The terms that need no member: log(1 + popularity), and whether an item has no interaction.
ITEM_TERMS = ("popularity", "cold_item")
SHARED_HYPERPARAMETERS = ("num_layers", "early_stopping_epochs", "validation_metric")
# These reach the embedding members only. LightPath's have other units.
EMBEDDING_HYPERPARAMETERS = (
    "embedding_dim", "learning_rate", "weight_decay", "dropout", "batch_size", "num_negatives",
)  # fmt: skip
INTERRUPTED_REASON = "the fit was interrupted"


@dataclass
class EnsembleEncoding(GraphEncoding):
    item_terms: Tensor  # [len(ITEM_TERMS), num_items]
    member_encodings: dict[str, GraphEncoding]


class Ensemble(RecommendationModel[EnsembleEncoding]):
    """Fits its members on the training graph, and their weights on validation.

    A fit resolves the hyperparameters below. Passing them to another fit repeats it.

    Attributes:
        members: Names from `MEMBERS`. `None` selects those that are feasible and useful.
        member_hyperparameters: By member, the values that replace its defaults.
        weights: By term, its weights for a short and for a long history.
        history_range: The lengths of those two histories. Weights are interpolated between them.
        omitted_members: By member, why it is not in `members`.
    """

    supported_protocols = frozenset(EvaluationProtocol)
    new_user_method = "propagated from the history"

    members = Hyperparameter[list[str] | None](None, list)
    member_hyperparameters = Hyperparameter[dict[str, dict[str, Any]] | None](None, dict)
    weights = Hyperparameter[dict[str, list[float]] | None](None, dict)
    history_range = Hyperparameter[list[int] | None](None, list)
    omitted_members = Hyperparameter[dict[str, str] | None](None, dict)

    # `None` leaves each member its own value.
    early_stopping_epochs = Hyperparameter[Any](None, int, minimum=1)
    embedding_dim = Hyperparameter[int | None](None, int, minimum=1)
    num_layers = Hyperparameter[int | None](None, int, minimum=1)
    learning_rate = Hyperparameter[float | None](None, float, above=0)
    weight_decay = Hyperparameter[float | None](None, float, minimum=0)
    dropout = Hyperparameter[float | None](None, float, minimum=0, below=1)
    batch_size = Hyperparameter[int | None](None, int, minimum=1)
    num_negatives = Hyperparameter[int | None](None, int, minimum=1)

    device_marker: Tensor

    def __init__(self, sizes: GraphSizes, **hyperparameters: Any) -> None:
        super().__init__(sizes, **hyperparameters)
        self.member_models = torch.nn.ModuleDict()
        # It follows `to(device)`, which tells `restore_state` where to put the members.
        self.register_buffer("device_marker", torch.zeros(0), persistent=False)
        for name in [*(self.members or ()), *(self.member_hyperparameters or ())]:
            if str(name) not in MEMBERS:
                raise InputError(describe_unknown_name("ensemble member", str(name), MEMBERS))
            self._resolve_member_hyperparameters(name)
        if self.members == []:
            raise InputError(f"members must name at least one of {', '.join(MEMBERS)}.")
        if self.weights is not None:
            self._validate_weights(self.weights)

    def _validate_weights(self, weights: Mapping[str, Any]) -> None:
        def is_pair(value: Any) -> bool:
            is_sequence = isinstance(value, list | tuple) and len(value) == 2
            return is_sequence and all(isinstance(x, Real) and math.isfinite(x) for x in value)

        if self.members is None or not is_pair(self.history_range):
            raise InputError("weights requires members and history_range=[short, long].")
        terms = [*ITEM_TERMS, *self.members]
        if set(weights) != set(terms) or not all(map(is_pair, weights.values())):
            raise InputError(
                f"weights must give two numbers for each of {', '.join(terms)}, got {weights}. "
                "Set weights to None to fit them."
            )

    def _get_own_hyperparameters(self, name: str) -> dict[str, Any]:
        values = (self.member_hyperparameters or {}).get(name, {})
        if not isinstance(values, dict):
            raise InputError(f"member_hyperparameters[{name!r}] must be a dict, got {values!r}.")
        return values

    def _resolve_member_hyperparameters(self, name: str) -> dict[str, Any]:
        member = MEMBERS[name]
        values = member.model_class.complete_hyperparameters(
            member.get_hyperparameters(self.sizes) | self._get_own_hyperparameters(name)
        )
        is_embedding = issubclass(member.model_class, EmbeddingModel)
        for key in SHARED_HYPERPARAMETERS + EMBEDDING_HYPERPARAMETERS * is_embedding:
            if key in values and self.hyperparameters[key] is not None:
                values[key] = self.hyperparameters[key]
        return values | {"max_epochs": min(values["max_epochs"], self.max_epochs)}

    def _get_models(self) -> dict[str, RecommendationModel]:
        return cast(dict[str, RecommendationModel], dict(self.member_models.items()))

    def fit_members(
        self, graph: CollaborativeGraph, trainer: Trainer, validation: EvaluationSet | None
    ) -> None:
        omitted = dict(self.omitted_members or {})
        resolved: dict[str, dict[str, Any]] = {}
        for name in MEMBERS if self.members is None else dict.fromkeys(self.members):
            member, values = MEMBERS[name], self._resolve_member_hyperparameters(name)
            reason = member.find_omission_reason(values, graph) if self.members is None else None
            reason = INTERRUPTED_REASON if trainer.is_interrupted else reason
            if reason := broadcast_from_writer(reason, trainer.shard):
                omitted[name] = reason
                continue
            if not validation and "max_epochs" not in self._get_own_hyperparameters(name):
                values["max_epochs"] = min(values["max_epochs"], MAX_EPOCHS_WITHOUT_VALIDATION)
            try:
                fit = trainer.fit_model(member.model_class, values, graph, validation or None)
            except KeyboardInterrupt:  # It came before this member finished an epoch.
                if not (trainer.keep_best_on_interrupt and resolved):
                    raise
                trainer.is_interrupted, omitted[name] = True, INTERRUPTED_REASON
                continue
            self.member_models[name], resolved[name] = fit.model, fit.refit_hyperparameters
            omitted.pop(name, None)
        if not resolved:
            reasons = "; ".join(f"{name}: {reason}" for name, reason in omitted.items())
            raise InsufficientMemoryError(f"No member of ensemble can be fitted ({reasons}).")

        if self.weights is None:
            self.weights, self.history_range = broadcast_from_writer(
                self._select_weights(graph, validation), trainer.shard
            )
        weights = self.weights or {}
        for name in resolved.keys() - weights.keys():
            del self.member_models[name]
            omitted[name] = "it did not lower the validation loss"
        self.members = list(self.member_models)
        self.member_hyperparameters = {name: resolved[name] for name in self.member_models}
        self.weights = {term: weights[term] for term in (*ITEM_TERMS, *self.member_models)}
        self.omitted_members = dict(sorted(omitted.items()))

    def _select_weights(
        self, graph: CollaborativeGraph, validation: EvaluationSet | None
    ) -> tuple[dict[str, list[float]], list[int]]:
        """Return `weights`, without the members that are not useful, and `history_range`."""
        prior = dict.fromkeys(ITEM_TERMS, 0.0)
        prior |= {name: MEMBERS[name].prior_weight for name in self.member_models}
        if not validation:
            if validation is not None:
                warnings.warn(
                    "No user has enough rows for a validation part, so ensemble keeps its prior "
                    f"weights and trains for at most {MAX_EPOCHS_WITHOUT_VALIDATION} epochs.",
                    DataWarning,
                    stacklevel=2,
                )
            return {term: [weight, weight] for term, weight in prior.items()}, [1, 1]
        history_range = compute_history_range(validation)
        with torch.no_grad():
            compute_terms = partial(self.compute_terms, self.encode_graph(graph))
        prior_weights = list(prior.values())
        table = CandidateTable.from_validation(
            compute_terms, prior_weights, history_range, select_users(validation)
        )
        weights, removed = fit_weights(table, prior_weights, len(ITEM_TERMS), self.members is None)
        pairs = enumerate(zip(prior, weights.T.round(4).tolist(), strict=True))
        return dict(pair for index, pair in pairs if index not in removed), history_range

    def restore_state(self, state: Mapping[str, Tensor]) -> None:
        for name in self.members or ():
            values = self._resolve_member_hyperparameters(name)
            self.member_models[name] = MEMBERS[name].model_class(self.sizes, **values)
        self.member_models.to(self.device_marker.device)
        super().restore_state(state)

    def encode_graph(self, graph: CollaborativeGraph) -> EnsembleEncoding:
        popularity = graph.item_popularity
        item_terms = torch.stack([popularity.log1p(), (popularity == 0).float()])
        encodings = {name: m.eval().encode_graph(graph) for name, m in self._get_models().items()}
        return EnsembleEncoding(graph, item_terms, encodings)

    def compute_terms(self, encoding: EnsembleEncoding, queries: UserQueries) -> Iterator[Tensor]:
        """Yield the [num_queries, num_items] values of `ITEM_TERMS`, then of each member."""
        for term in encoding.item_terms:
            yield term.expand(len(queries), -1)
        for name, model in self._get_models().items():
            scores = model.score_items(encoding.member_encodings[name], queries)
            yield MEMBERS[name].transform_scores(scores)

    def _compute_query_weights(self, queries: UserQueries) -> Tensor:
        """Return the [num_queries, num_terms] weights."""
        if self.weights is None or self.history_range is None:
            raise InputError("The ensemble has no weights. Fit it with Trainer.fit_model.")
        mix = compute_history_mix(queries.history_length, self.history_range)
        pairs = [self.weights[term] for term in (*ITEM_TERMS, *self.member_models)]
        return mix @ mix.new_tensor(pairs).t()

    def score_items(self, encoding: EnsembleEncoding, queries: UserQueries) -> Tensor:
        weights = self._compute_query_weights(queries)
        scores = weights.new_zeros(len(queries), self.sizes.num_items)
        for term, weight in zip(self.compute_terms(encoding, queries), weights.t(), strict=True):
            scores.addcmul_(term, weight.unsqueeze(1))
        return scores

    def create_path_finder(self, encoding: EnsembleEncoding) -> PathFinder:
        """Each member's paths are scaled like that member's score."""
        models, encodings = self._get_models(), encoding.member_encodings
        finders = {
            name: model.create_path_finder(encodings[name])
            for name, model in models.items()
            if isinstance(model, ExplainableModel)
        }

        def find_paths(query: UserQueries, item_index: int, count: int) -> list[ScoredPath]:
            paths = []
            weights = self._compute_query_weights(query)[0, len(ITEM_TERMS) :].tolist()
            for (name, model), weight in zip(models.items(), weights, strict=True):
                if (finder := finders.get(name)) is None:
                    continue
                if MEMBERS[name].log_offset is not None:
                    score = model.score_items(encodings[name], query)[0, item_index]
                    weight *= float(
                        MEMBERS[name].transform_scores(score.clone()) / score.clamp(min=1e-30)
                    )
                paths += [
                    path._replace(contribution=weight * path.contribution)
                    for path in finder(query, item_index, count)
                ]
            return paths

        return find_paths
