"""Gloo groups that connect from four ranks up, and wait for a busy rank."""

import ctypes
import os
import socket
import warnings
from collections.abc import Callable
from typing import Any

from paddle.base import libpaddle

from paddle_tp._overrides import table
from paddle_tp._paddle.groups import core, default_store, environment
from paddle_tp._undo import UndoLog

_PORT_ATTEMPTS = 5
_FIRST_LINK_ID = 1_000_000  # far above the ids that Paddle gives its groups
_MANAGER = "3phi11distributed18CommContextManager"
_STRING = "NSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEE"
_GLOO_DEFAULT = 30_000  # milliseconds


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
    extend_timeout(group_id, rank, size)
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


def extend_timeout(group_id: int, rank: int, size: int) -> None:
    """Give a new gloo group the timeout that Paddle gives NCCL's, in place of 30 seconds.

    Paddle binds no way to do so. Waiting for each other in Python would slow every collective
    down, and would miss those of static graphs and `DataParallel`. So this calls gloo's setter.
    """
    try:
        table.GLOO_TIMEOUT.change(lambda log: _set_timeout(group_id, rank, size), UndoLog())
    except (OSError, AttributeError, ValueError) as error:
        warnings.warn(
            "paddle_tp cannot set gloo's timeout in this build of Paddle, so CPU ranks wait only "
            f"30 seconds for each other: {error}",
            RuntimeWarning,
            stacklevel=1,
        )


class _CommContext(ctypes.Structure):
    """`GlooCommContext`, as in paddle/phi/core/distributed/gloo_comm_context.h."""

    _fields_ = (
        ("methods", ctypes.c_void_p),
        ("rank", ctypes.c_int),
        ("size", ctypes.c_int),
        ("gloo", ctypes.c_void_p),
    )


def _set_timeout(group_id: int, rank: int, size: int) -> None:
    """Nothing is written unless the context shows this rank, size and gloo's default timeout.

    A symbol's name spells its argument types out, so another build fails to find it.
    """
    library = ctypes.CDLL(libpaddle.__file__)
    manager = ctypes.byref(
        ctypes.c_char.in_dll(library, f"_ZZN{_MANAGER}11GetInstanceEvE8instance")
    )
    has, get = (library[f"_ZNK{_MANAGER}3{name}ERK{_STRING}E"] for name in ("Has", "Get"))
    read = library["_ZNK4gloo7Context10getTimeoutEv"]
    write = library["_ZN4gloo7Context10setTimeoutENSt6chrono8durationIlSt5ratioILl1ELl1000EEEE"]
    has.restype, read.restype = ctypes.c_bool, ctypes.c_long
    get.restype = ctypes.POINTER(_CommContext)
    # The C++ library builds the key. So short a string owns no memory, and needs no destructor.
    key = (ctypes.c_void_p * 16)()
    library[f"_Z{_STRING}C1EPKcRKS3_"](key, str(group_id).encode(), key)
    if not has(manager, key):
        raise ValueError("the group has no context")
    context = get(manager, key).contents
    gloo = ctypes.c_void_p(context.gloo)
    if (context.rank, context.size) != (rank, size) or not gloo or read(gloo) != _GLOO_DEFAULT:
        raise ValueError("the group's context has an unknown layout")
    write(gloo, ctypes.c_long(environment().pg_timeout))
