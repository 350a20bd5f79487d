"""The package's CUDA back end and chunk loop on torch's tensors, for a GPU that has no Paddle."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from paddle_tp.head.core.loop import ChunkLoop, Shard
from paddle_tp.head.core.objectives import CrossEntropy
from paddle_tp.head.core.sources import LinearSource
from paddle_tp.kernels.cuda.backend import CudaBackend
from paddle_tp.kernels.cuda.device import Pointer, Stream
from paddle_tp.kernels.interface import Transform


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


@dataclass
class TorchDevice:
    place: str = "cuda"
    xp = torch

    def stream(self) -> Stream:
        return Stream(torch.cuda.current_device(), torch.cuda.current_stream().cuda_stream)

    def pointer(self, array: Tensor) -> Pointer:
        return Pointer(array.data_ptr(), dtype_name(array), array.stride(), array)

    def empty(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        return torch.empty(shape, dtype=getattr(torch, dtype), device=self.place)

    def zeros(self, shape: tuple[int, ...]) -> Tensor:
        return torch.zeros(shape, dtype=torch.float32, device=self.place)

    def upload(self, values: np.ndarray) -> Tensor:
        return torch.tensor(values, device=self.place)

    def contiguous(self, array: Tensor) -> Tensor:
        return array.contiguous()

    def matmul(self, a: Tensor, b: Tensor, transpose_b: bool) -> Tensor:
        return a @ (b.T if transpose_b else b)

    def accumulate(self, total: Tensor, a: Tensor, b: Tensor) -> None:
        if a.dtype == torch.float32:
            total.addmm_(a.T, b)
        else:
            torch.addmm(total, a.T, b, out_dtype=torch.float32, out=total)


def mean_cross_entropy(
    device: TorchDevice,
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    chunk_size: int | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The loss and its float32 gradients, for a [V, H] weight and tokens that all count."""
    backend = CudaBackend(device, dtype_name(hidden))
    tokens, vocab = len(hidden), len(weight)
    rows = torch.arange(tokens, device=device.place)
    factors = torch.full((1, tokens), 1 / tokens, device=device.place)
    inputs, wanted = (hidden, weight, None), (True, True, False)
    source = LinearSource(backend, inputs, wanted, True, vocab, Transform())
    objective = CrossEntropy(backend, Shard(0, vocab, vocab), labels)
    loop = ChunkLoop(backend, rows, chunk_size or backend.chunk_tokens(vocab))
    losses = loop.evaluate_with_gradients(source, objective, factors)[0]
    return losses.mean(), source.gradients[0], source.gradients[1]
