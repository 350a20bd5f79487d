"""Kernels that only a GPU build of Paddle has."""

from paddle import Tensor, _C_ops


def fused_linear_param_grad_add(x: Tensor, dy: Tensor, total: Tensor | None) -> Tensor:
    """x.T @ dy in float32 through cuBLAS: added into `total` in place, or else a new tensor."""
    return _C_ops.fused_linear_param_grad_add(x, dy, total, None, True, False)[0]
