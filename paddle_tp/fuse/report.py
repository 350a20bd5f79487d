"""What really ran in a patched model."""

import warnings
from collections import deque
from dataclasses import dataclass, field

import paddle
from paddle import Tensor

from paddle_tp.head.api import Metrics
from paddle_tp.head.autograd import Expectation

_UNSEEN = "they do not come straight from a matmul with a vocabulary-sized weight"


@dataclass(eq=False)
class Report:
    name: str  # of the model's class
    fused: int = 0  # losses
    unfused: int = 0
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
        self.warn(f"the full logits were made, since {self.cause or _UNSEEN}")

    def warn(self, text: str) -> None:
        if self.warning is None:
            self.warning = text
            message = f"paddle_tp.patch: in {self.name}, {text}. The loss is still the model's own."
            warnings.warn(message, stacklevel=2)

    def record(self, metrics: Metrics, training: bool) -> None:
        self.metrics = metrics
        means = paddle.stack([metrics.accuracy, metrics.entropy, paddle.ones_like(metrics.entropy)])
        sums = means.astype("float64") * metrics.tokens.astype("float64")
        self.totals[training] = self.totals.get(training, 0) + sums
