"""The pruning rule. It compares a trial with others' final scores, so a slow start is tolerated."""

import statistics
from collections.abc import Sequence

import optuna

from pyg_kgrec.benchmark.records import TrialRecord
from pyg_kgrec.training.loop import TrainingHistory

MIN_COMPLETE_TRIALS = 4
MIN_EPOCHS = 6
MIN_WINDOW_EPOCHS = 3
# The learning rates of a search space, and so its best epochs, span about a factor of 10.
HORIZON_FACTOR = 10


class ExtrapolationPruner:
    """An epoch callback that ends a trial which cannot plausibly reach the median trial.

    It waits for the median best epoch of the complete trials. From then on it extrapolates the
    recent gain linearly to `HORIZON_FACTOR` times the current epoch. Learning curves are concave
    after their start, so that overestimates the final score.
    """

    def __init__(self, trials: Sequence[TrialRecord]) -> None:
        self.scores = [t.best_epoch_score for t in trials if t.best_epoch_score is not None]
        self.best_epochs = [t.best_epoch for t in trials if t.best_epoch_score is not None]

    def __call__(self, history: TrainingHistory) -> None:
        scores = history.validation_scores
        epoch = len(scores)
        if len(self.scores) < MIN_COMPLETE_TRIALS:
            return
        if epoch < max(MIN_EPOCHS, statistics.median(self.best_epochs)):
            return
        window = max(MIN_WINDOW_EPOCHS, epoch // 4)
        # The gain starts at the window's minimum, so a recovery from an early dip counts.
        gain = max(scores[-window:]) - min(scores[-window - 1 :])
        horizon = (HORIZON_FACTOR - 1) * epoch
        if max(scores) + gain / window * horizon < statistics.median(self.scores):
            raise optuna.TrialPruned
