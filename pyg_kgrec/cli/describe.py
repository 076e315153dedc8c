"""The `describe` command."""

import json
from typing import Annotated, Any

import typer

from pyg_kgrec.cli.dataset_options import add_dataset_options


@add_dataset_options
def describe_command(
    dataset: Annotated[str, typer.Argument(help="A dataset name or a directory.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    *,
    dataset_options: dict[str, Any],
) -> None:
    """Show the size of a dataset, what was read, and what was dropped and why."""
    from pyg_kgrec.data import describe_dataset, load_dataset

    data = load_dataset(dataset, **dataset_options)
    description = describe_dataset(data) | {"read_report": getattr(data, "read_report", {})}
    print(json.dumps(description, indent=2) if as_json else _format_description(description))


def _format_description(description: dict[str, Any]) -> str:
    report = description["read_report"]
    origin = "synthetic data" if description["synthetic"] else f"{report['layout']} layout"
    lines = [f"{description['name']} ({origin})"]
    lines += [
        f"  {key.removeprefix('num_').replace('_', ' '):<24}{count:>12,}"
        for key, count in description.items()
        if key.startswith("num_")
    ]
    lines.append(f"  dataset hash {description['dataset_hash']}")
    for key, heading, template in (
        ("sources", "Read", "{source}: {role} (rows: {row_count:,})"),
        ("columns", "Columns", "{source}: {column!r}: {usage}"),
        ("dropped", "Dropped", "{source}: {reason} (rows: {row_count:,})"),
    ):
        if entries := report.get(key):
            lines += ["", heading, *(f"  {template.format(**entry)}" for entry in entries)]
    if notes := report.get("notes"):
        lines += ["", "Notes", *(f"  {note}" for note in notes)]
    return "\n".join(lines)
