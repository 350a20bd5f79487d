"""Loading the graph that `paddle.jit.save` wrote for one rank."""

import os

import paddle

from paddle_tp._paddle.graphs import retrace_collectives
from paddle_tp._paddle.groups import Group
from paddle_tp.comm.transport import register_communicator


def load_export(path: str | os.PathLike[str]) -> paddle.nn.Layer:
    """`paddle.jit.load` for one rank's graph, with its collectives ready to run on this device.

    Every rank loads its own file, after the same `init` as the job that saved it, since a graph
    names its groups by number. On GPUs this creates a second NCCL communicator for each group.
    """

    def group_of(number: int, size: int | None) -> Group:
        group = paddle.distributed.get_group(number)
        if group is None or group.rank < 0 or group.nranks < 2 or size not in (None, group.nranks):
            raise ValueError(
                f"{os.fspath(path)} has collectives over process group {number}"
                + (f" of {size} ranks" if size else "")
                + ", and this rank is in no such group. Call paddle_tp.init as the job that saved "
                "it did, and load each rank's own file."
            )
        register_communicator(group)
        return group

    loaded = paddle.jit.load(os.fspath(path))
    retrace_collectives(loaded, group_of)
    return loaded
