"""Fleet's process groups, strategy and native collectives, looked up when they are needed."""

from typing import Any

import paddle
from paddle import Tensor
from paddle.base import core
from paddle.distributed.communication.group import Group

from paddle_tp._paddle.names import lookup

__all__ = ["Group", "core"]


def hybrid_group() -> Any:
    """Fleet's HybridCommunicateGroup, or None before `fleet.init`."""
    if paddle.distributed.get_world_size() > 1:  # it may have been built without `fleet.init`
        return lookup("paddle.distributed.fleet.base.topology:_HYBRID_PARALLEL_GROUP", "ranks")
    try:
        return paddle.distributed.fleet.get_hybrid_communicate_group()
    except (AttributeError, AssertionError):  # how fleet says that it has not been started
        return None


def fleet_strategy() -> Any:
    """The strategy that `fleet.distributed_model` will read."""
    return lookup("paddle.distributed.fleet:fleet._user_defined_strategy", "fleet's strategy")


def default_group() -> Group:
    return lookup("paddle.distributed.collective:_get_default_group", "ranks")()


def default_store() -> Any:
    """The key-value store that all ranks share."""
    return lookup("paddle.distributed.collective:_default_store", "CPU ranks")


def environment() -> Any:
    """Paddle's record of this rank's environment, from which new groups take their timeout."""
    return lookup("paddle.distributed.collective:_get_global_env", "timeouts")()


def c_identity(x: Tensor, group: Group) -> Tensor:
    copy = lookup("paddle.distributed.fleet.layers.mpu.mp_ops:_c_identity", "`comm.copy`")
    return copy(x, group=group)


def c_concat(x: Tensor, group: Group) -> Tensor:
    concat = lookup("paddle.distributed.fleet.layers.mpu.mp_ops:_c_concat", "gathering features")
    return concat(x, group=group)
