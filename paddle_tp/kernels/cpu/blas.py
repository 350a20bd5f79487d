"""SciPy's float32 matmul, called on strided views without copies.

`scipy.linalg.blas.sgemm` copies any operand that is not packed, such as a weight without its
padding, so this calls the same routine through the pointer that SciPy exports for Cython.
"""

import ctypes
import functools
from collections.abc import Callable
from ctypes import byref, c_char_p, c_float, c_int, c_void_p, py_object

import numpy as np


@functools.cache
def load_sgemm() -> Callable[..., None]:
    from scipy.linalg import cython_blas

    capsule = cython_blas.__pyx_capi__["sgemm"]
    get_name = ctypes.PYFUNCTYPE(c_char_p, py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    get_pointer = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    signature = get_name(capsule)
    if not signature.startswith(b"void (char *, char *, int *, int *, int *,"):
        raise OSError(f"this SciPy's sgemm has an unknown signature, {signature.decode()}")
    return ctypes.CFUNCTYPE(None, *[c_void_p] * 13)(get_pointer(capsule, signature))


def readable(matrix: np.ndarray) -> np.ndarray:
    """`matrix` itself if BLAS can read it in place, or else a packed copy."""
    if _leading(matrix) or _leading(matrix.T):
        return matrix
    return np.array(matrix, order="C")


def matmul(a: np.ndarray, b: np.ndarray, out: np.ndarray, *, add: bool = False) -> np.ndarray:
    """out = a @ b, or out += a @ b."""
    (m, k), n = a.shape, b.shape[1]
    if b.shape[0] != k or out.shape != (m, n) or not 0 < min(m, n, k) <= max(m, n, k) < 2**31:
        raise ValueError(f"Cannot multiply {a.shape} by {b.shape} into {out.shape}.")
    if not _leading(out):
        return matmul(b.T, a.T, _packed_rows(out.T), add=add).T
    # BLAS is column-major, so it sees each array transposed: out.T = b.T @ a.T.
    (flag_b, *operand_b), (flag_a, *operand_a) = _operand(b), _operand(a)
    sizes = [byref(c_int(size)) for size in (n, m, k)]
    one, beta = byref(c_float(1)), byref(c_float(add))
    load_sgemm()(flag_b, flag_a, *sizes, one, *operand_b, *operand_a, beta, *_operand(out)[1:])
    return out


def _leading(matrix: np.ndarray) -> int:
    """The distance between rows if each is packed float32, or else 0."""
    (rows, columns), (row_step, column_step) = matrix.shape, matrix.strides
    step = row_step // 4 if rows > 1 else columns
    packed = matrix.dtype == np.float32 and (column_step == 4 or columns == 1)
    return step if packed and columns <= step < 2**31 else 0


def _packed_rows(matrix: np.ndarray) -> np.ndarray:
    if not _leading(matrix):
        raise ValueError(f"BLAS cannot use a {matrix.dtype} array with strides {matrix.strides}.")
    return matrix


def _operand(matrix: np.ndarray) -> tuple[bytes, int, object]:
    flag, stored = (b"N", matrix) if _leading(matrix) else (b"T", _packed_rows(matrix.T))
    return flag, stored.ctypes.data, byref(c_int(_leading(stored)))
