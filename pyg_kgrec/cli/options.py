"""Options that several commands share."""

import json
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from pyg_kgrec.errors import InputError

DatasetArgument = Annotated[
    str, typer.Argument(metavar="DATASET", help="A dataset name, such as demo, or a directory.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
PresetOption = Annotated[
    str | None, typer.Option(metavar="paper", help="Use the published recipe, not the default one.")
]
ProtocolOption = Annotated[
    str, typer.Option(metavar="transductive|new-users|new-items", help="What is held out.")
]
CutoffsOption = Annotated[
    list[int] | None,
    typer.Option("--top-k", min=1, help="A metric cutoff; repeatable. Default: 10."),
]
DeviceOption = Annotated[
    str | None, typer.Option(help="cpu, cuda or cuda:N. Default: a GPU if there is one.")
]
HyperparametersOption = Annotated[
    list[str] | None,
    typer.Option("--hyperparameter", metavar="KEY=VALUE", help="Set a hyperparameter; repeatable."),
]


def parse_hyperparameters(assignments: Sequence[str] | None) -> dict[str, Any]:
    """Parse KEY=VALUE strings. A value is a number, true, false, none, JSON, or else text."""
    hyperparameters = {}
    for assignment in assignments or ():
        key, separator, text = (part.strip() for part in assignment.partition("="))
        if not (key and separator):
            raise InputError(f"--hyperparameter must be KEY=VALUE, got {assignment!r}.")
        hyperparameters[key.replace("-", "_")] = _parse_value(text)
    return hyperparameters


def _parse_value(text: str) -> Any:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    for parse in (int, float, json.loads):
        try:
            return parse(text)
        except ValueError:
            continue
    return None if text == "None" else text
