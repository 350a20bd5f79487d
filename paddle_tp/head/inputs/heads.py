"""The tensors from which a call's logits come, and their checks."""

from dataclasses import dataclass, replace

from paddle import Tensor

from paddle_tp._paddle.modes import amp_dtype, dtype_name, in_static_graph
from paddle_tp._paddle.tensors import FLOATS, HALVES, check_tensor
from paddle_tp.head.inputs.options import Scoring
from paddle_tp.head.inputs.targets import matches
from paddle_tp.kernels.interface import Transform


@dataclass(frozen=True)
class HeadTensors:
    """logits = hidden @ weight + bias. If `stored`, `hidden` is the logits, and stands alone."""

    hidden: Tensor
    weight: Tensor | None
    bias: Tensor | None
    scoring: Scoring
    prefix: str = ""  # of the arguments' names, such as "teacher_"
    stored: bool = False

    @property
    def tensors(self) -> list[Tensor | None]:
        return [self.hidden] if self.stored else [self.hidden, self.weight, self.bias]

    @property
    def hidden_name(self) -> str:
        return "logits" if self.stored else f"{self.prefix}hidden"

    @property
    def shard_name(self) -> str:
        return "logits" if self.stored else f"{self.prefix}weight"

    @property
    def shard(self) -> Tensor:
        """The tensor that has the vocabulary's axis."""
        return self.hidden if self.stored else self.weight

    @property
    def vocab_axis(self) -> int:
        return 0 if self.scoring.transpose_y else len(self.shard.shape) - 1

    @property
    def columns(self) -> int:
        """This rank's vocabulary entries, padding included."""
        return self.shard.shape[self.vocab_axis]

    @property
    def transform(self) -> Transform:
        return Transform(self.scoring.softcap, self.scoring.temperature)


def check_head(head: HeadTensors) -> HeadTensors:
    """Returns the head with checked options, and its hidden states in `auto_cast`'s dtype."""
    head = replace(head, scoring=head.scoring.checked(head.prefix))
    prefix, hidden, transpose_y = head.prefix, head.hidden, head.scoring.transpose_y
    check_tensor(head.hidden_name, hidden, FLOATS)
    if not len(hidden.shape):
        raise ValueError(f"{head.hidden_name} must have at least one axis, got a scalar.")
    if head.stored:
        return head
    _check_partner(head, head.shard_name, head.weight, ndim=2)
    shape = list(head.shard.shape)
    size = shape[1 - head.vocab_axis]
    if min(shape) < 0:
        raise ValueError(f"A static graph must know {prefix}weight's shape: {shape}.")
    if hidden.shape[-1] not in (size, -1) or size == 0:
        raise ValueError(
            f"{prefix}hidden has shape {list(hidden.shape)} and {prefix}weight {shape}. With "
            f"{prefix}transpose_y={transpose_y} the weight must be "
            f"{'[vocabulary, hidden]' if transpose_y else '[hidden, vocabulary]'}, and the "
            "hidden size above 0."
        )
    if head.bias is not None:
        _check_partner(head, f"{prefix}bias", head.bias, ndim=1)
        if head.bias.shape[0] != head.columns:
            raise ValueError(
                f"{prefix}bias has {head.bias.shape[0]} entries, but {prefix}weight has "
                f"{head.columns} for the vocabulary. The two must be sharded alike."
            )
    if (amp := amp_dtype()) and dtype_name(hidden) == "float32":
        return replace(head, hidden=hidden.astype(amp))
    return head


def check_teacher(teacher: HeadTensors, student: HeadTensors) -> None:
    _check_same_kind(teacher.hidden_name, teacher.hidden, student)
    if not matches(teacher.hidden.shape[:-1], student.hidden.shape[:-1]):
        raise ValueError(
            f"{teacher.hidden_name} has shape {list(teacher.hidden.shape)} and "
            f"{student.hidden_name} {list(student.hidden.shape)}; they must hold the same tokens."
        )


def _check_same_kind(name: str, x: Tensor, head: HeadTensors) -> None:
    """`x` and the head's hidden states are on one device, and both are float64 or neither is."""
    hidden = head.hidden
    if (dtype_name(x) == "float64") != (dtype_name(hidden) == "float64"):
        raise TypeError(
            f"{name} is {dtype_name(x)} and {head.hidden_name} is {dtype_name(hidden)}. "
            "float64 does not mix with other dtypes: cast one of them."
        )
    placed = not in_static_graph() and 0 not in (*x.shape, *hidden.shape)
    if placed and str(x.place) != str(hidden.place):
        raise ValueError(f"{name} is on {x.place} and {head.hidden_name} on {hidden.place}.")


def _check_partner(head: HeadTensors, name: str, x: Tensor, ndim: int) -> None:
    check_tensor(name, x, FLOATS, ndim)
    _check_same_kind(name, x, head)
    if {dtype_name(x), dtype_name(head.hidden)} == set(HALVES):
        raise TypeError(
            f"{name} is {dtype_name(x)} and {head.hidden_name} is {dtype_name(head.hidden)}. "
            "Use one half-precision dtype, or float32 for either."
        )
