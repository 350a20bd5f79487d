"""Logits as the factors that the fused head takes, and what each known operation does to them.

A rule gets the factors, a function that repeats the operation on another tensor, and the
operation's further arguments. It returns the result's factors, or None if the real logits are
needed. A rule serves both the Tensor method and the kernel of its name.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Integral, Real
from types import MappingProxyType
from typing import Any

import paddle
from paddle import Tensor

from paddle_tp._paddle.groups import Group
from paddle_tp._paddle.modes import dtype_name
from paddle_tp._paddle.sites import ALIAS_METHOD
from paddle_tp._paddle.tensors import FLOATS, cast, sum_dtype
from paddle_tp.comm import collectives
from paddle_tp.ops.linear import column_parallel_linear

Again = Callable[[Tensor], Tensor]
_SATURATED = 1e18  # a bias that decides a tanh by itself, and that no scale makes infinite
_LARGEST_FACTOR = 1e7  # of a scale or a cap, so that the head takes their product as a temperature


@dataclass(frozen=True, eq=False)
class Factors:
    """`scale * (hidden @ weight + bias)`, or `cap * tanh` of that.

    `hidden` has the logits' own layout, with its features where they have the vocabulary. With a
    group it is the same on every rank, and expects its whole gradient.
    """

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    transpose_y: bool
    dtype: str  # of the logits, as the model sees them
    group: Group | None = None  # the ranks that share the vocabulary
    sizes: tuple[int, ...] | None = None  # their shards' widths, once the model has gathered them
    axis: int = -1  # of the vocabulary; always negative
    cut: int | None = None  # the entries that are left, once the model has sliced padding off
    scale: float = 1.0
    cap: float | None = None

    @property
    def is_shard(self) -> bool:
        """Whether the model sees only this rank's part of the vocabulary."""
        return self.group is not None and self.sizes is None

    @property
    def is_product(self) -> bool:
        """Whether a sum with something else is still a matmul plus a bias."""
        return self.cap is None and self.cut is None and self.axis == -1

    @property
    def width(self) -> int:
        own = self.weight.shape[0 if self.transpose_y else 1]
        return self.cut or (sum(self.sizes) if self.sizes else own)

    @property
    def shape(self) -> list[int]:
        shape = list(self.hidden.shape)
        shape[self.axis] = self.width
        return shape

    @property
    def tensors(self) -> list[Tensor]:
        return [x for x in (self.hidden, self.weight, self.bias) if x is not None]

    def detached(self) -> "Factors":
        bias = None if self.bias is None else self.bias.detach()
        return replace(self, hidden=self.hidden.detach(), weight=self.weight.detach(), bias=bias)

    def arguments(self, labels: Tensor | None = None) -> dict[str, Any]:
        """These logits, with the vocabulary last, as the keywords of the head's functions.

        `labels` has one entry a token, in any shape.
        """
        hidden = self.hidden if self.axis == -1 else paddle.moveaxis(self.hidden, self.axis, -1)
        if labels is not None and list(hidden.shape[:-1]) != list(labels.shape):
            hidden = hidden.reshape([*labels.shape, hidden.shape[-1]])
        return ({} if labels is None else {"labels": labels}) | {
            "hidden": hidden,
            "weight": self.weight,
            "bias": self.bias,
            "transpose_y": self.transpose_y,
            "group": self.group,
            "vocab_size": self.cut,
            "softcap": None if self.cap is None else 1 / self.scale,
            "temperature": 1 / (self.scale * (self.cap or 1.0)),
        }

    def multiplied(self) -> Tensor:
        """The logits of factors for which `is_product` holds."""
        logits = column_parallel_linear(
            self.hidden, self.weight, self.bias, self.group, transpose_y=self.transpose_y
        )
        if self.sizes:
            logits = collectives.gather(logits, self.group, -1, self.sizes)
        return cast(logits if self.scale == 1 else logits * self.scale, self.dtype)


def _same(z: Factors, again: Again) -> Factors:
    return z


def _detach(z: Factors, again: Again) -> Factors:
    return z.detached()


def _cast(z: Factors, again: Again, dtype: Any = None) -> Factors | None:
    name = dtype_name(again(cast(paddle.zeros([1], "float32"), z.dtype)))
    return replace(z, dtype=name) if name in FLOATS else None


