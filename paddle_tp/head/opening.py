"""From a call's tensors to the chunk loop's source of logits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from paddle import Tensor

from paddle_tp._paddle.groups import Group
from paddle_tp._paddle.modes import dtype_name
from paddle_tp._paddle.tensors import cast, sum_dtype
from paddle_tp.comm import transport
from paddle_tp.head.core.sources import LinearSource, PairSource, StoredSource
from paddle_tp.head.inputs.plan import Plan
from paddle_tp.kernels.interface import Transform
from paddle_tp.kernels.select import PaddleBackend


class _HeadKind(NamedTuple):
    tensors: int
    stored: bool
    transpose_y: bool
    transform: Transform


@dataclass(frozen=True)
class Opener:
    """The part of a plan that opens a source. It holds no input, so backward may keep it."""

    backend: PaddleBackend
    heads: list[_HeadKind]
    group: Group | None
    slices: list[int] | None
    width: int
    counted: int

    @classmethod
    def of(cls, plan: Plan) -> "Opener":
        heads = [
            _HeadKind(len(head.tensors), head.stored, head.scoring.transpose_y, head.transform)
            for head in plan.heads
        ]
        counted = len(plan.tokens.rows)
        return cls(plan.backend, heads, plan.group, plan.slices, plan.shard.width, counted)

    def open(
        self, inputs: Sequence[Tensor | None], wanted: Sequence[bool]
    ) -> LinearSource | StoredSource | PairSource:
        """`inputs` are the heads' tensors, one head after the other."""
        sources = []
        for head in self.heads:
            sources.append(self._open(head, inputs[: head.tensors], wanted[: head.tensors]))
            inputs, wanted = inputs[head.tensors :], wanted[head.tensors :]
        return sources[0] if len(sources) == 1 else PairSource(*sources)

    def _open(
        self, head: _HeadKind, tensors: Sequence[Tensor | None], wanted: Sequence[bool]
    ) -> LinearSource | StoredSource:
        backend, width, transform = self.backend, self.width, head.transform
        detached: list[Tensor] = [x if x is None else x.detach() for x in tensors]
        hidden, *parameters = detached
        if self.slices:
            hidden = transport.start_all_gather(hidden, self.group, 0, self.slices).wait()
        hidden = hidden.reshape([math.prod(hidden.shape[:-1]), hidden.shape[-1]]).contiguous()
        if head.stored:
            return StoredSource(backend, backend.from_tensor(hidden), wanted[0], width, transform)
        weight, bias = parameters
        if bias is not None:
            bias = backend.from_tensor(cast(bias, sum_dtype(dtype_name(bias))).contiguous())
        inputs = backend.from_tensor(hidden), backend.from_tensor(weight), bias
        return LinearSource(
            backend, inputs, wanted, head.transpose_y, width, transform, self.counted
        )
