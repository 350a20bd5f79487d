"""Repairs that let fleet run on CPU ranks. Only `init` applies them, and only on gloo."""

import contextlib
import os
import socket
from collections.abc import Callable
from typing import Any

import paddle

from paddle_tp._paddle.groups import core, wrap_process_group_factory
from paddle_tp._paddle.timeouts import group_timeout, set_gloo_timeout
from paddle_tp.comm.gloo import fleet_ops

_PORT_ATTEMPTS = 5


def avoid_libuv() -> None:
    """With several libuv stores in a process, it can abort as it exits. Call before any store."""
    with contextlib.suppress(ValueError):  # an older Paddle has only the plain store
        paddle.set_flags({"FLAGS_tcp_store_using_libuv": False})


def repair(strategy: Any) -> None:
    # Fleet's broadcast of a model's inputs moves them to a GPU first.
    strategy.hybrid_configs["mp_configs"].need_broadcast_data = False
    # Gloo has neither batched nor partial point-to-point calls.
    strategy.hybrid_configs["pp_configs"].use_batch_p2p_comm = False
    strategy.pipeline_configs = {"enable_partial_send_recv": False}
    set_gloo_timeout(0, group_timeout())
    wrap_process_group_factory(_with_own_store)
    fleet_ops.install()
    core.ProcessGroupGloo.all_reduce = _in_float32(core.ProcessGroupGloo.all_reduce)


def _in_float32(all_reduce: Callable[..., Any]) -> Callable[..., Any]:
    """Gloo adds float16 up wrongly, and fleet sends it tied and data-parallel gradients."""

    def widened(process_group: Any, x: paddle.Tensor, *args: Any, **kwargs: Any) -> Any:
        if x.dtype != paddle.float16:
            return all_reduce(process_group, x, *args, **kwargs)
        wide = x.detach().astype("float32")
        task = all_reduce(process_group, wide, *args, **kwargs)
        task.wait()
        x.detach().copy_(wide.astype("float16"), False)
        return task

    return widened


def _with_own_store(create: Callable[..., Any]) -> Callable[..., Any]:
    """Gloo groups that share a store overwrite each other's addresses, from four ranks up."""

    def create_group(
        backend: str, store: Any, rank: int, size: int, name: str, *args: Any, **kwargs: Any
    ) -> Any:
        if backend != "gloo":
            return create(backend, store, rank, size, name, *args, **kwargs)
        store = _own_store(store, f"paddle_tp/store/{name}", rank, size)
        # Gloo gives the ranks 30 seconds to connect, so they first wait here for a late one.
        store.set(f"paddle_tp/arrived/{rank}", "yes")
        for peer in range(size):
            store.get(f"paddle_tp/arrived/{peer}")
        process_group = create(backend, store, rank, size, name, *args, **kwargs)
        set_gloo_timeout(kwargs["group_id"], group_timeout())
        return process_group

    return create_group


def _own_store(directory: Any, key: str, rank: int, size: int) -> Any:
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
