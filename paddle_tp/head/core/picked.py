"""Objectives that look at K ids a token. Imports no framework.

The row pass hands over the scores of those picks, and keeps them out of its own maximum and sum.
The mass of all other ids is then a sum of its own, not 1 minus the picks', which would round to 0
for a model that is sure of them. Per-token tables are [K, C] here, as in the loop's results.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from paddle_tp._pending import Pending
from paddle_tp.head.core import statistics
from paddle_tp.head.core.loop import Shard
from paddle_tp.head.core.objectives import LogProbabilities, LogProbRows, named
from paddle_tp.kernels.divergences import Comparison, keep, weighted
from paddle_tp.kernels.interface import (
    Array,
    Backend,
    Coefficients,
    Divergence,
    Extras,
    Logits,
    Statistics,
)


@dataclass(frozen=True)
class PickedIds:
    """Distinct global ids, [tokens, K], with -1 for none. It runs the row passes that use them."""

    backend: Backend
    shard: Shard
    ids: Array
    float_ids: Array  # [K, tokens]

    @property
    def count(self) -> int:
        return self.ids.shape[1]

    def score(self, logits: Logits | None, span: slice, extras: Extras) -> Pending[Statistics]:
        """The statistics of the other ids, and the picks' scores, which are -inf for none."""
        backend, xp = self.backend, self.backend.xp
        logits = None if logits is None else self._picking(logits, span)
        packed = statistics.measure(
            backend, self.shard, logits, self._no_labels(span), None, extras
        )
        if logits is None:
            packed = xp.vstack([packed, xp.zeros_like(self.float_ids[:, span])])

        def finish(row: Statistics) -> Statistics:
            nothing = xp.zeros_like(row.picked) - math.inf
            return row._replace(picked=xp.where(self.float_ids[:, span] < 0, nothing, row.picked))

        return statistics.start_merge(xp, self.shard, packed, extras).then(finish)

    def gradient(self, logits: Logits, span: slice, terms: Coefficients, picked: Array) -> Array:
        terms = terms._replace(label=self.backend.xp.zeros_like(terms.max), picked=picked.T)
        return self.backend.gradient(
            self._picking(logits, span), self._no_labels(span), None, terms
        )

    def _picking(self, logits: Logits, span: slice) -> Logits:
        return replace(logits, picks=self.ids[span] - self.shard.start)

    def _no_labels(self, span: slice) -> Array:
        return self.ids[span, 0] * 0 - 1


@dataclass(frozen=True)
class PickedLogProbabilities:
    """`LogProbabilities` at the picks. Its results are their K log-probabilities, then its rows.

    The first of those rows, the label's log-probability, is unused: the label is one of the picks.
    """

    picks: PickedIds
    plain: LogProbabilities

    @property
    def size(self) -> int:
        return self.picks.count + self.plain.size

    def score(self, logits: Logits | None, span: slice) -> Pending[Array]:
        xp, extras = self.picks.backend.xp, self.plain.extras

        def finish(others: Statistics) -> Array:
            picked = _of_picks(xp, others.picked, self.picks.float_ids[:, span], extras)
            parts = [statistics.pack(xp, part) for part in (others._replace(picked=None), picked)]
            row = statistics.merge(xp, xp.stack(parts), extras)
            log_probs = others.picked - row.max - xp.log(row.sum)
            return xp.vstack([log_probs, xp.stack(list(self.plain.results(row, span)))])

        return self.picks.score(logits, span, extras).then(finish)

    def gradient(self, logits: Logits, span: slice, results: Array, upstream: Array) -> Array:
        xp, count = self.picks.backend.xp, self.picks.count
        of_picks = upstream[:count]
        # The normaliser gets from all the picks together what it would get from one label.
        as_label = xp.vstack([xp.sum(of_picks, 0), upstream[count + 1 :]])
        terms = self.plain.coefficients(results[count:], as_label, span)
        below_max = results[:count] + xp.log(named(LogProbRows, results[count:]).sum)
        exp = _exp(xp, below_max)
        of_picks = of_picks + exp * terms.exp
        if terms.moment is not None:
            of_picks = of_picks + weighted(xp, exp, below_max) * terms.moment
        return self.picks.gradient(logits, span, terms, of_picks)


