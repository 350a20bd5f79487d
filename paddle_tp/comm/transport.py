"""Collectives without gradients, alike on every process-group back end and in static graphs.

They take any strides, empty tensors and uneven parts, and leave their input as it is unless they
say otherwise. On NCCL and BKCL they are Paddle's native calls. Gloo lacks reduce-scatter and
`_c_concat`, sums float16 wrongly, and dies on empty tensors; that is made up for here.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import paddle
import paddle.distributed as dist
from paddle import Tensor

from paddle_tp._paddle.graphs import (
    create_graph_communicator,
    graph_all_gather,
    graph_all_reduce,
    last_traced_collective,
)
from paddle_tp._paddle.groups import Group, c_concat, core, default_group
from paddle_tp._paddle.modes import device_type, dtype_name, eager_mode, in_static_graph, is_tensor
from paddle_tp._paddle.tensors import (
    HALVES,
    after,
    cast,
    computable,
    contiguous,
    join,
    narrow,
    pad,
    resized,
)
from paddle_tp._pending import Pending, ready
from paddle_tp.comm import traffic
from paddle_tp.comm.groups import has_fleet_kernels, is_gloo, span

# Each rank's size along an axis. Where a static graph does not know them, they are a tensor.
Sizes: TypeAlias = Any
_REGISTERED = "paddle_tp_has_graph_communicator"  # on a group


def start_all_reduce(x: Tensor, group: Group, *, overwrite: bool = False) -> Pending[Tensor]:
    """The sum over ranks. `overwrite` allows it to reuse the memory of `x`."""
    if 0 in x.shape:
        return Pending(lambda: paddle.zeros(x.shape, x.dtype))
    dtype = dtype_name(x)
    total = contiguous(cast(x, "float32") if dtype in HALVES and is_gloo(group) else x)
    if in_static_graph():
        register_communicator(group)
        total = graph_all_reduce(_in_turn(total), group)
        return Pending(lambda: cast(total, dtype))
    if dtype_name(total) == dtype and not overwrite:
        total = total.clone()
    note("all_reduce", total, group)
    task = dist.all_reduce(total, group=group, sync_op=False)
    return _after(task, lambda: cast(total, dtype))


def start_stack(x: Tensor, group: Group) -> Pending[Tensor]:
    """Every rank's `x`, which must have one shape, along a new first axis."""
    if in_static_graph():
        register_communicator(group)
        return ready(graph_all_gather(_in_turn(x.unsqueeze(0)), group))
    stacked = paddle.empty([group.nranks, *x.shape], x.dtype)
    if 0 in x.shape:
        return ready(stacked)
    part = contiguous(x.unsqueeze(0))
    note("all_gather", x, group)
    task = dist.stream.all_gather(stacked, part, group=group, sync_op=False)
    return _after(task, lambda: stacked, part)


def start_all_gather(x: Tensor, group: Group, axis: int, sizes: Sizes) -> Pending[Tensor]:
    """The ranks' parts, of the given sizes along `axis`, joined along it."""
    largest = paddle.max(sizes) if is_tensor(sizes) else max(sizes)
    part = pad(x, axis, largest)
    if 0 in part.shape:
        return Pending(lambda: paddle.zeros(resized(x.shape, axis, sum(sizes)), x.dtype))
    if axis == len(x.shape) - 1 > 0 and has_fleet_kernels(group):
        note("all_gather", part, group)
        joined = c_concat(contiguous(part), group)
        return Pending(lambda: _drop_padding(joined, axis, sizes))
    stacked = start_stack(part, group)
    if axis == 0:
        return Pending(lambda: _drop_padding(stacked.wait().flatten(0, 1), axis, sizes))
    order = [*range(1, axis + 1), 0, *range(axis + 1, len(x.shape) + 1)]
    return Pending(
        lambda: _drop_padding(stacked.wait().transpose(order).flatten(axis, axis + 1), axis, sizes)
    )


