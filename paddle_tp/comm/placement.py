"""Which block of a dense tensor a rank holds."""

from collections.abc import Sequence
from dataclasses import dataclass

from paddle import Tensor

from paddle_tp._paddle.groups import Group
from paddle_tp._paddle.tensors import contiguous, narrow
from paddle_tp.comm import transport
from paddle_tp.comm.groups import shard_sizes, span


@dataclass(frozen=True)
class Cut:
    """One axis of a tensor, divided among a group's ranks."""

    axis: int
    group: Group
    sizes: list[int]


@dataclass(frozen=True)
class Placement:
    """Which block of a dense tensor this rank holds. Each cut divides what the one before left."""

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

    @property
    def spans(self) -> list[tuple[int, int]]:
        """(start, stop) on each axis."""
        spans = [(0, size) for size in self.dense_shape]
        for cut in self.cuts:
            start, stop = span(cut.sizes, cut.group.rank)
            spans[cut.axis] = (spans[cut.axis][0] + start, spans[cut.axis][0] + stop)
        return spans

    @property
    def shape(self) -> list[int]:
        return [stop - start for start, stop in self.spans]

    def take(self, dense: Tensor) -> Tensor:
        for axis, (start, stop) in enumerate(self.spans):
            dense = narrow(dense, axis, start, stop)
        return contiguous(dense)

    def join(self, block: Tensor) -> Tensor:
        """The dense tensor, on every rank. One all-gather for each cut."""
        for cut in reversed(self.cuts):
            block = transport.start_all_gather(block, cut.group, cut.axis, cut.sizes).wait()
        return block
