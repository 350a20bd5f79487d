"""Linears whose weight is split over one group, with or without sequence parallelism.

A column-parallel linear followed by a row-parallel one needs no exchange in between. Around such
a pair the activations are either the same on every rank, or, under sequence parallelism, split
along axis 0.
"""

from collections.abc import Sequence

from paddle import Tensor

from paddle_tp import _checks
from paddle_tp._paddle.autograd import Gradients, custom_gradient, needs_gradient
from paddle_tp._paddle.groups import Group
from paddle_tp._paddle.modes import dtype_name, entry_point, is_tensor, without_amp
from paddle_tp._paddle.tensors import cast, computable
from paddle_tp._pending import Pending, ready
from paddle_tp.comm import collectives, transport
from paddle_tp.comm.groups import check_group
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
    sizes: Sequence[int] | None = None,
) -> Tensor:
    """[..., K] @ [K, M / P] + [M / P] -> [..., M / P], or [..., M] with `gather_output`.

    `x` is the same on every rank, so backward sums its gradient: one all-reduce, which runs during
    the weight gradient's matmul.

    With `sequence_parallel`, `x` is this rank's slice of axis 0, and the result has all tokens.
    Forward gathers `x` and saves only the slice. Backward gathers it again during the first
    matmul, and reduce-scatters its gradient during the second. `sizes`, the ranks' slices, saves
    a small exchange for which the host must wait.
    """
    check_linear(("x", "weight"), x, weight, bias, _checks.flag("transpose_y", transpose_y))
    if (group := check_group(group)) is None:
        return linear(x, weight, bias, transpose_y)
    x, slices = cast(x, product_dtype(x, weight)), None
    if _checks.flag("sequence_parallel", sequence_parallel):
        _check_token_axis(x)
        slices = collectives.sizes_of_parts(x, group, 0, sizes)[1]
    wanted = [needs_gradient(tensor) for tensor in (x, weight, bias)]

    def whole(x: Tensor, slices: transport.Sizes) -> Pending[Tensor]:
        return ready(x) if slices is None else transport.start_all_gather(x, group, 0, slices)

    def forward(x: Tensor, weight: Tensor, bias: Tensor | None, _: Tensor | None) -> Tensor:
        return linear(whole(x, slices).wait(), weight, bias, transpose_y)

    def backward(dy: Tensor, x: Tensor, weight: Tensor, _: Tensor, traced: Tensor) -> Gradients:
        parts = slices if traced is None else traced
        gathering = whole(x, parts) if wanted[1] else None
        summing = of_weight = None
        if wanted[0]:
            share = cast(product(dy, weight, transpose_b=not transpose_y), dtype_name(x))
            if parts is None:
                summing = transport.start_all_reduce(share, group, overwrite=True)
            else:
                summing = transport.start_reduce_scatter(share, group, 0, parts)
        if gathering is not None:
            x = gathering.wait()
            of_weight = token_product(dy, x) if transpose_y else token_product(x, dy)
        of_bias = token_sum(dy) if wanted[2] else None
        return [summing and summing.wait(), of_weight, of_bias, None]

    inputs = [x, weight, bias, slices if is_tensor(slices) else None]
    y = custom_gradient(forward, backward, inputs, save_inputs=True)
    return collectives.gather(y, group, axis=-1) if gather_output else y


@entry_point
def row_parallel_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    group: Group | None,
    *,
    sequence_parallel: bool = False,
    sizes: Sequence[int] | None = None,
) -> Tensor:
    """[..., K / P] @ [K / P, M] + [M] -> [..., M]. One all-reduce forward.

    The bias is whole, and is added once, after the sum. With `sequence_parallel` the result is
    this rank's slice of axis 0, by `sizes` or else as in `shard_range`: one reduce-scatter
    forward, and backward one all-gather and a small all-reduce for the bias.
    """
    check_linear(("x", "weight"), x, weight, bias, False)
    if (group := check_group(group)) is None:
        return linear(x, weight, bias)
    y = linear(x, weight, None)
    if _checks.flag("sequence_parallel", sequence_parallel):
        _check_token_axis(x)
        return add_bias(collectives.reduce_scatter(y, group, 0, sizes), bias, [group])
    return add_bias(collectives.all_reduce(y, group), bias, [])


def add_bias(y: Tensor, bias: Tensor | None, token_groups: Sequence[Group | None]) -> Tensor:
    """y + bias, where the ranks of `token_groups` hold different tokens."""
    if bias is None:
        return y
    with without_amp():
        wide = computable(y)
        total = wide + collectives.replicated(bias, token_groups, dtype_name(wide))
        return cast(total, dtype_name(y))


def _check_token_axis(x: Tensor) -> None:
    if len(x.shape) < 2:
        raise ValueError(f"sequence_parallel=True needs a token axis, but x is {list(x.shape)}.")
