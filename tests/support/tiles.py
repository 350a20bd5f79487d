"""Whole steps of the C kernel against NumPy in float64. It imports neither Paddle nor PyTorch,
so that it can also run under AddressSanitizer: `python -m support.tiles LIBRARY`."""

import copy
import itertools
import sys
from dataclasses import replace

import numpy as np

from paddle_tp.kernels.cpu import library, sparse
from paddle_tp.kernels.cpu.accumulator import TileAccumulator
from paddle_tp.kernels.cpu.projection import CpuProjection, Widened, sizes
from paddle_tp.kernels.cpu.softmax import TilePasses
from paddle_tp.kernels.interface import (
    Coefficients,
    Distribution,
    Divergence,
    Extras,
    GradientShapes,
    Logits,
    Sampling,
    Transform,
)

# Tokens, hidden units and entries: around a vector, a register tile, a group, a slab and a block.
SHAPES = [(1, 1, 1), (3, 4100, 5), (4, 5, 4100), (5, 193, 7), (33, 70, 385), (48, 384, 192)]
SHAPES += [(263, 17, 197), (70, 401, 13), (577, 6, 10)]
CAPPED, UNCAPPED = Transform(9.0, 0.8), Transform(None, 0.8)


def densified(gradient, shape):
    dense, entries = np.zeros(shape), gradient.entries
    np.add.at(dense, (entries["token"], entries["column"]), entries["value"])
    return dense


def close(actual, expected):
    size = max(np.abs(expected).max(), 1)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 * size, equal_nan=False)


def nearest_bfloat16(values):
    """It has 8 bits, and NumPy rounds a tie to the even neighbour."""
    fraction, exponent = np.frexp(values)
    return np.ldexp(np.round(fraction * 256) / 256, exponent)


def stored_as(values, dtype):
    """The array as the kernel takes it, and the numbers that it then holds."""
    if dtype == "bfloat16":
        bits = values.astype(np.float32).view(np.uint32) >> 16
        return bits.astype(np.uint16), (bits << 16).view(np.float32).astype(float)
    return values.astype(dtype), values.astype(dtype).astype(float)


def softmax_of(scores):
    top = scores.max(1)
    exp = np.exp(scores - top[:, None])
    return top, exp, exp.sum(1)


def scores_of(z, transform):
    """And their derivative."""
    if transform.softcap is None:
        return z / transform.temperature, 1 / transform.temperature
    tanh = np.tanh(z / transform.softcap)
    return tanh * transform.softcap / transform.temperature, (1 - tanh**2) / transform.temperature


def check_step(
    kernel, tokens, hidden, width, transpose_y, dtype, kinds, wanted, transform, pairs=False
):
    """A chunk of each of `kinds`. Arrays are as small as may be, for the sanitizer to guard.

    With `pairs` the hidden states are bfloat16, and so are the products.
    """
    rng = np.random.default_rng([tokens, hidden, width])
    padding = int(dtype == "float16" or (pairs and len(kinds) == 2))
    drawn = rng.normal(size=(width + padding, hidden)) / hidden**0.5
    drawn[width:] = np.nan
    stored, weight = stored_as(drawn, dtype)
    stored, weight = stored if transpose_y else stored.T.copy(), weight[:width]
    bias = rng.normal(size=width).astype(np.float32)
    all_x = rng.normal(size=(tokens * len(kinds), hidden)).astype(np.float32) * 2
    if pairs:
        all_x, weight = nearest_bfloat16(all_x), nearest_bfloat16(weight)
    shapes = all_x.shape, stored.shape, (width + padding,)
    shapes = GradientShapes(*(s if on else None for s, on in zip(shapes, wanted, strict=True)))
    projection = CpuProjection(kernel, stored, transpose_y, width)
    accumulator = TileAccumulator(projection, shapes, lambda s: np.full(s, np.nan, np.float32))
    of_raw, doubt = np.zeros((2, len(all_x), width))
    of_bias = np.zeros(width + padding)
    for i, kind in enumerate(kinds):
        rows = np.arange(i, len(all_x), len(kinds))
        x = all_x[rows]
        scores, slope = scores_of(x @ weight.T + bias, transform)
        logits = Logits(projection.logits(x.view(Widened) if pairs else x), bias, transform)
        assert projection.pairs == pairs
        gradient, of_raw[rows] = kind(kernel, logits, scores, slope, rng)
        accumulator.add(rows, x, gradient)
        of_bias[:width] += of_raw[rows].sum(0)
        if pairs and kind is not sampled:  # near a tie, float32's own error decides the rounding
            low, high = (nearest_bfloat16(of_raw[rows] * f) for f in (1 - 2e-5, 1 + 2e-5))
            of_raw[rows], doubt[rows] = (low + high) / 2, np.abs(high - low) / 2

    def products(g, x, w):
        of_weight = np.pad(g.T @ x, ((0, padding), (0, 0)))
        return g @ w, of_weight if transpose_y else of_weight.T

    expected = *products(of_raw, all_x, weight), of_bias
    slacks = *products(doubt, np.abs(all_x), np.abs(weight)), 0
    for on, actual, right, slack in zip(
        wanted, accumulator.finish(), expected, slacks, strict=True
    ):
        if on:
            close(actual - np.clip(actual - right, -slack, slack), right)


