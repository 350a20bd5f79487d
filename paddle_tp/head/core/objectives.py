"""The losses, as per-token arithmetic on row statistics. Imports no framework.

With m the largest score and S = sum(exp(s - m)), log p = (s - m) - log S. The two are kept apart:
their float32 sum would lose five digits of p when scores are near 200.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from paddle_tp._pending import Pending
from paddle_tp.head.core import statistics
from paddle_tp.head.core.loop import Shard
from paddle_tp.kernels.interface import (
    Array,
    Backend,
    Coefficients,
    Distribution,
    Divergence,
    Extras,
    Logits,
    Sampling,
    SamplingBackend,
    Statistics,
)


@dataclass(frozen=True)
class ClassWeight:
    of_shard: Array | None  # [W]
    of_labels: Array  # one for each token
    total: Array  # over the vocabulary


@dataclass(frozen=True)
class Sampler:
    """What one call's `sparse_grad` needs on this rank."""

    backend: SamplingBackend
    threshold: float
    offsets: np.ndarray  # one for each token


@dataclass(frozen=True)
class LabelObjective(ABC):
    """A function of one softmax and one label. It needs one exchange a chunk.

    The last of its results is S.
    """

    backend: Backend
    shard: Shard
    labels: Array
    class_weight: ClassWeight | None = None
    sampler: Sampler | None = field(default=None, kw_only=True)

    @property
    @abstractmethod
    def extras(self) -> Extras: ...

    @abstractmethod
    def results(self, row: Statistics, span: slice) -> list[Array]: ...

    @abstractmethod
    def coefficients(self, results: Array, upstream: Array, span: slice) -> Coefficients: ...

    @property
    def column_weight(self) -> Array | None:
        return self.class_weight.of_shard if self.class_weight else None

    def score(self, logits: Logits | None, span: slice) -> Pending[Sequence[Array]]:
        packed = statistics.measure(
            self.backend, self.shard, logits, self.labels[span], self.column_weight, self.extras
        )
        pending = statistics.start_merge(self.backend.xp, self.shard, packed, self.extras)
        return Pending(lambda: self.results(pending.wait(), span))

    def gradient(self, logits: Logits, span: slice, results: Array, upstream: Array) -> Array:
        columns = self.labels[span] - self.shard.start
        terms = self.coefficients(results, upstream, span)
        if sampler := self.sampler:
            sampling = Sampling(sampler.threshold, results[-1], sampler.offsets[span])
            sampled = sampler.backend.sampled_gradient(logits, columns, terms, sampling)
            if sampled is not None:
                return sampled
        return self.backend.gradient(logits, columns, self.column_weight, terms)


@dataclass(frozen=True)
class CrossEntropy(LabelObjective):
    """(1 - e) w[y] (lse - s[y]) + e / V * sum(w (lse - s)) + z_loss * lse**2, for smoothing e."""

    smoothing: float = 0.0
    z_loss: float = 0.0
    size = 3  # loss, m, S

    @property
    def extras(self) -> Extras:
        return Extras(total=self.smoothing > 0)

    def results(self, row: Statistics, span: slice) -> list[Array]:
        log_sum = self.backend.xp.log(row.sum)
        lse = row.max + log_sum
        loss = (row.max - row.label + log_sum) * self._on_label(span)
        if row.total is not None:
            spread = lse * self._total_weight() - row.total
            loss = loss + spread * self._on_each()
        if self.z_loss:
            loss = loss + lse * lse * self.backend.scalar(self.z_loss)
        return [loss, row.max, row.sum]

    def coefficients(self, results: Array, upstream: Array, span: slice) -> Coefficients:
        top, total_exp, scale = results[1], results[2], upstream[0]
        on_label = of_p = scale * self._on_label(span)
        on_each = None
        if self.smoothing:
            on_each = scale * -self._on_each()
            of_p = of_p - on_each * self._total_weight()
        if self.z_loss:
            lse = top + self.backend.xp.log(total_exp)
            of_p = of_p + scale * lse * self.backend.scalar(2 * self.z_loss)
        return Coefficients(top, of_p / total_exp, -on_label, total=on_each)

    def _on_label(self, span: slice) -> Array:
        share = self.backend.scalar(1 - self.smoothing)
        return self.class_weight.of_labels[span] * share if self.class_weight else share

    def _on_each(self) -> Array:
        return self.backend.scalar(self.smoothing / self.shard.vocab)

    def _total_weight(self) -> Array:
        return self.class_weight.total if self.class_weight else float(self.shard.vocab)


