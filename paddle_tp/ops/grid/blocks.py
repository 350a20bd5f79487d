"""Checks that the ranks' blocks fit together, in one exchange over the whole grid.

The exchange also gives the dense shapes. Inside `unchecked()` it is left out where it can be:
tokens are split evenly, and a Layer's parameter knows its dense shape and passes it on to what
must fit it. Features may be uneven, so an op that needs their number from elsewhere still asks.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from paddle import Tensor

from paddle_tp._paddle.autograd import needs_gradient
from paddle_tp._paddle.modes import dtype_name
from paddle_tp._paddle.tensors import FLOATS, check_tensor, resized
from paddle_tp.comm import guards
from paddle_tp.comm.agreement import Agreement
from paddle_tp.comm.grid import Grid, Layout, Splits, check_layout
from paddle_tp.comm.groups import shard_sizes
from paddle_tp.comm.placement import Placement, placement_of
from paddle_tp.comm.unchecked import is_unchecked
from paddle_tp.head.traced import refuse_static_graph


class Blocks:
    """Add this rank's blocks inside `on_grid`. After it, `placements` says where each lies."""

    def __init__(self, layout: Layout, agreement: Agreement) -> None:
        self.layout, self.agreement = layout, agreement
        self.added: dict[str, tuple[list[int], Splits]] = {}
        self.placements: dict[str, Placement] = {}
        self._recorded: dict[str, Placement | None] = {}
        self._assumed: set[tuple[str, int]] = set()

    def activation(self, name: str, x: Tensor, layout: Layout | None = None) -> None:
        check_tensor(name, x, FLOATS)
        self._add(name, x, (layout or self.layout).splits(len(x.shape)))

    def parameter(self, name: str, x: Tensor | None, splits: Splits) -> None:
        if x is not None:
            check_tensor(name, x, FLOATS, ndim=len(splits))
            self._add(name, x, splits)
            self._recorded[name] = placement_of(x)

    def dense_shape(self, name: str) -> tuple[int, ...]:
        return self.placements[name].dense_shape

    def is_assumed(self, name: str, axis: int) -> bool:
        """Whether this dense size is right only if the axis is split evenly."""
        return (name, axis % len(self.dense_shape(name))) in self._assumed

    def require_equal(self, first: tuple[str, int], second: tuple[str, int]) -> None:
        """Two (name, axis) have one dense size."""
        (name, axis), (other, other_axis) = first, second
        if {name, other} <= set(self.placements):
            for unknown, known in ((first, second), (second, first)):
                if self.is_assumed(*unknown) and not self.is_assumed(*known):
                    self._learn(*unknown, self.dense_shape(known[0])[known[1]])
            shape, other_shape = self.dense_shape(name), self.dense_shape(other)
            if shape[axis] != other_shape[other_axis]:
                raise ValueError(
                    f"Over the whole grid {name} has shape {list(shape)} and {other} "
                    f"{list(other_shape)}, which do not fit together."
                )

    def _add(self, name: str, x: Tensor, splits: Splits) -> None:
        shape = list(x.shape)
        self.added[name] = shape, splits
        facts = dtype_name(x), shape[1:-1], needs_gradient(x)
        self.agreement.same(**{f"{name}'s dtype, inner axes and need of a gradient": facts})
        self.agreement.tell(shape[0], shape[-1])

    def _learn(self, name: str, axis: int, size: int) -> None:
        own, splits = self.added[name]
        axis %= len(own)
        placement = self.layout.grid.placement(resized(self.dense_shape(name), axis, size), splits)
        if placement.shape[axis] != own[axis]:
            raise ValueError(
                f"This rank's block of {name} has shape {own}, but axis {axis} must have "
                f"{placement.shape[axis]} of {size} entries."
            )
        self.placements[name] = placement
        self._assumed.discard((name, axis))

    def assume(self) -> None:
        """Find the placements without the other ranks."""
        grid = self.layout.grid
        for name, (own, splits) in self.added.items():
            if (recorded := self._recorded.get(name)) is not None:
                self.placements[name] = grid.placement(recorded.dense_shape, splits)
                continue
            parts = [math.prod(grid.sizes[axis] for axis in axes) for axes in splits]
            shape = [size * count for size, count in zip(own, parts, strict=True)]
            self.placements[name] = grid.placement(shape, splits)
            self._assumed |= {(name, axis) for axis, count in enumerate(parts) if count > 1}

    def settle(self) -> None:
        """Find the placements from the sizes that the ranks have told."""
        grid = self.layout.grid
        told = np.array(self.agreement.told).reshape(*grid.sizes.values(), -1, 2)
        for index, (name, (own, splits)) in enumerate(self.added.items()):
            shape = list(own)
            for end in (0, -1):
                shape[end] = _dense_size(grid, told[..., index, end], splits[end], name)
            self.placements[name] = grid.placement(shape, splits)


@contextmanager
def on_grid(layout: Layout, call: str, *, skippable: bool = True) -> Iterator[Blocks]:
    """A block of checks that fails on the whole grid together. `call` names the op.

    An op is not `skippable` if it needs a size of features that no parameter has recorded.
    """
    check_layout(layout)
    refuse_static_graph("An op on a 2D or 3D grid")
    guards.check_token_slices()
    with Agreement(layout.grid.whole, f"grid.{call}", skippable=skippable) as agreement:
        agreement.same(layout=(layout.tokens, layout.features))
        yield (blocks := Blocks(layout, agreement))
    if skippable and is_unchecked():
        blocks.assume()
    else:
        blocks.settle()


def _dense_size(grid: Grid, sizes: np.ndarray, axes: Sequence[str], name: str) -> int:
    """The size of which the ranks' `sizes` are the parts, split over `axes`."""
    names = list(grid.sizes)
    others = [axis for axis in names if axis not in axes]
    sizes = sizes.transpose([names.index(axis) for axis in (*others, *axes)])
    sizes = sizes.reshape(-1, int(np.prod([grid.sizes[axis] for axis in axes])))
    total = int(sizes[0].sum())
    expected = [total]
    for axis in axes:
        expected = [part for n in expected for part in shard_sizes(n, grid.sizes[axis])]
    if (sizes != expected).any():
        raise ValueError(
            f"{name} is not split over {tuple(axes)} as `Grid.shard` would: its blocks have sizes "
            f"{sizes.tolist()} there, not {expected}. Is it in another layout?"
        )
    return total
