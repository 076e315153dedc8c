"""Exceptions and warnings that the command line reports without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """A file, option or argument is invalid."""


class InsufficientMemoryError(InputError):
    """The estimated memory of a job exceeds the available memory."""


class DivergenceError(ArithmeticError):
    """Training produced a non-finite loss or score."""


class WorkerError(RuntimeError):
    """Another process of a distributed job stopped responding."""


class DataWarning(UserWarning):
    """The input is usable, but part of it was dropped, defaulted or is unknown."""


def describe_unknown_name(kind: str, name: str, known_names: Iterable[str]) -> str:
    """Return an error message with the valid names and the closest match."""
    names = sorted(known_names)
    matches = get_close_matches(name.lower(), names, n=1)
    suggestion = f" Did you mean {matches[0]!r}?" if matches else ""
    return f"Unknown {kind} {name!r}.{suggestion} Expected one of: {', '.join(names) or '(none)'}."
