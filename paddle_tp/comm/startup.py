"""`fleet.init` with a checked layout."""

from typing import Any

import paddle
import paddle.distributed as dist
from paddle.distributed import fleet

from paddle_tp import _checks
from paddle_tp._paddle.groups import default_group, hybrid_group, provide_device_id
from paddle_tp._paddle.modes import device_type
from paddle_tp.comm.agreement import Agreement
from paddle_tp.comm.gloo import mailboxes, repairs
from paddle_tp.comm.groups import is_gloo


def init(*, tensor: int = 1, pipeline: int = 1, data: int | None = None) -> Any:
    """Start fleet with these degrees of parallelism, and return its HybridCommunicateGroup.

    `data` defaults to the ranks that are left over. On CPU ranks this first repairs Paddle's
    gloo support; on other devices it changes nothing in Paddle. A second call with the same
    degrees returns the same group. Above tensor degree 1 fleet reseeds Paddle, on all ranks
    alike, with a number drawn from the first rank's generator.
    """
    degrees = _degrees(tensor, pipeline, data, dist.get_world_size())
    if not paddle.in_dynamic_mode():
        raise RuntimeError("Call paddle_tp.init before paddle.enable_static().")
    if (running := hybrid_group()) is not None:
        current = {
            "mp_degree": running.get_model_parallel_world_size(),
            "pp_degree": running.get_pipe_parallel_world_size(),
            "dp_degree": running.get_data_parallel_world_size(),
        }
        if current != degrees:
            raise ValueError(f"Fleet already runs with {current}, and cannot change to {degrees}.")
        return running
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = degrees
    on_gloo = False
    if dist.get_world_size() > 1:
        if device_type() == "cpu":
            repairs.avoid_libuv()
        dist.init_parallel_env()
        if on_gloo := is_gloo(default_group()):
            repairs.repair(strategy)
    if device_type() == "cpu":
        provide_device_id()
    if degrees["mp_degree"] > 1:
        strategy.tensor_parallel_configs = {"tensor_init_seed": _shared_seed()}
    fleet.init(is_collective=True, strategy=strategy, log_level="ERROR")
    if on_gloo and degrees["pp_degree"] > 1:
        mailboxes.install(hybrid_group())
    return hybrid_group()


def _shared_seed() -> int:
    """Left to itself, fleet gives each rank a seed of its own, and replicas drift apart."""
    with Agreement(default_group()) as agreement:
        agreement.tell(int(paddle.randint(1, 2**30, [1]).item()))
    return agreement.told[0][0]


def _degrees(tensor: int, pipeline: int, data: int | None, ranks: int) -> dict[str, int]:
    tensor = _checks.integer("tensor", tensor, minimum=1)
    pipeline = _checks.integer("pipeline", pipeline, minimum=1)
    if data is None:
        data = max(ranks // (tensor * pipeline), 1)
    needed = tensor * pipeline * _checks.integer("data", data, minimum=1)
    if needed != ranks:
        raise ValueError(
            f"tensor={tensor}, pipeline={pipeline} and data={data} need {needed} ranks, but this "
            f"job has {ranks}. Start it with `python -m paddle.distributed.launch "
            f"--nproc_per_node {needed}`, or change the degrees."
        )
    return {"mp_degree": tensor, "pp_degree": pipeline, "dp_degree": int(data)}
