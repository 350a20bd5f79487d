"""Copies and column sums of matrices on the GPU."""

from dataclasses import dataclass

from paddle_tp.kernels.cuda import matrix_kernels
from paddle_tp.kernels.cuda.device import Device
from paddle_tp.kernels.cuda.launch import NARROW, blocks, launch, vector
from paddle_tp.kernels.interface import Array

_TALL = (32, 128)


@dataclass(frozen=True)
class Scaled:
    """The matrix `units[:, None] * values`. There is a unit a row, one for all, or none."""

    values: Array
    units: Array | None = None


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
) -> Array:
    """target[to_rows] = source[from_rows], but with zeros outside the first `keep` entries.

    Any strides and float dtypes will do, and the source may be the target. Returns the target.
    """
    count, columns = (source.values if from_rows is None else target).shape
    origin, place = device.pointer(source.values), device.pointer(target)
    each = source.units is not None and source.units.shape[0] != 1
    launch(
        device,
        matrix_kernels.copy,
        blocks(count, NARROW[0]) * blocks(columns, NARROW[1]),
        *(origin, origin.strides, vector(device, from_rows, count, "int64")),
        *(place, place.strides, vector(device, to_rows, count, "int64")),
        *(vector(device, source.units, count if each else 1), int(each)),
        *(*(keep or (count, columns)), count, columns, *NARROW),
    )
    return target


def add_column_sums(device: Device, total: Array, matrix: Scaled) -> None:
    """For a packed matrix that is no wider than the packed `total`."""
    count, columns = matrix.values.shape
    launch(
        device,
        matrix_kernels.add_column_sums,
        blocks(columns, _TALL[1]),
        *(device.pointer(total), device.pointer(matrix.values), columns),
        *(vector(device, matrix.units, count), count, columns, *_TALL),
    )
