"""Measure epoch time, peak memory and recall on generated power-law graphs of growing size.

Usage: python benchmarks/time_scaling.py [--sizes 1e5,1e6,1e7] [--models lightkg] [--num-epochs 3]
"""

import argparse
import multiprocessing
import resource
import statistics
from concurrent.futures import ProcessPoolExecutor

from pyg_kgrec.data import split_interactions
from pyg_kgrec.data.synthetic import generate_power_law_dataset
from pyg_kgrec.registry import resolve_model_class
from pyg_kgrec.training.devices import resolve_device
from pyg_kgrec.training.evaluation import create_score_function, evaluate_scores
from pyg_kgrec.training.experiment import PreparedSplit
from pyg_kgrec.training.trainer import Trainer


def measure_fit(model: str, size: int, num_epochs: int, device: str | None) -> tuple[float, ...]:
    """Return the median epoch's seconds, the process's peak GiB, and validation Recall@20."""
    split = split_interactions(generate_power_law_dataset(size))
    prepared = PreparedSplit(split, resolve_device(device))
    model_class = resolve_model_class(model)
    fit = Trainer().fit_model(model_class, {"max_epochs": num_epochs}, prepared.graph, None)
    score_items = create_score_function(fit.model, prepared.graph)
    metrics = evaluate_scores(score_items, prepared.validation.early_stopping_sample, [20]).metrics
    peak_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return statistics.median(fit.history.epoch_seconds), peak_gib, metrics["recall@20"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", default="1e5,1e6,1e7")
    parser.add_argument("--models", default="lightkg,lightgcn,simplerec")
    parser.add_argument("--num-epochs", type=int, default=3)
    parser.add_argument("--device")
    arguments = parser.parse_args()

    print("model      interactions  epoch seconds  growth  peak GiB  growth  recall@20")
    # One process per fit, so that each has its own peak memory.
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for model in arguments.models.split(","):
            previous = None
            for size in (int(float(text)) for text in arguments.sizes.split(",")):
                job = pool.submit(measure_fit, model, size, arguments.num_epochs, arguments.device)
                seconds, peak_gib, recall = job.result()
                previous = previous or (seconds, peak_gib)
                print(
                    f"{model:10} {size:12,} {seconds:14.2f} {seconds / previous[0]:6.1f}x "
                    f"{peak_gib:9.2f} {peak_gib / previous[1]:6.1f}x {recall:10.3f}",
                    flush=True,
                )
                previous = (seconds, peak_gib)


if __name__ == "__main__":
    main()
