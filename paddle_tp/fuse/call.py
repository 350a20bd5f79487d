"""The state of one call of a patched model."""

import weakref
from dataclasses import dataclass, field
from typing import Any, Literal

from paddle import Tensor

from paddle_tp import _checks
from paddle_tp.fuse.report import Report
from paddle_tp.head.prepare import Options


@dataclass(frozen=True)
class PatchOptions:
    eval_logits: bool | Literal["ids"] = True
    sparse_grad: float | None = None
    metrics: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.eval_logits, str):
            _checks.choice("eval_logits, as a string,", self.eval_logits, ["ids"])
        else:
            object.__setattr__(self, "eval_logits", _checks.flag("eval_logits", self.eval_logits))
        object.__setattr__(self, "metrics", _checks.flag("metrics", self.metrics))
        sparse_grad = Options.of({"sparse_grad": self.sparse_grad}).sparse_grad
        object.__setattr__(self, "sparse_grad", sparse_grad)

    def __str__(self) -> str:
        return (
            f"in training{'' if self.eval_logits is True else ' and evaluation'}"
            + (", which returns predicted ids" if self.eval_logits == "ids" else "")
            + ("" if self.sparse_grad is None else f", with sparse_grad={self.sparse_grad:g}")
            + (", with metrics" if self.metrics else "")
        )


@dataclass
class Step:
    """An optimizer step whose micro-batches share one divisor."""

    scale: float  # of each micro-batch's summed loss
    seen: float = 0.0  # the weight of the tokens that have reached the criterion


@dataclass
class Call:
    options: PatchOptions
    report: Report
    vocabularies: frozenset[int]  # the widths at which a matmul counts as a head
    training: bool = True
    step: Step | None = None
    has_deferred: bool = False
    products: list[weakref.ref[Any]] = field(default_factory=list)  # the deferred matmuls
    losses: int = 0  # fused so far
    # The result, argument and group of fleet's latest copy into a tensor-parallel region.
    copied: tuple[Tensor, Tensor, Any] | None = None

    def watch_everything(self) -> None:
        """From the first stand-in on, any op may meet one."""
        self.has_deferred = True
