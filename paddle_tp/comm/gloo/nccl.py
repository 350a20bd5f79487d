"""A process group that runs on gloo and behaves as `ProcessGroupNCCL` does.

It follows paddle/fluid/distributed/collective/process_group_nccl.cc, and has the methods that
paddle/fluid/pybind/distributed_py.cc binds. A collective's data moves at once, but an asynchronous
call's result stays garbage until `wait()`.

The stand-ins for GPU kernels sit below Paddle's Python, which runs as it does on a GPU. Each
follows the file of its name in paddle/phi/kernels/gpu, and takes only the dtypes registered there.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import paddle
from paddle import Tensor

from paddle_tp._paddle.autograd import custom_gradient
from paddle_tp._paddle.groups import core
from paddle_tp._paddle.modes import dtype_name, in_static_graph
from paddle_tp._paddle.tensors import FLOATS, check_tensor
from paddle_tp.comm.gloo import wire
from paddle_tp.comm.gloo.mailboxes import Mailboxes, Task

Tensors: TypeAlias = Tensor | Sequence[Tensor]
_SUM = core.ReduceOp.SUM
_KERNEL_DTYPES = (*FLOATS, "int32", "int64")


def as_strict_groups(create: Callable[..., Any]) -> Callable[..., Any]:
    """Paddle's factory of process groups, with each wrapped in a `StrictGroup`."""

    def create_group(
        backend: str, store: Any, rank: int, size: int, name: str, *args: Any, **kwargs: Any
    ) -> StrictGroup:
        return StrictGroup(create("gloo", store, rank, size, name, *args, **kwargs), name)

    return create_group


