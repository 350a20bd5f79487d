"""Where in a parallelized model the running code is, and so what it sees of weights and masks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import paddle
from paddle import Tensor
from paddle.nn import Layer

from paddle_tp._overrides import table
from paddle_tp._overrides.rows import around
from paddle_tp._paddle.autograd import custom_gradient, needs_gradient
from paddle_tp._paddle.groups import Group
from paddle_tp._paddle.modes import dtype_name, is_tensor
from paddle_tp._paddle.tensors import cast, computable, contiguous
from paddle_tp._paddle.unchecked import forward_pass
from paddle_tp._tree import leaves, map_leaves
from paddle_tp.comm import collectives
from paddle_tp.comm.groups import shard_sizes
from paddle_tp.comm.placement import Placement, pick, placement_of
from paddle_tp.plan.split import Split, describe, dotted

TIME = 1
_BY_HEAD = "paddle_tp_by_head"
Inputs = tuple[tuple[Any, ...], dict[str, Any]]
# Where each of the ops of `table.DROPOUT` takes its probability, in that order.
_PROBABILITIES = (2, 2, 3, 11, 5, 3, 5, 10, 8)


@dataclass(frozen=True)
class Tokens:
    """The ranks' slices of [batch, time, hidden] activations. None is empty, and none is whole."""

    group: Group
    batch: int
    length: int

    @property
    def sizes(self) -> list[int]:
        return shard_sizes(self.length, self.group.nranks)

    def is_slice(self, x: Tensor) -> bool:
        return x.ndim == 3 and list(x.shape[:2]) == [self.batch, self.sizes[self.group.rank]]

    def apply(self, collective: Callable[..., Tensor], x: Tensor) -> Tensor:
        """One of the collectives that split or join an axis, on time."""
        return collective(x, self.group, TIME, self.sizes)


@dataclass
class Cache:
    """What one call of a layer has made, and may use again."""

    views: dict[Any, tuple[Tensor, Tensor]] = field(default_factory=dict)  # each with its source
    inputs: dict[Any, Any] = field(default_factory=dict)  # the whole inputs of its linears
    running: bool = True  # afterwards only a recompute can come, whose graphs are its own


@dataclass(frozen=True)
class Scope:
    """Fleet's `recompute` runs a function again in the scope in which it first ran."""

    model: Any  # its `SplitModel`
    group: Group
    cache: Cache = field(default_factory=Cache)
    by_head: WeakValueDictionary[Any, Tensor] = field(default_factory=WeakValueDictionary)
    trunks: dict[Any, Any] = field(default_factory=dict)  # the running call of each list of blocks
    # The blocks that have hooks, which must see whole tokens, and whether any is on a sublayer.
    hooked: dict[str, bool] = field(default_factory=dict)
    tokens: Tokens | None = None  # if the activations here are slices
    split: Split = field(default_factory=Split)  # that of the running layer
    local: frozenset[str] = frozenset()  # the shards that are seen as they are
    mean: bool = False  # see `Split`
    late: bool = False
    between: bool = False  # after a column-parallel linear, and before the row-parallel one
    gather: Callable[[Tensor, Placement], Tensor] | None = None  # in place of `gathered`
    in_forward: bool = True  # or else in another of the model's methods
    # Only while the split is verified:
    observer: Callable[..., Any] | None = None
    dropout: bool = True


current_scope: Callable[[], Any] = forward_pass.get  # None outside a parallelized model


@contextmanager
def entered(outer: Scope, **changes: Any) -> Iterator[Scope]:
    inner = replace(outer, **changes)
    token = forward_pass.set(inner)
    try:
        yield inner
    finally:
        forward_pass.reset(token)
        if "cache" in changes:
            inner.cache.running = False
            inner.cache.views.clear()
            inner.cache.inputs.clear()


def amend(**changes: Any) -> None:
    """Change the scope until the innermost `entered` ends."""
    forward_pass.set(replace(current_scope(), **changes))


