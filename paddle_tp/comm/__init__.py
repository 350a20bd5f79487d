"""Process groups, shard ranges and differentiable collectives."""

from paddle_tp._requirements import require_paddle

require_paddle()

from paddle_tp.comm.collectives import (  # noqa: E402
    all_gather,
    all_reduce,
    copy,
    gather,
    reduce_scatter,
    split,
)
from paddle_tp.comm.grid import Grid, Layout  # noqa: E402
from paddle_tp.comm.groups import shard_range, tensor_parallel_group  # noqa: E402
from paddle_tp.comm.startup import init  # noqa: E402

__all__ = [
    "Grid",
    "Layout",
    "all_gather",
    "all_reduce",
    "copy",
    "gather",
    "init",
    "reduce_scatter",
    "shard_range",
    "split",
    "tensor_parallel_group",
]
