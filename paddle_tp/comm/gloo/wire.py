"""How strict ranks move and add up the memory of tensors, and the calls that are in flight.

Everything travels as bytes, behind a description of the call. Ranks whose calls do not match, which
on NCCL hang or read garbage, therefore raise.
"""

import functools
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
import paddle
from paddle import Tensor

from paddle_tp._paddle.groups import core
from paddle_tp._paddle.modes import dtype_name
from paddle_tp.comm.gloo.mailboxes import Mailboxes, Task

# The dtypes of `ToNCCLDataType` in paddle/phi/core/utils/data_type.h, as NumPy can hold them.
_STORAGE = {
    **{name: name for name in ("float16", "float32", "float64", "int8", "uint8", "int32", "int64")},
    "bfloat16": "uint16",
    **dict.fromkeys(("bool", "float8_e4m3fn", "float8_e5m2"), "uint8"),
}
_REDUCTIONS = {"SUM": np.add, "AVG": np.add, "MAX": np.maximum, "MIN": np.minimum}
_HEADER = 128  # bytes of description
_FIRST_PIECE = 4096  # bytes that go with the description, so that a small call is one exchange
_PIECE = 2**20
Buffers: TypeAlias = Sequence[np.ndarray]


def memory_of(x: Tensor) -> np.ndarray:
    """The bytes of a contiguous CPU tensor, which stay valid if fleet releases the tensor.

    As with NCCL, autograd does not see a write to them.
    """
    owner = core.DenseTensor()
    owner._share_data_with(x.get_tensor())
    layout = {"shape": (x.size * x.element_size(),), "typestr": "|u1", "version": 3}
    layout["data"] = x.data_ptr(), False
    return np.asarray(SimpleNamespace(owner=owner, __array_interface__=layout))


def buffer_of(x: Tensor, *, may_be_empty: bool = False) -> np.ndarray:
    """The memory of a tensor that NCCL would take, as a flat array.

    The checks are `CheckTensorContiguous`, and `CheckShape` in
    paddle/phi/core/distributed/check/static_check.cc.
    """
    if (dtype := dtype_name(x)) not in _STORAGE:
        raise TypeError(f"NCCL cannot send {dtype}; it takes {', '.join(_STORAGE)}.")
    if 0 in x.shape:
        if not may_be_empty:
            raise ValueError(f"NCCL needs a tensor that is not empty, got shape {list(x.shape)}.")
        return np.empty(0, _STORAGE[dtype])
    if not x.is_contiguous():
        raise ValueError(
            f"NCCL needs a contiguous tensor, got shape {list(x.shape)} with strides {x.strides}."
        )
    return memory_of(x).view(_STORAGE[dtype])


def all_gather(gloo: Any, call: str, data: np.ndarray) -> np.ndarray:
    """[n] -> [ranks, n]."""
    return np.concatenate(list(_pieces(gloo, call, data)), 1)


def broadcast(gloo: Any, call: str, data: np.ndarray, root: int) -> np.ndarray:
    return np.concatenate([piece[root].copy() for piece in _pieces(gloo, call, data)])


def all_reduce(gloo: Any, call: str, data: np.ndarray, op: str) -> np.ndarray:
    """As in NCCL's ring, half precision is rounded after each rank's term."""
    combine = _REDUCTIONS.get(op, np.multiply)
    widen, narrow = (_from_bfloat16, _to_bfloat16) if data.dtype == np.uint16 else (np.asarray,) * 2

    def reduce(piece: np.ndarray) -> np.ndarray:
        total = functools.reduce(lambda a, b: narrow(combine(widen(a), widen(b))), piece)
        return narrow(widen(total) / len(piece)).astype(data.dtype) if op == "AVG" else total

    with np.errstate(all="ignore"):
        return np.concatenate([reduce(piece) for piece in _pieces(gloo, f"{op} {call}", data)])


def send(mailboxes: Mailboxes, peer: int, data: np.ndarray, dtype: str) -> None:
    header = _header(f"{data.nbytes} bytes of {dtype}")
    mailboxes.post(peer, [_tensor(header), _tensor(data.view(np.uint8))])


def receive(mailboxes: Mailboxes, peer: int, like: np.ndarray, dtype: str) -> np.ndarray:
    mailboxes.receive(peer, header := paddle.empty([_HEADER], "uint8"))
    sent, expected = _text(memory_of(header)), f"{like.nbytes} bytes of {dtype}"
    mailboxes.receive(peer, data := paddle.empty([int(sent.split()[0])], "uint8"))
    if sent != expected:
        raise RuntimeError(f"Rank {peer} of the group sent {sent}, but recv expects {expected}.")
    return memory_of(data).view(like.dtype) if like.size else like


