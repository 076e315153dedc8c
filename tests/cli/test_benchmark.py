import json
import shlex
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from pyg_kgrec.cli import main
from tests.benchmark.helper import REPOSITORY, write_dataset


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    """Return a function from a command line to its exit status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    write_dataset(tmp_path / "my shop")

    def run_arguments(command):
        with pytest.raises(SystemExit) as raised:
            main(shlex.split(command))
        return raised.value.code, *capsys.readouterr()

    return run_arguments


@pytest.mark.parametrize("options", ["", "--protocol new-users --shares 0.5,0.2,0.3"])
def test_benchmark_prints_a_table_whose_commands_repeat_its_rows(run_command, options):
    status, table, progress = run_command(
        "benchmark 'my shop' --models LightKG --train-ratios 0.4 --num-trials 3 --num-seeds 1 "
        "--top-k 5 --hyperparameter max_epochs=3 --validation-metric mrr@5 --device cpu "
        f"--user-column user_id {options}"
    )
    assert status == 0
    assert "lightkg" in table and "popularity" in table and "recall@5" in table
    assert "left" in progress and "report.html" in progress
    for _, row in pd.read_csv("benchmark-output/summary.csv").iterrows():
        _, output, _ = run_command(row.command.removeprefix("pyg-kgrec ") + " --json")
        assert json.loads(output)["test"]["ndcg@5"] == pytest.approx(row["ndcg@5"], abs=1e-12)
    Path("benchmark-output/report.html").unlink()
    assert run_command("report benchmark-output")[:2] == (0, table)
    assert Path("benchmark-output/report.html").exists()


def test_export_splits_prints_its_directories(run_command):
    status, output, _ = run_command("export-splits 'my shop' --num-seeds 2 --output-directory out")
    assert status == 0
    assert [Path(line, "kgat", "train.txt").exists() for line in output.splitlines()] == [True] * 2


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("benchmark", "No dataset"),
        ("benchmark missing", "no such directory"),
        ("benchmark demo --models lightkgg", "Did you mean 'lightkg'"),
        ("benchmark demo --train-ratios 0.8;0.1", "--train-ratios must be"),
        ("benchmark demo --train-ratios 1.5", "--train-ratio"),
        ("benchmark demo --num-trials -1", "--num-trials"),
        ("benchmark demo --protocol cold", "Unknown protocol"),
        ("benchmark demo --rankings splits", "LABEL=DIRECTORY"),
        ("benchmark --study-file missing.toml", "missing.toml"),
        ("report 'my shop'", "holds no study"),
    ],
)
def test_bad_input_exits_with_one_message_and_writes_nothing(run_command, command, message):
    status, output, error = run_command(command)
    assert (status, output) == (2, "")
    assert message in error and error.count("\n") == 1
    assert not Path("benchmark-output").exists()


def test_a_usage_error_imports_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "pyg_kgrec", "benchmark", "demo"]
    process = subprocess.run(
        [*command, "--models", "unknown"], capture_output=True, text=True, cwd=REPOSITORY
    )
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert process.returncode == 2 and "typer" in imported
    assert imported.isdisjoint({"torch", "pandas", "optuna"})
