import errno
import itertools

import pytest
import torch

from pyg_kgrec.data import INTERACTION_EDGE_TYPE, load_dataset, split_interactions
from pyg_kgrec.errors import DataWarning, DivergenceError, InputError, InsufficientMemoryError
from pyg_kgrec.nn import LightKG
from pyg_kgrec.training import checkpoints
from pyg_kgrec.training.evaluation import create_score_function, evaluate_scores
from pyg_kgrec.training.experiment import PreparedSplit, run_experiment
from pyg_kgrec.training.presets import resolve_hyperparameters
from pyg_kgrec.training.trainer import Trainer
from tests.graphs import DEVICES, create_random_data, requires_cuda

RECIPES = {"softmax": {}, "bpr": {"objective": "bpr", "batch_size": 100, "beta_u": 1e-5}}


def prepare_split(device="cpu"):
    return PreparedSplit(split_interactions(create_random_data(40, 60, 600)), torch.device(device))


def fit_lightkg(trainer, device="cpu", **hyperparameters):
    prepared = prepare_split(device)
    hyperparameters = {"max_epochs": 6, "embedding_dim": 8, **hyperparameters}
    return trainer.fit_model(LightKG, hyperparameters, prepared.graph, prepared.validation)


def create_failing_callback(epoch, error):
    def raise_error(history):
        if history.num_epochs == epoch:
            raise error

    return raise_error


@pytest.fixture
def checkpoint_directory(tmp_path, monkeypatch):
    """A directory to which every epoch is written."""
    monkeypatch.setattr(checkpoints, "MAX_WRITE_TIME_SHARE", 1e9)
    return tmp_path


def test_early_stopping_restores_the_best_epoch():
    fit = fit_lightkg(Trainer(), max_epochs=200, early_stopping_epochs=3)
    history, prepared = fit.history, prepare_split()
    assert history.num_epochs == history.best_epoch + 3
    score_items = create_score_function(fit.model, prepared.graph)
    metrics = evaluate_scores(score_items, prepared.validation, [50]).metrics
    assert metrics["ndcg@50"] == max(history.validation_scores)


@pytest.mark.parametrize("seed", range(3))
def test_slow_start_against_a_misleading_popularity_prior_is_not_stopped(seed):
    prepared = PreparedSplit(split_interactions(load_dataset("demo")), torch.device("cpu"))
    experiment = run_experiment(prepared, LightKG, {"max_epochs": 30}, Trainer(seed))
    assert experiment.evaluations["validation"].metrics["recall@10"] > 0.8


def test_seed_determines_the_fit_and_global_generator_is_restored():
    rng_state = torch.get_rng_state()
    first, second, other = (fit_lightkg(Trainer(seed)).model.embedding for seed in (1, 1, 2))
    assert torch.equal(first, second)
    assert not torch.equal(first, other)
    assert torch.equal(rng_state, torch.get_rng_state())


def test_test_rows_do_not_affect_the_fit():
    prepared = prepare_split()
    store = prepared.split[INTERACTION_EDGE_TYPE]
    store.test_edge_index = store.test_edge_index[:, :3]
    fit = run_experiment(prepared, LightKG, {"max_epochs": 6, "embedding_dim": 8}, Trainer()).fit
    assert torch.equal(fit.model.embedding, fit_lightkg(Trainer()).model.embedding)


def test_divergence_is_an_error():
    with pytest.raises(DivergenceError):
        fit_lightkg(Trainer(), learning_rate=1e30, similarity="dot")


def test_oversized_job_is_refused_with_the_estimate():
    with pytest.raises(InsufficientMemoryError, match=r"GiB.*embedding_dim"):
        fit_lightkg(Trainer(), embedding_dim=10**11)


