"""Which blocks of a dense tensor a rank holds."""

import copy
import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import paddle
from paddle import Tensor

from paddle_tp._overrides.fleet_layers import fleet_group_id
from paddle_tp._paddle.groups import Group
from paddle_tp._paddle.tensors import contiguous, join, narrow
from paddle_tp.comm import transport
from paddle_tp.comm.groups import check_group, shard_sizes, span, tensor_parallel_group

# The (start, stop) pairs along one axis of a dense tensor that lie side by side in a shard.
Ranges: TypeAlias = Sequence[tuple[int, int]]
_ATTRIBUTE = "paddle_tp_placement"


@dataclass(frozen=True)
class Cut:
    """One axis of a tensor, divided among a group's ranks.

    Rank r holds `sizes[r]` entries. They follow those of the rank before, unless `ranges[r]` says
    where they lie, as for a packed weight. Two ranks' `ranges` are either disjoint or, as for a
    replicated key-value head, equal.
    """

    axis: int
    group: Group
    sizes: list[int]
    ranges: Sequence[Ranges] | None = None

    def of_rank(self, rank: int) -> Ranges:
        return [span(self.sizes, rank)] if self.ranges is None else self.ranges[rank]

    def is_first_copy(self, rank: int) -> bool:
        return self.ranges is None or self.ranges[rank] not in self.ranges[:rank]


@dataclass(frozen=True)
class Block:
    """A box of `shape` that starts at `dense_offset` in the dense tensor, `offset` in the shard."""

    shape: tuple[int, ...]
    dense_offset: tuple[int, ...]
    offset: tuple[int, ...]

    def of(self, shard: Tensor) -> Tensor:
        """This block of `shard`. It may be `shard` itself, or a view that is not contiguous."""
        for axis, (start, size) in enumerate(zip(self.offset, self.shape, strict=True)):
            shard = narrow(shard, axis, start, start + size)
        return shard


