"""Point-to-point calls between pipeline stages on gloo, which fleet's schedules can use.

Gloo's `isend` blocks until the peer receives, and it numbers the calls of a group, so a chain of
stages in one group deadlocks. Here each direction between two neighbours has a group of its own,
and a thread that sends from a bounded queue.
"""

import atexit
import threading
import time
from collections import deque
from queue import Queue
from typing import Any

import paddle
import paddle.distributed as dist
from paddle import Tensor

from paddle_tp._paddle.groups import Group, replace_process_group

QUEUED_MESSAGES = 32  # a stage that is further ahead than this waits
_EXIT_SECONDS = 30


def install(hybrid: Any) -> None:
    """Give the pipeline group new `send` and `recv`. Every rank must call this."""
    stages, rank = hybrid.get_pipe_parallel_group(), dist.get_rank()
    outboxes, inboxes = {}, {}
    for ring in hybrid.topology().get_comm_list("pipe"):
        forward = set(zip(ring, ring[1:] + ring[:1], strict=True))
        for source, target in sorted(forward | {(b, a) for a, b in forward}):
            link = dist.new_group([source, target])
            if rank == source:
                outboxes[stages.ranks.index(target)] = _Outbox(link)
            elif rank == target:
                inboxes[stages.ranks.index(source)] = _Inbox(link)
    replace_process_group(stages, _Stages(stages.process_group, outboxes, inboxes))


class _Outbox:
    def __init__(self, link: Group) -> None:
        self.link = link
        self.queue: Queue[Tensor] = Queue(QUEUED_MESSAGES)
        self.error: Exception | None = None
        threading.Thread(target=self._deliver, daemon=True).start()
        atexit.register(self._flush)

    def post(self, x: Tensor) -> "_Outbox":
        self.wait()
        self.queue.put(x.detach().contiguous().clone())
        return self

    def wait(self) -> None:
        """The sender's tensor is free again at once, so this only reports a lost peer."""
        if self.error is not None:
            raise self.error

    def _deliver(self) -> None:
        while True:
            x = self.queue.get()
            try:
                if self.error is None and 0 not in x.shape:
                    self.link.process_group.send(x, 1 - self.link.rank, True)
            except Exception as error:
                self.error = error
            del x
            self.queue.task_done()

    def _flush(self) -> None:
        deadline = time.monotonic() + _EXIT_SECONDS
        while self.queue.unfinished_tasks and time.monotonic() < deadline:
            time.sleep(0.01)


class _Inbox:
    """Receives happen at `wait()`, in the order in which they were posted."""

    def __init__(self, link: Group) -> None:
        self.link = link
        self.posted: deque[Tensor] = deque()
        self.received = 0

    def post(self, x: Tensor) -> "_Receipt":
        self.posted.append(x)
        return _Receipt(self, self.received + len(self.posted))

    def receive(self, count: int) -> None:
        while self.received < count:
            x = self.posted.popleft().detach()
            if 0 not in x.shape:
                packed = x if x.is_contiguous() else paddle.empty(x.shape, x.dtype)
                self.link.process_group.recv(packed, 1 - self.link.rank, True)
                if packed is not x:
                    x[...] = packed
            self.received += 1


class _Receipt:
    def __init__(self, inbox: _Inbox, number: int) -> None:
        self.inbox, self.number = inbox, number

    def wait(self) -> None:
        self.inbox.receive(self.number)


class _Stages:
    """The pipeline's process group, with mailboxes between neighbours."""

    def __init__(self, gloo: Any, outboxes: dict[int, _Outbox], inboxes: dict[int, _Inbox]) -> None:
        self.gloo, self.outboxes, self.inboxes = gloo, outboxes, inboxes

    def __getattr__(self, name: str) -> Any:
        return getattr(self.gloo, name)

    def send(self, x: Tensor, target: int, sync_op: bool = True) -> _Outbox:
        return self.outboxes[self._neighbour(target)].post(x)

    def recv(self, x: Tensor, source: int, sync_op: bool = True) -> _Receipt:
        receipt = self.inboxes[self._neighbour(source)].post(x)
        if sync_op:
            receipt.wait()
        return receipt

    def _neighbour(self, stage: int) -> int:
        if stage not in self.inboxes:
            raise NotImplementedError(
                f"On CPU ranks a stage reaches only its neighbours, {sorted(self.inboxes)}, "
                f"not stage {stage}."
            )
        return stage