class StrictGroup:
    def __init__(self, gloo: Any, name: str) -> None:
        self.gloo, self.mailboxes = gloo, Mailboxes(name, gloo.rank())
        self.rank, self.size = gloo.rank, gloo.size
        self._streams = wire.Streams()
        self._batch: list[tuple[int, Callable[[], None], Task | None]] | None = None

    def name(self) -> str:
        return "NCCL"

    def __getattr__(self, name: str) -> Any:
        if not name.endswith("_on_calc_stream"):
            raise AttributeError(f"A strict CPU rank's process group has no {name}.")
        return functools.partial(getattr(self, name.removesuffix("_on_calc_stream")), sync_op=True)

    def all_reduce(self, tensor: Tensor, op: Any = _SUM, sync_op: bool = False) -> Task:
        call, x, _ = self._operands("all_reduce", tensor, tensor, 1, 1)
        return self._run(x, x, lambda data: self._reduced(call, data, op), sync_op)

    allreduce = all_reduce

    def reduce(self, tensor: Tensor, dst: int, op: Any = _SUM, sync_op: bool = False) -> Task:
        call, x, _ = self._operands(f"reduce to {self._peer(dst)}", tensor, tensor, 1, 1)
        out = x if dst == self.rank() else []
        return self._run(x, out, lambda data: self._reduced(call, data, op), sync_op)

    def broadcast(self, tensor: Tensor, src: int, sync_op: bool = False) -> Task:
        call, x, _ = self._operands(f"broadcast from {self._peer(src)}", tensor, tensor, 1, 1)
        return self._run(x, x, lambda data: wire.broadcast(self.gloo, call, data, src), sync_op)

    def all_gather_into_tensor(self, out: Tensors, tensor: Tensor, sync_op: bool) -> Task:
        call, x, y = self._operands("all_gather", tensor, out, 1, self.size())
        return self._run(x, y, lambda data: wire.all_gather(self.gloo, call, data), sync_op)

    def all_gather(self, first: Tensors, second: Tensor, sync_op: bool | None = None) -> Task:
        """(out, tensor, sync_op), or else the older and asynchronous (tensor, out)."""
        if sync_op is None:
            return self.all_gather_into_tensor(second, first, False)
        return self.all_gather_into_tensor(first, second, sync_op)

    def all_gather_partial(
        self, out: Tensor, tensor: Tensor, num: int, id: int, sync_op: bool = False
    ) -> Task:
        call, (x,), y = self._operands("all_gather", tensor, out, num, self.size())
        part = [_part(x, num, id)]
        return self._run(part, y, lambda data: wire.all_gather(self.gloo, call, data), sync_op)

    def gather(
        self, tensor: Tensor, out: Tensors, dst: int, sync_op: bool, use_calc_stream: bool = False
    ) -> Task:
        call, x, y = self._operands(f"gather to {self._peer(dst)}", tensor, out, 1, self.size())
        y = y if dst == self.rank() else []
        return self._run(x, y, lambda data: wire.all_gather(self.gloo, call, data), sync_op)

    def reduce_scatter(self, out: Tensor, tensors: Tensors, op: Any, sync_op: bool) -> Task:
        call, x, y = self._operands("reduce_scatter", tensors, out, self.size(), 1)
        return self._run(x, y, lambda data: self._own(self._reduced(call, data, op)), sync_op)

    reduce_scatter_tensor = reduce_scatter

    def scatter(self, out: Tensor, tensors: Tensors, src: int, sync_op: bool) -> Task:
        call, x, y = self._operands(f"scatter from {self._peer(src)}", tensors, out, self.size(), 1)
        return self._run(
            x, y, lambda data: self._own(wire.broadcast(self.gloo, call, data, src)), sync_op
        )

    scatter_tensor = scatter

    def all_to_all(self, out: Tensors, tensors: Tensors, sync_op: bool) -> Task:
        return self.all_to_all_single(out, tensors, [], [], sync_op)

    all_to_all_tensor = all_to_all

    def all_to_all_single(
        self,
        out: Tensors,
        tensor: Tensors,
        out_sizes: list[int],
        in_sizes: list[int],
        sync_op: bool,
    ) -> Task:
        (x, sent), (y, expected) = self._dealt(tensor, in_sizes), self._dealt(out, out_sizes)
        call = f"all_to_all of {dtype_name(_listed(tensor)[0])}"

        def exchange(data: np.ndarray) -> np.ndarray:
            counts = wire.all_gather(self.gloo, call, np.array(sent + expected))
            sends, receives = np.split(counts, 2, 1)
            if (sends != receives.T).any():
                raise RuntimeError(
                    f"In all_to_all the ranks send {sends.tolist()} elements to each other, but "
                    f"expect {receives.T.tolist()}. NCCL would hang, or return garbage."
                )
            padded = np.pad(data, (0, sends.sum(1).max() - data.size))
            rows = zip(wire.all_gather(self.gloo, call, padded), sends.cumsum(1), strict=True)
            return np.concatenate([np.split(row, ends)[self.rank()] for row, ends in rows])

        return self._run(x, y, exchange, sync_op)

    def barrier(self, device_id: int = -1) -> Task:
        nothing = [np.empty(0, np.uint8)]
        return self._run(nothing, [], lambda x: wire.all_gather(self.gloo, "barrier", x), True)

    def send(self, tensor: Tensor, dst: int, sync_op: bool = False) -> Task:
        return self.send_partial(tensor, dst, 1, 0, sync_op)

    def recv(self, tensor: Tensor, src: int, sync_op: bool = False) -> Task:
        return self.recv_partial(tensor, src, 1, 0, sync_op)

    def send_partial(
        self, tensor: Tensor, dst: int, num: int, id: int, sync_op: bool = True
    ) -> Task:
        x = _part(wire.buffer_of(tensor, may_be_empty=True), num, id)
        self._streams.settle(self._peer(dst), [x], [])
        post = functools.partial(wire.send, self.mailboxes, dst, x.copy(), dtype_name(tensor))
        return self._point_to_point(dst, post, self._streams.start(dst, [x], [], None), sync_op)

    def recv_partial(
        self, tensor: Tensor, src: int, num: int, id: int, sync_op: bool = True
    ) -> Task:
        y = _part(wire.buffer_of(tensor, may_be_empty=True), num, id)
        self._streams.settle(self._peer(src), [], [y])
        receive = functools.partial(wire.receive, self.mailboxes, src, y, dtype_name(tensor))
        task = self._streams.start(src, [], [y], receive)
        return self._point_to_point(src, lambda: self.mailboxes.connect([src]), task, sync_op)

    def _start_coalescing(self) -> None:
        self._batch = []

    def _end_coalescing(self, tasks: Any = None) -> None:
        """The calls of a batch all start before any is waited for, so their order is free."""
        batch, self._batch = self._batch or [], None
        self.mailboxes.connect(peer for peer, _, _ in batch)
        for _, begin, _ in batch:
            begin()
        for _, _, synchronous in batch:
            if synchronous is not None:
                synchronous.wait()

    def _point_to_point(self, peer: int, begin: Callable[[], None], task: Task, sync: bool) -> Task:
        if self._batch is not None:
            self._batch.append((peer, begin, task if sync else None))
            return task
        begin()
        if sync:
            task.wait()
        return task

    def _run(
        self,
        inputs: list[np.ndarray],
        outputs: list[np.ndarray],
        collective: Callable[[np.ndarray], np.ndarray],
        sync_op: bool,
    ) -> Task:
        self._streams.settle(None, inputs, outputs)
        result = collective(np.concatenate(inputs)).reshape(-1)
        task = self._streams.start(None, inputs, outputs, result)
        if sync_op:
            task.wait()
        return task

    def _operands(
        self, call: str, inputs: Tensors, outputs: Tensors, in_parts: int, out_parts: int
    ) -> tuple[str, list[np.ndarray], list[np.ndarray]]:
        """A description of the call, and its buffers, which must hold these numbers of parts."""
        inputs, outputs = _listed(inputs), _listed(outputs)
        if len(dtypes := {dtype_name(x) for x in inputs + outputs}) > 1:
            raise ValueError(f"NCCL's {call} needs one dtype, got {' and '.join(sorted(dtypes))}.")
        x, y = ([wire.buffer_of(tensor) for tensor in side] for side in (inputs, outputs))
        size_in, size_out = (sum(buffer.size for buffer in side) for side in (x, y))
        if size_in * out_parts != size_out * in_parts:
            raise ValueError(
                f"NCCL's {call} over {self.size()} ranks cannot turn {size_in} elements into "
                f"{size_out}."
            )
        return f"{call} of {dtypes.pop()}", x, y

    def _dealt(self, tensors: Tensors, rows: list[int]) -> tuple[list[np.ndarray], list[int]]:
        """The buffers of one side of an all-to-all, and how many elements each rank gets."""
        buffers = [wire.buffer_of(x, may_be_empty=True) for x in _listed(tensors)]
        if not isinstance(tensors, Tensor):
            return buffers, [buffer.size for buffer in buffers]
        rows = rows or [tensors.shape[0] // self.size()] * self.size()
        if len(rows) != self.size() or sum(rows) != tensors.shape[0]:
            raise ValueError(f"all_to_all cannot divide {tensors.shape[0]} rows into {rows}.")
        return buffers, [count * buffers[0].size // max(sum(rows), 1) for count in rows]

    def _reduced(self, call: str, data: np.ndarray, op: Any) -> np.ndarray:
        if "float8" in call:
            raise TypeError("NCCL can move float8, but cannot reduce it.")
        return wire.all_reduce(self.gloo, call, data, op.name)

    def _own(self, whole: np.ndarray) -> np.ndarray:
        return _part(whole, self.size(), self.rank())

    def _peer(self, rank: int) -> int:
        if not 0 <= rank < self.size():
            raise ValueError(f"Rank {rank} is outside a process group of {self.size()} ranks.")
        return rank


def _listed(tensors: Tensors) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _part(buffer: np.ndarray, parts: int, index: int) -> np.ndarray:
    size = buffer.size // parts
    return buffer[index * size : (index + 1) * size]


def c_identity(x: Tensor, *unused: Any) -> Tensor:
    """A copy. Fleet calls it inside a PyLayer, which has the gradient."""
    return x.contiguous().clone()


def c_concat(x: Tensor, rank: int, ranks: int, group_id: int, *unused: Any) -> Tensor:
    """An all-gather of equal parts along the last axis, whose gradient is `c_split`."""

    def gather(x: Tensor) -> Tensor:
        parts = [paddle.empty(x.shape, x.dtype) for _ in range(ranks)]
        paddle.distributed.get_group(group_id).process_group.all_gather(parts, x.contiguous(), True)
        return paddle.concat(parts, -1)

    return custom_gradient(gather, lambda gradient: [c_split(gradient, rank, ranks)], [x])


def c_split(x: Tensor, rank: int, ranks: int, *unused: Any) -> Tensor:
    """This rank's part of the last axis."""
    if x.shape[-1] % ranks:
        raise ValueError(f"c_split cannot divide {x.shape[-1]} columns among {ranks} ranks.")
    return x.split(ranks, -1)[rank].contiguous().clone()


def when_eager(stand_in: Callable[..., Tensor]) -> Callable[[Any], Callable[..., Tensor]]:
    def wrap(native: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def kernel(x: Tensor, *args: Any) -> Tensor:
            if in_static_graph():
                return native(x, *args)
            check_tensor(f"The input of {stand_in.__name__}", x, _KERNEL_DTYPES)
            return stand_in(x, *args)

        return kernel

    return wrap
