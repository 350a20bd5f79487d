"""A parameter's gradient of any kind, its norm, and its average over data-parallel replicas."""

import math
from collections.abc import Sequence

import numpy as np
import paddle
from paddle import Tensor

from paddle_tp._paddle.groups import Group, hybrid_group
from paddle_tp._paddle.modes import dtype_name, has_data
from paddle_tp._paddle.optimizers import merged_rows, sharding_reduces_in_backward, stored_rows
from paddle_tp._paddle.tensors import FLOATS, cast, is_nonzero
from paddle_tp.comm import guards, transport
from paddle_tp.comm.agreement import Agreement, checksum, share_objects
from paddle_tp.comm.groups import check_group, world_group
from paddle_tp.kernels.portable import accurate_sum
from paddle_tp.ops.matmul import widen


def gradient_of(parameter: Tensor) -> Tensor | None:
    """`main_grad`, or else `grad`. None if there is none, or it has no entries."""
    found = [x for x in (getattr(parameter, "main_grad", None), parameter.grad) if x is not None]
    found = [x for x in found if has_data(x) and 0 not in x.shape]
    for x in found:
        if x.is_dist() or x.is_sparse() or dtype_name(x) not in FLOATS:
            raise ValueError(
                f"The gradient of {parameter.name} is auto-parallel, COO, CSR or complex. Only "
                "real dense gradients and those of sparse embeddings can be clipped."
            )
    if len(found) > 1 and not _adds_nothing(*found):
        raise ValueError(
            f"{parameter.name} has both a main_grad and a grad, and an optimizer would use only "
            "one. Wrap the model in fleet's MixPrecisionLayer, which collects both in main_grad."
        )
    return found[0] if found else None


def entries_of(gradient: Tensor) -> Tensor:
    """The gradient's entries, or a sparse one's that are not zero, in at least float32."""
    return widen(merged_rows(gradient) if gradient.is_selected_rows() else gradient)


def norm_of(x: Tensor) -> Tensor:
    """The 2-norm in float64. Dividing by the largest entry first keeps the squares in range."""
    limits = np.finfo(dtype_name(x))
    low, high = (paddle.full([], float(limit), x.dtype) for limit in (limits.tiny, limits.max / 4))
    unit = paddle.minimum(paddle.maximum(x.abs().max(), low), high)
    squares = accurate_sum(_as_rows(x / unit).square().sum(1), 0)
    return cast(unit, "float64") * cast(squares, "float64").sqrt()


def scale_(gradient: Tensor, factor: Tensor) -> None:
    """Multiply in place. Half precision is rounded once, after a product in float32."""
    target = stored_rows(gradient) if gradient.is_selected_rows() else gradient
    wide = widen(target)
    target.copy_(cast(wide * cast(factor, dtype_name(wide)), dtype_name(target)), False)


def replica_groups() -> dict[str, Group]:
    """Fleet's groups whose ranks hold the same weights and meet different tokens."""
    if (hybrid := hybrid_group()) is None:
        return {}
    groups = {
        "sharding": hybrid.get_sharding_parallel_group(),
        "data": hybrid.get_data_parallel_group(),
        "sep": hybrid.get_sep_parallel_group()
        if hybrid.get_sep_parallel_world_size() > 1
        else None,
    }
    return {axis: group for axis, group in groups.items() if check_group(group)}


def replicas_differ(parameters: Sequence[Tensor], axis: str, group: Group) -> bool:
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


def mean_over(x: Tensor, groups: Sequence[Group]) -> Tensor:
    for group in groups:
        x = transport.start_all_reduce(x / group.nranks, group, overwrite=True).wait()
    return x


def _adds_nothing(main: Tensor, plain: Tensor) -> bool:
    """Whether `plain` is what a loop leaves behind that moves or copies it into `main` itself."""
    main, plain = entries_of(main), entries_of(plain)
    if not is_nonzero(plain).any():
        return True
    return np.array_equal(main.numpy(), plain.numpy(), equal_nan=True)


def _fingerprint(gradients: Sequence[Tensor]) -> int:
    """Equal for equal gradients. A sum weighted by position tells x from -x, as no norm can."""
    sums = [paddle.zeros([], "float64")]
    for gradient in gradients:
        # Not the merged rows, which a GPU adds up in no fixed order.
        x = widen(stored_rows(gradient) if gradient.is_selected_rows() else gradient)
        rows = _as_rows(x)
        line = (rows * _weights(rows.shape[1], x)).sum(1)
        sums.append(cast((line * _weights(rows.shape[0], x)).sum(), "float64"))
    ids = [x.rows() for x in gradients if x.is_selected_rows()]
    return checksum(paddle.stack(sums).numpy().tobytes() + repr(ids).encode())


def _weights(count: int, like: Tensor) -> Tensor:
    return cast(paddle.arange(1, count + 1), dtype_name(like)).cos()


def _as_rows(x: Tensor) -> Tensor:
    """Short rows keep a CPU's float32 sums accurate, whatever the parameter's shape is."""
    return x.reshape([-1, math.gcd(math.prod(x.shape), 1024)])
