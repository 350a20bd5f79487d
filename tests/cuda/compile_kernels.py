"""Compiles and launches the chunk loop's kernels for sm_80 and sm_90, with no GPU, Paddle or torch.

Everything down to Triton's C launcher runs as it is, above `libcuda.c`. Prints one JSON line a
launch. Its argument is a folder for that library and for Triton's cache.
"""

import ctypes
import importlib.util
import json
import os
import re
import struct
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import triton
from absent import Absent
from triton.backends.nvidia.driver import include_dirs

from paddle_tp.head import objectives, picks
from paddle_tp.head.loop import ChunkLoop, LinearSource, PairSource, Shard, no_exchange
from paddle_tp.kernels.cuda import launch
from paddle_tp.kernels.cuda.backend import CudaBackend
from paddle_tp.kernels.cuda.device import Pointer, Stream
from paddle_tp.kernels.interface import Divergence, Transform

STREAM = 0x5EED
STORAGE = {"bfloat16": "uint16"}


def load_libcuda(folder):
    source, library = Path(__file__).with_name("libcuda.c"), Path(folder, "libcuda.so.1")
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{include_dirs[0]}"]
    subprocess.run(["cc", *flags, source, "-o", library], check=True)
    os.environ.update(TRITON_LIBCUDA_PATH=folder, TRITON_CACHE_DIR=folder)
    sys.setdlopenflags(os.RTLD_LAZY)  # Triton names more of the driver than it calls here
    return ctypes.CDLL(str(library))


def bits(arguments, signature):
    """What the GPU should receive."""
    for value, kind in zip(arguments, signature, strict=True):
        if isinstance(kind, tuple):
            yield from bits(value, kind)
        elif kind == "fp32":
            yield int.from_bytes(struct.pack("<f", value), "little")
        elif kind != "constexpr":
            yield value.address if isinstance(value, Pointer) else value


class Recorder:
    def __init__(self, libcuda):
        self.libcuda, self.enqueue, self.stage = libcuda, launch.enqueue, None

    def __call__(self, stream, kernel, programs, warps, arguments):
        """Launches twice: the first compiles, which tells the library how to read the second."""
        count = ctypes.c_int.in_dll(self.libcuda, "parameter_count")
        count.value = 0
        compiled = self.enqueue(stream, kernel, programs, warps, arguments)
        assert ctypes.c_int.in_dll(self.libcuda, "depth").value == 0

        ptx = compiled.asm["ptx"]
        declared = re.findall(r"\.param \.[a-z](\d+)", ptx.split(".entry")[1].split(")")[0])
        sizes = [int(size) // 8 for size in declared[:-2]]  # Triton adds two scratch pointers
        count.value = len(sizes)
        (ctypes.c_int * 64).in_dll(self.libcuda, "parameter_bytes")[: len(sizes)] = sizes
        self.enqueue(stream, kernel, programs, warps, arguments)
        received = (ctypes.c_uint64 * 64).in_dll(self.libcuda, "parameters")[: len(sizes)]
        assert received == list(bits(arguments, compiled.src.signature.values()))
        device, handle, *grid = (ctypes.c_uint64 * 4).in_dll(self.libcuda, "last_launch")
        assert grid == [programs, warps * 32]
        facts = {
            "kernel": f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__}",
            "target": re.search(r"\.target (sm_\d+)", ptx)[1],
            "wide_loads": bool(re.search(r"ld\.global\.(v4\.b32|v2\.b64)", ptx)),
        }
        where = {"stage": self.stage, "binary": compiled.function, "device": device}
        print(json.dumps(facts | where | {"stream": handle}))


