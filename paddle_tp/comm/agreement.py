"""Input checks that fail on every rank together, so that none is left waiting."""

import hashlib
import json
from types import TracebackType
from typing import Any

import numpy as np
import paddle

from paddle_tp._paddle.groups import Group
from paddle_tp._paddle.modes import eager_mode
from paddle_tp._paddle.tensors import to_host
from paddle_tp.comm import transport
from paddle_tp.comm.unchecked import is_unchecked

_SLOTS = 10  # numbers that a rank can tell; fixed, since a failing rank must send as many


class Agreement:
    """A block of checks that ends with one small all-gather.

    If the block raises on any rank, or the ranks differ in what they passed to `same`, it raises
    on all of them. Otherwise `told[r]` holds what rank r passed to `tell`. While a static graph
    is traced, the exchange happens at once and is no part of the graph.

    `call` names the public function. Ranks that give different names all get a ValueError that
    says so, whatever else went wrong. With `skippable`, nothing is exchanged inside `unchecked()`,
    and every rank is taken to have told what this one did.
    """

    def __init__(self, group: Group | None, call: str = "", *, skippable: bool = False) -> None:
        self._ranks = 1 if group is None else group.nranks
        self._group = None if skippable and is_unchecked() else group
        self._call = call
        self._facts: dict[str, str] = {}
        self._numbers: list[int] = []
        self.told: list[list[int]] = []

    def same(self, **facts: object) -> None:
        if self._group is not None:
            self._facts.update({name: _describe(fact) for name, fact in facts.items()})

    def tell(self, *numbers: int) -> None:
        self._numbers += numbers

    def __enter__(self) -> "Agreement":
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self._group is None or not isinstance(error, Exception | None):
            self.told = [self._numbers] * self._ranks
            return
        message = np.zeros(2 + _SLOTS, np.int64)
        message[:2] = error is not None, checksum(json.dumps([self._call, self._facts]).encode())
        message[2 : 2 + len(self._numbers)] = self._numbers
        table = _exchange(message, self._group)
        if table[:, 0].any() or (table[:, 1] != table[0, 1]).any():
            self._explain(error)
        self.told = table[:, 2 : 2 + len(self._numbers)].tolist()

    def _explain(self, error: BaseException | None) -> None:
        """A second exchange, of text, once every rank knows that something is wrong.

        It raises, unless this rank's own `error` is the explanation.
        """
        own = self._facts if error is None else [isinstance(error, TypeError), str(error)]
        calls, reports = zip(*share_objects([self._call, own], self._group), strict=True)
        for rank, call in enumerate(calls):
            if call != calls[0]:
                names = [name or "another function" for name in (calls[0], call)]
                raise ValueError(
                    "Every rank of the group must call the same functions in the same order, but "
                    f"rank 0 called {names[0]} where rank {rank} called {names[1]}."
                )
        if error is not None:
            return
        for rank, report in enumerate(reports):
            if isinstance(report, list):
                kind = TypeError if report[0] else ValueError
                raise kind(f"Rank {rank} of the group failed: {report[1]}")
        first = reports[0]
        rank, other = next((r, report) for r, report in enumerate(reports) if report != first)
        name = next(name for name in first | other if first.get(name) != other.get(name))
        raise ValueError(
            f"{name} must be the same on every rank of the group, but rank 0 has "
            f"{first.get(name)} and rank {rank} has {other.get(name)}."
        )


def share_objects(value: Any, group: Group | None) -> list[Any]:
    """Every rank's `value`, which JSON must be able to hold. Two all-gathers."""
    text = json.dumps(value).encode()
    if group is None:
        return [json.loads(text)]
    words = int(_exchange(np.array([len(text) // 8 + 1]), group).max())
    table = _exchange(np.frombuffer(text.ljust(8 * words), np.int64), group)
    return [json.loads(row.tobytes()) for row in table]


def _exchange(message: np.ndarray, group: Group) -> np.ndarray:
    with eager_mode():
        return to_host(transport.start_stack(paddle.to_tensor(message), group).wait())


def checksum(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=7).digest(), "big")


def _describe(fact: object) -> str:
    if not isinstance(fact, np.ndarray):
        return repr(fact)[:100]
    extent = f" from {fact.min()} to {fact.max()}" if fact.size else ""
    return f"{fact.size} values{extent} (checksum {checksum(fact.tobytes()):x})"
