"""Keeps the gradient matmuls inside float16's range, without asking the host.

A logit's gradient is near 1 / (tokens * vocabulary), which float16 rounds to 0, and one fixed
scale would overflow somewhere else. So each row of G is stored in a unit of its own, chosen by
the gradient pass such that

    sum(|G[i]|) * max(|W|, 1) / unit[i] < 2**15

That bounds every entry of G and every partial sum of G W', so dX cannot overflow either. It gets
its unit back in float32.

dW sums over rows, so there the units move onto X, which is then put into one unit for the whole
chunk. Paddle's accumulating matmul takes no factor: the float32 sum is kept in the latest chunk's
unit, until the kernel that hands it over. Units are powers of two, so none of this rounds.

bfloat16 has float32's range, and needs none of it.
"""

from paddle_tp.kernels.cuda import matrices, matrix_kernels
from paddle_tp.kernels.cuda.device import Device
from paddle_tp.kernels.cuda.launch import Tile, blocks, launch, tile_for
from paddle_tp.kernels.cuda.matrices import Scaled
from paddle_tp.kernels.interface import Array


def row_peaks(device: Device, matrix: Array) -> Array:
    """max(|row|) for each row of a packed matrix, in float32."""
    count, columns = matrix.shape
    peaks, tile = device.empty((count,), "float32"), tile_for(columns)
    arguments = device.pointer(matrix), columns, count, columns, device.pointer(peaks)
    launch(device, matrix_kernels.row_peaks, blocks(count, tile.rows), tile, *arguments)
    return peaks


def largest(device: Device, values: Array) -> Array:
    """[n] -> [1]."""
    return device.xp.amax(values[None], 1)


def in_common_unit(device: Device, x: Array, units: Array) -> tuple[Array, Array, Array]:
    """`units[:, None] * x` in a unit that takes its peak near 2**15; that unit; and 1 / unit."""
    peak = largest(device, row_peaks(device, x) * units)
    unit, inverse = device.empty((1,), "float32"), device.empty((1,), "float32")
    pointers = map(device.pointer, (peak, unit, inverse))
    launch(device, matrix_kernels.common_unit, 1, Tile(1, 1, 1), *pointers)
    scaled = device.empty(tuple(x.shape), "float16")
    return matrices.copy(device, Scaled(x, units * inverse), scaled), unit, inverse
