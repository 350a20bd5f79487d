"""Jobs for the launcher's tests. Those that need no Paddle do not import it, and start at once."""

import atexit
import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from paddle_tp._tools.launch import launch


def run_job(function, settings, ranks, **options):
    """The events of a job in tests/support."""
    events, job = [], f"{function.__module__}:{function.__name__}"
    options = {"timeout": 300, "path": str(Path(__file__).parents[1])} | options
    launch(job, settings, ranks, events.append, **options)
    return events


def environment_job(settings, report):
    report({"environment": dict(os.environ)})


def failing_job(settings, report):
    """The last rank ends as `how` says. Any other would wait for ever."""
    if int(os.environ.get("PADDLE_TRAINER_ID", 0)) < settings["ranks"] - 1:
        time.sleep(600)
    print("last words")
    if settings["how"] == "late":
        atexit.register(os._exit, 3)
        return
    if settings["how"] == "exit":
        sys.exit(0)
    raise {"error": KeyError, "memory": MemoryError}[settings["how"]]("the cause")


def abandoning_job(settings, report):
    """Rank 1 is killed while rank 0 is in a collective, so that rank 0 fails too."""
    import paddle

    import paddle_tp as tp

    group = tp.init(tensor=2).get_model_parallel_group()
    if group.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    tp.comm.all_reduce(paddle.ones([1]), group)


def late_exit_job(settings, report):
    """Rank 1 leaves after the C++ destructors of rank 0, which serves the store, have run."""
    libc, destroyed = ctypes.CDLL(None), Path(settings["folder"], "destroyed")
    first = os.environ["PADDLE_TRAINER_ID"] == "0"
    assert "paddle" not in sys.modules  # exit handlers run in the reverse of their order
    if first:
        libc.strdup.restype = ctypes.c_void_p
        command = libc.strdup(f"touch '{destroyed}'; sleep 1".encode())
        libc.__cxa_atexit(libc.system, ctypes.c_void_p(command), None)
    import paddle_tp as tp

    tp.init(tensor=2)
    while not first and not destroyed.exists():
        time.sleep(0.01)
    if not first:
        atexit.register(os._exit, 0)


def stuck_job(settings, report):
    """Starts a child, and then blocks in C with the GIL held, deaf to polite signals."""
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    child = subprocess.Popen(["sleep", "600"])
    report({"pids": [os.getpid(), child.pid, os.getppid()]})
    ctypes.PyDLL(None).sleep(600)
