"""Which attention heads each rank computes, and where their features lie in the projections."""

from dataclasses import dataclass

from paddle_tp.comm.groups import shard_sizes, span
from paddle_tp.comm.placement import Ranges


@dataclass(frozen=True)
class HeadShare:
    """One rank's heads, as (start, stop) among the dense layer's."""

    queries: tuple[int, int]
    key_values: tuple[int, int]
    first: bool  # whether no lower rank computes the same key-value head

    @property
    def counts(self) -> tuple[int, int]:
        return self.queries[1] - self.queries[0], self.key_values[1] - self.key_values[0]


@dataclass(frozen=True)
class HeadCounts:
    """The heads of a dense attention layer."""

    queries: int
    key_values: int
    size: int

    @property
    def per_group(self) -> int:
        return self.queries // self.key_values

    def shares(self, ranks: int) -> list[HeadShare]:
        """Whole key-value groups for each rank, or else a run of ranks for each group."""
        if ranks <= self.key_values:
            sizes = shard_sizes(self.key_values, ranks)
            groups = [span(sizes, rank) for rank in range(ranks)]
            return [HeadShare(_times(own, self.per_group), own, True) for own in groups]
        shares = []
        for head, run in enumerate(shard_sizes(ranks, self.key_values)):
            sizes = [head * self.per_group, *shard_sizes(self.per_group, run)]
            shares += [HeadShare(span(sizes, 1 + i), (head, head + 1), i == 0) for i in range(run)]
        return shares

    def query_features(self, share: HeadShare) -> Ranges:
        return [_times(share.queries, self.size)]

    def key_features(self, share: HeadShare) -> Ranges:
        return [_times(share.key_values, self.size)]

    def packed_features(self, share: HeadShare, packing: str, key_values: bool = True) -> Ranges:
        """In a weight for all three: the queries, followed by the keys and the values."""
        (first, last), (start, stop) = share.key_values, share.queries
        if packing == "parts":
            offsets = (self.queries, self.queries + self.key_values)
            heads = [(start, stop), *((at + first, at + last) for at in offsets)]
        else:
            # Each earlier group adds a key and a value, and the last group's follow its queries.
            end = last * (self.per_group + 2)
            heads = [(start + 2 * first, stop + 2 * (last - 1)), (end - 2, end)]
        return [_times(bounds, self.size) for bounds in (heads if key_values else heads[:1])]


def _times(bounds: tuple[int, int], factor: int) -> tuple[int, int]:
    return bounds[0] * factor, bounds[1] * factor
