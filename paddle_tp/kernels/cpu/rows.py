"""Calls the C row kernel on NumPy arrays, after checking everything that it will read."""

import ctypes
import enum
import functools
import importlib.util
import platform
from collections.abc import Sequence
from ctypes import c_double, c_int, c_int64, c_void_p

import numpy as np

from paddle_tp.kernels.cpu.threads import thread_count
from paddle_tp.kernels.interface import (
    Coefficients,
    Distribution,
    Divergence,
    Extras,
    Logits,
    Statistics,
)

_LOGITS_PER_THREAD = 2**17  # less work than this does not pay for starting a thread


class Pass(enum.IntEnum):
    """In the order of the table in passes.h."""

    STATISTICS, GRADIENT, DIVERGENCE, DIVERGENCE_GRADIENT = range(4)
    EXPECTED_COUNT, SAMPLE, INPUT_PRODUCT, WEIGHT_PRODUCT = range(4, 8)


class _Logits(ctypes.Structure):
    _fields_ = (
        ("raw", c_void_p),
        ("bias", c_void_p),
        ("stride", c_int64),
        ("width", c_int64),
        ("softcap", c_double),
        ("temperature", c_double),
    )


class RowTask(ctypes.Structure):
    """StatisticsTask and GradientTask, whose per-row arrays follow the named tuples' order."""

    _fields_ = (
        ("logits", _Logits),
        ("labels", c_void_p),
        ("class_weight", c_void_p),
        ("per_row", c_void_p * 6),
    )


class _Distribution(ctypes.Structure):
    _fields_ = (("logits", _Logits), ("max", c_void_p), ("log_sum", c_void_p))


class _DivergenceTask(ctypes.Structure):
    _fields_ = (
        ("student", _Distribution),
        ("teacher", _Distribution),
        ("share", c_double),
        ("per_row", c_void_p * 3),
    )


@functools.cache
def load_library(path: str | None = None) -> ctypes.CDLL:
    """The compiled kernel. Raises OSError, with the remedy, if it cannot be had."""
    if path is None:
        spec = importlib.util.find_spec("paddle_tp.kernels.cpu._rows")
        if spec is None or spec.origin is None:
            raise OSError(
                "its row kernel was not compiled. Install a C compiler (GCC or Clang), then "
                "reinstall paddle_tp with pip's --force-reinstall --no-cache-dir --no-deps"
            )
        path = spec.origin
    library = ctypes.CDLL(path)
    library.run_pass.argtypes = [c_int, c_int, c_void_p, c_int64, c_int]
    library.clear.argtypes = [c_void_p, c_int64]
    library.count_columns.argtypes = [c_void_p, c_int64, c_int64, c_void_p]
    library.fill_columns.argtypes = [c_void_p, c_int64, c_int64, c_void_p, c_int64, *[c_void_p] * 2]
    for name in ("run_pass", "clear", "count_columns", "fill_columns"):
        getattr(library, name).restype = None
    return library


class RowKernel:
    def __init__(self, library: ctypes.CDLL | None = None, level: int | None = None) -> None:
        self.library = library or load_library()
        best = self.library.best_instruction_set()
        self.level = best if level is None else min(level, best)

    @property
    def instruction_set(self) -> str:
        if platform.machine().lower() in ("x86_64", "amd64"):
            return ("SSE2", "AVX2", "AVX-512")[self.level]
        return "NEON" if platform.machine().lower() in ("aarch64", "arm64") else "scalar"

    def statistics(
        self, logits: Logits, labels: np.ndarray, class_weight: np.ndarray | None, extras: Extras
    ) -> Statistics:
        wanted = (True, True, True, extras.total, extras.moment, extras.argmax)
        result = Statistics(*(np.empty(len(labels), np.float32) if on else None for on in wanted))
        self.run_rows(Pass.STATISTICS, row_task(logits, labels, class_weight, result), logits)
        return result

    def gradient(
        self,
        logits: Logits,
        labels: np.ndarray,
        class_weight: np.ndarray | None,
        terms: Coefficients,
    ) -> np.ndarray:
        self.run_rows(Pass.GRADIENT, row_task(logits, labels, class_weight, terms), logits)
        return logits.raw

    def divergence(
        self, student: Distribution, teacher: Distribution, kind: Divergence
    ) -> tuple[np.ndarray, np.ndarray]:
        terms = np.empty_like(student.max), np.empty_like(student.max)
        self.run_rows(
            Pass.DIVERGENCE, _divergence_task(student, teacher, kind, terms), student.logits
        )
        return terms

    def divergence_gradient(
        self,
        student: Distribution,
        teacher: Distribution,
        kind: Divergence,
        student_term: np.ndarray,
        scale: np.ndarray,
    ) -> np.ndarray:
        task = _divergence_task(student, teacher, kind, (None, student_term, scale))
        self.run_rows(Pass.DIVERGENCE_GRADIENT, task, student.logits)
        return student.logits.raw

    def run_rows(self, which: Pass, task: ctypes.Structure, logits: Logits) -> None:
        threads = min(thread_count(), 1 + logits.raw.size // _LOGITS_PER_THREAD)
        self.run(which, task, len(logits.raw), threads)

    def run(self, which: Pass, task: ctypes.Structure, parts: int, threads: int) -> None:
        self.library.run_pass(self.level, which, ctypes.byref(task), parts, threads)


def address(vector: np.ndarray | None, size: int, dtype: type = np.float32) -> int | None:
    if vector is None:
        return None
    if vector.shape != (size,) or vector.dtype != dtype or not vector.flags.c_contiguous:
        raise ValueError(f"The row kernel needs {size} packed {dtype.__name__}, got {vector!r}.")
    return vector.ctypes.data


def _logits(logits: Logits, shape: tuple[int, int]) -> _Logits:
    raw, transform = logits.raw, logits.transform
    if raw.shape != shape:
        raise ValueError(f"The row kernel needs logits of shape {shape}, got {raw.shape}.")
    return _Logits(
        address(raw[0], shape[1]),
        address(logits.bias, shape[1]),
        raw.strides[0] // raw.itemsize,
        shape[1],
        transform.softcap or 0.0,
        transform.temperature,
    )


def row_task(
    logits: Logits,
    labels: np.ndarray | None,
    class_weight: np.ndarray | None,
    per_row: Sequence[np.ndarray | None],
) -> RowTask:
    rows, width = shape = logits.raw.shape
    return RowTask(
        _logits(logits, shape),
        address(labels, rows, np.int64),
        address(class_weight, width),
        tuple(address(vector, rows) for vector in per_row[:6]),
    )


def _divergence_task(
    student: Distribution,
    teacher: Distribution,
    kind: Divergence,
    per_row: tuple[np.ndarray | None, ...],
) -> _DivergenceTask:
    rows, _ = shape = student.logits.raw.shape
    pair = (
        _Distribution(_logits(d.logits, shape), address(d.max, rows), address(d.log_sum, rows))
        for d in (student, teacher)
    )
    return _DivergenceTask(
        *pair, kind.share, tuple(address(vector, rows) for vector in per_row[:6])
    )
