"""What a bug report needs to know about this machine."""

import ctypes
import os
import platform
from importlib import metadata
from typing import Any

import numpy as np
import paddle

from paddle_tp import __version__
from paddle_tp._overrides import mkl
from paddle_tp._paddle.modes import device_type
from paddle_tp.kernels import select
from paddle_tp.kernels.cpu.backend import CpuBackend


def describe() -> dict[str, Any]:
    device, (gpus, driver) = device_type(), nvidia_driver()
    versions = {
        "paddle_tp": __version__,
        "Paddle": paddle.__version__,
        "Python": platform.python_version(),
        "NumPy": np.__version__,
        "Triton": _installed("triton"),
        "torch": _installed("torch"),
    }
    if paddle.is_compiled_with_cuda():
        versions |= {"CUDA": paddle.version.cuda(), "NCCL": str(paddle.version.nccl())}
    if driver is not None:
        versions["CUDA driver"] = driver
    return {
        "versions": versions,
        "platform": platform.platform(),
        "device": device,
        "device_name": _device_name(device),
        "nvidia_gpus": gpus,
        "mkl_debug_cpu_type": os.environ.get(mkl.VARIABLE),
    }


def nvidia_driver() -> tuple[int, str | None]:
    """The visible GPUs and the driver's CUDA version. A CPU build of Paddle would see neither."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0, None
    count, version = ctypes.c_int(0), ctypes.c_int(0)
    driver.cuDriverGetVersion(ctypes.pointer(version))
    if driver.cuInit(0) == 0:
        driver.cuDeviceGetCount(ctypes.pointer(count))
    return count.value, f"{version.value // 1000}.{version.value % 1000 // 10}"


def _device_name(device: str) -> str:
    if device == "gpu":
        major, minor = paddle.device.cuda.get_device_capability()
        return f"{paddle.device.cuda.get_device_name()}, compute capability {major}.{minor}"
    if select.obstacle("cpu", "float32", device) is None:
        return f"cpu with {CpuBackend().instruction_set}"
    return device


def _installed(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None
