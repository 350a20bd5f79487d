"""Calls the C row kernel on NumPy arrays, after checking everything that it will read."""

import ctypes
import functools
import importlib.util
import platform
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

_STATISTICS, _GRADIENT, _DIVERGENCE, _DIVERGENCE_GRADIENT = range(4)
_LOGITS_PER_THREAD = 2**17  # less work than this does not pay for starting a thread


class _Logits(ctypes.Structure):
    _fields_ = (
        ("raw", c_void_p),
        ("bias", c_void_p),
        ("stride", c_int64),
        ("width", c_int64),
        ("softcap", c_double),
        ("temperature", c_double),
    )


class _RowTask(ctypes.Structure):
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
    library.run_pass.restype = library.clear.restype = None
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
        self._run(_STATISTICS, _row_task(logits, labels, class_weight, result), logits)
        return result

    def gradient(
        self,
        logits: Logits,
        labels: np.ndarray,
        class_weight: np.ndarray | None,
        terms: Coefficients,
    ) -> np.ndarray:
        self._run(_GRADIENT, _row_task(logits, labels, class_weight, terms), logits)
        return logits.raw

    def divergence(
        self, student: Distribution, teacher: Distribution, kind: Divergence
    ) -> tuple[np.ndarray, np.ndarray]:
        terms = np.empty_like(student.max), np.empty_like(student.max)
        self._run(_DIVERGENCE, _divergence_task(student, teacher, kind, terms), student.logits)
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
        self._run(_DIVERGENCE_GRADIENT, task, student.logits)
        return student.logits.raw

    def _run(self, which: int, task: ctypes.Structure, logits: Logits) -> None:
        threads = min(thread_count(), 1 + logits.raw.size // _LOGITS_PER_THREAD)
        self.library.run_pass(self.level, which, ctypes.byref(task), len(logits.raw), threads)


def _address(vector: np.ndarray | None, size: int, dtype: type = np.float32) -> int | None:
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
        _address(raw[0], shape[1]),
        _address(logits.bias, shape[1]),
        raw.strides[0] // raw.itemsize,
        shape[1],
        transform.softcap or 0.0,
        transform.temperature,
    )


def _row_task(
    logits: Logits,
    labels: np.ndarray,
    class_weight: np.ndarray | None,
    per_row: Statistics | Coefficients,
) -> _RowTask:
    rows, width = shape = logits.raw.shape
    return _RowTask(
        _logits(logits, shape),
        _address(labels, rows, np.int64),
        _address(class_weight, width),
        tuple(_address(vector, rows) for vector in per_row),
    )


def _divergence_task(
    student: Distribution,
    teacher: Distribution,
    kind: Divergence,
    per_row: tuple[np.ndarray | None, ...],
) -> _DivergenceTask:
    rows, _ = shape = student.logits.raw.shape
    pair = (
        _Distribution(_logits(d.logits, shape), _address(d.max, rows), _address(d.log_sum, rows))
        for d in (student, teacher)
    )
    return _DivergenceTask(*pair, kind.share, tuple(_address(vector, rows) for vector in per_row))
