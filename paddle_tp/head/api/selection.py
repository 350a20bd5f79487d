"""Picks entries from rows of scores that are spread over ranks, in messages that never grow with V.

Entries are ordered by score, and among equal scores by id, so every layout picks the same ones.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddle_tp._paddle.groups import Group
from paddle_tp._paddle.modes import device_type, dtype_name
from paddle_tp._paddle.tensors import cast
from paddle_tp.comm import transport


def best_of_part(scores: Tensor, start: int, k: int) -> Tensor:
    """[C, W] -> [2, C, min(k, W)]: the best scores and their ids, equal scores in id order."""
    width = scores.shape[1]
    k = min(k, width)
    # Which of several equal scores `topk` returns is not defined, so it only finds the threshold.
    threshold = paddle.topk(scores, k, 1)[0][:, k - 1 : k]
    earliness = paddle.arange(width, 0, -1, dtype="int32")
    rank = (scores >= threshold).astype("int32") * earliness
    rank = rank + (scores > threshold).astype("int32") * width
    columns = paddle.topk(rank, k, 1)[1]
    values = paddle.take_along_axis(scores, columns, 1, broadcast=False)
    return paddle.stack([values, (columns + start).astype(dtype_name(scores))])


def best_of_candidates(candidates: Tensor, k: int) -> Tensor:
    """The k best of `best_of_part`'s results, joined in id order; best first."""
    values, ids = candidates[0], candidates[1]
    order = paddle.argsort(-values, 1, stable=True)[:, : min(k, candidates.shape[2])]
    return paddle.stack(
        [paddle.take_along_axis(x, order, 1, broadcast=False) for x in (values, ids)]
    )


def best_of_ranks(own: Tensor, group: Group | None, widths: Sequence[int], k: int) -> Tensor:
    """One all-gather of 2 k numbers a token."""
    if group is not None:
        own = transport.start_all_gather(own, group, 2, [min(k, width) for width in widths]).wait()
    return best_of_candidates(own, k)


def draw(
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
    drawn = np.tile([[-np.inf], [np.inf]], count)  # score and id; all entries come before these
    kind: Any = _HostMass if isinstance(scores, np.ndarray) else _DeviceMass
    limit = None
    for attempt in itertools.count():
        running = None if scores is None else kind(scores, top, start, active, drawn)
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
        self, scores: Tensor, top: np.ndarray, start: int, active: np.ndarray, drawn: np.ndarray
    ) -> None:
        self.scores, self.active, dtype = scores, active, dtype_name(scores)
        if len(active) < scores.shape[0]:
            scores = paddle.gather(scores, paddle.to_tensor(active))
        before = None
        if np.isfinite(drawn[1]).any():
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
        self.totals = self.running[:, -1].numpy()

    def first_above(self, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The score and the column at which each row's running sum first exceeds its target."""
        found = paddle.searchsorted(self.running, paddle.to_tensor(target[:, None]), right=True)
        columns = np.minimum(found.numpy()[:, 0], self.running.shape[1] - 1)
        places = paddle.to_tensor(np.stack([self.active, columns], 1))
        return paddle.gather_nd(self.scores, places).numpy(), columns


class _HostMass:
    """The same in NumPy, which is faster on a CPU. The sum runs over blocks, then within one."""

    BLOCK = 256

    def __init__(
        self, scores: np.ndarray, top: np.ndarray, start: int, active: np.ndarray, drawn: np.ndarray
    ) -> None:
        self.scores, self.active, mass = scores, active, scores[active]
        before = None
        if np.isfinite(drawn[1]).any():
            score, token = drawn[:, active, None].astype(mass.dtype)
            earlier = np.arange(start, start + mass.shape[1], dtype=mass.dtype) < token
            before = (mass > score) | ((mass == score) & earlier)
        mass -= top[active, None]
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
        rest = np.clip(rest, 0, np.nextafter(running[:, -1], 0))
        columns = places[rows, (running > rest[:, None]).argmax(1)]
        return self.scores[self.active, columns], columns


def _share(values: np.ndarray, group: Group | None) -> np.ndarray:
    """Every rank's float64 values. They travel as integers, which all devices have."""
    values = np.ascontiguousarray(values, np.float64)
    if group is None:
        return values[None]
    bits = transport.start_stack(paddle.to_tensor(values.view(np.int64)), group).wait()
    return bits.numpy().view(np.float64)
