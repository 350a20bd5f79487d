"""Counts the copies between host and device for which a GPU's host would wait."""

import functools
import sys
from pathlib import Path

import paddle

import paddle_tp

PACKAGE = str(Path(paddle_tp.__file__).parent)
CPU_REPAIRS = str(Path(PACKAGE, "comm", "gloo"))
LAUNCHER = str(Path(PACKAGE, "_tools"))  # on a rank, it is the caller of every test
READS = ("numpy", "item", "tolist", "__bool__", "__float__", "__int__", "__array__")


def record_host_reads(monkeypatch):
    """A list that gains the file and line of each copy that the package makes on any device."""
    found = []

    def watch(owner, name):
        original = getattr(owner, name)

        @functools.wraps(original)
        def watched(*args, **kwargs):
            frame, callers = sys._getframe(1), []
            while frame is not None:
                file = frame.f_code.co_filename
                if file.startswith(PACKAGE) and not file.startswith(LAUNCHER):
                    callers.append(f"{file}:{frame.f_lineno}")
                frame = frame.f_back
            if callers and not any(caller.startswith(CPU_REPAIRS) for caller in callers):
                found.append(callers[0])
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, name, watched)

    watch(paddle, "to_tensor")
    for name in READS:
        watch(paddle.Tensor, name)
    return found
