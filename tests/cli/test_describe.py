import json
from dataclasses import fields

import pytest
import typer
from typer.testing import CliRunner

from pyg_kgrec.cli import dataset_options
from pyg_kgrec.cli.describe import describe_command
from pyg_kgrec.data.options import ReadOptions
from tests.data.helper import write_files


def run_command(command, *arguments):
    app = typer.Typer()
    app.command()(command)
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture
def directory(tmp_path):
    files = {
        "interactions.csv": "user_id,item_id,rating\nu,a,5\nu,a,5\nu,b,1\nv,b,4\n",
        "items.csv": "item_id,genres\na,Action|Comedy\nb,Comedy\n",
    }
    return write_files(tmp_path, files)


def test_json_has_the_counts(directory):
    description = json.loads(run_command(describe_command, directory, "--json"))
    keys = ("users", "items", "entities", "relations", "triples", "interactions")
    assert [description[f"num_{key}"] for key in keys] == [2, 2, 2, 1, 3, 3]
    assert len(description["dataset_hash"]) == 64


def test_text_shows_what_was_dropped_and_why(directory):
    output = run_command(describe_command, directory, "--min-rating", 4)
    assert "rating is below 4 (rows: 1)" in output
    assert "repeats the user and item of another row (rows: 1)" in output
    assert "'genres': lists separated by '|'" in output


def test_demo_is_labelled_as_synthetic():
    assert run_command(describe_command, "demo").startswith("demo (synthetic data)")


def test_only_set_options_are_passed():
    @dataset_options.add_dataset_options
    def print_options(dataset_options: dict):
        print(json.dumps(dataset_options))

    assert json.loads(run_command(print_options)) == {}
    arguments = ["--text-column", "a", "--text-column", "b", "--split-by-time", "--min-rating", 0]
    expected = {"text_columns": ["a", "b"], "split_by_time": True, "min_rating": 0}
    assert json.loads(run_command(print_options, *arguments)) == expected


def test_every_reader_option_has_a_flag():
    assert set(dataset_options._OPTIONS) == {field.name for field in fields(ReadOptions)}
