"""The interface's row passes. Raw logits are `RawLogits`, or the caller's own [C, W] array."""

from dataclasses import dataclass

import numpy as np

from paddle_tp.kernels.cpu.library import (
    BLOCK,
    ENTRY,
    Fields,
    Kernel,
    Pass,
    packed,
    padded,
    pieces,
    pitch,
)
from paddle_tp.kernels.cpu.projection import RawLogits, row_parts, sizes, storage
from paddle_tp.kernels.interface import (
    Coefficients,
    Distribution,
    Divergence,
    Extras,
    Logits,
    Statistics,
)


@dataclass(frozen=True)
class TiledGradient:
    """The raw logits' gradient is never stored: the pass that multiplies it makes it, by tiles."""

    raw: RawLogits
    fields: Fields


class Marks:
    """The labels or picks that lie in this shard, sorted by the tile that holds them."""

    def __init__(self, logits: Logits, labels: np.ndarray, lanes: int) -> None:
        rows, width = logits.raw.shape
        columns = labels[:, None] if logits.picks is None else logits.picks
        if len(columns) != rows:
            raise ValueError(f"There are {len(columns)} labels for {rows} rows of logits.")
        token, slot = np.nonzero((columns >= 0) & (columns < width))
        across = pieces(rows, lanes)
        tile = columns[token, slot] // BLOCK * across + token // lanes
        order = np.argsort(tile, kind="stable")
        self.shape, self.places = columns.shape, (token[order], slot[order])
        self.entries = np.zeros(len(order), ENTRY)
        self.entries["token"], self.entries["column"] = self.places[0], columns[self.places]
        counts = np.bincount(tile + 1, minlength=pieces(width, BLOCK) * across + 1)
        self.fields = {
            "marks": self.entries,
            "mark_starts": counts.cumsum(dtype=np.int64),
            "marks_are_picks": logits.picks is not None,
        }

    def read(self) -> np.ndarray:
        """[C, K], with 0 for those that are elsewhere."""
        table = np.zeros(self.shape, np.float32)
        table[self.places] = self.entries["value"]
        return table

    def write(self, table: np.ndarray) -> None:
        self.entries["value"] = table[self.places]


class TilePasses(Kernel):
    def statistics(
        self, logits: Logits, labels: np.ndarray, class_weight: np.ndarray | None, extras: Extras
    ) -> Statistics:
        rows, width = shape = logits.raw.shape
        marks = Marks(logits, labels, self.lanes)
        names = ["max", "sum", *(n for n in ("total", "moment", "argmax") if getattr(extras, n))]
        blocks = dict(zip(names, _per_block(len(names), shape), strict=True))
        fields = sizes(*shape) | marks.fields | {f"block_{n}": blocks[n] for n in names}
        if extras.last_read and _needs_only_exponentials(logits, extras):
            logits.raw.kept_max = blocks["max"]
        fields |= {"logits": _scoring(logits, shape), "class_weight": packed(class_weight, width)}
        if isinstance(logits.raw, RawLogits):
            logits.raw.make(fields)
        else:
            self.run(Pass.FORWARD, row_parts(shape), fields)
        with np.errstate(all="ignore"):
            merged = _merged(**{name: block[:, :rows] for name, block in blocks.items()})
        if logits.picks is None:
            return merged._replace(label=marks.read()[:, 0])
        return merged._replace(picked=marks.read())

    def gradient(
        self,
        logits: Logits,
        labels: np.ndarray,
        class_weight: np.ndarray | None,
        terms: Coefficients,
    ) -> TiledGradient | np.ndarray:
        fields = self.gradient_fields(logits, labels, terms)
        fields["class_weight"] = packed(class_weight, logits.raw.shape[1])
        return self._gradient(logits, fields)

    def gradient_fields(self, logits: Logits, labels: np.ndarray, terms: Coefficients) -> Fields:
        rows, _ = shape = logits.raw.shape
        marks = Marks(logits, labels, self.lanes)
        marks.write(terms.label[:, None] if terms.picked is None else terms.picked)
        scoring = _scoring(_made(logits), shape) | {"max": padded(terms.max, rows)}
        per_row = {"scale": terms.exp, "total": terms.total, "moment": terms.moment}
        coefficients = {name: padded(x, rows) for name, x in per_row.items() if x is not None}
        return sizes(*shape) | marks.fields | coefficients | {"logits": scoring}

    def divergence(
        self, student: Distribution, teacher: Distribution, kind: Divergence
    ) -> tuple[np.ndarray, np.ndarray]:
        shape = student.logits.raw.shape
        terms = _per_block(2, shape)
        fields = {"block_teacher_term": terms[0], "block_student_term": terms[1]}
        self.run(Pass.DIVERGENCE, row_parts(shape), _pair(student, teacher, kind) | fields)
        return _added(terms[0, :, : shape[0]]), _added(terms[1, :, : shape[0]])

    def divergence_gradient(
        self,
        student: Distribution,
        teacher: Distribution,
        kind: Divergence,
        student_term: np.ndarray,
        scale: np.ndarray,
    ) -> TiledGradient | np.ndarray:
        rows = student.logits.raw.shape[0]
        fields = {"student_term": padded(student_term, rows), "scale": padded(scale, rows)}
        return self._gradient(student.logits, _pair(student, teacher, kind) | fields)

    def _gradient(self, logits: Logits, fields: Fields) -> TiledGradient | np.ndarray:
        if isinstance(logits.raw, RawLogits):
            return TiledGradient(logits.raw, fields)
        self.run(Pass.OVERWRITE, row_parts(logits.raw.shape), fields)
        return logits.raw


