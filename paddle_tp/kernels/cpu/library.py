"""Loads the C kernel, and runs its passes on NumPy arrays. The structs mirror task.h."""

import ctypes
import enum
import functools
import importlib.util
import math
import os
import platform
from ctypes import c_double, c_int, c_int64, c_void_p
from typing import Any

import numpy as np

BLOCK = 192  # vocabulary entries in a tile
STRIP = 64  # hidden units that the sampled gradient's products take at once
LINE = 16  # floats in a cache line
ENTRY = np.dtype([("token", np.int32), ("column", np.int32), ("value", np.float32)])
FLOAT32, FLOAT16, BFLOAT16, ROUNDED = range(4)
_DTYPES = (np.float32, np.float16, np.uint16)  # NumPy has no bfloat16, so that shows as uint16
_PRODUCTS_PER_THREAD = 2**23  # less work than this does not pay for starting a thread
_MOST_THREADS = 256

Fields = dict[str, Any]  # some of a task's


class Pass(enum.IntEnum):
    """In the order of the table in passes.h."""

    FORWARD, DIVERGENCE, OVERWRITE, BACKWARD = range(4)
    FEW_LOGITS, SAMPLE, SPARSE_BACKWARD, CONSUME = range(4, 8)


def _fields(*runs: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [(name, kind) for kind, names in runs for name in names.split()]


class _CMatrix(ctypes.Structure):
    _fields_ = _fields((c_void_p, "data"), (c_int64, "stride dtype vocab_last"))


class _CLogits(ctypes.Structure):
    _fields_ = _fields(
        (c_void_p, "raw"),
        (c_int64, "stride vocab_last"),
        (c_void_p, "bias max log_sum kept_max"),
        (c_double, "softcap temperature"),
    )


class _CTask(ctypes.Structure):
    _fields_ = _fields(
        (c_int64, "tokens width hidden parts l1 l2 pairs token_pitch x_pitch"),
        (_CLogits, "logits teacher"),
        (_CMatrix, "weight dw"),
        (c_void_p, "x x_t dx db"),
        (c_int64, "dw_is_empty"),
        (c_void_p, "marks mark_starts"),
        (c_int64, "marks_are_picks"),
        (c_void_p, "class_weight block_max block_sum block_total block_moment block_argmax"),
        (c_void_p, "block_teacher_term block_student_term scale total moment student_term"),
        (c_double, "share"),
        (c_void_p, "cut offsets entries counts column_starts"),
        (c_int64, "capacity limit"),
        (c_void_p, "subtotals rounded"),
        (c_double, "factor"),
    )


@functools.cache
def load_library(path: str | None = None) -> ctypes.CDLL:
    """The compiled kernel. Raises OSError, with the remedy, if it cannot be had."""
    remedy = "reinstall paddle_tp with pip's --force-reinstall --no-cache-dir --no-deps"
    if path is None:
        spec = importlib.util.find_spec("paddle_tp.kernels.cpu._kernel")
        if spec is None or spec.origin is None:
            raise OSError(
                f"its C kernel was not compiled. Install a C compiler (GCC or Clang), then {remedy}"
            )
        path = spec.origin
    library = ctypes.CDLL(path)
    if not hasattr(library, "task_bytes") or library.task_bytes() != ctypes.sizeof(_CTask):
        raise OSError(f"its C kernel was compiled from another version's source: {remedy}")
    library.run_pass.argtypes = [c_int, c_int, c_void_p]
    for name, arguments in {
        "prefer_huge_pages": [c_void_p, c_int64],
        "copy_transposed": [c_void_p, c_int64, c_void_p, c_int64, c_int64, c_int64],
        "sort_by_column": [c_void_p, c_int64, c_int64, c_void_p, c_void_p],
    }.items():
        getattr(library, name).argtypes, getattr(library, name).restype = arguments, None
    return library


class Kernel:
    """The library, at one of its instruction sets: by default the best that this CPU has."""

    def __init__(self, library: ctypes.CDLL | None = None, level: int | None = None) -> None:
        self.library = library or load_library()
        best = self.library.best_instruction_set()
        self.level = best if level is None else min(level, best)
        self.lanes = 4 << self.level
        self.caches = self.library.cache_bytes(1), self.library.cache_bytes(2)
        # Whether bfloat16 is multiplied as it is. The lower levels can too, by a slow emulation.
        self.pairs = self.level == 2 and bool(self.library.has_bfloat16())

    def copy(self, to: np.ndarray, values: np.ndarray) -> np.ndarray:
        """`to[:] = values`, for float32 matrices of one shape. It is quick for a transpose too."""
        if values.shape != to.shape or not values.dtype == to.dtype == np.float32:
            raise ValueError(f"Cannot copy {values.dtype} {values.shape} to {to.dtype} {to.shape}.")
        if values.strides[0] == 4 == to.strides[1]:
            source = values.ctypes.data, *values.T.shape, values.strides[1] // 4
            self.library.copy_transposed(to.ctypes.data, to.strides[0] // 4, *source)
        else:
            to[:] = values
        return to

    def panels(self, values: np.ndarray) -> np.ndarray:
        """A product's right operand, cut into runs of columns as wide as the register tile."""
        (rows, columns), width = values.shape, self.library.panel_width(self.level)
        out = aligned(pieces(columns, width), rows, width)
        out[-1, :, (columns - 1) % width + 1 :] = 0
        for panel, start in zip(out, range(0, columns, width), strict=True):
            self.copy(panel[:, : columns - start], values[:, start : start + width])
        return out

    @property
    def instruction_set(self) -> str:
        if platform.machine().lower() in ("x86_64", "amd64"):
            return ("SSE2", "AVX2", "AVX-512")[self.level]
        return "NEON" if platform.machine().lower() in ("aarch64", "arm64") else "scalar"

    def run(self, which: Pass, parts: int, fields: Fields) -> None:
        """Runs a pass on `parts` threads. `fields` keeps the arrays alive meanwhile."""
        if min(fields["tokens"], fields["width"], parts) < 1:
            raise ValueError("The CPU kernel needs at least one token, entry and thread.")
        task = _filled(_CTask(parts=parts, l1=self.caches[0], l2=self.caches[1]), fields)
        if self.library.run_pass(self.level, which, ctypes.byref(task)):
            raise MemoryError("The CPU kernel could not allocate a thread's scratch memory.")


def _filled(struct: ctypes.Structure, fields: Fields) -> ctypes.Structure:
    for name, value in fields.items():
        if isinstance(value, dict):
            _filled(getattr(struct, name), value)
        elif value is not None:
            setattr(struct, name, value.ctypes.data if isinstance(value, np.ndarray) else value)
    return struct


def thread_count() -> int:
    """OMP_NUM_THREADS, which Paddle sets to 1 where the user has not."""
    setting = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return min(max(int(setting), 1), _MOST_THREADS) if setting.isdecimal() else 1


def parts_for(pieces: int, products: int) -> int:
    """How many threads share `pieces` of work, which take as long as so many multiply-adds."""
    return max(min(thread_count(), pieces, products // _PRODUCTS_PER_THREAD), 1)


def pieces(size: int, piece: int) -> int:
    return -(-size // piece)


def pitch(floats: int) -> int:
    """A row's length in whole cache lines, and such that rows fall into different cache sets."""
    lines = pieces(floats, LINE)
    return (lines + (lines % 8 == 0)) * LINE


def aligned(*shape: int) -> np.ndarray:
    """Uninitialised floats that start on a cache line."""
    size = math.prod(shape)
    memory = np.empty(size + LINE, np.float32)
    return memory[-memory.ctypes.data // 4 % LINE :][:size].reshape(shape)


def padded(values: np.ndarray, length: int) -> np.ndarray:
    """An aligned float32 copy, whose last axis of `length` goes on with zeros up to its pitch."""
    if values.shape[-1] != length:
        raise ValueError(f"The CPU kernel needs rows of {length} numbers, got {values.shape}.")
    copy = aligned(*values.shape[:-1], pitch(length))
    copy[..., :length], copy[..., length:] = values, 0
    return copy


def paired(values: np.ndarray, axis: int) -> np.ndarray:
    """A float32 matrix that holds bfloat16 numbers, as words of two neighbours along `axis`."""
    bits = values.view(np.uint32).swapaxes(0, axis)
    words = bits[::2] >> 16
    words[: len(bits) // 2] |= bits[1::2]
    return words.swapaxes(0, axis).view(np.float32)


def packed(vector: np.ndarray | None, length: int) -> np.ndarray | None:
    if vector is not None and vector.shape != (length,):
        raise ValueError(f"The CPU kernel needs {length} numbers, got {vector.shape}.")
    return None if vector is None else np.ascontiguousarray(vector, np.float32)


def matrix(array: np.ndarray) -> Fields:
    """A [W, H] view as the kernel's Matrix. Only one with no packed axis is copied."""
    if array.itemsize not in array.strides:
        array = np.array(array, order="C")
    vocab_last = array.strides[1] != array.itemsize
    return {
        "data": array,
        "stride": array.strides[vocab_last] // array.itemsize,
        "dtype": _DTYPES.index(array.dtype.type),
        "vocab_last": vocab_last,
    }
