"""Ops along the features of activations on a grid. Vectors are split as the features are."""

from collections.abc import Callable

import paddle
from paddle import Tensor

from paddle_tp import _checks
from paddle_tp._paddle.modes import dtype_name, entry_point, without_amp
from paddle_tp._paddle.tensors import cast, sum_dtype
from paddle_tp.comm import collectives
from paddle_tp.comm.grid import Layout
from paddle_tp.ops.grid.blocks import Blocks, on_grid
from paddle_tp.ops.matmul import widen
from paddle_tp.ops.norm import affine, check_norm


@entry_point
def add_vector(x: Tensor, vector: Tensor, layout: Layout) -> Tensor:
    """x + vector. Backward sums the vector's gradient over the axes that split the tokens."""
    _check("add_vector", x, layout, vector=vector)
    return _affine(widen(x), None, vector, layout, dtype_name(x))


@entry_point
def multiply_vector(x: Tensor, vector: Tensor, layout: Layout) -> Tensor:
    """x * vector, with the gradient of `add_vector`."""
    _check("multiply_vector", x, layout, vector=vector)
    return _affine(widen(x), vector, None, layout, dtype_name(x))


@entry_point
def sum_over(x: Tensor, axis: int, layout: Layout, *, keepdim: bool = False) -> Tensor:
    """The sum along an axis of the dense tensor, the same on the ranks that split that axis.

    As with any replicated value, pass it through `comm.copy` before it meets a block again.
    """
    _check("sum_over", x, layout)
    splits = layout.splits(len(x.shape))
    if not -len(splits) <= _checks.integer("axis", axis) < len(splits):
        raise ValueError(f"axis is {axis}, but x has {len(splits)} axes.")
    total = layout.grid.all_reduce(widen(x).sum(axis, keepdim=keepdim), splits[axis])
    return cast(total, dtype_name(x))


@entry_point
def layer_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, layout: Layout, *, epsilon: float = 1e-5
) -> Tensor:
    """`(x - mean) / sqrt(variance + epsilon) * weight + bias`, in float32 or wider.

    The mean and the variance each take one all-reduce of a number per token, in both directions.
    """
    mean = _mean_of(_check("layer_norm", x, layout, epsilon, weight=weight, bias=bias), x)
    with without_amp():
        y = widen(x)
        y = y - mean(y)
        y = y * paddle.rsqrt(mean(y.square()) + epsilon)
    return _affine(y, weight, bias, layout, dtype_name(x))


@entry_point
def rms_norm(x: Tensor, weight: Tensor | None, layout: Layout, *, epsilon: float = 1e-6) -> Tensor:
    """`x / sqrt(mean(x**2) + epsilon) * weight`, in float32 or wider.

    The mean takes one all-reduce of a number per token, in both directions.
    """
    mean = _mean_of(_check("rms_norm", x, layout, epsilon, weight=weight), x)
    with without_amp():
        y = widen(x)
        y = y * paddle.rsqrt(mean(y.square()) + epsilon)
    return _affine(y, weight, None, layout, dtype_name(x))


def _check(
    call: str, x: Tensor, layout: Layout, epsilon: float = 0, **vectors: Tensor | None
) -> Blocks:
    with on_grid(layout, call) as blocks:
        blocks.activation("x", x)
        check_norm(x, epsilon, **vectors)
        for name, vector in vectors.items():
            blocks.parameter(name, vector, [[layout.features]])
    for name in vectors:
        blocks.require_equal(("x", -1), (name, 0))
    return blocks


def _mean_of(blocks: Blocks, x: Tensor) -> Callable[[Tensor], Tensor]:
    """The mean over all ranks' features, for tensors that lie as `x` does."""
    group, features = blocks.layout.grid[blocks.layout.features], blocks.dense_shape("x")[-1]
    if blocks.is_assumed("x", -1):  # count them on the device, where the host need not wait
        own = paddle.full([1], x.shape[-1], sum_dtype(dtype_name(x)))
        features = collectives.all_reduce(own, group)

    def mean(y: Tensor) -> Tensor:
        total = collectives.all_reduce(y.sum(-1, keepdim=True), group)
        return collectives.copy(total, group) / features

    return mean


def _affine(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, layout: Layout, dtype: str
) -> Tensor:
    groups = [layout.grid[axis] for axis in layout.tokens]
    with without_amp():
        weight, bias = (
            p if p is None else collectives.replicated(p, groups, dtype_name(x))
            for p in (weight, bias)
        )
        return cast(affine(x, weight, bias), dtype)
