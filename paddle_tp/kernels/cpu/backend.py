"""The CPU back end, on NumPy views of Paddle's tensors."""

import copy
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddle_tp._paddle.modes import dtype_name
from paddle_tp.kernels.accumulator import MatmulAccumulator
from paddle_tp.kernels.cpu import blas
from paddle_tp.kernels.cpu.rows import RowKernel
from paddle_tp.kernels.cpu.sparse import SparseGradient, sample_if_cheaper
from paddle_tp.kernels.cpu.threads import Result, share
from paddle_tp.kernels.interface import Coefficients, GradientShapes, Logits, Sampling

CHUNK_BYTES = 132 * 2**20
_TILE = 3840  # columns; wider calls make the BLAS pack tens of MiB at once
_FIXED_TILE = 1600  # the most columns in a tile that does not follow the thread count
_PRODUCTS_PER_THREAD = 2**24  # less work than this does not pay for starting a thread

Gradient = np.ndarray | SparseGradient


class CpuBackend(RowKernel):
    """Computes in float32, whatever the inputs are."""

    name = "cpu"
    xp: Any = np
    overlaps = False
    fixed_tiles = False

    def repeatable(self) -> "CpuBackend":
        backend = copy.copy(self)
        backend.fixed_tiles = True
        return backend

    def with_float32_logits(self) -> "CpuBackend":
        return self

    def from_tensor(self, tensor: Tensor) -> np.ndarray:
        """A view of the tensor's memory. NumPy has no bfloat16, so that shows as uint16."""
        dtype = np.dtype(dtype_name(tensor).replace("bfloat16", "uint16"))
        if 0 in tensor.shape:
            return np.zeros(tensor.shape, dtype)
        return np.asarray(_Memory(tensor, dtype))

    def to_tensor(self, array: np.ndarray) -> Tensor:
        if isinstance(array.base, _Memory):
            return array.base.tensor
        return paddle.to_tensor(array, place=paddle.CPUPlace())

    def chunk_tokens(self, width: int) -> int:
        # Each chunk reads and writes all of dW, which costs too much below 128 tokens.
        return min(max(CHUNK_BYTES // (4 * width), 128), 2048)

    def upload(self, values: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(values, np.int64 if values.dtype.kind == "i" else np.float32)

    def scalar(self, value: float) -> float:
        return value

    def zeros(self, shape: tuple[int, ...]) -> np.ndarray:
        """Allocated by Paddle, so that a gradient goes back to it without a copy."""
        array = self.from_tensor(paddle.empty(shape, "float32"))
        start = array.ctypes.data
        share(lambda s: self.library.clear(start + s.start, s.stop - s.start), array.nbytes, 2**23)
        return array

    def take(self, matrix: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(_widen(matrix[rows]))

    def put(self, matrix: np.ndarray, rows: np.ndarray, values: np.ndarray) -> None:
        matrix[rows, : values.shape[1]] = values

    def projection(self, weight: np.ndarray, transpose_y: bool, width: int) -> "CpuProjection":
        return CpuProjection(weight, transpose_y, width, self.fixed_tiles)

    def accumulator(self, projection: "CpuProjection", shapes: GradientShapes) -> MatmulAccumulator:
        return MatmulAccumulator(self, projection, shapes)

    def add_bias_gradient(self, total: np.ndarray, gradient: Gradient) -> None:
        sums = gradient.column_sums() if isinstance(gradient, SparseGradient) else gradient.sum(0)
        total[: len(sums)] += sums

    def sampled_gradient(
        self, logits: Logits, labels: np.ndarray, terms: Coefficients, sampling: Sampling
    ) -> SparseGradient | None:
        return sample_if_cheaper(self, logits, labels, terms, sampling)


class CpuProjection:
    """Each thread takes a range of the vocabulary, tile by tile.

    How the BLAS rounds a logit depends on its place in the tile. With `fixed_tiles` that place is
    the same for any number of threads, which share the work less evenly in return.
    """

    def __init__(
        self, weight: np.ndarray, transpose_y: bool, width: int, fixed_tiles: bool
    ) -> None:
        self.fixed_tiles = fixed_tiles
        self.transpose_y = transpose_y
        self.width = width
        self.weight = blas.readable(_widen(self._true_columns(weight)))
        self.buffer = np.empty((0, width), np.float32)

    def logits(self, x: np.ndarray) -> np.ndarray:
        if len(x) > len(self.buffer):
            # Rows that are an odd number of cache lines apart do not evict each other.
            stride = (-(-self.width // 16) | 1) * 16
            self.buffer = np.empty((len(x), stride), np.float32)[:, : self.width]
        out = self.buffer[: len(x)]

        def work(columns: slice) -> list[np.ndarray]:
            return [blas.matmul(x, self.weight[:, tile], out[:, tile]) for tile in _tiles(columns)]

        if self.fixed_tiles:
            count = 1 << (self.width // _FIXED_TILE).bit_length()
            tiles = [
                slice(self.width * i // count, self.width * (i + 1) // count) for i in range(count)
            ]
            fewest = max(self._fewest_columns(len(x)) * count // self.width, 1)
            share(lambda own: [work(tile) for tile in tiles[own]], count, fewest)
        else:
            self._share(work, len(x))
        return out

    def input_gradient(self, gradient: Gradient) -> np.ndarray:
        if isinstance(gradient, SparseGradient):
            return gradient.input_gradient(self.weight)

        def work(columns: slice) -> np.ndarray:
            out = np.empty((len(gradient), len(self.weight)), np.float32)
            return blas.matmul(gradient[:, columns], self.weight[:, columns].T, out)

        return functools.reduce(operator.iadd, self._share(work, len(gradient)))

    def add_weight_gradient(self, total: np.ndarray, gradient: Gradient, x: np.ndarray) -> None:
        out = self._true_columns(total)
        if isinstance(gradient, SparseGradient):
            gradient.add_weight_gradient(out, x)
            return

        def work(columns: slice) -> None:
            for tile in _tiles(columns):
                blas.matmul(x.T, gradient[:, tile], out[:, tile], add=True)

        self._share(work, len(x))

    def _share(self, work: Callable[[slice], Result], tokens: int) -> list[Result]:
        return share(work, self.width, self._fewest_columns(tokens))

    def _fewest_columns(self, tokens: int) -> int:
        """That are worth a thread."""
        products = max(tokens, 16) * len(self.weight)  # few tokens wait for memory instead
        return max(_PRODUCTS_PER_THREAD // products, 256)

    def _true_columns(self, weight: np.ndarray) -> np.ndarray:
        """An [H, W] view, whichever way the weight is stored."""
        return (weight.T if self.transpose_y else weight)[:, : self.width]


class _Memory:
    """Shows a tensor to NumPy, and keeps it alive for as long as the view."""

    def __init__(self, tensor: Tensor, dtype: np.dtype) -> None:
        self.tensor = tensor
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr(), False),
            "typestr": dtype.str,
            "shape": tuple(tensor.shape),
            "strides": tuple(step * dtype.itemsize for step in tensor.strides),
        }


def _tiles(columns: slice) -> Iterator[slice]:
    starts = range(columns.start, columns.stop, _TILE)
    return (slice(start, min(start + _TILE, columns.stop)) for start in starts)


def _widen(array: np.ndarray) -> np.ndarray:
    if array.dtype == np.uint16:  # bfloat16 is the upper half of a float32
        return np.left_shift(array, 16, dtype=np.uint32).view(np.float32)
    return array.astype(np.float32, copy=False)
