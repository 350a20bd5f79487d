"""What a program sees of NCCL's communication streams: the calls that are still in flight."""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from paddle_tp.comm.gloo.mailboxes import Task

Buffers: TypeAlias = Sequence[np.ndarray]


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