class Device:
    """NumPy arrays that nothing computes. Device 1 is an sm_80, and device 2 an sm_90."""

    xp = np

    def __init__(self, index):
        self.index = index

    def stream(self):
        return Stream(self.index, STREAM, (7 + self.index, 0))

    def pointer(self, array):
        dtype = array.dtype.name.replace("uint16", "bfloat16")
        strides = tuple(step // array.itemsize for step in array.strides)
        return Pointer(array.ctypes.data, dtype, strides, array)

    def empty(self, shape, dtype):
        return np.zeros(shape, STORAGE.get(dtype, dtype))

    def zeros(self, shape, dtype="float32"):
        return self.empty(shape, dtype)

    def contiguous(self, array):
        return np.ascontiguousarray(array)

    def matmul(self, a, b, transpose_b):
        return np.zeros((len(a), b.shape[0 if transpose_b else 1]), a.dtype)

    def accumulate(self, total, a, b):
        return np.zeros((a.shape[1], b.shape[1]), np.float32)


def step(device, dtype, loss, width, columns, options, tokens=32, chunk=16, hidden=64):
    backend, labels = CudaBackend(device, dtype), np.zeros(tokens, np.int64)
    # With an exchange, as on a shard, cross entropy has two row kernels.
    exchange = partial(no_exchange) if loss == "sharded" else no_exchange
    shard, ones = Shard(0, width, width, exchange), np.ones((3, tokens), np.float32)

    def head(dtype):
        bias = device.zeros((columns,)) if options else None
        inputs = device.empty((tokens, hidden), dtype), device.empty((columns, hidden), dtype), bias
        transform = Transform(30.0, 0.5) if options else Transform()
        return LinearSource(backend, inputs, [True] * 3, True, width, transform, tokens)

    source = head(dtype)
    if loss in ("whole", "sharded"):
        weights = objectives.ClassWeight(device.zeros((width,)), ones[0], 1.0) if options else None
        objective = objectives.CrossEntropy(backend, shard, labels, weights, *[options / 8] * 2)
    elif loss == "picks":
        ids = np.zeros((tokens, 2), np.int64)
        objective = picks.PickedLogProbabilities(
            picks.PickedIds(backend, shard, ids, ones[:2]),
            objectives.LogProbabilities(backend, shard, labels, entropy=True),
        )
        ones = np.ones((5, tokens), np.float32)
    else:
        source = PairSource(source, head("bfloat16"))
        objective = objectives.Distillation(backend, shard, labels, Divergence(loss))
    ChunkLoop(backend, np.arange(tokens), chunk).evaluate_with_gradients(source, objective, ones)
    weight, scale = source.gradients[1], ones[0, :1]
    if options:
        weight.add_to(device.zeros((columns, hidden)), scale)
    else:
        weight.scaled(scale, dtype)


def beside_torch(recorder):
    """With a torch that has no CUDA, and with a driver that someone else has installed."""
    importlib.import_module("torch")
    theirs = SimpleNamespace(get_current_device=lambda: 5, get_current_stream=lambda device: 6)
    recorder.stage = "beside torch"
    for previous in (None, theirs):
        triton.runtime.driver.set_active(previous)
        step(Device(2), "bfloat16", "whole", 33, 33, False)
    active = triton.runtime.driver.active
    assert (active.get_current_device(), active.get_current_stream(5)) == (5, 6)


def main(folder):
    assert not {"paddle", "torch"} & set(sys.modules)
    sys.meta_path.insert(0, absent := Absent("torch"))
    launch.enqueue = recorder = Recorder(load_libcuda(folder))
    for device in (Device(1), Device(2)):
        recorder.stage = "plain"
        step(device, "bfloat16", "whole", 32768, 32768, False)
        step(device, "bfloat16", "sharded", 8192, 8192, False)
        recorder.stage = "other shapes"
        step(device, "bfloat16", "whole", 40000, 40000, False, 7, 3, 896)
        step(device, "bfloat16", "sharded", 4800, 4800, False, 7, 3, 896)
        recorder.stage = "padded"
        step(device, "float16", "whole", 5001, 5008, True)
        recorder.stage = "rest"
        step(device, "float16", "picks", 5001, 5008, True)
        # The two targets share the compiler's front end, which is all that a divergence changes.
        for share in (1.0, 0.5) if device.index == 1 else (0.0,):
            step(device, "bfloat16", share, 8192, 8192, False)
    sys.meta_path.remove(absent)
    if importlib.util.find_spec("torch"):
        beside_torch(recorder)
    assert "paddle" not in sys.modules


if __name__ == "__main__":
    main(sys.argv[1])
