"""Checks of plain arguments. Each error names the argument and what arrived."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np


def integer(name: str, value: Any, minimum: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}.")
    if minimum is not None and int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}.")
    if not -(2**63) <= int(value) < 2**63:
        raise ValueError(f"{name} must fit in 64 bits, got {value}.")
    return int(value)


def number(
    name: str, value: Any, low: float, high: float = math.inf, *, exclusive: bool = False
) -> float:
    """A finite number in [low, high], or in (low, high) if `exclusive`."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {value!r}.")
    result = float(value)
    inside = low < result < high if exclusive else low <= result <= high
    if not (inside and math.isfinite(result)):
        opening = "(" if exclusive else "["
        closing = ")" if exclusive or high == math.inf else "]"
        raise ValueError(f"{name} must be in {opening}{low:g}, {high:g}{closing}, got {value}.")
    return result


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, Integral | np.bool_) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, got {value!r}.")
    return bool(value)


def choice(name: str, value: Any, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}.")
    return value
