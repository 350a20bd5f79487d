"""Where this rank's shard lies in the vocabulary, from what each rank reports of its own."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from paddle_tp._paddle.groups import Group
from paddle_tp._paddle.modes import in_static_graph
from paddle_tp._paddle.tensors import narrow, to_host
from paddle_tp._pending import Pending
from paddle_tp.comm import transport
from paddle_tp.comm.agreement import checksum
from paddle_tp.head.core.loop import Exchange, Shard, no_exchange
from paddle_tp.head.inputs.heads import HeadTensors
from paddle_tp.kernels.interface import Array
from paddle_tp.kernels.select import PaddleBackend


class RankReport(NamedTuple):
    """What one rank tells the others at the start of a call."""

    columns: int
    teacher_columns: int
    fingerprint: int
    tokens: int  # on axis 0, or -1 if a static graph does not know
    chunk_size: int
    seed_high: int
    seed_low: int


def fingerprint(head: HeadTensors, vocab_size: int | None) -> int:
    """Of a shard that is wide enough to be the whole vocabulary; otherwise, or if unsure, 0."""
    if in_static_graph() or head.columns < (vocab_size or np.inf):
        return 0
    sample = to_host(narrow(head.shard, head.vocab_axis, 0, min(head.columns, 4)), "float32")
    return checksum(sample.tobytes()) if sample.size and sample.min() != sample.max() else 0


def find_shard(
    heads: Sequence[HeadTensors],
    reports: Sequence[RankReport],
    vocab_size: int | None,
    group: Group | None,
    backend: PaddleBackend,
) -> tuple[Shard, list[int]]:
    """This rank's shard, and every rank's vocabulary entries without the padding."""
    name = heads[0].shard_name
    if reports[0].fingerprint and len({report.fingerprint for report in reports}) == 1:
        raise ValueError(
            f"Every rank holds the same {name}, with all of vocab_size={vocab_size}: it is whole, "
            "not a shard. Pass group=None (tensor_parallel_degree=1)."
        )
    widths = _true_widths(name, [report.columns for report in reports], vocab_size)
    for teacher in heads[1:]:
        columns = [report.teacher_columns for report in reports]
        if (other := _true_widths(teacher.shard_name, columns, vocab_size)) != widths:
            raise ValueError(
                f"{teacher.shard_name} has {other} vocabulary entries by rank, and {name} "
                f"{widths}. Shard them alike, and give vocab_size if their padding differs."
            )
    rank = group.rank if group else 0
    return Shard(sum(widths[:rank]), widths[rank], sum(widths), _exchange(backend, group)), widths


def _true_widths(name: str, columns: Sequence[int], vocab_size: int | None) -> list[int]:
    ends = np.cumsum(columns)
    if ends[-1] < (vocab_size or 1):
        raise ValueError(
            f"{name} has {ends[-1]} vocabulary entries"
            + (f" over {len(columns)} ranks" if len(columns) > 1 else "")
            + (f", fewer than vocab_size={vocab_size}." if vocab_size else ".")
            + (" If it is a shard, pass its group." if len(columns) == 1 else "")
        )
    return np.diff(np.minimum(ends, vocab_size or ends[-1]), prepend=0).tolist()


def _exchange(backend: PaddleBackend, group: Group | None) -> Exchange:
    if group is None:
        return no_exchange

    def exchange(array: Array) -> Pending[Array]:
        return transport.start_stack(backend.to_tensor(array), group).then(backend.from_tensor)

    return exchange
