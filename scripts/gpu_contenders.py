"""The GPU benchmark's contenders. Each makes a mean cross entropy and its two gradients."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch_device import TorchDevice, mean_cross_entropy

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

    return LigerFusedLinearCrossEntropyLoss(accum_dtype=torch.float32)(weight, hidden, labels)


def cut(hidden: Tensor, weight: Tensor, labels: Tensor, **options: None) -> Tensor:
    from cut_cross_entropy import linear_cross_entropy

    return linear_cross_entropy(hidden, weight, labels, **options)


def differentiated(loss_of: Loss) -> Step:
    def step(hidden: Tensor, weight: Tensor, labels: Tensor) -> Sequence[Tensor]:
        leaves = hidden.detach().requires_grad_(), weight.detach().requires_grad_()
        loss = loss_of(*leaves, labels)
        return loss.detach(), *torch.autograd.grad(loss, leaves)

    return step


FLOOR, OURS, INEXACT = "floor", "paddle_tp", "Cut Cross-Entropy, filtered"
CONTENDERS: dict[str, Callable[[TorchDevice], Step]] = {
    FLOOR: lambda device: floor,
    OURS: lambda device: partial(mean_cross_entropy, device),
    "torch, unfused": lambda device: differentiated(unfused),
    "torch.compile": lambda device: differentiated(torch.compile(unfused, dynamic=False)),
    "Liger": lambda device: differentiated(liger),
    "Cut Cross-Entropy, unfiltered": lambda device: differentiated(partial(cut, filter_eps=None)),
    INEXACT: lambda device: differentiated(cut),  # its default drops small gradient entries
}
