import json

import pytest

from pyg_kgrec import load_recommender
from tests.cli.runner import run_json, run_main
from tests.recommender import helper

LIGHTKG = ("--model", "lightkg", "--max-epochs", 3, "--device", "cpu")


@pytest.fixture
def directory(tmp_path):
    interactions, items = helper.create_tables()
    interactions.assign(rating=5).to_csv(tmp_path / "interactions.csv", index=False)
    items.to_csv(tmp_path / "items.csv", index=False)
    return tmp_path


def test_the_json_result_has_the_documented_keys(directory):
    options = "--top-k 20 --top-k 5 --seed 2 --train-ratio 0.4 --hyperparameter num_layers=1"
    result = run_json("train", directory, *LIGHTKG, *options.split())
    settings = [result[key] for key in ("model", "recipe", "seed", "train_ratio", "num_epochs")]
    assert settings == ["lightkg", "default", 2, 0.4, 3]
    assert result["hyperparameters"]["num_layers"] == 1
    assert result["dataset"]["num_interactions"] == 480
    assert {"recall@20", "mrr@20", "ndcg@5"} <= result["validation"].keys() & result["test"].keys()
    assert result["fit_seconds"] > result["median_epoch_seconds"] > 0 < result["load_seconds"]
    assert 1 <= result["best_epoch"] <= 3
    assert not result["is_refitted"]


@pytest.mark.parametrize(("options", "row_count"), [((), 480), (("--no-refit",), 360)])
def test_the_output_file_is_refitted_unless_told_not_to(directory, options, row_count):
    result = run_json("train", directory, *LIGHTKG, "--output-file", directory / "model", *options)
    recommender = load_recommender(directory / "model")
    assert recommender.graph.sizes.num_interactions == row_count
    assert recommender.metrics["test"] == result["test"]


def test_the_summary_labels_synthetic_data_and_sampled_metrics():
    output = run_main("train", "demo", "--model", "popularity", "--protocol", "new-users")
    assert (output.status, output.stderr) == (0, "")
    for text in ("demo (synthetic data)", "recipe default", "seed 0", "sampled", "history length"):
        assert text in output.stdout


def test_the_summary_says_when_popularity_is_better(directory):
    (directory / "reversed.py").write_text(
        "from pyg_kgrec.nn.models.popularity import Popularity\n"
        "class Reversed(Popularity):\n"
        "    def score_items(self, encoding, queries):\n"
        "        return -super().score_items(encoding, queries)\n"
    )
    rows = [f"u{user},{item}" for user in range(30) for item in [*"abcdefgh", f"own{user}"]]
    (directory / "skewed.csv").write_text("\n".join(["user_id,item_id", *rows]))
    model = f"{directory}/reversed.py:Reversed"
    output = run_main("train", directory, "--interactions-file", "skewed.csv", "--model", model)
    assert "Reversed is worse than popularity on test recall@10" in output.stdout
    output = run_main("train", directory, "--model", "ease", "--min-rating", 4)
    assert "popularity (test)" in output.stdout
    assert "rated at least 4" in output.stdout
    assert "worse" not in output.stdout


def test_a_warm_start_can_replace_its_own_file(directory):
    path = directory / "model"
    run_json("train", directory, *LIGHTKG, "--output-file", path)
    with (directory / "interactions.csv").open("a") as file:
        file.writelines(f"late,i{item},5\n" for item in range(10))
    output = run_main("train", directory, "--warm-start", path, "--output-file", path)
    assert "3 validation and 3 test rows that the earlier model never trained on" in output.stdout
    assert len(load_recommender(path).recommend_items("late", unknown_users="error")) == 10


def test_an_interrupt_saves_and_reports_the_best_model(directory, monkeypatch):
    helper.record_epochs(monkeypatch, interrupted_call=3)
    output = run_main("train", directory, *LIGHTKG, "--output-file", directory / "model", "--json")
    result = json.loads(output.stdout)
    assert (output.status, result["is_interrupted"], result["num_epochs"]) == (130, True, 2)
    assert load_recommender(directory / "model").metrics["test"] == result["test"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--hyperparameter num_layer=1", "Did you mean 'num_layers'"),
        ("--hyperparameter seed=1", "hyperparameter 'seed'"),
        ("--hyperparameter dropout=2", "dropout must be < 1"),
        ("--model lightgcn --protocol new-items", "does not support protocol new-items"),
        ("--device tpu", "--device"),
        ("--output-file absent/model", "absent/model is not writable"),
        ("--output-file .", "is a directory"),
        ("--warm-start absent", "absent does not exist"),
    ],
)
def test_invalid_options_are_reported_before_the_data_is_read(
    tmp_path, monkeypatch, options, message
):
    monkeypatch.chdir(tmp_path)
    output = run_main("train", "absent-dataset", *LIGHTKG, *options.split())
    assert (output.status, output.stdout) == (2, "")
    (line,) = output.stderr.splitlines()
    assert message in line
