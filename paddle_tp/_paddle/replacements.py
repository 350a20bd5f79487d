"""The places in Paddle where strict CPU ranks and the guards of fleet's wrappers step in."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
import paddle
from paddle import Tensor, _C_ops
from paddle.base import core
from paddle.distributed.fleet.meta_parallel import tensor_parallel
from paddle.distributed.fleet.utils import hybrid_parallel_util

Wrap: TypeAlias = Callable[[Callable[..., Any]], Callable[..., Any]]


def memory_of(x: Tensor) -> np.ndarray:
    """The bytes of a contiguous CPU tensor, which stay valid if fleet releases the tensor.

    As with NCCL, autograd does not see a write to them.
    """
    owner = core.DenseTensor()
    owner._share_data_with(x.get_tensor())
    layout = {"shape": (x.size * x.element_size(),), "typestr": "|u1", "version": 3}
    layout["data"] = x.data_ptr(), False
    return np.asarray(SimpleNamespace(owner=owner, __array_interface__=layout))


def wrap_kernel(name: str, wrap: Wrap) -> None:
    setattr(_C_ops, name, wrap(getattr(_C_ops, name)))


def wrap_reducer(wrap: Wrap) -> None:
    """Replace the constructor of the object with which `DataParallel` averages gradients."""
    core.EagerReducer = wrap(core.EagerReducer)


def broadcast_inputs_on_cpu() -> None:
    """Fleet's broadcast of a model's inputs, less its refusal of the CPU."""

    def broadcast_input_data(hybrid: Any, *inputs: Any, **keywords: Any) -> Any:
        everything = inputs, keywords
        return hybrid_parallel_util._broadcast_nested_data(
            hybrid, "cpu", paddle.CPUPlace(), everything
        )

    for module in (hybrid_parallel_util, tensor_parallel):
        module.broadcast_input_data = broadcast_input_data