def _to(z: Factors, again: Again, *args: Any, **kwargs: Any) -> Factors | None:
    probe = paddle.zeros([1], "float32")
    stays = str(probe.place) == str(again(probe).place) == str(z.hidden.place)
    return _cast(z, again) if stays else None


def _move_axes(z: Factors, again: Again, *args: Any, **kwargs: Any) -> Factors | None:
    """Follows the vocabulary's axis through a small probe, in which only it has size 3."""
    probe = [min(size, 2) for size in z.hidden.shape]
    probe[z.axis] = 3
    moved = list(again(paddle.zeros(probe, "float32")).shape)
    if 3 not in moved or 1 in (z.width, z.hidden.shape[z.axis]):
        return None
    return replace(z, hidden=again(z.hidden), axis=moved.index(3) - len(moved))


def _reshape(z: Factors, again: Again, *sizes: Any, shape: Any = None) -> Factors | None:
    if shape is None:
        shape = sizes[0] if len(sizes) == 1 and isinstance(sizes[0], list | tuple) else sizes
    old = z.shape
    if z.axis != -1 or 0 in old or not isinstance(shape, list | tuple) or not shape:
        return None
    if not all(isinstance(size, Integral) for size in shape) or 0 in shape[len(old) :]:
        return None
    *tokens, last = (int(size) or old[i] for i, size in enumerate(shape))  # 0 keeps a size
    if last == z.width or (last == -1 and math.prod(tokens) == math.prod(old[:-1])):
        return replace(z, hidden=z.hidden.reshape([*tokens, z.hidden.shape[-1]]))
    return None


def _index(z: Factors, again: Again, index: Any) -> Factors | None:
    items = index if isinstance(index, tuple) else (index,)
    if z.axis != -1 or not items or items[-1] is None:
        return None
    if not all(map(_is_plain_index, items)):
        return None
    spread = any(item is Ellipsis for item in items)
    used = sum(map(_axes_used, items))
    if used < z.hidden.ndim and (items[-1] is Ellipsis or not spread):
        return replace(z, hidden=z.hidden[index])
    last = items[-1]
    if not isinstance(last, slice):
        return None
    start, stop, step = last.indices(z.width)
    if start or step != 1 or not stop or (stop < z.width and z.is_shard):
        return None
    cut = z.cut if stop == z.width else stop
    return replace(z, hidden=z.hidden[(*items[:-1], slice(None))], cut=cut)


def _is_plain_index(item: Any) -> bool:
    return item is None or item is Ellipsis or isinstance(item, Integral | slice | Tensor)


def _axes_used(item: Any) -> int:
    if item is None or item is Ellipsis or isinstance(item, bool):
        return 0
    return item.ndim if isinstance(item, Tensor) and item.dtype == paddle.bool else 1


def _slice(z: Factors, again: Again, axes: Any, *args: Any, **kwargs: Any) -> Factors | None:
    if z.axis != -1 or not all(_is_token_axis(z, axis) for axis in axes):
        return None
    return replace(z, hidden=again(z.hidden))


def _pick(z: Factors, again: Again, index: Any, axis: Any = 0) -> Factors | None:
    if not isinstance(index, Tensor) or index.ndim != 1:
        return None
    return _slice(z, again, [axis or 0])


def _is_token_axis(z: Factors, axis: Any) -> bool:
    return isinstance(axis, int) and (axis - z.axis) % z.hidden.ndim != 0


def _add(z: Factors, again: Again, other: Any) -> Factors | None:
    if isinstance(other, Factors):
        return _join(z, other)
    if not (z.is_product and isinstance(other, Tensor) and 0 < other.ndim <= z.hidden.ndim):
        return None
    if list(other.shape) != [1] * (other.ndim - 1) + [z.width]:
        return None
    dtypes = {z.dtype, dtype_name(other)}
    if len(dtypes) > 1 and not (dtypes < set(FLOATS) - {"float64"} and "float32" in dtypes):
        return None
    bias = other if other.ndim == 1 else other.reshape([-1])
    if z.sizes:
        bias = collectives.split(bias, z.group, 0, z.sizes)
    bias = bias if z.scale == 1 else bias / z.scale
    dtype = z.dtype if len(dtypes) == 1 else "float32"
    return replace(z, bias=_sum(z.bias, bias), dtype=dtype)


