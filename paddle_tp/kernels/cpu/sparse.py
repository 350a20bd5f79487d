"""The sampled gradient of a chunk's logits: how it is drawn, and its products."""

import ctypes
from ctypes import c_int64, c_void_p
from dataclasses import dataclass

import numpy as np

from paddle_tp.kernels.cpu.rows import Pass, RowKernel, RowTask, address, row_task
from paddle_tp.kernels.cpu.threads import thread_count
from paddle_tp.kernels.interface import Coefficients, Logits, Sampling

# The share of entries above which a chunk takes the dense matmuls. With AVX2 the two break even
# near 1 / 7; wider vectors and more cores favour the dense ones, which wait less for memory.
DENSEST = 1 / 16
_PROBE_STEP = 16  # every so many rows tell how dense a chunk is
_SMALLEST_CUT = 1e-30  # a normal float32 below every exponential that is not flushed to 0
_GROUP = 32  # columns to a word of bits
_LINE = 16  # floats in a cache line, and in the widest vector
_PRODUCTS_PER_THREAD = 2**21  # less work than this does not pay for starting a thread
_ENTRY = np.dtype([("row", np.int32), ("value", np.float32)])


class _SampleTask(ctypes.Structure):
    _fields_ = (
        ("cut", c_void_p),
        ("offsets", c_void_p),
        ("count", c_void_p),
        ("kept", c_void_p),
        ("gradient", RowTask),
    )


class _ProductTask(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("starts", "entries", "tokens", "matrix")),
        *((name, c_int64) for name in ("hidden", "width", "stride", "hidden_major", "part_size")),
    )


@dataclass(frozen=True)
class SparseGradient:
    """[C, W] by columns: those of column j are `entries[starts[j] : starts[j + 1]]`."""

    kernel: RowKernel
    shape: tuple[int, int]
    starts: np.ndarray
    entries: np.ndarray

    def input_gradient(self, weight: np.ndarray) -> np.ndarray:
        """G @ weight.T, for a weight [H, W] with either axis packed."""
        out = np.zeros((self.shape[0], len(weight)), np.float32)
        self._multiply(Pass.INPUT_PRODUCT, out, weight, len(weight), 1)
        return out

    def add_weight_gradient(self, total: np.ndarray, x: np.ndarray) -> None:
        """total += x.T @ G, for a total [H, W] with either axis packed."""
        # Frequent tokens crowd into some ranges, so each thread gets several.
        self._multiply(Pass.WEIGHT_PRODUCT, x, total, self.shape[1], 8)

    def column_sums(self) -> np.ndarray:
        columns = np.repeat(np.arange(self.shape[1]), np.diff(self.starts))
        return np.bincount(columns, self.entries["value"], self.shape[1])

    def _multiply(
        self, which: Pass, tokens: np.ndarray, matrix: np.ndarray, size: int, parts_each: int
    ) -> None:
        """Threads share an axis of `size`, in about `parts_each` parts each."""
        (rows, width), hidden = self.shape, len(matrix)
        hidden_major = hidden > 1 and matrix.strides[0] != 4
        stored = matrix if hidden_major else matrix.T
        if (tokens.shape, matrix.shape) != ((rows, hidden), (hidden, width)):
            raise ValueError(f"{tokens.shape} and {matrix.shape} do not fit {self.shape} logits.")
        if not tokens.flags.c_contiguous:
            raise ValueError(f"The row kernel needs packed tokens, got strides {tokens.strides}.")
        threads = min(thread_count(), 1 + len(self.entries) * hidden // _PRODUCTS_PER_THREAD)
        part_size = -(-size // (threads * parts_each * _LINE)) * _LINE
        task = _ProductTask(
            self.starts.ctypes.data,
            self.entries.ctypes.data,
            address(tokens[0], hidden),
            address(stored[0], stored.shape[1]),
            hidden,
            width,
            stored.strides[0] // 4,
            hidden_major,
            part_size,
        )
        parts = -(-size // part_size)
        self.kernel.run(which, task, parts, min(threads, parts))


def sample_if_cheaper(
    kernel: RowKernel, logits: Logits, labels: np.ndarray, terms: Coefficients, sampling: Sampling
) -> SparseGradient | None:
    """None leaves the logits to the dense pass.

    The choice must not look at the offsets: to drop the draws that keep more would be a bias.
    """
    if terms.total is not None:  # smoothing gives every entry a gradient, however unlikely
        return None
    if not all(np.isfinite(x).all() for x in (*terms, sampling.sum) if x is not None):
        return None  # the dense matmuls carry NaN to every place where it belongs
    step = min(max(len(labels) // _PROBE_STEP, 1), _PROBE_STEP)
    counts = expected_counts(kernel, logits, terms.max, sampling, step)
    if counts.mean() > DENSEST * logits.raw.shape[1]:
        return None
    return sample(kernel, logits, labels, terms, sampling)


def expected_counts(
    kernel: RowKernel, logits: Logits, top: np.ndarray, sampling: Sampling, step: int = 1
) -> np.ndarray:
    """How many entries every `step`th row keeps on average, apart from its label."""
    logits = Logits(logits.raw[::step], logits.bias, logits.transform)
    top, cut = top[::step].copy(), _cut(sampling)[::step].copy()
    counts = np.empty_like(top)
    task = _SampleTask(
        address(cut, len(top)), None, counts.ctypes.data, None, row_task(logits, None, None, (top,))
    )
    kernel.run_rows(Pass.EXPECTED_COUNT, task, logits)
    return counts


def sample(
    kernel: RowKernel, logits: Logits, labels: np.ndarray, terms: Coefficients, sampling: Sampling
) -> SparseGradient:
    """Overwrites the logits. `terms` must be finite, and have no `total`."""
    raw, cut = logits.raw, _cut(sampling)
    rows, width = raw.shape
    kept = np.empty((rows, -(-width // _GROUP)), np.uint32)
    task = _SampleTask(
        address(cut, rows),
        address(sampling.offsets, rows, np.float64),
        None,
        kept.ctypes.data,
        row_task(logits, labels, None, terms),
    )
    kernel.run_rows(Pass.SAMPLE, task, logits)

    bits, counts = (kept.ctypes.data, rows, width), np.zeros(1 + width, np.int64)
    kernel.library.count_columns(*bits, counts[1:].ctypes.data)
    starts = counts.cumsum()
    entries, places = np.empty(starts[-1], _ENTRY), starts.copy()
    kernel.library.fill_columns(
        *bits, raw.ctypes.data, raw.strides[0] // 4, places.ctypes.data, entries.ctypes.data
    )
    return SparseGradient(kernel, (rows, width), starts, entries)


def _cut(sampling: Sampling) -> np.ndarray:
    """The threshold, as a value of exp(s - max)."""
    return np.maximum(sampling.sum * np.float32(sampling.threshold), np.float32(_SMALLEST_CUT))
