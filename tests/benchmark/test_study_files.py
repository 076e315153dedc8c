import runpy
import shutil
import sys
from pathlib import Path

import pytest

import pyg_kgrec
from pyg_kgrec import load_dataset
from pyg_kgrec.benchmark import run_benchmark
from pyg_kgrec.benchmark.manifest import merge_request
from pyg_kgrec.benchmark.plan import create_plan
from pyg_kgrec.benchmark.study_file import load_settings
from pyg_kgrec.data import split_interactions
from pyg_kgrec.data.downloads import get_named_datasets
from pyg_kgrec.errors import InputError
from pyg_kgrec.nn.collaborative import CollaborativeGraph
from pyg_kgrec.training.trainer import create_model
from tests.benchmark.helper import MODELS_FILE, REPOSITORY, read_fits, write_dataset

STUDY_FILES = sorted((REPOSITORY / "benchmarks" / "studies").glob("*.toml"))
EXAMPLES = ("lastfm", "book_crossing", "ml_1m", "amazon_book", "alibaba_fashion")


@pytest.mark.parametrize("path", STUDY_FILES, ids=lambda path: path.stem)
def test_every_study_file_resolves_and_constructs_its_models(path):
    assert set(load_settings(path, {}).datasets) <= get_named_datasets().keys()
    dataset = write_dataset(Path("lastfm-synthetic"))
    plan = create_plan(load_settings(path, {"datasets": dataset}))
    assert "popularity" in merge_request(None, plan.request, (), ())["models"]
    graph = CollaborativeGraph.from_hetero_data(split_interactions(load_dataset(dataset)))
    for model in plan.models.values():
        create_model(model.model_class, graph, model.hyperparameters)


@pytest.mark.parametrize("name", EXAMPLES)
def test_examples_take_a_name_or_a_directory(name, monkeypatch, capsys, without_plots):
    requested_datasets = []

    def run_briefly(dataset, **keywords):
        requested_datasets.append(dataset)
        budget = {"num_trials": 0, "num_seeds": 1, "hyperparameters": {"max_epochs": 1}}
        return run_benchmark("shop", device="cpu", **keywords | budget)

    monkeypatch.setattr(pyg_kgrec, "run_benchmark", run_briefly)
    for arguments in ([], ["shop"]):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(REPOSITORY / "examples" / f"{name}.py"), run_name="__main__")
    assert requested_datasets[0] in get_named_datasets() and requested_datasets[1] == "shop"
    assert "lightkg" in capsys.readouterr().out


def test_variants_sweeps_relative_paths_and_overrides(without_plots):
    write_dataset(Path("project"))
    shutil.copy(MODELS_FILE, "project/mine.py")
    Path("project/study.toml").write_text(
        """
        datasets = ["."]
        num_seeds = 4
        hyperparameters = { noise = 0.25 }
        reference_model = "fixed"
        models = [
            { label = "fixed", model = "mine.py:LoggedModel", hyperparameters = { weight = 7 } },
            { model = "mine.py:LoggedModel", sweep = { weight = [2, 3] } },
        ]
        """
    )
    result = run_benchmark(study_file="project/study.toml", num_seeds=1, device="cpu")
    labels = ["fixed", "LoggedModel weight=2", "LoggedModel weight=3", "popularity"]
    assert list(result.results.model) == labels and set(result.results.dataset) == {"project"}
    assert [fit[1:3] for fit in read_fits()] == [(7, 0.25), (2, 0.25), (3, 0.25)]
    settings = load_settings("project/study.toml", {"models": [labels[1], "bpr"]})
    assert [variant.hyperparameters for variant in settings.models] == [{"weight": 2}, {}]
    assert settings.reference_model is None


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("num_trials = ", "Invalid value"),
        ("num_trial = 3", "Did you mean 'num_trials'"),
        ("num_seeds = '3'", "num_seeds must be an integer"),
        ("train_ratios = ['a']", "must be a number"),
        ("models = [3]", "model must be a string"),
        ("models = [{ label = 'a' }]", "no key 'model'"),
        ("models = [{ model = 'bpr', use_kg = false }]", "Unknown model setting 'use_kg'"),
        ("models = [{ model = 'bpr', sweep = { dropout = [] } }]", "sweep"),
    ],
)
def test_a_bad_study_file_is_named(content, message):
    Path("study.toml").write_text(content)
    with pytest.raises(InputError, match=f"study.toml: .*{message}"):
        load_settings("study.toml", {"datasets": "shop"})
