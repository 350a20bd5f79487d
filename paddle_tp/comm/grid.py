"""Tensor-parallel ranks as a grid of named axes, and how activations lie on it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import paddle.distributed as dist
from paddle import Tensor

from paddle_tp import _checks
from paddle_tp._paddle.groups import Group, hybrid_group
from paddle_tp._paddle.modes import entry_point
from paddle_tp.comm import collectives
from paddle_tp.comm.groups import tensor_parallel_group
from paddle_tp.comm.placement import Placement

# For each axis of a tensor, the grid axes that split it. ("w", "i") splits over w, and then each
# part over i.
Splits = Sequence[Sequence[str]]


class Grid:
    """Arranges each of fleet's tensor-parallel groups, as in `Grid(r=2, c=2)`.

    The last axis varies fastest. Every rank of the job must create the grid, since it creates
    process groups. Data and pipeline parallelism go on around it.
    """

    def __init__(self, **sizes: int) -> None:
        self.sizes = {name: _checks.integer(name, size, minimum=1) for name, size in sizes.items()}
        self.whole = tensor_parallel_group()
        if math.prod(self.sizes.values()) != _tensor_degree():
            raise ValueError(
                f"A grid of {self.sizes} needs {math.prod(self.sizes.values())} tensor-parallel "
                f"ranks, but fleet has {_tensor_degree()}. Call paddle_tp.init(tensor=...) first."
            )
        self._groups: dict[str, Group | None] = dict.fromkeys(self.sizes)
        for ranks in hybrid_group().topology().get_comm_list("model") if self.whole else []:
            block = np.reshape(ranks, tuple(self.sizes.values()))
            for axis, (name, size) in enumerate(self.sizes.items()):
                for line in np.moveaxis(block, axis, -1).reshape(-1, size).tolist():
                    if size > 1 and (group := dist.new_group(line)).rank >= 0:
                        self._groups[name] = group

    def __getitem__(self, axis: str) -> Group | None:
        """The ranks that differ from this one only on `axis`; None if its size is 1."""
        return self._groups[_checks.choice("The grid axis", axis, list(self.sizes))]

    def __deepcopy__(self, memo: dict[int, object]) -> "Grid":
        return self  # process groups cannot be copied, and a copy of a model shares them

    def __repr__(self) -> str:
        return f"Grid({', '.join(f'{name}={size}' for name, size in self.sizes.items())})"

    @entry_point
    def shard(self, x: Tensor, splits: Splits) -> Tensor:
        """This rank's block of a tensor that all ranks hold. Backward gathers."""
        for axis, group in self.cuts(splits, len(x.shape)):
            x = collectives.split(x, group, axis)
        return x

    @entry_point
    def gather(self, x: Tensor, splits: Splits) -> Tensor:
        """The dense tensor, on every rank. Backward keeps this rank's block."""
        for axis, group in reversed(self.cuts(splits, len(x.shape))):
            x = collectives.gather(x, group, axis)
        return x

    @entry_point
    def all_reduce(self, x: Tensor, axes: Sequence[str] | None = None) -> Tensor:
        """The sum of the ranks' values over these axes, or over the whole grid."""
        for group in [self.whole] if axes is None else [self[axis] for axis in axes]:
            x = collectives.all_reduce(x, group)
        return x

    def cuts(self, splits: Splits, ndim: int) -> list[tuple[int, Group | None]]:
        splits = [[axes] if isinstance(axes, str) else axes for axes in splits]
        names = [name for axes in splits for name in axes]
        if len(splits) != ndim or len(set(names)) != len(names):
            raise ValueError(
                f"splits must have one entry for each of the tensor's {ndim} axes, and name no "
                f"grid axis twice, got {splits}."
            )
        return [(axis, self[name]) for axis, axes in enumerate(splits) for name in axes]

    def placement(self, dense_shape: Sequence[int], splits: Splits) -> Placement:
        return Placement.even(dense_shape, self.cuts(splits, len(dense_shape)))


@dataclass(frozen=True)
class Layout:
    """Activations whose first axis is split over `tokens`, and whose last over `features`.

    2D, on a grid (r, c):     X [N:r, K:c]      @ W [K:r, M:c]      -> Y [N:r, M:c]
    3D, on a grid (i, w, o):  X [N:(w,i), K:o]  @ W [K:o, M:(i,w)]  -> Y [N:(w,o), M:i]
    """

    grid: Grid
    tokens: tuple[str, ...]
    features: str

    def __post_init__(self) -> None:
        sizes = self.grid.sizes
        if sorted([*self.tokens, self.features]) != sorted(sizes) or len(sizes) not in (2, 3):
            raise ValueError(
                f"A layout uses each axis of a 2D or 3D grid once, got tokens={self.tokens} and "
                f"features={self.features!r} on {self.grid}."
            )
        if len(sizes) == 2 and len(set(sizes.values())) > 1:
            raise ValueError(f"The 2D layout needs a square grid, got {self.grid}.")

    @classmethod
    def square(cls) -> "Layout":
        """2D, on a new grid of all tensor-parallel ranks."""
        side = grid_side(_tensor_degree(), 2)
        return cls(Grid(r=side, c=side), ("r",), "c")

    @classmethod
    def cube(cls) -> "Layout":
        """3D, on a new grid of all tensor-parallel ranks."""
        side = grid_side(_tensor_degree(), 3)
        return cls(Grid(i=side, w=side, o=side), ("w", "i"), "o")

    @property
    def output(self) -> "Layout":
        """That of a linear's result. In 3D it differs, and a second linear leads back."""
        if len(self.tokens) == 1:
            return self
        return Layout(self.grid, (self.tokens[0], self.features), self.tokens[1])

    @property
    def weight_splits(self) -> Splits:
        """Of the [K, M] weight of a linear that takes this layout."""
        if len(self.tokens) == 1:
            return self.tokens, (self.features,)
        return (self.features,), self.tokens[::-1]

    def splits(self, ndim: int = 2) -> Splits:
        if ndim < 2:
            raise ValueError(f"An activation on a grid needs at least 2 axes, got {ndim}.")
        return self.tokens, *[()] * (ndim - 2), (self.features,)

    def shard(self, x: Tensor) -> Tensor:
        """This rank's block of activations that all ranks hold. Backward gathers."""
        return self.grid.shard(x, self.splits(len(x.shape)))

    def gather(self, x: Tensor) -> Tensor:
        """The dense activations, on every rank. Backward keeps this rank's block."""
        return self.grid.gather(x, self.splits(len(x.shape)))


def check_layout(layout: Layout) -> Layout:
    if not isinstance(layout, Layout):
        raise TypeError(f"layout must be a paddle_tp.comm.Layout, got {layout!r}.")
    return layout


def grid_side(ranks: int, axes: int) -> int:
    side = round(ranks ** (1 / axes))
    if side**axes != ranks:
        counts = ", ".join(str(n**axes) for n in range(1, max(side + 2, 5)))
        raise ValueError(
            f"A {axes}D grid needs {counts}, ... tensor-parallel ranks, but there are {ranks}."
        )
    return side


def _tensor_degree() -> int:
    group = tensor_parallel_group()
    return group.nranks if group else 1
