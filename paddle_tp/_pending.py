"""The result of a collective that has been started. Imports no framework."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")
U = TypeVar("U")


@dataclass(frozen=True)
class Pending(Generic[T]):
    """`wait()` waits for the other ranks and returns the result. Call it once."""

    wait: Callable[[], T]

    def then(self, function: Callable[[T], U]) -> "Pending[U]":
        return Pending(lambda: function(self.wait()))


def ready(value: T) -> Pending[T]:
    return Pending(lambda: value)
