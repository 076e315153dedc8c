"""Compare models under `new-items` with a random and a nearest-neighbour ranking.

Usage: python benchmarks/compare_new_items.py DATASET... [--models simplerec,pinsage] [--use-text]
"""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor

from pyg_kgrec.data import load_dataset, split_interactions
from pyg_kgrec.nn import SimpleRec, UserQueries
from pyg_kgrec.nn.sparse import sum_rows
from pyg_kgrec.registry import resolve_model_class
from pyg_kgrec.training.devices import resolve_device
from pyg_kgrec.training.evaluation import EvaluationSet, evaluate_scores
from pyg_kgrec.training.experiment import PreparedSplit, run_experiment
from pyg_kgrec.training.ranking import ScoreFunction
from pyg_kgrec.training.trainer import Trainer, create_model

CUTOFF = 20
METRIC = f"recall@{CUTOFF}"


def compute_random_recall(evaluation_set: EvaluationSet) -> float:
    """Return the expected recall of a uniformly random ranking of the new items."""
    return min(CUTOFF / int(evaluation_set.candidate_mask.sum()), 1)


def create_neighbor_scorer(x: Tensor, exponent: int) -> ScoreFunction:
    """Sum `relu(cosine) ** exponent` over a history. High exponents keep the nearest item only."""
    x = F.normalize(x)
    similarity = (x @ x.t()).relu_().pow_(exponent)

    def score_items(queries: UserQueries) -> Tensor:
        return sum_rows(queries.history_pointer, queries.history_item_index, None, similarity)

    return score_items


def fit_neighbor_scorer(prepared: PreparedSplit, use_text: bool) -> ScoreFunction:
    """Use SimpleRec's content features. Validation selects the exponent and the centring."""
    graph = prepared.graph
    model = create_model(SimpleRec, graph, {"use_text": use_text})
    model.prepare_state(graph, torch.Generator(graph.device).manual_seed(1))
    x = model.features.content[: graph.sizes.num_items]
    scorers = (create_neighbor_scorer(v, e) for v in (x, x - x.mean(0)) for e in (1, 2, 4, 8))
    return max(
        scorers, key=lambda s: evaluate_scores(s, prepared.validation, [CUTOFF]).metrics[METRIC]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="+")
    parser.add_argument("--models", default="simplerec,pinsage,lightkg")
    parser.add_argument("--part", choices=("validation", "test"), default="test")
    parser.add_argument("--use-text", action="store_true")
    parser.add_argument("--device")
    arguments = parser.parse_args()
    for dataset in arguments.datasets:
        data, part = load_dataset(dataset), arguments.part
        split = split_interactions(data, "new-items")
        prepared = PreparedSplit(split, resolve_device(arguments.device))
        evaluation_set = getattr(prepared, part)
        scorer = fit_neighbor_scorer(prepared, arguments.use_text)
        recalls = {
            "random": compute_random_recall(evaluation_set),
            "nearest neighbours": evaluate_scores(scorer, evaluation_set, [CUTOFF]).metrics[METRIC],
        }
        for name in filter(None, arguments.models.split(",")):
            model_class = resolve_model_class(name)
            values = {"use_text": arguments.use_text} if hasattr(model_class, "use_text") else {}
            experiment = run_experiment(prepared, model_class, values, Trainer(), [CUTOFF], [part])
            recalls[name] = experiment.evaluations[part].metrics[METRIC]
        for name, recall in recalls.items():
            ratio = recall / recalls["random"]
            print(f"{data.dataset_name}: {name}, {part} {METRIC} {recall:.4f}, {ratio:.1f}x random")


if __name__ == "__main__":
    main()
