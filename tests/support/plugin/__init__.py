"""A place that is not the CPU: a plug-in for Paddle's CustomDevice interface.

It gives two devices, `mock:0` and `mock:1`, with their own memory, generators and collectives. The
host cannot dereference their pointers, and unused memory is NaN. A test runs there on the layouts
whose names start with "device". docs/install.md says what that shows and what it cannot.
"""

import ctypes
import functools
import gc
import hashlib
import os
import platform
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import paddle
import pytest
from filelock import FileLock

from paddle_tp._paddle.devices import DeviceMemory

SOURCES = Path(__file__).parent
LIBRARY = "libmock.so"
FLAGS = ["-std=c++20", "-w", "-shared", "-fPIC", "-DPADDLE_WITH_CUSTOM_DEVICE"]


@functools.cache
def built():
    """The folder that holds the plug-in, which is compiled once for each source and Paddle."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        pytest.skip("The plug-in needs Linux on x86-64.")
    sources = [path.read_text() for path in sorted(SOURCES.glob("*.[ch]*"))]
    key = hashlib.sha256(repr([sources, FLAGS, paddle.version.commit]).encode()).hexdigest()[:16]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "paddle-tp-tests" / key
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / LIBRARY).exists():
            paths = [f"-I{paddle.sysconfig.get_include()}", f"-L{paddle.sysconfig.get_lib()}"]
            command = ["g++", *FLAGS, *paths, SOURCES / "device.cc", "-lphi_core", "-lcommon"]
            subprocess.run([*command, "-o", folder / "draft"], check=True, timeout=900)
            (folder / "draft").rename(folder / LIBRARY)
    return folder


def environment(folder):
    """The variables that give new processes the devices. Their messages pass through `folder`."""
    return {"CUSTOM_DEVICE_ROOT": str(built()), "MOCK_CCL_DIR": str(folder)}


def on_device():
    return paddle.get_device().startswith("mock")


@dataclass
class Costs:
    reads: int = 0  # copies to the host, for each of which a GPU's host would wait
    read_bytes: int = 0
    writes: int = 0  # copies to the device
    collectives: int = 0  # without point-to-point messages
    peak_bytes: int = 0  # of the device's memory, beyond what was allocated at the start


@contextmanager
def counting():
    """`Costs` that are filled in when the block ends.

    Copies that Paddle makes to run a CPU kernel for the device are left out, but for one read in
    each `index_select`.
    """
    library = ctypes.CDLL(str(Path(os.environ["CUSTOM_DEVICE_ROOT"], LIBRARY)))
    names = ("reads", "read_bytes", "writes", "collectives")
    counters = {name: ctypes.c_int64.in_dll(library, f"mock_{name}") for name in names}
    costs, before = Costs(), {name: counter.value for name, counter in counters.items()}
    gc.collect()
    memory = DeviceMemory()
    allocated = memory.start()
    yield costs
    for name, counter in counters.items():
        setattr(costs, name, counter.value - before[name])
    costs.peak_bytes = memory.peak() - allocated
