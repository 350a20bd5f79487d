"""Linears whose weight is split over one group, with or without sequence parallelism.

A column-parallel linear followed by a row-parallel one needs no exchange in between. Around such
a pair the activations are either the same on every rank, or, under sequence parallelism, split
along `sequence_axis`.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import paddle
from paddle import Tensor

from paddle_tp import _checks
from paddle_tp._paddle.autograd import Gradients, custom_gradient, needs_gradient
from paddle_tp._paddle.groups import Group
from paddle_tp._paddle.modes import dtype_name, entry_point, in_static_graph, is_tensor, without_amp
from paddle_tp._paddle.tensors import cast, computable
from paddle_tp._paddle.unchecked import set_unchecked
from paddle_tp._pending import Pending, ready
from paddle_tp.comm import collectives, transport
from paddle_tp.comm.groups import check_group
from paddle_tp.comm.placement import placement_of
from paddle_tp.ops.matmul import (
    check_linear,
    linear,
    product,
    product_dtype,
    token_product,
    token_sum,
)


@entry_point
def column_parallel_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    group: Group | None,
    *,
    transpose_y: bool = False,
    gather_output: bool = False,
    sequence_parallel: bool = False,
    sequence_axis: int = 0,
    sizes: Sequence[int] | None = None,
) -> Tensor:
    """[..., K] @ [K, M / P] + [M / P] -> [..., M / P], or [..., M] with `gather_output`.

    `x` is the same on every rank, so backward sums its gradient: one all-reduce, which runs during
    the weight gradient's matmul.

    With `sequence_parallel`, `x` is this rank's slice of `sequence_axis`, and the result has all
    tokens. Forward gathers `x` and saves only the slice. Backward gathers it again during the
    first matmul, and reduce-scatters its gradient during the second. `sizes`, the ranks' slices,
    saves a small exchange for which the host must wait. With a frozen weight `x` is not saved.
    """
    check_linear(("x", "weight"), x, weight, bias, _checks.flag("transpose_y", transpose_y))
    if (group := check_group(group)) is None:
        return linear(x, weight, bias, transpose_y)
    axis, slices = 0, None
    if _checks.flag("sequence_parallel", sequence_parallel):
        axis = token_axis(x, sequence_axis)
        slices = collectives.sizes_of_parts(x, group, axis, sizes, "column_parallel_linear")[1]
    y = _shard_linear(x, weight, bias, transpose_y, group, axis, slices)
    if not gather_output:
        return y
    return collectives.gather(y, group, -1, _output_sizes(weight, transpose_y, group))


def _output_sizes(weight: Tensor, transpose_y: bool, group: Group) -> Sequence[int]:
    """`unchecked` promises equal token slices, but not equal shards, so those must be known."""
    if (placement := placement_of(weight)) is not None and placement.groups == [group]:
        return placement.cuts[0].sizes
    with set_unchecked(False):
        return collectives.sizes_of_parts(weight, group, int(not transpose_y), None)[1]


@entry_point
def row_parallel_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    group: Group | None,
    *,
    sequence_parallel: bool = False,
    sequence_axis: int = 0,
    sizes: Sequence[int] | None = None,
) -> Tensor:
    """[..., K / P] @ [K / P, M] + [M] -> [..., M]. One all-reduce forward.

    The bias is whole, and is added once, after the sum. With `sequence_parallel` the result is
    this rank's slice of `sequence_axis`, by `sizes` or else as in `shard_range`: one
    reduce-scatter forward, and backward one all-gather and a small all-reduce for the bias.
    """
    check_linear(("x", "weight"), x, weight, bias, False)
    if (group := check_group(group)) is None:
        return linear(x, weight, bias)
    y = partial_linear(x, weight, None)
    if _checks.flag("sequence_parallel", sequence_parallel):
        y = collectives.reduce_scatter(y, group, token_axis(x, sequence_axis), sizes)
        return add_bias(y, bias, [group])
    return add_bias(collectives.all_reduce(y, group), bias, [])


def partial_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """This rank's term of a row-parallel product, for the caller to sum over the ranks."""
    return linear(x, weight, bias) if in_static_graph() else _shard_linear(x, weight, bias, False)


