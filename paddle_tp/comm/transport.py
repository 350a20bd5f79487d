"""Collectives without gradients, alike on every process-group back end and in static graphs.

They take any strides, empty tensors and uneven parts, and never change their input. On NCCL and
BKCL they are Paddle's native calls. Gloo lacks reduce-scatter and `_c_concat`, sums float16
wrongly, and dies on empty tensors; that is made up for here.
"""

import math
from collections.abc import Callable, Sequence

import paddle
import paddle.distributed as dist
from paddle import Tensor

from paddle_tp import _paddle
from paddle_tp._paddle import Group, dtype_name, in_static_graph
from paddle_tp._tensors import HALVES, cast, contiguous, join, narrow, pad, resized
from paddle_tp.comm import traffic
from paddle_tp.comm.groups import is_gloo, span

# Calling it waits for a collective that has been started, and gives its result.
Pending = Callable[[], Tensor]


def start_all_reduce(x: Tensor, group: Group, *, overwrite: bool = False) -> Pending:
    """The sum over ranks. `overwrite` allows it to reuse the memory of `x`."""
    if 0 in x.shape:
        return lambda: paddle.zeros(x.shape, x.dtype)
    dtype = dtype_name(x)
    total = contiguous(cast(x, "float32") if dtype in HALVES and is_gloo(group) else x)
    if in_static_graph():
        total = _paddle.graph_all_reduce(total, _for_graph(group))
        return lambda: cast(total, dtype)
    if dtype_name(total) == dtype and not overwrite:
        total = total.clone()
    note("all_reduce", total, group)
    task = dist.all_reduce(total, group=group, sync_op=False)
    return _after(task, lambda: cast(total, dtype))


def start_stack(x: Tensor, group: Group) -> Pending:
    """Every rank's `x`, which must have one shape, along a new first axis."""
    if in_static_graph():
        stacked = _paddle.graph_all_gather(x.unsqueeze(0), _for_graph(group))
        return lambda: stacked
    stacked = paddle.empty([group.nranks, *x.shape], x.dtype)
    if 0 in x.shape:
        return lambda: stacked
    part = contiguous(x.unsqueeze(0))
    note("all_gather", x, group)
    task = dist.stream.all_gather(stacked, part, group=group, sync_op=False)
    return _after(task, lambda: stacked, part)


def start_all_gather(x: Tensor, group: Group, axis: int, sizes: Sequence[int]) -> Pending:
    """The ranks' parts, of the given sizes along `axis`, joined along it."""
    largest = max(sizes)
    part = pad(x, axis, largest)
    if 0 in part.shape:
        return lambda: paddle.zeros(resized(x.shape, axis, sum(sizes)), x.dtype)
    if axis == len(x.shape) - 1 > 0 and not is_gloo(group):
        note("all_gather", part, group)
        joined = _paddle.c_concat(contiguous(part), group)
        return lambda: _drop_padding(joined, axis, sizes)
    stacked = start_stack(part, group)
    if axis == 0:
        return lambda: _drop_padding(stacked().flatten(0, 1), axis, sizes)
    order = [*range(1, axis + 1), 0, *range(axis + 1, len(x.shape) + 1)]
    return lambda: _drop_padding(stacked().transpose(order).flatten(axis, axis + 1), axis, sizes)


def start_reduce_scatter(x: Tensor, group: Group, axis: int, sizes: Sequence[int]) -> Pending:
    """This rank's part, along `axis`, of the sum over ranks."""
    if is_gloo(group) or in_static_graph() or 0 in x.shape:
        total = start_all_reduce(x, group)
        return lambda: own_part(total(), group, axis, sizes)
    # The native call splits axis 0 into equal parts.
    largest = max(sizes)
    if axis == 0 and min(sizes) == largest:
        parts = contiguous(x)
    else:
        spans = [span(sizes, rank) for rank in range(group.nranks)]
        parts = join([pad(narrow(x, axis, *s), axis, largest) for s in spans], 0)
    result = paddle.empty(resized(x.shape, axis, largest), x.dtype)
    note("reduce_scatter", parts, group)
    task = dist.stream.reduce_scatter(result, parts, group=group, sync_op=False)
    return _after(task, lambda: contiguous(narrow(result, axis, 0, sizes[group.rank])), parts)


def own_part(x: Tensor, group: Group, axis: int, sizes: Sequence[int]) -> Tensor:
    """This rank's part of `x`, copied so that it does not keep the whole alive."""
    part = narrow(x, axis, *span(sizes, group.rank))
    return part if 0 in part.shape else paddle.assign(contiguous(part))


def note(collective: str, x: Tensor, group: Group) -> None:
    if not in_static_graph():
        size = math.prod(x.shape) * x.element_size()
        traffic.record(collective, tuple(x.shape), size, group.nranks)


def _drop_padding(joined: Tensor, axis: int, sizes: Sequence[int]) -> Tensor:
    largest = max(sizes)
    if min(sizes) == largest:
        return contiguous(joined)
    starts = range(0, largest * len(sizes), largest)
    parts = [narrow(joined, axis, i, i + n) for i, n in zip(starts, sizes, strict=True) if n]
    return join(parts, axis)


def _after(task: _paddle.core.task, result: Pending, *in_flight: Tensor) -> Pending:
    def wait(_held: Sequence[Tensor] = in_flight) -> Tensor:
        task.wait()
        return result()

    return wait


def _for_graph(group: Group) -> Group:
    """On a CPU, Paddle silently runs every static collective over the first group that it met."""
    if is_gloo(group):
        first = vars(_paddle.default_group()).setdefault("paddle_tp_graph_ranks", group.ranks)
        if first != group.ranks:
            raise RuntimeError(
                "On a CPU, Paddle runs all static graphs of a process over one group. This "
                f"process has traced collectives over ranks {first}, so it cannot trace any "
                f"over ranks {group.ranks}. Run this part eagerly."
            )
    return group
