"""Kernels that only a GPU build of Paddle has.

The two halves of the RMS norm follow paddle/phi/kernels/legacy/gpu/layer_norm_cuda_kernel.cu. Both
take a matrix with at least one row, and a weight of its dtype, which is float32 or bfloat16:
float16 is not registered, and float64 is registered but not computed.
"""

import functools

from paddle import Tensor, _C_ops
from paddle.base import core

from paddle_tp._paddle.modes import device_type, dtype_name, in_static_graph

_NAMES = ("fused_rms_norm_ext", "fused_rms_norm_ext_grad")


def fused_linear_param_grad_add(x: Tensor, dy: Tensor, total: Tensor | None) -> Tensor:
    """x.T @ dy in float32 through cuBLAS: added into `total` in place, or else a new tensor."""
    return _C_ops.fused_linear_param_grad_add(x, dy, total, None, True, False)[0]


def has_fused_rms_norm(x: Tensor) -> bool:
    """Whether the kernels can serve `x`, with float16 widened to float32."""
    if in_static_graph() or device_type(x) != "gpu" or dtype_name(x) == "float64":
        return False
    return x.size < 2**31 and _is_built()  # they index with 32 bits


def fused_rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """The result, and each row's inverse root mean square."""
    y, inverse = _C_ops.fused_rms_norm_ext(x, weight, epsilon)
    return y, inverse


def fused_rms_norm_grad(
    x: Tensor, weight: Tensor, inverse: Tensor, dy: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    """Both gradients. Autograd passes a null pointer for one that it does not need.

    The kernel writes x's gradient without a check, and in some versions the weight's too.
    """
    of_x, of_weight = _C_ops.fused_rms_norm_ext_grad(x, weight, inverse, dy, epsilon)
    return of_x, of_weight


@functools.cache
def _is_built() -> bool:
    """A build has the Python functions whether or not it has their kernels."""
    kernels = core._get_registered_phi_kernels()
    return all(
        hasattr(_C_ops, name) and any("GPU" in key for key in kernels.get(name, ()))
        for name in _NAMES
    )
