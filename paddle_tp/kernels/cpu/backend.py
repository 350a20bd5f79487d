"""The CPU back end, on NumPy views of Paddle's tensors."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddle_tp._paddle.tensors import cast, host_view, to_host
from paddle_tp.kernels.cpu.accumulator import TileAccumulator
from paddle_tp.kernels.cpu.library import BFLOAT16, Pass
from paddle_tp.kernels.cpu.projection import CpuProjection, RawLogits, Widened, sizes
from paddle_tp.kernels.cpu.softmax import TilePasses
from paddle_tp.kernels.cpu.sparse import SparseGradient, sample_if_cheaper
from paddle_tp.kernels.interface import (
    Coefficients,
    GradientShapes,
    HeadGradients,
    Logits,
    Sampling,
)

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
        return host_view(tensor)

    def to_tensor(self, array: np.ndarray | RawLogits) -> Tensor:
        if isinstance(array, RawLogits):
            raw, array = array, self.empty(array.shape)
            raw.make_in(array)
        if (tensor := getattr(array.base, "tensor", None)) is not None:  # a whole `host_view`
            return tensor
        return paddle.to_tensor(array, place=paddle.CPUPlace())

    def chunk_tokens(self, width: int) -> int:
        return min(max(CHUNK_BYTES // (4 * width) // 64 * 64, _FEWEST_TOKENS), 512)

    def upload(self, values: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(values, np.int64 if values.dtype.kind == "i" else np.float32)

    def scalar(self, value: float) -> float:
        return value

    def empty(self, shape: tuple[int, ...], dtype: str = "float32") -> np.ndarray:
        """Allocated by Paddle, so that a gradient goes back to it without a copy."""
        array = self.from_tensor(paddle.empty(shape, dtype))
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
        kind = _Bfloat16Accumulator if projection.weight["dtype"] == BFLOAT16 else TileAccumulator
        return kind(projection, shapes, self.empty)

    def sampled_gradient(
        self, logits: Logits, labels: np.ndarray, terms: Coefficients, sampling: Sampling
    ) -> SparseGradient | None:
        return sample_if_cheaper(self, logits, labels, terms, sampling)


class _Bfloat16Accumulator(TileAccumulator):
    kernel: CpuBackend

    def finish(self) -> HeadGradients:
        totals = super().finish()
        if totals.weight is None:
            return totals
        return totals._replace(weight=_WideSum(self.kernel, totals.weight))


@dataclass(frozen=True)
class _WideSum:
    """The float32 sum of a bfloat16 weight's gradient, as the head's `Unscaled`.

    Paddle's own cast would add a fourteenth to the step's time, and a copy to its memory.
    """

    backend: CpuBackend
    values: np.ndarray

    def complete(self) -> None:
        """No product was put off."""

    def scaled(self, factors: Tensor | None, dtype: str) -> Tensor:
        factor = 1.0 if factors is None else to_host(factors).item()
        if dtype != "bfloat16":
            wide = self.backend.to_tensor(self.values)
            return cast(wide if factor == 1 else wide.scale_(factor), dtype)
        rounded = self.backend.empty(self.values.shape, dtype)
        fields = {"dw": {"data": self.values}, "rounded": rounded, "factor": factor}
        self.backend.run(Pass.CONSUME, 1, sizes(1, rounded.size) | fields)
        return self.backend.to_tensor(rounded)

    def add_to(self, total: Tensor, factors: Tensor | None) -> None:
        total.add_(self.scaled(factors, "float32"))