class TopKRows(NamedTuple):
    """The results of `TopKDistillation`. The gradient of the K picks' scores follows them."""

    loss: Array
    tail_max: Array
    tail_factor: Array  # another id's gradient is exp(s - tail_max) times this


@dataclass(frozen=True)
class TopKDistillation:
    """A divergence over K + 1 classes: the teacher's ids, and the tail of all the others."""

    picks: PickedIds
    teacher: Array  # [K + 1, tokens] log-probabilities
    tail_is_rounding: Array  # [tokens], as 0 or 1
    kind: Divergence
    tail: bool = field(kw_only=True)

    @property
    def size(self) -> int:
        return len(TopKRows._fields) + self.picks.count

    def score(self, logits: Logits | None, span: slice) -> Pending[Array]:
        return self.picks.score(logits, span, Extras(last_read=True)).then(
            lambda row: self._results(row, span)
        )

    def gradient(self, logits: Logits, span: slice, results: Array, upstream: Array) -> Array:
        row, scale = named(TopKRows, results), upstream[0]
        terms = Coefficients(row.tail_max, row.tail_factor * scale, scale)
        return self.picks.gradient(logits, span, terms, results[len(row) :] * scale)

    def _results(self, row: Statistics, span: slice) -> Array:
        xp, share = self.picks.backend.xp, self.kind.share
        zeros, no_tail = xp.zeros_like(row.sum), row.max <= -math.inf
        top = xp.amax(row.picked, 0)
        if self.tail:
            top = xp.maximum(top, row.max)
        tail = row.max - top + xp.log(row.sum) if self.tail else zeros - math.inf
        log_p = _normalised(xp, xp.vstack([row.picked - top, tail]))
        # Where the picks are all that the student has, the teacher's rounding must not cost inf.
        log_q = self.teacher[:, span]
        without_tail = _normalised(xp, xp.vstack([log_q[:-1], zeros - math.inf]))
        dropped = xp.zeros_like(log_q) + keep(xp, no_tail, self.tail_is_rounding[span])
        log_q = xp.where(dropped > 0, without_tail, log_q)

        pair = Comparison(xp, lambda x: _exp(xp, x), log_p, log_q, self.kind)
        of_teacher = xp.sum(pair.teacher_terms(), 0) if share > 0 else zeros
        of_student = xp.sum(pair.student_terms(), 0) if share < 1 else zeros
        gradient = pair.gradient(of_student, 1.0)
        rows = TopKRows(
            loss=self.kind.mix(of_teacher, of_student),
            tail_max=keep(xp, ~no_tail, row.max),
            tail_factor=keep(xp, ~no_tail, gradient[-1] / row.sum),
        )
        return xp.vstack([xp.stack(list(rows)), gradient[:-1]])


def _exp(xp: Any, x: Array) -> Array:
    """With an exact 0 for -inf, which not every CPU build of Paddle gives."""
    return keep(xp, ~(x <= -math.inf), xp.exp(x))


def _normalised(xp: Any, scores: Array) -> Array:
    """log_softmax along axis 0, of scores whose largest is not far from 0."""
    return scores - xp.log(xp.sum(_exp(xp, scores), 0))


def _of_picks(xp: Any, scores: Array, ids: Array, extras: Extras) -> Statistics:
    """The picks' own statistics, as one more part of the vocabulary."""
    top = xp.amax(scores, 0)
    below_max = scores - keep(xp, ~(top <= -math.inf), top)
    exp = _exp(xp, below_max)
    return Statistics(
        max=top,
        sum=xp.sum(exp, 0),
        label=xp.zeros_like(top),
        moment=xp.sum(weighted(xp, exp, below_max), 0) if extras.moment else None,
        argmax=xp.amin(xp.where(scores < top, ids + math.inf, ids), 0),
    )
