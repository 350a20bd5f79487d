"""What the CUDA back end asks of the framework that owns the GPU's memory."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from paddle_tp.kernels.interface import Array


class Stream(NamedTuple):
    device: int
    handle: int  # a cudaStream_t
    capability: tuple[int, int]


@dataclass(frozen=True)
class Pointer:
    """An array as Triton sees it: `dtype` and `data_ptr` are the two names that it reads."""

    address: int
    dtype: str  # "float32", "bfloat16" and so on
    strides: tuple[int, ...]  # in elements
    owner: Array  # keeps the memory alive until the kernel is in the stream

    def data_ptr(self) -> int:
        return self.address


class Device(Protocol):
    """Everything here is queued on `stream()`, and nothing waits for the GPU."""

    xp: Any

    def stream(self) -> Stream: ...

    def pointer(self, array: Array) -> Pointer: ...

    def empty(self, shape: tuple[int, ...], dtype: str) -> Array: ...

    def zeros(self, shape: tuple[int, ...], dtype: str = "float32") -> Array: ...

    def upload(self, values: np.ndarray) -> Array: ...

    def contiguous(self, array: Array) -> Array: ...

    def matmul(self, a: Array, b: Array, transpose_b: bool) -> Array:
        """A new packed matrix, summed in float32 and rounded to the operands' one dtype."""

    def accumulate(self, total: Array | None, a: Array, b: Array) -> Array:
        """a.T @ b in float32, for packed matrices: added into `total`, or else a new matrix."""
