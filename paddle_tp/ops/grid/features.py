"""Ops along the features of activations on a grid. Vectors are split as the features are."""

import paddle
from paddle import Tensor

from paddle_tp import _checks
from paddle_tp._paddle.modes import dtype_name, entry_point, without_amp
from paddle_tp._paddle.tensors import cast
from paddle_tp.comm import collectives
from paddle_tp.comm.grid import Layout
from paddle_tp.ops.grid.blocks import on_grid
from paddle_tp.ops.matmul import widen
from paddle_tp.ops.norm import affine, check_norm


@entry_point
def add_vector(x: Tensor, vector: Tensor, layout: Layout) -> Tensor:
    """x + vector. Backward sums the vector's gradient over the axes that split the tokens."""
    _check(x, layout, vector=vector)
    return _affine(widen(x), None, vector, layout, dtype_name(x))


@entry_point
def multiply_vector(x: Tensor, vector: Tensor, layout: Layout) -> Tensor:
    """x * vector, with the gradient of `add_vector`."""
    _check(x, layout, vector=vector)
    return _affine(widen(x), vector, None, layout, dtype_name(x))


@entry_point
def sum_over(x: Tensor, axis: int, layout: Layout, *, keepdim: bool = False) -> Tensor:
    """The sum along an axis of the dense tensor, the same on the ranks that split that axis.

    As with any replicated value, pass it through `comm.copy` before it meets a block again.
    """
    _check(x, layout)
    splits = layout.splits(len(x.shape))
    if not -len(splits) <= _checks.integer("axis", axis) < len(splits):
        raise ValueError(f"axis is {axis}, but x has {len(splits)} axes.")
    total = layout.grid.all_reduce(widen(x).sum(axis, keepdim=keepdim), splits[axis])
    return cast(total, dtype_name(x))


@entry_point
def layer_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, layout: Layout, *, epsilon: float = 1e-5
) -> Tensor:
    """Layer norm in float32 or wider. Mean and variance take one small all-reduce each way."""
    features = _check(x, layout, epsilon, weight=weight, bias=bias)
    group = layout.grid[layout.features]

    def mean(y: Tensor) -> Tensor:
        total = collectives.all_reduce(y.sum(-1, keepdim=True), group)
        return collectives.copy(total, group) / features

    with without_amp():
        y = widen(x)
        y = y - mean(y)
        y = y * paddle.rsqrt(mean(y.square()) + epsilon)
    return _affine(y, weight, bias, layout, dtype_name(x))


def _check(x: Tensor, layout: Layout, epsilon: float = 0, **vectors: Tensor | None) -> int:
    """Returns the dense number of features."""
    with on_grid(layout) as blocks:
        blocks.activation("x", x)
        check_norm(x, epsilon, **vectors)
        for name, vector in vectors.items():
            blocks.parameter(name, vector, [[layout.features]])
    return blocks.dense_shape("x")[-1]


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
