"""Custom gradients and collectives inside static graphs."""

from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle import Tensor, _C_ops
from paddle.base import core
from paddle.base.framework import _dygraph_guard
from paddle.distributed.communication.group import Group
from paddle.jit.dy2static.py_layer import StaticPyLayerContext

from paddle_tp._paddle.modes import device_type, dtype_name

_COLLECTIVES = ("pd_op.all_reduce", "pd_op.all_gather", "pd_op.mp_allreduce_sum")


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


def create_graph_communicator(group: Group) -> None:
    """Let the executor find an accelerator's communicator. All ranks of `group` call this eagerly.

    `ParseDeviceContext` in paddle/fluid/framework/new_executor/instruction/instruction_util.cc
    looks it up under the group's id. `ProcessGroupBKCL` and `ProcessGroupCustom` put their own
    there at their first collective. `ProcessGroupNCCL` uses another key, so it needs a second one.
    """
    if device_type() == "gpu":
        store, key = core.create_or_get_global_tcp_store(), str(group.id)
        core.CommContextManager.create_nccl_comm_context(store, key, group.rank, group.nranks)
    else:
        paddle.distributed.all_reduce(paddle.zeros([1]), group=group)


def graph_all_reduce(x: Tensor, group: Group) -> Tensor:
    """`dist.all_reduce` refuses a group in a static graph, and `jit.save` drops it without one."""
    if _on_plug_in():
        return _plug_in_sum(x, group)
    return _C_ops.all_reduce(x, group.id, int(paddle.distributed.ReduceOp.SUM))


def graph_all_gather(x: Tensor, group: Group) -> Tensor:
    if _on_plug_in():
        parts = [x if rank == group.rank else paddle.zeros_like(x) for rank in range(group.nranks)]
        return _plug_in_sum(paddle.concat(parts), group)
    return _C_ops.all_gather(x, group.id, group.nranks)


def _on_plug_in() -> bool:
    return device_type() not in ("cpu", "gpu", "xpu")


def _plug_in_sum(x: Tensor, group: Group) -> Tensor:
    """Paddle's `all_reduce` and `all_gather` kernels for plug-ins are gloo's, and crash there."""
    wide = x.astype("float32") if dtype_name(x) == "bfloat16" else x
    # A kernel runs where its input lies, which is on the host after an op that the device lacks.
    total = _C_ops.mp_allreduce_sum(wide + paddle.zeros([], wide.dtype), group.id)
    # On the default stream the executor uses the communicator's own context, which is null.
    # A saved graph loses this setting.
    total.get_defining_op().set_execution_stream(f"group_{group.id}")
    return total.astype(x.dtype)


def last_traced_collective() -> Tensor | None:
    """A value that is ready only once the graph's latest collective has finished."""
    block = paddle.pir.get_current_insertion_point().block()
    in_backward = block.parent_op.name() == "pd_op.pylayer"
    for scope in (block, block.parent_block) if in_backward else (block,):
        for op in reversed(scope.ops):
            if op.name() in _COLLECTIVES or (op.name() == "pd_op.pylayer" and _collectives([op])):
                return next(value for value in op.results() if value.initialized())
    return None


def retrace_collectives(loaded: Any, group_of: Callable[[int, int | None], Group]) -> None:
    """Trace the collectives of a `jit.load`ed Layer again, for the current device.

    `group_of` gets each one's group id, and the group's size if the file has it.
    """
    for program in map(loaded.program, loaded._program_holder_dict):
        for op in _collectives(program.global_block().ops):
            group = group_of(op.attrs()["ring_id"], op.attrs().get("nranks"))
            trace = graph_all_gather if op.name() == "pd_op.all_gather" else graph_all_reduce
            with _dygraph_guard(None), paddle.static.program_guard(program):
                paddle.pir.set_insertion_point(op)
                op.result(0).replace_all_uses_with(trace(op.operand_source(0), group))
            op.erase()


def _collectives(ops: Sequence[Any]) -> list[Any]:
    """Those among `ops`, and inside their blocks."""
    inner = [found for op in ops for block in op.blocks() for found in _collectives(block.ops)]
    return [op for op in ops if op.name() in _COLLECTIVES] + inner
