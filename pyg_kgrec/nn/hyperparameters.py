"""Declared hyperparameters: one class attribute gives the name, default and valid values."""

import math
import operator
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any, Self, overload

from pyg_kgrec.errors import InputError


class Hyperparameter[T]:
    """A model attribute that reads and writes `model.hyperparameters[name]`.

    Args:
        default: `None` means that the model resolves the value, and needs `value_type`.
        value_type: Defaults to the type of `default`.
        choices: The valid values.
        minimum, maximum: Inclusive bounds.
        above, below: Exclusive bounds.
    """

    def __init__(
        self,
        default: T,
        value_type: type | None = None,
        *,
        choices: Sequence[T] | None = None,
        minimum: float | None = None,
        maximum: float | None = None,
        above: float | None = None,
        below: float | None = None,
    ) -> None:
        self.default = default
        self.value_type = value_type or type(default)
        self.choices = choices
        self.bounds: list[tuple[str, Callable[[Any, Any], bool], float | None]] = [
            (">=", operator.ge, minimum),
            ("<=", operator.le, maximum),
            (">", operator.gt, above),
            ("<", operator.lt, below),
        ]

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    @overload
    def __get__(self, model: None, owner: type) -> Self: ...
    @overload
    def __get__(self, model: object, owner: type) -> T: ...
    def __get__(self, model: Any, owner: type) -> Self | T:
        return self if model is None else model.hyperparameters[self.name]

    def __set__(self, model: Any, value: T) -> None:
        model.hyperparameters[self.name] = self.validate_value(value)

    def validate_value(self, value: Any) -> Any:
        """Return `value` as the declared type, or raise `InputError`."""
        if value is None and self.default is None:
            return None
        if not self._has_valid_type(value):
            raise self._create_error(f"of type {self.value_type.__name__}", value)
        value = self.value_type(value)
        if isinstance(value, float) and not math.isfinite(value):
            raise self._create_error("finite", value)
        if self.choices is not None and value not in self.choices:
            raise self._create_error(f"one of {', '.join(map(str, self.choices))}", value)
        for symbol, compare, bound in self.bounds:
            if bound is not None and not compare(value, bound):
                raise self._create_error(f"{symbol} {bound}", value)
        return value

    def _has_valid_type(self, value: Any) -> bool:
        if isinstance(value, bool):
            return self.value_type is bool
        abstract_types: dict[type, Any] = {int: Integral, float: Real, list: (list, tuple)}
        return isinstance(value, abstract_types.get(self.value_type, self.value_type))

    def _create_error(self, requirement: str, value: Any) -> InputError:
        return InputError(f"Hyperparameter {self.name} must be {requirement}, got {value!r}.")
