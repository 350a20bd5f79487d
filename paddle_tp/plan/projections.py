"""A linear of the model, with or without LoRA, split in place by outputs or by inputs."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import paddle
from paddle import Tensor
from paddle.nn import Layer, Linear

from paddle_tp._paddle.autograd import custom_gradient
from paddle_tp._paddle.groups import Group
from paddle_tp._paddle.layers import parameter_table
from paddle_tp._paddle.modes import dtype_name
from paddle_tp._paddle.tensors import cast, contiguous, join, narrow, resized
from paddle_tp.comm import transport
from paddle_tp.comm.placement import Placement, Ranges, placement_of
from paddle_tp.ops.matmul import widen
from paddle_tp.plan.changes import Changes, OnRanks
from paddle_tp.plan.matching import Match


@dataclass(frozen=True)
class Slot:
    """Where a layer keeps a parameter."""

    owner: Layer
    name: str

    @property
    def value(self) -> Any:
        return parameter_table(self.owner).get(self.name)


@contextmanager
def holding(values: Sequence[tuple[Slot, Tensor | None]]) -> Iterator[None]:
    """Inside this block the layers compute with these tensors in place of their parameters."""
    before = [(slot, slot.value) for slot, _ in values]
    try:
        for slot, value in values:
            parameter_table(slot.owner)[slot.name] = value
        yield
    finally:
        for slot, value in before:
            parameter_table(slot.owner)[slot.name] = value


@dataclass(frozen=True)
class ModelLinear:
    """A layer that computes x W + b, or x W + b + s x A B. Its own `forward` goes on doing so."""

    name: str  # within the layer that has the style
    layer: Layer
    inputs: int
    outputs: int
    by_inputs: list[Slot]  # W, and A
    by_outputs: list[Slot]  # W, B, and b
    bias: list[Slot]

    @classmethod
    def find(cls, match: Match, name: str) -> "ModelLinear":
        layer = sublayer(match.layer, name)
        if layer is None:
            children = ", ".join(child for child, _ in match.layer.named_children()) or "none"
            raise match.refusal(f"it has no {name}. A plan can name its sublayers: {children}.")
        slots = [
            Slot(owner, key)
            for owner in layer.sublayers(include_self=True)
            for key, value in parameter_table(owner).items()
            if value is not None
        ]
        weights = [s for s in slots if isinstance(s.owner, Linear) and s.name == "weight"]
        for weight in sorted(weights, key=lambda slot: -slot.value.size)[:1]:
            inputs, outputs = weight.value.shape
            bias = [slot for slot in slots if slot.owner is weight.owner and slot.name == "bias"]
            rest = [slot for slot in slots if slot is not weight and slot not in bias]
            plain = not rest and type(layer).forward is Linear.forward
            if plain or _is_low_rank([slot.value.shape for slot in rest], inputs, outputs):
                by_inputs, by_outputs = [weight, *rest[:1]], [weight, *rest[1:], *bias]
                return cls(name, layer, inputs, outputs, by_inputs, by_outputs, bias)
        raise match.refusal(
            f"{name or 'it'} is a {type(layer).__name__}, and only an nn.Linear can be split, "
            "alone or with LoRA's two matrices."
        )

    def split(
        self,
        match: Match,
        by_outputs: bool,
        ranges: Sequence[Ranges],
        group: Group,
        changes: Changes,
    ) -> Placement:
        """Shrink its parameters to `ranges[rank]`, and return the weight's placement."""
        for slot in self.by_outputs if by_outputs else self.by_inputs:
            if slot.value.is_distributed:
                raise match.refusal(
                    f"{self.name or 'it'} shares a weight with another split layer."
                )
            axis = slot.value.ndim - 1 if by_outputs else 0
            changes.shard(slot.value, Placement.of_ranges(slot.value.shape, axis, group, ranges))
        return placement_of(self.by_inputs[0].value)  # type: ignore[return-value]

    def partial_product(self, stock: Callable[..., Tensor], x: Tensor) -> tuple[Tensor, Any]:
        """This rank's term of a row-parallel product, and the bias to add to the ranks' sum."""
        bias = self.bias[0].value if self.bias else None
        with holding([(slot, None) for slot in self.bias]):
            return stock(x), bias


def sublayer(layer: Layer, name: str) -> Layer | None:
    """The layer itself for an empty name."""
    found: Any = layer
    for part in filter(None, name.split(".")):
        found = getattr(found, part, None)
    return found if isinstance(found, Layer) else None


def _is_low_rank(shapes: Sequence[Sequence[int]], inputs: int, outputs: int) -> bool:
    if [len(shape) for shape in shapes] != [2, 2]:
        return False
    rank = shapes[0][1]
    return [list(shape) for shape in shapes] == [[inputs, rank], [rank, outputs]]


class SharedColumns(OnRanks):
    """The columns of a key-value head that several ranks compute with.

    Each of those ranks finds only its query heads' part of the gradient, so backward sums them.
    A rank that stores fewer columns than it uses gets the others in forward. Either takes one
    all-reduce of the shared columns, over the whole group.
    """

    def __init__(self, group: Group, stored: Sequence[Ranges], used: Sequence[Ranges]) -> None:
        super().__init__(group)
        self._stored, self._used = stored[group.rank], used[group.rank]
        self._all_stored = stored == used
        users = Counter(bounds for own in used for bounds in own)
        self.shared = [bounds for bounds, count in users.items() if count > 1]

    def usable(self, parameter: Tensor) -> Tensor:
        def forward(x: Tensor) -> Tensor:
            return x if self._all_stored else self._pool(x, self._stored, self._used)

        def backward(gradient: Tensor) -> list[Tensor]:
            return [self._pool(widen(gradient), self._used, self._stored)]

        return custom_gradient(forward, backward, [parameter])

    def _pool(self, x: Tensor, holds: Ranges, wants: Ranges) -> Tensor:
        """The columns `wants`, with the shared ones summed over the ranks that hold them."""
        axis, pieces = x.ndim - 1, _pieces(widen(x), holds)
        terms = [
            pieces[a, b]
            if (a, b) in pieces
            else paddle.zeros(resized(x.shape, axis, b - a), pieces[holds[0]].dtype)
            for a, b in self.shared
        ]
        total = transport.start_all_reduce(join(terms, axis), self.group).wait()
        pieces |= _pieces(total, self.shared)
        return cast(contiguous(join([pieces[bounds] for bounds in wants], axis)), dtype_name(x))


def _pieces(x: Tensor, ranges: Ranges) -> dict[tuple[int, int], Tensor]:
    pieces, at = {}, 0
    for start, stop in ranges:
        pieces[start, stop] = narrow(x, x.ndim - 1, at, at := at + stop - start)
    return pieces
