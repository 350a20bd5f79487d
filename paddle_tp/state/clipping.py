"""`clip_grad_norm_`, which also averages the replicas' gradients where fleet has yet to."""

from collections.abc import Iterable, Sequence

import paddle
from paddle import Tensor

from paddle_tp._checks import number
from paddle_tp._paddle.groups import Group
from paddle_tp._paddle.modes import dtype_name, is_tensor
from paddle_tp._paddle.optimizers import (
    sharding_reduces_in_backward,
    stored_rows,
)
from paddle_tp._paddle.tensors import cast, to_host
from paddle_tp.comm import guards, transport
from paddle_tp.comm.agreement import Agreement, checksum, share_objects
from paddle_tp.comm.groups import (
    meet,
    replica_groups,
    stage_group,
    tensor_parallel_group,
    world_group,
)
from paddle_tp.comm.placement import groups_of
from paddle_tp.ops.matmul import widen
from paddle_tp.state.gradients import clip_factor, entries_of, gradient_of, narrowed, scale_
from paddle_tp.state.norms import (
    as_rows,
    dense_norm,
    norm_of,
    scalar,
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
    given: list[Tensor] = [parameters] if is_tensor(parameters) else list(parameters)
    if strangers := [type(p).__name__ for p in given if not is_tensor(p)]:
        raise TypeError(f"parameters must hold Tensors, got a {strangers[0]}.")
    clipped = [p for p in {id(p): p for p in given}.values() if getattr(p, "need_clip", True)]
    tensor = tensor_parallel_group()
    for p in clipped if tensor is None and world_group() else ():
        if getattr(p, "is_distributed", False) and not groups_of(p):
            raise ValueError(
                f"{p.name} is_distributed, but its layer names no group, and fleet has no "
                "tensor-parallel group."
            )
    cut_over = {group.id: group for p in clipped for group in groups_of(p)}.values()
    shared_out, differing = {}, []
    for axis, group in replica_groups().items():
        # There fleet's optimizer does not average, and a loop may log the norm on one rank.
        data_alone = axis == "data" and group.nranks == paddle.distributed.get_world_size()
        if any(meet(group, other) for other in cut_over):
            shared_out[axis] = group  # its ranks hold different shards, not replicas
        elif not (data_alone and max_norm is None) and _replicas_differ(clipped, axis, group):
            differing.append(group)
    found = {id(p): gradient_of(p) for p in clipped}
    norms = {key: _local_norm(x, differing, max_norm is not None) for key, x in found.items()}
    norm = dense_norm(clipped, norms, tensor, stage_group())
    for axis, group in shared_out.items():
        _check_equal(norm, axis, group)
    gradients = [x for x in found.values() if x is not None]
    if max_norm is not None:
        scale_(gradients, clip_factor(norm, max_norm))
    return narrowed(norm, gradients)


def _local_norm(gradient: Tensor | None, replicas: Sequence[Group], store_mean: bool) -> Tensor:
    """That of the replicas' mean. Fleet's optimizer averages inside `step`, too late for a norm.

    If the mean is stored, fleet then finds equal gradients, and its average changes nothing.
    """
    if gradient is None:
        return scalar(0)
    entries = entries_of(gradient)
    if replicas and not gradient.is_selected_rows():  # sparse ones are equal, or were refused
        for group in replicas:
            entries = transport.start_all_reduce(
                entries / group.nranks, group, overwrite=True
            ).wait()
        if store_mean:
            gradient.copy_(cast(entries, dtype_name(gradient)), False)
    return norm_of(entries)


def _replicas_differ(parameters: Sequence[Tensor], axis: str, group: Group) -> bool:
    """Whether the gradients still differ within any group of this axis. The same on all ranks."""
    with Agreement(world_group(), f"clip_grad_norm_: {axis}"):
        gradients = [gradient_of(p) for p in parameters]
        present = [x for x in gradients if x is not None]
        own = [None if x is None else list(x.shape) for x in gradients]
        fingerprint = _fingerprint(present)
        if axis == "sharding" and sharding_reduces_in_backward():
            raise ValueError(
                "With fleet's sharding communication overlapped, a rank holds only a part of the "
                "averaged gradient. Clip with the optimizer's ClipGradByGlobalNorm instead."
            )
        if axis == "sharding" and any(map(guards.is_reduced_to_owner, parameters)):
            raise ValueError(
                "The sharding optimizer's reduce_gradients has left each rank the averaged "
                "gradient of only some parameters. Clip before it, or leave it to step()."
            )
        if experts := [p.name for p in parameters if getattr(p, "no_sync", False)]:
            raise ValueError(
                f"{experts[0]} is marked no_sync, and there is no telling which ranks hold the "
                "same expert. Clip a mixture of experts with its own library's function."
            )
    lists, fingerprints = zip(*share_objects([own, fingerprint], group), strict=True)
    differ = len(set(fingerprints)) > 1
    with Agreement(world_group(), f"clip_grad_norm_: {axis}, compared") as agreement:
        agreement.tell(int(differ))
        if any(other != own for other in lists):
            raise ValueError(
                f"The ranks of fleet's {axis} group have gradients for different parameters, as "
                "under sharding stages 2 and 3, or when some leave a parameter unused. Clip with "
                "the optimizer's ClipGradByGlobalNorm instead."
            )
        if differ and (axis == "sep" or any(x.is_selected_rows() for x in present)):
            raise ValueError(
                f"The gradients differ over fleet's {axis} group. Those of sparse embeddings, and "
                "all in a sep group, must be reduced before they are clipped."
            )
    return any(told for (told,) in agreement.told)


def _check_equal(norm: Tensor, axis: str, group: Group) -> None:
    norms = share_objects(float(to_host(norm)), group)
    with Agreement(world_group(), "clip_grad_norm_: norms"):
        if max(norms) > min(norms) * (1 + 1e-5):
            raise ValueError(
                f"The ranks of fleet's {axis} group find the gradient norms {norms}. Layers are "
                "divided over some of these ranks, so average the replicas' gradients yourself "
                "before clipping."
            )


def _fingerprint(gradients: Sequence[Tensor]) -> int:
    """Equal for equal gradients. A sum weighted by position tells x from -x, as no norm can."""
    sums = [paddle.zeros([], "float64")]
    for gradient in gradients:
        # Not the merged rows, which a GPU adds up in no fixed order.
        x = widen(stored_rows(gradient) if gradient.is_selected_rows() else gradient)
        rows = as_rows(x)
        line = (rows * _weights(rows.shape[1], x)).sum(1)
        sums.append(cast((line * _weights(rows.shape[0], x)).sum(), "float64"))
    ids = [x.rows() for x in gradients if x.is_selected_rows()]
    return checksum(to_host(paddle.stack(sums)).tobytes() + repr(ids).encode())


def _weights(count: int, like: Tensor) -> Tensor:
    return cast(paddle.arange(1, count + 1), dtype_name(like)).cos()
