"""`Trainer`: constructs a model and runs the training loop, with checkpoints and progress."""

import inspect
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from pyg_kgrec.errors import DataWarning
from pyg_kgrec.nn.collaborative import CollaborativeGraph
from pyg_kgrec.nn.models.base import RecommendationModel, Shard
from pyg_kgrec.registry import ModelClass, compute_source_hash, get_model_name
from pyg_kgrec.settings import validate_seed
from pyg_kgrec.training.checkpoints import CheckpointFile
from pyg_kgrec.training.devices import check_memory, retain_freed_memory
from pyg_kgrec.training.evaluation import EvaluationSet
from pyg_kgrec.training.loop import TrainingHistory, TrainingLoop
from pyg_kgrec.training.metrics import parse_metric
from pyg_kgrec.training.progress import create_progress
from pyg_kgrec.training.steps import use_capture_stream

MAX_EPOCHS_WITHOUT_VALIDATION = 20


@dataclass(frozen=True)
class FitResult:
    """A model at its best epoch, in evaluation mode."""

    model: RecommendationModel
    history: TrainingHistory
    fit_seconds: float

    @property
    def refit_hyperparameters(self) -> dict[str, Any]:
        """The hyperparameters that repeat the selected epoch count without validation."""
        epochs = {"max_epochs": self.history.best_epoch} if self.history.best_epoch else {}
        return {**self.model.hyperparameters, **epochs}


@dataclass
class Trainer:
    """Settings of a run that are not hyperparameters.

    Attributes:
        seed: Determines initialisation, batches and dropout.
        show_progress: Draws a progress bar on stderr, if it is a terminal.
        checkpoint_directory: Where each fit saves its state, and resumes from.
        keep_best_on_interrupt: Ctrl-C ends a fit at its best epoch so far, and sets
            `is_interrupted`. Otherwise `KeyboardInterrupt` propagates.
        epoch_callback: Called after each epoch. It may raise to end the fit.
        shard: This process's part of a distributed job.
    """

    seed: int = 0
    show_progress: bool = False
    checkpoint_directory: Path | None = None
    keep_best_on_interrupt: bool = False
    epoch_callback: Callable[[TrainingHistory], None] | None = None
    shard: Shard = field(default_factory=Shard)
    is_interrupted: bool = field(default=False, init=False)

    def fit_model(
        self,
        model_class: ModelClass,
        hyperparameters: Mapping[str, Any],
        graph: CollaborativeGraph,
        validation: EvaluationSet | None,
    ) -> FitResult:
        """Fit a new model on `graph`.

        Args:
            model_class: The model.
            hyperparameters: Values that replace its defaults.
            graph: The training graph. Its device is the fit's.
            validation: Selects the epoch. `None` trains for exactly `max_epochs`.
        """
        start_time = time.perf_counter()
        validate_seed(self.seed)
        hyperparameters = model_class.complete_hyperparameters(hyperparameters)
        parse_metric(hyperparameters["validation_metric"])
        check_memory(model_class, graph.sizes, hyperparameters, graph.device)
        with self._fork_global_generators(graph.device), use_capture_stream(graph.device):
            model = create_model(model_class, graph, hyperparameters)
            generator = torch.Generator(graph.device).manual_seed(self.seed + 1)
            model.prepare_state(graph, generator)
            self.initialize_model(model, graph)
            model.fit_members(graph, self, validation)
            loop = TrainingLoop(model, graph, validation or None, generator, self.shard)
            if loop.optimizers:
                if validation is not None and len(validation) == 0:
                    _limit_epochs(model)
                with retain_freed_memory():
                    self._run_loop(loop)
        return FitResult(model.eval(), loop.history, time.perf_counter() - start_time)

    def initialize_model(self, model: RecommendationModel, graph: CollaborativeGraph) -> None:
        """Modify a new model after `prepare_state`. A warm start overrides this."""

    @contextmanager
    def _fork_global_generators(self, device: torch.device) -> Iterator[None]:
        """Seed the generators behind `torch.nn.init` and dropout, and restore them afterwards."""
        cuda_indices = [device.index] if device.type == "cuda" else []
        with torch.random.fork_rng(cuda_indices, device_type="cuda"):
            torch.default_generator.manual_seed(self.seed)
            for index in cuda_indices:
                torch.cuda.default_generators[index].manual_seed(self.seed)
            yield

    def _run_loop(self, loop: TrainingLoop) -> None:
        model = loop.model
        name = get_model_name(type(model))
        checkpoint = self._open_checkpoint(loop)
        if checkpoint and (state := checkpoint.load_state()):
            loop.set_state(state)
        with create_progress(self.show_progress and self.shard.index == 0) as progress:
            task = progress.add_task(name, total=model.max_epochs)
            try:
                while not loop.is_finished:
                    loop.run_epoch()
                    history = loop.history
                    if checkpoint:
                        checkpoint.save_state(loop.get_state, force=loop.is_finished)
                    description = f"{name}  loss {history.losses[-1]:.4f}"
                    if history.validation_scores:
                        description += (
                            f"  {model.validation_metric} {max(history.validation_scores):.4f}"
                        )
                    progress.update(task, completed=history.num_epochs, description=description)
                    if self.epoch_callback is not None:
                        self.epoch_callback(history)
            except KeyboardInterrupt:
                if not (self.keep_best_on_interrupt and loop.best_state):
                    raise
                self.is_interrupted = True
        loop.restore_best_state()

    def _open_checkpoint(self, loop: TrainingLoop) -> CheckpointFile | None:
        if self.checkpoint_directory is None:
            return None
        model, graph = loop.model, loop.graph
        identity = {
            "model": get_model_name(type(model)),
            "source_hash": compute_source_hash(type(model)),
            "hyperparameters": model.hyperparameters,
            "seed": self.seed,
            "device": graph.device.type,
        }
        # The initial state covers features and warm starts.
        tensors = [graph.interactions, graph.triples, *model.state_dict().values()]
        if loop.validation is not None:
            tensors += [loop.validation.user_index, loop.validation.relevant.history_item_index]
        return CheckpointFile(self.checkpoint_directory, identity, tensors, self.shard)


def create_model(
    model_class: ModelClass, graph: CollaborativeGraph, hyperparameters: Mapping[str, Any]
) -> RecommendationModel:
    """Construct a model on the graph's device from complete hyperparameters."""
    arguments = inspect.signature(model_class.__init__).parameters
    has_keywords = any(argument.kind is argument.VAR_KEYWORD for argument in arguments.values())
    accepted = {
        key: value for key, value in hyperparameters.items() if has_keywords or key in arguments
    }
    model = model_class(graph.sizes, **accepted)
    # Record the values that `__init__` consumed itself, and keep those that it resolved.
    model.hyperparameters |= {
        key: value for key, value in hyperparameters.items() if value is not None
    }
    return model.to(graph.device)


def _limit_epochs(model: RecommendationModel) -> None:
    model.max_epochs = min(model.max_epochs, MAX_EPOCHS_WITHOUT_VALIDATION)
    warnings.warn(
        f"No user has enough rows for a validation part, so training runs for {model.max_epochs} "
        "epochs without early stopping.",
        DataWarning,
        stacklevel=3,
    )
