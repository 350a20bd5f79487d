"""An attention layer or MLP whose column-parallel linears feed one row-parallel linear.

The layer's own `forward` runs, so anything may happen around the linears: a norm of the queries,
an adapter, a residual. One rule makes all of it right. Inside the layer, the true gradient of a
value that every rank holds is the sum of the ranks' gradients:

- the layer's inputs and its whole parameters get that sum, by an all-reduce;
- the gradient of its output, which each rank receives in full, is divided by P on the way in;
- the row-parallel linear, whose term on each rank needs the full gradient, multiplies by P again.

Under sequence parallelism the layer's input is gathered. The row-parallel linear puts this rank's
tokens among zeros, and the layer's output is cut back to them. Either way, the last two steps
cancel, and are skipped, if the layer returns the linear's result as it is.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import paddle
from paddle import Tensor

from paddle_tp._paddle.groups import Group
from paddle_tp.comm import collectives
from paddle_tp.ops.linear import add_bias
from paddle_tp.plan.changes import Changes, OnRanks
from paddle_tp.plan.gradients import GradientSums, copies, scale_gradient
from paddle_tp.plan.matching import Match
from paddle_tp.plan.projections import ModelLinear, SharedColumns, holding, sublayer
from paddle_tp.plan.randomness import Masks, OwnStream
from paddle_tp.plan.scope import Scope, call_with, current_scope, main_output, scope, substitute
from paddle_tp.plan.sequence import TimeSlices, running_tokens

_PLAIN = "paddle_tp_plain"


class Pair(OnRanks):
    """Runs one such layer."""

    def __init__(
        self, match: Match, group: Group, sums: GradientSums, stream: OwnStream, sliced: bool
    ) -> None:
        super().__init__(group)
        self.name, self.layer = match.name or "The model", match.layer
        self._sums, self._stream, self._sliced = sums, stream, sliced
        self._projections: list[ModelLinear] = []

    def add_columns(self, linear: ModelLinear, shared: SharedColumns, changes: Changes) -> None:
        self._projections.append(linear)
        changes.wrap(linear.layer, partial(self._columns, linear, shared))

    def add_rows(self, linear: ModelLinear, changes: Changes) -> None:
        self._projections.append(linear)
        self._sums.exempt += [slot.value for slot in linear.bias]
        changes.wrap(linear.layer, partial(self._rows, linear))

    def __call__(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        for linear in self._projections:
            if sublayer(self.layer, linear.name) is not linear.layer:
                raise RuntimeError(
                    f"{self.name}.{linear.name} was replaced after parallelize, which cannot tell "
                    "which of its weights are shards. Add LoRA and the like before parallelize."
                )
        self._sums.cover(self.layer)
        inputs, tokens = (args, kwargs), running_tokens(self.name, self._sliced)
        if tokens is None:
            replacements = copies(inputs, self.group)
        else:
            hidden = tokens.only_slice(self.name, inputs)
            replacements = {id(hidden): tokens.all_gather(hidden)}
        masks = Masks(self._stream) if tokens is None and self.layer.training else None
        try:
            with scope(pair=self, masks=masks):
                output = call_with(self.name, stock, inputs, replacements)
        finally:
            if masks is not None:
                masks.close()
        y = main_output(output)
        return substitute(output, {id(y): self._leave(y, tokens)})

    def _leave(self, y: Tensor, tokens: TimeSlices | None) -> Tensor:
        plain, state = getattr(y, _PLAIN, (None, None))
        if state == _state(y):
            return plain
        return scale_gradient(y, 1 / self.group.nranks) if tokens is None else tokens.own(y)

    def _columns(
        self, linear: ModelLinear, shared: SharedColumns, stock: Callable[..., Tensor], *args: Any
    ) -> Tensor:
        if (masks := self._scope(linear).masks) is not None:
            masks.begin(linear)
        slots = linear.by_outputs if shared.shared else []
        with holding([(slot, shared.usable(slot.value)) for slot in slots]):
            return stock(*args)

    def _rows(self, linear: ModelLinear, stock: Callable[..., Tensor], x: Tensor) -> Tensor:
        running = self._scope(linear)
        if x.shape[-1] != (width := linear.by_inputs[0].value.shape[0]):
            raise ValueError(
                f"{self.name}.{linear.name} got {x.shape[-1]} features, but this rank's share is "
                f"{width}. The layer's forward uses a size of the dense layer: take it from the "
                "tensors, or name it in the plan."
            )
        term, bias = linear.partial_product(stock, x)
        if running.masks is not None:
            running.masks.end()
        if (tokens := running_tokens(self.name, self._sliced)) is None:
            plain = add_bias(collectives.all_reduce(term, self.group), bias, [])
            y = scale_gradient(plain, self.group.nranks)
        else:
            plain = add_bias(tokens.reduce_scatter(self.name, term), bias, [self.group])
            y = tokens.among_zeros(plain)
        if paddle.is_grad_enabled():  # or else a recompute may yet give `y` a gradient
            setattr(y, _PLAIN, (plain, _state(y)))
        return y

    def _scope(self, linear: ModelLinear) -> Scope:
        if (running := current_scope()) is None or running.pair is not self:
            raise RuntimeError(
                f"{self.name}.{linear.name} holds a shard, and works only inside a call of "
                f"{self.name}."
            )
        return running


def _state(x: Tensor) -> tuple[Any, ...]:
    """What an in-place change of `x` alters."""
    return x.inplace_version, list(x.shape), x.stop_gradient
