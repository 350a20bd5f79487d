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
from dataclasses import dataclass, replace
from typing import Protocol, runtime_checkable

import numpy as np
import paddle
from paddle import Tensor

from paddle_tp._paddle.autograd import (
    DeferredGradient,
    Gradients,
    custom_gradient,
    needs_gradient,
    refuse_second_backward,
)
from paddle_tp._paddle.modes import dtype_name
from paddle_tp._paddle.tensors import (
    cast,
    is_nonzero,
    join,
    narrow,
    on_device,
    pad,
    sum_dtype,
    to_device,
    to_host,
)
from paddle_tp._pending import Pending, ready
from paddle_tp.comm import transport
from paddle_tp.head.loop import (
    ChunkLoop,
    Differentiable,
    LinearSource,
    PairSource,
    Source,
    StoredSource,
)
from paddle_tp.head.prepare import Call
from paddle_tp.head.targets import Targets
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


def loss(call: Call, objective: Differentiable) -> tuple[Tensor, Array]:
    """The objective's first row, weighted and reduced; and all its rows, without gradients."""
    op = loss_op(call, objective)
    result = op.apply(call.inputs)
    if isinstance(op, PerTokenOp):
        result = refuse_second_backward(result.reshape(call.shape))
    return result, op.results


def loss_op(call: Call, objective: Differentiable) -> "HeadOp":
    """Its forward gives the reduced loss, or else [1, all tokens]."""
    if call.options.reduction == "none":
        return PerTokenOp(call, objective, 1, _expectation.get())
    return HeadOp(call, objective)


def open_source(call: Call, inputs: Sequence[Tensor | None], wanted: Sequence[bool]) -> Source:
    """The logits of `inputs`, which are laid out as `call.inputs`."""
    backend, options, width = call.backend, call.options, call.shard.width
    tensors: list[Tensor] = [x if x is None else to_device(x.detach(), call.device) for x in inputs]

    def matrix(x: Tensor) -> Array:
        if call.slices:
            x = transport.start_all_gather(x, call.group, 0, call.slices).wait()
        if len(shape := x.shape) != 2:
            x = x.reshape([math.prod(shape[:-1]), shape[-1]])
        return backend.from_tensor(x.contiguous())

    def linear(teacher: bool) -> LinearSource:
        own = slice(3, 6) if teacher else slice(3)
        hidden, weight, bias = tensors[own]
        if bias is not None:
            bias = backend.from_tensor(cast(bias, sum_dtype(dtype_name(bias))).contiguous())
        return LinearSource(
            backend,
            (matrix(hidden), backend.from_tensor(weight), bias),
            wanted[own],
            options.vocab_axis(teacher) == 0,
            width,
            options.transform(teacher),
            len(call.tokens.rows),
        )

    if len(inputs) == 1:
        return StoredSource(backend, matrix(tensors[0]), wanted[0], width, options.transform())
    return linear(False) if len(inputs) == 3 else PairSource(linear(False), linear(True))


