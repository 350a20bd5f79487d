"""The chunk loop inside Paddle's eager autograd.

Matmul work, for N tokens that count, in units of 2 N H V flops:

    no gradients                      1
    a reduced loss                    3   gradients are made in forward, and backward scales them
    per-token results, frozen head    2   forward keeps dX for a gradient of 1
    per-token results otherwise       4   backward makes the logits again
    a per-token loss that is          3   as a reduced loss, and 6 if the expectation is missed
      expected to be averaged
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import numpy as np
import paddle
from paddle import Tensor

from paddle_tp._paddle.autograd import (
    Gradients,
    custom_gradient,
    needs_gradient,
    refuse_second_backward,
)
from paddle_tp._paddle.modes import without_amp
from paddle_tp._paddle.tensors import is_nonzero
from paddle_tp.head.core.loop import Differentiable
from paddle_tp.head.core.sources import LinearSource, PairSource, StoredSource
from paddle_tp.head.handover import Handover
from paddle_tp.head.inputs.plan import Plan
from paddle_tp.head.opening import Opener
from paddle_tp.kernels.interface import Array
from paddle_tp.kernels.portable import accurate_sum


@dataclass
class Expectation:
    missed: bool = False  # set by a backward pass that had to make the logits again


_expectation: ContextVar[Expectation | None] = ContextVar("expectation", default=None)


@contextmanager
def expecting_equal_gradients() -> Iterator[Expectation]:
    """Inside, a per-token loss makes its gradients in forward, as if it were going to be summed.

    Backward only scales them if its gradient is equal on all tokens that count, as after a masked
    mean. Otherwise it starts again, so the result is right either way.
    """
    token = _expectation.set(expectation := Expectation())
    try:
        yield expectation
    finally:
        _expectation.reset(token)


def loss(plan: Plan, objective: Differentiable) -> tuple[Tensor, Array]:
    """The objective's first row, weighted and reduced; and all its rows, without gradients."""
    call = loss_pass(plan, objective)
    result = custom_gradient(
        call.forward, call.backward, _inputs(plan), save_inputs=call.recomputes
    )
    if isinstance(call, _PerToken):
        with without_amp():  # at O2 with use_promote=False, even a reshape rounds its input
            result = refuse_second_backward(result.reshape(plan.shape))
    return result, call.results


def loss_pass(plan: Plan, objective: Differentiable) -> "_Reduced | _PerToken":
    """A loss's two halves, for a caller that puts them into autograd itself.

    `forward(*inputs)` gives the loss, or [1, all tokens], and `backward(upstream, *inputs)` the
    gradients.
    """
    if plan.options.counting.reduction == "none":
        return _PerToken(plan, objective, 1, _expectation.get())
    return _Reduced(plan, objective)


def per_token(
    plan: Plan, objective: Differentiable, outputs: int, *, mostly_first: bool
) -> tuple[Tensor, Array]:
    """The first `outputs` rows, differentiable, as [outputs, all tokens]; and all the rows.

    The former are multiplied by the token's weight, and are 0 where it does not count. With
    `mostly_first`, the objective takes the gradients of fewer rows if the last are not used.
    """
    call = _PerToken(plan, objective, outputs, None, mostly_first)
    table = custom_gradient(call.forward, call.backward, _inputs(plan), save_inputs=True)
    return table, call.results


def open_source(
    plan: Plan, inputs: Sequence[Tensor | None], wanted: Sequence[bool]
) -> LinearSource | StoredSource | PairSource:
    """`inputs` are the heads' tensors, one head after the other."""
    return Opener.of(plan).open(inputs, wanted)


def _inputs(plan: Plan) -> list[Tensor | None]:
    return [x for head in plan.heads for x in head.tensors]