def _join(a: Factors, b: Factors) -> Factors | None:
    """A LoRA adapter's sum: x W + (x A) B is [x, x A] times W stacked on B."""
    first, second = (
        (z.is_product, z.shape, z.dtype, z.sizes, z.group, z.hidden.dtype, z.weight.dtype)
        for z in (a, b)
    )
    if not a.is_product or first != second:
        return None
    ratio = b.scale / a.scale
    weights = [a.weight, b.weight if a.transpose_y == b.transpose_y else b.weight.T]
    return replace(
        a,
        hidden=paddle.concat([a.hidden, b.hidden * ratio], -1),
        weight=paddle.concat(weights, int(a.transpose_y)),
        bias=a.bias if b.bias is None else _sum(a.bias, b.bias * ratio),
    )


def _sum(first: Tensor | None, second: Tensor) -> Tensor:
    if first is None:
        return second
    if first.dtype != second.dtype:
        return cast(first, "float32") + cast(second, "float32")
    return first + second


def _multiply(z: Factors, again: Again, other: Any) -> Factors | None:
    if isinstance(other, Real):
        factor = float(other) * (z.cap or z.scale)
        if not 1 / _LARGEST_FACTOR < factor < _LARGEST_FACTOR:
            return None
        return replace(z, scale=factor) if z.cap is None else replace(z, cap=factor)
    if not _is_scalar(z, other) or z.cap is not None:
        return None
    if z.group is not None and not other.stop_gradient:  # each rank would hold a part of its own
        return None
    factor = other.reshape([])
    bias = None if z.bias is None else z.bias * cast(factor, dtype_name(z.bias))
    return replace(z, hidden=z.hidden * cast(factor, dtype_name(z.hidden)), bias=bias)


def _divide(z: Factors, again: Again, other: Any) -> Factors | None:
    if _is_scalar(z, other) or (isinstance(other, Real) and other):
        return _multiply(z, again, 1 / other)
    return None


def _is_scalar(z: Factors, value: Any) -> bool:
    return (
        isinstance(value, Tensor)
        and list(value.shape) in ([], [1])
        and (dtype_name(value) == z.dtype)
    )


def _scale(
    z: Factors, again: Again, scale: Any = 1.0, bias: Any = 0.0, bias_after_scale: bool = True
) -> Factors | None:
    return _multiply(z, again, scale) if isinstance(bias, Real) and not bias else None


def _tanh(z: Factors, again: Again) -> Factors | None:
    """The head takes a bias of -inf for a mask, which no softcap lifts. Here tanh makes it -1."""
    if z.cap is not None:
        return None
    if z.bias is None:
        return replace(z, cap=1.0)
    bias = cast(z.bias, sum_dtype(dtype_name(z.bias)))
    return replace(z, cap=1.0, bias=bias.clip(-_SATURATED, _SATURATED))


def _named(rule: Callable[..., Factors | None], names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), rule)


RULES = MappingProxyType(
    _named(_same, f"assign clone contiguous {ALIAS_METHOD}")
    | _named(_detach, "detach")
    | _named(_cast, "astype cast float")
    | _named(_to, "to")
    | _named(_move_axes, "flatten flatten_ moveaxis permute squeeze swapaxes transpose unsqueeze")
    | _named(_reshape, "reshape reshape_ view view_shape")
    | _named(_index, "__getitem__")
    | _named(_slice, "slice")
    | _named(_pick, "gather index_select")
    | _named(_add, "add __add__ __radd__")
    | _named(_multiply, "multiply __mul__ __rmul__")
    | _named(_divide, "divide __truediv__")
    | _named(_scale, "scale")
    | _named(_tanh, "tanh")
)
# These may return their input, or a tensor in its place in the graph, if they change nothing.
MAY_ALIAS = frozenset({"contiguous", "reshape", "__getitem__", ALIAS_METHOD})
COMMUTATIVE = frozenset({"add", "__add__", "multiply", "__mul__"})
