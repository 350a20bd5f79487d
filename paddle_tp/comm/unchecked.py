"""The caller's promise that makes the ranks' checks of each other needless."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_unchecked = ContextVar("unchecked", default=False)


@contextmanager
def unchecked() -> Iterator[None]:
    """Skip the checks for which the host must wait."""
    token = _unchecked.set(True)
    try:
        yield
    finally:
        _unchecked.reset(token)


def is_unchecked() -> bool:
    return _unchecked.get()
