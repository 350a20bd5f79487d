"""What the Triton kernels share: a tile's rows, its scores, and the writing of its gradient.

A program owns ROWS whole rows, and walks along them BLOCK columns at a time. Per-row values have
the shape [ROWS, 1]. All arithmetic is float32, and row offsets are 64-bit.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from paddle_tp.kernels.cuda.device import Pointer


class RawChunk(NamedTuple):
    """A chunk of logits: s = outward * tanh(inward * (raw + bias)), or outward * (raw + bias)."""

    raw: Pointer
    stride: int
    width: int
    columns: int  # `width`, and then padding that may be read but holds anything
    bias: Pointer | None
    inward: float | None  # 1 / softcap
    outward: float | None  # None for 1
    cooling: float  # 1 / temperature


class Target(NamedTuple):
    """Where a head's gradient goes. The last three are for float16 alone: see `scaling`."""

    out: Pointer
    stride: int
    units: Pointer | None = None
    weight_peak: Pointer | None = None
    reserved: Pointer | None = None  # per row, the summed size of entries that are written later


@triton.jit
def own_rows(program: tl.tensor, count: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """The rows, and which exist. The others repeat the last, so only stores need a mask."""
    row = program.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    return tl.minimum(row, count - 1), row < count


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    """`tl.exp` spends three more instructions on results below 2**-126, which this makes 0."""
    return tl.exp2(x * 1.4426950408889634)


@triton.jit
def weighted(probability: tl.tensor, x: tl.tensor) -> tl.tensor:
    """probability * x, where 0 * inf is 0: a bias of -inf rules an entry out."""
    return tl.where(probability == 0, 0.0, probability * x)


@triton.jit
def power_of_two(x: tl.tensor, LOWEST: tl.constexpr) -> tl.tuple:
    """|x| rounded down to a power of two in [2**LOWEST, 2**100], and its exact reciprocal."""
    exponent = (x.to(tl.int32, bitcast=True) >> 23) & 255
    exponent = tl.minimum(tl.maximum(exponent, 127 + LOWEST), 127 + 100)
    power = (exponent << 23).to(tl.float32, bitcast=True)
    return power, ((254 - exponent) << 23).to(tl.float32, bitcast=True)


@triton.jit
def tanh_and_slope(x: tl.tensor) -> tl.tuple:
    """The GPU's own tanh is good to 2**-11 only, which a softcap of 30 makes 0.015 of a logit."""
    e = exp(-2 * tl.abs(x))
    inverse = 1 / (1 + e)
    far = (1 - e) * inverse
    square = x * x  # near 0, where 1 - e cancels, the series is exact in float32
    series = ((square * (62 / 2835) - 17 / 315) * square + 2 / 15) * square - 1 / 3
    near = x + x * square * series
    return tl.where(square < 1 / 16, near, tl.where(x < 0, -far, far)), 4 * e * inverse * inverse


@triton.jit
def scores(head: tl.tuple, row: tl.tensor, column: tl.tensor) -> tl.tuple:
    """The scores, which are -inf past the width, and their derivative by the raw logits."""
    # Masking by `columns` keeps the loads 16 bytes wide when only the true width is odd.
    raw = tl.load(head.raw + row * head.stride + column, column < head.columns, 0.0)
    z = raw.to(tl.float32)
    if head.bias is not None:
        z += tl.load(head.bias + column, column < head.width, 0.0)
    if head.inward is not None:
        capped, capped_slope = tanh_and_slope(z * head.inward)
        z = tl.where(z == float("-inf"), z, capped * head.outward)
        slope = capped_slope * head.cooling
    elif head.outward is not None:
        z *= head.outward
        slope = head.cooling
    else:
        slope = 1.0
    return tl.where(column < head.width, z, float("-inf")), slope


@triton.jit
def write_gradient(
    entries: tl.constexpr,
    terms: tl.tuple,
    head: tl.tuple,
    target: tl.tuple,
    row: tl.tensor,
    live: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Write `entries(terms, head, row, column)` over the width, and zeros over the padding."""
    lane = tl.arange(0, BLOCK)[None, :]
    if target.units is not None:
        sizes = tl.zeros((row.shape[0], BLOCK), tl.float32)
        for start in range(0, head.width, BLOCK):
            g = entries(terms, head, row, start + lane)
            sizes += tl.where(start + lane < head.width, tl.abs(g), 0.0)
        size = tl.sum(sizes, 1, keep_dims=True)
        if target.reserved is not None:
            size += tl.load(target.reserved + row)
        bound = size * tl.maximum(tl.load(target.weight_peak), 1.0)
        unit, inverse = power_of_two(bound * 2.0**-14, -100)
        tl.store(target.units + row, unit, live)
    last = (head.columns - 1) // BLOCK * BLOCK
    for start in range(0, head.columns, BLOCK):
        column = last - start + lane  # backwards: what a pass has read last is still in the cache
        gradient = tl.where(column < head.width, entries(terms, head, row, column), 0.0)
        if target.units is not None:
            gradient *= inverse
        place = target.out + row * target.stride + column
        tl.store(place, gradient.to(place.dtype.element_ty), live & (column < head.columns))