class HeadOp:
    """A reduced loss. The op lives until backward, so it holds none of the call's tensors."""

    def __init__(self, call: Call, objective: Differentiable) -> None:
        self.call = replace(call, inputs=[], targets=Targets())
        self.objective, self.backend = objective, call.backend
        self.loop = ChunkLoop(call.backend, call.backend.upload(call.tokens.rows), call.chunk_size)
        self.factors = call.backend.upload(call.tokens.factors(call.options.reduction))
        self.wanted = [needs_gradient(x) for x in call.inputs]
        self.shapes = [[] if x is None else list(x.shape) for x in call.inputs]
        self.dtype = dtype_name(call.inputs[0])
        # Stored logits cost no matmul, and their gradient is large, so it waits for backward.
        self.stored = self.saves_inputs = len(call.inputs) == 1
        self.dx_group = None if self.stored else call.group
        self.results: Array = None
        self.kept: list[Array | None] = []  # the gradients that forward has made

    def apply(self, inputs: Sequence[Tensor | None]) -> Tensor:
        return custom_gradient(self.forward, self.backward, inputs, save_inputs=self.saves_inputs)

    def forward(self, *inputs: Tensor | None) -> Tensor:
        with on_device(self.call.device), np.errstate(all="ignore"):
            if self._is_early():
                source = open_source(self.call, inputs, self.wanted)
                upstream = self.factors[None]
                self.results = self.loop.evaluate_with_gradients(source, self.objective, upstream)
                self.kept = list(source.gradients)
                if self.dx_group is None or self.kept[0] is None:  # no all-reduce to hide
                    _complete(self.kept)
            else:
                source = open_source(self.call, inputs, [False] * len(inputs))
                self.results = self.loop.evaluate(source, self.objective)
            del source
            return self._output()

    def backward(self, upstream: Tensor, *inputs: Tensor | None) -> Gradients:
        with on_device(self.call.device), np.errstate(all="ignore"):
            return self._gradients(to_device(upstream, self.call.device), inputs)

    def _is_early(self) -> bool:
        """Whether forward makes the gradients, for an incoming gradient of 1."""
        return any(self.wanted) and not self.stored

    def _output(self) -> Tensor:
        if not len(self.call.tokens.rows):
            return self.backend.to_tensor(self.backend.zeros((1,))).reshape([])
        return accurate_sum(self.backend.to_tensor(self.results[0] * self.factors), 0)

    def _gradients(self, upstream: Tensor, inputs: Sequence[Tensor | None]) -> Gradients:
        if self.stored:
            scale = self.backend.from_tensor(upstream)
            return self._recompute(inputs, (self.factors * scale)[None])
        return self._scale_kept(upstream)

    def _recompute(self, inputs: Sequence[Tensor | None], upstream: Array) -> Gradients:
        self.kept = []
        source = open_source(self.call, inputs, self.wanted)
        self.loop.differentiate(source, self.objective, self.results, upstream)
        return self._finish(source.gradients, None)

    def _scale_kept(self, factors: Tensor) -> Gradients:
        kept, self.kept = self.kept, []
        return self._finish(kept, factors.reshape([-1]))

    def _finish(self, gradients: Sequence[Array | None], factors: Tensor | None) -> Gradients:
        """Scale them, and sum dX. `factors` is [1], or [tokens] if only hidden has a gradient."""
        dx, *others = gradients
        pending = ready(None) if dx is None else self._start_sum(dx, factors)
        _complete(others)
        results = [
            _ScaledLater(shape, x, factors) if isinstance(x, Unscaled) else self._scale(x, factors)
            for x, shape in zip(others, self.shapes[1:], strict=False)
        ]
        return [pending.wait(), *results] + [None] * (len(self.shapes) - len(gradients))

    def _start_sum(self, dx: Array, factors: Tensor | None) -> Pending[Tensor]:
        """Megatron's f: each rank's dX covers its own part of the vocabulary."""
        shape, group, slices, dtype = self.shapes[0], self.dx_group, self.call.slices, self.dtype
        # Any back end on a GPU sums in bfloat16, so the ranks agree on the message even if one of
        # them fell back to the portable back end.
        on_gpu = self.backend.name == "cuda" or self.call.device.startswith("gpu")
        if group is not None and not (dtype == "bfloat16" and on_gpu):
            dtype = sum_dtype(dtype)
        share = dx.scaled(factors, dtype) if isinstance(dx, Unscaled) else self._scale(dx, factors)
        if group is None:
            return ready(share.reshape(shape))
        share = cast(share, dtype)
        if slices:
            share = share.reshape([sum(slices), *shape[1:]])
            total = transport.start_reduce_scatter(share, group, 0, slices)
        else:
            total = transport.start_all_reduce(share, group, overwrite=True)
        return total.then(lambda x: x.reshape(shape))

    def _scale(self, array: Array | None, factors: Tensor | None) -> Tensor:
        """In place."""
        gradient: Tensor = None if array is None else self.backend.to_tensor(array)
        if gradient is None or factors is None or 0 in gradient.shape:
            return gradient
        if factors.shape[0] > 1:
            return gradient.multiply_(factors.unsqueeze(1))
        if not self._reads_are_free():
            return gradient.multiply_(factors)
        factor = float(to_host(factors)[0])
        return gradient if factor == 1 else gradient.scale_(factor)

    def _reads_are_free(self) -> bool:
        return self.call.device == "cpu" and self.backend.name != "cuda"


