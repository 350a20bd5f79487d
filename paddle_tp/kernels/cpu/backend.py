"""The CPU back end, on NumPy views of Paddle's tensors."""

from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddle_tp._paddle.modes import dtype_name
from paddle_tp.kernels.cpu.accumulator import TileAccumulator
from paddle_tp.kernels.cpu.projection import CpuProjection, RawLogits, Widened
from paddle_tp.kernels.cpu.softmax import TilePasses
from paddle_tp.kernels.cpu.sparse import SparseGradient, sample_if_cheaper
from paddle_tp.kernels.interface import Coefficients, GradientShapes, Logits, Sampling

CHUNK_BYTES = 36 * 2**20
# Each chunk reads the weight twice, and reads and writes its gradient. With fewer tokens than
# this, the multiply-adds no longer hide that.
_FEWEST_TOKENS = 192


class CpuBackend(TilePasses):
    """Logits and sums are float32. So are the products, unless `pairs` serves bfloat16."""

    name = "cpu"
    xp: Any = np
    overlaps = False

    def repeatable(self) -> "CpuBackend":
        return self  # a logit's sum has one order, on any number of threads

    def with_float32_logits(self) -> "CpuBackend":
        return self

    def from_tensor(self, tensor: Tensor) -> np.ndarray:
        """A view of the tensor's memory. NumPy has no bfloat16, so that shows as uint16."""
        dtype = np.dtype(dtype_name(tensor).replace("bfloat16", "uint16"))
        if 0 in tensor.shape:
            return np.zeros(tensor.shape, dtype)
        return np.asarray(_Memory(tensor, dtype))

    def to_tensor(self, array: np.ndarray | RawLogits) -> Tensor:
        if isinstance(array, RawLogits):
            raw, array = array, self.empty(array.shape)
            raw.make_in(array)
        if isinstance(array.base, _Memory):
            return array.base.tensor
        return paddle.to_tensor(array, place=paddle.CPUPlace())

    def chunk_tokens(self, width: int) -> int:
        return min(max(CHUNK_BYTES // (4 * width) // 64 * 64, _FEWEST_TOKENS), 512)

    def upload(self, values: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(values, np.int64 if values.dtype.kind == "i" else np.float32)

    def scalar(self, value: float) -> float:
        return value

    def empty(self, shape: tuple[int, ...]) -> np.ndarray:
        """Allocated by Paddle, so that a gradient goes back to it without a copy."""
        array = self.from_tensor(paddle.empty(shape, "float32"))
        self.library.prefer_huge_pages(array.ctypes.data, array.nbytes)
        return array

    def zeros(self, shape: tuple[int, ...]) -> np.ndarray:
        array = self.empty(shape)
        array.fill(0)
        return array

    def take(self, matrix: np.ndarray, rows: np.ndarray) -> np.ndarray:
        taken = matrix[rows]
        if taken.dtype == np.uint16:  # bfloat16 is the upper half of a float32
            return np.left_shift(taken, 16, dtype=np.uint32, order="C").view(np.float32, Widened)
        return np.ascontiguousarray(taken, np.float32)

    def put(self, matrix: np.ndarray, rows: np.ndarray, values: np.ndarray) -> None:
        matrix[rows, : values.shape[1]] = values

    def projection(self, weight: np.ndarray, transpose_y: bool, width: int) -> CpuProjection:
        return CpuProjection(self, weight, transpose_y, width)

    def accumulator(
        self, projection: CpuProjection, shapes: GradientShapes, counted: int | None = None
    ) -> TileAccumulator:
        return TileAccumulator(projection, shapes, self.empty)

    def sampled_gradient(
        self, logits: Logits, labels: np.ndarray, terms: Coefficients, sampling: Sampling
    ) -> SparseGradient | None:
        return sample_if_cheaper(self, logits, labels, terms, sampling)


class _Memory:
    """Shows a tensor to NumPy, and keeps it alive for as long as the view."""

    def __init__(self, tensor: Tensor, dtype: np.dtype) -> None:
        self.tensor = tensor
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr(), False),
            "typestr": dtype.str,
            "shape": tuple(tensor.shape),
            "strides": tuple(step * dtype.itemsize for step in tensor.strides),
        }
