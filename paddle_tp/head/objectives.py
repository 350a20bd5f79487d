"""The losses, as per-token arithmetic on row statistics. Imports no framework.

Each part of the vocabulary gives its own statistics, and they merge as in an online softmax.
With m the largest score and S = sum(exp(s - m)), log p = (s - m) - log S. The two are kept apart:
their float32 sum would lose five digits of p when scores are near 200.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from paddle_tp._pending import Pending
from paddle_tp.head.loop import Shard, no_exchange
from paddle_tp.kernels.interface import (
    Array,
    Backend,
    Coefficients,
    Distribution,
    Divergence,
    Extras,
    Logits,
    OnePassBackend,
    Sampling,
    SamplingBackend,
    SoftmaxTerms,
    Statistics,
)

Rows = TypeVar("Rows", bound=tuple)


def named(kind: type[Rows], results: Array) -> Rows:
    """The first rows of an objective's results, by name."""
    rows: Any = kind
    return rows(*(results[i] for i in range(len(rows._fields))))


def local_statistics(
    backend: Backend,
    shard: Shard,
    logits: Logits | None,
    labels: Array,
    class_weight: Array | None,
    extras: Extras,
) -> Array:
    """One part's statistics, packed as [fields, C]. `labels` and the argmax are global ids."""
    if logits is None:
        zeros = backend.zeros((labels.shape[0],))
        others = 2 + extras.total + extras.moment + extras.argmax
        return backend.xp.stack([zeros - math.inf] + [zeros] * others)
    part = backend.statistics(logits, labels - shard.start, class_weight, extras)
    if part.argmax is not None:
        part = part._replace(argmax=part.argmax + shard.start)
    return pack_statistics(backend.xp, part)


def pack_statistics(xp: Any, statistics: Statistics) -> Array:
    """[fields, C], followed by the K rows of the picks' scores."""
    *fields, picked = statistics
    rows = xp.stack([field for field in fields if field is not None])
    return rows if picked is None else xp.vstack([rows, picked.T])


def merge_statistics(xp: Any, parts: Array, extras: Extras) -> Statistics:
    """The statistics of the parts' union, from [parts, fields, C]. `picked` comes as [K, C].

    Every rank runs this on the same numbers, and so gets the same bits.
    """
    fields = (parts[:, i] for i in range(parts.shape[1]))
    top, total_exp, label = next(fields), next(fields), next(fields)
    total, moment, argmax = (
        next(fields) if on else None for on in (extras.total, extras.moment, extras.argmax)
    )
    count = 3 + extras.total + extras.moment + extras.argmax
    picked = xp.sum(parts[:, count:], 0) if parts.shape[1] > count else None
    if parts.shape[0] == 1:
        single = (top, total_exp, label, total, moment, argmax)
        return Statistics(*(None if x is None else x[0] for x in single))._replace(picked=picked)
    overall = xp.amax(top, 0)
    empty = top == -math.inf
    drop = xp.where(empty, xp.zeros_like(top), top - overall)
    factor = xp.exp(drop)
    if moment is not None:
        moment = xp.sum((moment + total_exp * drop) * factor, 0)
    if argmax is not None:
        argmax = xp.amin(xp.where(top < overall, argmax + math.inf, argmax), 0)
    total = None if total is None else xp.sum(total, 0)
    return Statistics(
        overall, xp.sum(total_exp * factor, 0), xp.sum(label, 0), total, moment, argmax, picked
    )


