"""The chunk loop inside Paddle's eager autograd.

Matmul work, for N tokens that count, in units of 2 N H V flops:

    no gradients                      1
    a reduced loss                    3   gradients are made in forward, and backward scales them
    per-token results, frozen head    2   forward keeps dX for a gradient of 1
    per-token results otherwise       4   backward makes the logits again
"""

import math
from collections.abc import Sequence

import numpy as np
import paddle
from paddle import Tensor

from paddle_tp._paddle.autograd import (
    Gradients,
    custom_gradient,
    needs_gradient,
    refuse_second_backward,
)
from paddle_tp._paddle.modes import device_type
from paddle_tp._paddle.tensors import is_nonzero
from paddle_tp.comm import transport
from paddle_tp.head.core.loop import Differentiable
from paddle_tp.head.core.sources import LinearSource, PairSource, StoredSource
from paddle_tp.head.inputs.operands import Head
from paddle_tp.head.inputs.plan import Plan
from paddle_tp.kernels.interface import Array
from paddle_tp.kernels.portable import accurate_sum


def loss(plan: Plan, objective: Differentiable) -> Tensor:
    """The objective's first result, weighted and reduced as the options say."""
    if plan.options.reduction == "none":
        return refuse_second_backward(per_token(plan, objective, 1, 1).reshape(plan.shape))
    call = _Reduced(plan, objective)
    return custom_gradient(call.forward, call.backward, call.inputs, save_inputs=call.recomputes)


def per_token(plan: Plan, objective: Differentiable, outputs: int, weighted: int) -> Tensor:
    """The first `outputs` results as [outputs, all tokens], 0 where a token does not count.

    The first `weighted` of them are differentiable, and multiplied by the token's weight.
    """
    call = _PerToken(plan, objective, outputs, weighted)
    return custom_gradient(call.forward, call.backward, call.inputs, save_inputs=True)


def open_source(
    plan: Plan, inputs: Sequence[Tensor | None], wanted: Sequence[bool]
) -> LinearSource | StoredSource | PairSource:
    """`inputs` are the operands' tensors, one operand after the other."""
    sources = []
    for operand in plan.operands:
        count = len(operand.tensors)
        tensors: list[Tensor] = [x if x is None else x.detach() for x in inputs[:count]]
        if plan.slices:
            tensors[0] = transport.start_all_gather(tensors[0], plan.group, 0, plan.slices).wait()
        sources.append(operand.source(plan.backend, tensors, wanted[:count], plan.shard.width))
        inputs, wanted = inputs[count:], wanted[count:]
    return sources[0] if len(sources) == 1 else PairSource(*sources)


class _Call:
    def __init__(self, plan: Plan, objective: Differentiable) -> None:
        self.plan, self.objective, self.backend = plan, objective, plan.backend
        self.loop = plan.loop()
        self.inputs: list[Tensor] = [x for operand in plan.operands for x in operand.tensors]
        self.wanted = [needs_gradient(x) for x in self.inputs]
        self.frozen = [False] * len(self.inputs)
        self.linear = isinstance(plan.operands[0], Head)
        self.factors = self.backend.upload(
            plan.tokens.factors(plan.options.reduction, plan.class_weight)
        )
        self.results: Array = None
        self.kept: list[Tensor | None] = []

    def run(self, inputs: Sequence[Tensor | None], upstream: Array | None) -> None:
        """Fill `results`, and with an `upstream` gradient, `kept`."""
        if upstream is None:
            source = open_source(self.plan, inputs, self.frozen)
            self.results = self.loop.evaluate(source, self.objective)
        else:
            source = open_source(self.plan, inputs, self.wanted)
            self.results = self.loop.evaluate_with_gradients(source, self.objective, upstream)
            self.kept = self._tensors(source.gradients)

    def recompute(self, inputs: Sequence[Tensor | None], upstream: Array) -> Gradients:
        self.kept = []
        source = open_source(self.plan, inputs, self.wanted)
        self.loop.differentiate(source, self.objective, self.results, upstream)
        self.kept = self._tensors(source.gradients)
        return self.hand_over()

    def hand_over(self) -> Gradients:
        """The kept gradients, with the ranks' shares of the hidden gradient added up."""
        gradients, self.kept = self.kept, []
        plan, first = self.plan, gradients[0]
        if first is not None:
            shape = list(self.inputs[0].shape)
            if plan.slices:
                first = first.reshape([sum(plan.slices), *shape[1:]])
                first = transport.start_reduce_scatter(first, plan.group, 0, plan.slices).wait()
            elif plan.group is not None and self.linear:
                first = transport.start_all_reduce(first, plan.group, overwrite=True).wait()
            gradients[0] = first.reshape(shape)
        return gradients + [None] * (len(self.inputs) - len(gradients))

    def _tensors(self, arrays: Sequence[Array | None]) -> list[Tensor | None]:
        return [None if array is None else self.backend.to_tensor(array) for array in arrays]


