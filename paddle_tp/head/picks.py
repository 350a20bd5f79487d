"""Objectives that look at K ids a token, its *picks*. Imports no framework.

The row pass hands over the scores of those picks, and keeps them out of its own maximum and sum.
The mass of all other ids is then a sum of its own, not 1 minus the picks', which would round to 0
for a model that is sure of them. Per-token tables are [K, C] here, as in the loop's results.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from paddle_tp._pending import Pending
from paddle_tp.head.loop import Shard
from paddle_tp.head.objectives import (
    LogProbabilities,
    LogProbRows,
    local_statistics,
    merge_statistics,
    named,
    pack_statistics,
    start_merge,
)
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

REVERSE_KL_TAIL = 1e-7
# The relative spacing of a dtype's numbers. float32's is widened for the error of a softmax's sum.
_SPACING = {"bfloat16": 2**-7, "float16": 2**-10, "float32": 2**-14, "float64": 2**-14}


@dataclass(frozen=True)
class Picks:
    """A row pass needs each id once, so repeats are merged here, on the host."""

    ids: np.ndarray  # [tokens, K]; -1 in an empty slot, and where an earlier slot has that id
    slots: np.ndarray  # [tokens, K]: the slot of `ids` that holds each given id; -1 if empty

    @classmethod
    def of(cls, ids: np.ndarray, empty: np.ndarray) -> "Picks":
        ids, places = np.where(empty, -1, ids), np.arange(ids.shape[1])
        # A GPU waits for this. Most tokens have no repeat, which a plain sort shows quickly.
        ordered, slots = np.sort(ids, 1), np.tile(places, (len(ids), 1))
        repeats = ((ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0)).any(1)
        slots[repeats] = _first_slots(ids[repeats])
        ids[slots != places], slots[empty] = -1, -1
        return cls(ids, slots)


def _first_slots(ids: np.ndarray) -> np.ndarray:
    """For each slot, the first one of its row that has the same id."""
    order = np.argsort(ids, 1, kind="stable")
    starts_run = np.diff(np.take_along_axis(ids, order, 1), axis=1, prepend=-2) != 0
    run_start = np.maximum.accumulate(np.where(starts_run, np.arange(ids.shape[1]), 0), 1)
    slots = np.empty_like(order)
    np.put_along_axis(slots, order, np.take_along_axis(order, run_start, 1), 1)
    return slots


@dataclass(frozen=True)
class TeacherClasses:
    """A teacher's log-probabilities over K + 1 classes: the picks, and all other ids."""

    log_probs: np.ndarray  # [tokens, K + 1]
    tail_is_rounding: np.ndarray  # [tokens]: the picks hold all the mass, as far as one can tell

    @classmethod
    def of(
        cls, picks: Picks, log_probs: np.ndarray, dtype: str, least_tail: float | None
    ) -> "TeacherClasses":
        """`log_probs` were stored in `dtype`. With `least_tail=None` the tail is left out."""
        if np.isnan(log_probs).any():
            raise ValueError("teacher_log_probs holds nan.")
        merged = np.where(picks.ids < 0, -np.inf, log_probs)
        tokens, repeats = np.nonzero((picks.ids < 0) & (picks.slots >= 0))
        np.logaddexp.at(merged, (tokens, picks.slots[tokens, repeats]), log_probs[tokens, repeats])
        with np.errstate(all="ignore"):
            top = merged.max(1, keepdims=True, initial=-1e300)
            log_mass = top + np.log(np.exp(merged - top).sum(1, keepdims=True))
            # Rounding log q changes q by |log q| spacings.
            entropy = -np.nan_to_num(np.exp(log_probs) * np.minimum(log_probs, 0)).sum(1)
            rounding = _SPACING[dtype] * (1 + entropy[:, None])
            if (heavy := log_mass[~(log_mass <= np.log1p(rounding))]).size:
                raise ValueError(
                    f"A token's teacher probabilities sum to {np.exp(heavy[0]):.6g}, above 1. "
                    "teacher_log_probs must be log-probabilities over the teacher's whole "
                    "vocabulary, in the dtype in which they were stored."
                )
            if least_tail is None and np.isinf(log_mass).any():
                raise ValueError(
                    "A token's teacher_log_probs are all -inf, so tail=False has nothing to "
                    "renormalise. Mark its slots as empty with ignore_index."
                )
            tail = np.maximum(-np.expm1(log_mass), 0) * (least_tail is not None)
            excess = log_mass if least_tail is None else np.maximum(log_mass, 0)
            classes = np.hstack([merged - excess, np.log(np.maximum(tail, least_tail or 0))])
        return cls(classes, (tail <= rounding)[:, 0])


@dataclass(frozen=True)
class PickedIds:
    """Distinct global ids, [tokens, K], with -1 for none. It runs the row passes that use them."""

    backend: Backend
    shard: Shard
    ids: Array
    float_ids: Array  # [K, tokens]

    @classmethod
    def of(cls, backend: Backend, shard: Shard, picks: Picks) -> "PickedIds":
        floats = backend.upload(picks.ids.T.astype(np.float64))
        return cls(backend, shard, backend.upload(picks.ids), floats)

    @property
    def count(self) -> int:
        return self.ids.shape[1]

    def score(self, logits: Logits | None, span: slice, extras: Extras) -> Pending[Statistics]:
        """The statistics of the other ids, and the picks' scores, which are -inf for none."""
        backend, xp = self.backend, self.backend.xp
        logits = None if logits is None else self._picking(logits, span)
        packed = local_statistics(backend, self.shard, logits, self._no_labels(span), None, extras)
        if logits is None:
            packed = xp.vstack([packed, xp.zeros_like(self.float_ids[:, span])])

        def finish(row: Statistics) -> Statistics:
            nothing = xp.zeros_like(row.picked) - math.inf
            return row._replace(picked=xp.where(self.float_ids[:, span] < 0, nothing, row.picked))

        return start_merge(xp, self.shard, packed, extras).then(finish)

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
            parts = [pack_statistics(xp, part) for part in (others._replace(picked=None), picked)]
            row = merge_statistics(xp, xp.stack(parts), extras)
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
