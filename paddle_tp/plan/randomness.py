"""Random numbers that agree where the ranks hold copies, and differ where they hold shards."""

from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import paddle
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker

from paddle_tp._paddle.groups import Group
from paddle_tp.comm.agreement import Agreement

STREAM = "paddle_tp.parallelize"


def align_generators(group: Group) -> int:
    """Reseed Paddle's generator if the ranks' differ. Returns a seed for this rank's own stream."""
    state = paddle.get_rng_state()
    with Agreement(group, "parallelize: the seed") as agreement:
        agreement.tell(int(paddle.randint(0, 2**31 - 1, [1]).item()))
    paddle.set_rng_state(state)
    draws = [draw for (draw,) in agreement.told]
    if len(set(draws)) > 1:
        paddle.seed(draws[0])
    entropy = [draws[0], group.ranks[group.rank]]
    return int(np.random.SeedSequence(entropy).generate_state(1)[0] >> 1)


class OwnStream:
    """This rank's stream in fleet's tracker, from which `recompute` and checkpoints restore it."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._restart()

    def use(self) -> AbstractContextManager[None]:
        if STREAM not in get_rng_state_tracker().states_:  # a trainer has reset the tracker
            self._restart()
        return get_rng_state_tracker().rng_state(STREAM)

    def _restart(self) -> None:
        tracker, host_state = get_rng_state_tracker(), paddle.get_rng_state("cpu")
        if STREAM not in tracker.states_:
            tracker.seeds_.discard(self._seed)
            tracker.add(STREAM, self._seed)
        with tracker.rng_state(STREAM):
            paddle.seed(self._seed)
        paddle.set_rng_state(host_state, "cpu")  # which `seed` resets on a GPU too


class Masks:
    """Makes one call of an attention layer or MLP draw from the own stream between its linears.

    It swaps the generator's state rather than the generator, so that a recompute of any part of
    the call makes the same swaps, and leaves nothing behind.
    """

    def __init__(self, stream: OwnStream) -> None:
        self._stream, self._running = stream, True
        self._first: Any = None  # the linear at which the own stream began
        self._own: Any = None
        self._shared: Any = None

    def begin(self, linear: Any) -> None:
        if self._first is None and self._running:
            self._first, self._shared = linear, paddle.get_rng_state()
            with self._stream.use():
                self._own = paddle.get_rng_state()
            paddle.set_rng_state(self._own)
        elif linear is self._first and not self._running:
            paddle.set_rng_state(self._own)

    def end(self) -> None:
        if self._first is None:
            return
        if self._running:
            self._running, state = False, paddle.get_rng_state()
            with self._stream.use():
                paddle.set_rng_state(state)
        paddle.set_rng_state(self._shared)

    def close(self) -> None:
        if self._running:
            self.end()
