"""Checks and conversions of tensor arguments, and the one way in which the host reads a tensor."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddle_tp._paddle.modes import (
    device_type,
    dtype_name,
    has_data,
    in_static_graph,
    is_tensor,
    without_amp,
)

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
    """`x != 0`, which in Paddle is false for all that is below 1e-8."""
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


def to_host(x: Tensor, dtype: str | None = None) -> np.ndarray:
    """A copy of the values, in C order. Every read of a tensor by the host goes through here.

    `Tensor.numpy()`, and with it `tolist()`, `float()` and `bool()`, copies all of the allocation
    that a view looks into, and does not wait for work on a stream other than the default one.
    Without a `dtype` the array has the tensor's own; NumPy lacks bfloat16, which comes as uint16.
    """
    is_copy = device_type(x) != "cpu" and 0 not in x.shape
    values = host_view(to_device(x, "cpu") if is_copy else x)
    if dtype is not None and dtype_name(x) == "bfloat16":  # the upper half of a float32
        values = np.asarray(np.left_shift(values, 16, dtype=np.uint32)).view(np.float32)
    return values.astype(dtype or values.dtype, "C", copy=not is_copy)


def to_host_together(tensors: Sequence[Tensor | None]) -> list[Any]:
    """`to_host` of each, as int64, float32 or float64, for the price of one wait for the device."""
    arrays: list[Any] = []
    away: list[tuple[Tensor, np.ndarray]] = []
    for x in tensors:
        if x is None:
            arrays.append(None)
            continue
        dtype = "int64" if dtype_name(x) in INTEGERS else sum_dtype(dtype_name(x))
        if 0 in x.shape or device_type(x) == "cpu":
            arrays.append(to_host(x, dtype))
            continue
        arrays.append(np.empty(x.shape, dtype))
        with without_amp():
            away.append((cast(x.detach(), dtype).reshape([-1]).contiguous(), arrays[-1]))
    flag = "FLAGS_use_stride_kernel"  # without it Paddle has no views
    if len(away) < 2 or not paddle.get_flags(flag)[flag]:
        for x, array in away:
            array.reshape(-1)[:] = to_host(x)
        return arrays
    with without_amp():  # a view in another dtype misplaces a slice's start, hence the clone
        words = to_host(paddle.concat([x.clone().view("int32") for x, _ in away]))
    for _, array in away:
        own = array.reshape(-1).view(np.int32)
        own[:], words = words[: own.size], words[own.size :]
    return arrays


def host_view(x: Tensor) -> np.ndarray:
    """The memory of a tensor that lies on the host, with no copy. bfloat16 shows as uint16."""
    name, shape = dtype_name(x), tuple(x.shape)
    dtype = np.dtype("int8" if name.startswith("float8") else name.replace("bfloat16", "uint16"))
    if 0 in shape:
        return np.zeros(shape, dtype)
    if not has_data(x):
        raise ValueError(f"{x.name} holds no data: it is lazily initialised, or was released.")
    layout = {
        "version": 3,
        "data": (x.data_ptr(), False),
        "typestr": dtype.str,
        "shape": shape,
        "strides": None if x.is_contiguous() else tuple(n * dtype.itemsize for n in x.strides),
    }
    return np.asarray(SimpleNamespace(tensor=x, __array_interface__=layout))


def to_device(x: Tensor, device: str) -> Tensor:
    """`x` itself if it lies on `device`, and otherwise a copy there, without a gradient."""
    if (source := device_name(x)) == device or 0 in x.shape:
        return x
    x = x.detach().contiguous()
    if source != "cpu":
        paddle.device.current_stream(source).synchronize()
    return x.cpu() if device == "cpu" else x.to(device)


def on_device(device: str) -> AbstractContextManager[None]:
    """Inside, new tensors are made on `device`."""
    return nullcontext() if device == paddle.get_device() else _switched_to(device)


@contextmanager
def _switched_to(device: str) -> Iterator[None]:
    before = paddle.get_device()
    paddle.set_device(device)
    try:
        yield
    finally:
        paddle.set_device(before)


def device_name(x: Tensor) -> str:
    """Where it lies, as `paddle.get_device()` would say it: "cpu", "gpu:1" and so on."""
    return "cpu" if device_type(x) == "cpu" else str(x.place).removeprefix("Place(")[:-1]
