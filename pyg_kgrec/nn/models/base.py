"""The interface between a model and the training loop, the ranking and the model file."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from pyg_kgrec.data.flatten import GraphSizes
from pyg_kgrec.errors import InputError, describe_unknown_name
from pyg_kgrec.nn.collaborative import CollaborativeGraph, UserQueries
from pyg_kgrec.nn.hyperparameters import Hyperparameter
from pyg_kgrec.settings import EvaluationProtocol

if TYPE_CHECKING:
    from pyg_kgrec.training.evaluation import EvaluationSet
    from pyg_kgrec.training.trainer import Trainer

type Batch = tuple[Tensor, ...]
# A list is a categorical choice. Optuna's distributions are accepted too.
type SearchSpace = Mapping[str, Any]


@dataclass(frozen=True)
class Shard:
    """This process's part of a job that `count` processes share."""

    index: int = 0
    count: int = 1

    def select_part[S: (Tensor, list, range)](self, values: S) -> S:
        return values[self.index :: self.count]


@dataclass(frozen=True)
class TrainingPhase:
    """One pass of an epoch, with its own Adam optimizer.

    Attributes:
        sample_batches: Yields the batches of one epoch from a generator on the graph's device.
        compute_loss: Returns one process's part of a batch's loss. Every process gets the same
            batch, and the parts must sum to the loss; `loss / shard.count` is always valid.
        parameter_groups: Adam's parameter groups, with `lr` and `weight_decay`.
        is_capturable: Whether `compute_loss` has static shapes and no host synchronisation on
            CUDA, so that the step can be replayed as a CUDA graph.
    """

    sample_batches: Callable[[torch.Generator], Iterable[Batch]]
    compute_loss: Callable[[Batch, Shard], Tensor]
    parameter_groups: list[dict[str, Any]]
    is_capturable: bool = False


@dataclass
class GraphEncoding:
    """What a model computes once per graph to score any query. Subclasses add fields."""

    graph: CollaborativeGraph


class RecommendationModel[EncodingT: GraphEncoding](torch.nn.Module, ABC):
    """Base class of all models. See docs/models.md.

    Hyperparameters are `Hyperparameter` attributes, or keyword arguments of `__init__` that have a
    default. Everything that a model learns must be in its `state_dict`.

    Attributes:
        default_hyperparameters: Replaces inherited defaults. Merged along the class hierarchy.
        paper_hyperparameters: The values of `--preset paper`. Merged likewise.
        paper_dataset_hyperparameters: Further published values by dataset name. The first entry
            serves other datasets.
        search_space, paper_search_space: What the benchmark searches under each recipe.
        supported_protocols: The protocols under which the model can be evaluated.
        new_user_method: How the model serves a new user, for results.
        is_retrained_with_new_users: Under `new-users`, the histories join the training graph.
    """

    default_hyperparameters: ClassVar[Mapping[str, Any]] = {}
    paper_hyperparameters: ClassVar[Mapping[str, Any]] = {}
    paper_dataset_hyperparameters: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    search_space: ClassVar[SearchSpace] = {}
    paper_search_space: ClassVar[SearchSpace] = {}
    supported_protocols: ClassVar[frozenset[EvaluationProtocol]] = frozenset(
        {EvaluationProtocol.TRANSDUCTIVE}
    )
    new_user_method: ClassVar[str] = "scored from the history"
    is_retrained_with_new_users: ClassVar[bool] = False

    max_epochs = Hyperparameter(500, minimum=1)
    early_stopping_epochs = Hyperparameter(10, minimum=1)
    validation_metric = Hyperparameter("ndcg@50")
    average_decay = Hyperparameter(0.0, minimum=0, below=1)

    def __init__(self, sizes: GraphSizes, **hyperparameters: Any) -> None:
        super().__init__()
        self.sizes = sizes
        self.hyperparameters = self.complete_hyperparameters(hyperparameters)

    @classmethod
    def merge_class_mappings(cls, attribute: str) -> dict[str, Any]:
        """Merge a mapping attribute from the base classes down to `cls`."""
        mappings = (vars(base).get(attribute, {}) for base in reversed(cls.__mro__))
        return {key: value for mapping in mappings for key, value in mapping.items()}

    @classmethod
    def complete_hyperparameters(cls, hyperparameters: Mapping[str, Any]) -> dict[str, Any]:
        """Validate `hyperparameters`, and add the defaults of all others."""
        declarations: dict[str, Hyperparameter] = {}
        values: dict[str, Any] = {}
        for base in reversed(cls.__mro__):
            if not issubclass(base, RecommendationModel):
                continue
            for name, attribute in vars(base).items():
                if isinstance(attribute, Hyperparameter):
                    declarations[name], values[name] = attribute, attribute.default
            if "__init__" in vars(base):
                arguments = inspect.signature(base.__init__).parameters.values()
                values |= {p.name: p.default for p in arguments if p.default is not p.empty}
            values |= vars(base).get("default_hyperparameters", {})
        for name, value in hyperparameters.items():
            if name not in values:
                kind = f"{cls.__name__} hyperparameter"
                raise InputError(describe_unknown_name(kind, name, values))
            values[name] = (
                declarations[name].validate_value(value) if name in declarations else value
            )
        return values

    @classmethod
    def estimate_memory_bytes(cls, sizes: GraphSizes, **hyperparameters: Any) -> int:
        """Return the peak memory of a fit, given complete hyperparameters."""
        return 0

    @classmethod
    def suggest_memory_reduction(cls) -> str:
        """Return what to change when `estimate_memory_bytes` exceeds the available memory."""
        return "Use a smaller model or dataset."

    def prepare_state(self, graph: CollaborativeGraph, generator: torch.Generator) -> None:
        """Compute closed-form fits and features, before any training phase."""

    def fit_members(
        self, graph: CollaborativeGraph, trainer: "Trainer", validation: "EvaluationSet | None"
    ) -> None:
        """Fit submodels or select values on validation. `validation` is `None` in a refit."""

    def get_training_phases(self, graph: CollaborativeGraph) -> list[TrainingPhase]:
        """Return the passes of one epoch. A closed-form model has none."""
        return []

    def finish_epoch(self, graph: CollaborativeGraph) -> None:
        """Update state, in place, after all phases of an epoch."""

    @abstractmethod
    def encode_graph(self, graph: CollaborativeGraph) -> EncodingT:
        """Compute everything that does not depend on a query."""

    @abstractmethod
    def score_items(self, encoding: EncodingT, queries: UserQueries) -> Tensor:
        """Return [num_queries, num_items] scores in a new tensor, which the caller may modify."""

    def get_indexed_state(self) -> Mapping[str, tuple[str, ...]]:
        """Name the row blocks of each `state_dict` entry that has one row per node or relation.

        Blocks are `user`, `item`, `entity`, `relation` and `inverse_relation`. A warm start matches
        these rows by id.
        """
        return {}

    def restore_state(self, state: Mapping[str, Tensor]) -> None:
        """Load a fitted `state_dict` into a new instance, whose buffers may have other shapes."""
        for name, buffer in self.named_buffers():
            if name in state:
                buffer.data = torch.empty_like(state[name], device=buffer.device)
        self.load_state_dict(state)
