"""Checks and conversions of tensor arguments."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddle_tp._paddle.modes import device_type, dtype_name, has_data, in_static_graph, is_tensor

HALVES = ("float16", "bfloat16")
FLOATS = ("float32", "float64", *HALVES)
INTEGERS = ("int64", "int32", "int16", "int8", "uint8")
_CAST_BLOCK = 2**20  # numbers at a time, so that a weight's gradient needs no second wide copy


def check_tensor(name: str, value: Any, dtypes: Sequence[str], ndim: int | None = None) -> None:
    if not is_tensor(value):
        raise TypeError(f"{name} must be a paddle.Tensor, got {type(value).__name__}.")
    if dtype_name(value) not in dtypes:
        raise TypeError(f"{name} is {dtype_name(value)}; it must be one of {', '.join(dtypes)}.")
    if ndim is not None and len(value.shape) != ndim:
        raise ValueError(f"{name} must be {ndim}-D, got shape {list(value.shape)}.")
    if in_static_graph():
        return
    if value.is_dist() or not value.is_dense():
        raise TypeError(f"{name} must be a plain dense tensor, not a sparse or auto-parallel one.")
    if 0 not in value.shape and not has_data(value):
        raise ValueError(f"{name} holds no data: it is lazily initialised, or was released.")


def sum_dtype(dtype: str) -> str:
    """The dtype in which values of `dtype` are added up: float32, or float64 for float64."""
    return "float64" if dtype == "float64" else "float32"


def cast(x: Tensor, dtype: str) -> Tensor:
    if dtype_name(x) == dtype:
        return x
    if not _is_miscast(x, dtype) or in_static_graph() or 0 in x.shape:
        return x.astype(dtype)
    if paddle.is_grad_enabled() and not x.stop_gradient:  # an activation is never that small
        return x.astype(dtype)
    if math.prod(x.shape) <= _CAST_BLOCK:
        return castable(x, dtype).astype(dtype)
    flat, result = x.reshape([-1]), paddle.empty([math.prod(x.shape)], dtype)
    for start in range(0, flat.shape[0], _CAST_BLOCK):
        result[start : start + _CAST_BLOCK] = cast(flat[start : start + _CAST_BLOCK], dtype)
    return result.reshape(x.shape)


def castable(gradient: Tensor, dtype: str) -> Tensor:
    """With 0 for the numbers that a cast to `dtype` should make 0, but does not.

    On a CPU, Paddle's cast to float16 multiplies numbers between 2**-89 and 2**-77 by 2**64. The
    tail of a softmax has such numbers.
    """
    if not _is_miscast(gradient, dtype):
        return gradient
    return paddle.nn.functional.hardshrink(computable(gradient), 2**-26)


def _is_miscast(x: Tensor, dtype: str) -> bool:
    wider = dtype_name(x) in FLOATS and dtype_name(x) != dtype
    return dtype == "float16" and wider and device_type(x) == "cpu"


def computable(x: Tensor) -> Tensor:
    """`x` in a dtype that its device has arithmetic for: CPUs have none for half precision."""
    return x.astype("float32") if dtype_name(x) in HALVES and device_type(x) == "cpu" else x


def is_nonzero(x: Tensor) -> Tensor:
    """`x != 0`, which in Paddle 3.0 is false for all that is below 1e-8."""
    return ~(x.abs() <= 0)


def contiguous(x: Tensor) -> Tensor:
    return x if in_static_graph() else x.contiguous()


def narrow(x: Tensor, axis: int, start: int, stop: int) -> Tensor:
    """`x[start:stop]` along `axis`. Paddle's own slice misbehaves when the result is empty."""
    if start == 0 and stop == x.shape[axis]:
        return x
    if not in_static_graph() and (start == stop or 0 in x.shape):
        return paddle.zeros(resized(x.shape, axis, stop - start), x.dtype)
    return paddle.slice(x, [axis], [start], [stop])


def pad(x: Tensor, axis: int, size: int | Tensor) -> Tensor:
    """`x` with zeros appended along `axis`, up to `size`."""
    if not is_tensor(size) and x.shape[axis] == size:
        return x
    shape = shape_of(x)
    shape[axis] = size - shape[axis]
    return join([x, paddle.zeros(shape, x.dtype)], axis)


def shape_of(x: Tensor) -> list[Any]:
    """Its sizes, of which those that a static graph does not know are scalar tensors."""
    return [paddle.shape(x)[i].astype("int64") if n < 0 else n for i, n in enumerate(x.shape)]


def after(x: Tensor, previous: Tensor) -> Tensor:
    """`x`, but a static graph's executor gets it only once `previous` is ready."""
    return x.reshape([paddle.numel(previous) * 0 - 1]).reshape(shape_of(x))


def join(parts: Sequence[Tensor], axis: int) -> Tensor:
    """`concat` that takes empty parts."""
    filled = [part for part in parts if 0 not in part.shape]
    if not filled:
        size = sum(part.shape[axis] for part in parts)
        return paddle.zeros(resized(parts[0].shape, axis, size), parts[0].dtype)
    return paddle.concat(filled, axis)


def resized(shape: Sequence[int], axis: int, size: int) -> list[int]:
    return [size if i == axis else n for i, n in enumerate(shape)]


def to_host(x: Tensor, dtype: str) -> np.ndarray:
    if 0 in x.shape:
        return np.zeros(x.shape, dtype)
    x = x.detach()
    return np.asarray((x.astype("float32") if dtype_name(x) in HALVES else x).numpy(), dtype)