def start_reduce_scatter(x: Tensor, group: Group, axis: int, sizes: Sizes) -> Pending[Tensor]:
    """This rank's part, along `axis`, of the sum over ranks."""
    if in_static_graph() or 0 in x.shape:
        whole = start_all_reduce(x, group)
        return Pending(lambda: own_part(whole.wait(), group, axis, sizes))
    # The calls below split axis 0 into equal parts.
    largest = max(sizes)
    if axis == 0 and min(sizes) == largest:
        parts = contiguous(x)
    else:
        spans = [span(sizes, rank) for rank in range(group.nranks)]
        parts = join([pad(narrow(x, axis, *s), axis, largest) for s in spans], 0)
    result = paddle.empty(resized(x.shape, axis, largest), x.dtype)
    note("reduce_scatter", parts, group)

    def own(total: Tensor) -> Tensor:
        return contiguous(narrow(total, axis, 0, sizes[group.rank]))

    if not is_gloo(group):
        task = dist.stream.reduce_scatter(result, parts, group=group, sync_op=False)
        return _after(task, lambda: own(result), parts)
    # Each rank in turn deals out its parts, which sends as many bytes as a ring would.
    total: Tensor = None
    for source in range(group.nranks):
        group.process_group.scatter_tensor(result, parts, source, True)
        term = computable(result)
        total = term.clone() if total is None else total.add_(term)
    return Pending(lambda: own(cast(total, dtype_name(x))))


def broadcast(
    x: Tensor | None, group: Group, source: int, shape: Sequence[int], dtype: str
) -> Tensor:
    """The `x` of the group's rank `source`. The other ranks need only its shape and dtype."""
    result = contiguous(x) if group.rank == source else paddle.empty(shape, dtype)
    if 0 not in shape:
        note("broadcast", result, group)
        dist.broadcast(result, group.ranks[source], group)
    return result


def reduce(x: Tensor, group: Group, target: int) -> Tensor | None:
    """The sum over ranks on the group's rank `target`, and None elsewhere. `x` is used up."""
    total = contiguous(cast(x, "float32") if dtype_name(x) in HALVES and is_gloo(group) else x)
    if 0 not in x.shape:
        note("reduce", total, group)
        dist.reduce(total, group.ranks[target], group=group)
    return cast(total, dtype_name(x)) if group.rank == target else None


def own_part(x: Tensor, group: Group, axis: int, sizes: Sizes) -> Tensor:
    """This rank's part of `x`, copied so that it does not keep the whole alive."""
    if is_tensor(sizes):
        stop = paddle.cumsum(sizes)[group.rank]
        return paddle.gather(x, paddle.arange(stop - sizes[group.rank], stop), axis)
    part = narrow(x, axis, *span(sizes, group.rank))
    return part if 0 in part.shape else paddle.assign(contiguous(part))


def note(collective: str, x: Tensor, group: Group) -> None:
    if not in_static_graph():
        size = math.prod(x.shape) * x.element_size()
        traffic.record(collective, tuple(x.shape), size, group.nranks)


def _drop_padding(joined: Tensor, axis: int, sizes: Sizes) -> Tensor:
    if is_tensor(sizes):
        filled = paddle.arange(paddle.max(sizes)).unsqueeze(0) < paddle.unsqueeze(sizes, 1)
        return paddle.gather(joined, filled.flatten().nonzero().flatten(), axis)
    largest = max(sizes)
    if min(sizes) == largest:
        return contiguous(joined)
    starts = range(0, largest * len(sizes), largest)
    parts = [narrow(joined, axis, i, i + n) for i, n in zip(starts, sizes, strict=True) if n]
    return join(parts, axis)


def _after(task: core.task, result: Callable[[], Tensor], *in_flight: Tensor) -> Pending[Tensor]:
    def wait(_held: Sequence[Tensor] = in_flight) -> Tensor:
        task.wait()
        return result()

    return Pending(wait)


def _in_turn(x: Tensor) -> Tensor:
    """`x`, made to wait for the graph's previous collective.

    Paddle's executor does not see the collectives inside a custom gradient, and would run them
    in any order, which differs between ranks.
    """
    if (previous := last_traced_collective()) is None:
        return x
    return after(x, previous)


def register_communicator(group: Group) -> None:
    """Let static graphs run collectives over `group`. All of its ranks must call this."""
    if hasattr(group, _REGISTERED):
        return
    if device_type() == "cpu":
        # Paddle would silently run every static collective over the first group that it met.
        first = vars(default_group()).setdefault("paddle_tp_graph_ranks", group.ranks)
        if first != group.ranks:
            raise RuntimeError(
                "On a CPU, Paddle runs all static graphs of a process over one group. This "
                f"process has graphs over ranks {first}, so it cannot have any over ranks "
                f"{group.ranks}. Run this part eagerly."
            )
    else:
        with eager_mode():
            create_graph_communicator(group)
    setattr(group, _REGISTERED, True)
