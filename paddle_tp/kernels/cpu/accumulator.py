"""Collects a call's gradients, chunk by chunk."""

from collections.abc import Callable

import numpy as np

from paddle_tp.kernels.cpu.library import (
    STRIP,
    Fields,
    Pass,
    aligned,
    matrix,
    parts_for,
    pieces,
    pitch,
)
from paddle_tp.kernels.cpu.projection import CpuProjection, sizes
from paddle_tp.kernels.cpu.softmax import TiledGradient
from paddle_tp.kernels.cpu.sparse import SparseGradient
from paddle_tp.kernels.interface import GradientShapes, HeadGradients

# Sampled chunks wait for each other, since their products cost little more than a walk through the
# weight and its gradient. A strip of this many tokens, and its gradient, stay in cache.
_WAITING_TOKENS = 2048
_WAITING_ENTRIES = 2**20
_SPARSE_COST = 8  # of a multiply-add, over a dense one


class TileAccumulator:
    """The first product writes the weight's gradient and later ones add, so it is never zeroed."""

    def __init__(
        self,
        projection: CpuProjection,
        shapes: GradientShapes,
        empty: Callable[[tuple[int, ...]], np.ndarray],
    ) -> None:
        self.projection, self.kernel = projection, projection.kernel
        self.totals = HeadGradients(*(None if shape is None else empty(shape) for shape in shapes))
        for total in (self.totals.hidden, self.totals.bias):
            if total is not None:
                total.fill(0)
        self.dw_is_empty = True
        self.waiting: list[tuple[np.ndarray, np.ndarray | None, np.ndarray]] = []

    def add(
        self, rows: np.ndarray, x: np.ndarray | None, gradient: TiledGradient | SparseGradient
    ) -> None:
        if isinstance(gradient, TiledGradient):
            self._add_dense(rows, gradient)
            return
        self.waiting.append((rows, x, gradient.entries))
        tokens, entries = np.sum([(len(chunk[0]), len(chunk[2])) for chunk in self.waiting], 0)
        if tokens >= _WAITING_TOKENS or entries >= _WAITING_ENTRIES:
            self._add_waiting()

    def finish(self) -> HeadGradients:
        if self.waiting:
            self._add_waiting()
        if (weight := self.totals.weight) is not None:
            written = 0 if self.dw_is_empty else self.projection.width
            (weight if self.projection.transpose_y else weight.T)[written:] = 0
        return self.totals

    def _add_dense(self, rows: np.ndarray, gradient: TiledGradient) -> None:
        raw, hidden, parts = gradient.raw, self.projection.hidden, gradient.raw.parts
        fields: Fields = gradient.fields | raw.sizes | self._weights()
        fields["db"] = self.totals.bias
        if "dw" in fields:
            x = raw.words(0)
            if fields["dw"]["vocab_last"]:
                x_t = self.kernel.copy(aligned(hidden, pitch(len(x)))[:, : len(x)], x.T)
                fields |= {"x_t": x_t, "x_pitch": pitch(len(x))}
            else:
                fields["x"] = self.kernel.panels(x)
        if self.totals.hidden is not None:
            fields["dx"] = aligned(parts, hidden, pitch(len(raw.x)))
        self.kernel.run(Pass.BACKWARD, parts, fields)
        if self.totals.hidden is not None:
            total, *others = fields["dx"][:, :, : len(raw.x)]
            for other in others:
                total += other
            self.totals.hidden[rows] = self.kernel.copy(aligned(len(raw.x), hidden), total.T)

    def _add_waiting(self) -> None:
        (rows, inputs, samples), self.waiting = zip(*self.waiting, strict=True), []
        self.projection.buffer = aligned(0)  # these products take the place of a chunk's logits
        width, hidden = self.projection.width, self.projection.hidden
        firsts = np.cumsum([0, *map(len, rows)])
        drawn = np.concatenate(samples)
        drawn["token"] += np.repeat(firsts[:-1], list(map(len, samples)))
        entries, starts = np.empty_like(drawn), np.zeros(width + 2, np.int64)
        self.kernel.library.sort_by_column(
            drawn.ctypes.data, len(drawn), width, starts.ctypes.data, entries.ctypes.data
        )
        del drawn, samples
        if self.totals.bias is not None:
            self.totals.bias[:width] += np.bincount(entries["column"], entries["value"], width)

        tokens, strips = int(firsts[-1]), pieces(hidden, STRIP)
        fields = sizes(tokens, width) | self._weights()
        fields |= {"hidden": hidden, "entries": entries, "column_starts": starts}
        for name, total in (("x", self.totals.weight), ("dx", self.totals.hidden)):
            if total is not None:
                fields[name] = aligned(strips, tokens, STRIP)
                fields[name][:] = 0
        for first, x in zip(firsts, inputs, strict=False):
            for strip, h in zip(fields.get("x", ()), range(0, hidden, STRIP), strict=False):
                strip[first : first + len(x), : hidden - h] = x[:, h : h + STRIP]
        parts = parts_for(strips, (len(entries) + width) * hidden * _SPARSE_COST)
        self.kernel.run(Pass.SPARSE_BACKWARD, parts, fields)
        if self.totals.hidden is not None:
            all_rows = np.concatenate(rows)
            for strip, h in zip(fields["dx"], range(0, hidden, STRIP), strict=True):
                self.totals.hidden[all_rows, h : h + STRIP] = strip[:, : hidden - h]

    def _weights(self) -> Fields:
        """The weight and its gradient, for a pass that is about to run."""
        fields: Fields = {"weight": self.projection.weight, "dw_is_empty": self.dw_is_empty}
        if self.totals.weight is not None:
            fields["dw"] = matrix(self.projection.entries(self.totals.weight))
        self.dw_is_empty = False
        return fields
