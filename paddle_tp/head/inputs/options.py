"""The keywords of the head's functions, in small groups. Each field carries its own check."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any, Generic, TypeVar

from paddle_tp._checks import choice, flag, integer, number
from paddle_tp.kernels.select import NAMES

G = TypeVar("G", bound="OptionGroup")


def _option(default: Any, check: Callable[[str, Any], Any], shared: bool = True) -> Any:
    """The ranks must agree on a `shared` option. The others only say how a rank does its work."""
    return field(default=default, metadata={"check": check, "shared": shared})


def _scale(name: str, value: Any) -> float:
    """A softcap or temperature. The row kernels need it and its inverse in float32."""
    return number(name, number(name, value, 0, exclusive=True), 1e-15, 1e15)


def _top_p(name: str, value: Any) -> float:
    return number(name, number(name, value, 0, exclusive=True), 0, 1)


_count = partial(integer, minimum=1)
_fraction = partial(number, low=0, high=1, exclusive=True)


@dataclass(frozen=True)
class OptionGroup:
    @property
    def needs_only_softmax(self) -> bool:
        """Whether the function's row passes need no more than exponentials and a label."""
        return False

    def checked(self: G, prefix: str = "") -> G:
        """A copy with plain Python values. An option whose default is None may be None."""
        values = {
            f.name: f.metadata["check"](prefix + f.name, value)
            for f in fields(self)
            if (value := getattr(self, f.name)) is not None or f.default is not None
        }
        return replace(self, **values)

    def shared(self, prefix: str = "") -> dict[str, object]:
        return {
            prefix + f.name: getattr(self, f.name) for f in fields(self) if f.metadata["shared"]
        }


@dataclass(frozen=True)
class Scoring(OptionGroup):
    """How one head's weight is stored, and how its logits become scores."""

    transpose_y: bool = _option(False, flag, shared=False)
    softcap: float | None = _option(None, _scale)
    temperature: float = _option(1.0, _scale)


@dataclass(frozen=True)
class Counting(OptionGroup):
    """Which tokens count, and how their results are reduced."""

    ignore_index: int = _option(-100, integer)
    shift: bool = _option(False, flag)
    reduction: str = _option("none", partial(choice, choices=("mean", "sum", "none")))


@dataclass(frozen=True)
class Sharding(OptionGroup):
    vocab_size: int | None = _option(None, _count)
    sequence_parallel: bool = _option(False, flag)


@dataclass(frozen=True)
class Execution(OptionGroup):
    chunk_size: int | None = _option(None, _count, shared=False)
    backend: str | None = _option(None, partial(choice, choices=NAMES), shared=False)
    sparse_grad: float | None = _option(None, _fraction)
    float32_logits: bool = _option(False, flag)


@dataclass(frozen=True)
class CrossEntropyOptions(OptionGroup):
    label_smoothing: float = _option(0.0, partial(number, low=0, high=1))
    z_loss: float = _option(0.0, partial(number, low=0))
    metrics: bool = _option(False, flag)

    @property
    def needs_only_softmax(self) -> bool:
        return not (self.label_smoothing or self.metrics)


@dataclass(frozen=True)
class LogProbOptions(OptionGroup):
    entropy: bool = _option(False, flag)

    @property
    def needs_only_softmax(self) -> bool:
        return not self.entropy


@dataclass(frozen=True)
class DistillationOptions(OptionGroup):
    divergence: str = _option(
        "forward_kl", partial(choice, choices=("forward_kl", "reverse_kl", "jsd"))
    )
    beta: float = _option(0.5, _fraction)
    tail: bool = _option(True, flag)

    @property
    def teacher_share(self) -> float:
        return {"forward_kl": 1.0, "reverse_kl": 0.0, "jsd": self.beta}[self.divergence]


@dataclass(frozen=True)
class TopKOptions(OptionGroup):
    k: int = _option(1, _count)


@dataclass(frozen=True)
class SampleOptions(OptionGroup):
    top_k: int | None = _option(None, _count)
    top_p: float | None = _option(None, _top_p)


@dataclass(frozen=True)
class Options(Generic[G]):
    """The groups that every function has, and `own`, which is that of one function alone."""

    own: G
    scoring: Scoring
    counting: Counting
    sharding: Sharding
    execution: Execution

    @classmethod
    def parse(cls, own: type[G], keywords: Mapping[str, Any]) -> "Options[G]":
        """Sort and check keywords that a grid op or a `Runner` will pass on to the head."""
        rest = dict(keywords)
        groups: list[Any] = [
            kind(**{f.name: rest.pop(f.name) for f in fields(kind) if f.name in rest})
            for kind in (own, Scoring, Counting, Sharding, Execution)
        ]
        if rest:
            raise TypeError(f"{next(iter(rest))} is not an option of this loss.")
        return cls(*groups).checked()

    def checked(self) -> "Options[G]":
        return Options(*(group.checked() for group in vars(self).values()))

    def shared(self) -> dict[str, object]:
        return {k: v for group in vars(self).values() for k, v in group.shared().items()}
