"""Starts a Triton kernel on the framework's device and stream, and picks its tile.

Left alone, Triton takes torch's current stream, or without torch the default one. Neither is
Paddle's, so the kernel would race with the matmuls around it.
"""

from typing import Any, NamedTuple

from paddle_tp.kernels.cuda.device import Device, Pointer, Stream
from paddle_tp.kernels.cuda.driver import launching_on
from paddle_tp.kernels.interface import Array


class Tile(NamedTuple):
    """What one program holds at a time."""

    rows: int
    columns: int
    warps: int = 8


# There are only a few, so that new shapes compile nothing new.
WIDE, NARROW = Tile(1, 4096), Tile(16, 256)
# For a kernel that reads a row twice. 1,024 threads fill a multiprocessor's registers, so each
# works on one row at a time, and the rows in flight fit an H100's L2 up to a width near 150,000.
LONG = Tile(1, 16384, 32)


def tile_for(columns: int) -> Tile:
    return WIDE if columns > WIDE.columns // 2 else NARROW


def blocks(size: int, block: int) -> int:
    return -(-size // block)


def packed(
    device: Device, array: Array | None, *shape: int, dtype: str = "float32"
) -> Pointer | None:
    """A packed array of this shape. Nothing on the GPU checks bounds or types, so this does."""
    if array is None:
        return None
    pointer = device.pointer(array)
    if tuple(array.shape) != shape or pointer.dtype != dtype:
        raise ValueError(
            f"A CUDA kernel needs {dtype} of shape {list(shape)}, and got {pointer.dtype} of "
            f"shape {list(array.shape)}."
        )
    if pointer.strides == (*shape[1:], 1):
        return pointer
    return device.pointer(device.contiguous(array))


def launch(device: Device, kernel: Any, programs: int, tile: Tile, *arguments: Any) -> None:
    """`arguments` are the kernel's, in order, but for the last two: the tile's rows and columns."""
    if programs:
        enqueue(device.stream(), kernel, programs, tile.warps, (*arguments, *tile[:2]))


def enqueue(
    stream: Stream, kernel: Any, programs: int, warps: int, arguments: tuple[Any, ...]
) -> Any:
    """Returns the compiled kernel."""
    with launching_on(stream):
        # Two passes over a row must round each score alike, so the compiler may not fuse.
        return kernel[(programs,)](*arguments, num_warps=warps, enable_fp_fusion=False)
