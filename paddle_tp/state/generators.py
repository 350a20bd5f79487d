"""One rank's random states, as JSON can hold them."""

from typing import Any

import paddle

from paddle_tp._paddle.groups import hybrid_group
from paddle_tp._paddle.modes import device_type
from paddle_tp.comm.random_streams import random_states, set_random_states

__all__ = ["job_layout", "random_states", "set_random_states"]


def job_layout() -> dict[str, Any]:
    """What must be unchanged for a rank's random states to mean the same in another job."""
    degrees = {}
    if (hybrid := hybrid_group()) is not None:
        topology = hybrid.topology()
        degrees = {axis: topology.get_dim(axis) for axis in topology.get_hybrid_group_names()}
    return {
        "device": device_type(),
        "ranks": paddle.distributed.get_world_size(),
        "degrees": [[axis, degree] for axis, degree in degrees.items() if degree > 1],
    }