class SharedInput:
    """One input of several column-parallel linears, such as attention's q, k and v. Eager only.

    Together they cost what one `column_parallel_linear` does, with the same overlap: each linear's
    backward makes only its term of the input's gradient, and all weight gradients are made while
    the ranks sum those terms.

    Args:
        x: the same on every rank, or with `slices` this rank's slice of `axis`.
        operands: the weight and bias of each linear.
        gathered: the slices joined, if the caller has them already.

    Attributes:
        whole: all tokens. Other work that differs between the ranks may use it too.
    """

    def __init__(
        self,
        x: Tensor,
        operands: Sequence[tuple[Tensor, Tensor | None]],
        group: Group,
        axis: int = 0,
        slices: Sequence[int] | None = None,
        gathered: Tensor | None = None,
    ) -> None:
        x = cast(x, product_dtype(x, operands[0][0])) if operands else x
        parameters = [each for pair in operands for each in pair]
        wanted = [needs_gradient(each) for each in parameters]
        sums, saves, dtype = needs_gradient(x), any(wanted[::2]), dtype_name(x)
        upstream: list[list[Tensor]] = [[] for _ in operands]

        def forward(x: Tensor, *_: Tensor | None) -> Tensor:
            if gathered is None:
                return _gathering(x, group, axis, slices).wait()
            return cast(gathered.detach(), dtype)

        def backward(terms: Tensor, x: Tensor, *_: None) -> Gradients:
            whole = _gathering(x, group, axis, slices).wait() if saves else x
            summing = _summing(terms, group, axis, slices, overwrite=False) if sums else None
            gradients: list[Tensor | None] = []
            for index, parameter in enumerate(parameters):
                make = token_sum if index % 2 else partial(token_product, whole)
                parts = [make(dy) for dy in upstream[index // 2] if wanted[index]]
                unused = paddle.zeros_like(parameter) if wanted[index] and not parts else None
                gradients.append(sum(parts[1:], parts[0]) if parts else unused)
            upstream.clear()
            return [summing and summing.wait(), *gradients]

        flags = [saves, *[False] * len(parameters)]
        self.whole = custom_gradient(forward, backward, [x, *parameters], save_inputs=flags)
        self._operands, self._upstream = operands, upstream

    def linear(self, index: int) -> Tensor:
        """[..., K] @ [K, M / P] + [M / P], with the operands at `index`."""
        weight, bias = (x if x is None else x.detach() for x in self._operands[index])
        upstream = self._upstream

        def backward(dy: Tensor) -> Gradients:
            upstream[index].append(dy)
            return [product(dy, weight, transpose_b=True)]

        return custom_gradient(lambda x: linear(x, weight, bias), backward, [self.whole])


def _gathering(x: Tensor, group: Any, axis: int, slices: transport.Sizes) -> Pending[Tensor]:
    return ready(x) if slices is None else transport.start_all_gather(x, group, axis, slices)


def _summing(
    term: Tensor, group: Group | None, axis: int, slices: transport.Sizes, overwrite: bool = True
) -> Pending[Tensor]:
    if group is None:
        return ready(term)
    if slices is None:
        return transport.start_all_reduce(term, group, overwrite=overwrite)
    return transport.start_reduce_scatter(term, group, axis, slices)


def _shard_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    transpose_y: bool,
    group: Group | None = None,
    axis: int = 0,
    slices: transport.Sizes = None,
) -> Tensor:
    """`linear` that saves only what backward needs, and sums the gradient of `x` over `group`."""
    x = cast(x, product_dtype(x, weight))
    dtype = dtype_name(x)
    wanted = [needs_gradient(tensor) for tensor in (x, weight, bias)]

    def forward(x: Tensor, weight: Tensor, bias: Tensor | None, _: Tensor | None) -> Tensor:
        return linear(_gathering(x, group, axis, slices).wait(), weight, bias, transpose_y)

    def backward(dy: Tensor, x: Tensor, weight: Tensor, _: Tensor, traced: Tensor) -> Gradients:
        parts = slices if traced is None else traced
        gathering = _gathering(x, group, axis, parts) if wanted[1] else None
        summing = of_weight = None
        if wanted[0]:
            term = cast(product(dy, weight, transpose_b=not transpose_y), dtype)
            summing = _summing(term, group, axis, parts)
        if gathering is not None:
            x = gathering.wait()
            of_weight = token_product(dy, x) if transpose_y else token_product(x, dy)
        of_bias = token_sum(dy) if wanted[2] else None
        return [summing and summing.wait(), of_weight, of_bias, None]

    inputs = [x, weight, bias, slices if is_tensor(slices) else None]
    saved = [wanted[1], wanted[0], False, True]
    return custom_gradient(forward, backward, inputs, save_inputs=saved)


def add_bias(y: Tensor, bias: Tensor | None, token_groups: Sequence[Group | None]) -> Tensor:
    """y + bias, where the ranks of `token_groups` hold different tokens."""
    if bias is None:
        return y
    with without_amp():
        wide = computable(y)
        total = wide + collectives.replicated(bias, token_groups, dtype_name(wide))
        return cast(total, dtype_name(y))


def token_axis(x: Tensor, axis: int, name: str = "sequence_axis") -> int:
    """`axis`, made non-negative. It may be any axis of `x` but the last, which holds features."""
    ndim = len(x.shape)
    if not -ndim <= _checks.integer(name, axis) < ndim or axis % ndim == ndim - 1:
        raise ValueError(f"{name}={axis} must be a token axis, but the shape is {list(x.shape)}.")
    return axis % ndim
