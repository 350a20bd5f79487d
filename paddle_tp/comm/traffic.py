"""A record of the messages that the package sends, for the demo, benchmarks and tests."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass(frozen=True)
class Message:
    collective: str
    shape: tuple[int, ...]
    bytes_sent: int  # by a ring algorithm, averaged over the ranks


_recordings: ContextVar[tuple[list[Message], ...]] = ContextVar("recordings", default=())


@contextmanager
def recording() -> Iterator[list[Message]]:
    """Yield a list that receives each eager collective of this thread."""
    messages: list[Message] = []
    token = _recordings.set((*_recordings.get(), messages))
    try:
        yield messages
    finally:
        _recordings.reset(token)


def record(collective: str, shape: tuple[int, ...], input_bytes: int, ranks: int) -> None:
    share = {"all_gather": ranks, "all_reduce": 2}.get(collective, 1)
    for messages in _recordings.get():
        messages.append(Message(collective, shape, input_bytes * share * (ranks - 1) // ranks))
