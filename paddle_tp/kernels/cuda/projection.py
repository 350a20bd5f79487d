"""One weight's three matmuls.

They span the weight's padding too. A framework's matmul takes packed matrices only, so leaving it
out would cost a copy, and the alignment that it is there for.
"""

import functools
from dataclasses import dataclass

from paddle_tp.kernels.cuda import matrices, scaling
from paddle_tp.kernels.cuda.device import Device
from paddle_tp.kernels.cuda.matrices import Scaled
from paddle_tp.kernels.interface import Array


@dataclass(frozen=True)
class Product:
    """A chunk's raw logits. Columns past the projection's width hold anything."""

    values: Array
    projection: "CudaProjection"


class CudaProjection:
    """Multiplies in the activations' dtype, as `auto_cast` does. A teacher's may be another."""

    def __init__(self, device: Device, weight: Array, transpose_y: bool, width: int) -> None:
        self.device, self.transpose_y, self.width = device, transpose_y, width
        self.weight, self.by_rows = weight, transpose_y  # whether a row is a vocabulary entry
        if not matrices.is_packed(device, weight) and matrices.is_packed(device, weight.T):
            self.weight, self.by_rows = weight.T, not transpose_y
        # Padding may hold NaN, which dX would pick up even from a gradient of 0.
        self.clean = width == self.weight.shape[0 if self.by_rows else 1]

    def logits(self, x: Array) -> Product:
        device, dtype = self.device, self.device.pointer(x).dtype
        if device.pointer(self.weight).dtype != dtype or not matrices.is_packed(
            device, self.weight
        ):
            self._copy_weight(dtype)
        return Product(device.matmul(x, self.weight, self.by_rows), self)

    def input_gradient(self, gradient: Scaled) -> Scaled:
        values = self.device.matmul(gradient.values, self._clean_weight(), not self.by_rows)
        return Scaled(values, gradient.units)

    def add_weight_gradient(self, total: Array, gradient: Scaled, x: Array) -> None:
        if gradient.units is None:
            self._accumulate(total, gradient.values, x)
            return
        x, unit, inverse = scaling.in_common_unit(self.device, x, gradient.units)
        matrices.copy(self.device, Scaled(total, inverse), total)
        self._accumulate(total, gradient.values, x)
        matrices.copy(self.device, Scaled(total, unit), total)

    @functools.cached_property
    def weight_peak(self) -> Array:
        """max(|W|), as [1]."""
        return scaling.largest(self.device, scaling.row_peaks(self.device, self._clean_weight()))

    def _accumulate(self, total: Array, gradient: Array, x: Array) -> None:
        self.device.accumulate(total, *((gradient, x) if self.transpose_y else (x, gradient)))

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
