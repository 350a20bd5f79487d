"""The repairs that let fleet run on CPU ranks, in the plain and in the strict mode."""

from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor

from paddle_tp._paddle.groups import (
    core,
    default_group,
    replace_process_group,
    wrap_process_group_factory,
)
from paddle_tp._paddle.replacements import broadcast_inputs_on_cpu, wrap_reducer
from paddle_tp._paddle.timeouts import group_timeout, set_gloo_timeout
from paddle_tp.comm.gloo import fleet_ops, nccl, nccl_kernels, stores
from paddle_tp.comm.gloo.mailboxes import BufferedGroup


def before_fleet_starts(strategy: Any, strict: bool) -> None:
    """Call this once the default group exists. Only the plain mode changes `strategy`."""
    world = default_group()
    set_gloo_timeout(world.id, world.rank, world.nranks, group_timeout())
    wrap_process_group_factory(stores.with_own_store)
    fleet_ops.install()
    wrap_reducer(_on_bare_gloo)
    if strict:
        replace_process_group(world, nccl.StrictGroup(world.process_group, world.name))
        wrap_process_group_factory(nccl.as_strict_groups)
        nccl_kernels.install()
        broadcast_inputs_on_cpu()
        return
    # Fleet's broadcast of a model's inputs moves them to a GPU first.
    strategy.hybrid_configs["mp_configs"].need_broadcast_data = False
    # Gloo has neither batched nor partial point-to-point calls.
    strategy.hybrid_configs["pp_configs"].use_batch_p2p_comm = False
    strategy.pipeline_configs = {"enable_partial_send_recv": False}
    for name in ("all_reduce", "reduce"):
        setattr(core.ProcessGroupGloo, name, _in_float32(getattr(core.ProcessGroupGloo, name)))


def after_fleet_starts(hybrid: Any, strict: bool) -> None:
    """Give the pipeline's stages sends that do not block."""
    stages = hybrid.get_pipe_parallel_group()
    if stages.nranks == 1:
        return
    if not strict:
        replace_process_group(stages, BufferedGroup(stages.process_group, stages.name))
    neighbours = [(stages.rank + step) % stages.nranks for step in (-1, 1)]
    stages.process_group.mailboxes.connect(neighbours)


def _in_float32(reduce: Callable[..., Any]) -> Callable[..., Any]:
    """Gloo adds float16 up wrongly, and fleet sends it tied, sharded and replicated gradients."""

    def widened(process_group: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if x.dtype != paddle.float16:
            return reduce(process_group, x, *args, **kwargs)
        wide = x.detach().astype("float32")
        task = reduce(process_group, wide, *args, **kwargs)
        task.wait()
        x.detach().copy_(wide.astype("float16"), False)
        return task

    return widened


def _on_bare_gloo(reducer: Callable[..., Any]) -> Callable[..., Any]:
    """`DataParallel`'s reducer is C++, so it takes only Paddle's own groups, with their faults."""

    def create(parameters: list[Tensor], buckets: Any, sparse: Any, group: Any, *args: Any) -> Any:
        if any(parameter.dtype == paddle.float16 for parameter in parameters):
            raise ValueError(
                "On CPU ranks DataParallel would add float16 gradients up wrongly. Use bfloat16 "
                "or float32 parameters, or fleet's fused_allreduce_gradients."
            )
        return reducer(parameters, buckets, sparse, getattr(group, "gloo", group), *args)

    return create
