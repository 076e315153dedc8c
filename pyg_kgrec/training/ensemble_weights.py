"""The blend weights of `Ensemble`: a softmax regression over each validation user's candidates."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from pyg_kgrec.nn.collaborative import UserQueries
from pyg_kgrec.training.evaluation import EvaluationSet
from pyg_kgrec.training.ranking import iterate_query_chunks

NUM_CANDIDATES = 200
PRIOR_PRECISION = 10.0
MAX_NEWTON_STEPS = 30


@dataclass(frozen=True)
class CandidateTable:
    """The best items of each user under the prior weights. Users without a hit are left out.

    Attributes:
        terms: [num_users, num_candidates, num_terms].
        offset: [num_users, num_candidates], `-inf` on padding and 0 elsewhere.
        target: [num_users, num_candidates], 1 / the user's held-out row count on each such row.
    """

    terms: Tensor
    offset: Tensor
    target: Tensor

    @classmethod
    @torch.no_grad()
    def from_validation(
        cls,
        compute_terms: Callable[[UserQueries], list[Tensor]],
        prior_weights: Tensor,
        validation: EvaluationSet,
    ) -> Self:
        chunks = []
        count = min(NUM_CANDIDATES, validation.num_items)
        for start, stop in iterate_query_chunks(validation.queries, validation.num_items):
            queries, excluded, relevant = (
                table.slice_queries(start, stop)
                for table in (validation.queries, validation.excluded, validation.relevant)
            )
            terms = compute_terms(queries)
            scores, target = torch.zeros_like(terms[0]), torch.zeros_like(terms[0])
            for term, weight in zip(terms, prior_weights.tolist(), strict=True):
                scores.add_(term, alpha=weight)
            scores[excluded.history_row, excluded.history_item_index] = -math.inf
            if validation.candidate_mask is not None:
                scores.masked_fill_(~validation.candidate_mask, -math.inf)
            rows = relevant.history_row
            target[rows, relevant.history_item_index] = 1 / relevant.history_length[rows]
            values, index = scores.topk(count)
            offset = values.masked_fill_(values > -math.inf, 0)
            target = target.gather(1, index) * (offset == 0)
            has_hit = target.sum(1) > 0
            candidate_terms = torch.stack([term.gather(1, index) for term in terms], dim=2)
            chunks.append([tensor[has_hit].cpu() for tensor in (candidate_terms, offset, target)])
        return cls(*map(torch.cat, zip(*chunks, strict=True)))

    def compute_loss(self, weights: Tensor) -> float:
        """Return the negative log-likelihood, summed over the users."""
        log_probability = (self.terms @ weights + self.offset).log_softmax(1)
        return -float((log_probability.nan_to_num_(neginf=0) * self.target).sum(dtype=torch.double))

    def compute_derivatives(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return the gradient and the Hessian of `compute_loss`."""
        probability = (self.terms @ weights + self.offset).softmax(1).unsqueeze(2)
        centered = self.terms - (probability * self.terms).sum(1, keepdim=True)
        weighted = centered * (probability * self.target.sum(1).view(-1, 1, 1))
        gradient = -self.target.flatten() @ centered.flatten(0, 1)
        return gradient, weighted.flatten(0, 1).t() @ centered.flatten(0, 1)


def fit_weights(table: CandidateTable, prior_weights: Tensor, is_used: Tensor) -> Tensor:
    """Return the weights that minimise the penalised loss. Those outside `is_used` are 0."""

    def compute_objective(weights: Tensor) -> float:
        penalty = PRIOR_PRECISION / 2 * float((weights - prior_weights).square().sum())
        return table.compute_loss(weights) + penalty

    weights = prior_weights * is_used
    objective = compute_objective(weights)
    for _ in range(MAX_NEWTON_STEPS):
        gradient, hessian = table.compute_derivatives(weights)
        gradient += PRIOR_PRECISION * (weights - prior_weights)
        hessian.diagonal().add_(PRIOR_PRECISION)
        step = torch.zeros_like(weights)
        step[is_used] = torch.linalg.solve(hessian[is_used][:, is_used], gradient[is_used])
        while (expected_gain := float(step @ gradient)) > 1e-3:
            if (new_objective := compute_objective(weights - step)) < objective:
                weights, objective = weights - step, new_objective
                break
            step /= 2
        if not expected_gain > 1e-3:
            break
    return weights