class _Call:
    """It lives until backward, so it holds neither the plan nor an input."""

    def __init__(self, plan: Plan, objective: Differentiable) -> None:
        self.objective, self.backend, self.loop = objective, plan.backend, plan.loop()
        self.opener, self.handover = Opener.of(plan), Handover.of(plan)
        self.wanted = [needs_gradient(x) for x in _inputs(plan)]
        self.linear = not plan.heads[0].stored
        self.factors = self.backend.upload(plan.tokens.factors(plan.options.counting.reduction))
        self.results: Array = None
        self.kept: list[Array | None] = []

    def run(self, inputs: Sequence[Tensor | None], upstream: Array | None) -> None:
        """Fill `results`, and with an `upstream` gradient, `kept`."""
        if upstream is None:
            source = self.opener.open(inputs, [False] * len(inputs))
            self.results = self.loop.evaluate(source, self.objective)
        else:
            source = self.opener.open(inputs, self.wanted)
            self.results = self.loop.evaluate_with_gradients(source, self.objective, upstream)
            self.kept = self.handover.keep(source.gradients)

    def recompute(self, inputs: Sequence[Tensor | None], upstream: Array) -> Gradients:
        self.kept = []
        source = self.opener.open(inputs, self.wanted)
        self.loop.differentiate(source, self.objective, self.results, upstream)
        return self.handover.finish(source.gradients)

    def scale_kept(self, factors: Tensor) -> Gradients:
        kept, self.kept = self.kept, []
        return self.handover.finish(kept, factors.reshape([-1]))


class _Reduced(_Call):
    @property
    def recomputes(self) -> bool:
        """Stored logits cost no matmul, and their gradient is large, so it waits for backward."""
        return not self.linear

    def forward(self, *inputs: Tensor | None) -> Tensor:
        early = any(self.wanted) and not self.recomputes
        self.run(inputs, self.factors[None] if early else None)
        if not self.opener.counted:
            return self.backend.to_tensor(self.backend.zeros((1,))).reshape([])
        with np.errstate(all="ignore"):
            return accurate_sum(self.backend.to_tensor(self.results[0] * self.factors), 0)

    def backward(self, upstream: Tensor, *inputs: Tensor | None) -> Gradients:
        if self.recomputes:
            scale = self.backend.from_tensor(upstream)
            return self.recompute(inputs, (self.factors * scale)[None])
        return self.scale_kept(upstream)


class _PerToken(_Call):
    recomputes = True

    def __init__(
        self,
        plan: Plan,
        objective: Differentiable,
        outputs: int,
        expectation: Expectation | None,
        mostly_first: bool = True,
    ) -> None:
        super().__init__(plan, objective)
        self.outputs, self.mostly_first = outputs, mostly_first
        self.count = math.prod(plan.shape)
        self.frozen_head = self.wanted[0] and not any(self.wanted[1:])
        self.expectation = expectation if any(self.wanted[1:]) else None

    def forward(self, *inputs: Tensor | None) -> Tensor:
        early = self.linear and self.mostly_first and (self.frozen_head or self.expectation)
        self.run(inputs, self.factors[None] if early else None)
        table = self.backend.zeros((self.count, self.outputs))
        if self.opener.counted:
            with np.errstate(all="ignore"):
                rows = self.results[: self.outputs] * self.factors
            self.backend.put(table, self.loop.rows, rows.T)
        return self.backend.to_tensor(table).t().contiguous()

    def backward(self, upstream: Tensor, *inputs: Tensor | None) -> Gradients:
        if not self.opener.counted:
            return self.recompute(inputs, self.backend.zeros((self.outputs, 0)))
        rows = self.backend.to_tensor(self.loop.rows)
        upstream = paddle.index_select(upstream, rows, 1)
        # Results that nothing used arrive as zeros. Dropping them saves their terms, which on a GPU
        # is worth a wait only if it also saves the matmuls.
        if self.mostly_first and self.outputs > 1 and (self.kept or self.backend.name != "cuda"):
            used = np.flatnonzero(is_nonzero(upstream).any(1).numpy())
            upstream = upstream[: int(used.max(initial=0)) + 1]
        if self.kept and self.expectation:
            if not is_nonzero(upstream - upstream[0, 0]).any():
                return self.scale_kept(upstream[0, 0])
            self.expectation.missed = True
        elif self.kept and upstream.shape[0] == 1:
            scale = paddle.scatter(paddle.zeros([self.count], upstream.dtype), rows, upstream[0])
            return self.scale_kept(scale)
        with np.errstate(all="ignore"):
            scaled = self.backend.from_tensor(upstream.contiguous()) * self.factors
        return self.recompute(inputs, scaled)
