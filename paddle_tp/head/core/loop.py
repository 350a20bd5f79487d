"""The chunk loop. It imports no framework, so one loop serves every device and every loss.

For each chunk of tokens, a *source* makes the logits, and an *objective* reduces them to a few
numbers per token, which is all that ranks exchange. If gradients are wanted, the objective then
turns the logits into their own gradient, in place, and the source carries that back to its inputs.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np

from paddle_tp._pending import Pending
from paddle_tp.kernels.interface import Array, Backend

# Starts gathering every rank's array along a new first axis.
Exchange = Callable[[Array], Pending[Array]]


def no_exchange(array: Array) -> Pending[Array]:
    return Pending(lambda: array[None])


@dataclass(frozen=True)
class Shard:
    """This rank's part of the true vocabulary: ids `start` to `start + width` of `vocab`."""

    start: int
    width: int
    vocab: int
    exchange: Exchange = no_exchange


class Source(Protocol):
    def logits(self, rows: Array) -> Any:
        """What the objective reads for these tokens; None on a rank with an empty shard."""

    def backpropagate(self, rows: Array, gradient: Array) -> None: ...


class Objective(Protocol):
    """`span` is a chunk's place among the tokens that count."""

    # Rows of per-token results: the caller's outputs first, then what `gradient` needs.
    @property
    def size(self) -> int: ...

    def score(self, logits: Any, span: slice) -> Pending[Array]:
        """Start on a chunk. The result, once other ranks have answered, is [size, C]."""


class Differentiable(Objective, Protocol):
    def gradient(self, logits: Any, span: slice, results: Array, upstream: Array) -> Array:
        """The logits' gradient, where `upstream[i]` is that of `results[i]`."""


@runtime_checkable
class OnePassObjective(Protocol):
    def score_with_gradient(
        self, logits: Any, span: slice, upstream: Array
    ) -> tuple[Array, Array] | None:
        """`score`'s results and `gradient` from one pass; or None, with the logits intact."""


@dataclass(frozen=True)
class ChunkLoop:
    backend: Backend
    rows: Array  # of the tokens that count
    chunk_size: int

    def evaluate(self, source: Source, objective: Objective) -> Array:
        """The objective's results, [size, tokens]. One matmul a chunk."""
        results = self.backend.zeros((objective.size, self.rows.shape[0]))
        with np.errstate(all="ignore"):
            for span in self._spans():
                pending = objective.score(source.logits(self.rows[span]), span)
                results[:, span] = pending.wait()
        return results

    def evaluate_with_gradients(
        self, source: Source, objective: Differentiable, upstream: Array
    ) -> Array:
        """As `evaluate`, when the results' gradient is known already. Up to three matmuls."""
        results = self.backend.zeros((objective.size, self.rows.shape[0]))
        one_pass = objective if isinstance(objective, OnePassObjective) else None
        ready: list[tuple[Array, Array]] = []  # a chunk that awaits its gradient matmuls
        with np.errstate(all="ignore"):
            for span in self._spans():
                rows, scale = self.rows[span], upstream[:, span]
                logits = source.logits(rows)
                both = one_pass and one_pass.score_with_gradient(logits, span, scale)
                if both:
                    results[:, span] = both[0]
                    ready.append((rows, both[1]))
                else:
                    pending = objective.score(logits, span)
                    if ready:  # the previous chunk's matmuls hide this one's exchange
                        source.backpropagate(*ready.pop())
                    results[:, span] = scored = pending.wait()
                    if logits is not None:
                        ready.append((rows, objective.gradient(logits, span, scored, scale)))
                hold = self.backend.overlaps and not both
                del logits, both
                if ready and not hold:
                    source.backpropagate(*ready.pop())
            if ready:
                source.backpropagate(*ready.pop())
        return results

    def differentiate(
        self, source: Source, objective: Differentiable, results: Array, upstream: Array
    ) -> None:
        """Gradients for earlier results, from logits made anew. Ranks exchange nothing."""
        with np.errstate(all="ignore"):
            for span in self._spans():
                if (logits := source.logits(self.rows[span])) is not None:
                    gradient = objective.gradient(logits, span, results[:, span], upstream[:, span])
                    source.backpropagate(self.rows[span], gradient)
                    del logits, gradient

    def _spans(self) -> Iterator[slice]:
        """As few chunks as `chunk_size` allows, evened out, since a short matmul is slow."""
        tokens = self.rows.shape[0]
        chunks = -(-tokens // self.chunk_size)
        size = -(-tokens // chunks) if tokens else 1
        if (rounded := -(-size // 64) * 64) <= self.chunk_size:
            size = rounded
        return (slice(start, min(start + size, tokens)) for start in range(0, tokens, size))
