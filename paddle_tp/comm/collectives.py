"""Differentiable collectives.

One rule fixes their gradients: a value that every rank holds carries its full gradient on every
rank. Three pairs follow, and each op's backward is its partner:

    copy        <->  all_reduce
    split       <->  gather
    all_gather  <->  reduce_scatter

With `group=None`, or a group of one, each returns its input.
"""

from collections.abc import Callable, Sequence

import paddle
from paddle import Tensor

from paddle_tp import _checks
from paddle_tp._paddle.autograd import custom_gradient, needs_gradient
from paddle_tp._paddle.groups import Group, c_identity
from paddle_tp._paddle.modes import dtype_name, entry_point, in_static_graph, is_tensor
from paddle_tp._paddle.tensors import FLOATS, cast, check_tensor, shape_of, sum_dtype
from paddle_tp.comm import guards, token_slices, transport
from paddle_tp.comm.agreement import Agreement
from paddle_tp.comm.groups import check_group, has_fleet_kernels, shard_sizes
from paddle_tp.comm.transport import Sizes
from paddle_tp.comm.unchecked import is_unchecked

_DTYPES = (*FLOATS, "int64", "int32")
_Move = Callable[[Tensor, Group, int, Sizes], Tensor]


@entry_point
def copy(x: Tensor, group: Group | None) -> Tensor:
    """Hand a value that all ranks hold to work that differs between them.

    Each rank's gradient is then only its share, so backward sums them.
    Nothing is sent forward; one all-reduce backward.
    """
    check_tensor("x", x, _DTYPES)
    if (group := check_group(group)) is None or not needs_gradient(x):
        return x
    if not has_fleet_kernels(group) or 0 in x.shape:
        return _pair(x, lambda x: x, lambda g: transport.start_all_reduce(g, group).wait())

    def own_gradient(gradient: Tensor) -> Tensor:
        # `_c_identity` reduces its gradient in place, and other consumers may share that tensor.
        transport.note("all_reduce", gradient, group)
        return gradient.contiguous().clone()

    return _pair(c_identity(x, group), lambda y: y, own_gradient)


@entry_point
def all_reduce(x: Tensor, group: Group | None) -> Tensor:
    """Sum the ranks' partial results, which must have one shape.

    One all-reduce forward; nothing is sent backward.
    """
    check_tensor("x", x, _DTYPES)
    if (group := check_group(group)) is None:
        return x
    return _pair(x, lambda x: transport.start_all_reduce(x, group).wait(), lambda g: g)


@entry_point
def split(
    x: Tensor, group: Group | None, axis: int = 0, sizes: Sequence[int] | None = None
) -> Tensor:
    """Keep this rank's part of a value that all ranks hold: [n] -> [n / P] along `axis`.

    The parts have the given `sizes`, or else those of `shard_range`.
    Nothing is sent forward; one all-gather backward.
    """
    axis = _check_axis(x, axis)
    if (group := check_group(group)) is None:
        return x
    _record_split(x, group, axis, anew=True)
    return _along(
        x, group, axis, _parts_of_whole(x, group, axis, sizes), transport.own_part, _gather
    )


@entry_point
def gather(
    x: Tensor, group: Group | None, axis: int = 0, sizes: Sequence[int] | None = None
) -> Tensor:
    """Join the ranks' parts for work that all ranks repeat: [n / P] -> [n] along `axis`.

    Every rank then has the whole gradient, so backward only keeps its part.
    One all-gather forward, after a small exchange of shapes unless `sizes` is given. That
    holds inside `unchecked()` too, since the parts may be uneven shards and not token slices.
    """
    if (group := check_group(group)) is None:
        _check_axis(x, axis)
        return x
    axis, parts = sizes_of_parts(x, group, axis, sizes, "gather")
    return _along(x, group, axis, parts, _gather, transport.own_part)


def gather_tokens(x: Tensor, group: Group | None, axis: int = 0) -> Tensor:
    """`gather` for token slices, which are of equal size inside `unchecked()`."""
    if (group := check_group(group)) is None or not is_unchecked() or in_static_graph():
        return gather(x, group, axis)
    return gather(x, group, axis, [x.shape[_check_axis(x, axis)]] * group.nranks)


@entry_point
def all_gather(
    x: Tensor, group: Group | None, axis: int = 0, sizes: Sequence[int] | None = None
) -> Tensor:
    """Join the ranks' parts for work that differs between them: [n / P] -> [n] along `axis`.

    Each rank goes on with its own weight shard, so backward sums the ranks' gradients before it
    keeps its part. Forward is as in `gather`; one reduce-scatter backward.
    """
    if (group := check_group(group)) is None:
        _check_axis(x, axis)
        return x
    axis, parts = sizes_of_parts(x, group, axis, sizes, "all_gather")
    return _along(x, group, axis, parts, _gather, _scatter_sum)


@entry_point
def reduce_scatter(
    x: Tensor, group: Group | None, axis: int = 0, sizes: Sequence[int] | None = None
) -> Tensor:
    """Sum the ranks' partial results and keep this rank's part: [n] -> [n / P] along `axis`.

    The parts are as in `split`. One reduce-scatter forward, one all-gather backward.
    """
    axis = _check_axis(x, axis)
    if (group := check_group(group)) is None:
        return x
    _record_split(x, group, axis, anew=False)
    return _along(x, group, axis, _parts_of_whole(x, group, axis, sizes), _scatter_sum, _gather)


