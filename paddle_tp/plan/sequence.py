"""Sequence parallelism: in a model's blocks, each rank works on its own slice of the tokens."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

from paddle import Tensor
from paddle.nn import Layer

from paddle_tp._paddle.autograd import needs_gradient
from paddle_tp.comm import collectives
from paddle_tp.plan.scope import (
    Cache,
    Inputs,
    Part,
    Tokens,
    call_with,
    current_scope,
    entered,
    floats_in,
    is_by_head,
    memory_of,
    substitute,
)
from paddle_tp.plan.split import describe

Function = Callable[..., Any]
_WAY_OUT = "Pass parallelize an example that takes this path, or turn sequence_parallel off."


@dataclass
class Trunk:
    """One call of the layer that runs a list of blocks."""

    tokens: Tokens | None = None
    running: bool = True  # afterwards only a recompute can come
    pending: Any = None  # the state of the slice that the next block must get
    slices: WeakValueDictionary[int, Tensor] = field(default_factory=WeakValueDictionary)


class Block(Part):
    """One of a list's blocks. Unless it is `sliced`, it gets whole tokens, for `reason`."""

    def __init__(self, name: str, layer: Layer, blocks: "Blocks", following: str | None) -> None:
        super().__init__(name, layer)
        self.blocks, self.following, self.sliced = blocks, following, True

    def run(self, stock: Function, inputs: Inputs) -> Any:
        outer, tensors = current_scope(), floats_in(inputs)
        trunk = None if self.blocks.joined else outer.trunks.get(self.blocks)
        if not self.blocks.joined and trunk is None:
            raise RuntimeError(
                f"{self.name} was used outside its list of blocks. Under sequence parallelism, "
                "call the model as a whole, and recompute only through fleet's recompute."
            )
        hidden = next((x for x in tensors if x.ndim == 3), None)
        tokens, is_slice = self._tokens(hidden, trunk)
        if hidden is None or tokens is None:
            return stock(*inputs[0], **inputs[1])
        sliced, replacements = self.sliced and not outer.hooked.get(self.name), {}
        sliced = sliced and self.can_slice(tensors, hidden, tokens)
        if sliced != is_slice:
            replacements[id(hidden)] = _converted(hidden, tokens, sliced)
        for x in tensors if sliced else ():  # it meets only this rank's tokens
            if x is not hidden and needs_gradient(x) and not is_by_head(x):
                replacements[id(x)] = collectives.copy(x, outer.group)
        with entered(outer, tokens=tokens if sliced else None, cache=Cache()):
            output = call_with(self.name, stock, inputs, replacements)
        y, *others = floats_in(output)
        if sliced and (not tokens.is_slice(y) or any(_has_own_tokens(x, y) for x in others)):
            raise RuntimeError(
                f"Under sequence parallelism {self} must return one slice of the hidden states, "
                f"but gave the shapes {[list(x.shape) for x in (y, *others)]}. {_WAY_OUT}"
            )
        fits = sliced or list(y.shape[:-1]) == [tokens.batch, tokens.length]
        unseen = self.following is not None and not {self.name, self.following} & set(outer.hooked)
        hands_on = trunk is not None and trunk.tokens == tokens and unseen and fits
        result = y if hands_on == sliced else _converted(y, tokens, hands_on)
        if trunk is not None and trunk.running:
            trunk.pending = _state(result) if hands_on else None
            if hands_on:
                trunk.slices[id(result)] = result
        return substitute(output, {id(y): result})

    def _tokens(self, hidden: Tensor | None, trunk: Trunk | None) -> tuple[Tokens | None, bool]:
        """None if there are too few to slice. Also whether `hidden` is a slice already."""
        known = trunk and trunk.tokens
        is_slice = bool(known and hidden is not None and known.is_slice(hidden))
        if trunk and trunk.running and trunk.pending != (_state(hidden) if is_slice else None):
            raise RuntimeError(
                f"Under sequence parallelism {self} must get the previous block's result as it "
                f"is, but the code between the blocks has changed it. {_WAY_OUT}"
            )
        if is_slice or hidden is None:
            return known or None, is_slice
        group, (batch, length, _) = current_scope().group, hidden.shape
        tokens = Tokens(group, batch, length) if length > group.nranks and batch else None
        if trunk is not None and trunk.tokens is None:
            trunk.tokens = tokens
        return tokens, False

    @staticmethod
    def can_slice(tensors: list[Tensor], hidden: Tensor, tokens: Tokens) -> bool:
        """Slices are known by their shape, so no whole input may have it, on any rank."""
        return not any(
            x.ndim == 3 and x.shape[0] == tokens.batch and x.shape[1] in tokens.sizes
            for x in tensors
            if x is not hidden
        )


class Blocks:
    """A list of blocks, which hand slices from one to the next.

    The hidden states are whole again after the last, before the model's code can pick a position.
    If that code works on them between the blocks, they are `joined` after each.
    """

    def __init__(self, name: str, layer: Layer, blocks: Mapping[str, Layer]) -> None:
        self.name, self.layer = name, layer
        self.joined, self.reason = False, ""
        self.blocks = [
            Block(name, blocks[name], self, following)
            for name, following in itertools.pairwise([*blocks, None])
            if name is not None
        ]

    def forward(self, stock: Function, *args: Any, **kwargs: Any) -> Any:
        trunk, scope = Trunk(), current_scope()
        try:
            with entered(scope, trunks={**scope.trunks, self: trunk}):
                output = stock(*args, **kwargs)
        finally:
            trunk.running = False
        if trunk.pending is not None:
            raise RuntimeError(
                f"Under sequence parallelism {describe(self.name, self.layer)} must run its last "
                f"block last, since that is where the slices are joined. {_WAY_OUT}"
            )
        collected = [x for x in floats_in(output) if id(x) in trunk.slices]
        return substitute(output, {id(x): _converted(x, trunk.tokens, False) for x in collected})


def _converted(x: Tensor, tokens: Any, to_slice: bool) -> Tensor:
    return tokens.apply(collectives.split if to_slice else collectives.gather, x)


def _state(x: Any) -> tuple[int, ...]:
    return *memory_of(x), x.inplace_version


def _has_own_tokens(x: Tensor, hidden: Tensor) -> bool:
    batch, size, _ = hidden.shape
    return list(x.shape[:-1]) in ([batch, size], [batch * size]) and not is_by_head(x)
