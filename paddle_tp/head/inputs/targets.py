"""Labels and their weights: their checks, and their copy to the host."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from paddle import Tensor

from paddle_tp._paddle.tensors import FLOATS, INTEGERS, check_tensor, to_host
from paddle_tp.head.inputs.options import Options
from paddle_tp.head.inputs.tokens import Tokens, select_tokens


@dataclass(frozen=True)
class Targets:
    labels: Tensor | None = None
    token_weight: Tensor | None = None
    class_weight: Tensor | None = None
    needs_labels: bool = True

    def check(self) -> None:
        if self.labels is not None or self.needs_labels:
            check_tensor("labels", self.labels, INTEGERS)
        if self.token_weight is not None:
            check_tensor("token_weight", self.token_weight, (*FLOATS, *INTEGERS, "bool"))
            if self.labels is not None and not matches(self.token_weight.shape, self.labels.shape):
                raise ValueError(
                    f"token_weight has shape {list(self.token_weight.shape)}; it must have the "
                    f"labels' shape, {list(self.labels.shape)}."
                )
        if self.class_weight is not None:
            check_tensor("class_weight", self.class_weight, FLOATS, ndim=1)

    def shape(self) -> list[int] | None:
        """That of the per-token results, if these tensors settle it."""
        given = self.token_weight if self.labels is None else self.labels
        return None if given is None else list(given.shape)

    def check_against(self, name: str, shape: Sequence[int], options: Options) -> None:
        """`shape` is that of the activation called `name`, with all ranks' tokens."""
        own, leading = self.shape(), list(shape[:-1])
        if options.sequence_parallel and options.shift and len(leading) > 1:
            raise ValueError(
                f"shift=True moves along the last label axis, but with sequence_parallel=True "
                f"{name} {list(shape)} has time on axis 0. Shift the labels yourself."
            )
        if own is None or matches(own, leading):
            return
        if len(leading) == 1 and (-1 in (*own, *leading) or math.prod(own) == leading[0]):
            if not (options.shift and own[1:] == [1]):
                return
        elif matches(own, [*leading, 1]) and not (options.shift or options.sequence_parallel):
            return
        raise ValueError(
            f"{'token_weight' if self.labels is None else 'labels'} has shape {own}, but "
            f"{'the gathered ' if options.sequence_parallel else ''}{name} has shape "
            f"{list(shape)}, which asks for {leading}."
        )

    def tokens(self, shape: Sequence[int], options: Options) -> Tokens:
        if options.shift and not len(shape):
            raise ValueError("shift=True needs labels with at least one axis, got a scalar.")
        weight = None if self.token_weight is None else to_host(self.token_weight, "float64")
        if self.labels is None:
            return select_tokens(np.zeros(shape, np.int64), weight, None, options.shift)
        labels = to_host(self.labels, "int64")
        return select_tokens(labels, weight, options.ignore_index, options.shift)

    def host_class_weight(self) -> np.ndarray | None:
        if self.class_weight is None:
            return None
        weight = to_host(self.class_weight, "float64")
        if (bad := weight[~(np.isfinite(weight) & (weight >= 0))]).size:
            raise ValueError(f"class_weight holds {bad[0]}; it must be finite and not negative.")
        return weight


def matches(shape: Sequence[int], other: Sequence[int]) -> bool:
    """Equal, apart from the sizes that a static graph does not know."""
    return len(shape) == len(other) and all(
        a == b or -1 in (a, b) for a, b in zip(shape, other, strict=True)
    )
