"""Comparing results with float64 references that share no code with the package."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddle_tp import nn
from paddle_tp._paddle.modes import device_type, is_tensor
from paddle_tp._paddle.tensors import sum_dtype, to_host

Errors = dict[str, float]  # relative, in the Frobenius norm, by the name of the quantity

_TOLERANCE = {"float64": 1e-10, "float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}


def tolerance(dtype: str) -> float:
    """An accelerator may multiply float32 as TF32, which rounds as float16 does."""
    return _TOLERANCE["float16" if dtype == "float32" and device_type() != "cpu" else dtype]


def compare(got: Mapping[str, Any], expected: Mapping[str, Any], prefix: str = "") -> Errors:
    """Of each expected tensor, array or number. A wrong shape or a NaN is an infinite error."""
    errors = {}
    for name, value in expected.items():
        ours, right = host(got[name]), host(value)
        error = math.inf
        if ours.shape == right.shape and np.isfinite(ours).all():
            error = float(np.linalg.norm(ours - right) / (np.linalg.norm(right) or 1))
        errors[prefix + name] = error if math.isfinite(error) else math.inf
    return errors


def dense_gradients(model: paddle.nn.Layer) -> dict[str, np.ndarray]:
    """`dense_state_dict` gathers them while they stand in the place of the weights."""
    weights = [(p, p.detach().clone()) for p in model.parameters() if not p.stop_gradient]
    for parameter, _ in weights:
        parameter.set_value(parameter.grad)
    gradients = {f"{name} gradient": host(x) for name, x in nn.dense_state_dict(model).items()}
    for parameter, weight in weights:
        parameter.set_value(weight)
    return gradients


def host(value: Any) -> np.ndarray:
    return to_host(value, "float64") if is_tensor(value) else np.asarray(value, "float64")


def leaf(values: np.ndarray, dtype: str) -> Tensor:
    """A tensor on the current device that needs a gradient."""
    x = paddle.to_tensor(np.array(values, sum_dtype(dtype), order="C")).astype(dtype)
    x.stop_gradient = False
    return x


def rounded(values: np.ndarray, dtype: str) -> np.ndarray:
    """So that the reference starts from the very numbers that `dtype` holds."""
    return host(leaf(values, dtype))


@contextmanager
def defaults(dtype: str, device: str | None = None) -> Iterator[None]:
    """Build Layers in `dtype`, and on `device` if there is one."""
    before = paddle.get_default_dtype(), paddle.get_device()
    paddle.set_default_dtype(dtype)
    paddle.set_device(device or before[1])
    try:
        yield
    finally:
        paddle.set_default_dtype(before[0])
        paddle.set_device(before[1])
