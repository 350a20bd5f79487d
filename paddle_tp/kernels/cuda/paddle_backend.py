"""The CUDA back end on Paddle's tensors, allocator, matmuls and current stream."""

import numpy as np
import paddle
from paddle import Tensor

from paddle_tp._paddle.gpu import fused_linear_param_grad_add
from paddle_tp._paddle.modes import dtype_name
from paddle_tp.kernels.cuda.backend import CudaBackend
from paddle_tp.kernels.cuda.device import Pointer, Stream
from paddle_tp.kernels.cuda.projection import Product
from paddle_tp.kernels.interface import Array


class PaddleDevice:
    xp = paddle

    def stream(self) -> Stream:
        """Asked at each launch: backward may run under another `stream_guard` than forward."""
        index = int(paddle.get_device().removeprefix("gpu:"))
        handle = paddle.device.current_stream().stream_base.cuda_stream
        return Stream(index, handle, paddle.device.cuda.get_device_capability(index))

    def pointer(self, array: Tensor) -> Pointer:
        return Pointer(array.data_ptr(), dtype_name(array), tuple(array.strides), array)

    def empty(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        return paddle.empty(shape, dtype)

    def zeros(self, shape: tuple[int, ...], dtype: str = "float32") -> Tensor:
        return paddle.zeros(shape, dtype)

    def upload(self, values: np.ndarray) -> Tensor:
        # `to_tensor` would wait for the GPU. Paddle keeps pinned memory until its copy has run.
        if not values.size:
            return paddle.empty(values.shape, values.dtype.name)
        return paddle.to_tensor(values, place=paddle.CUDAPinnedPlace()).cuda(blocking=False)

    def contiguous(self, array: Tensor) -> Tensor:
        return array.contiguous()

    def matmul(self, a: Tensor, b: Tensor, transpose_b: bool) -> Tensor:
        return paddle.matmul(a, b, transpose_y=transpose_b)

    def accumulate(self, total: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
        # The op is not declared in-place: its kernel makes the output share the input's memory.
        result = fused_linear_param_grad_add(a, b, total)
        if total is not None and result.data_ptr() != total.data_ptr():
            raise RuntimeError("This Paddle's fused_linear_param_grad_add does not add in place.")
        return result


class PaddleCudaBackend(CudaBackend):
    def __init__(self, dtype: str) -> None:
        super().__init__(PaddleDevice(), dtype)

    def from_tensor(self, tensor: Tensor) -> Tensor:
        current = paddle.get_device()
        if 0 not in tensor.shape and str(tensor.place) != f"Place({current})":
            raise ValueError(
                f"The CUDA back end runs on the current device, {current}, but a tensor is on "
                f"{tensor.place}. Move it, or call paddle.set_device."
            )
        return tensor

    def to_tensor(self, array: Array) -> Tensor:
        return array.values[:, : array.projection.width] if isinstance(array, Product) else array