class _Reduced(_Call):
    @property
    def recomputes(self) -> bool:
        """Stored logits cost no matmul, and their gradient is large, so it waits for backward."""
        return not self.linear

    def forward(self, *inputs: Tensor | None) -> Tensor:
        early = any(self.wanted) and not self.recomputes
        self.run(inputs, self.factors[None] if early else None)
        if not len(self.plan.tokens.rows):
            return self.backend.to_tensor(self.backend.zeros((1,))).reshape([])
        with np.errstate(all="ignore"):
            return accurate_sum(self.backend.to_tensor(self.results[0] * self.factors), 0)

    def backward(self, upstream: Tensor, *inputs: Tensor | None) -> Gradients:
        if self.recomputes:
            scale = self.backend.from_tensor(upstream)
            return self.recompute(inputs, (self.factors * scale)[None])
        for gradient in self.kept:
            if gradient is not None and 0 not in gradient.shape:
                if device_type(upstream) != "cpu":
                    gradient.multiply_(upstream)  # reading the number would stall the device
                elif float(upstream) != 1:
                    gradient.scale_(float(upstream))
        return self.hand_over()


class _PerToken(_Call):
    def __init__(self, plan: Plan, objective: Differentiable, outputs: int, weighted: int) -> None:
        super().__init__(plan, objective)
        self.outputs, self.weighted = outputs, weighted
        self.count = math.prod(plan.shape)

    def forward(self, *inputs: Tensor | None) -> Tensor:
        early = self.linear and self.wanted[0] and not any(self.wanted[1:])
        self.run(inputs, self.factors[None] if early else None)
        table = self.backend.zeros((self.count, self.outputs))
        if len(self.plan.tokens.rows):
            with np.errstate(all="ignore"):
                rows = [self.results[i] * self.factors for i in range(self.weighted)]
            rows += [self.results[i] for i in range(self.weighted, self.outputs)]
            self.backend.put(table, self.loop.rows, self.backend.xp.stack(rows, 1))
        return self.backend.to_tensor(table).t().contiguous()

    def backward(self, upstream: Tensor, *inputs: Tensor | None) -> Gradients:
        tokens = self.plan.tokens
        if not len(tokens.rows):
            return self.recompute(inputs, self.factors[None])
        rows = paddle.to_tensor(tokens.rows)
        upstream = paddle.index_select(upstream[: self.weighted], rows, 1)
        # Results that nothing used arrive as zeros. Dropping them saves their terms.
        while upstream.shape[0] > 1 and not bool(is_nonzero(upstream[-1]).any()):
            upstream = upstream[:-1]
        if self.kept and upstream.shape[0] == 1:
            scale = paddle.scatter(paddle.zeros([self.count], upstream.dtype), rows, upstream[0])
            self.kept[0] = self.kept[0] * scale.unsqueeze(1)
            return self.hand_over()
        with np.errstate(all="ignore"):
            scaled = self.backend.from_tensor(upstream.contiguous()) * self.factors
        return self.recompute(inputs, scaled)
