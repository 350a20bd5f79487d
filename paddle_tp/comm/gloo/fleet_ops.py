"""Stand-ins for the ops of fleet's own layers that gloo lacks, or whose CPU kernels only raise."""

import inspect
from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor

from paddle_tp._paddle.groups import Group, core, default_group, wrap_model_parallel_op
from paddle_tp._paddle.modes import dtype_name
from paddle_tp._paddle.tensors import cast, castable, check_tensor, computable
from paddle_tp.comm import collectives, transport
from paddle_tp.comm.gloo.mailboxes import Task, finished_task
from paddle_tp.comm.groups import is_gloo

# The dtypes of paddle/phi/kernels/gpu/c_softmax_with_cross_entropy_kernel.cu.
_GPU_LOGITS = ("float32", "float64", "float16")
_GPU_LABELS = ("int64", "int32")


def install() -> None:
    for name, stand_in in {
        "_c_identity": collectives.copy,
        "_mp_allreduce": collectives.all_reduce,
        "_c_split": lambda x, group: collectives.split(x, group, -1),
        "_c_concat": lambda x, group: collectives.gather(x, group, -1, _equal(x, group)),
    }.items():
        wrap_model_parallel_op(name, _on_gloo(stand_in))
    wrap_model_parallel_op("_c_softmax_with_cross_entropy", _cross_entropy_on_gloo)
    core.ProcessGroupGloo.reduce_scatter_tensor = _reduce_scatter_tensor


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

        return dispatch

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

    return dispatch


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
    if (outside := counts & ((label < 0) | (label >= vocab))).any():
        raise ValueError(
            f"label holds {int(label[outside][0])}, outside the vocabulary [0, {vocab}). Use "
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


def _equal(x: Tensor, group: Group) -> list[int]:
    return [x.shape[-1]] * group.nranks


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
