"""Progress bars on stderr."""

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

STDERR_CONSOLE = Console(stderr=True)


def create_progress(is_enabled: bool) -> Progress:
    """Return a transient progress display, which draws only in a terminal or a notebook."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        console=STDERR_CONSOLE,
        transient=True,
        redirect_stdout=False,
        disable=not (is_enabled and (STDERR_CONSOLE.is_terminal or STDERR_CONSOLE.is_jupyter)),
    )
