"""The dense model's gradient norm, wherever the parts of its parameters are."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import paddle
from paddle import Tensor

from paddle_tp._paddle.groups import Group
from paddle_tp._paddle.modes import dtype_name
from paddle_tp._paddle.tensors import cast
from paddle_tp.comm import transport
from paddle_tp.comm.groups import meet
from paddle_tp.comm.placement import groups_of, placement_of
from paddle_tp.kernels.portable import accurate_sum


def norm_of(x: Tensor, order: float = 2) -> Tensor:
    """The norm of order 1, 2 or infinity, in float64.

    Dividing by the largest entry first keeps the squares in range.
    """
    if order != 2:
        return cast(x.abs().max(), "float64") if order > 2 else cast(x, "float64").abs().sum()
    limits = np.finfo(dtype_name(x))
    low, high = (paddle.full([], float(limit), x.dtype) for limit in (limits.tiny, limits.max / 4))
    unit = paddle.minimum(paddle.maximum(x.abs().max(), low), high)
    squares = accurate_sum(as_rows(x / unit).square().sum(1), 0)
    return cast(unit, "float64") * cast(squares, "float64").sqrt()


def dense_norm(
    parameters: Sequence[Tensor],
    local: Mapping[int, Tensor],
    tensor: Group | None,
    stages: Group | None,
    order: float = 2,
) -> Tensor:
    """The norm of all gradients, from this rank's `local` norms by the id of their parameter.

    It costs one all-gather over each of the two groups, and over any that reaches beyond `tensor`.
    Norms travel, and not their squares, so that float64 cannot overflow either.
    """
    near = set(tensor.ranks) if tensor else set()
    first = tensor is None or tensor.rank == 0
    own: list[Tensor] = []  # what this rank alone counts in its tensor group
    repeated: list[Tensor] = []  # parameters that are divided over a part of that group
    far: dict[tuple[int, ...], list[Tensor]] = {}  # and over groups that reach beyond it
    for p in parameters:
        groups = groups_of(p)
        if not all(near.issuperset(group.ranks) for group in groups):
            far.setdefault(tuple(group.id for group in groups), []).append(p)
        elif groups and math.prod(group.nranks for group in groups) < len(near):
            repeated.append(p)
        elif (groups or first) and _counts(p):
            own.append(local[id(p)])
    for alike in far.values():
        norm = _combined([local[id(p)] for p in alike if _counts(p, stages is not None)], order)
        for group in groups_of(alike[0]):
            if stages and meet(group, stages):
                raise ValueError(f"{alike[0].name} is divided over ranks of several stages.")
            norm = _over(norm, group, order)
        own += [norm] if first else []
    norm = _combined(own, order)
    if tensor and repeated:
        norm = _over_with_copies(norm, repeated, local, tensor, order)
    elif tensor:
        norm = _over(norm, tensor, order)
    return _over(norm, stages, order) if stages else norm


def as_rows(x: Tensor) -> Tensor:
    """Short rows keep a CPU's float32 sums accurate, whatever the parameter's shape is."""
    return x.reshape([-1, math.gcd(math.prod(x.shape), 1024)])


def scalar(value: float) -> Tensor:
    return paddle.full([], float(value), "float64")


def _over_with_copies(
    norm: Tensor,
    repeated: Sequence[Tensor],
    local: Mapping[int, Tensor],
    tensor: Group,
    order: float,
) -> Tensor:
    """`_over`, together with parameters of which several ranks of the group hold each shard.

    `is_firstly_shared` may leave one copy of each shard, all of them, or, on a later pipeline
    stage, none. So the ranks also tell whether they count, and the sum is divided by that.
    """
    norms = [local[id(p)] if _counts(p) else scalar(0) for p in repeated]
    row = paddle.stack([norm, *norms, *(scalar(_counts(p)) for p in repeated)])
    table, size = transport.start_stack(row, tensor).wait(), len(repeated)
    shards = paddle.stack([scalar(_distinct_shards(p)) for p in repeated])
    copies = table[:, 1 + size :].sum(0).clip(min=1) / shards
    parts = table[:, 0], table[:, 1 : 1 + size] / copies ** (1 / order)
    return _combined([norm_of(part, order) for part in parts], order)


def _counts(parameter: Tensor, heed_mark: bool = True) -> bool:
    placement = placement_of(parameter)
    marked = heed_mark and not getattr(parameter, "is_firstly_shared", True)
    return not marked and (placement is None or placement.is_first_copy)


def _distinct_shards(parameter: Tensor) -> int:
    if (placement := placement_of(parameter)) is None:
        return groups_of(parameter)[0].nranks
    return math.prod(sum(map(cut.is_first_copy, range(cut.group.nranks))) for cut in placement.cuts)


def _combined(norms: Sequence[Tensor], order: float) -> Tensor:
    return norm_of(paddle.stack(list(norms)), order) if norms else scalar(0)


def _over(norm: Tensor, group: Group, order: float) -> Tensor:
    return norm_of(transport.start_stack(norm.reshape([1]), group).wait(), order)
