"""Which group a tensor is sharded over, and which part is this rank's."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import paddle
from paddle import Tensor

from paddle_tp import _checks
from paddle_tp._paddle.groups import Group, default_group, hybrid_group
from paddle_tp._paddle.modes import device_type, entry_point, in_static_graph, is_eager_parameter

GroupArgument: TypeAlias = Group | Literal["auto"] | None


@entry_point
def tensor_parallel_group() -> Group | None:
    """Fleet's model-parallel group; None before `init` (or `fleet.init`) and at degree 1."""
    hybrid = hybrid_group()
    if hybrid is None or not hasattr(hybrid, "get_model_parallel_group"):
        return None
    return check_group(hybrid.get_model_parallel_group())


@entry_point
def shard_range(total: int, group: Group | None) -> tuple[int, int]:
    """This rank's (start, stop) among `total` items, the first ranks taking the remainder."""
    total = _checks.integer("total", total, minimum=0)
    group = check_group(group)
    return (0, total) if group is None else span(shard_sizes(total, group.nranks), group.rank)


def world_group() -> Group | None:
    """All ranks of the job, or None if there is only this one."""
    return check_group(default_group()) if paddle.distributed.is_initialized() else None


def meet(group: Group, other: Group) -> bool:
    """Whether they share another rank than this one."""
    return len(set(group.ranks) & set(other.ranks)) > 1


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


def stage_group() -> Group | None:
    hybrid = hybrid_group()
    return None if hybrid is None else check_group(hybrid.get_pipe_parallel_group())


def shard_sizes(total: int, ranks: int) -> list[int]:
    return [total // ranks + (rank < total % ranks) for rank in range(ranks)]


def span(sizes: Sequence[int], rank: int) -> tuple[int, int]:
    start = sum(sizes[:rank])
    return start, start + sizes[rank]


def check_group(group: Any) -> Group | None:
    """The group, or None where there is nobody to talk to."""
    if group is None:
        return None
    if not isinstance(group, Group):
        raise TypeError(f"group must be a Paddle process group or None, got {group!r}.")
    if group.nranks == 1:
        return None
    if group.rank < 0:
        raise ValueError(
            f"group holds ranks {group.ranks}, and this is rank {paddle.distributed.get_rank()}."
        )
    return group


def resolve_group(group: Any, name: str, shard: Tensor) -> Group | None:
    """`check_group`, with "auto" settled by the tensor called `name`."""
    if not isinstance(group, str):
        return check_group(group)
    _checks.choice("group, as a string,", group, ["auto"])
    fleet_group = tensor_parallel_group()
    if fleet_group is None:
        return None
    if paddle.in_dynamic_mode() and getattr(shard, "is_distributed", None) is False:
        return None
    if not (is_eager_parameter(shard) and paddle.in_dynamic_mode()):
        raise ValueError(
            f'group="auto" cannot tell whether {name} is a shard: only an eager Parameter has '
            "`is_distributed`, which .T, .astype, .detach() and static graphs lose. Pass "
            "group=paddle_tp.tensor_parallel_group() for a shard, or group=None if it is whole."
        )
    return fleet_group if shard.is_distributed else None


def is_gloo(group: Group) -> bool:
    """Whether a collective issued now has gloo's limits.

    A strict CPU rank's group says that it is NCCL's, but static graphs bypass it.
    """
    return group.backend.lower() == "gloo" or (in_static_graph() and device_type() == "cpu")


def has_fleet_kernels(group: Group) -> bool:
    """Whether `_c_identity` and `_c_concat` run now. Those for plug-ins lack some float dtypes."""
    return group.backend.lower() in ("nccl", "bkcl") and not in_static_graph()
