"""Runs a split layer: its own `forward`, around linears that hold shards."""

import functools
import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import paddle
from paddle import Tensor
from paddle.nn import Layer

from paddle_tp._paddle.autograd import needs_gradient
from paddle_tp._paddle.layers import (
    exchange_data,
    exchange_gradient,
    parameter_table,
)
from paddle_tp._undo import UndoLog
from paddle_tp.comm import collectives
from paddle_tp.comm.placement import Placement, place, unplace
from paddle_tp.nn.linear import gather_features
from paddle_tp.ops.linear import SharedInput, column_parallel_linear, partial_linear
from paddle_tp.plan.scope import (
    TIME,
    Cache,
    Inputs,
    Part,
    Scope,
    Tokens,
    amend,
    call_with,
    current_scope,
    entered,
    floats_in,
    is_by_head,
    labelled,
    mark_by_head,
    picked,
    scale_gradient,
    shard_placement,
    substitute,
)
from paddle_tp.plan.split import Role, Split, dotted

Function = Callable[..., Any]
_SLICE = "paddle_tp_slice"  # on gathered tokens: this rank's, and their `Tokens`
_BY_HEAD_NAMES = re.compile("mask|bias|alibi|pos")  # of arguments that may hold all heads
_WHOLE = Split()


class Unit(Part):
    """An attention layer, an MLP, or their like.

    Attributes:
        layers: the layer and its sublayers, by name, but for those of the units inside it.
        splits: those that may serve, the best first.
        surrounds: it holds other units, or is a block, and so takes token slices as they are.
        plain: it returns its row-parallel linear's result unchanged.
    """

    def __init__(
        self, name: str, layers: Mapping[str, Layer], splits: Sequence[Split], surrounds: bool
    ) -> None:
        super().__init__(name, layers[name])
        self.layers, self.splits, self.split = dict(layers), list(splits), splits[0]
        self.surrounds, self.plain, self.in_sliced_block = surrounds, False, False
        self.resized = UndoLog()
        self.heads_first: set[str] = set()  # its arguments of [heads, time, time]

    def parameters(self) -> dict[str, Tensor]:
        return {
            dotted(name, key): x
            for name, layer in self.layers.items()
            for key, x in parameter_table(layer).items()
            if x is not None
        }

    def use(self, split: Split) -> None:
        """Cut the parameters, and set the head counts, as `split` says."""
        if split.cuts != self.split.cuts:
            for name, x in self.parameters().items():
                if name in split.cuts or name in self.split.cuts:
                    recut(x, split.cuts.get(name))
        self._resize(split)

    @contextmanager
    def dense(self) -> Iterator[None]:
        """Inside the block it is the dense layer, and gathers its shards for each call."""
        before = self.split
        self._resize(_WHOLE)
        try:
            yield
        finally:
            self._resize(before)

    def _resize(self, split: Split) -> None:
        self.resized.undo()
        self.split = split
        for (name, attribute), value in split.attributes.items():
            self.resized.set(self.layers[name], attribute, value)

    def run(self, stock: Function, inputs: Inputs) -> Any:
        """One all-reduce each way, or on token slices an all-gather and a reduce-scatter."""
        outer, split = current_scope(), self.split
        group, tokens, tensors = outer.group, outer.tokens, floats_in(inputs)
        passes_slices = self.surrounds and split.direct and bool(split.rows)
        slices = [] if tokens is None or passes_slices else self._slices(tensors, tokens)
        heads = self._inputs_by_head(inputs, tensors)
        others = [x for x in tensors if id(x) not in heads and not is_by_head(x)]
        # A further input with a gradient may meet the split values anywhere.
        several = len(split.rows) == 1 and any(map(needs_gradient, others[1:]))
        mean = not split.direct or (several and not self.surrounds)
        late = split.late or (bool(slices) and self.plain)
        replacements = {}
        for x in tensors:
            y, factor = x, 1 / group.nranks if mean else 1.0
            if any(x is each for each in slices):
                y = tokens.apply(collectives.all_gather if mean else collectives.gather, x)
                setattr(y, _SLICE, (x, tokens))
            elif not is_by_head(x):
                if slices or (tokens and id(x) in heads):  # the block sums the ranks' gradients
                    factor /= group.nranks
                if mean or id(x) in heads:
                    y = collectives.copy(x, group)
            y = scale_gradient(y, factor) if factor != 1 else y
            if id(x) in heads:
                y = _own_heads(y, split)
            if y is not x:
                replacements[id(x)] = mark_by_head(y) if is_by_head(x) or id(x) in heads else y
        settings = {"split": split, "local": split.local, "mean": mean, "late": late}
        between = split.late and not split.roles
        kept = tokens if passes_slices else None
        with entered(outer, cache=Cache(), tokens=kept, between=between, **settings):
            output = call_with(self.name, stock, inputs, replacements)
        return self._leave(output, outer, tokens if slices else None, mean, late)

    def _slices(self, tensors: list[Tensor], tokens: Tokens) -> list[Tensor]:
        first = next((x for x in tensors if x.ndim == 3), None)
        if first is None or not tokens.is_slice(first):
            raise RuntimeError(
                f"Under sequence parallelism {self} must get this rank's slice of [batch, time, "
                f"hidden], but got the shapes {[list(x.shape) for x in tensors]}."
            )
        return [x for x in tensors if x.shape == first.shape]

    def _inputs_by_head(self, inputs: Inputs, tensors: list[Tensor]) -> set[int]:
        """The ids of masks and biases that hold all of the dense layer's heads."""
        if self.split.heads is None or len(tensors) < 2:
            return set()
        heads, batch = self.split.heads[0], [*tensors[0].shape, 1][0]
        found = set()
        names = _argument_names(type(self.layer).forward)
        for name, x in (*zip(names, inputs[0], strict=False), *inputs[1].items()):
            if isinstance(x, Tensor) and x.ndim in (3, 4) and _BY_HEAD_NAMES.search(name):
                if x.ndim == 3 and x.shape[0] == heads != batch and "mask" not in name:
                    self.heads_first.add(name)  # which a batch of as many rows could not tell
                counts = [heads * batch] + [heads] * (name in self.heads_first)
                fits = x.shape[1] == heads if x.ndim == 4 else x.shape[0] in counts
                if fits and x.is_floating_point() and not is_by_head(x):
                    found.add(id(x))
        return found

    def _leave(self, output: Any, scope: Scope, tokens: Any, mean: bool, late: bool) -> Any:
        if not (results := floats_in(output)):
            if late or tokens:
                raise TypeError(f"{self} must return its hidden states, got {type(output)}.")
            return output
        y, ranks, replacements = results[0], scope.group.nranks, {}
        for label, x in labelled(output, "output").items() if self.split.heads else ():
            if x is not y and (x.ndim == 4 or label in self.split.by_head):
                replacements[id(x)] = mark_by_head(scale_gradient(x, ranks) if mean else x)
        if tokens and (y.ndim != 3 or list(y.shape[:2]) != [tokens.batch, tokens.length]):
            raise RuntimeError(
                f"Under sequence parallelism {self} must return [{tokens.batch}, {tokens.length}, "
                f"hidden], got {list(y.shape)}."
            )
        if late:
            replacements[id(y)] = _summed(y, scope, tokens, mean)
        elif tokens:
            replacements[id(y)] = tokens.apply(collectives.split, y)
        return substitute(output, replacements)

    def linear(self, name: str, stock: Function, *args: Any, **kwargs: Any) -> Any:
        """The `forward` of one of its linears."""
        if (role := self.split.roles.get(name)) is None:
            return stock(*args, **kwargs)
        scope, layer = current_scope(), self.layers[name]
        x, *rest = args or kwargs.values()
        plain = not rest and is_plain_linear(layer)

        def call(x: Tensor) -> Tensor:
            return stock(x, *args[1:], **kwargs) if args else stock(x)

        if role.whole:
            if scope.split is not self.split:
                return call(x)  # from outside the unit, with the gathered weight
            with entered(scope, local=frozenset(self.split.cuts)):
                return _alone(layer if plain else None, call, x, role)
        if scope.split is not self.split:
            raise RuntimeError(
                f"parallelize has split {name}, which works only inside a call of {self}."
            )
        if role.by_outputs:
            amend(between=True)
            return self._column(name if plain else None, call, x, role)
        width = role.placement.shape[0]
        if x.shape[-1] != width:
            raise ValueError(
                f"{name} got {x.shape[-1]} features, but this rank's share is {width}. The "
                "layer's forward uses a size of the dense layer."
            )
        term = partial_linear(x, layer.weight, layer.bias) if plain else call(x)
        amend(between=False)
        return term if scope.late else _summed(term, scope, scope.tokens, scope.mean)

    def _column(self, name: str | None, call: Function, x: Tensor, role: Role) -> Tensor:
        scope = current_scope()
        inputs, key = scope.cache.inputs, (role.siblings, id(x), paddle.is_grad_enabled())
        inputs[id(x), True] = x  # it is whole, and dropout must know
        if scope.mean:
            return call(x)
        if key not in inputs:
            names = [each for each in role.siblings if is_plain_linear(self.layers[each])]
            operands = [(self.layers[each].weight, self.layers[each].bias) for each in names]
            own, tokens = getattr(x, _SLICE, (x, scope.tokens))
            if scope.tokens is not None:
                self._slices([x], scope.tokens)
            joined = None if own is x else x
            shared = SharedInput(own, operands, scope.group, TIME, tokens and tokens.sizes, joined)
            inputs[key], inputs[id(shared.whole), True] = (names, shared), shared.whole
        names, shared = inputs[key]
        return shared.linear(names.index(name)) if name in names else call(shared.whole)


