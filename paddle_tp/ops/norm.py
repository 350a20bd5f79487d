"""Norms over the last axis, for tokens that may be split among ranks."""

import math
from collections.abc import Callable
from functools import partial

import paddle
from paddle import Tensor

from paddle_tp import _checks
from paddle_tp._paddle.autograd import Gradients, custom_gradient
from paddle_tp._paddle.gpu import fused_rms_norm, fused_rms_norm_grad, has_fused_rms_norm
from paddle_tp._paddle.groups import Group
from paddle_tp._paddle.modes import (
    device_type,
    dtype_name,
    entry_point,
    in_static_graph,
    without_amp,
)
from paddle_tp._paddle.tensors import FLOATS, cast, check_tensor, computable, narrow, pad, sum_dtype
from paddle_tp.comm.collectives import replicated
from paddle_tp.comm.groups import check_group
from paddle_tp.ops.matmul import check_dtypes, widen

_LEAST_EPSILON = 1e-30  # a padding row of zeros must not put NaN into the weight's gradient


@entry_point
def layer_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    group: Group | None,
    *,
    epsilon: float = 1e-5,
) -> Tensor:
    """`(x - mean) / sqrt(variance + epsilon) * weight + bias` over the last axis.

    It is Paddle's fused kernel. Nothing is sent forward, and backward makes one small all-reduce
    for each parameter, so there is no sequence-parallel hook to register.

    Args:
        x: [..., H], this rank's tokens. They may be split along any axis but the last.
        weight: [H], the same on every rank, or None.
        bias: [H], the same on every rank, or None.
        group: The ranks among which the tokens are split, or None.
        epsilon: Added to the variance.

    Returns:
        [..., H] in x's dtype. The statistics are float32, or float64 for float64.
    """
    check_norm(x, epsilon, weight=weight, bias=bias)
    with without_amp():
        # The kernel takes float32 parameters under half-precision activations.
        dtype, groups = sum_dtype(dtype_name(x)), [check_group(group)]
        weight, bias = (p if p is None else replicated(p, groups, dtype) for p in (weight, bias))
        # Where the weight's gradient is not asked for, Paddle leaves the weight out of the input's
        # gradient: always on a CPU, and on a GPU if there is exactly one row.
        on_cpu = device_type(x) == "cpu"
        rows, restore = never_empty(computable(x), groups[0], 1 if on_cpu else 2)
        normalise = partial(
            paddle.nn.functional.layer_norm,
            rows,
            [x.shape[-1]],
            epsilon=max(epsilon, _LEAST_EPSILON),
        )
        y = affine(normalise(), weight, bias) if on_cpu else normalise(weight, bias)
        return cast(restore(y), dtype_name(x))


@entry_point
def rms_norm(x: Tensor, weight: Tensor, group: Group | None, *, epsilon: float = 1e-6) -> Tensor:
    """`x / sqrt(mean(x**2) + epsilon) * weight` over the last axis.

    It is Paddle's fused kernel on a GPU whose Paddle has one. Nothing is sent forward, and
    backward makes one small all-reduce.

    Args:
        x: [..., H], this rank's tokens. They may be split along any axis but the last.
        weight: [H], the same on every rank.
        group: The ranks among which the tokens are split, or None.
        epsilon: Added to the mean square.

    Returns:
        [..., H] in x's dtype. The statistics are float32, or float64 for float64.
    """
    check_tensor("weight", weight, FLOATS, ndim=1)
    check_norm(x, epsilon, weight=weight)
    dtype, groups = dtype_name(x), [check_group(group)]
    with without_amp():
        if has_fused_rms_norm(x):
            weight = replicated(weight, groups, "float32" if dtype == "float16" else dtype)
            return _on_fused_kernels(x, weight, epsilon)
        y = widen(x)
        y = y * paddle.rsqrt(y.square().mean(-1, keepdim=True) + epsilon)
        return cast(y * replicated(weight, groups, dtype_name(y)), dtype)


def _on_fused_kernels(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """The RMS norm in the weight's dtype. It saves x as it came, and one number for each row."""
    shape, dtype, inverse = list(x.shape), dtype_name(x), []

    def matrix(y: Tensor, weight: Tensor) -> Tensor:
        return cast(y, dtype_name(weight)).contiguous().reshape([-1, shape[-1]])

    def forward(x: Tensor, weight: Tensor) -> Tensor:
        if 0 in shape:
            return paddle.zeros(shape, dtype)
        y, of_rows = fused_rms_norm(matrix(x, weight), weight, epsilon)
        inverse.append(of_rows)
        return cast(y, dtype).reshape(shape)

    def backward(dy: Tensor, x: Tensor, weight: Tensor) -> Gradients:
        if 0 in shape:
            return [paddle.zeros(shape, dtype), paddle.zeros_like(weight)]
        of_x, of_weight = fused_rms_norm_grad(
            matrix(x, weight), weight, inverse.pop(), matrix(dy, weight), epsilon
        )
        return [of_x.reshape(shape), of_weight]

    return custom_gradient(forward, backward, [x, weight], save_inputs=True)


def never_empty(
    x: Tensor, group: Group | None, least: int = 1
) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """`x`, or if it has fewer than `least` rows, a matrix of as many. Also returns the way back.

    Some kernels need rows, and a rank's slice may have none. Such a rank cannot just skip the
    kernel: backward orders its collectives by the shape of the graph, so every rank must build
    the same one, or their gradients would be mixed up.
    """
    shape = list(x.shape)
    rows = math.prod(shape[:-1])
    if in_static_graph() or (group is None and rows >= least):
        return x, lambda y: y

    def grow(y: Tensor) -> Tensor:
        if rows >= least:
            return y
        if rows == 0:
            return paddle.zeros([least, shape[-1]], y.dtype)
        return pad(y.reshape([rows, shape[-1]]), 0, least)

    def shrink(y: Tensor) -> Tensor:
        if rows >= least:
            return y
        return narrow(y, 0, 0, rows).reshape(shape) if rows else paddle.zeros(shape, y.dtype)

    grown = custom_gradient(grow, lambda gradient: [shrink(gradient)], [x])
    return grown, lambda y: custom_gradient(shrink, lambda gradient: [grow(gradient)], [y])


def affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def check_norm(x: Tensor, epsilon: float, **vectors: Tensor | None) -> None:
    _checks.number("epsilon", epsilon, 0)
    check_vectors(x, **vectors)


def check_vectors(x: Tensor, **vectors: Tensor | None) -> None:
    """Each has one entry for each of x's features."""
    check_tensor("x", x, FLOATS)
    for name, vector in vectors.items():
        if vector is not None:
            check_tensor(name, vector, FLOATS, ndim=1)
            check_dtypes(("x", x), (name, vector))
            if not len(x.shape) or x.shape[-1] != vector.shape[0]:
                raise ValueError(
                    f"{name} has {vector.shape[0]} entries, but x has shape {list(x.shape)}."
                )
