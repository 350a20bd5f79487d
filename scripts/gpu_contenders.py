"""The GPU benchmark's contenders. Each makes a mean cross entropy and its two gradients.

Peers run with their own defaults. Gradients come through autograd, in the inputs' dtype.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch_device import TorchDevice, mean_cross_entropy

from paddle_tp.kernels.cuda.launch import LONG, Tile

SHAPES = [(8192, 4096, 128256), (8192, 2304, 256000), (8192, 896, 151936), (32768, 4096, 128256)]

# (hidden [N, H], weight [V, H], labels [N]) -> (loss, hidden's gradient, the weight's)
Step = Callable[[Tensor, Tensor, Tensor], Sequence[Tensor]]
Loss = Callable[[Tensor, Tensor, Tensor], Tensor]


def inputs(tokens: int, size: int, vocab: int, place: str) -> tuple[Tensor, Tensor, Tensor]:
    """In bfloat16, with logits of deviation 2."""
    draw = {"generator": torch.Generator(place).manual_seed(0), "device": place}
    hidden = torch.randn(tokens, size, **draw).bfloat16()
    weight = torch.randn(vocab, size, **draw).mul_(2 / size**0.5).bfloat16()
    return hidden, weight, torch.randint(vocab, (tokens,), **draw)


def exact(hidden: Tensor, weight: Tensor, labels: Tensor) -> Sequence[Tensor]:
    """The step in float64, a few tokens at a time."""
    x, w = hidden.double().requires_grad_(), weight.double().requires_grad_()
    total = torch.zeros((), dtype=torch.float64, device=hidden.device)
    for start in range(0, len(x), 1024):
        span = slice(start, start + 1024)
        loss = torch.nn.functional.cross_entropy(x[span] @ w.T, labels[span], reduction="sum")
        (loss / len(x)).backward()
        total += loss.detach() / len(x)
    return total, x.grad, w.grad


def errors(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> list[float]:
    """Relative, in the Frobenius norm."""
    return [float((a - e).norm() / e.norm()) for a, e in zip(actual, expected, strict=True)]


def floor(hidden: Tensor, weight: Tensor, labels: Tensor) -> Sequence[Tensor]:
    """The three matmuls alone, whole, with the logits standing in for their gradient."""
    logits = hidden @ weight.T
    return logits[0, 0], logits @ weight, logits.T @ hidden


def unfused(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return torch.nn.functional.cross_entropy((hidden @ weight.T).float(), labels)


def liger(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    return LigerFusedLinearCrossEntropyLoss()(weight, hidden, labels)


def quack(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    from quack.linear_cross_entropy import chunked_linear_cross_entropy

    return chunked_linear_cross_entropy(hidden, weight, labels)


def cut(hidden: Tensor, weight: Tensor, labels: Tensor, **options: None) -> Tensor:
    from cut_cross_entropy import linear_cross_entropy

    return linear_cross_entropy(hidden, weight, labels, **options)


def ours(device: TorchDevice, chunk_size: int | None = None, tile: Tile = LONG) -> Step:
    return differentiated(partial(mean_cross_entropy, device, chunk_size=chunk_size, tile=tile))


def differentiated(loss_of: Loss) -> Step:
    def step(hidden: Tensor, weight: Tensor, labels: Tensor) -> Sequence[Tensor]:
        leaves = hidden.detach().requires_grad_(), weight.detach().requires_grad_()
        loss = loss_of(*leaves, labels)
        return loss.detach(), *torch.autograd.grad(loss, leaves)

    return step


FLOOR, OURS, INEXACT = "floor", "paddle_tp", "Cut Cross-Entropy, filtered"
CONTENDERS: dict[str, Callable[[TorchDevice], Step]] = {
    FLOOR: lambda device: floor,
    OURS: ours,
    "torch, unfused": lambda device: differentiated(unfused),
    "Liger": lambda device: differentiated(liger),
    "Cut Cross-Entropy, unfiltered": lambda device: differentiated(partial(cut, filter_eps=None)),
    INEXACT: lambda device: differentiated(cut),  # its default drops small gradient entries
    # Last, because they compile for longest.
    "torch.compile": lambda device: differentiated(torch.compile(unfused, dynamic=False)),
    "quack": lambda device: differentiated(quack),
}
