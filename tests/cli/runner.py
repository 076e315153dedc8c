"""Run the command line in this process."""

import contextlib
import io
import json
from typing import NamedTuple

import pytest

from pyg_kgrec.cli import main


class Output(NamedTuple):
    status: int
    stdout: str
    stderr: str


def run_main(*arguments):
    stdout, stderr = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True), io.StringIO()
    with (
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
        pytest.raises(SystemExit) as exit_info,
    ):
        main(list(map(str, arguments)))
    return Output(exit_info.value.code, stdout.buffer.getvalue().decode(), stderr.getvalue())


def run_json(*arguments):
    output = run_main(*arguments, "--json")
    assert output.status == 0, output.stderr
    return json.loads(output.stdout)
