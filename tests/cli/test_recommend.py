import csv
import io
import json
import subprocess
import sys

import pandas as pd
import pytest

from pyg_kgrec import build_dataset, save_recommender, train_recommender
from pyg_kgrec.recommender import recommender as recommender_module
from tests.cli.runner import run_json, run_main
from tests.recommender import helper

UNUSUAL_IDS = ["=1+1", "@sum", "-5", "007", "NA", 'a,"b"', "a\r\nb", "\x1b[2J", "[bold]x", "日本"]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("recommend") / "model.safetensors"
    save_recommender(helper.get_recommender(), path)
    return path


@pytest.fixture(scope="module")
def unusual_path(path):
    items = pd.DataFrame({"item_id": UNUSUAL_IDS, "title": "+cmd"})
    data = build_dataset(pd.DataFrame({"user_id": ["=u"], "item_id": ["007"]}), items=items)
    save_recommender(train_recommender(data, "popularity"), path.with_name("unusual"))
    return path.with_name("unusual")


def assert_rows_equal(rows, expected):
    pd.testing.assert_frame_equal(pd.DataFrame(rows)[expected.columns], expected, atol=1e-5)


def test_a_new_process_needs_only_the_model_file(path):
    arguments = ["recommend", path.name, "--all-users", "--device", "cpu", "--json"]
    command = [sys.executable, "-m", "pyg_kgrec", *arguments]
    process = subprocess.run(command, cwd=path.parent, capture_output=True, text=True, check=True)
    assert_rows_equal(json.loads(process.stdout), helper.get_recommender().recommend_items())
    assert process.stderr == ""


def test_every_format_streams_all_users(path, monkeypatch):
    expected = helper.get_recommender().recommend_items(top_k=3)
    monkeypatch.setattr(recommender_module, "MAX_BATCH_ROWS", 50)
    arguments = ("recommend", path, "--all-users", "--top-k", 3)
    assert_rows_equal(run_json(*arguments), expected)
    assert_rows_equal(pd.read_csv(io.StringIO(run_main(*arguments, "--csv").stdout)), expected)
    header, *lines = run_main(*arguments).stdout.splitlines()
    assert header.split() == ["user_id", "rank", "item_id", "score", "item_label"]
    assert [line.split()[2] for line in lines] == expected["item_id"].tolist()


def test_a_history_is_explained_and_an_unknown_item_named_once(path):
    options = "--history-item-id i11 --history-item-id typo --candidate-item-id i47 --explain"
    arguments = ("recommend", path, *options.split())
    sentence = 'You liked "Film 11", which shares its director ("Director L") with "Film 47".'
    output = run_main(*arguments)
    assert sentence in output.stdout
    assert output.stderr == "Warning: Dropped from the history: 1 unknown item id: 'typo'.\n"
    (row,) = run_json(*arguments)
    assert sentence in [path["explanation"] for path in row["explanations"]]
    (row,) = csv.DictReader(io.StringIO(run_main(*arguments, "--csv").stdout))
    assert sentence in row["explanations"]


def test_an_unknown_user_does_not_stop_the_others(path):
    arguments = ("recommend", path, "--user-id", "typo", "--user-id", "u1", "--top-k", 1)
    rows = run_json(*arguments, "--explain")
    assert [(row["user_id"], bool(row["explanations"])) for row in rows] == [
        ("typo", False),
        ("u1", True),
    ]
    assert run_main(*arguments, "--unknown-users", "error").status == 2


def test_no_candidates_give_an_empty_result(path):
    options = (
        "--history-item-id i1 --candidate-item-id i1 --candidate-item-id i2 --excluded-item-id i2"
    )
    arguments = ("recommend", path, *options.split(), "--explain")
    assert run_json(*arguments) == []
    assert len(run_main(*arguments).stdout.splitlines()) == 1
    assert len(run_main(*arguments, "--csv").stdout.splitlines()) == 1
    assert [row["item_id"] for row in run_json(*arguments, "--include-seen")] == ["i1"]


def test_ids_stay_text_in_every_format(unusual_path):
    arguments = ("recommend", unusual_path, "--all-users", "--include-seen")
    assert sorted(row["item_id"] for row in run_json(*arguments)) == sorted(UNUSUAL_IDS)
    rows = list(csv.DictReader(io.StringIO(run_main(*arguments, "--csv").stdout, newline="")))
    assert {row["item_id"] for row in rows} == {"'=1+1", "'@sum", *UNUSUAL_IDS[2:]}
    assert {(row["user_id"], row["item_label"]) for row in rows} == {("'=u", "'+cmd")}
    table = run_main(*arguments).stdout
    assert len(table.splitlines()) == 11
    assert all(text in table for text in (r"\x1b[2J", r"a\r\nb", "[bold]x", "日本"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--history-item-id typo", "only 1 unknown item id: 'typo'"),
        ("--all-users --explain", "popularity model has no paths"),
        ("--all-users --csv --json", "at most one"),
    ],
)
def test_bad_input_gives_one_message_and_no_output(unusual_path, options, message):
    output = run_main("recommend", unusual_path, *options.split())
    assert (output.status, output.stdout) == (2, "")
    (line,) = output.stderr.splitlines()
    assert message in line


def test_an_own_model_is_loaded_with_its_source_file(tmp_path):
    model, path = f"{helper.__file__}:BiasedFactorization", tmp_path / "model"
    save_recommender(helper.get_recommender(model), path)
    output = run_main("recommend", path, "--user-id", "u1")
    assert output.status == 2
    assert "--model my_model.py:BiasedFactorization" in output.stderr
    assert len(run_json("recommend", path, "--user-id", "u1", "--model", model)) == 10