def replicated(parameter: Tensor, groups: Sequence[Group | None], dtype: str) -> Tensor:
    """`copy` for a parameter whose replicas, over these groups, meet different tokens.

    The result has `dtype`. The gradient is summed in that dtype or in float32, whichever is
    wider, and reaches `main_grad` unrounded.
    """
    peers = [group for group in groups if group is not None]
    if peers and needs_gradient(parameter) and getattr(parameter, "sequence_parallel", False):
        raise ValueError(
            f"{parameter.name} is marked for fleet's sequence-parallel hooks, which would sum its "
            "gradient over the ranks a second time. paddle_tp has summed it already: remove the "
            "call of mark_as_sequence_parallel_parameter for this parameter."
        )
    if not peers and dtype_name(parameter) == dtype:
        return parameter

    def backward(gradient: Tensor) -> list[Tensor]:
        gradient = cast(gradient, sum_dtype(dtype))
        for group in peers:
            gradient = transport.start_all_reduce(gradient, group).wait()
        return [gradient]

    return custom_gradient(lambda x: cast(x, dtype), backward, [parameter])


def sizes_of_parts(
    x: Tensor, group: Group, axis: int, sizes: Sequence[int] | None, call: str = "all_gather"
) -> tuple[int, Sizes]:
    """The axis, made non-negative, and every rank's size along it.

    `call` names the caller. All but the two gathers join token slices, so `unchecked()` spares
    them the exchange.
    """
    if call != "gather":  # which also joins the features of tokens that all ranks hold
        guards.check_token_slices()
    if sizes is not None:
        axis = _check_axis(x, axis)
        parts = _check_sizes(sizes, group)
        if x.shape[axis] not in (parts[group.rank], -1):
            raise ValueError(
                f"sizes gives rank {group.rank} {parts[group.rank]} entries along axis {axis}, "
                f"but its x has shape {list(x.shape)}."
            )
        return axis, parts
    with Agreement(group, call, skippable=call not in ("gather", "all_gather")) as agreement:
        axis = _check_axis(x, axis)
        other_axes = [n for i, n in enumerate(x.shape) if i != axis]
        agreement.same(axis=axis, dtype=dtype_name(x), **{"The shape off the axis": other_axes})
        agreement.tell(x.shape[axis])
    parts = [size for (size,) in agreement.told]
    if min(parts) < 0:
        return axis, transport.start_stack(
            paddle.full([], shape_of(x)[axis], "int64"), group
        ).wait()
    return axis, parts


def _record_split(x: Tensor, group: Group, axis: int, anew: bool) -> None:
    """Ids are tokens along every axis, and activations along all but the last."""
    tokens = x.shape[:-1] if dtype_name(x) in FLOATS else x.shape
    if axis < len(tokens) and not x.persistable:
        token_slices.record_split(group, tokens, axis, anew=anew)


def _pair(
    x: Tensor, forward: Callable[[Tensor], Tensor], backward: Callable[[Tensor], Tensor]
) -> Tensor:
    return custom_gradient(forward, lambda gradient: [backward(gradient)], [x])


def _along(
    x: Tensor, group: Group, axis: int, sizes: Sizes, forward: _Move, backward: _Move
) -> Tensor:
    """A pair that moves parts along an axis. Sizes that are a tensor go in as an input."""
    traced = [sizes] if is_tensor(sizes) else []

    def differentiate(gradient: Tensor, *saved: Tensor) -> list[Tensor | None]:
        result = backward(gradient, group, axis, saved[1] if traced else sizes)
        return [result, *[None] * len(traced)]

    return custom_gradient(
        lambda x, *_: forward(x, group, axis, sizes),
        differentiate,
        [x, *traced],
        save_inputs=bool(traced),
    )


def _gather(x: Tensor, group: Group, axis: int, sizes: Sizes) -> Tensor:
    return transport.start_all_gather(x, group, axis, sizes).wait()


def _scatter_sum(x: Tensor, group: Group, axis: int, sizes: Sizes) -> Tensor:
    return transport.start_reduce_scatter(x, group, axis, sizes).wait()


def _check_axis(x: Tensor, axis: int) -> int:
    check_tensor("x", x, _DTYPES)
    ndim = len(x.shape)
    if not -ndim <= _checks.integer("axis", axis) < ndim:
        raise ValueError(f"axis is {axis}, but x has shape {list(x.shape)}.")
    return axis % ndim


def _check_sizes(sizes: Sequence[int], group: Group) -> list[int]:
    if not isinstance(sizes, Sequence) or len(sizes) != group.nranks:
        raise ValueError(f"sizes must list one size for each of {group.nranks} ranks, got {sizes}.")
    return [_checks.integer("Each of sizes", size, minimum=0) for size in sizes]


def _parts_of_whole(x: Tensor, group: Group, axis: int, sizes: Sequence[int] | None) -> Sizes:
    if sizes is None and x.shape[axis] < 0:
        later_ranks = paddle.arange(group.nranks - 1, -1, -1)
        return (shape_of(x)[axis] + later_ranks) // group.nranks
    if sizes is None:
        return shard_sizes(x.shape[axis], group.nranks)
    parts = _check_sizes(sizes, group)
    if x.shape[axis] not in (sum(parts), -1):
        raise ValueError(f"sizes add up to {sum(parts)}, but axis {axis} has {x.shape[axis]}.")
    return parts
