"""Ends the ranks when the process that started them ends, however that happens.

Paddle's launcher gives each rank a session of its own, which no signal to the command reaches. So
the command holds a file lock, which the system releases even on SIGKILL, and each rank has a
watcher that waits for that lock. The watcher is a process, since a rank that is blocked in C may
never let a thread run.
"""

import fcntl
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def held(path: str) -> Iterator[None]:
    with open(path, "wb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def watch(path: str) -> None:
    """Kill this process group once `path` is not held. Call it before any thread has started."""
    if os.getpgrp() != os.getpid():
        os.setsid()
    with open(path, "rb") as lock:
        if os.fork() == 0:
            try:
                signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the launcher sends it to the group
                fcntl.flock(lock, fcntl.LOCK_SH)
            finally:
                os.killpg(0, signal.SIGKILL)
