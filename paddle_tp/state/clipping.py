"""The gradient norm of a whole model, wherever its parts are."""

import math
from collections.abc import Iterable, Mapping, Sequence

import paddle
from paddle import Tensor

from paddle_tp._checks import number
from paddle_tp._paddle.groups import Group, hybrid_group
from paddle_tp._paddle.modes import dtype_name, is_tensor
from paddle_tp._paddle.tensors import cast
from paddle_tp.comm import transport
from paddle_tp.comm.agreement import Agreement, share_objects
from paddle_tp.comm.groups import check_group, tensor_parallel_group, world_group
from paddle_tp.comm.placement import Placement, placement_of
from paddle_tp.state.gradients import (
    entries_of,
    gradient_of,
    mean_over,
    norm_of,
    replica_groups,
    replicas_differ,
    scale_,
)


@paddle.no_grad()
def clip_grad_norm_(parameters: Iterable[Tensor] | Tensor, max_norm: float | None) -> Tensor:
    """Scale the gradients down to a global 2-norm of `max_norm`. All ranks must call it.

    The norm is the dense model's on every layout: shards add up over their layers' groups and over
    the pipeline's stages, and copies count once. Gradients that still differ over fleet's data or
    sharding group are averaged first. It takes `main_grad`, half precision and sparse embeddings'
    gradients, and no square overflows.

    It costs one small all-gather for each of the tensor and pipeline groups. The host waits for
    the device only where there is a data or sharding group.

    Args:
        parameters: all of this rank's. Those with `need_clip=False` are left out.
        max_norm: the largest norm to allow, or None to measure and leave the gradients as they
            are. Under data parallelism alone, None measures this rank's gradients, which
            `DataParallel` has averaged, so one rank may call it by itself.

    Returns:
        The norm before clipping: a float32 scalar, or float64 if a gradient is.

    Raises:
        ValueError: where the dense norm cannot be told, as under sharding stages 2 and 3.
    """
    if max_norm is not None:
        max_norm = number("max_norm", max_norm, 0, exclusive=True)
    given = [parameters] if is_tensor(parameters) else list(parameters)
    if strangers := [type(p).__name__ for p in given if not is_tensor(p)]:
        raise TypeError(f"parameters must hold Tensors, got a {strangers[0]}.")
    clipped = [p for p in {id(p): p for p in given}.values() if getattr(p, "need_clip", True)]
    cut_over = {group.id: group for p in clipped for group in _groups(p)}.values()
    shared_out, differing = {}, []
    for axis, group in replica_groups().items():
        # There fleet's optimizer does not average, and a loop may log the norm on one rank.
        data_alone = axis == "data" and group.nranks == paddle.distributed.get_world_size()
        if any(_meet(group, other) for other in cut_over):
            shared_out[axis] = group  # its ranks hold different shards, not replicas
        elif not (data_alone and max_norm is None) and replicas_differ(clipped, axis, group):
            differing.append(group)
    found = {id(p): gradient_of(p) for p in clipped}
    norms = {key: _local_norm(x, differing, max_norm is not None) for key, x in found.items()}
    norm = _dense_norm(clipped, norms)
    for axis, group in shared_out.items():
        _check_equal(norm, axis, group)
    gradients = [x for x in found.values() if x is not None]
    if max_norm is not None:
        limit = paddle.full([], max_norm, "float64")
        factor = paddle.where(norm <= limit, paddle.ones_like(norm), limit / norm)
        for gradient in gradients:
            scale_(gradient, factor)
    return norm if any(dtype_name(x) == "float64" for x in gradients) else cast(norm, "float32")


def _dense_norm(parameters: Sequence[Tensor], local: Mapping[int, Tensor]) -> Tensor:
    """Norms, not their squares, travel between ranks, so that float64 cannot overflow either."""
    tensor, hybrid = tensor_parallel_group(), hybrid_group()
    stages = hybrid and check_group(hybrid.get_pipe_parallel_group())
    near = set(tensor.ranks) if tensor else set()
    first = tensor is None or tensor.rank == 0
    own: list[Tensor] = []  # what this rank alone counts in its tensor group
    repeated: list[Tensor] = []  # parameters that are divided over a part of that group
    far: dict[tuple[int, ...], list[Tensor]] = {}  # and over groups that reach beyond it
    for p in parameters:
        groups = _groups(p)
        if not all(near.issuperset(group.ranks) for group in groups):
            far.setdefault(tuple(group.id for group in groups), []).append(p)
        elif groups and math.prod(group.nranks for group in groups) < len(near):
            repeated.append(p)
        elif (groups or _is_fleets_shard(p, tensor) or first) and _counts(p):
            own.append(local[id(p)])
    for alike in far.values():
        norm = _combined([local[id(p)] for p in alike if _counts(p, stages is not None)])
        for group in _groups(alike[0]):
            if stages and _meet(group, stages):
                raise ValueError(f"{alike[0].name} is divided over ranks of several stages.")
            norm = _over(norm, group)
        own += [norm] if first else []
    norm = _combined(own)
    if tensor and repeated:
        norm = _over_with_copies(norm, repeated, local, tensor)
    elif tensor:
        norm = _over(norm, tensor)
    return _over(norm, stages) if stages else norm


