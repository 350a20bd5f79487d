"""Starts a Triton kernel on a given device and stream.

`kernel[grid](...)` would take torch's current stream, or without torch the default one. Neither
is Paddle's, so the kernel would race with the matmuls around it.
"""

from typing import Any

from paddle_tp.kernels.cuda.device import Device, Pointer, Stream
from paddle_tp.kernels.cuda.driver import active_driver
from paddle_tp.kernels.interface import Array

# Two passes over a row must round each score alike, so the compiler may not fuse on its own.
OPTIONS = {"num_warps": 8, "enable_fp_fusion": False}
# A program's tile, as (rows, columns). There are only two, so new shapes compile nothing new.
WIDE, NARROW = (1, 4096), (16, 256)


def tile_for(columns: int) -> tuple[int, int]:
    return WIDE if columns > WIDE[1] // 2 else NARROW


def blocks(size: int, block: int) -> int:
    return -(-size // block)


def vector(
    device: Device, array: Array | None, size: int, dtype: str = "float32"
) -> Pointer | None:
    """`size` packed numbers. Nothing on the GPU checks bounds or types, so this does."""
    if array is None:
        return None
    pointer = device.pointer(array)
    if tuple(array.shape) != (size,) or pointer.dtype != dtype:
        raise ValueError(
            f"A CUDA kernel needs {dtype} of shape [{size}], and got {pointer.dtype} of shape "
            f"{list(array.shape)}."
        )
    return pointer if pointer.strides == (1,) else device.pointer(device.contiguous(array))


def launch(device: Device, kernel: Any, programs: int, *arguments: Any) -> None:
    """`arguments` are all of the kernel's, in order, its compile-time constants included."""
    if programs:
        enqueue(device.stream(), kernel, programs, arguments)


def enqueue(stream: Stream, kernel: Any, programs: int, arguments: tuple[Any, ...]) -> None:
    driver = active_driver()
    previous = driver.get_current_device()
    if previous != stream.device:  # Triton compiles for, and loads onto, the thread's device
        driver.set_current_device(stream.device)
    try:
        grid = (programs, 1, 1)
        compiled = kernel.run(*arguments, grid=grid, warmup=True, **OPTIONS)
        compiled[grid](*arguments, stream=stream.handle)
    finally:
        if previous != stream.device:
            driver.set_current_device(previous)
