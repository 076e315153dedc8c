"""Print the test metrics of models without any search, as means over seeds.

Usage: python benchmarks/measure_defaults.py DATASET --models lightkg,ease [--preset paper]
"""

import argparse
import statistics

from pyg_kgrec import load_dataset, train_recommender


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("--models", required=True)
    parser.add_argument("--train-ratios", default="0.8")
    parser.add_argument("--protocol", default="transductive")
    parser.add_argument("--preset")
    parser.add_argument("--top-k", type=int, default=10)
    parser.add_argument("--num-seeds", type=int, default=3)
    parser.add_argument("--device")
    arguments = parser.parse_args()
    data = load_dataset(arguments.dataset)
    options = {key: getattr(arguments, key) for key in ("protocol", "preset", "top_k", "device")}

    for ratio in map(float, arguments.train_ratios.split(",")):
        for model in arguments.models.split(","):
            results = [
                train_recommender(
                    data, model, train_ratio=ratio, seed=seed, refit=False, **options
                ).result
                for seed in range(arguments.num_seeds)
            ]
            line = (
                f"{data.dataset_name} {arguments.protocol} {ratio} {model} ({results[0]['recipe']})"
            )
            for metric in (f"recall@{arguments.top_k}", f"mrr@{arguments.top_k}"):
                values = [result["test"][metric] for result in results]
                line += (
                    f"  {metric} {statistics.mean(values):.4f} sd {statistics.pstdev(values):.4f}"
                )
            seconds = statistics.mean(result["fit_seconds"] for result in results)
            print(f"{line}  fit {seconds:.1f} s on {results[0]['device']}", flush=True)


if __name__ == "__main__":
    main()
