"""The CUDA back end in Triton's interpreter, with stand-ins for Paddle's GPU-only calls."""

import runpy
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import paddle
import torch

from paddle_tp._paddle.modes import dtype_name
from paddle_tp._paddle.tensors import sum_dtype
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


# What the GPU kernels of matmul and fused_linear_param_grad_add register, less complex and 8-bit.
REGISTERED = ("float32", "float64", "float16", "bfloat16")


def operands(x, y):
    """Paddle would copy a strided operand first. The back end promises not to need that."""
    assert dtype_name(x) == dtype_name(y) and dtype_name(x) in REGISTERED
    assert x.ndim == y.ndim == 2 and x.is_contiguous() and y.is_contiguous()
    assert 0 not in x.shape + y.shape
    return numbers(x).astype(float), numbers(y).astype(float)


def matmul(x, y, transpose_y=False):
    """paddle/phi/kernels/gpu/matmul_kernel.cu: the result has the operands' dtype."""
    (a, b), dtype = operands(x, y), dtype_name(x)
    return tensor(rounded(a @ (b.T if transpose_y else b), dtype), dtype)


def fused_linear_param_grad_add(x, dout, dweight, dbias, multi_precision, has_bias):
    """paddle/phi/kernels/fusion/gpu/fused_linear_param_grad_add_kernel.cu, with the checks of
    FusedLinearParamGradAddInferMeta in paddle/phi/infermeta/multiary.cc. The bias is left out.
    """
    assert (dbias, has_bias) == (None, False)
    a, b = operands(x, dout)
    dtype = sum_dtype(dtype_name(x)) if multi_precision else dtype_name(x)
    product = tensor(a.T @ b, dtype)
    if dweight is None:
        return product, None
    assert dtype_name(dweight) == dtype and dweight.shape == product.shape
    assert dweight.is_contiguous()
    return dweight.add_(product).detach(), None


def poisoned(shape, dtype):
    """New memory holds anything."""
    return paddle.full(shape, np.nan, "float32").astype(dtype)


class Pinned:
    """A tensor on `CUDAPinnedPlace`, which no kernel may read.

    `cuda` follows python/paddle/base/dygraph/tensor_patch_methods.py, and `tensor_method__copy_to`
    in paddle/fluid/pybind/eager_method.cc, which holds the source until the copy has run.
    """

    def __init__(self, values):
        assert isinstance(values, np.ndarray) and values.size
        self.copy = paddle.to_tensor(values)

    def cuda(self, *, blocking):
        assert not blocking
        return self.copy


class PaddleWithGpu:
    """The `paddle` that the adapter sees."""

    matmul, empty = staticmethod(matmul), staticmethod(poisoned)

    class CUDAPinnedPlace:
        pass

    def to_tensor(self, values, place):
        assert isinstance(place, self.CUDAPinnedPlace)
        return Pinned(values)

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
    monkeypatch.setattr(paddle.device.cuda, "get_device_capability", lambda device=None: (9, 0))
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
