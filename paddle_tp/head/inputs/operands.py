"""The tensors from which a call's logits come: their checks, and their way into a back end."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from paddle import Tensor

from paddle_tp._paddle.modes import amp_dtype, dtype_name, in_static_graph
from paddle_tp._paddle.tensors import FLOATS, HALVES, cast, check_tensor, narrow
from paddle_tp.head.core.sources import LinearSource, StoredSource
from paddle_tp.head.inputs.options import Options
from paddle_tp.kernels.interface import Transform
from paddle_tp.kernels.select import PaddleBackend


@dataclass(frozen=True)
class Head:
    """hidden @ weight + bias. The last two fields are set by `checked`."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    prefix: str = ""  # of the arguments' names: "teacher_" for the teacher
    transpose_y: bool = False
    transform: Transform = Transform()  # noqa: RUF009 - frozen

    @property
    def tensors(self) -> list[Tensor | None]:
        return [self.hidden, self.weight, self.bias]

    @property
    def activation(self) -> tuple[str, Tensor]:
        """The argument that has the tokens' axes, and its name."""
        return f"{self.prefix}hidden", self.hidden

    @property
    def shard(self) -> tuple[str, Tensor]:
        """The argument that has the vocabulary's axis, and its name."""
        return f"{self.prefix}weight", self.weight

    @property
    def columns(self) -> int:
        return self.weight.shape[0 if self.transpose_y else 1]

    def sample(self) -> Tensor:
        """A few values that two ranks share only if they hold the same part of the vocabulary."""
        return narrow(self.weight, 0 if self.transpose_y else 1, 0, min(self.columns, 4))

    def checked(self, options: Options) -> "Head":
        prefix, hidden, weight = self.prefix, self.hidden, self.weight
        transpose_y = getattr(options, f"{prefix}transpose_y")
        transpose_y = options.transpose_y if transpose_y is None else transpose_y
        transform = Transform(getattr(options, f"{prefix}softcap"), options.temperature)
        _check_activation(*self.activation)
        _check_partner(f"{prefix}weight", weight, 2, self.activation)
        size = weight.shape[1 if transpose_y else 0]
        if min(weight.shape) < 0:
            raise ValueError(f"A static graph must know {prefix}weight's shape: {weight.shape}.")
        if hidden.shape[-1] not in (size, -1) or size == 0:
            raise ValueError(
                f"{prefix}hidden has shape {list(hidden.shape)} and {prefix}weight "
                f"{list(weight.shape)}. With {prefix}transpose_y={transpose_y} the weight must be "
                f"{'[vocabulary, hidden]' if transpose_y else '[hidden, vocabulary]'}, and the "
                "hidden size above 0."
            )
        if (amp := amp_dtype()) and dtype_name(hidden) == "float32":
            hidden = hidden.astype(amp)
        head = replace(self, hidden=hidden, transpose_y=transpose_y, transform=transform)
        if self.bias is not None:
            _check_partner(f"{prefix}bias", self.bias, 1, self.activation)
            if self.bias.shape[0] != head.columns:
                raise ValueError(
                    f"{prefix}bias has {self.bias.shape[0]} entries, but {prefix}weight has "
                    f"{head.columns} for the vocabulary. The two must be sharded alike."
                )
        return head

    def source(
        self,
        backend: PaddleBackend,
        tensors: Sequence[Tensor],
        wanted: Sequence[bool],
        width: int,
    ) -> LinearSource:
        hidden, weight, bias = tensors
        if bias is not None:
            wide = "float64" if dtype_name(bias) == "float64" else "float32"
            bias = backend.from_tensor(cast(bias, wide).contiguous())
        inputs = backend.from_tensor(as_matrix(hidden)), backend.from_tensor(weight), bias
        return LinearSource(backend, inputs, wanted, self.transpose_y, width, self.transform)


@dataclass(frozen=True)
class StoredLogits:
    """Logits that the caller has made. It answers as a `Head` does."""

    logits: Tensor
    transform: Transform = Transform()  # noqa: RUF009 - frozen

    @property
    def tensors(self) -> list[Tensor | None]:
        return [self.logits]

    @property
    def activation(self) -> tuple[str, Tensor]:
        return "logits", self.logits

    shard = activation

    @property
    def columns(self) -> int:
        return self.logits.shape[-1]

    def sample(self) -> Tensor:
        return narrow(self.logits, len(self.logits.shape) - 1, 0, min(self.columns, 4))

    def checked(self, options: Options) -> "StoredLogits":
        _check_activation(*self.activation)
        return replace(self, transform=Transform(options.softcap, options.temperature))

    def source(
        self,
        backend: PaddleBackend,
        tensors: Sequence[Tensor],
        wanted: Sequence[bool],
        width: int,
    ) -> StoredSource:
        logits = backend.from_tensor(as_matrix(tensors[0]))
        return StoredSource(backend, logits, wanted[0], width, self.transform)


Operand = Head | StoredLogits


def as_matrix(x: Tensor) -> Tensor:
    """[tokens, last axis], packed."""
    return x.reshape([math.prod(x.shape[:-1]), x.shape[-1]]).contiguous()


def check_same_kind(first: tuple[str, Tensor], second: tuple[str, Tensor]) -> None:
    """Both are float64 or neither is, and they are on one device."""
    (name, x), (other_name, other) = first, second
    if (dtype_name(x) == "float64") != (dtype_name(other) == "float64"):
        raise TypeError(
            f"{name} is {dtype_name(x)} and {other_name} is {dtype_name(other)}. "
            "float64 does not mix with other dtypes: cast one of them."
        )
    placed = not in_static_graph() and 0 not in (*x.shape, *other.shape)
    if placed and str(x.place) != str(other.place):
        raise ValueError(f"{name} is on {x.place} and {other_name} on {other.place}.")


def _check_activation(name: str, x: Tensor) -> None:
    check_tensor(name, x, FLOATS)
    if not len(x.shape):
        raise ValueError(f"{name} must have at least one axis, got a scalar.")


def _check_partner(name: str, x: Tensor, ndim: int, activation: tuple[str, Tensor]) -> None:
    check_tensor(name, x, FLOATS, ndim)
    check_same_kind((name, x), activation)
    if {dtype_name(x), dtype_name(activation[1])} == set(HALVES):
        raise TypeError(
            f"{name} is {dtype_name(x)} and {activation[0]} is {dtype_name(activation[1])}. "
            "Use one half-precision dtype, or float32 for either."
        )
