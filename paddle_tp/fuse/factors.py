"""Logits as a formula, in the form that the fused head takes."""

from dataclasses import dataclass, replace
from typing import Any

import paddle
from paddle import Tensor

from paddle_tp._paddle.groups import Group
from paddle_tp._paddle.tensors import cast
from paddle_tp.comm import collectives
from paddle_tp.ops.linear import column_parallel_linear


@dataclass(frozen=True, eq=False)
class Factors:
    """`scale * (hidden @ weight + bias)`, or `cap * tanh` of that.

    `hidden` has the logits' own layout, with its features where they have the vocabulary. With a
    group it is the same on every rank, and expects its whole gradient.
    """

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    transpose_y: bool
    dtype: str  # of the logits, as the model sees them
    group: Group | None = None  # the ranks that share the vocabulary
    sizes: tuple[int, ...] | None = None  # their shards' widths, once the model has gathered them
    axis: int = -1  # of the vocabulary; always negative
    cut: int | None = None  # the entries that are left, once the model has sliced padding off
    scale: float = 1.0
    cap: float | None = None

    @property
    def is_shard(self) -> bool:
        """Whether the model sees only this rank's part of the vocabulary."""
        return self.group is not None and self.sizes is None

    @property
    def is_product(self) -> bool:
        """Whether a sum with something else is still a matmul plus a bias."""
        return self.cap is None and self.cut is None and self.axis == -1

    @property
    def width(self) -> int:
        own = self.weight.shape[0 if self.transpose_y else 1]
        return self.cut or (sum(self.sizes) if self.sizes else own)

    @property
    def shape(self) -> list[int]:
        shape = list(self.hidden.shape)
        shape[self.axis] = self.width
        return shape

    @property
    def tensors(self) -> list[Tensor]:
        return [x for x in (self.hidden, self.weight, self.bias) if x is not None]

    def detached(self) -> "Factors":
        bias = None if self.bias is None else self.bias.detach()
        return replace(self, hidden=self.hidden.detach(), weight=self.weight.detach(), bias=bias)

    def arguments(self, labels: Tensor | None = None) -> dict[str, Any]:
        """These logits, with the vocabulary last, as the keywords of the head's functions.

        `labels` has one entry a token, in any shape.
        """
        hidden = self.hidden if self.axis == -1 else paddle.moveaxis(self.hidden, self.axis, -1)
        if labels is not None and list(hidden.shape[:-1]) != list(labels.shape):
            hidden = hidden.reshape([*labels.shape, hidden.shape[-1]])
        return ({} if labels is None else {"labels": labels}) | {
            "hidden": hidden,
            "weight": self.weight,
            "bias": self.bias,
            "transpose_y": self.transpose_y,
            "group": self.group,
            "vocab_size": self.cut,
            "softcap": None if self.cap is None else 1 / self.scale,
            "temperature": 1 / (self.scale * (self.cap or 1.0)),
        }

    def multiplied(self) -> Tensor:
        """The logits of factors for which `is_product` holds."""
        logits = column_parallel_linear(
            self.hidden, self.weight, self.bias, self.group, transpose_y=self.transpose_y
        )
        if self.sizes:
            logits = collectives.gather(logits, self.group, -1, self.sizes)
        return cast(logits if self.scale == 1 else logits * self.scale, self.dtype)
