"""The private parts of the classes that wrap a model for distributed training."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import paddle
from paddle.distributed import parallel
from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer import dygraph_sharding_optimizer
from paddle.distributed.fleet.meta_parallel import PipelineParallel, TensorParallel
from paddle.distributed.fleet.meta_parallel.pp_utils import p2p_communication
from paddle.distributed.fleet.meta_parallel.sharding import (
    group_sharded_optimizer_stage2,
    group_sharded_stage3,
)
from paddle.distributed.fleet.utils import hybrid_parallel_util

from paddle_tp._paddle.groups import Group

_PLACES = {
    "DataParallel": (paddle.DataParallel, "__init__"),
    "PipelineParallel": (PipelineParallel, "__init__"),
    "sharding stage 2": (group_sharded_optimizer_stage2.GroupShardedOptimizerStage2, "__init__"),
    "sharding stage 3": (group_sharded_stage3.GroupShardedStage3, "__init__"),
    "broadcast of parameters": (hybrid_parallel_util, "sync_params_buffers"),
    "broadcast of inputs": (TensorParallel, "_pre_forward"),
    "exchange between stages": (p2p_communication, "_p2p_helper"),
}
STAGE_1_OPTIMIZERS = ("DygraphShardingOptimizer", "DygraphShardingOptimizerV2")
_PLACES |= {
    f"{optimizer}.{method}": (getattr(dygraph_sharding_optimizer, optimizer), method)
    for optimizer in STAGE_1_OPTIMIZERS
    for method in ("reduce_gradients", "step", "clear_grad")
}


def intercept(place: str, guard: Callable[..., Any]) -> None:
    """From now on `guard(original, *arguments)` runs instead. A second call changes nothing."""
    owner, name = _PLACES[place]
    original = getattr(owner, name)
    if hasattr(original, "paddle_tp_guard"):
        return

    @functools.wraps(original)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        return guard(original, *args, **kwargs)

    vars(guarded)["paddle_tp_guard"] = guard
    setattr(owner, name, guarded)


@contextmanager
def data_parallel_syncing_over(group: Group) -> Iterator[None]:
    """Left to itself, `DataParallel` gives all ranks of the job the parameters of rank 0."""
    original = parallel.sync_params_buffers
    parallel.sync_params_buffers = functools.partial(
        original, comm_group=group, src_rank=group.ranks[0]
    )
    try:
        yield
    finally:
        parallel.sync_params_buffers = original


def one_replica() -> Any:
    """The strategy under which `DataParallel` does nothing."""
    strategy = parallel.ParallelStrategy()
    strategy.nranks = 1
    return strategy


def broadcasts_inputs(wrapper: TensorParallel) -> bool:
    strategy = wrapper._strategy
    return strategy is None or strategy.hybrid_configs["mp_configs"].need_broadcast_data


def sends_partially() -> bool:
    """Whether a pipeline engine exists whose tensor-parallel ranks each send 1 / P of a tensor."""
    hybrid = p2p_communication._hcg
    return (
        hybrid is not None
        and hybrid.get_model_parallel_world_size() > 1
        and p2p_communication._enable_partial_send_recv
    )


def count_partial_send(keywords: dict[str, Any]) -> int:
    """For the keywords of an exchange between stages: which of its engine's partial sends this is.

    The first is 1. It is 0 if the tensors go whole, as they always do without batched sends.
    """
    if not (sends_partially() and keywords.get("batch_p2p_comm", True)):
        return 0
    notes = vars(keywords["send_recv_meta"])
    notes["paddle_tp_sends"] = notes.get("paddle_tp_sends", 0) + 1
    return notes["paddle_tp_sends"]


def set_partial_sends(enabled: bool) -> None:
    """For all engines: fleet keeps the setting of the one that was built last."""
    p2p_communication._enable_partial_send_recv = enabled


@contextmanager
def whole_sends() -> Iterator[None]:
    before = p2p_communication._enable_partial_send_recv
    set_partial_sends(False)
    try:
        yield
    finally:
        set_partial_sends(before)
