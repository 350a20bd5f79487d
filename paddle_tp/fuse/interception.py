"""Stands in for other libraries' functions during a call, on behalf of one thread.

A module's functions are shared by all threads. So the replacements stay while any thread needs
them, and each asks `current()` whether the thread that called it is one of those.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from paddle_tp.fuse.edits import Edits


class _Thread(threading.local):
    call: Any = None


# The package's only process-wide state: what it counts are changes to the process's modules.
_thread = _Thread()
_lock = threading.Lock()
_users: dict[str, tuple[int, Edits]] = {}


def current() -> Any:
    """The patched call that this thread is in, or None."""
    return _thread.call


@contextmanager
def inside(call: Any) -> Iterator[None]:
    before, _thread.call = _thread.call, call
    try:
        yield
    finally:
        _thread.call = before


def suspended() -> Any:
    """Nothing is deferred in this block."""
    return inside(None)


@contextmanager
def installed(name: str, install: Callable[[Edits], None]) -> Iterator[None]:
    """The edits of `install` hold from the first thread's entry to the last one's exit."""
    with _lock:
        count, edits = _users.get(name) or (0, Edits())
        if not count:
            try:
                install(edits)
            except BaseException:
                edits.undo()
                raise
        _users[name] = count + 1, edits
    try:
        yield
    finally:
        with _lock:
            count = _users.pop(name)[0] - 1
            if count:
                _users[name] = count, edits
            else:
                edits.undo()
