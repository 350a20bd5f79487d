"""Norms over the last axis, for tokens that may be split among ranks."""

from collections.abc import Callable
from functools import partial

import paddle
from paddle import Tensor
from paddle.incubate.nn import functional as fused

from paddle_tp import _checks
from paddle_tp._paddle.autograd import custom_gradient, needs_gradient
from paddle_tp._paddle.groups import Group
from paddle_tp._paddle.modes import (
    device_type,
    dtype_name,
    entry_point,
    in_static_graph,
    without_amp,
)
from paddle_tp._paddle.tensors import FLOATS, cast, check_tensor, computable, narrow, pad
from paddle_tp.comm.collectives import replicated
from paddle_tp.comm.groups import check_group
from paddle_tp.ops.matmul import check_dtypes, widen


@entry_point
def layer_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    group: Group | None,
    *,
    epsilon: float = 1e-5,
) -> Tensor:
    """Paddle's fused layer norm, with float32 statistics, in x's dtype.

    `group` is the ranks among which the tokens are split, or None. Backward sums the parameters'
    gradients over it, so there is no hook to register.
    """
    check_norm(x, epsilon, weight=weight, bias=bias)
    with without_amp():
        y = computable(x)
        # The kernel takes float32 parameters under half-precision activations.
        dtype, groups = dtype_name(widen(x)), [check_group(group)]
        weight, bias = (p if p is None else replicated(p, groups, dtype) for p in (weight, bias))
        rows, restore = never_empty(y, groups[0])
        normalise = partial(paddle.nn.functional.layer_norm, rows, [x.shape[-1]], epsilon=epsilon)
        if device_type(x) == "cpu" and not needs_gradient(weight):
            # The CPU kernel leaves a frozen weight out of the input's gradient.
            y = affine(normalise(), weight, bias)
        else:
            y = normalise(weight, bias)
        return cast(restore(y), dtype_name(x))


@entry_point
def rms_norm(x: Tensor, weight: Tensor, group: Group | None, *, epsilon: float = 1e-6) -> Tensor:
    """x / sqrt(mean(x**2) + epsilon) * weight, with float32 statistics, in x's dtype.

    It is Paddle's fused kernel on a GPU whose Paddle has one. `group` is as in `layer_norm`.
    """
    check_tensor("weight", weight, FLOATS, ndim=1)
    check_norm(x, epsilon, weight=weight)
    dtype, groups = dtype_name(x), [check_group(group)]
    kernel = getattr(fused, "fused_rms_norm_ext", None) if device_type(x) == "gpu" else None
    with without_amp():
        if kernel is not None and dtype != "float64" and not in_static_graph():
            rows, restore = never_empty(x, groups[0])
            weight = replicated(weight, groups, dtype)
            return restore(
                kernel(rows.reshape([-1, x.shape[-1]]), weight, epsilon)[0].reshape(rows.shape)
            )
        y = widen(x)
        y = y * paddle.rsqrt(y.square().mean(-1, keepdim=True) + epsilon)
        return cast(y * replicated(weight, groups, dtype_name(y)), dtype)


def never_empty(x: Tensor, group: Group | None) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """Some kernels need a row, and a rank's slice may have none. Also returns the way back.

    Such a rank cannot just skip the kernel: backward orders its collectives by the shape of the
    graph, so every rank must build the same one, or their gradients would be mixed up.
    """
    if in_static_graph() or len(x.shape) < 2 or (group is None and x.shape[0]):
        return x, lambda y: y
    size = x.shape[0]

    def grow(y: Tensor) -> Tensor:
        return pad(y, 0, max(size, 1))

    def shrink(y: Tensor) -> Tensor:
        return narrow(y, 0, 0, size)

    rows = custom_gradient(grow, lambda gradient: [shrink(gradient)], [x])
    return rows, lambda y: custom_gradient(shrink, lambda gradient: [grow(gradient)], [y])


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
