"""Counts a CUDA step's launches, blocking copies and bytes moved outside its matmuls. No GPU.

It runs the real `linear_cross_entropy` and its backward pass on Paddle's CPU tensors, which are
never written and so take no memory, and records what the CUDA back end would have launched.
"""

import argparse
import contextlib
import math
import resource
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np
import paddle
from paddle import Tensor, profiler

import paddle_tp as tp
from paddle_tp._paddle import tensors
from paddle_tp.head import prepare
from paddle_tp.kernels.cuda import availability, launch, matrix_kernels, paddle_backend
from paddle_tp.kernels.cuda.device import Pointer, Stream

SHAPES = [(8192, 4096, 128256), (8192, 2304, 256000), (8192, 896, 151936), (32768, 4096, 128256)]
HOST_READS = ("numpy", "item", "tolist", "cpu", "__array__", "__bool__", "__float__", "__int__")
NO_LAUNCH = ("empty", "slice", "reshape", "squeeze", "unsqueeze", "transpose", "view_shape")


@dataclass
class Count:
    matmuls: int = 0
    kernels: int = 0  # ours, and fills
    small_ops: int = 0  # Paddle's, on a few numbers a token
    blocking_copies: int = 0
    row_bytes: int = 0
    other_bytes: int = 0

    @property
    def gigabytes(self) -> float:
        return (self.row_bytes + self.other_bytes) / 1e9


def extent(argument: Any) -> int:
    """The bytes of the arrays in it. A kernel that reads a row twice is charged for it once."""
    if isinstance(argument, tuple):
        return sum(map(extent, argument))
    if not isinstance(argument, Pointer):
        return 0
    return math.prod(argument.owner.shape) * argument.owner.element_size()


class CountingDevice(paddle_backend.PaddleDevice):
    def __init__(self, count: Count) -> None:
        self.count, self.to_tensor = count, paddle.to_tensor

    def stream(self) -> Stream:
        return Stream(0, 0, (9, 0))

    def upload(self, values: np.ndarray) -> Tensor:
        self.count.other_bytes += values.nbytes
        return self.to_tensor(values)

    def zeros(self, shape: tuple[int, ...], dtype: str = "float32") -> Tensor:
        array = self.empty(shape, dtype)
        self.count.kernels += 1
        self.count.other_bytes += extent(self.pointer(array))
        return array

    def matmul(self, a: Tensor, b: Tensor, transpose_b: bool) -> Tensor:
        self.count.matmuls += 1
        return paddle.empty([a.shape[0], b.shape[0 if transpose_b else 1]], a.dtype)

    def accumulate(self, total: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
        self.count.matmuls += 1
        return self.empty((a.shape[1], b.shape[1]), "float32") if total is None else total

    def enqueue(self, stream: Stream, kernel: Any, _: int, __: int, arguments: tuple) -> None:
        self.count.kernels += 1
        if kernel is not matrix_kernels.copy:
            self.count.row_bytes += extent(arguments)
            return
        given = dict(zip(kernel.arg_names, arguments, strict=True))
        read, written = (given[name].owner.element_size() for name in ("source", "target"))
        each = read + written * (2 if given["ADD"] else 1)
        self.count.other_bytes += given["count"] * given["columns"] * each


@contextlib.contextmanager
def counting() -> Iterator[Count]:
    count = Count()
    device, depth = CountingDevice(count), 0

    def blocking(function: Callable[..., Any]) -> Callable[..., Any]:
        def counted(*args: Any, **kwargs: Any) -> Any:
            nonlocal depth
            count.blocking_copies += depth == 0  # one of these may call another
            depth += 1
            try:
                return function(*args, **kwargs)
            finally:
                depth -= 1

        return counted

    replacements = [
        (availability, "mismatch", lambda dtype, place: None),
        (availability, "failure", lambda dtype: None),
        (paddle_backend, "PaddleDevice", lambda: device),
        (launch, "enqueue", device.enqueue),
        (paddle, "to_tensor", blocking(paddle.to_tensor)),
        # `to_host` takes a view of a CPU's tensor where it would copy a GPU's.
        (tensors, "host_view", blocking(tensors.host_view)),
        (prepare, "to_host_together", blocking(prepare.to_host_together)),
        *((Tensor, name, blocking(getattr(Tensor, name))) for name in HOST_READS),
    ]
    trace = profiler.Profiler(targets=[profiler.ProfilerTarget.CPU], on_trace_ready=lambda _: None)
    with contextlib.ExitStack() as stack:
        for replacement in replacements:
            stack.enter_context(mock.patch.object(*replacement))
        with trace:
            yield count
    count.small_ops = sum(map(launches, trace.profiler_result.get_data().values()))


def launches(event: Any) -> int:
    """Of Paddle's own kernels, in this part of a profile."""
    name = event.name.split()[0]
    own = event.type == profiler.TracerEventType.DygraphKernelLaunch and name not in NO_LAUNCH
    return own + sum(map(launches, event.children_node))


def count_step(tokens: int, size: int, vocab: int, main_grad: bool = False) -> Count:
    """A mean cross entropy in bfloat16 on one rank, forward and backward."""
    hidden = paddle.empty([tokens, size], "bfloat16")
    hidden.stop_gradient = False
    weight = paddle.nn.Parameter(paddle.empty([size, vocab], "bfloat16"))
    if main_grad:
        weight.main_grad = paddle.empty([size, vocab], "float32")
    labels = paddle.arange(tokens) % vocab
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with counting() as count:
        tp.linear_cross_entropy(hidden, weight, labels, backend="cuda").backward()
    if (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024 > 2**26:
        raise RuntimeError("One of Paddle's ops wrote a large array, which this count leaves out.")
    return count


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(
        "| N, H, V | Matmuls | Kernels | Small ops | Blocking copies | Row kernel, GB "
        "| All, GB | With `main_grad`, GB |\n" + "|---" * 8 + "|"
    )
    for shape in SHAPES:
        count, added = count_step(*shape), count_step(*shape, main_grad=True)
        print(
            f"| {', '.join(map(str, shape))} | {count.matmuls} | {count.kernels} "
            f"| {count.small_ops} | {count.blocking_copies} | {count.row_bytes / 1e9:.2f} "
            f"| {count.gigabytes:.2f} | {added.gigabytes:.2f} |"
        )


if __name__ == "__main__":
    main()
