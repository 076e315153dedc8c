"""The blend weights of `Ensemble`: a softmax regression over each validation user's candidates."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy.optimize
import torch
from torch import Tensor

from pyg_kgrec.nn.collaborative import UserQueries
from pyg_kgrec.training.evaluation import EvaluationSet
from pyg_kgrec.training.ranking import iterate_query_chunks

# Maps queries to one [num_queries, num_items] tensor per term.
type TermFunction = Callable[[UserQueries], Iterable[Tensor]]

NUM_CANDIDATES = 200
MAX_USERS = 8000
# The Gaussian penalties on a term's mean weight, around its prior, and on its change with history.
MEAN_PRECISION = 5.0
CHANGE_PRECISION = 2.0
# A member must lower the loss by this many nats per held-out row, measured on enough users.
MIN_MEMBER_GAIN = 1e-3
MIN_USERS_FOR_SELECTION = 100


def compute_history_range(validation: EvaluationSet) -> list[int]:
    """Return the history lengths at which the two weights of a term apply."""
    lengths = validation.queries.history_length.cpu().numpy()
    return np.quantile(lengths, [0.05, 0.95], method="nearest").tolist()


def compute_history_mix(history_length: Tensor, history_range: list[int]) -> Tensor:
    """Return the [num_queries, 2] shares of the weights for short and for long histories."""
    low, high = map(math.log1p, history_range)
    share = ((history_length.float().log1p() - low) / max(high - low, 1e-3)).clamp(0, 1)
    return torch.stack([1 - share, share], dim=1)


def select_users(validation: EvaluationSet) -> EvaluationSet:
    """Return at most `MAX_USERS` users, evenly spaced."""
    step = math.ceil(len(validation) / MAX_USERS)
    device = validation.user_index.device
    return validation.select_users(torch.arange(0, len(validation), step, device=device))


@dataclass(frozen=True)
class CandidateTable:
    """Each user's best items under the prior weights, on the CPU. It holds the users with a hit.

    Attributes:
        terms: [num_users, num_terms, num_candidates].
        offset: [num_users, num_candidates], `-inf` on padding and 0 elsewhere.
        target: The same shape: 1 / the user's number of held-out items on each of them, else 0.
        history_mix: [num_users, 2], from `compute_history_mix`.
    """

    terms: Tensor
    offset: Tensor
    target: Tensor
    history_mix: Tensor

    @classmethod
    @torch.no_grad()
    def from_validation(
        cls,
        compute_terms: TermFunction,
        prior_weights: list[float],
        history_range: list[int],
        validation: EvaluationSet,
    ) -> Self:
        chunks = []
        for start, stop in iterate_query_chunks(validation.queries, validation.num_items):
            queries, excluded, relevant = (
                table.slice_queries(start, stop)
                for table in (validation.queries, validation.excluded, validation.relevant)
            )
            terms = list(compute_terms(queries))
            scores, target = (terms[0].new_zeros(terms[0].shape) for _ in range(2))
            for term, weight in zip(terms, prior_weights, strict=True):
                scores.add_(term, alpha=weight)
            scores[excluded.history_row, excluded.history_item_index] = -math.inf
            if validation.candidate_mask is not None:
                scores.masked_fill_(~validation.candidate_mask, -math.inf)
            rows = relevant.history_row
            target[rows, relevant.history_item_index] = 1 / relevant.history_length[rows]
            values, index = scores.topk(min(NUM_CANDIDATES, validation.num_items))
            offset = values.masked_fill_(values > -math.inf, 0)
            target = target.gather(1, index) * (offset == 0)
            columns = (
                torch.stack([term.gather(1, index) for term in terms], dim=1),
                offset,
                target,
                compute_history_mix(queries.history_length, history_range),
            )
            chunks.append([column[target.any(1)].cpu() for column in columns])
        return cls(*map(torch.cat, zip(*chunks, strict=True)))

    def compute_loss(self, weights: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the negative log-likelihood of [2, num_terms] weights, and its gradient."""
        user_weights = self.history_mix @ torch.from_numpy(weights).float()
        logits = (user_weights.unsqueeze(1) @ self.terms).squeeze(1) + self.offset
        log_probability = logits.log_softmax(1)
        residual = log_probability.exp() * self.target.sum(1, keepdim=True) - self.target
        gradient = self.history_mix.t() @ (self.terms @ residual.unsqueeze(2)).squeeze(2)
        loss = -(log_probability.nan_to_num_(neginf=0) * self.target).sum(dtype=torch.double)
        return float(loss), gradient.double().numpy()


def fit_weights(
    table: CandidateTable, prior_weights: list[float], num_signed: int, selects_members: bool
) -> tuple[np.ndarray, list[int]]:
    """Return the [2, num_terms] weights, and the terms that were removed for too small a gain.

    The first `num_signed` terms are always kept, and may have negative weights. The others are the
    members. `selects_members` removes the weakest of them, one at a time, but never the last.
    """
    prior = np.array(prior_weights)

    def compute_objective(flat_weights: np.ndarray) -> tuple[float, np.ndarray]:
        weights = flat_weights.reshape(2, -1)
        loss, gradient = table.compute_loss(weights)
        mean, change = weights.mean(0) - prior, weights[1] - weights[0]
        loss += (MEAN_PRECISION * mean @ mean + CHANGE_PRECISION * change @ change) / 2
        gradient += MEAN_PRECISION * mean / 2 + CHANGE_PRECISION * np.stack([-change, change])
        return loss, gradient.ravel()

    def minimize_objective(start: np.ndarray, removed: list[int]) -> tuple[float, np.ndarray]:
        bounds = [
            (None if term < num_signed else 0, 0 if term in removed else None)
            for term in range(len(prior))
        ]
        weights = scipy.optimize.minimize(
            compute_objective,
            start.ravel(),
            method="L-BFGS-B",
            jac=True,
            bounds=2 * bounds,
            tol=1e-6,
        ).x.reshape(2, -1)
        return table.compute_loss(weights)[0], weights

    removed: list[int] = []
    loss, weights = minimize_objective(np.stack([prior, prior]), removed)
    kept = list(range(num_signed, len(prior)))
    while selects_members and len(kept) > 1 and len(table.target) >= MIN_USERS_FOR_SELECTION:
        fits = {term: minimize_objective(weights, [*removed, term]) for term in kept}
        weakest = min(kept, key=lambda term: fits[term][0])
        if fits[weakest][0] - loss >= MIN_MEMBER_GAIN * float(table.target.sum()):
            break
        loss, weights = fits[weakest]
        removed.append(weakest)
        kept.remove(weakest)
    return weights, removed
