"""The variables from which Paddle learns a rank's number, its peers and its device.

They are those that `paddle.distributed.launch` sets for one node, as in its
`controllers/collective.py`. Setting them here spares a process that would import Paddle before the
ranks can, and that would leave them running if it were killed.
"""

import contextlib
import os
import random
import socket
import sys
from pathlib import Path

_HOST = "127.0.0.1"
# Below the ports that the kernel hands out, so that no other socket takes a chosen one.
_PORTS = "20000:32000"
# What a surrounding job has set must not leak in.
_OF_ANOTHER_JOB = (
    "MASTER_ADDR",
    "MASTER_PORT",
    "PADDLE_BACKUP_ENV_PATH",
    "PADDLE_CURRENT_ENDPOINT",
    "PADDLE_GLOBAL_",
    "PADDLE_LOCAL_",
    "PADDLE_MASTER",
    "PADDLE_NNODES",
    "PADDLE_RANK_IN_NODE",
    "PADDLE_TRAINER",
)


def rank_environments(ranks: int, log_folder: Path) -> list[dict[str, str]]:
    """Each rank's whole environment. The ranks reach each other over loopback only."""
    common = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(_OF_ANOTHER_JOB)
        and name.lower() not in ("http_proxy", "https_proxy")
    }
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        common[name] = "lo0" if sys.platform == "darwin" else "lo"
    common.setdefault("OMP_NUM_THREADS", "1")
    if ranks == 1:
        return [common]
    from paddle_tp._paddle.modes import device_type  # a single process may be another framework's

    master, *endpoints = (f"{_HOST}:{port}" for port in _free_ports(ranks + 1))
    common |= {
        "PADDLE_MASTER": master,
        "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
        "PADDLE_NNODES": "1",
        "PADDLE_LOG_DIR": str(log_folder),
    }
    sizes = ("PADDLE_TRAINERS_NUM", "PADDLE_GLOBAL_SIZE", "PADDLE_LOCAL_SIZE")
    numbers = (
        "PADDLE_TRAINER_ID",
        "PADDLE_GLOBAL_RANK",
        "PADDLE_LOCAL_RANK",
        "PADDLE_RANK_IN_NODE",
    )
    return [
        common
        | dict.fromkeys(sizes, str(ranks))
        | dict.fromkeys(numbers, str(rank))
        | {"PADDLE_CURRENT_ENDPOINT": endpoint}
        | _on_device(device_type(), rank)
        for rank, endpoint in enumerate(endpoints)
    ]


def _on_device(device: str, rank: int) -> dict[str, str]:
    if device == "cpu":
        return {"PADDLE_DISTRI_BACKEND": "gloo"}
    selection = {f"FLAGS_selected_{device}s": str(rank)}  # counts among the visible devices
    if device in ("gpu", "xpu"):
        return selection
    return selection | {"PADDLE_DISTRI_BACKEND": "xccl", "PADDLE_XCCL_BACKEND": device}


def _free_ports(count: int) -> list[int]:
    """From `PORT_RANGE`, as in Paddle's launcher."""
    first, last = map(int, os.environ.get("PORT_RANGE", _PORTS).split(":"))
    ports, free = list(range(first, last + 1)), []
    random.Random().shuffle(ports)  # not the global generator, which jobs may have seeded alike
    for port in ports:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind((_HOST, port))
            free.append(port)
        if len(free) == count:
            return free
    raise OSError(f"The ranks need {count} free ports from {first} to {last}. Set PORT_RANGE.")