@dataclass(frozen=True)
class Placement:
    """Which part of a dense tensor this rank holds. Each cut divides what the one before left."""

    dense_shape: tuple[int, ...]
    cuts: tuple[Cut, ...]

    @classmethod
    def even(
        cls, dense_shape: Sequence[int], cuts: Sequence[tuple[int, Group | None]], block: int = 1
    ) -> "Placement":
        """Each (axis, group) cuts as `shard_range` does, in whole blocks of `block` entries."""
        placement = cls(tuple(dense_shape), ())
        for axis, group in cuts:
            if group is not None:
                counts = shard_sizes(placement.shape[axis] // block, group.nranks)
                cut = Cut(axis, group, [count * block for count in counts])
                placement = cls(placement.dense_shape, (*placement.cuts, cut))
        return placement

    @classmethod
    def of_ranges(
        cls, dense_shape: Sequence[int], axis: int, group: Group | None, ranges: Sequence[Ranges]
    ) -> "Placement":
        """One cut, which gives rank r the entries `ranges[r]` of `axis`."""
        if group is None:
            return cls(tuple(dense_shape), ())
        merged = [_merged(own) for own in ranges]
        sizes = [sum(stop - start for start, stop in own) for own in merged]
        plain = all(own == [span(sizes, rank)] for rank, own in enumerate(merged))
        return cls(tuple(dense_shape), (Cut(axis, group, sizes, None if plain else merged),))

    @property
    def ranges(self) -> list[Ranges]:
        """This rank's entries on each axis."""
        ranges: list[Ranges] = [[(0, size)] for size in self.dense_shape]
        for cut in self.cuts:
            ((base, _),) = ranges[cut.axis]
            ranges[cut.axis] = [shifted(bounds, base) for bounds in cut.of_rank(cut.group.rank)]
        return ranges

    @property
    def spans(self) -> list[tuple[int, int]]:
        """(start, stop) on each axis, for a shard that is one block."""
        return [only for (only,) in self.ranges]

    @property
    def shape(self) -> list[int]:
        return [sum(stop - start for start, stop in own) for own in self.ranges]

    @property
    def blocks(self) -> list[Block]:
        """The boxes of the dense tensor that make up this rank's shard."""
        axes = [
            [(stop - start, start, offset) for (start, stop), offset in _with_offsets(own)]
            for own in self.ranges
        ]
        return [
            Block(*(tuple(side[field] for side in box) for field in range(3)))
            for box in itertools.product(*axes)
        ]

    @property
    def groups(self) -> list[Group]:
        return [cut.group for cut in self.cuts]

    @property
    def is_first_copy(self) -> bool:
        """False where a lower rank of one of `groups` holds the same shard."""
        return all(cut.is_first_copy(cut.group.rank) for cut in self.cuts)

    def behind(self, lead: Sequence[int]) -> "Placement":
        """That of a tensor with these further axes in front, which are whole."""
        cuts = tuple(replace(cut, axis=cut.axis + len(lead)) for cut in self.cuts)
        return Placement((*lead, *self.dense_shape), cuts)

    def take(self, dense: Tensor) -> Tensor:
        for axis, own in enumerate(self.ranges):
            dense = pick(dense, axis, own)
        return contiguous(dense)

    def join(self, block: Tensor) -> Tensor:
        """The dense tensor, on every rank. One all-gather for each cut."""
        for cut in reversed(self.cuts):
            block = transport.start_all_gather(block, cut.group, cut.axis, cut.sizes).wait()
            block = in_dense_order(block, cut.axis, cut)
        return block

    def __deepcopy__(self, memo: dict[int, Any]) -> "Placement":
        return self  # it never changes, and process groups cannot be copied


def packed_ranges(parts: Sequence[int], ranks: int, block: int = 1) -> list[Ranges]:
    """For each rank, its share of each of these consecutive parts, in whole blocks."""
    shares = [[count * block for count in shard_sizes(size // block, ranks)] for size in parts]
    starts = list(itertools.accumulate(parts, initial=0))
    return [
        [shifted(span(sizes, rank), start) for sizes, start in zip(shares, starts, strict=False)]
        for rank in range(ranks)
    ]


def shifted(bounds: tuple[int, int], by: int) -> tuple[int, int]:
    return bounds[0] + by, bounds[1] + by


def pick(x: Tensor, axis: int, ranges: Ranges) -> Tensor:
    """These entries of `axis`, side by side."""
    parts = [narrow(x, axis, *bounds) for bounds in ranges]
    return parts[0] if len(parts) == 1 else join(parts, axis)


def in_dense_order(gathered: Tensor, axis: int, cut: Cut) -> Tensor:
    """Put the ranks' shards, which were joined along `axis` in rank order, in the dense order."""
    if cut.ranges is None:
        return gathered
    found = dict(_with_offsets([bounds for own in cut.ranges for bounds in own]))
    return pick(gathered, axis, [(at, at + b - a) for (a, b), at in sorted(found.items())])


def place(parameter: Tensor, placement: Placement) -> None:
    """Record on an eager parameter which part of the dense one it is.

    Fleet reads `is_distributed` to skip shards when it broadcasts and to add up their norms, and
    leaves out of that sum what is not `is_firstly_shared`. A deep copy keeps all of these marks.
    """
    setattr(parameter, _ATTRIBUTE, placement)
    parameter.is_distributed = bool(placement.cuts)
    if len(placement.cuts) == 1 and placement.cuts[0].ranges is None:
        parameter.split_axis = placement.cuts[0].axis
    if not placement.is_first_copy or _repeats_another_group(placement):
        parameter.is_firstly_shared = False
    parameter.__deepcopy__ = functools.partial(_copy_with_marks, weakref.ref(parameter))


def unplace(parameter: Tensor) -> None:
    """Take `place` back."""
    for name in (_ATTRIBUTE, "split_axis", "is_firstly_shared", "__deepcopy__"):
        vars(parameter).pop(name, None)
    parameter.is_distributed = False


def placement_of(x: Tensor) -> Placement | None:
    """What `place` recorded. None for a tensor that no paddle_tp layer or plan has placed."""
    return getattr(x, _ATTRIBUTE, None)


def groups_of(parameter: Tensor) -> list[Group]:
    """The groups over which it is divided. A shard of no known layer is the tensor group's."""
    if (placement := placement_of(parameter)) is not None:
        return placement.groups
    if not getattr(parameter, "is_distributed", False):
        return []
    if (number := fleet_group_id(parameter)) is None:
        group = tensor_parallel_group()
    else:
        group = check_group(paddle.distributed.get_group(number))
    return [] if group is None else [group]


def _repeats_another_group(placement: Placement) -> bool:
    """True for a layer on a part of fleet's tensor-parallel group that lacks its first rank."""
    if len(placement.cuts) != 1 or (whole := tensor_parallel_group()) is None:
        return False
    return set(placement.groups[0].ranks) <= set(whole.ranks[1:])


def _copy_with_marks(original: Callable[[], Tensor], memo: dict[int, Any]) -> Tensor:
    """Paddle's copy of a parameter drops the attributes that its constructor does not know."""
    parameter = original()
    twin = type(parameter).__deepcopy__(parameter, memo)
    if hasattr(parameter, "is_firstly_shared"):
        twin.is_firstly_shared = parameter.is_firstly_shared
    place(twin, copy.deepcopy(getattr(parameter, _ATTRIBUTE), memo))
    return twin


def _with_offsets(ranges: Ranges) -> list[tuple[tuple[int, int], int]]:
    offsets = itertools.accumulate((stop - start for start, stop in ranges), initial=0)
    return list(zip(ranges, offsets, strict=False))


def _merged(ranges: Ranges) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for start, stop in ranges:
        merged.append((merged.pop()[0] if merged and merged[-1][1] == start else start, stop))
    return merged
