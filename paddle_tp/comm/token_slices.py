"""How a group last split its tokens, so that a head can refuse what is no longer such a slice.

A slice of [batch, time, hidden] that was flattened, or cut down to its last position, has the shape
of a valid slice of other tokens. Only the op that made the slice knows better, so it leaves a
record on the group. The record holds whole shapes, so all ranks come to the same verdict.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from paddle_tp._paddle.groups import Group

_RECORD = "paddle_tp_token_split"


@dataclass(frozen=True)
class TokenSplit:
    shape: tuple[int, ...]  # of all ranks' tokens; -1 where a static graph does not know
    axis: int

    def has(self, tokens: int) -> bool:
        return min(tokens, *self.shape) < 0 or tokens == math.prod(self.shape)

    @property
    def keeps_order(self) -> bool:
        """Whether the ranks' flattened slices, joined, are the flattened tokens."""
        return all(size == 1 for size in self.shape[: self.axis])


def latest_split(group: Group) -> TokenSplit | None:
    return getattr(group, _RECORD, None)


def record_split(group: Group, shape: Sequence[int], axis: int, *, anew: bool = True) -> None:
    """Without `anew` the tokens were gathered from slices, so a record of them is kept."""
    known = latest_split(group)
    if anew or known is None or not known.has(math.prod(shape)):
        setattr(group, _RECORD, TokenSplit(tuple(shape), axis))


def check_slice(group: Group, shape: Sequence[int], axis: int, sizes: Sequence[int]) -> None:
    """`shape` is that of this rank's hidden states, and `sizes` every rank's size along `axis`."""
    if (split := latest_split(group)) is None:
        return
    inner = math.prod(size for i, size in enumerate(shape[:-1]) if i != axis)
    counts, length = [size * inner for size in sizes], split.shape[split.axis]
    what = f"The ranks split tokens of shape {list(split.shape)} along axis {split.axis}"
    if len(shape) == 2 and not split.keeps_order and split.has(sum(counts)):
        raise ValueError(
            f"{what}, and hidden is such a slice, flattened to {list(shape)}. Its rows would be "
            "joined out of order. Do not flatten a slice: give it to a ParallelLMHead with "
            f"sequence_axis={split.axis}, or flatten the tokens before they are split."
        )
    one_position = all(0 < count * length == math.prod(split.shape) for count in counts)
    if one_position and not split.has(sum(counts)) and sum(sizes) != length:
        raise ValueError(
            f"{what}, and hidden, {list(shape)}, holds one position of each rank's slice. That is "
            "another position on each rank. Take the last one with last_hidden."
        )