def start_merge(xp: Any, shard: Shard, packed: Array, extras: Extras) -> Pending[Statistics]:
    """One exchange of O(C) numbers a rank."""
    pending = shard.exchange(packed)
    return Pending(lambda: merge_statistics(xp, pending.wait(), extras))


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
    """A function of one softmax and one label. It needs one exchange a chunk."""

    backend: Backend
    shard: Shard
    labels: Array
    class_weight: ClassWeight | None = None
    sampler: Sampler | None = field(default=None, kw_only=True)

    @property
    @abstractmethod
    def extras(self) -> Extras: ...

    @abstractmethod
    def results(self, row: Statistics, span: slice) -> Sequence[Array]:
        """A chunk's rows. The last is S."""

    @abstractmethod
    def coefficients(self, results: Array, upstream: Array, span: slice) -> Coefficients: ...

    @property
    def column_weight(self) -> Array | None:
        return self.class_weight.of_shard if self.class_weight else None

    def score(self, logits: Logits | None, span: slice) -> Pending[Array]:
        packed = local_statistics(
            self.backend, self.shard, logits, self.labels[span], self.column_weight, self.extras
        )
        pending = start_merge(self.backend.xp, self.shard, packed, self.extras)
        return pending.then(lambda row: self.backend.xp.stack(list(self.results(row, span))))

    def gradient(self, logits: Logits, span: slice, results: Array, upstream: Array) -> Array:
        columns = self.labels[span] - self.shard.start
        terms = self.coefficients(results, upstream, span)
        if sampler := self.sampler:
            sampling = Sampling(sampler.threshold, results[-1], sampler.offsets[span])
            sampled = sampler.backend.sampled_gradient(logits, columns, terms, sampling)
            if sampled is not None:
                return sampled
        return self.backend.gradient(logits, columns, self.column_weight, terms)


class CrossEntropyRows(NamedTuple):
    loss: Array
    max: Array
    sum: Array


class MetricRows(NamedTuple):
    loss: Array
    max: Array
    entropy: Array
    prediction: Array
    sum: Array


@dataclass(frozen=True)
class CrossEntropy(LabelObjective):
    """(1 - e) w[y] (lse - s[y]) + e / V * sum(w (lse - s)) + z_loss * lse**2, for smoothing e."""

    smoothing: float = 0.0
    z_loss: float = 0.0
    metrics: bool = False

    @property
    def rows(self) -> type[CrossEntropyRows] | type[MetricRows]:
        return MetricRows if self.metrics else CrossEntropyRows

    @property
    def size(self) -> int:
        return len(self.rows._fields)

    @property
    def extras(self) -> Extras:
        return Extras(self.smoothing > 0, self.metrics, self.metrics, last_read=True)

    def results(self, row: Statistics, span: slice) -> CrossEntropyRows | MetricRows:
        log_sum = self.backend.xp.log(row.sum)
        lse = row.max + log_sum
        loss = (row.max - row.label + log_sum) * self._on_label(span)
        if row.total is not None:
            spread = lse * self._total_weight() - row.total
            loss = loss + spread * self._on_each()
        if self.z_loss:
            loss = loss + lse * lse * self.backend.scalar(self.z_loss)
        if self.metrics:
            return MetricRows(loss, row.max, _entropy(row, log_sum), row.argmax, row.sum)
        return CrossEntropyRows(loss, row.max, row.sum)

    def coefficients(self, results: Array, upstream: Array, span: slice) -> Coefficients:
        row: Any = named(self.rows, results)
        terms = self.terms(upstream, span)
        of_p = terms.p
        if terms.logsumexp is not None:
            of_p = of_p + terms.logsumexp * (row.max + self.backend.xp.log(row.sum))
        return Coefficients(row.max, of_p / row.sum, terms.label, total=terms.total)

    def terms(self, upstream: Array, span: slice) -> SoftmaxTerms:
        scale = upstream[0]
        on_label = of_p = scale * self._on_label(span)
        on_each = None
        if self.smoothing:
            on_each = scale * -self._on_each()
            of_p = of_p - on_each * self._total_weight()
        of_logsumexp = scale * self.backend.scalar(2 * self.z_loss) if self.z_loss else None
        return SoftmaxTerms(of_p, of_logsumexp, -on_label, on_each)

    def score_with_gradient(
        self, logits: Logits, span: slice, upstream: Array
    ) -> tuple[Array, Array] | None:
        """`score` and `gradient` in one pass, if the back end has one and nothing is exchanged."""
        backend, alone = self.backend, self.shard.exchange is no_exchange
        if not alone or self.sampler or not isinstance(backend, OnePassBackend):
            return None
        row, gradient = backend.statistics_and_gradient(
            logits, self.labels[span], self.column_weight, self.extras, self.terms(upstream, span)
        )
        return self.backend.xp.stack(list(self.results(row, span))), gradient

    def _on_label(self, span: slice) -> Array:
        share = self.backend.scalar(1 - self.smoothing)
        return self.class_weight.of_labels[span] * share if self.class_weight else share

    def _on_each(self) -> Array:
        return self.backend.scalar(self.smoothing / self.shard.vocab)

    def _total_weight(self) -> Array:
        return self.class_weight.total if self.class_weight else float(self.shard.vocab)


