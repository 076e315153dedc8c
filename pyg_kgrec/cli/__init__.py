"""The command line: argument parsing and output formatting only. No module here imports torch."""

from pyg_kgrec.cli.app import main

__all__ = ["main"]
