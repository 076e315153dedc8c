import pytest

from tests.benchmark.helper import write_dataset


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """An empty working directory with the dataset `shop`, and the log of the test models."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FIT_LOG", str(tmp_path / "fits.jsonl"))
    write_dataset(tmp_path / "shop")


@pytest.fixture
def without_plots(monkeypatch):
    """Skip the figures, which take most of the time of a tiny study."""
    target = "pyg_kgrec.benchmark.report.plots.DatasetPlots.iterate_figures"
    monkeypatch.setattr(target, lambda self: iter(()))
