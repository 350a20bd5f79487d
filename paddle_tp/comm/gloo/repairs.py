"""The repairs that let fleet run on CPU ranks, in the plain and in the strict mode."""

import inspect
from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor

from paddle_tp._overrides import table
from paddle_tp._overrides.rows import Row
from paddle_tp._paddle.groups import Group, core, default_group
from paddle_tp._paddle.modes import dtype_name, entry_point
from paddle_tp._paddle.names import MissingNameError, lookup
from paddle_tp._paddle.tensors import cast, castable, check_tensor, computable, to_host
from paddle_tp._undo import UndoLog
from paddle_tp.comm import collectives, transport
from paddle_tp.comm.gloo import nccl, stores
from paddle_tp.comm.gloo.mailboxes import BufferedGroup, Task, finished_task
from paddle_tp.comm.groups import is_gloo

# The dtypes of paddle/phi/kernels/gpu/c_softmax_with_cross_entropy_kernel.cu.
_GPU_LOGITS = ("float32", "float64", "float16")
_GPU_LABELS = ("int64", "int32")


def before_fleet_starts(strategy: Any, strict: bool) -> None:
    """Call this once the default group exists. Only the plain mode changes `strategy`."""
    world = default_group()
    stores.extend_timeout(world.id, world.rank, world.nranks)
    table.GLOO_STORES.replace(stores.with_own_store)
    ops = {
        "_c_identity": _on_gloo(collectives.copy),
        "_mp_allreduce": _on_gloo(collectives.all_reduce),
        "_c_split": _on_gloo(lambda x, group: collectives.split(x, group, -1)),
        "_c_concat": _on_gloo(_concat),
        "_c_softmax_with_cross_entropy": _cross_entropy_on_gloo,
    }
    table.FLEET_OPS.replace(*(ops[name] for _, name in table.FLEET_OPS.sites()))
    table.GLOO_REDUCE_SCATTER.replace(lambda _: _reduce_scatter_tensor)
    table.GLOO_REDUCER.replace(_on_bare_gloo)
    if strict:
        table.STRICT_GROUPS.replace(nccl.as_strict_groups)
        _wrap_process_group(table.STRICT_GROUPS, world, nccl.StrictGroup)
        kernels = nccl.c_identity, nccl.c_concat, nccl.c_split
        table.STRICT_KERNELS.replace(*map(nccl.when_eager, kernels))
        table.STRICT_BROADCAST.replace(lambda _: _broadcast_input_data)
        return
    table.GLOO_FLOAT16.replace(_in_float32)
    # Fleet's broadcast of a model's inputs moves them to a GPU first.
    strategy.hybrid_configs["mp_configs"].need_broadcast_data = False
    # Gloo has neither batched nor partial point-to-point calls.
    strategy.hybrid_configs["pp_configs"].use_batch_p2p_comm = False
    strategy.pipeline_configs = {"enable_partial_send_recv": False}


def after_fleet_starts(hybrid: Any, strict: bool) -> None:
    """Give the pipeline's stages sends that do not block."""
    stages = hybrid.get_pipe_parallel_group()
    if stages.nranks == 1:
        return
    if not strict:
        _wrap_process_group(table.GLOO_SENDS, stages, BufferedGroup)
    neighbours = [(stages.rank + step) % stages.nranks for step in (-1, 1)]
    stages.process_group.mailboxes.connect(neighbours)


def _wrap_process_group(row: Row, group: Group, kind: type) -> None:
    wrapper = kind(group.process_group, group.name)
    row.change(lambda log: log.set(group, "_pg", wrapper), UndoLog())
    if group.process_group is not wrapper:
        raise MissingNameError("paddle.distributed.communication.group:Group._pg", row.feature)


def _broadcast_input_data(hybrid: Any, *inputs: Any, **keywords: Any) -> Any:
    """Fleet's own, less its refusal of the CPU."""
    broadcast = lookup(
        "paddle.distributed.fleet.utils.hybrid_parallel_util:_broadcast_nested_data",
        table.STRICT_BROADCAST.feature,
    )
    return broadcast(hybrid, "cpu", paddle.CPUPlace(), (inputs, keywords))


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


