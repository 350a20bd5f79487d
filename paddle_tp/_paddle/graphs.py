"""Custom gradients and collectives inside static graphs."""

from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle import Tensor, _C_ops
from paddle.base import core
from paddle.distributed.communication.group import Group
from paddle.jit.dy2static.py_layer import StaticPyLayerContext


def trace_custom_gradient(
    output: Tensor,
    inputs: Sequence[Tensor],
    backward: Callable[..., Sequence[Tensor | None]],
    save_inputs: bool,
) -> Tensor:
    """`output`, which was traced from detached `inputs`, with `backward` as its gradient.

    Paddle calls `backward` later, on a copy of the graph, so it may use no traced value but its
    arguments: the output's gradient, and with `save_inputs` the inputs.
    """
    context = StaticPyLayerContext()

    def forward(value: Tensor, *values: Tensor) -> Tensor:
        if save_inputs:
            context.save_for_backward(*values)
        return paddle.assign(value)

    def differentiate(gradient: Tensor) -> list[Tensor | None]:
        return [None, *backward(gradient, *(context.saved_tensor() if save_inputs else ()))]

    result = paddle.static.nn.static_pylayer(forward, [output, *inputs], differentiate)
    result.stop_gradient = False
    return result


def register_nccl_communicator(group: Group) -> None:
    """Let the executor find a communicator for `group`. All its ranks must call this.

    `ParseDeviceContext` in paddle/fluid/framework/new_executor/instruction/instruction_util.cc
    looks up that of `all_reduce` and `all_gather` under the group's id, where only static groups
    keep theirs. A second call changes nothing.
    """
    store = core.create_or_get_global_tcp_store()
    core.CommContextManager.create_nccl_comm_context(store, str(group.id), group.rank, group.nranks)


def graph_all_reduce(x: Tensor, group: Group) -> Tensor:
    """`dist.all_reduce` refuses a group in a static graph, and `jit.save` drops it without one."""
    return _C_ops.all_reduce(x, group.id, int(paddle.distributed.ReduceOp.SUM))


def graph_all_gather(x: Tensor, group: Group) -> Tensor:
    return _C_ops.all_gather(x, group.id, group.nranks)


def last_traced_collective() -> Tensor | None:
    """A value that is ready only once the graph's latest collective has finished."""

    def communicates(op: Any) -> bool:
        if op.name() == "pd_op.pylayer":
            return any(communicates(inner) for block in op.blocks() for inner in block.ops)
        return op.name() in ("pd_op.all_reduce", "pd_op.all_gather")

    block = paddle.pir.get_current_insertion_point().block()
    in_backward = block.parent_op.name() == "pd_op.pylayer"
    for scope in (block, block.parent_block) if in_backward else (block,):
        for op in filter(communicates, reversed(scope.ops)):
            return next(value for value in op.results() if value.initialized())
    return None
