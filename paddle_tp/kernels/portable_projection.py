"""The portable back end's three matmuls: the logits, and the gradients of hidden and weight."""

from dataclasses import dataclass

import paddle
from paddle import Tensor

from paddle_tp._paddle.modes import dtype_name
from paddle_tp._paddle.tensors import cast, contiguous, narrow, pad


@dataclass(frozen=True)
class RowScaled:
    """The gradient `scale * values`. The matmuls apply the scale to their small operand."""

    values: Tensor  # [C, W]
    scale: Tensor  # [C, 1]


class PortableProjection:
    def __init__(self, weight: Tensor, transpose_y: bool, width: int, dtype: str) -> None:
        self.transpose_y = transpose_y
        self.axis = 0 if transpose_y else 1
        self.dtype = dtype
        self.weight = cast(contiguous(narrow(weight, self.axis, 0, width)), dtype)

    def logits(self, x: Tensor) -> Tensor:
        return paddle.matmul(x, self.weight, transpose_y=self.transpose_y)

    def input_gradient(self, gradient: Tensor | RowScaled) -> Tensor:
        if isinstance(gradient, RowScaled):
            product = self.input_gradient(gradient.values)
            return cast(product, dtype_name(gradient.scale)) * gradient.scale
        gradient = cast(gradient, self.dtype)
        return paddle.matmul(gradient, self.weight, transpose_y=not self.transpose_y)

    def weight_gradient(self, gradient: Tensor | RowScaled, x: Tensor) -> Tensor:
        if isinstance(gradient, RowScaled):
            x = cast(cast(x, dtype_name(gradient.scale)) * gradient.scale, self.dtype)
            gradient = gradient.values
        gradient = cast(gradient, self.dtype)
        left, right = (gradient, x) if self.transpose_y else (x, gradient)
        return paddle.matmul(left, right, transpose_x=True)

    def add_weight_gradient(self, total: Tensor, gradient: Tensor | RowScaled, x: Tensor) -> None:
        part = cast(self.weight_gradient(gradient, x), dtype_name(total))
        total.add_(pad(part, self.axis, total.shape[self.axis]))
