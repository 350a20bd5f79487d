"""What the chunk loop asks of a back end. Imports no framework.

C is the number of tokens in a chunk, H the hidden size, and W the number of true vocabulary
entries on this rank. A *raw* logit is the matmul's output. Its *score* is what the softmax sees:

    s = softcap * tanh((raw + bias) / softcap) / temperature

If raw + bias is -inf, the entry is ruled out: its score is -inf also under a softcap. Raw logits
and their gradient are a back end's own objects, so it may put off any of their work.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

# A back end's own array: NumPy's, Paddle's or torch's. The loop uses arithmetic operators and
# basic slicing on it, and the functions of `Backend.xp`.
Array = Any


@dataclass(frozen=True)
class Transform:
    softcap: float | None = None
    temperature: float = 1.0


@dataclass(frozen=True)
class Logits:
    raw: Array  # [C, W]
    bias: Array | None  # [W]
    transform: Transform
    # [C, K] int64 columns, distinct within a row; those outside [0, W) are none. Row passes treat
    # these entries apart from the rest, and all labels are then elsewhere.
    picks: Array | None = None


@dataclass(frozen=True)
class Extras:
    """Which of the optional statistics a row pass makes."""

    total: bool = False
    moment: bool = False
    argmax: bool = False
    # After this pass only `gradient` reads these logits, so they may be left in another form.
    last_read: bool = False


class Statistics(NamedTuple):
    """Per row, [C] each, over the entries that are not picks. `w` is the class weight, or 1."""

    max: Array  # m = max(s)
    sum: Array  # sum(exp(s - m))
    label: Array  # the label's score, or 0 if the label is elsewhere
    total: Array | None = None  # sum(w * s)
    moment: Array | None = None  # sum(exp(s - m) * (s - m))
    argmax: Array | None = None  # the first column that holds m, as a float
    picked: Array | None = None  # [C, K]: the picks' scores, or 0 for none


class Coefficients(NamedTuple):
    """Per row, [C] each. They give the gradient of score j as

    (exp + moment * (s[j] - max)) * exp(s[j] - max) + total * w[j] + label * (j == the label)
    """

    max: Array
    exp: Array
    label: Array
    total: Array | None = None
    moment: Array | None = None
    picked: Array | None = None  # [C, K], with any strides: the whole gradient of the picks' scores


class SoftmaxTerms(NamedTuple):
    """Per row, [C] each, and known before the row is read. They give the gradient of score j as

    (p + logsumexp * the row's logsumexp) * softmax[j] + total * w[j] + label * (j == the label)
    """

    p: Array
    logsumexp: Array | None
    label: Array
    total: Array | None


@dataclass(frozen=True)
class Sampling:
    """Which entries of a gradient to keep, with p = exp(s - max) / sum.

    The label's entry and those with p >= threshold stay exact. Any other is kept with probability
    p / threshold, and then counts as if its p were the threshold.
    """

    threshold: float
    sum: Array  # [C], over the whole vocabulary
    offsets: np.ndarray  # [C], on the host: float64, uniform in [0, 1)


@dataclass(frozen=True)
class Distribution:
    """Logits with the whole vocabulary's normaliser: log p = (s - max) - log_sum."""

    logits: Logits
    max: Array
    log_sum: Array


@dataclass(frozen=True)
class Divergence:
    """share * KL(q || r) + (1 - share) * KL(p || r), for a student p and a teacher q.

    A share of 1 is the forward KL (r = p), and 0 the reverse KL (r = q). In between, r is the
    mixture share * q + (1 - share) * p, which makes it the Jensen-Shannon divergence.
    """

    share: float

    def mix(self, teacher_term: Array, student_term: Array) -> Array:
        return teacher_term * self.share + student_term * (1 - self.share)


class GradientShapes(NamedTuple):
    """Those of the inputs, padding included; None where no gradient is wanted."""

    hidden: tuple[int, ...] | None
    weight: tuple[int, ...] | None
    bias: tuple[int, ...] | None


class HeadGradients(NamedTuple):
    """They are 0 for padding and for tokens that do not count. Hidden's is this rank's share.

    An entry may be an `Unscaled` (see `head/autograd.py`).
    """

    hidden: Array | None
    weight: Array | None
    bias: Array | None


class Projection(Protocol):
    def logits(self, x: Array) -> Array:
        """[C, H] -> [C, W]. Unless the back end `overlaps`, the next call overwrites it."""


class Accumulator(Protocol):
    def add(self, rows: Array, x: Array | None, gradient: Array) -> None:
        """A chunk's gradient matmuls. `x` is those rows of hidden, if the weight's is wanted."""

    def finish(self) -> HeadGradients:
        """Called once, after any number of chunks, which may be none."""


class Backend(Protocol):
    """One call's arithmetic. Sums and gradients are float32, or float64 for float64 inputs."""

    name: str
    xp: Any  # NumPy, Paddle or torch: only functions that all three have are used
    overlaps: bool  # whether to run one chunk's matmuls during the next one's exchange

    def chunk_tokens(self, width: int) -> int:
        """How many rows of `width` logits fit this back end's memory budget."""

    def with_float32_logits(self) -> Any:
        """This back end, with the logits of half-precision inputs left unrounded."""

    def upload(self, values: np.ndarray) -> Array:
        """Integers as int64, and floats in the dtype of sums."""

    def scalar(self, value: float) -> Array:
        """A factor for arrays that keeps their precision. Mostly that is `value` itself."""

    def zeros(self, shape: tuple[int, ...]) -> Array: ...

    def take(self, matrix: Array, rows: Array) -> Array:
        """A copy of these rows, in the dtype that matmuls and row passes read."""

    def put(self, matrix: Array, rows: Array, values: Array) -> None:
        """Write these rows, from their first column on."""

    def projection(self, weight: Array, transpose_y: bool, width: int) -> Projection:
        """The matmuls of a weight's first `width` vocabulary entries."""

    def accumulator(
        self, projection: Any, shapes: GradientShapes, counted: int | None = None
    ) -> Accumulator:
        """What collects one call's gradients. Its chunks will hold `counted` tokens, if known."""

    def statistics(
        self, logits: Logits, labels: Array, class_weight: Array | None, extras: Extras
    ) -> Statistics:
        """Read each row once. `labels` are columns; those outside [0, W) are elsewhere."""

    def gradient(
        self, logits: Logits, labels: Array, class_weight: Array | None, terms: Coefficients
    ) -> Array:
        """The raw logits' gradient, which may overwrite them."""

    def divergence(
        self, student: Distribution, teacher: Distribution, kind: Divergence
    ) -> tuple[Array, Array]:
        """These columns' part of KL(q || r) and of KL(p || r); 0 where `kind` needs none."""

    def divergence_gradient(
        self,
        student: Distribution,
        teacher: Distribution,
        kind: Divergence,
        student_term: Array,
        scale: Array,
    ) -> Array:
        """`scale` times the gradient of the student's raw logits, which it may overwrite.

        `student_term` is KL(p || r) over the whole vocabulary.
        """


@runtime_checkable
class OnePassBackend(Protocol):
    """What a back end may add for rows that hold the whole vocabulary, and have no picks."""

    def statistics_and_gradient(
        self,
        logits: Logits,
        labels: Array,
        class_weight: Array | None,
        extras: Extras,
        terms: SoftmaxTerms,
    ) -> tuple[Statistics, Array]: ...


@runtime_checkable
class SamplingBackend(Protocol):
    """What a back end may add to serve `sparse_grad`. Without it, its gradients stay exact."""

    def repeatable(self) -> Any:
        """This back end, with logits whose every bit repeats: rounding can change the sample."""

    def sampled_gradient(
        self, logits: Logits, labels: Array, terms: Coefficients, sampling: Sampling
    ) -> Array | None:
        """An unbiased estimate of `gradient`; or None, with the logits intact, to decline."""
