"""The `pyg-kgrec` application, and its reporting of errors and warnings."""

import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import typer

from pyg_kgrec.cli.benchmark import benchmark_command, export_splits_command, report_command
from pyg_kgrec.cli.describe import describe_command
from pyg_kgrec.cli.recommend import recommend_command
from pyg_kgrec.cli.train import train_command
from pyg_kgrec.errors import DivergenceError, InputError, WorkerError

app = typer.Typer(
    help="Knowledge-graph recommendation on PyTorch Geometric.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("describe")(describe_command)
app.command("train")(train_command)
app.command("recommend")(recommend_command)
app.command("benchmark")(benchmark_command)
app.command("report")(report_command)
app.command("export-splits")(export_splits_command)


def _print_warning(message: Warning | str, *args: Any, **kwargs: Any) -> None:
    print(f"Warning: {message}", file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run a command. Bad input exits with status 2, and a failed run with status 1."""
    with warnings.catch_warnings():
        # PyG's own calls of deprecated functions are nothing that a user can act on.
        warnings.filterwarnings("ignore", ".*(torch.jit.script|typing._eval_type)")
        warnings.showwarning = _print_warning
        try:
            app(arguments, prog_name="pyg-kgrec")
        except (InputError, DivergenceError, WorkerError, OSError) as error:
            print(f"Error: {error}", file=sys.stderr)
            sys.exit(2 if isinstance(error, InputError) else 1)
    sys.exit(0)