def _alone(linear: Layer | None, call: Function, x: Tensor, role: Role) -> Tensor:
    """A linear with whole inputs and outputs. `call` runs one that is more than its product."""
    (cut,) = role.placement.cuts
    if not role.by_outputs:
        x = collectives.split(x, cut.group, -1, cut.sizes)
        term = call(x) if linear is None else partial_linear(x, linear.weight, linear.bias)
        return collectives.all_reduce(term, cut.group)
    if linear is None:
        return gather_features(call(collectives.copy(x, cut.group)), cut)
    return gather_features(column_parallel_linear(x, linear.weight, linear.bias, cut.group), cut)


def _summed(term: Tensor, scope: Scope, tokens: Tokens | None, mean: bool) -> Tensor:
    term = scale_gradient(term, scope.group.nranks) if mean else term
    if tokens is None:
        return collectives.all_reduce(term, scope.group)
    return tokens.apply(collectives.reduce_scatter, term)


def _own_heads(x: Tensor, split: Any) -> Tensor:
    """Of [batch, heads, ...], or of [batch * heads, ...]."""
    heads, *bounds = split.heads
    own = picked(x.reshape([-1, heads, *x.shape[-2:]]), 1, [bounds])
    return own if x.ndim == 4 else own.flatten(0, 1)


@functools.cache
def _argument_names(forward: Function) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:]


def is_plain_linear(layer: Layer) -> bool:
    forward = type(layer).forward
    return forward is paddle.nn.Linear.forward and forward.__module__.startswith("paddle.")


@paddle.no_grad()
def recut(x: Tensor, placement: Placement | None) -> None:
    """Make a parameter, and its gradient, the shard at `placement`, or with None the whole."""
    if (before := shard_placement(x)) == placement:
        return

    def moved(value: Tensor) -> Tensor:
        value = value.detach() if before is None else before.join(value.detach())
        return value if placement is None else placement.take(value).clone()

    gradient = None if x.stop_gradient else exchange_gradient(x, None)
    exchange_data(x, moved(x))
    if gradient is not None:
        exchange_gradient(x, moved(gradient))
    unplace(x)
    if placement is not None:
        place(x, placement)
