"""One way to split a layer, as plain data. Layers and tensors go by their dotted names."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import paddle
from paddle import Tensor

from paddle_tp._paddle.autograd import custom_gradient
from paddle_tp._paddle.groups import Group
from paddle_tp._paddle.modes import dtype_name
from paddle_tp._paddle.tensors import cast, contiguous, join, narrow, resized
from paddle_tp.comm import transport
from paddle_tp.comm.placement import Placement, Ranges
from paddle_tp.ops.matmul import widen


@dataclass(frozen=True)
class Role:
    """What one linear does."""

    by_outputs: bool  # column-parallel, or else row-parallel
    placement: Placement  # of its weight
    whole: bool = False  # it stands alone, with whole inputs and outputs
    siblings: tuple[str, ...] = ()  # the column-parallel linears that share its input


@dataclass(frozen=True)
class Split:
    """How a layer is split. A shard that is not `local` is gathered for use.

    A layer's own code runs between its linears, and there are two ways to keep its gradients right.

    - With `direct`, Megatron's f (identity forward, all-reduce backward) stands before the
      column-parallel linears, and the parameters in `summed` get the sum of the ranks' gradients.
      That costs nothing more, but fails if any other whole value meets the split ones.
    - Otherwise, inside the layer a whole value's true gradient is the *mean* of the ranks'. The
      gradient of the ranks' terms is multiplied by P, that of each shard is divided by P, and the
      layer's inputs and whole parameters get the mean by an all-reduce. A gradient that all ranks
      get alike is its own mean, so a router's loss counts once by whatever way it leaves the layer.
    """

    step: int | None = None  # 1 to 3, or None for a layer that stays whole
    words: str = "whole"
    cuts: Mapping[str, Placement] = field(default_factory=dict)
    local: frozenset[str] = frozenset()  # the shards that the layer's code sees as they are
    roles: Mapping[str, Role] = field(default_factory=dict)
    shared: Mapping[str, "SharedColumns"] = field(default_factory=dict)
    # Whole tensors of which the code sees this rank's entries, such as one for each head.
    picks: Mapping[str, tuple[int, Ranges]] = field(default_factory=dict)
    terms: frozenset[str] = frozenset()  # biases that each rank adds 1/P of, before the sum
    summed: frozenset[str] = frozenset()
    attributes: Mapping[tuple[str, str], int] = field(default_factory=dict)  # by layer and name
    # The picks and attributes that only a size has suggested. They stay only if they are needed.
    hunches: frozenset[Any] = frozenset()
    widths: frozenset[int] = frozenset()  # this rank's numbers of split features
    heads: tuple[int, int, int] | None = None  # how many there are, and this rank's start and stop
    by_head: frozenset[str] = frozenset()  # the results that hold only this rank's heads
    direct: bool = True
    late: bool = False  # the ranks' terms are summed at the layer's end, and not by its linears
    maths: int = 0  # a layer's splits with the same number differ only in backward

    def __or__(self, other: "Split") -> "Split":
        """Both at once, for different linears."""
        joined = {
            each.name: own | getattr(other, each.name)
            for each in fields(self)
            if isinstance(own := getattr(self, each.name), dict | frozenset)
        }
        return replace(self, heads=self.heads or other.heads, **joined)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Split":
        return self

    def without(self, hunches: Collection[Any]) -> "Split":
        return replace(
            self,
            picks={key: x for key, x in self.picks.items() if key not in hunches},
            attributes={key: x for key, x in self.attributes.items() if key not in hunches},
            hunches=self.hunches.difference(hunches),
        )

    @property
    def rows(self) -> list[str]:
        return [name for name, role in self.roles.items() if not (role.by_outputs or role.whole)]


class SharedColumns:
    """The columns of a key-value head that several ranks compute with.

    Each of those ranks finds only its query heads' part of the gradient, so backward sums them.
    A rank that stores fewer columns than it uses gets the others in forward. Either takes one
    all-reduce of the shared columns, over the whole group.
    """

    def __init__(self, group: Group, stored: Sequence[Ranges], used: Sequence[Ranges]) -> None:
        self._group, self._stored, self._used = group, stored[group.rank], used[group.rank]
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
        total = transport.start_all_reduce(join(terms, axis), self._group).wait()
        pieces |= _pieces(total, self.shared)
        return cast(contiguous(join([pieces[bounds] for bounds in wants], axis)), dtype_name(x))


def _pieces(x: Tensor, ranges: Ranges) -> dict[tuple[int, int], Tensor]:
    pieces, at = {}, 0
    for start, stop in ranges:
        pieces[start, stop] = narrow(x, x.ndim - 1, at, at := at + stop - start)
    return pieces


def dotted(*parts: str) -> str:
    return ".".join(filter(None, parts))


def is_inside(name: str, outer: str) -> bool:
    """Whether the layer `name` is `outer` or one of its sublayers."""
    return not outer or f"{name}.".startswith(f"{outer}.")


def describe(name: str, layer: object) -> str:
    return f"{name or 'the model'} ({type(layer).__name__})"


def pattern_of(name: str) -> str:
    """Such as "layers.*.mlp"."""
    return ".".join("*" if part.isdigit() else part for part in name.split("."))
