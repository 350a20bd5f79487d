"""What the chunk loop asks of a back end. Imports no framework.

C is the number of tokens in a chunk, H the hidden size, and W the number of true vocabulary
entries on this rank. A *raw* logit is the matmul's output. Its *score* is what the softmax sees:

    s = softcap * tanh((raw + bias) / softcap) / temperature

Row passes compute scores as they go, so only raw logits are ever stored.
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


@dataclass(frozen=True)
class Extras:
    """Which of the optional statistics a row pass makes."""

    total: bool = False
    moment: bool = False
    argmax: bool = False


class Statistics(NamedTuple):
    """Per row, [C] each. `w` is the class weight, or 1."""

    max: Array  # m = max(s)
    sum: Array  # sum(exp(s - m))
    label: Array  # the label's score, or 0 if the label is elsewhere
    total: Array | None = None  # sum(w * s)
    moment: Array | None = None  # sum(exp(s - m) * (s - m))
    argmax: Array | None = None  # the first column that holds m, as a float


class Coefficients(NamedTuple):
    """Per row, [C] each. They give the gradient of score j as

    (exp + moment * (s[j] - max)) * exp(s[j] - max) + total * w[j] + label * (j == the label)
    """

    max: Array
    exp: Array
    label: Array
    total: Array | None = None
    moment: Array | None = None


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


class Projection(Protocol):
    """One weight's three matmuls. `gradient` is whatever the back end's gradient passes return."""

    def logits(self, x: Array) -> Array:
        """[C, H] -> [C, W]. Unless the back end `overlaps`, the next call overwrites it."""

    def input_gradient(self, gradient: Array) -> Array:
        """[C, W] -> [C, H]."""

    def add_weight_gradient(self, total: Array, gradient: Array, x: Array) -> None:
        """Add a chunk's share into `total`, which has the weight's shape, padding included."""


class Backend(Protocol):
    """One call's arithmetic. Sums and gradients are float32, or float64 for float64 inputs."""

    name: str
    xp: Any  # a module with amax, amin, exp, log, stack, sum, where and zeros_like
    overlaps: bool  # whether to run one chunk's matmuls during the next one's exchange

    def chunk_tokens(self, width: int) -> int:
        """How many rows of `width` logits fit this back end's memory budget."""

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

    def add_bias_gradient(self, total: Array, gradient: Array) -> None:
        """Add the column sums into the start of `total`."""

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
class SamplingBackend(Protocol):
    """What a back end may add to serve `sparse_grad`. Without it, its gradients stay exact."""

    def repeatable(self) -> Any:
        """This back end, with logits whose every bit repeats: rounding can change the sample."""

    def sampled_gradient(
        self, logits: Logits, labels: Array, terms: Coefficients, sampling: Sampling
    ) -> Array | None:
        """An unbiased estimate of `gradient`; or None, with the logits intact, to decline."""
