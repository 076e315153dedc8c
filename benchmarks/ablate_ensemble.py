"""Ablate the ensemble's members on validation, with cross-validated weights.

python benchmarks/ablate_ensemble.py lastfm:0.8 lastfm:0.1 book-crossing --num-seeds 3
"""

import argparse
from collections.abc import Iterator, Sequence
from functools import partial

import pandas as pd
import torch
from torch import Tensor

from pyg_kgrec import load_dataset
from pyg_kgrec.data.splits import split_interactions
from pyg_kgrec.nn.collaborative import UserQueries
from pyg_kgrec.training.devices import resolve_device
from pyg_kgrec.training.ensemble import ITEM_TERMS, Ensemble
from pyg_kgrec.training.ensemble_members import MEMBERS
from pyg_kgrec.training.ensemble_weights import (
    CandidateTable,
    compute_history_mix,
    compute_history_range,
    fit_weights,
    select_users,
)
from pyg_kgrec.training.evaluation import EvaluationSet, evaluate_scores
from pyg_kgrec.training.experiment import PreparedSplit
from pyg_kgrec.training.trainer import Trainer

NUM_FOLDS = 4
METRICS = ["recall@10", "ndcg@50"]


class Ablation:
    """One fit of all members, with every term's scores for the validation users."""

    def __init__(self, prepared: PreparedSplit, seed: int) -> None:
        hyperparameters = {"members": list(MEMBERS)}
        graph, self.validation = prepared.graph, select_users(prepared.validation)
        model = Trainer(seed).fit_model(Ensemble, hyperparameters, graph, prepared.validation).model
        assert isinstance(model, Ensemble)
        with torch.no_grad():
            terms = model.compute_terms(model.encode_graph(graph), self.validation.queries)
            self.terms = dict(zip([*ITEM_TERMS, *MEMBERS], terms, strict=True))

    def get_terms(self, names: Sequence[str], queries: UserQueries) -> list[Tensor]:
        rows = torch.searchsorted(self.validation.user_index, queries.user_index)
        return [self.terms[name].index_select(0, rows) for name in names]

    def evaluate_blend(
        self, names: Sequence[str], weights: Tensor, history_range: list[int], users: EvaluationSet
    ) -> pd.DataFrame:
        """Return one row of metrics per user, for [2, len(names)] weights."""

        def score_items(queries: UserQueries) -> Tensor:
            mix = compute_history_mix(queries.history_length, history_range)
            columns = (mix @ weights.to(mix)).t().unsqueeze(2)
            return (torch.stack(self.get_terms(names, queries)) * columns).sum(0)

        metrics = evaluate_scores(score_items, users, [10, 50]).user_metrics
        return pd.DataFrame({name: metrics[name].cpu() for name in METRICS})

    def cross_validate(
        self, members: Sequence[str], is_in_sample: bool = False, uses_history: bool = True
    ) -> pd.DataFrame:
        names = [*ITEM_TERMS, *members]
        prior = [0.0] * len(ITEM_TERMS) + [MEMBERS[name].prior_weight for name in members]
        history_range = compute_history_range(self.validation) if uses_history else [10**9] * 2
        positions = torch.arange(len(self.validation), device=self.validation.user_index.device)
        folds = [(positions, positions)] if is_in_sample else split_folds(positions)
        frames = []
        for fitted, held_out in folds:
            users = self.validation.select_users(fitted)
            compute_terms = partial(self.get_terms, names)
            table = CandidateTable.from_validation(compute_terms, prior, history_range, users)
            weights = torch.from_numpy(fit_weights(table, prior, len(ITEM_TERMS), False)[0])
            users = self.validation.select_users(held_out)
            frames.append(self.evaluate_blend(names, weights, history_range, users))
        return pd.concat(frames)

    def evaluate_variants(self) -> Iterator[tuple[str, pd.DataFrame]]:
        members = list(MEMBERS)
        yield "all members", self.cross_validate(members)
        yield "all members, in sample", self.cross_validate(members, is_in_sample=True)
        yield "weights independent of history", self.cross_validate(members, uses_history=False)
        prior = torch.tensor([[member.prior_weight for member in MEMBERS.values()]] * 2)
        yield "prior weights", self.evaluate_blend(members, prior, [1, 1], self.validation)
        for name in members:
            yield f"without {name}", self.cross_validate([x for x in members if x != name])
        for name in ["popularity", *members]:
            weights = torch.ones(2, 1)
            yield f"{name} alone", self.evaluate_blend([name], weights, [1, 1], self.validation)


def split_folds(positions: Tensor) -> list[tuple[Tensor, Tensor]]:
    masks = (positions % NUM_FOLDS == fold for fold in range(NUM_FOLDS))
    return [(positions[~mask], positions[mask]) for mask in masks]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", metavar="DATASET[:TRAIN_RATIO]")
    parser.add_argument("--num-seeds", type=int, default=1)
    parser.add_argument("--device")
    arguments = parser.parse_args()
    for case in arguments.cases:
        dataset, _, ratio = case.partition(":")
        data, rows = load_dataset(dataset), []
        for seed in range(arguments.num_seeds):
            split = split_interactions(data, train_ratio=float(ratio or 0.8), seed=seed)
            ablation = Ablation(PreparedSplit(split, resolve_device(arguments.device)), seed)
            rows += [frame.mean().rename(name) for name, frame in ablation.evaluate_variants()]
        means = pd.DataFrame(rows).groupby(level=0, sort=False).mean()
        print(f"{case}\n{means.round(4).to_string()}\n", flush=True)


if __name__ == "__main__":
    main()
