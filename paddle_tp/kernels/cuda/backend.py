"""The CUDA back end, on any framework's `Device`. Nothing in a chunk waits for the GPU."""

import copy

import numpy as np

from paddle_tp.kernels.cuda import matrices
from paddle_tp.kernels.cuda.accumulator import CudaAccumulator
from paddle_tp.kernels.cuda.device import Device
from paddle_tp.kernels.cuda.matrices import Scaled
from paddle_tp.kernels.cuda.projection import CudaProjection
from paddle_tp.kernels.cuda.rows import CudaRowPasses
from paddle_tp.kernels.interface import Array, GradientShapes

# For two chunks of logits: one waits for its gradient matmuls while the next is exchanged.
CHUNK_BYTES = 9 * 2**28


class CudaBackend(CudaRowPasses):
    """For activations of `dtype`. Logits are stored in it; row passes and sums are float32."""

    name = "cuda"
    overlaps = True
    float32_logits = False

    def __init__(self, device: Device, dtype: str) -> None:
        super().__init__(device)
        self.xp, self.dtype = device.xp, dtype

    def chunk_tokens(self, width: int) -> int:
        # float32 logits of half-precision inputs come with two half-precision gradients.
        wide = self.dtype == "float32" or self.float32_logits
        tokens = CHUNK_BYTES // (2 * width * (4 if wide else 2))
        return min(max(tokens // 128 * 128, 128), 8192)

    def with_float32_logits(self) -> "CudaBackend":
        backend = copy.copy(self)
        backend.float32_logits = True
        return backend

    def upload(self, values: np.ndarray) -> Array:
        dtype = np.int64 if values.dtype.kind == "i" else np.float32
        return self.device.upload(np.ascontiguousarray(values, dtype))

    def scalar(self, value: float) -> float:
        return value

    def zeros(self, shape: tuple[int, ...]) -> Array:
        return self.device.zeros(shape)

    def take(self, matrix: Array, rows: Array) -> Array:
        size = rows.shape[0], matrix.shape[1]
        taken = self.device.empty(size, self.device.pointer(matrix).dtype)
        return matrices.copy(self.device, Scaled(matrix), taken, from_rows=rows)

    def put(self, matrix: Array, rows: Array, values: Array) -> None:
        source = values if isinstance(values, Scaled) else Scaled(values)
        matrices.copy(self.device, source, matrix, to_rows=rows)

    def projection(self, weight: Array, transpose_y: bool, width: int) -> CudaProjection:
        return CudaProjection(self.device, weight, transpose_y, width, self.float32_logits)

    def accumulator(
        self, projection: CudaProjection, shapes: GradientShapes, counted: int | None = None
    ) -> CudaAccumulator:
        return CudaAccumulator(projection, shapes, counted, self.dtype)
