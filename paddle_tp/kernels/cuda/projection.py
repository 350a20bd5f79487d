"""The two matmuls that read the weight.

They span the weight's padding too. A framework's matmul takes packed matrices only, so leaving it
out would cost a copy, and the alignment that it is there for.
"""

import functools
from dataclasses import dataclass

from paddle_tp.kernels.cuda import matrices, scaling
from paddle_tp.kernels.cuda.device import Device
from paddle_tp.kernels.cuda.launch import blocks
from paddle_tp.kernels.cuda.matrices import Scaled
from paddle_tp.kernels.interface import Array


@dataclass(frozen=True)
class Product:
    """A chunk's raw logits. Columns past the projection's width hold anything."""

    values: Array
    projection: "CudaProjection"
    dtype: str  # of the matmul's operands


class CudaProjection:
    """Multiplies in the activations' dtype, as `auto_cast` does. A teacher's may be another."""

    def __init__(
        self, device: Device, weight: Array, transpose_y: bool, width: int, float32_logits: bool
    ) -> None:
        self.device, self.transpose_y, self.width = device, transpose_y, width
        self.float32_logits = float32_logits
        self.weight, self.by_rows = weight, transpose_y  # whether a row is a vocabulary entry
        if not matrices.is_packed(device, weight) and matrices.is_packed(device, weight.T):
            self.weight, self.by_rows = weight.T, not transpose_y
        # Padding may hold NaN, which dX would pick up even from a gradient of 0.
        self.clean = width == self.weight.shape[0 if self.by_rows else 1]

    def logits(self, x: Array) -> Product:
        device, dtype = self.device, self.device.pointer(x).dtype
        widen = self.float32_logits and dtype != "float32"
        if widen and self.by_rows:
            self.weight, self.by_rows = self.weight.T, False
        if device.pointer(self.weight).dtype != dtype or not matrices.is_packed(
            device, self.weight
        ):
            self._copy_weight(dtype)
        values = self._unrounded(x, dtype) if widen else device.matmul(x, self.weight, self.by_rows)
        return Product(values, self, dtype)

    def input_gradient(self, gradient: Scaled) -> Scaled:
        values = self.device.matmul(gradient.values, self._clean_weight(), not self.by_rows)
        return Scaled(values, gradient.units)

    @functools.cached_property
    def weight_peak(self) -> Array:
        """max(|W|), as [1]."""
        return scaling.largest(self.device, scaling.row_peaks(self.device, self._clean_weight()))

    def _unrounded(self, x: Array, dtype: str) -> Array:
        """Paddle's one half-precision matmul with a float32 result is a.T @ b, so it gets x.T.

        cuBLAS's fast kernels need that matrix's rows to be a multiple of 16 bytes long.
        """
        count, size = x.shape
        transposed = self.device.empty((size, blocks(count, 8) * 8), dtype)
        matrices.copy(self.device, Scaled(x.T), transposed, keep=(size, count))
        return self.device.accumulate(None, transposed, self.weight)[:count]

    def _clean_weight(self) -> Array:
        if not self.clean:
            self._copy_weight(self.device.pointer(self.weight).dtype)
        return self.weight

    def _copy_weight(self, dtype: str) -> None:
        """Once a call at most: packed, in `dtype`, and with zeros for padding."""
        device, source = self.device, Scaled(self.weight)
        rows, columns = self.weight.shape
        self.weight, self.clean = device.empty((rows, columns), dtype), True
        keep = (self.width, columns) if self.by_rows else (rows, self.width)
        matrices.copy(device, source, self.weight, keep=keep)
