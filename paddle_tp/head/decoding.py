"""Top-k and sampling from a sharded head, in messages that never grow with the vocabulary.

Entries are ordered by score, and among equal scores by id, so every layout picks the same ones.
The back end makes the logits. NumPy selects among them on a CPU, and Paddle's ops elsewhere.
"""

import itertools
import struct
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddle_tp._paddle.groups import Group
from paddle_tp._paddle.modes import device_type, dtype_name, entry_point, in_static_graph
from paddle_tp._paddle.tensors import cast, host_view, join, narrow, pad, sum_dtype, to_host
from paddle_tp.comm import transport
from paddle_tp.comm.agreement import checksum
from paddle_tp.comm.groups import GroupArgument
from paddle_tp.head.autograd import open_source
from paddle_tp.head.loop import spans
from paddle_tp.head.objectives import local_statistics, pack_statistics, start_merge
from paddle_tp.head.prepare import Call, prepare
from paddle_tp.head.traced import Slice, TracedHead, refuse_static_graph
from paddle_tp.kernels.interface import Array, Extras, Logits, Statistics, Transform
from paddle_tp.kernels.portable import PortableBackend

_BUFFERS = 8  # the selection's temporaries share the chunk's budget


@entry_point
def linear_top_k(
    hidden: Tensor,
    weight: Tensor,
    k: int,
    bias: Tensor | None = None,
    *,
    transpose_y: bool = False,
    softcap: float | None = None,
    temperature: float = 1.0,
    group: GroupArgument = "auto",
    vocab_size: int | None = None,
    sequence_parallel: bool = False,
    chunk_size: int | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """The k likeliest ids of each token, as (log_probs, ids), [..., k] each and best first.

    The lower id wins a tie. The log-probabilities are over the whole vocabulary, and have no
    gradient. Every rank gets the same result, for two all-gathers a chunk of O(k) numbers a
    token. The other arguments are those of `linear_cross_entropy`.
    """
    with prepare("linear_top_k", locals(), needs_labels=False, buffers=_BUFFERS) as call:
        k = _check_count("k", call.options.k, call)
        if in_static_graph():
            return _traced_top_k(call, k)
        chunks, shape = _over_chunks(call, _top_k), [*call.shape, k]
        dtype = sum_dtype(dtype_name(hidden))
        log_probs = _joined([values for values, _ in chunks], shape, dtype)
        return log_probs, _joined([ids for _, ids in chunks], shape, "int64")


@entry_point
def linear_sample(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    transpose_y: bool = False,
    softcap: float | None = None,
    group: GroupArgument = "auto",
    vocab_size: int | None = None,
    sequence_parallel: bool = False,
    chunk_size: int | None = None,
    backend: str | None = None,
) -> Tensor:
    """One id for each token, drawn from the head's softmax: int64, of hidden's leading shape.

    `top_k` keeps the k likeliest ids. `top_p` then keeps the fewest of those whose renormalised
    probability reaches it. Every rank gets the same ids: the randomness is one draw from Paddle's
    generator on the group's first rank, so `paddle.seed` makes it repeatable. The other arguments
    are those of `linear_cross_entropy`.
    """
    refuse_static_graph("linear_sample")
    with prepare(
        "linear_sample", locals(), needs_labels=False, buffers=_BUFFERS, random=True
    ) as call:
        _check_count("top_k", call.options.top_k or 1, call)
        return _joined(_over_chunks(call, _sample), call.shape, "int64")


def _check_count(name: str, k: int, call: Call) -> int:
    call.require_small_ids()
    if k > call.shard.vocab:
        raise ValueError(f"{name} is {k}, but the vocabulary has only {call.shard.vocab} entries.")
    return k


def _over_chunks(call: Call, decode: Callable[[Call, Logits | None, slice], Any]) -> list[Any]:
    rows, source = (
        call.backend.upload(call.tokens.rows),
        open_source(call, call.inputs, [False] * 3),
    )
    with np.errstate(all="ignore"):
        chunks = spans(len(call.tokens.rows), call.chunk_size)
        return [decode(call, source.logits(rows[span]), span) for span in chunks]


def _joined(parts: list[Array], shape: list[int], dtype: str) -> Tensor:
    if not parts:
        return paddle.zeros(shape, dtype)
    if not isinstance(parts[0], np.ndarray):
        return join(parts, 0).astype(dtype).reshape(shape)
    values = np.concatenate(parts).reshape(shape)
    if device_type() != "cpu":
        return paddle.to_tensor(values.astype(dtype))
    host_view(result := paddle.empty(shape, dtype))[...] = values  # far cheaper than `to_tensor`
    return result


def _top_k(call: Call, logits: Logits | None, span: slice) -> tuple[Array, Array]:
    scores = _scores(call, logits)
    best = _best(call, scores, span, call.options.k)
    return _log_probs(call.backend.xp, best[0], _normaliser(call, logits, scores, span)), best[1]


def _sample(call: Call, logits: Logits | None, span: slice) -> np.ndarray:
    options, scores, xp = call.options, _scores(call, logits), call.backend.xp
    row = _normaliser(call, logits, scores, span, needs_sum=False)
    top = row.max + 0 * xp.log(row.sum)  # not finite where the softmax is undefined
    top = top if xp is np else to_host(top)
    if not (finite := np.isfinite(top)).all():
        raise ValueError(
            f"Token {span.start + finite.argmin()} has no distribution to sample from: its logits "
            "hold NaN or +inf, or are all -inf."
        )
    uniforms = partial(_uniforms, call.seed, span)
    if options.top_k is None:
        return _draw(scores, top, call.shard.start, call.group, options.top_p, uniforms)
    best = _best(call, scores, span, options.top_k)
    values, ids = best if xp is np else to_host(best)
    places = _draw(values, top, 0, None, options.top_p, uniforms)
    return ids[np.arange(len(places)), places.astype(np.int64)]


def _uniforms(seed: int, span: slice, attempt: int) -> np.ndarray:
    """In [0, 1). A token's number depends on its position alone, not on chunks or the layout."""
    keys = (struct.pack("<3q", seed, attempt, token) for token in range(span.start, span.stop))
    return np.array([(checksum(key) >> 3) / 2**53 for key in keys])  # of the checksum's 56 bits


def _scores(call: Call, logits: Logits | None) -> Array | None:
    """[C, W]. Call this first: a back end that defers its matmul then runs it only once."""
    if logits is None:
        return None
    backend = call.backend
    raw = backend.to_tensor(logits.raw)
    if backend.xp is not np or logits.bias is not None or logits.transform != Transform():
        bias = None if logits.bias is None else backend.to_tensor(logits.bias)
        ops = PortableBackend(dtype_name(raw), device_type(raw))
        raw = ops.scores(Logits(raw, bias, logits.transform))[0]
    return backend.from_tensor(raw)


def _normaliser(
    call: Call, logits: Logits | None, scores: Array, span: slice, needs_sum: bool = True
) -> Statistics:
    """Over all ranks. Without `needs_sum`, the sum may be any positive number."""
    backend, count = call.backend, span.stop - span.start
    if isinstance(scores, np.ndarray):  # NumPy's maximum shows NaN
        top, total = scores.max(1), np.ones(count, scores.dtype)
        if needs_sum:
            total = np.exp(scores - np.maximum(top, np.finfo(top.dtype).min)[:, None]).sum(1)
        row = Statistics(top, total, total)  # nothing reads the label's score
        if call.group is None:
            return row
        packed = pack_statistics(np, row)
    else:
        no_labels = np.full(count, -1) if backend.xp is np else paddle.full([count], -1, "int64")
        packed = local_statistics(backend, call.shard, logits, no_labels, None, Extras())
    return start_merge(backend.xp, call.shard, packed, Extras()).wait()


def _log_probs(xp: Any, scores: Array, row: Statistics) -> Array:
    return scores - row.max[:, None] - xp.log(row.sum)[:, None]


def _best(call: Call, scores: Array | None, span: slice, k: int) -> Array:
    if scores is None:
        return _best_of_ranks(call, call.backend.zeros((2, span.stop - span.start, 0)), k)
    own = _best_of_part(scores, call.shard.start, k)
    return own if call.group is None and call.backend.xp is np else _best_of_ranks(call, own, k)


def _traced_top_k(call: Call, k: int) -> tuple[Tensor, Tensor]:
    traced = TracedHead(call)
    backend = traced.backend

    def reduce(part: Slice) -> list[Tensor]:
        packed = local_statistics(backend, part.shard, part.logits, no_labels, None, Extras())
        return [packed, _best_of_part(backend.scores(part.logits)[0], part.shard.start, k)]

    with paddle.no_grad():
        x = traced.hidden_matrix()
        no_labels = paddle.full_like(x[:, 0], -1, "int64")
        weight, bias = traced.parameters
        parts, candidates = traced.over_slices(x, weight, bias, reduce)
        row = traced.merged(parts, Extras())
        best = _best_of_ranks(call, _best_of_candidates(join(candidates, 2), k), k)
        log_probs = traced.by_token(_log_probs(paddle, best[0], row))
        return log_probs.detach(), traced.by_token(best[1].astype("int64"))


def _best_of_part(scores: Array, start: int, k: int) -> Array:
    """[C, W] -> [2, C, min(k, W)]: the best scores and their ids, equal scores in id order."""
    width = scores.shape[1]
    k = min(k, width)
    if isinstance(scores, np.ndarray):
        best = np.empty((2, len(scores), k), scores.dtype)
        # The k largest maxima of blocks are k entries, so no lower score can be among the best.
        peaks = np.maximum.reduceat(scores, np.arange(0, width, max(width // (4 * k), 1)), 1)
        for i, least in enumerate(np.sort(peaks, 1)[:, -k]):
            columns = (~(scores[i] < least)).nonzero()[0]
            columns = columns[np.argsort(-scores[i, columns], kind="stable")[:k]]
            best[:, i] = scores[i, columns], columns + start
        return best
    # Which of several equal scores `topk` returns is not defined, so it only finds the threshold.
    threshold = paddle.topk(scores, k, 1)[0][:, k - 1 : k]
    earliness = paddle.arange(width, 0, -1, dtype="int32")
    rank = (scores >= threshold).astype("int32") * earliness
    rank = rank + (scores > threshold).astype("int32") * width
    columns = paddle.topk(rank, k, 1)[1]
    values = paddle.take_along_axis(scores, columns, 1, broadcast=False)
    return paddle.stack([values, (columns + start).astype(dtype_name(scores))])


def _best_of_candidates(candidates: Array, k: int) -> Array:
    """The k best of `_best_of_part`'s results, joined in id order; best first."""
    values, ids = candidates[0], candidates[1]
    if isinstance(candidates, np.ndarray):
        order = np.argsort(-values, 1, kind="stable")[:, :k]
        return candidates[:, np.arange(len(order))[:, None], order]
    order = paddle.argsort(-values, 1, stable=True)[:, : min(k, candidates.shape[2])]
    return paddle.stack(
        [paddle.take_along_axis(x, order, 1, broadcast=False) for x in (values, ids)]
    )


def _best_of_ranks(call: Call, own: Array, k: int) -> Array:
    """One all-gather of 2 k numbers a token."""
    if call.group is not None:
        backend, sizes = call.backend, [min(k, width) for width in call.widths]
        parts = transport.start_stack(pad(backend.to_tensor(own), 2, max(sizes)), call.group).wait()
        own = backend.from_tensor(join([narrow(parts[i], 2, 0, n) for i, n in enumerate(sizes)], 2))
    return _best_of_candidates(own, k)


def _draw(
    scores: Tensor | np.ndarray | None,
    top: np.ndarray,
    start: int,
    group: Group | None,
    top_p: float | None,
    uniforms: Callable[[int], np.ndarray],
) -> np.ndarray:
    """One id for each row of softmax(scores), whose largest score over all ranks is `top`.

    An entry is in the nucleus if those before it weigh less than `top_p`. So draw one, weigh
    those before it, and if they are too heavy draw again among them alone. That is exact, needs
    no sort, and takes about 1 + ln(1 / top_p) rounds of two small all-gathers.
    """
    count, rank = top.shape[0], group.rank if group else 0
    active = np.arange(count)
    kind: Any = _HostMass if isinstance(scores, np.ndarray) else _DeviceMass
    if group is None and top_p is None:  # one round, with nothing to share
        running = kind(scores, top, start, active, None)
        target = (uniforms(0) * running.totals).astype(running.totals.dtype)
        return running.first_above(np.minimum(target, np.nextafter(running.totals, 0)))[1] + start
    drawn = np.tile([[-np.inf], [np.inf]], count)  # score and id; all entries come before these
    limit = None
    for attempt in itertools.count():
        running = (
            None if scores is None else kind(scores, top, start, active, drawn if attempt else None)
        )
        own = np.zeros(len(active)) if running is None else running.totals
        masses = _share(own, group)
        ends = masses.cumsum(0)
        if limit is None:
            limit = ends[-1] * (top_p or 1)
        again = (ends[-1] >= limit[active]) & (ends[-1] > 0)
        if not again.any():
            break
        target = np.minimum(uniforms(attempt)[active] * ends[-1], np.nextafter(ends[-1], 0))
        mine = again & ((ends <= target).sum(0) == rank)
        found = np.zeros((2, len(active)))
        if running is not None and mine.any():
            inside = np.maximum(target - (ends - masses)[rank], 0).astype(own.dtype)
            values, columns = running.first_above(np.minimum(inside, np.nextafter(own, 0)))
            found = np.where(mine, [values, columns + start], 0)
        del running  # before the next round makes its own
        active = active[again]
        drawn[:, active] = _share(found, group).sum(0)[:, again]
        if top_p is None or top_p == 1:
            break
    return drawn[1]


class _DeviceMass:
    """Along each active row, the running sum of exp(s - top) over entries before the drawn one."""

    def __init__(
        self,
        scores: Tensor,
        top: np.ndarray,
        start: int,
        active: np.ndarray,
        drawn: np.ndarray | None,
    ) -> None:
        self.scores, self.active, dtype = scores, active, dtype_name(scores)
        if len(active) < scores.shape[0]:
            scores = paddle.gather(scores, paddle.to_tensor(active))
        before = None
        if drawn is not None:
            score, token = paddle.to_tensor(drawn[:, active, None].astype(dtype))
            ids = paddle.arange(start, start + scores.shape[1]).astype(dtype)
            before = (scores > score) | ((scores >= score) & (ids < token))
        mass = (scores - paddle.to_tensor(top[active, None].astype(dtype))).exp_()
        del scores  # each array goes as soon as the next is made, to stay in the chunk's budget
        if before is not None:
            mass.multiply_(before.astype(dtype))
        # In float32, a running sum near 1 no longer grows by the tail's entries.
        mass = cast(mass, "float64" if device_type(mass) in ("cpu", "gpu") else dtype)
        self.running = mass.cumsum(1)
        self.totals = to_host(self.running[:, -1])

    def first_above(self, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The score and the column at which each row's running sum first exceeds its target."""
        found = paddle.searchsorted(self.running, paddle.to_tensor(target[:, None]), right=True)
        columns = np.minimum(to_host(found)[:, 0], self.running.shape[1] - 1)
        places = paddle.to_tensor(np.stack([self.active, columns], 1))
        return to_host(paddle.gather_nd(self.scores, places)), columns


class _HostMass:
    """The same in NumPy, which is faster on a CPU. The sum runs over blocks, then within one."""

    BLOCK = 256

    def __init__(
        self,
        scores: np.ndarray,
        top: np.ndarray,
        start: int,
        active: np.ndarray,
        drawn: np.ndarray | None,
    ) -> None:
        self.scores, self.active = scores, active
        mass = scores if len(active) == len(scores) else scores[active]
        before = None
        if drawn is not None:
            score, token = drawn[:, active, None].astype(mass.dtype)
            earlier = np.arange(start, start + mass.shape[1], dtype=mass.dtype) < token
            before = (mass > score) | ((mass == score) & earlier)
        mass = mass - top[active, None]
        self.mass = np.exp(mass, out=mass)
        if before is not None:
            mass *= before
        self.blocks = np.add.reduceat(mass, np.arange(0, mass.shape[1], self.BLOCK), 1)
        self.ends = self.blocks.cumsum(1, np.float64)
        self.totals = self.ends[:, -1]

    def first_above(self, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows, last = np.arange(len(target)), self.mass.shape[1] - 1
        block = (self.ends > target[:, None]).argmax(1)
        places = block[:, None] * self.BLOCK + np.arange(self.BLOCK)
        mass = self.mass[rows[:, None], np.minimum(places, last)] * (places <= last)
        running = mass.cumsum(1, np.float64)
        rest = target - self.ends[rows, block] + self.blocks[rows, block]
        rest = np.minimum(np.maximum(rest, 0), np.nextafter(running[:, -1], 0))
        columns = places[rows, (running > rest[:, None]).argmax(1)]
        return self.scores[self.active, columns], columns


def _share(values: np.ndarray, group: Group | None) -> np.ndarray:
    """Every rank's float64 values. They travel as integers, which all devices have."""
    values = np.ascontiguousarray(values, np.float64)
    if group is None:
        return values[None]
    bits = transport.start_stack(paddle.to_tensor(values.view(np.int64)), group).wait()
    return to_host(bits).view(np.float64)