def labelled(kernel, logits, scores, slope, rng, sampled=False):
    """Without a softcap and a moment, the kernel keeps its exponentials for the gradient."""
    width, capped = scores.shape[1], logits.transform.softcap is not None
    labels = rng.integers(-1, width + 1, len(scores))
    one_hot, (top, exp, total) = labels[:, None] == np.arange(width), softmax_of(scores)
    row = kernel.statistics(logits, labels, None, Extras(True, capped, True, last_read=True))
    assert (logits.raw.kept_max is None) == (capped or logits.raw.vocab_last)
    close(row.max, top)
    close(row.sum, total)
    close(row.label, (scores * one_hot).sum(1))
    close(row.total / width, scores.mean(1))
    if capped:
        close(row.moment, (exp * (scores - top[:, None])).sum(1))
    close(scores[range(len(top)), row.argmax.astype(int)], top)
    terms = Coefficients(row.max, 1 / row.sum, -np.ones_like(row.sum))
    if not sampled:
        expected = (exp / total[:, None] - one_hot) * slope
        return kernel.gradient(logits, labels, None, terms), expected
    sampling = Sampling(2**-6, row.sum, rng.random(len(top)))
    gradient = sparse.sample_if_cheaper(kernel, logits, labels, terms, sampling)
    return gradient, densified(gradient, scores.shape)


def sampled(*arguments):
    return labelled(*arguments, sampled=True)


def picking(kernel, logits, scores, slope, rng):
    """Also the logits that decoding asks for, and the gradient that overwrites stored ones."""
    count, width = scores.shape
    picks = np.stack([rng.permutation(width + 2)[:3] - 1 for _ in scores])
    one_hot, labels = picks[:, :, None] == np.arange(width), np.full(count, -1)
    stored = np.empty(scores.shape, np.float32)
    logits.raw.projection.logits(logits.raw.x).make_in(stored)
    logits, twin = replace(logits, picks=picks), replace(logits, picks=picks, raw=stored)
    row, top = kernel.statistics(logits, labels, None, Extras(last_read=True)), scores.max(1)
    exp = np.exp(scores - top[:, None]) * ~one_hot.any(1)
    close(row.picked, (one_hot * scores[:, None]).sum(2))
    close(row.sum * np.exp(row.max - top), exp.sum(1))
    terms = Coefficients(top, np.ones(count), np.zeros(count), picked=rng.normal(size=picks.shape))
    expected = (exp + (one_hot * terms.picked[:, :, None]).sum(1)) * slope
    close(kernel.gradient(twin, labels, None, terms), expected)
    return kernel.gradient(logits, labels, None, terms), expected


def distilled(kernel, logits, scores, slope, rng):
    """No statistics come first, as in a backward pass that makes the logits again."""
    taught, sides, log_probs = rng.normal(size=scores.shape).astype(np.float32), [], []
    pair = logits, Logits(taught, None, Transform())
    for side, s in zip(pair, (scores, taught.astype(float)), strict=True):
        top, _, total = softmax_of(s)
        sides.append(Distribution(side, top, np.log(total)))
        log_probs.append(s - (top + np.log(total))[:, None])
    (p, q), ones = np.exp(log_probs), np.ones(len(scores))
    close(kernel.divergence(*sides, Divergence(1))[0], (q * (log_probs[1] - log_probs[0])).sum(1))
    return kernel.divergence_gradient(*sides, Divergence(1), ones, ones), (p - q) * slope


def check_variants(kernel, *shape):
    variants = [
        ("float32", (labelled, sampled, distilled), (True, True, True), CAPPED),
        ("float32", (labelled, sampled, picking), (True, True, True), UNCAPPED),
        ("bfloat16", (sampled, sampled), (True, True, True), UNCAPPED),
        ("float16", (picking, labelled), (False, True, False), CAPPED),
        ("bfloat16", (labelled, sampled), (True, False, False), CAPPED),
    ]
    for transpose_y, variant in itertools.product((False, True), variants):
        check_step(kernel, *shape, transpose_y, *variant)


def check_bfloat16_variants(kernel, *shape):
    """Below AVX-512, and where that is emulated, so is the instruction."""
    variants = [
        ("bfloat16", (labelled, sampled, picking), (True, True, True), UNCAPPED),
        ("float32", (distilled, labelled, sampled), (True, True, True), CAPPED),
        ("bfloat16", (labelled, distilled), (True, False, False), CAPPED),
        ("float32", (picking, labelled), (False, True, False), UNCAPPED),
    ]
    kernel = copy.copy(kernel)
    kernel.pairs = True
    kernel.caches = 2**13, 2**17  # the shortest pieces of a sum, and the smallest groups of tokens
    for transpose_y, variant in itertools.product((False, True), variants):
        check_step(kernel, *shape, transpose_y, *variant, pairs=True)


def check_consuming(kernel, count):
    values = np.random.default_rng(count).standard_normal(count, np.float32)
    expected, rounded = nearest_bfloat16(values * np.float32(0.3)), np.empty(count, np.uint16)
    fields = {"dw": {"data": values}, "rounded": rounded, "factor": 0.3}
    kernel.run(library.Pass.CONSUME, 1, sizes(1, count) | fields)
    np.testing.assert_array_equal((rounded.astype(np.uint32) << 16).view(np.float32), expected)


class Recording(TilePasses):
    def __init__(self, compiled, level, seen):
        super().__init__(compiled, level)
        self.seen = seen

    def run(self, which, parts, fields):
        self.seen.add(which.name)
        super().run(which, parts, fields)


if __name__ == "__main__":
    sparse.DENSEST, library._PRODUCTS_PER_THREAD, seen = 1, 1, set()
    compiled = library.load_library(sys.argv[1])
    for level, shape in itertools.product(range(compiled.best_instruction_set() + 1), SHAPES):
        kernel = Recording(compiled, level, seen)
        check_variants(kernel, *shape)
        check_bfloat16_variants(kernel, *shape)
        check_consuming(kernel, 500 * sum(shape) + 1)  # up to four huge pages
    print(*sorted(seen))