@dataclass(frozen=True)
class LogProbabilities(LabelObjective):
    """log p[y], the logsumexp, the entropy (0 unless asked for) and the predicted id."""

    entropy: bool = False
    size = 6  # those four, m, S

    @property
    def extras(self) -> Extras:
        return Extras(moment=self.entropy, argmax=True)

    def results(self, row: Statistics, span: slice) -> list[Array]:
        xp = self.backend.xp
        log_sum = xp.log(row.sum)
        entropy = xp.zeros_like(log_sum) if row.moment is None else log_sum - row.moment / row.sum
        log_prob = row.label - row.max - log_sum
        return [log_prob, row.max + log_sum, entropy, row.argmax, row.max, row.sum]

    def coefficients(self, results: Array, upstream: Array, span: slice) -> Coefficients:
        top, total_exp = results[4], results[5]
        of_p, moment = -upstream[0], None
        if upstream.shape[0] > 1:
            of_p = of_p + upstream[1]
        if upstream.shape[0] > 2 and self.entropy:  # its gradient is -p (log p + entropy)
            of_p = of_p - upstream[2] * (results[2] - self.backend.xp.log(total_exp))
            moment = -upstream[2] / total_exp
        return Coefficients(top, of_p / total_exp, upstream[0], moment=moment)


@dataclass(frozen=True)
class Distillation:
    """A divergence between two softmaxes. Two exchanges a chunk: normalisers, then sums."""

    backend: Backend
    shard: Shard
    labels: Array  # unused by the maths; they give a chunk its length on an empty shard
    kind: Divergence
    size = 6  # loss, KL(p || r), then m and log S of the student and of the teacher

    def score(self, logits: tuple[Logits, Logits] | None, span: slice) -> Pending[Sequence[Array]]:
        backend, xp, extras = self.backend, self.backend.xp, Extras()
        parts = [
            statistics.measure(backend, self.shard, head, self.labels[span], None, extras)
            for head in logits or (None, None)
        ]
        pending = self.shard.exchange(xp.stack(parts))

        def finish() -> list[Array]:
            gathered = pending.wait()
            rows = [statistics.merge(xp, gathered[:, head], extras) for head in range(2)]
            normalisers = [value for row in rows for value in (row.max, xp.log(row.sum))]
            terms = (
                [xp.zeros_like(normalisers[0])] * 2
                if logits is None
                else list(backend.divergence(*_distributions(logits, normalisers), self.kind))
            )
            sums = xp.sum(self.shard.exchange(xp.stack(terms)).wait(), 0)
            loss = sums[0] * self.kind.share + sums[1] * (1 - self.kind.share)
            return [loss, sums[1], *normalisers]

        return Pending(finish)

    def gradient(
        self, logits: tuple[Logits, Logits], span: slice, results: Array, upstream: Array
    ) -> Array:
        student, teacher = _distributions(logits, results[2:])
        return self.backend.divergence_gradient(
            student, teacher, self.kind, results[1], upstream[0]
        )


def _distributions(
    logits: tuple[Logits, Logits], normalisers: Array
) -> tuple[Distribution, Distribution]:
    return (
        Distribution(logits[0], normalisers[0], normalisers[1]),
        Distribution(logits[1], normalisers[2], normalisers[3]),
    )
