def benchmark_command() -> None:
    """Run a benchmark."""


def report_command() -> None:
    """Rebuild a report."""
