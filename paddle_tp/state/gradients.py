"""Finding and scaling any gradient: `main_grad`, half precision or a sparse embedding's."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddle_tp._paddle.modes import dtype_name, has_data
from paddle_tp._paddle.optimizers import (
    merged_rows,
    stored_rows,
)
from paddle_tp._paddle.tensors import FLOATS, cast, to_host
from paddle_tp.ops.matmul import widen
from paddle_tp.state.norms import (
    scalar,
)


def gradient_of(parameter: Tensor) -> Tensor | None:
    """`main_grad`, or else `grad`. None if there is none, or it has no entries."""
    held: list[Any] = [getattr(parameter, "main_grad", None), parameter.grad]
    found = [x for x in held if has_entries(x)]
    for x in found:
        if x.is_dist() or x.is_sparse() or dtype_name(x) not in FLOATS:
            raise ValueError(
                f"The gradient of {parameter.name} is auto-parallel, COO, CSR or complex. Only "
                "real dense gradients and those of sparse embeddings can be clipped."
            )
    if len(found) > 1 and not _adds_nothing(*found):
        raise ValueError(
            f"{parameter.name} has both a main_grad and a grad, and an optimizer would use only "
            "one. Wrap the model in fleet's MixPrecisionLayer, which collects both in main_grad."
        )
    return found[0] if found else None


def entries_of(gradient: Tensor) -> Tensor:
    """The gradient's entries, or a sparse one's that are not zero, in at least float32."""
    return widen(merged_rows(gradient) if gradient.is_selected_rows() else gradient)


def has_entries(gradient: Tensor | None) -> bool:
    return gradient is not None and has_data(gradient) and 0 not in gradient.shape


def clip_factor(norm: Tensor, max_norm: float) -> Tensor:
    limit = scalar(max_norm)
    return paddle.where(norm <= limit, paddle.ones_like(norm), limit / norm)


def scale_(gradients: Iterable[Tensor], factor: Tensor) -> None:
    """Multiply in place. Half precision is rounded once, after a product in float32."""
    for gradient in gradients:
        target = stored_rows(gradient) if gradient.is_selected_rows() else gradient
        wide = widen(target)
        target.copy_(cast(wide * cast(factor, dtype_name(wide)), dtype_name(target)), False)


def narrowed(norm: Tensor, gradients: Iterable[Tensor]) -> Tensor:
    return norm if any(dtype_name(x) == "float64" for x in gradients) else cast(norm, "float32")


def _adds_nothing(main: Tensor, plain: Tensor) -> bool:
    """Whether `plain` is what a loop leaves behind that moves or copies it into `main` itself."""
    values = to_host(entries_of(plain))
    return not values.any() or np.array_equal(to_host(entries_of(main)), values, equal_nan=True)
