"""Fleet's process groups, its native collectives, and the places where CPU ranks need repair."""

from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor
from paddle.base import core
from paddle.distributed import collective
from paddle.distributed.communication.group import Group
from paddle.distributed.fleet.base import topology
from paddle.distributed.fleet.layers.mpu import mp_ops

from paddle_tp._paddle.modes import entry_point

__all__ = ["Group", "core"]


def hybrid_group() -> Any:
    """Fleet's HybridCommunicateGroup, or None before `fleet.init`."""
    return topology._HYBRID_PARALLEL_GROUP


def c_identity(x: Tensor, group: Group) -> Tensor:
    return mp_ops._c_identity(x, group=group)


def c_concat(x: Tensor, group: Group) -> Tensor:
    return mp_ops._c_concat(x, group=group)


def wrap_process_group_factory(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Replace the function through which `new_group` creates every process group."""
    collective._new_process_group_impl = wrap(collective._new_process_group_impl)


def wrap_model_parallel_op(
    name: str, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]
) -> None:
    """Replace one of fleet's `_c_*` functions in both modules that export it."""
    replacement = entry_point(wrap(getattr(mp_ops, name)))
    setattr(mp_ops, name, replacement)
    setattr(collective, name, replacement)


def default_group() -> Group:
    return collective._get_default_group()


def default_store() -> Any:
    """The key-value store that all ranks share."""
    return collective._default_store


def provide_device_id() -> None:
    """`PipelineLayer` reads this attribute, which a CPU build of Paddle never sets."""
    paddle.distributed.ParallelEnv._device_id = 0


def replace_process_group(group: Group, process_group: Any) -> None:
    group._pg = process_group
