"""Gloo groups that connect from four ranks up, and wait for a busy rank."""

import contextlib
import os
import socket
from collections.abc import Callable
from typing import Any

import paddle

from paddle_tp._paddle.groups import core, default_store
from paddle_tp._paddle.timeouts import group_timeout, set_gloo_timeout

_PORT_ATTEMPTS = 5
_FIRST_LINK_ID = 1_000_000  # far above the ids that Paddle gives its groups


def avoid_libuv() -> None:
    """With several libuv stores in a process, it can abort as it exits. Call before any store."""
    with contextlib.suppress(ValueError):  # an older Paddle has only the plain store
        paddle.set_flags({"FLAGS_tcp_store_using_libuv": False})


def with_own_store(create: Callable[..., Any]) -> Callable[..., Any]:
    """Paddle's factory of process groups, whose gloo groups overwrite each other's addresses."""

    def create_group(
        backend: str, store: Any, rank: int, size: int, name: str, *args: Any, **kwargs: Any
    ) -> Any:
        if backend != "gloo":
            return create(backend, store, rank, size, name, *args, **kwargs)
        return _connect(name, rank, size, kwargs["group_id"])

    return create_group


def link(name: str, rank: int) -> Any:
    """A process group of the two ranks that call this with one name, as its ranks 0 and 1."""
    directory, key = default_store(), f"paddle_tp/id/{name}"
    if rank == 0:
        directory.set(key, str(_FIRST_LINK_ID + directory.add("paddle_tp/links", 1)))
    return _connect(name, rank, 2, int(directory.get(key)))


def _connect(name: str, rank: int, size: int, group_id: int) -> Any:
    store = _own_store(default_store(), f"paddle_tp/store/{name}", rank)
    # Gloo gives the ranks 30 seconds to connect, so they first wait here for a late one.
    store.set(f"paddle_tp/arrived/{rank}", "yes")
    for peer in range(size):
        store.get(f"paddle_tp/arrived/{peer}")
    process_group = core.ProcessGroupGloo.create(store, rank, size, group_id)
    set_gloo_timeout(group_id, rank, size, group_timeout())
    return process_group


def _own_store(directory: Any, key: str, rank: int) -> Any:
    """A store served by the group's first rank, which lists its address in `directory`."""
    if rank > 0:
        host, port = directory.get(key).decode().rsplit(":", 1)
        return core.TCPStore(host, int(port), False, 0)
    host = os.environ["PADDLE_CURRENT_ENDPOINT"].rsplit(":", 1)[0]
    for attempts_left in reversed(range(_PORT_ATTEMPTS)):
        with socket.socket() as probe:
            probe.bind((host, 0))
            port = probe.getsockname()[1]
        try:
            # With a world size of 0 the store waits for nobody.
            store = core.TCPStore(host, port, True, 0)
            break
        except ValueError:  # another process took the port in between
            if not attempts_left:
                raise
    directory.set(key, f"{host}:{port}")
    return store
