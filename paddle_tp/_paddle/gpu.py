"""Kernels that only a GPU build of Paddle has."""

from paddle import Tensor, _C_ops


def fused_linear_param_grad_add(x: Tensor, dy: Tensor, total: Tensor) -> Tensor:
    """total += x.T @ dy through cuBLAS, in place, where `total` is float32. GPUs only."""
    return _C_ops.fused_linear_param_grad_add(x, dy, total, None, True, False)[0]
