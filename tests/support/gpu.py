"""The CUDA back end in Triton's interpreter, with stand-ins for Paddle's GPU-only calls."""

import runpy
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import paddle
import torch

from paddle_tp._paddle.modes import dtype_name
from paddle_tp.kernels import select
from paddle_tp.kernels.cuda import availability, paddle_backend
from support import cases, reference
from support.cases import (
    NAMES,
    TOLERANCE,
    numbers,
    rounded,
    tensor,
)

interpreting = runpy.run_path(str(Path(__file__).parents[1] / "cuda/interpreted.py"))[
    "interpreting"
]
PaddleDevice = paddle_backend.PaddleDevice
REAL_STREAM = PaddleDevice.stream


def matmul(x, y, transpose_y=False):
    assert x.dtype == y.dtype and x.is_contiguous() and y.is_contiguous()
    product = numbers(x).astype(float) @ (numbers(y).T if transpose_y else numbers(y))
    dtype = dtype_name(x)
    return tensor(rounded(product, dtype), dtype)


def fused_linear_param_grad_add(x, dout, dweight, dbias, multi_precision, has_bias):
    assert x.dtype == dout.dtype and x.shape[0] == dout.shape[0]
    assert dweight.dtype == paddle.float32 and list(dweight.shape) == [x.shape[1], dout.shape[1]]
    assert all(t.is_contiguous() for t in (x, dout, dweight))
    assert (dbias, multi_precision, has_bias) == (None, True, False)
    dweight.add_(tensor(numbers(x).T.astype(float) @ numbers(dout)))
    return dweight.detach(), None


def poisoned(shape, dtype):
    return paddle.full(shape, np.nan, "float32").astype(dtype)


class PaddleWithGpu:
    """The `paddle` that the adapter sees."""

    matmul, empty = staticmethod(matmul), staticmethod(poisoned)

    def __getattr__(self, name):
        return getattr(paddle, name)


@contextmanager
def pretended_gpu(monkeypatch):
    """A process that has not tried the CUDA back end yet."""
    monkeypatch.setattr(paddle_backend, "paddle", PaddleWithGpu())
    monkeypatch.setattr(PaddleDevice, "stream", lambda self: None)
    monkeypatch.setattr(
        paddle._C_ops, "fused_linear_param_grad_add", fused_linear_param_grad_add, raising=False
    )
    monkeypatch.setattr(paddle.device.cuda, "get_device_capability", lambda: (9, 0))
    monkeypatch.setattr(availability, "is_current_nvidia_gpu", lambda device: True)
    monkeypatch.setattr(select, "NAMES", ("cuda", "portable"))
    try_out = availability._try_out
    try_out.cache_clear()
    with interpreting():
        yield
    try_out.cache_clear()


@contextmanager
def cuda_backend(monkeypatch):
    """Half-precision heads are held against float64 on the numbers that a GPU stores."""
    monkeypatch.setattr(availability, "failure", lambda dtype: None)
    compare, assert_close = cases.Case.compare, cases.assert_close

    def stored(x, dtype):
        return x + (torch.tensor(rounded(x.detach().numpy(), dtype)) - x.detach())

    def scores(case, dense):
        hidden, weight, bias = dense
        raw = stored(hidden @ stored(weight, case.dtype), case.dtype)
        transform = case.options.get("softcap"), case.options.get("temperature", 1.0)
        return reference.scores(raw, torch.eye(raw.shape[-1]).double(), bias, *transform)

    def compare_in_the_matmuls_dtype(case, *args, **kwargs):
        """A float32 weight's gradient, too, comes from a matmul in the activations' dtype."""

        def close(actual, expected, tolerance, what, floor):
            least = TOLERANCE[case.dtype] if what in NAMES else 0
            assert_close(actual, expected, max(tolerance, least), what, floor)

        with monkeypatch.context() as patch:
            patch.setattr(cases, "assert_close", close)
            compare(case, *args, **kwargs)

    monkeypatch.setattr(cases.Case, "scores", scores)
    monkeypatch.setattr(cases.Case, "compare", compare_in_the_matmuls_dtype)
    with pretended_gpu(monkeypatch):
        yield
