"""Triton's link to the GPU, without torch.

Triton asks a process-wide driver for the device, its capability and the stream. The stock one
asks torch: in Triton 3.6 always, and later whenever torch is imported, even a build without CUDA.
"""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from triton import knobs
from triton.backends.nvidia.driver import CudaDriver, CudaLauncher, CudaUtils
from triton.runtime import driver as drivers

from paddle_tp.kernels.cuda.device import Stream

_LAUNCHING: ContextVar[Stream | None] = ContextVar("launching", default=None)


class _LaunchDriver(CudaDriver):
    """Answers for our launches. Everyone else's get the answers of the driver that it replaced."""

    def __init__(self, replaced: Any) -> None:  # the base class's would import torch
        self.utils, self.launcher_cls, self.replaced = CudaUtils(), CudaLauncher, replaced

    @property
    def other(self) -> Any:
        return self.replaced or drivers.default

    def get_current_device(self) -> int:
        stream = _LAUNCHING.get()
        return stream.device if stream else self.other.get_current_device()

    def get_current_stream(self, device: int) -> int:
        stream = _LAUNCHING.get()
        return stream.handle if stream else self.other.get_current_stream(device)

    def get_device_capability(self, device: int) -> tuple[int, int]:
        stream = _LAUNCHING.get()
        return stream.capability if stream else self.other.get_device_capability(device)

    def set_current_device(self, device: int) -> None:
        self.other.set_current_device(device)


@contextlib.contextmanager
def launching_on(stream: Stream) -> Iterator[None]:
    """Inside, this thread's Triton kernels compile for, load onto and start on that stream."""
    # Reading `drivers.active` would make the stock driver.
    if not isinstance(current := drivers._active, _LaunchDriver):
        _use_an_assembler_that_the_driver_can_load()
        drivers.set_active(_LaunchDriver(current))
    _call("cuCtxPushCurrent_v2", _primary_context(stream.device))
    token = _LAUNCHING.set(stream)
    try:
        yield
    finally:
        _LAUNCHING.reset(token)
        _call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))


def _use_an_assembler_that_the_driver_can_load() -> None:
    """Triton 3.9 assembles for sm_90 and up with a CUDA 13 ptxas, whose binaries a CUDA 12 driver
    refuses. It also ships a CUDA 12 ptxas, for older GPUs, which serves those as well.
    """
    version, tools = ctypes.c_int(), knobs.nvidia
    _call("cuDriverGetVersion", ctypes.byref(version))
    older, newer = (int(t.version.split(".")[0]) for t in (tools.ptxas, tools.ptxas_blackwell))
    if older <= version.value // 1000 < newer:
        tools.ptxas_blackwell = tools.ptxas.path


@functools.cache
def _primary_context(index: int) -> ctypes.c_void_p:
    """The context of the CUDA runtime, and so of Paddle's memory and streams."""
    device, context = ctypes.c_int(), ctypes.c_void_p()
    _call("cuDeviceGet", ctypes.byref(device), index)
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    return context


@functools.cache
def _libcuda() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: Any) -> None:
    if code := getattr(_libcuda(), name)(*arguments):
        raise RuntimeError(f"The CUDA driver's {name} failed with error {code}.")