def _pieces(gloo: Any, call: str, data: np.ndarray) -> Iterator[np.ndarray]:
    """All ranks' `data`, as successive [ranks, n] pieces of bounded size."""
    raw = data.view(np.uint8)
    first, start = np.zeros(_HEADER + _FIRST_PIECE, np.uint8), raw[:_FIRST_PIECE]
    first[:_HEADER] = _header(f"{call} ({raw.size} bytes)")
    first[_HEADER : _HEADER + start.size] = start
    table = _exchange(gloo, first)
    for rank, row in enumerate(table):
        if (row[:_HEADER] != table[0, :_HEADER]).any():
            raise RuntimeError(
                f"Rank 0 of the group calls {_text(table[0])} while rank {rank} calls "
                f"{_text(row)}. NCCL would hang, or return garbage."
            )
    yield table[:, _HEADER : _HEADER + start.size].copy().view(data.dtype)
    for offset in range(_FIRST_PIECE, raw.size, _PIECE):
        yield _exchange(gloo, raw[offset : offset + _PIECE]).view(data.dtype)


def _exchange(gloo: Any, raw: np.ndarray) -> np.ndarray:
    table = paddle.empty([gloo.size() * raw.size], "uint8")
    gloo.all_gather_into_tensor(table, _tensor(raw), True)
    return memory_of(table).reshape(-1, raw.size)


def _tensor(raw: np.ndarray) -> Tensor:
    x = paddle.empty([raw.size], "uint8")
    if raw.size:
        memory_of(x)[:] = raw
    return x


def _header(text: str) -> np.ndarray:
    return np.frombuffer(text.encode().ljust(_HEADER), np.uint8)


def _text(raw: np.ndarray) -> str:
    return raw[:_HEADER].tobytes().decode().rstrip()


def _from_bfloat16(bits: np.ndarray) -> np.ndarray:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def _to_bfloat16(values: np.ndarray) -> np.ndarray:
    """Rounded to the nearest, and to even on a tie."""
    bits = values.view(np.uint32)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return np.where(np.isnan(values), 0x7FC0, rounded).astype(np.uint16)


class Streams:
    """A process group has a stream for its collectives (None), and one for each peer.

    The calls of a stream run in order. Until a call is waited for, its outputs hold garbage, and
    nothing else may write its buffers.
    """

    def __init__(self) -> None:
        self._tasks: dict[int | None, deque[Task]] = defaultdict(deque)
        self._buffers: dict[Task, tuple[int | None, Buffers, Buffers]] = {}

    def settle(self, stream: int | None, inputs: Buffers, outputs: Buffers) -> None:
        """End the earlier calls of the stream on which a call with these buffers depends."""
        for task, (own_stream, read, written) in list(self._buffers.items()):
            if own_stream == stream and (
                _overlap(written, [*inputs, *outputs]) or _overlap(read, outputs)
            ):
                task.wait()

    def start(
        self,
        stream: int | None,
        inputs: Buffers,
        outputs: Buffers,
        result: np.ndarray | Callable[[], np.ndarray] | None,
    ) -> Task:
        """A task that writes `result`, or what it returns, across `outputs`."""
        for output, part in _aligned(outputs, result if isinstance(result, np.ndarray) else None):
            # All bits set is NaN. What is right already, such as a broadcast's source, stays.
            stale = slice(None) if part is None else _bits(output) != _bits(part)
            _bits(output)[stale] = -1
        before = [x.tobytes() for x in (*inputs, *outputs)]

        def finish() -> None:
            del self._buffers[task]
            after = [x.tobytes() for x in (*inputs, *outputs)]
            for output, part in _aligned(outputs, result() if callable(result) else result):
                output[:] = part
            if after != before:
                raise RuntimeError(
                    "A tensor was changed between an asynchronous collective or send and its "
                    "wait(). On NCCL that is a race."
                )

        task = Task(self._tasks[stream], finish)
        self._buffers[task] = stream, inputs, outputs
        return task


def _aligned(outputs: Buffers, result: np.ndarray | None) -> list[tuple[np.ndarray, Any]]:
    """Each output with its part of the result."""
    if result is None:
        return [(output, None) for output in outputs]
    parts = np.split(result, np.cumsum([output.size for output in outputs], dtype=int))
    return list(zip(outputs, parts, strict=False))


def _bits(x: np.ndarray) -> np.ndarray:
    return x.view(f"i{x.itemsize}")


def _overlap(first: Buffers, second: Buffers) -> bool:
    return any(np.may_share_memory(a, b) for a in first for b in second)
