"""The one training loop: epochs, early stopping and the state that a checkpoint holds."""

import math
import time
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor

from pyg_kgrec.errors import DivergenceError
from pyg_kgrec.nn.collaborative import CollaborativeGraph
from pyg_kgrec.nn.models.base import RecommendationModel, Shard
from pyg_kgrec.training.distributed import sum_across_processes
from pyg_kgrec.training.evaluation import EvaluationSet, create_score_function, evaluate_scores
from pyg_kgrec.training.metrics import parse_metric
from pyg_kgrec.training.steps import PhaseOptimizer, WeightAverage


@dataclass
class TrainingHistory:
    """One entry per epoch. `epoch_seconds` excludes validation, and epochs count from 1."""

    losses: list[float] = field(default_factory=list)
    validation_scores: list[float] = field(default_factory=list)
    epoch_seconds: list[float] = field(default_factory=list)
    best_epoch: int = 0

    @property
    def num_epochs(self) -> int:
        return len(self.losses)


class TrainingLoop:
    """Trains a model epoch by epoch. Without `validation`, the last epoch is the best one."""

    def __init__(
        self,
        model: RecommendationModel,
        graph: CollaborativeGraph,
        validation: EvaluationSet | None,
        generator: torch.Generator,
        shard: Shard,
    ) -> None:
        self.model, self.graph, self.generator, self.shard = model, graph, generator, shard
        self.validation = validation
        phases = model.get_training_phases(graph)
        self.optimizers = [PhaseOptimizer(phase, graph.device, shard) for phase in phases]
        self.average = WeightAverage(model.parameters(), model.average_decay if phases else 0)
        self.history = TrainingHistory()
        self.best_state: dict[str, Tensor] = {}

    @property
    def is_finished(self) -> bool:
        num_epochs = self.history.num_epochs
        return (
            not self.optimizers
            or num_epochs >= self.model.max_epochs
            or num_epochs - self.history.best_epoch >= self.model.early_stopping_epochs
        )

    def run_epoch(self) -> None:
        start_time = time.perf_counter()
        loss = self._run_phases()
        epoch_seconds = time.perf_counter() - start_time
        history = self.history
        if not math.isfinite(loss):
            raise DivergenceError(
                f"Training diverged: the loss is {loss} in epoch {history.num_epochs + 1}. "
                "Lower learning_rate."
            )
        with self.average.apply_averages():
            is_best = True
            if self.validation is not None:
                score = self._compute_validation_score(self.validation)
                is_best = score > max(history.validation_scores, default=-math.inf)
                history.validation_scores.append(score)
            if is_best:
                state = self.model.state_dict()
                self.best_state = {name: tensor.clone() for name, tensor in state.items()}
                history.best_epoch = history.num_epochs + 1
        history.losses.append(loss)
        history.epoch_seconds.append(epoch_seconds)

    def _run_phases(self) -> float:
        self.model.train()
        total_loss, step_count = torch.zeros((), device=self.graph.device), 0
        for optimizer in self.optimizers:
            for batch in optimizer.phase.sample_batches(self.generator):
                total_loss += optimizer.run_step(batch)
                self.average.update_averages()
                step_count += 1
        with torch.no_grad():
            self.model.finish_epoch(self.graph)
        return float(sum_across_processes(total_loss, self.shard)) / max(step_count, 1)

    def _compute_validation_score(self, validation: EvaluationSet) -> float:
        name, cutoff = parse_metric(self.model.validation_metric)
        score_items = create_score_function(self.model, self.graph)
        sample = validation.early_stopping_sample
        return evaluate_scores(score_items, sample, [cutoff], self.shard).metrics[
            f"{name}@{cutoff}"
        ]

    def restore_best_state(self) -> None:
        if self.best_state:
            self.model.load_state_dict(self.best_state)

    def get_state(self) -> dict[str, Any]:
        """Return everything that determines the remaining epochs."""
        device = self.graph.device
        return {
            "model": self.model.state_dict(),
            "best_state": self.best_state,
            "optimizers": [optimizer.optimizer.state_dict() for optimizer in self.optimizers],
            "averages": self.average.averages,
            "step_count": self.average.step_count,
            "history": asdict(self.history),
            "generator": self.generator.get_state(),
            "cpu_rng": torch.get_rng_state(),
            "cuda_rng": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
        }

    def set_state(self, state: dict[str, Any]) -> None:
        device = self.graph.device
        self.model.load_state_dict(state["model"])
        self.best_state = state["best_state"]
        for optimizer, optimizer_state in zip(self.optimizers, state["optimizers"], strict=True):
            optimizer.optimizer.load_state_dict(optimizer_state)
        self.average.averages = [average.to(device) for average in state["averages"]]
        self.average.step_count = state["step_count"]
        self.history = TrainingHistory(**state["history"])
        self.generator.set_state(state["generator"])
        torch.set_rng_state(state["cpu_rng"])
        if device.type == "cuda":
            torch.cuda.set_rng_state(state["cuda_rng"], device)
