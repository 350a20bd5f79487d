"""Stand-ins for the GPU kernels under fleet's `_c_identity`, `_c_concat` and `_c_split`.

They sit below Paddle's Python, which runs as it does on a GPU. Each follows the file of its name
in paddle/phi/kernels/gpu, such as c_concat_kernel.cu, and takes only the dtypes registered there.
"""

from collections.abc import Callable
from typing import Any

import paddle
import paddle.distributed as dist
from paddle import Tensor

from paddle_tp._paddle.autograd import custom_gradient
from paddle_tp._paddle.modes import in_static_graph
from paddle_tp._paddle.replacements import wrap_kernel
from paddle_tp._paddle.tensors import FLOATS, check_tensor

_DTYPES = (*FLOATS, "int32", "int64")


def install() -> None:
    for stand_in in (c_identity, c_concat, c_split):
        wrap_kernel(stand_in.__name__, _when_eager(stand_in))


def c_identity(x: Tensor, *unused: Any) -> Tensor:
    """A copy. Fleet calls it inside a PyLayer, which has the gradient."""
    return x.contiguous().clone()


def c_concat(x: Tensor, rank: int, ranks: int, group_id: int, *unused: Any) -> Tensor:
    """An all-gather of equal parts along the last axis, whose gradient is `c_split`."""

    def gather(x: Tensor) -> Tensor:
        parts = [paddle.empty(x.shape, x.dtype) for _ in range(ranks)]
        dist.get_group(group_id).process_group.all_gather(parts, x.contiguous(), True)
        return paddle.concat(parts, -1)

    return custom_gradient(gather, lambda gradient: [c_split(gradient, rank, ranks)], [x])


def c_split(x: Tensor, rank: int, ranks: int, *unused: Any) -> Tensor:
    """This rank's part of the last axis."""
    if x.shape[-1] % ranks:
        raise ValueError(f"c_split cannot divide {x.shape[-1]} columns among {ranks} ranks.")
    return x.split(ranks, -1)[rank].contiguous().clone()


def _when_eager(stand_in: Callable[..., Tensor]) -> Callable[[Any], Callable[..., Tensor]]:
    def wrap(native: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def kernel(x: Tensor, *args: Any) -> Tensor:
            if in_static_graph():
                return native(x, *args)
            check_tensor(f"The input of {stand_in.__name__}", x, _DTYPES)
            return stand_in(x, *args)

        return kernel

    return wrap
