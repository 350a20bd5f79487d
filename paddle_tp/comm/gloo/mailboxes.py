"""Point-to-point calls on gloo that fleet's pipeline schedules can use.

Gloo's `isend` blocks until the peer receives, and it numbers the calls of a group, so a chain of
stages in one group deadlocks. Here each direction between two ranks has a group of its own, and a
thread that sends from a bounded queue.
"""

import atexit
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from queue import Queue
from typing import Any

import paddle
from paddle import Tensor

from paddle_tp.comm.gloo import stores

QUEUED_MESSAGES = 32  # a stage that is further ahead than this waits
_EXIT_SECONDS = 30


class Mailboxes:
    """This rank's connections to other ranks of the group called `name`."""

    def __init__(self, name: str, rank: int) -> None:
        self._name, self._rank = name, rank
        self._outboxes: dict[int, _Outbox] = {}
        self._inboxes: dict[int, Any] = {}

    def connect(self, peers: Iterable[int]) -> None:
        """Wait until each new peer connects too. Their order keeps a ring from deadlocking."""
        for peer in sorted(set(peers) - set(self._inboxes)):
            for source, target in sorted([(self._rank, peer), (peer, self._rank)]):
                link = stores.link(f"{self._name}/{source}>{target}", int(target == self._rank))
                if source == self._rank:
                    self._outboxes[peer] = _Outbox(link)
                else:
                    self._inboxes[peer] = link

    def post(self, peer: int, message: Sequence[Tensor]) -> None:
        """Queue contiguous tensors that nobody will change."""
        self.connect([peer])
        self._outboxes[peer].post(message)

    def receive(self, peer: int, x: Tensor) -> None:
        """Fill the contiguous `x` with the peer's next tensor."""
        self.connect([peer])
        if 0 not in x.shape:
            self._inboxes[peer].recv(x, 0, True)


class _Outbox:
    def __init__(self, link: Any) -> None:
        self.link = link
        self.queue: Queue[Sequence[Tensor]] = Queue(QUEUED_MESSAGES)
        self.error: Exception | None = None
        threading.Thread(target=self._deliver, daemon=True).start()
        atexit.register(self._flush)

    def post(self, message: Sequence[Tensor]) -> None:
        if self.error is not None:
            raise self.error
        self.queue.put([x for x in message if 0 not in x.shape])

    def _deliver(self) -> None:
        while True:
            self._send(self.queue.get())
            self.queue.task_done()

    def _send(self, message: Sequence[Tensor]) -> None:
        try:
            for x in message if self.error is None else ():
                self.link.send(x, 1, True)
        except Exception as error:
            self.error = error

    def _flush(self) -> None:
        deadline = time.monotonic() + _EXIT_SECONDS
        while self.queue.unfinished_tasks and time.monotonic() < deadline:
            time.sleep(0.01)


class Task:
    """A call that ends at `wait()`, after the calls that are before it in its `stream`."""

    def __init__(self, stream: "deque[Task]", finish: Callable[[], None] = lambda: None) -> None:
        self._stream = stream
        self._finish: Callable[[], None] | None = finish
        stream.append(self)

    @property
    def in_flight(self) -> bool:
        return self._finish is not None

    def wait(self, timeout: Any = None) -> bool:
        while self.in_flight:
            first = self._stream.popleft()
            finish, first._finish = first._finish, None
            assert finish is not None
            finish()
        return True

    synchronize = is_completed = wait


def finished_task() -> Task:
    (task := Task(deque())).wait()
    return task


class BufferedGroup:
    """A gloo process group whose `send` and `recv` go through mailboxes."""

    def __init__(self, gloo: Any, name: str) -> None:
        self.gloo, self.mailboxes = gloo, Mailboxes(name, gloo.rank())
        self._receipts: dict[int, deque[Task]] = defaultdict(deque)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.gloo, name)

    def send(self, x: Tensor, target: int, sync_op: bool = True) -> Task:
        self.mailboxes.post(target, [x.detach().contiguous().clone()])
        return finished_task()

    def recv(self, x: Tensor, source: int, sync_op: bool = True) -> Task:
        def receive() -> None:
            packed = x if x.is_contiguous() else paddle.empty(x.shape, x.dtype)
            self.mailboxes.receive(source, packed)
            if packed is not x:
                x.detach()[...] = packed

        task = Task(self._receipts[source], receive)
        if sync_op:
            task.wait()
        return task