class PerTokenOp(HeadOp):
    """The objective's first `outputs` rows, as a table of [outputs, all tokens].

    They are multiplied by the token's weight, and are 0 where it does not count. With `trims`, the
    objective takes the gradients of fewer rows if the last ones do not reach the loss.
    """

    def __init__(
        self,
        call: Call,
        objective: Differentiable,
        outputs: int,
        expectation: Expectation | None = None,
        trims: bool = True,
    ) -> None:
        super().__init__(call, objective)
        self.outputs, self.trims, self.saves_inputs = outputs, trims, True
        self.expectation = expectation if any(self.wanted[1:]) else None
        self.used = [0]  # the rows that backward has come through

    def row(self, table: Tensor, index: int) -> Tensor:
        """`table[index]` in the labels' shape. It stays in the graph also without tokens."""
        (rows, tokens), used = table.shape, self.used

        def forward(x: Tensor) -> Tensor:
            return paddle.assign(narrow(x, 0, index, index + 1)).reshape(self.call.shape)

        def backward(gradient: Tensor) -> list[Tensor]:
            used.append(index)
            zeros = [paddle.zeros([n, tokens], gradient.dtype) for n in (index, rows - index - 1)]
            return [join([zeros[0], gradient.reshape([1, tokens]), zeros[1]], 0)]

        return custom_gradient(forward, backward, [table])

    def slots(self, table: Tensor, slots: np.ndarray) -> Tensor:
        """For each token that counts, the rows of `table` that `slots` names; 0 for -1."""
        shape, table_shape = [*self.call.shape, slots.shape[1]], list(table.shape)
        tokens, size, rows = table_shape[1], math.prod(table_shape), self.call.tokens.rows
        if not tokens:
            return custom_gradient(
                lambda x: paddle.zeros(shape, x.dtype),
                lambda gradient: [paddle.zeros(table_shape, gradient.dtype)],
                [table],
            )
        places = np.full((tokens, slots.shape[1]), size)  # of a zero that follows the flat table
        places[rows] = np.where(slots < 0, size, slots * tokens + rows[:, None])
        index = self.call.upload(places.reshape(-1))

        def forward(x: Tensor) -> Tensor:
            return paddle.gather(pad(x.reshape([-1]), 0, size + 1), index).reshape(shape)

        def backward(gradient: Tensor) -> list[Tensor]:
            zeros = paddle.zeros([size + 1], gradient.dtype)
            sums = paddle.scatter_nd_add(zeros, index.unsqueeze(1), gradient.reshape([-1]))
            return [sums[:size].reshape(table_shape)]

        return custom_gradient(forward, backward, [table])

    def _is_early(self) -> bool:
        frozen_head = self.wanted[0] and not any(self.wanted[1:])
        return not self.stored and self.trims and (frozen_head or self.expectation is not None)

    def _output(self) -> Tensor:
        table = self.backend.zeros((math.prod(self.call.shape), self.outputs))
        if len(self.call.tokens.rows):
            rows = self.results[: self.outputs] * self.factors
            self.backend.put(table, self.loop.rows, rows.T)
        return self.backend.to_tensor(table).t().contiguous()

    def _gradients(self, upstream: Tensor, inputs: Sequence[Tensor | None]) -> Gradients:
        if not len(self.call.tokens.rows):
            return self._recompute(inputs, self.backend.zeros((self.outputs, 0)))
        rows, tokens = self.backend.to_tensor(self.loop.rows), upstream.shape[1]
        upstream = paddle.gather(upstream, rows, 1)
        if self.trims and self.outputs > 1:  # dropping rows saves their terms, or even matmuls
            used = np.flatnonzero(to_host(upstream).any(1)) if self._reads_are_free() else self.used
            upstream = upstream[: int(max(used, default=0)) + 1]
        if self.kept and self.expectation:
            if not to_host(is_nonzero(upstream - upstream[0, 0]).any()):
                return self._scale_kept(upstream[0, 0])
            self.expectation.missed = True
        elif self.kept and upstream.shape[0] == 1:
            zeros = paddle.zeros([tokens], upstream.dtype)
            return self._scale_kept(paddle.scatter(zeros, rows, upstream[0]))
        scaled = self.backend.from_tensor(upstream.contiguous()) * self.factors
        return self._recompute(inputs, scaled)


@runtime_checkable
class Unscaled(Protocol):
    """What a back end on Paddle's tensors may return in place of a gradient's array.

    `factors` holds one for the whole matrix, or one for each row.
    """

    def complete(self) -> None:
        """Run the matmul that it has put off, if any."""

    def scaled(self, factors: Tensor | None, dtype: str) -> Tensor:
        """Scale and cast it in one pass, which uses it up."""

    def add_to(self, total: Tensor, factors: Tensor | None) -> None:
        """Scale it and add it to `total` in one pass, which uses it up."""


@dataclass(frozen=True)
class _ScaledLater(DeferredGradient):
    shape: list[int]
    gradient: Unscaled
    factors: Tensor | None

    def to_tensor(self, dtype: str) -> Tensor:
        return self.gradient.scaled(self.factors, dtype)

    def add_to(self, total: Tensor) -> None:
        self.gradient.add_to(total, self.factors)


def _complete(gradients: Sequence[Array | None]) -> None:
    for gradient in gradients:
        if isinstance(gradient, Unscaled):
            gradient.complete()
