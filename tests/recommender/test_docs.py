"""Run the code blocks of the tutorial and of the reference page."""

import re
import shlex
import shutil
from pathlib import Path

import pandas as pd

from tests.cli.runner import run_main

REPOSITORY = Path(__file__).resolve().parents[2]


def read_blocks(page):
    text = (REPOSITORY / "docs" / page).read_text(encoding="utf-8")
    return re.findall(r"^```(\w+)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def test_the_tutorial_runs(tmp_path, monkeypatch):
    shutil.copytree(REPOSITORY / "examples" / "shop", tmp_path / "examples" / "shop")
    monkeypatch.chdir(tmp_path)
    file_lines = {
        line for path in tmp_path.rglob("*.csv") for line in path.read_text().splitlines()
    }
    namespace, printed = {}, ""
    for language, code in read_blocks("tutorial.md"):
        if language == "sh":
            command, _, output_file = code.replace("\\\n", "").partition(">")
            output = run_main(*shlex.split(command)[1:])
            assert (output.status, output.stderr) == (0, "")
            printed += output.stdout
            if output_file:
                Path(output_file.strip()).write_bytes(output.stdout.encode())
        elif language == "python":
            exec(code, namespace)
        elif language == "csv":
            assert set(code.splitlines()) <= file_lines
    assert "worse than popularity" not in printed
    assert 'which shares its activity ("Running") with' in printed
    assert len(pd.read_csv("recommendations.csv")) == 150 * 10
    assert set(namespace["top"]["item_id"]) <= set(namespace["camping"])
    assert namespace["december"].metrics["test"]["recall@10"] > 0


def test_the_reference_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    ((_, code),) = read_blocks("recommending.md")
    exec(code, namespace)
    assert len(namespace["recommender"].recommend_items("user2")) == 10