def _over_with_copies(
    norm: Tensor, repeated: Sequence[Tensor], local: Mapping[int, Tensor], tensor: Group
) -> Tensor:
    """`_over`, together with parameters of which several ranks of the group hold each shard.

    `is_firstly_shared` may leave one copy of each shard, all of them, or, on a later pipeline
    stage, none. So the ranks also tell whether they count, and the squares are divided by that.
    """
    counts = [_counts(p) for p in repeated]
    norms = [local[id(p)] if _counts(p) else _scalar(0) for p in repeated]
    row = paddle.stack([norm, *norms, *map(_scalar, counts)])
    table, size = transport.start_stack(row, tensor).wait(), len(repeated)
    shards = paddle.stack([_scalar(_distinct_shards(placement_of(p))) for p in repeated])
    copies = table[:, 1 + size :].sum(0).clip(min=1) / shards
    return _combined([norm_of(table[:, 0]), norm_of(table[:, 1 : 1 + size] / copies.sqrt())])


def _check_equal(norm: Tensor, axis: str, group: Group) -> None:
    norms = share_objects(float(norm), group)
    with Agreement(world_group(), "clip_grad_norm_: norms"):
        if max(norms) > min(norms) * (1 + 1e-5):
            raise ValueError(
                f"The ranks of fleet's {axis} group find the gradient norms {norms}. Layers are "
                "divided over some of these ranks, so average the replicas' gradients yourself "
                "before clipping."
            )


def _counts(parameter: Tensor, heed_mark: bool = True) -> bool:
    placement = placement_of(parameter)
    marked = heed_mark and not getattr(parameter, "is_firstly_shared", True)
    return not marked and (placement is None or placement.is_first_copy)


def _is_fleets_shard(parameter: Tensor, tensor: Group | None) -> bool:
    """Fleet's layers mark a shard, but not its group, which is taken to be the tensor group."""
    if not getattr(parameter, "is_distributed", False):
        return False
    if tensor is None and paddle.distributed.get_world_size() > 1:
        raise ValueError(
            f"{parameter.name} is_distributed, but fleet has no tensor-parallel group, and only "
            "paddle_tp's layers record a group of their own."
        )
    return True


def _groups(parameter: Tensor) -> list[Group]:
    return [] if (placement := placement_of(parameter)) is None else placement.groups


def _distinct_shards(placement: Placement | None) -> int:
    cuts = () if placement is None else placement.cuts
    return math.prod(sum(map(cut.is_first_copy, range(cut.group.nranks))) for cut in cuts)


def _meet(group: Group, other: Group) -> bool:
    """Whether they share another rank than this one."""
    return len(set(group.ranks) & set(other.ranks)) > 1


def _local_norm(gradient: Tensor | None, replicas: Sequence[Group], store_mean: bool) -> Tensor:
    """That of the replicas' mean. Fleet's optimizer averages inside `step`, too late for a norm.

    If the mean is stored, fleet then finds equal gradients, and its average changes nothing.
    """
    if gradient is None:
        return _scalar(0)
    entries = entries_of(gradient)
    if replicas and not gradient.is_selected_rows():  # sparse ones are equal, or were refused
        entries = mean_over(entries, replicas)
        if store_mean:
            gradient.copy_(cast(entries, dtype_name(gradient)), False)
    return norm_of(entries)


def _combined(norms: Sequence[Tensor]) -> Tensor:
    return norm_of(paddle.stack(list(norms))) if norms else _scalar(0)


def _over(norm: Tensor, group: Group) -> Tensor:
    return norm_of(transport.start_stack(norm.reshape([1]), group).wait())


def _scalar(value: float) -> Tensor:
    return paddle.full([], float(value), "float64")