def _needs_only_exponentials(logits: Logits, extras: Extras) -> bool:
    """Whether the gradient can do without the scores, and so need not exponentiate them again."""
    tiled = isinstance(logits.raw, RawLogits) and not logits.raw.vocab_last
    return tiled and logits.transform.softcap is None and not extras.moment


def _made(logits: Logits) -> Logits:
    if isinstance(logits.raw, RawLogits):
        logits.raw.make()
    return logits


def _scoring(logits: Logits, shape: tuple[int, int]) -> Fields:
    raw, transform = logits.raw, logits.transform
    if raw.shape != shape:
        raise ValueError(f"The CPU kernel needs logits of shape {shape}, got {raw.shape}.")
    place = (raw.values, raw.vocab_last) if isinstance(raw, RawLogits) else (raw, True)
    return storage(*place) | {
        "bias": packed(logits.bias, shape[1]),
        "kept_max": raw.kept_max if isinstance(raw, RawLogits) else None,
        "softcap": transform.softcap,
        "temperature": transform.temperature,
    }


def _pair(student: Distribution, teacher: Distribution, kind: Divergence) -> Fields:
    rows, _ = shape = student.logits.raw.shape
    fields = sizes(*shape) | {"share": kind.share}
    for name, side in (("logits", student), ("teacher", teacher)):
        normaliser = {"max": padded(side.max, rows), "log_sum": padded(side.log_sum, rows)}
        fields[name] = _scoring(_made(side.logits), shape) | normaliser
    return fields


def _per_block(count: int, shape: tuple[int, int]) -> np.ndarray:
    return np.zeros((count, pieces(shape[1], BLOCK), pitch(shape[0])), np.float32)


def _added(blocks: np.ndarray) -> np.ndarray:
    return blocks.sum(0, np.float64).astype(np.float32)


def _merged(**blocks: np.ndarray) -> Statistics:
    """From each block's statistics, [blocks, C]. The threads that made them make no difference."""
    tops, sums = blocks["max"], blocks["sum"]
    top = tops.max(0)
    drop = np.where(tops > -np.inf, tops - top, 0)
    factor = np.exp(drop)
    merged = Statistics(top, _added(sums * factor), np.zeros_like(top))
    if "total" in blocks:
        merged = merged._replace(total=_added(blocks["total"]))
    if "moment" in blocks:
        merged = merged._replace(moment=_added((blocks["moment"] + sums * drop) * factor))
    if "argmax" in blocks:
        first = tops.argmax(0)
        column = first * BLOCK + blocks["argmax"][first, np.arange(len(top))]
        merged = merged._replace(argmax=column.astype(np.float32))
    return merged
