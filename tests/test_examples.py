import runpy
from pathlib import Path

import pytest
import torch

from pyg_kgrec.registry import resolve_model_class
from pyg_kgrec.testing import check_model

EXAMPLES_DIRECTORY = Path(__file__).resolve().parents[1] / "examples"


# Random rankings of the 1,800 demo items have a recall of 0.017 at 30 and 0.006 at 10.
@pytest.mark.parametrize(("name", "min_recall"), [("custom_network", 0.3), ("custom_model", 0.15)])
def test_example_recovers_the_demo_signal(name, min_recall, capsys):
    with torch.random.fork_rng([]):
        runpy.run_path(str(EXAMPLES_DIRECTORY / f"{name}.py"), run_name="__main__")
    assert float(capsys.readouterr().out.split()[-1]) > min_recall


def test_example_model_meets_contract_by_file_name():
    model_class = resolve_model_class(f"{EXAMPLES_DIRECTORY / 'custom_model.py'}:ResidualKGIN")
    assert model_class.complete_hyperparameters({})["num_layers"] == 2
    check_model(model_class, max_epochs=8)
