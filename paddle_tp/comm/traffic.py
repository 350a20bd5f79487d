"""A record of the messages that the package sends, for the demo, benchmarks and tests."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass(frozen=True)
class Message:
    collective: str
    shape: tuple[int, ...]
    bytes_sent: int  # by a ring algorithm, averaged over the ranks


_watchers: ContextVar[tuple[Callable[[Message], None], ...]] = ContextVar("watchers", default=())


@contextmanager
def watching(watcher: Callable[[Message], None]) -> Iterator[None]:
    """Call `watcher` before each eager collective of this thread."""
    token = _watchers.set((*_watchers.get(), watcher))
    try:
        yield
    finally:
        _watchers.reset(token)


@contextmanager
def recording() -> Iterator[list[Message]]:
    """Yield a list that receives each eager collective of this thread."""
    messages: list[Message] = []
    with watching(messages.append):
        yield messages


def record(collective: str, shape: tuple[int, ...], input_bytes: int, ranks: int) -> None:
    share = {"all_gather": ranks, "all_reduce": 2}.get(collective, 1)
    for watcher in _watchers.get():
        watcher(Message(collective, shape, input_bytes * share * (ranks - 1) // ranks))
