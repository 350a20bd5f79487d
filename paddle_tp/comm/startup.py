"""`fleet.init` with a checked layout."""

import os
from typing import Any

import paddle
import paddle.distributed as dist
from paddle.distributed import fleet

from paddle_tp import _checks
from paddle_tp._overrides import lazy_models, mkl, table
from paddle_tp._paddle.groups import default_group, environment, hybrid_group
from paddle_tp._paddle.modes import device_type
from paddle_tp._paddle.names import MissingNameError
from paddle_tp._undo import UndoLog
from paddle_tp.comm import guards
from paddle_tp.comm.gloo import repairs
from paddle_tp.comm.groups import is_gloo
from paddle_tp.comm.random_streams import draw_seeds

_LIBUV = "FLAGS_tcp_store_using_libuv"
_MAX_TIMEOUT = 1_000_000  # seconds; in milliseconds it still fits 32 bits


def init(
    *,
    tensor: int = 1,
    pipeline: int = 1,
    data: int | None = None,
    sharding: int = 1,
    strict: bool = False,
    timeout: float | None = None,
) -> Any:
    """Start fleet with these degrees of parallelism, and return its HybridCommunicateGroup.

    On CPU ranks this first repairs Paddle's gloo support. On every device it guards token slices
    and shards against fleet's wrappers. A second call with the same degrees returns the same
    group, and changes neither `strict` nor `timeout`.

    Above tensor degree 1 fleet reseeds Paddle, on all ranks alike, with a number drawn from the
    first rank's generator.

    Args:
        tensor: the ranks that share each layer's weights.
        pipeline: the number of pipeline stages.
        data: the number of data-parallel replicas. The default takes the ranks that are left.
        sharding: a further factor of data-parallel replicas, among which
            `fleet.distributed_optimizer` divides the optimizer's state (ZeRO stage 1).
        strict: make CPU ranks behave as NCCL ranks do. It has no effect on a GPU.
        timeout: the seconds for which a collective waits for the other ranks. The default is
            Paddle's for NCCL: 30 minutes, unless `PADDLE_PG_TIMEOUT` is set.
    """
    degrees = _degrees(tensor, pipeline, data, sharding, dist.get_world_size())
    strict = _checks.flag("strict", strict)
    if timeout is not None:
        timeout = _checks.number("timeout", timeout, 0, _MAX_TIMEOUT, exclusive=True)
    if not paddle.in_dynamic_mode():
        raise RuntimeError("Call paddle_tp.init before paddle.enable_static().")
    mkl.use_full_speed()
    lazy_models.install()
    if (running := hybrid_group()) is not None:
        current = {
            "mp_degree": running.get_model_parallel_world_size(),
            "pp_degree": running.get_pipe_parallel_world_size(),
            "dp_degree": running.get_data_parallel_world_size(),
            "sharding_degree": running.get_sharding_parallel_world_size(),
        }
        if current != degrees:
            raise ValueError(f"Fleet already runs with {current}, and cannot change to {degrees}.")
        guards.install(on_every_rank=True)
        return running
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = degrees
    on_gloo = False
    if timeout is not None:
        set_group_timeout(timeout)
    if dist.get_world_size() > 1:
        if _LIBUV not in os.environ:
            table.PLAIN_STORES.change(lambda log: paddle.set_flags({_LIBUV: False}))
        dist.init_parallel_env()
        if on_gloo := is_gloo(default_group()):
            repairs.before_fleet_starts(strategy, strict)
    if device_type() == "cpu":
        table.DEVICE_ID.replace(lambda _: 0)
    if degrees["mp_degree"] > 1:
        # Left to itself, fleet gives each rank a seed of its own, and replicas drift apart.
        seed = draw_seeds(default_group(), "init", 1, 2**30)[0]
        strategy.tensor_parallel_configs = {"tensor_init_seed": seed}
    fleet.init(is_collective=True, strategy=strategy, log_level="ERROR")
    if on_gloo:
        repairs.after_fleet_starts(hybrid_group(), strict)
    guards.install(on_every_rank=True)
    return hybrid_group()


def set_group_timeout(seconds: float) -> None:
    """For the groups that are made from now on."""
    milliseconds = max(round(seconds * 1000), 1)
    table.TIMEOUT.change(lambda log: log.set(environment(), "_pg_timeout", milliseconds), UndoLog())
    if environment().pg_timeout != milliseconds:
        raise MissingNameError("paddle.distributed:ParallelEnv._pg_timeout", table.TIMEOUT.feature)


def _degrees(
    tensor: int, pipeline: int, data: int | None, sharding: int, ranks: int
) -> dict[str, int]:
    tensor = _checks.integer("tensor", tensor, minimum=1)
    pipeline = _checks.integer("pipeline", pipeline, minimum=1)
    sharding = _checks.integer("sharding", sharding, minimum=1)
    if data is None:
        data = max(ranks // (tensor * pipeline * sharding), 1)
    data = _checks.integer("data", data, minimum=1)
    if (needed := tensor * pipeline * sharding * data) != ranks:
        raise ValueError(
            f"tensor={tensor}, pipeline={pipeline}, sharding={sharding} and data={data} need "
            f"{needed} ranks, but this job has {ranks}. Start it with `python -m "
            f"paddle.distributed.launch --nproc_per_node {needed}`, or change the degrees."
        )
    return {
        "mp_degree": tensor,
        "pp_degree": pipeline,
        "dp_degree": data,
        "sharding_degree": sharding,
    }
