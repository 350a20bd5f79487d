"""Row statistics of parts of the vocabulary, and how they add up. Imports no framework."""

import math
from typing import Any

from paddle_tp._pending import Pending
from paddle_tp.head.core.loop import Shard
from paddle_tp.kernels.interface import Array, Backend, Extras, Logits, Statistics


def measure(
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
    return pack(backend.xp, part)


def pack(xp: Any, statistics: Statistics) -> Array:
    """[fields, C], followed by the K rows of the picks' scores."""
    *fields, picked = statistics
    rows = xp.stack([field for field in fields if field is not None])
    return rows if picked is None else xp.vstack([rows, picked.T])


def merge(xp: Any, parts: Array, extras: Extras) -> Statistics:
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
    return Pending(lambda: merge(xp, pending.wait(), extras))
