"""Picks the back end for a call."""

import warnings
from typing import Protocol

from paddle import Tensor

from paddle_tp._paddle.modes import device_type, in_static_graph
from paddle_tp.kernels.cpu.backend import CpuBackend
from paddle_tp.kernels.cpu.library import load_library
from paddle_tp.kernels.cuda import availability as cuda
from paddle_tp.kernels.interface import Array, Backend
from paddle_tp.kernels.portable import PortableBackend

NAMES = ("cuda", "cpu", "portable")  # fastest first


class PaddleBackend(Backend, Protocol):
    """A back end whose arrays can share memory with Paddle's tensors."""

    def from_tensor(self, tensor: Tensor) -> Array: ...

    def to_tensor(self, array: Array) -> Tensor: ...


def obstacle(name: str, dtype: str, device: str) -> str | None:
    """Why this back end cannot serve such inputs here, or None if it can."""
    if name == "portable":
        return None
    if in_static_graph():
        return "a static graph holds only Paddle's own ops"
    if name == "cuda":
        return cuda.mismatch(dtype, device) or cuda.failure(dtype)
    return _cpu_mismatch(dtype, device) or _cpu_failure()


def select_backend(name: str | None, dtype: str, device: str) -> PaddleBackend:
    """The named back end, or the fastest that can serve activations of `dtype` on `device`."""
    if name is None:
        name = next(name for name in NAMES if obstacle(name, dtype, device) is None)
        if (fault := _fault(name, dtype, device)) is not None:
            warnings.warn(
                f"paddle_tp is using its slower {name} back end, not the {fault}. "
                f"Pass backend={name!r} to silence this.",
                RuntimeWarning,
                stacklevel=1,  # one place, so that Python shows it once
            )
    elif (reason := obstacle(name, dtype, device)) is not None:
        raise ValueError(f"backend={name!r} cannot run: {reason}. backend=None picks one that can.")
    if name == "cuda":
        return cuda.open_backend(dtype)
    return CpuBackend() if name == "cpu" else PortableBackend(dtype, device)


def _fault(chosen: str, dtype: str, device: str) -> str | None:
    """A faster back end that is made for such inputs, and what is wrong with its installation."""
    if chosen == "cuda" or in_static_graph():
        return None
    if cuda.mismatch(dtype, device) is None:
        return f"CUDA one: {cuda.failure(dtype)}"
    if chosen != "cpu" and _cpu_mismatch(dtype, device) is None:
        return f"CPU one: {_cpu_failure()}"
    return None


def _cpu_mismatch(dtype: str, device: str) -> str | None:
    if device != "cpu" or device_type() != "cpu":
        return f"it needs tensors on a CPU that is the current device, not on {device_type()}"
    return "it computes in float32, and the inputs are float64" if dtype == "float64" else None


def _cpu_failure() -> str | None:
    try:
        load_library()
    except OSError as error:
        return str(error)
    return None