class Part:
    """A layer that is split, and verified, as one. Its `forward` takes the place of the layer's."""

    def __init__(self, name: str, layer: Layer) -> None:
        self.name, self.layer, self.reason = name, layer, ""
        self.verified = self.reached = False

    def __str__(self) -> str:
        return describe(self.name, self.layer)

    def forward(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.reached, scope = True, current_scope()
        if scope.observer is None:
            return self.run(stock, (args, kwargs))
        return scope.observer(self, partial(self.run, stock), (args, kwargs))

    def run(self, stock: Callable[..., Any], inputs: Inputs) -> Any:
        raise NotImplementedError


class Table(dict[str, Any]):
    """A layer's parameters or buffers, which running code gets as its scope needs them.

    Iterating over the items gives the tensors themselves, as `Layer.parameters` needs.
    """

    def __init__(self, items: Any = (), prefix: str = "", buffers: bool = False) -> None:
        super().__init__(items)
        self.prefix, self.buffers = prefix, buffers

    def __getitem__(self, key: str) -> Any:
        x, scope = super().__getitem__(key), current_scope()
        if x is None or scope is None:
            return x
        name = dotted(self.prefix, key)
        if self.buffers and name not in scope.split.picks:
            return x
        slot = (id(x), name in scope.local, paddle.is_grad_enabled())
        if slot in scope.cache.views:
            return scope.cache.views[slot][1]
        if (seen := _view(name, x, scope)) is not x:
            seen.is_distributed = False
            if scope.cache.running:
                scope.cache.views[slot] = x, seen
        return seen

    def values(self) -> Iterator[Any]:  # type: ignore[override]
        return (self[key] for key in self)  # as a ParameterList iterates


def _view(name: str, x: Tensor, scope: Scope) -> Tensor:
    split, ranks = scope.split, scope.group.nranks
    if (placement := shard_placement(x)) is not None:
        if name in scope.local:
            x = split.shared[name].usable(x) if name in split.shared else x
            return scale_gradient(x, 1 / ranks) if scope.mean else x
        x = (scope.gather or gathered)(x, placement)
    elif name in split.terms:
        factor = 1 / ranks if scope.mean else 1
        return custom_gradient(partial(_times, 1 / ranks), lambda g: [_times(factor, g)], [x])
    if needs_gradient(x):
        if scope.mean or scope.tokens or name in split.summed or name in split.picks:
            x = collectives.replicated(x, [scope.group], dtype_name(x))
        x = scale_gradient(x, 1 / ranks) if scope.mean else x
    return picked(x, *split.picks[name]) if name in split.picks else x


def shard_placement(x: Tensor) -> Placement | None:
    placement = placement_of(x)
    return placement if placement is not None and placement.cuts else None


def gathered(shard: Tensor, placement: Placement) -> Tensor:
    """The dense tensor, for work that all ranks repeat. One all-gather forward."""
    return custom_gradient(placement.join, lambda g: [placement.take(g).clone()], [shard])


def picked(x: Tensor, axis: int, ranges: Any) -> Tensor:
    return cast(contiguous(pick(computable(x), axis, ranges)), dtype_name(x))


def scale_gradient(x: Tensor, factor: float) -> Tensor:
    if not needs_gradient(x):
        return x
    return custom_gradient(lambda x: x, lambda gradient: [computable(gradient) * factor], [x])


def _times(factor: float, x: Tensor) -> Tensor:
    return x if factor == 1 else cast(computable(x) * factor, dtype_name(x))


# The tensors that layers pass on.


def floats_in(value: Any) -> list[Tensor]:
    """The distinct floating-point tensors in nested containers, in order."""
    return list({id(x): x for x in leaves(value, Tensor) if x.is_floating_point()}.values())


def labelled(value: Any, what: str) -> dict[str, Tensor]:
    """The tensors of a result, under labels that do not depend on which others are None."""
    items = dict(enumerate(value)) if isinstance(value, tuple | list) else value
    return {
        f"{what} {key}" + (f".{index}" if index else ""): x
        for key, item in (items if isinstance(items, dict) else {0: value}).items()
        for index, x in enumerate(leaves(item, Tensor))
    }


def substitute(value: Any, replacements: dict[int, Tensor]) -> Any:
    """`value` with other tensors, by id."""
    return map_leaves(value, Tensor, lambda x: replacements.get(id(x), x))


def memory_of(x: Tensor) -> tuple[int, ...]:
    """What a tensor shares with the detached copy that a recompute gets in its place."""
    return x.data_ptr() if 0 not in x.shape else 0, *x.shape


def mark_by_head(x: Tensor) -> Tensor:
    """Note that `x` holds only this rank's heads, as a key-value cache does."""
    setattr(x, _BY_HEAD, True)
    current_scope().by_head[memory_of(x)] = x
    return x


def is_by_head(x: Tensor) -> bool:
    return hasattr(x, _BY_HEAD) or memory_of(x) in current_scope().by_head


def call_with(
    name: str, stock: Callable[..., Any], inputs: Inputs, replacements: dict[int, Tensor]
) -> Any:
    """Call a layer with some of its input tensors replaced."""
    args, kwargs = given = substitute(inputs, replacements)
    before = floats_in(given)
    output = stock(*args, **kwargs)
    after = floats_in(given)
    if [id(replacements.get(id(x), x)) for x in floats_in(inputs)] != [id(x) for x in after]:
        raise RuntimeError(
            f"{name} changed a list or dict among its arguments that holds tensors with gradients, "
            "and the caller would not see the change. Detach them, or use paddle.no_grad()."
        )
    for x in after:  # what it has stored in a list that is its cache
        if x.ndim == 4 and not any(x is old for old in before):
            mark_by_head(x)
    return output


# What Paddle does differently inside a scope.


def apply_overrides() -> None:
    """Split tensors get their own masks. All else draws from the generator that the ranks share."""
    table.DROPOUT.replace(*(around(partial(_drop, index)) for index in _PROBABILITIES))
    table.TENSOR_DEGREE.replace(around(lambda stock, own: 1 if current_scope() else stock(own)))


def _drop(index: int, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if (scope := current_scope()) is None or len(args) <= index or not is_tensor(args[0]):
        return stock(*args, **kwargs)
    if not scope.dropout:
        return stock(*args[:index], 0.0, *args[index + 1 :], **kwargs)
    if not _is_split(args[0], scope):
        return stock(*args, **kwargs)
    with scope.model.stream.use():
        return stock(*args, **kwargs)


def _is_split(x: Tensor, scope: Scope) -> bool:
    """By its shape. Verification finds a layer in which the ranks part because that misleads."""
    shape, split = list(x.shape), scope.split
    if scope.tokens is not None and len(shape) > 1 and shape[-1] > 1:
        own = [scope.tokens.batch, scope.tokens.sizes[scope.group.rank]]
        if shape[:2] == own if len(shape) > 2 else shape[0] == own[0] * own[1]:
            return True
    if not scope.between or len(shape) < 2 or (id(x), True) in scope.cache.inputs:
        return False
    if split.heads is not None and len(shape) > 2:
        heads = split.heads[2] - split.heads[1]
        by_head = heads in shape[1:3] if len(shape) > 3 else shape[0] % heads == 0
        if by_head and (len(shape) > 3 or shape[1] == shape[2]):
            return True
    return shape[-1] in split.widths