class LogProbRows(NamedTuple):
    log_prob: Array
    logsumexp: Array
    entropy: Array  # 0 unless asked for
    prediction: Array
    max: Array
    sum: Array


@dataclass(frozen=True)
class LogProbabilities(LabelObjective):
    """`upstream` holds the gradients of the first one, two or three of its rows."""

    entropy: bool = False
    size = len(LogProbRows._fields)

    @property
    def extras(self) -> Extras:
        return Extras(moment=self.entropy, argmax=True, last_read=True)

    def results(self, row: Statistics, span: slice) -> LogProbRows:
        xp = self.backend.xp
        log_sum = xp.log(row.sum)
        entropy = _entropy(row, log_sum) if self.entropy else xp.zeros_like(log_sum)
        log_prob = row.label - row.max - log_sum
        return LogProbRows(log_prob, row.max + log_sum, entropy, row.argmax, row.max, row.sum)

    def coefficients(self, results: Array, upstream: Array, span: slice) -> Coefficients:
        row = named(LogProbRows, results)
        of_log_prob = upstream[0]
        of_logsumexp, of_entropy = (upstream[i] if i < upstream.shape[0] else None for i in (1, 2))
        of_p, moment = -of_log_prob, None
        if of_logsumexp is not None:
            of_p = of_p + of_logsumexp
        if of_entropy is not None and self.entropy:  # its gradient is -p (log p + entropy)
            of_p = of_p - of_entropy * (row.entropy - self.backend.xp.log(row.sum))
            moment = -of_entropy / row.sum
        return Coefficients(row.max, of_p / row.sum, of_log_prob, moment=moment)


class DistillationRows(NamedTuple):
    loss: Array
    student_term: Array  # KL(p || r)
    student_max: Array
    student_log_sum: Array
    teacher_max: Array
    teacher_log_sum: Array

    def distributions(self, logits: tuple[Logits, Logits]) -> tuple[Distribution, Distribution]:
        return (
            Distribution(logits[0], self.student_max, self.student_log_sum),
            Distribution(logits[1], self.teacher_max, self.teacher_log_sum),
        )


@dataclass(frozen=True)
class Distillation:
    """A divergence between two softmaxes. Two exchanges a chunk: normalisers, then sums."""

    backend: Backend
    shard: Shard
    labels: Array  # unused by the maths; they give a chunk its length on an empty shard
    kind: Divergence
    size = len(DistillationRows._fields)

    def score(self, logits: tuple[Logits, Logits] | None, span: slice) -> Pending[Array]:
        backend, xp, extras = self.backend, self.backend.xp, Extras()
        parts = [
            local_statistics(backend, self.shard, head, self.labels[span], None, extras)
            for head in logits or (None, None)
        ]

        def finish(gathered: Array) -> Array:
            p, q = (merge_statistics(xp, gathered[:, head], extras) for head in range(2))
            zeros = xp.zeros_like(p.max)
            row = DistillationRows(zeros, zeros, p.max, xp.log(p.sum), q.max, xp.log(q.sum))
            terms = zeros, zeros
            if logits is not None:
                terms = backend.divergence(*row.distributions(logits), self.kind)
            sums = xp.sum(self.shard.exchange(xp.stack(list(terms))).wait(), 0)
            of_teacher, of_student = sums[0], sums[1]
            loss = self.kind.mix(of_teacher, of_student)
            return xp.stack(list(row._replace(loss=loss, student_term=of_student)))

        return self.shard.exchange(xp.stack(parts)).then(finish)

    def gradient(
        self, logits: tuple[Logits, Logits], span: slice, results: Array, upstream: Array
    ) -> Array:
        row = named(DistillationRows, results)
        return self.backend.divergence_gradient(
            *row.distributions(logits), self.kind, row.student_term, upstream[0]
        )


def _entropy(row: Statistics, log_sum: Array) -> Array:
    return log_sum - row.moment / row.sum
