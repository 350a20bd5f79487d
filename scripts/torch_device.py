"""The package's CUDA back end and chunk loop on torch's tensors, for a GPU that has no Paddle."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paddle_tp.head.loop import ChunkLoop, LinearSource, Shard
from paddle_tp.head.objectives import CrossEntropy
from paddle_tp.kernels.cuda.backend import CudaBackend
from paddle_tp.kernels.cuda.device import Pointer, Stream
from paddle_tp.kernels.cuda.launch import LONG, Tile
from paddle_tp.kernels.interface import Transform


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


@dataclass
class TorchDevice:
    place: str = "cuda"
    xp = torch

    def stream(self) -> Stream:
        index, handle = torch.cuda.current_device(), torch.cuda.current_stream().cuda_stream
        return Stream(index, handle, torch.cuda.get_device_capability(index))

    def pointer(self, array: Tensor) -> Pointer:
        return Pointer(array.data_ptr(), dtype_name(array), array.stride(), array)

    def empty(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        return torch.empty(shape, dtype=getattr(torch, dtype), device=self.place)

    def zeros(self, shape: tuple[int, ...], dtype: str = "float32") -> Tensor:
        return torch.zeros(shape, dtype=getattr(torch, dtype), device=self.place)

    def upload(self, values: np.ndarray) -> Tensor:
        staged = torch.tensor(values)
        return staged if self.place == "cpu" else staged.pin_memory().cuda(non_blocking=True)

    def contiguous(self, array: Tensor) -> Tensor:
        return array.contiguous()

    def matmul(self, a: Tensor, b: Tensor, transpose_b: bool) -> Tensor:
        return a @ (b.T if transpose_b else b)

    def accumulate(self, total: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
        wider = {} if a.dtype == torch.float32 else {"out_dtype": torch.float32}
        if total is None:
            return torch.mm(a.T, b, **wider)
        return torch.addmm(total, a.T, b, **wider, out=total)


class _MeanCrossEntropy(torch.autograd.Function):
    """What `head/autograd.py` does on one rank, from reading the labels to the gradients' cast."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, backend: CudaBackend, chunk: int
    ) -> Tensor:
        vocab, ids = len(weight), labels.cpu().numpy()
        rows = np.flatnonzero(ids != -100)
        if ((ids[rows] < 0) | (ids[rows] >= vocab)).any():
            raise ValueError(f"labels holds ids outside the vocabulary [0, {vocab}).")
        factors = backend.upload(np.ones(len(rows)) / len(rows))
        inputs, wanted = (hidden, weight, None), (True, True, False)
        source = LinearSource(backend, inputs, wanted, True, vocab, Transform(), len(rows))
        objective = CrossEntropy(backend, Shard(0, vocab, vocab), backend.upload(ids[rows]))
        loop = ChunkLoop(backend, backend.upload(rows), chunk)
        losses = loop.evaluate_with_gradients(source, objective, factors[None])[0]
        ctx.gradients, ctx.dtypes = source.gradients[:2], (dtype_name(hidden), dtype_name(weight))
        ctx.gradients[1].complete()
        return (losses * factors).sum()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        pairs = zip(ctx.gradients, ctx.dtypes, strict=True)
        return *(part.scaled(upstream.reshape(1), dtype) for part, dtype in pairs), None, None, None


def mean_cross_entropy(
    device: TorchDevice,
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    chunk_size: int | None = None,
    tile: Tile = LONG,
) -> Tensor:
    """For a [V, H] weight."""
    backend = CudaBackend(device, dtype_name(hidden))
    backend.long_tile = tile
    chunk_size = chunk_size or backend.chunk_tokens(len(weight))
    return _MeanCrossEntropy.apply(hidden, weight, labels, backend, chunk_size)
