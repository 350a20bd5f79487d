"""Puts a model's weights on the device as shards."""

import os
from collections.abc import Mapping

import paddle
from paddle.nn import Layer

from paddle_tp._paddle.groups import Group
from paddle_tp._paddle.layers import exchange_data
from paddle_tp._paddle.modes import device_type, dtype_name
from paddle_tp.comm import transport
from paddle_tp.comm.placement import Placement
from paddle_tp.plan.shard import recut


@paddle.no_grad()
def distribute(
    model: Layer,
    placements: Mapping[int, Placement],
    group: Group | None,
    weights: str | os.PathLike[str] | None,
) -> None:
    """Give each tensor the first rank's values, and cut those with a placement, which go by id."""
    if weights is not None:
        raise NotImplementedError("weights")
    if group is None:
        return
    buffers = [x for x in model.buffers() if device_type(x) == device_type()]
    for x in (*model.parameters(), *buffers):
        if x.is_floating_point() and 0 not in x.shape:
            first = transport.broadcast(x.detach(), group, 0, x.shape, dtype_name(x))
            if group.rank:
                exchange_data(x, first)
        recut(x, placements.get(id(x)))
