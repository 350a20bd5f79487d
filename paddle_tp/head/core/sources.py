"""Where a chunk's logits come from, and where their gradient goes. Imports no framework."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from paddle_tp.kernels.interface import Array, Backend, GradientShapes, Logits, Transform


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
        """Read this after the last chunk."""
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

    student: LinearSource | StoredSource
    teacher: LinearSource | StoredSource

    @property
    def gradients(self) -> Sequence[Array | None]:
        return self.student.gradients

    def logits(self, rows: Array) -> tuple[Logits, Logits | None] | None:
        student = self.student.logits(rows)
        return None if student is None else (student, self.teacher.logits(rows))

    def backpropagate(self, rows: Array, gradient: Array) -> None:
        self.student.backpropagate(rows, gradient)