@pytest.mark.parametrize(
    "hyperparameters",
    [{"num_layer": 2}, {"num_layers": -1}, {"num_layers": 1.5}, {"dropout": 1}, {"objective": "x"}],
)
def test_invalid_hyperparameter_is_named(hyperparameters):
    with pytest.raises(InputError, match=next(iter(hyperparameters))):
        fit_lightkg(Trainer(), **hyperparameters)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("recipe", RECIPES)
def test_resumed_fit_equals_an_uninterrupted_one(device, recipe, checkpoint_directory):
    expected = fit_lightkg(Trainer(), device, **RECIPES[recipe])
    trainer = Trainer(checkpoint_directory=checkpoint_directory)
    trainer.epoch_callback = create_failing_callback(3, SystemExit)
    with pytest.raises(SystemExit):
        fit_lightkg(trainer, device, **RECIPES[recipe])
    epochs = []
    trainer.epoch_callback = lambda history: epochs.append(history.num_epochs)
    resumed = fit_lightkg(trainer, device, **RECIPES[recipe])
    assert epochs == [4, 5, 6]
    tolerance = 0 if device == "cpu" else 1e-3
    assert resumed.history.losses == pytest.approx(expected.history.losses, rel=0, abs=tolerance)
    states = (fit.model.state_dict() for fit in (resumed, expected))
    torch.testing.assert_close(*states, rtol=0, atol=tolerance)


def test_other_settings_do_not_resume_from_a_checkpoint(checkpoint_directory):
    fit_lightkg(Trainer(checkpoint_directory=checkpoint_directory))
    fit = fit_lightkg(Trainer(checkpoint_directory=checkpoint_directory), dropout=0.5)
    assert fit.history.losses == fit_lightkg(Trainer(), dropout=0.5).history.losses


def test_full_disk_keeps_the_earlier_checkpoint(checkpoint_directory, monkeypatch):
    save, calls = torch.save, itertools.count()

    def save_until_disk_is_full(state, file):
        if next(calls) == 2:
            file.write(b"partial")
            raise OSError(errno.ENOSPC, "No space left on device")
        save(state, file)

    monkeypatch.setattr(torch, "save", save_until_disk_is_full)
    with pytest.raises(OSError, match="No space left"):
        fit_lightkg(Trainer(checkpoint_directory=checkpoint_directory))
    (path,) = checkpoint_directory.iterdir()
    assert len(torch.load(path)["history"]["losses"]) == 2


def test_interrupt_keeps_the_best_model_so_far():
    trainer = Trainer(keep_best_on_interrupt=True)
    trainer.epoch_callback = create_failing_callback(3, KeyboardInterrupt)
    fit = fit_lightkg(trainer)
    assert trainer.is_interrupted
    assert torch.equal(fit.model.embedding, fit_lightkg(Trainer(), max_epochs=3).model.embedding)


@requires_cuda
@pytest.mark.parametrize("recipe", RECIPES)
def test_cuda_graph_replay_equals_eager_steps(recipe, monkeypatch):
    captured = fit_lightkg(Trainer(), "cuda:0", dropout=0.0, **RECIPES[recipe])
    monkeypatch.setattr(LightKG, "is_capturable", False)
    eager = fit_lightkg(Trainer(), "cuda:0", dropout=0.0, **RECIPES[recipe])
    assert captured.history.losses == pytest.approx(eager.history.losses, abs=1e-3)


@pytest.mark.parametrize(
    ("dataset_name", "expected"),
    [("ml-1m-dbpedia", 1e-2), ("Last.FM", 5e-4), ("Amazon-book", 1e-4)],
)
def test_paper_preset_selects_the_published_row(dataset_name, expected, recwarn):
    assert resolve_hyperparameters(LightKG, "paper", dataset_name, {})["learning_rate"] == expected
    assert not recwarn


def test_paper_preset_warns_on_other_data():
    with pytest.warns(DataWarning, match="those of lastfm"):
        assert resolve_hyperparameters(LightKG, "paper", "ml-100k", {})["num_negatives"] == 10
