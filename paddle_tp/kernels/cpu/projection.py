"""A chunk's raw logits, which are made by the first pass that needs them."""

from functools import cached_property

import numpy as np

from paddle_tp.kernels.cpu.library import (
    BLOCK,
    FLOAT16,
    FLOAT32,
    LINE,
    ROUNDED,
    Fields,
    Kernel,
    Pass,
    aligned,
    matrix,
    padded,
    paired,
    parts_for,
    pieces,
    pitch,
)

FEW_TOKENS = 4  # up to here, the weight streams past the tokens instead of being tiled
ROW_COST = 32  # a logit's exponential and the rest take as long as this many multiply-adds


class Widened(np.ndarray):
    """float32 rows that were bfloat16. As hidden states, they select bfloat16 products."""


class CpuProjection:
    """Reads the weight where it lies, in its own dtype."""

    def __init__(self, kernel: Kernel, weight: np.ndarray, transpose_y: bool, width: int) -> None:
        self.kernel, self.transpose_y, self.width = kernel, transpose_y, width
        self.weight, self.pairs = matrix(self.entries(weight)), False
        self.hidden = weight.shape[1 if transpose_y else 0]
        self.buffer = aligned(0)

    def entries(self, weight: np.ndarray) -> np.ndarray:
        """A [W, H] view of the weight or its gradient, without the padding."""
        entries = weight if self.transpose_y else weight.T
        if not 0 < self.width <= len(entries):
            raise ValueError(f"A weight of shape {weight.shape} has no {self.width} entries.")
        return entries[: self.width]

    def logits(self, x: np.ndarray) -> "RawLogits":
        """All chunks have one dtype. A teacher's projection may get another than its student's."""
        if isinstance(x, Widened) and self.kernel.pairs and self.weight["dtype"] != FLOAT16:
            self.pairs = True
            if self.weight["dtype"] == FLOAT32:
                self.weight["dtype"] = ROUNDED
        return RawLogits(self, x)

    def scratch(self, rows: int, columns: int) -> np.ndarray:
        """The same memory for every chunk."""
        if self.buffer.size < rows * columns:
            self.buffer = aligned(rows * columns)
        return self.buffer[: rows * columns].reshape(rows, columns)


class RawLogits:
    """x @ weight. Until `make`, nothing is computed, so that the statistics can come with it."""

    def __init__(self, projection: CpuProjection, x: np.ndarray) -> None:
        if x.shape[1] != projection.hidden:
            raise ValueError(f"The weight has {projection.hidden} hidden units, and x {x.shape}.")
        self.projection, self.x = projection, np.asarray(x)
        self.shape = tokens, width = len(x), projection.width
        self.vocab_last = tokens <= FEW_TOKENS
        self.made = False
        # If set, `values` holds exp(score - this), which is each block's maximum, [blocks, C].
        self.kept_max: np.ndarray | None = None
        self.sizes = sizes(tokens, width) | {"hidden": projection.hidden, "pairs": projection.pairs}

    @cached_property
    def values(self) -> np.ndarray:
        """[W, C], or [C, W] if `vocab_last`."""
        tokens, width = self.shape
        shape = self.shape if self.vocab_last else (width, pitch(tokens))
        return self.projection.scratch(*shape)

    def make(self, fields: Fields | None = None) -> None:
        """Fills `values`, once. `fields` asks for their statistics, which join that pass."""
        if not self.made and not self.vocab_last:
            self.made = True
            self._multiply(fields or {"logits": storage(self.values, False)})
            return
        if not self.made:
            self.make_in(self.values)
        if fields:
            self.projection.kernel.run(Pass.FORWARD, row_parts(self.shape), fields)

    def make_in(self, out: np.ndarray) -> None:
        """Computes the logits into a float32 array of [C, W], where later passes read them."""
        if out.shape != self.shape:
            raise ValueError(f"Logits of shape {self.shape} do not fit {out.shape}.")
        self.values, self.vocab_last, self.made = out, True, True
        fields: Fields = {"logits": storage(out, True)}
        if len(self.x) > FEW_TOKENS:
            self._multiply(fields)
            return
        out[:] = 0
        x = padded(self.x, self.x.shape[1])
        fields |= {"x": x, "x_pitch": x.shape[1], "weight": self.projection.weight}
        if self.projection.weight["vocab_last"]:
            fields["subtotals"] = np.zeros(self.shape, np.float32)
        self.projection.kernel.run(Pass.FEW_LOGITS, self.parts, self.sizes | fields)

    def words(self, axis: int) -> np.ndarray:
        """x as the operand of a product that sums along `axis`."""
        return paired(self.x, axis) if self.projection.pairs else self.x

    @property
    def parts(self) -> int:
        tokens, width = self.shape  # few tokens wait for memory instead
        products = max(tokens, LINE) * width * (self.projection.hidden + ROW_COST)
        return parts_for(pieces(width, BLOCK), products)

    def _multiply(self, fields: Fields) -> None:
        operands = {
            "x_t": self.projection.kernel.panels(self.words(1).T),
            "weight": self.projection.weight,
        }
        self.projection.kernel.run(Pass.FORWARD, self.parts, fields | self.sizes | operands)


def sizes(tokens: int, width: int) -> Fields:
    return {"tokens": tokens, "width": width, "token_pitch": pitch(tokens)}


def storage(values: np.ndarray, vocab_last: bool) -> Fields:
    """Where raw logits lie, as the kernel's Logits says it."""
    if values.dtype != np.float32 or (values.strides[1] != 4 and values.shape[1] > 1):
        raise ValueError(f"Logits need packed float32 rows, got {values.dtype}, {values.strides}.")
    return {"raw": values, "stride": values.strides[0] // 4, "vocab_last": vocab_last}


def row_parts(shape: tuple[int, ...]) -> int:
    """The threads for a pass that has no matmul."""
    return parts_for(pieces(shape[1], BLOCK), max(shape[0], LINE) * shape[1] * ROW_COST)
