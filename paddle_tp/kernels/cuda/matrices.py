"""Copies and column sums of matrices on the GPU."""

from dataclasses import dataclass

from paddle_tp.kernels.cuda import matrix_kernels
from paddle_tp.kernels.cuda.device import Device
from paddle_tp.kernels.cuda.launch import NARROW, Tile, blocks, launch, packed
from paddle_tp.kernels.interface import Array

_TALL = Tile(32, 128)


@dataclass(frozen=True)
class Scaled:
    """The matrix `units[:, None] * values`. There is a unit a row, one for all, or none."""

    values: Array
    units: Array | None = None

    def times(self, factors: Array | None) -> "Scaled":
        """`factors` has one for each row, or one for all."""
        if factors is None:
            return self
        return Scaled(self.values, factors if self.units is None else self.units * factors)


def is_packed(device: Device, matrix: Array) -> bool:
    return device.pointer(matrix).strides == (matrix.shape[1], 1)


def copy(
    device: Device,
    source: Scaled,
    target: Array,
    *,
    from_rows: Array | None = None,
    to_rows: Array | None = None,
    keep: tuple[int, int] | None = None,
    add: bool = False,
) -> Array:
    """target[to_rows] = source[from_rows], but with zeros outside the first `keep` entries.

    With `add` it is +=. Any strides and float dtypes will do, and the source may be the target.
    Returns the target.
    """
    count, columns = (target if to_rows is None else source.values).shape
    origin, place = device.pointer(source.values), device.pointer(target)
    each = source.units is not None and source.units.shape[0] != 1
    launch(
        device,
        matrix_kernels.copy,
        blocks(count, NARROW.rows) * blocks(columns, NARROW.columns),
        NARROW,
        *(origin, origin.strides, packed(device, from_rows, count, dtype="int64")),
        *(place, place.strides, packed(device, to_rows, count, dtype="int64")),
        *(packed(device, source.units, count if each else 1), int(each), add),
        *(*(keep or (count, columns)), count, columns),
    )
    return target


def add_column_sums(device: Device, total: Array, matrix: Scaled) -> None:
    """For a packed matrix that is no wider than the packed `total`."""
    count, columns = matrix.values.shape
    launch(
        device,
        matrix_kernels.add_column_sums,
        blocks(columns, _TALL.columns),
        _TALL,
        *(device.pointer(total), device.pointer(matrix.values), columns),
        *(packed(device, matrix.units, count), count, columns),
    )
