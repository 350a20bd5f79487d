"""The keyword options of the head's functions, checked once."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

from paddle_tp._checks import choice, flag, integer, number
from paddle_tp.kernels.select import NAMES

DIVERGENCES = ("forward_kl", "reverse_kl", "jsd")


def _scale(name: str, value: Any) -> float:
    """A softcap or temperature. The row kernels need it and its inverse in float32."""
    return number(name, number(name, value, 0, exclusive=True), 1e-15, 1e15)


def _top_p(name: str, value: Any) -> float:
    return number(name, number(name, value, 0, exclusive=True), 0, 1)


_REQUIRED: dict[str, Callable[[str, Any], Any]] = {
    "transpose_y": flag,
    "reduction": partial(choice, choices=("mean", "sum", "none")),
    "ignore_index": integer,
    "shift": flag,
    "label_smoothing": partial(number, low=0, high=1),
    "z_loss": partial(number, low=0),
    "temperature": _scale,
    "sequence_parallel": flag,
    "entropy": flag,
    "divergence": partial(choice, choices=DIVERGENCES),
    "beta": partial(number, low=0, high=1, exclusive=True),
    "k": partial(integer, minimum=1),
}
_OPTIONAL: dict[str, Callable[[str, Any], Any]] = {
    "softcap": _scale,
    "vocab_size": partial(integer, minimum=1),
    "chunk_size": partial(integer, minimum=1),
    "backend": partial(choice, choices=NAMES),
    "sparse_grad": partial(number, low=0, high=1, exclusive=True),
    "teacher_transpose_y": flag,
    "teacher_softcap": _scale,
    "top_k": partial(integer, minimum=1),
    "top_p": _top_p,
}
# How a rank does its own work is its own affair.
_LOCAL = ("transpose_y", "teacher_transpose_y", "chunk_size", "backend")


@dataclass(frozen=True)
class Options:
    transpose_y: bool = False
    reduction: str = "none"
    ignore_index: int = -100
    shift: bool = False
    label_smoothing: float = 0.0
    z_loss: float = 0.0
    softcap: float | None = None
    temperature: float = 1.0
    vocab_size: int | None = None
    sequence_parallel: bool = False
    chunk_size: int | None = None
    backend: str | None = None
    sparse_grad: float | None = None
    entropy: bool = False
    divergence: str = "forward_kl"
    beta: float = 0.5
    teacher_transpose_y: bool | None = None
    teacher_softcap: float | None = None
    k: int = 1
    top_k: int | None = None
    top_p: float | None = None

    def __post_init__(self) -> None:
        for name, check in (_REQUIRED | _OPTIONAL).items():
            value = getattr(self, name)
            if value is not None or name in _REQUIRED:
                object.__setattr__(self, name, check(name, value))

    def shared(self) -> dict[str, object]:
        """Those on which all ranks must agree."""
        return {f.name: getattr(self, f.name) for f in fields(self) if f.name not in _LOCAL}