def _on_gloo(
    stand_in: Callable[[Tensor, Group], Tensor],
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def wrap(native: Callable[..., Any]) -> Callable[..., Any]:
        signature = inspect.signature(native)

        def dispatch(*args: Any, **kwargs: Any) -> Any:
            given = signature.bind(*args, **kwargs).arguments
            group = given.get("group") or default_group()
            if group.is_member() and is_gloo(group) and not given.get("op"):
                return stand_in(given["tensor"], group)
            return native(*args, **kwargs)

        return entry_point(dispatch)

    return wrap


def _cross_entropy_on_gloo(native: Callable[..., Any]) -> Callable[..., Any]:
    def dispatch(
        logits: Tensor,
        label: Tensor,
        group: Group | None = None,
        return_softmax: bool = False,
        ignore_index: int = -100,
    ) -> Any:
        ranks = group or default_group()
        if not ranks.is_member():
            return native(logits, label, group, return_softmax, ignore_index)
        if not is_gloo(ranks):
            check_tensor("On a GPU, ParallelCrossEntropy's logits", logits, _GPU_LOGITS)
            check_tensor("On a GPU, ParallelCrossEntropy's label", label, _GPU_LABELS)
        loss, softmax = _cross_entropy(logits, label, ranks, ignore_index, return_softmax)
        return (loss, softmax) if return_softmax else loss

    return entry_point(dispatch)


def _cross_entropy(
    logits: Tensor, label: Tensor, group: Group, ignore_index: int, with_softmax: bool
) -> tuple[Tensor, Tensor | None]:
    """Each token's loss [..., 1] from equal shards [..., V / P]. Autograd makes the gradient."""
    *tokens, width = logits.shape
    if list(label.shape) not in (tokens, [*tokens, 1]):
        raise ValueError(
            f"On CPU ranks ParallelCrossEntropy takes one label a token: logits have shape "
            f"{list(logits.shape)} and label {list(label.shape)}."
        )
    label, vocab = label.reshape([*tokens, 1]).astype("int64"), width * group.nranks
    counts = label != ignore_index
    ids = to_host(label)
    if (outside := ids[(ids != ignore_index) & ((ids < 0) | (ids >= vocab))]).size:
        raise ValueError(
            f"label holds {outside[0]}, outside the vocabulary [0, {vocab}). Use "
            f"ignore_index ({ignore_index}) for tokens that should not count."
        )
    z, dtype = computable(logits), dtype_name(logits)
    if dtype == "float16" and not z.stop_gradient:
        z.register_hook(lambda gradient: castable(gradient, dtype))
    z = z - transport.start_stack(z.detach().max(-1, keepdim=True), group).wait().max(0)
    local = label - group.rank * width
    picked = paddle.take_along_axis(z, local.clip(0, width - 1), -1, broadcast=False)
    picked = paddle.where((local >= 0) & (local < width), picked, paddle.zeros_like(picked))
    exponentials = z.exp()
    # A float32 sum over a real vocabulary comes out 1e-4 low.
    shares = [exponentials.astype("float64").sum(-1, keepdim=True), picked.astype("float64")]
    total, target = collectives.all_reduce(paddle.concat(shares, -1), group).split(2, -1)
    loss = paddle.where(counts, total.log() - target, paddle.zeros_like(total))
    softmax = exponentials.detach() / total.detach().astype(z.dtype) if with_softmax else None
    return loss.astype(dtype), None if softmax is None else cast(softmax, dtype)


def _concat(x: Tensor, group: Group) -> Tensor:
    return collectives.gather(x, group, -1, [x.shape[-1]] * group.nranks)


def _reduce_scatter_tensor(
    process_group: Any, out: Tensor, x: Tensor, op: Any, sync_op: bool = True
) -> Task:
    if op != core.ReduceOp.SUM:
        raise NotImplementedError(f"On CPU ranks reduce_scatter can only sum, got {op}.")
    ranks = process_group.size()
    group = Group(process_group.rank(), -1, list(range(ranks)), process_group)
    part = transport.start_reduce_scatter(
        x.detach(), group, 0, [x.shape[0] // ranks] * ranks
    ).wait()
    out.copy_(part, False)
    return finished_task()
