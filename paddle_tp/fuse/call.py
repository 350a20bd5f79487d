"""One call of a patched model: its options, its state, and the report that it adds to."""

import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal

import paddle
from paddle import Tensor

from paddle_tp import _checks
from paddle_tp.head.api import Metrics
from paddle_tp.head.autograd import Expectation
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


@dataclass(eq=False)
class Report:
    """What really ran in a patched model."""

    name: str  # of the model's class
    quiet: bool = False
    fused: int = 0  # losses
    unfused: int = 0
    spared: int = 0  # the most bytes of logits that one call did not make
    cause: str | None = None  # why real logits were last made
    warning: str | None = None
    weighs_tokens: bool = False  # unequally, as DPO or class weights do; learnt in backward
    expectations: deque[Expectation] = field(default_factory=lambda: deque(maxlen=64))
    metrics: Metrics | None = None
    # Right predictions, entropy and tokens since the last log, in training and in evaluation.
    totals: dict[bool, Tensor] = field(default_factory=dict)

    def __str__(self) -> str:
        if not (self.fused or self.unfused or self.warning):
            return f"{self.name}: no loss has reached the patch yet"
        counts = f"{self.name}: {self.fused} of {self.fused + self.unfused} losses were fused"
        return counts if self.warning is None else f"{counts}; {self.warning}"

    def note_made(self, cause: str, after_loss: bool) -> None:
        """Until a loss takes them, they may be an MLP's output, or what the caller asked for."""
        self.cause = cause
        if after_loss:
            self.warn(f"the full logits were made, since {cause}")

    def note_unfused(self) -> None:
        self.unfused += 1
        unseen = "they do not come straight from a matmul with a vocabulary-sized weight"
        self.warn(f"the full logits were made, since {self.cause or unseen}")

    def warn(self, text: str) -> None:
        if self.warning is None and not self.quiet:
            self.warning = text
            warnings.warn(f"paddle_tp.patch: in {self.name}, {text}.", stacklevel=2)

    def record(self, metrics: Metrics, training: bool) -> None:
        self.metrics = metrics
        means = paddle.stack([metrics.accuracy, metrics.entropy, paddle.ones_like(metrics.entropy)])
        sums = means.astype("float64") * metrics.tokens.astype("float64")
        self.totals[training] = self.totals.get(training, 0) + sums


@dataclass
class Step:
    """An optimizer step whose micro-batches share one divisor."""

    scale: float  # of each micro-batch's summed loss
    seen: float = 0.0  # the weight of the tokens that have reached the criterion


@dataclass(eq=False)
class Call:
    options: PatchOptions
    report: Report
    vocabularies: frozenset[int]  # the widths at which a matmul counts as a head
    training: bool = True
    step: Step | None = None
    products: list[Any] = field(default_factory=list)  # each `lazy.Product`, in their order
    losses: int = 0  # fused so far
    # The result, argument and group of fleet's latest copy into a tensor-parallel region.
    copied: tuple[Tensor, Tensor, Any] | None = None
    overrides: ExitStack = field(default_factory=ExitStack)  # the rows that are in force for it

    def add(self, product: Any) -> None:
        self.products.append(product)


current: ContextVar[Call | None] = ContextVar("patched call", default=None)


@contextmanager
def setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def suspended() -> AbstractContextManager[None]:
    """Nothing is deferred in this block."""
    return setting(current, None)
