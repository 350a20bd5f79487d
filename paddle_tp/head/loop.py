"""The chunk loop. It imports no framework, so one loop serves every device and every loss.

For each chunk of tokens, a *source* makes the logits, and an *objective* reduces them to a few
numbers per token, which is all that ranks exchange. If gradients are wanted, the objective then
turns the logits into their own gradient, in place, and the source carries that back to its inputs.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from paddle_tp._pending import Pending
from paddle_tp.kernels.interface import Array, Backend, GradientShapes, Logits, Transform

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

    @property
    def gradients(self) -> Sequence[Array | None]:
        """Those of its inputs, once the last chunk is done."""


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


@dataclass(frozen=True)
class ChunkLoop:
    backend: Backend
    rows: Array  # of the tokens that count
    chunk_size: int

    def evaluate(self, source: Source, objective: Objective) -> Array:
        """The objective's results, [size, tokens]. One matmul a chunk."""
        results = self.backend.zeros((objective.size, self.rows.shape[0]))
        with np.errstate(all="ignore"):
            for span in spans(self.rows.shape[0], self.chunk_size):
                pending = objective.score(source.logits(self.rows[span]), span)
                results[:, span] = pending.wait()
        return results

    def evaluate_with_gradients(
        self, source: Source, objective: Differentiable, upstream: Array
    ) -> Array:
        """As `evaluate`, when the results' gradient is known already. Up to three matmuls.

        An objective may have a `score_with_gradient`, which gives both from one pass, or None.
        """
        results = self.backend.zeros((objective.size, self.rows.shape[0]))
        one_pass = getattr(objective, "score_with_gradient", None)
        ready: list[tuple[Array, Array]] = []  # a chunk that awaits its gradient matmuls
        with np.errstate(all="ignore"):
            for span in spans(self.rows.shape[0], self.chunk_size):
                rows, scale = self.rows[span], upstream[:, span]
                logits = source.logits(rows)
                both = one_pass and one_pass(logits, span, scale)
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
            for span in spans(self.rows.shape[0], self.chunk_size):
                if (logits := source.logits(self.rows[span])) is not None:
                    gradient = objective.gradient(logits, span, results[:, span], upstream[:, span])
                    source.backpropagate(self.rows[span], gradient)
                    del logits, gradient


def spans(tokens: int, chunk_size: int) -> Iterator[slice]:
    """As few chunks as `chunk_size` allows, evened out, since a short matmul is slow."""
    chunks = -(-tokens // chunk_size)
    size = -(-tokens // chunks) if tokens else 1
    if (rounded := -(-size // 64) * 64) <= chunk_size:
        size = rounded
    return (slice(start, min(start + size, tokens)) for start in range(0, tokens, size))


class LinearSource:
    """logits = hidden @ weight + bias, over this rank's first `width` vocabulary entries.

    `gradients` collects those of (hidden, weight, bias) that are `wanted`. Hidden's is only this
    rank's share. `counted` is the number of tokens that the loop will ask for, if it is known.
    """

    def __init__(
        self,
        backend: Backend,
        inputs: tuple[Array, Array, Array | None],
        wanted: Sequence[bool],
        transpose_y: bool,
        width: int,
        transform: Transform,
        counted: int | None = None,
    ) -> None:
        self.backend, self.transform = backend, transform
        self.hidden, weight, bias = inputs
        self.projection = backend.projection(weight, transpose_y, width) if width else None
        self.bias = bias[:width] if width and bias is not None else None
        self.shapes = GradientShapes(
            *(
                tuple(x.shape) if on and x is not None else None
                for x, on in zip(inputs, wanted, strict=True)
            )
        )
        learns = self.projection is not None and any(self.shapes)
        self.accumulator = (
            backend.accumulator(self.projection, self.shapes, counted) if learns else None
        )

    @cached_property
    def gradients(self) -> Sequence[Array | None]:
        if self.accumulator is None:
            return [shape and self.backend.zeros(shape) for shape in self.shapes]
        return self.accumulator.finish()

    def logits(self, rows: Array) -> Logits | None:
        if self.projection is None:
            return None
        raw = self.projection.logits(self.backend.take(self.hidden, rows))
        return Logits(raw, self.bias, self.transform)

    def backpropagate(self, rows: Array, gradient: Array) -> None:
        assert self.accumulator is not None
        x = self.backend.take(self.hidden, rows) if self.shapes.weight else None
        self.accumulator.add(rows, x, gradient)


class StoredSource:
    """Logits that exist already. Each chunk is a copy, so the caller's stay as they are."""

    def __init__(
        self, backend: Backend, logits: Array, wanted: bool, width: int, transform: Transform
    ) -> None:
        self.backend, self.stored, self.width, self.transform = backend, logits, width, transform
        self.gradients = [backend.zeros(tuple(logits.shape)) if wanted else None]

    def logits(self, rows: Array) -> Logits | None:
        if not self.width:
            return None
        return Logits(self.backend.take(self.stored, rows)[:, : self.width], None, self.transform)

    def backpropagate(self, rows: Array, gradient: Array) -> None:
        self.backend.put(self.gradients[0], rows, gradient)


@dataclass(frozen=True)
class PairSource:
    """A student's and a teacher's logits. Only the student learns."""

    student: Source
    teacher: Source

    @property
    def gradients(self) -> Sequence[Array | None]:
        return self.student.gradients

    def logits(self, rows: Array) -> tuple[Logits, Logits | None] | None:
        student = self.student.logits(rows)
        return None if student is None else (student, self.teacher.logits(rows))

    def backpropagate(self, rows: Array, gradient: Array) -> None:
        self.student.backpropagate(rows, gradient)
