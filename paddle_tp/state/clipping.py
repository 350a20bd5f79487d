"""The gradient norm of a whole model, wherever its parts are."""

from collections.abc import Iterable

import paddle
from paddle import Tensor

from paddle_tp._checks import number
from paddle_tp._paddle.groups import hybrid_group
from paddle_tp._paddle.modes import dtype_name, is_tensor
from paddle_tp._paddle.tensors import cast
from paddle_tp.comm import transport
from paddle_tp.comm.groups import check_group, tensor_parallel_group
from paddle_tp.kernels.portable import accurate_sum
from paddle_tp.ops.matmul import widen


@paddle.no_grad()
def clip_grad_norm_(parameters: Iterable[Tensor] | Tensor, max_norm: float | None) -> Tensor:
    """Scale the gradients down to a global norm of `max_norm`, and return the norm before.

    It is the dense model's norm on every layout: shards add up over fleet's tensor-parallel and
    pipeline groups, and copies count once. Data-parallel ranks must have averaged their gradients
    already. It uses `main_grad` where there is one. With `max_norm=None` it only measures.
    """
    if max_norm is not None:
        max_norm = number("max_norm", max_norm, 0, exclusive=True)
    tensor_group, hybrid = tensor_parallel_group(), hybrid_group()
    first = tensor_group is None or tensor_group.rank == 0
    parameters = [parameters] if is_tensor(parameters) else parameters
    gradients, total = [], paddle.zeros([1], "float32")
    for parameter in {id(p): p for p in parameters}.values():
        gradient = parameter.main_grad if hasattr(parameter, "main_grad") else parameter.grad
        if gradient is None or not getattr(parameter, "need_clip", True):
            continue
        gradients.append(gradient)
        counts = first or getattr(parameter, "is_distributed", False)
        if counts and getattr(parameter, "is_firstly_shared", True):
            rows = (
                widen(gradient).square().reshape([-1, gradient.shape[-1] if gradient.ndim else 1])
            )
            total += cast(accurate_sum(rows.sum(1), 0), "float32")
    for group in (tensor_group, hybrid and check_group(hybrid.get_pipe_parallel_group())):
        if group:
            total = transport.start_all_reduce(total, group).wait()
    norm = total.sqrt().reshape([])
    if max_norm is not None:
        scale = max_norm / norm.clip(min=max_norm)
        for gradient in gradients:
            wide = widen(gradient)
            gradient.copy_(cast(wide * cast(scale, dtype_name(wide)), dtype_name(gradient)), False)
    return norm
