"""A parallelized model: its units and blocks, and the wrappers through which calls enter them."""

import functools
import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from types import MethodType
from typing import Any

from paddle.nn import Layer

from paddle_tp._paddle.layers import (
    BUFFER_TABLE,
    PARAMETER_TABLE,
    buffer_table,
    children_of,
    forward_hooks,
    parameter_table,
)
from paddle_tp._paddle.modes import entry_point, in_static_graph
from paddle_tp._undo import UndoLog
from paddle_tp.comm.agreement import Agreement, share_objects
from paddle_tp.comm.groups import tensor_parallel_group
from paddle_tp.comm.random_streams import Stream
from paddle_tp.comm.unchecked import is_unchecked
from paddle_tp.plan.methods import methods_that_read, with_dense_weights
from paddle_tp.plan.scope import (
    Cache,
    Scope,
    Table,
    current_scope,
    entered,
    shard_placement,
)
from paddle_tp.plan.sequence import Block, Blocks
from paddle_tp.plan.shard import Unit
from paddle_tp.plan.split import dotted, is_inside

Function = Callable[..., Any]
RECORD = "paddle_tp_parallelized"  # the model's attribute that holds its `SplitModel`
_WRAPPERS = "paddle_tp_wrappers"


class SplitModel:
    """All that `parallelize` has done to one model. A deep copy of the model gets its own.

    Attributes:
        verifier: while some layer has not been verified, what does so on a real call.
    """

    def __init__(
        self, layer: Layer, units: Sequence[Unit], lists: Sequence[Blocks], stream: Stream
    ) -> None:
        self.layer, self.units, self.lists, self.stream = layer, list(units), list(lists), stream
        self.log = UndoLog()
        self.verifier: Any = None
        self.notes: list[str] = []  # for the report
        self.has_warned = False

    @property
    def blocks(self) -> list[Block]:
        return [block for each in self.lists for block in each.blocks]

    @property
    def parts(self) -> list[Unit | Block]:
        return [*self.units, *self.blocks]

    def install(self) -> None:
        """No Layer or Parameter is replaced by another."""
        layers = dict(self.layer.named_sublayers(include_self=True))
        self.log.set(self.layer, RECORD, self)
        self.log.on_undo(_remove_tables, self.layer)
        for name, layer in layers.items():
            vars(layer)[PARAMETER_TABLE] = Table(parameter_table(layer).items(), name)
        shards = {name.rpartition(".")[2] for unit in self.units for name in unit.split.cuts}
        holders = set()
        for unit in self.units:
            self.log.on_undo(unit.resized.undo)
            for name in {name.rpartition(".")[0] for each in unit.splits for name in each.picks}:
                vars(layers[name])[BUFFER_TABLE] = Table(
                    buffer_table(layers[name]).items(), name, True
                )
            for name in dict.fromkeys(name for each in unit.splits for name in each.roles):
                self._wrap(layers[name], functools.partial(unit.linear, name))
            self._wrap(unit.layer, unit.forward)
            parts = unit.name.split(".")
            holders |= {".".join(parts[:depth]) for depth in range(len(parts))}
            unit.use(unit.split)
        for blocks in self.lists:
            for block in blocks.blocks:
                self._wrap(block.layer, block.forward)
            self._wrap(blocks.layer, blocks.forward)
        inner = {name for unit in self.units for name in unit.layers}
        for name in filter((holders | inner).__contains__, layers):
            cls: Any = type(layer := layers[name])
            if (
                name in holders
                and _WRAPPERS not in vars(layer)
                and cls.forward is not Layer.forward
            ):
                self._wrap(layer, _unchanged)
            for method, assigns in methods_that_read(cls, frozenset(shards)):
                self._wrap(layer, functools.partial(with_dense_weights, assigns), method)

    def _wrap(self, layer: Layer, around: Function, name: str = "forward") -> None:
        """Make a method call `around(stock, *args, **kwargs)`.

        Unlike a pair of hooks this can clean up after an error, and it leaves the user's own hooks
        outside, where they see the layer's true inputs and outputs.
        """
        wrappers = vars(layer).setdefault(_WRAPPERS, [])
        method = MethodType(_method(len(wrappers), getattr(type(layer), name), name), layer)
        self.log.on_undo(_unwrap, layer, name, len(wrappers), method)
        wrappers.append((self, around, vars(layer).get(name)))
        vars(layer)[name] = method

    def scope(self, **settings: Any) -> Any:
        group = tensor_parallel_group()
        if group is None:
            raise RuntimeError("A parallelized model runs only on the ranks that split it.")
        return entered(Scope(self, group, **settings), cache=Cache())

    def enter(self, layer: Layer, run: Function, args: Any, kwargs: Any) -> Any:
        """A call from outside, of the model or of any of its layers."""
        if any(unit.layer is layer and unit.in_sliced_block for unit in self.units):
            raise RuntimeError(
                f"This {type(layer).__name__} was used outside its block. Under sequence "
                "parallelism, call the model as a whole, and recompute only through fleet's."
            )
        self._check()
        if self.verifier is not None:
            self.verifier.before_call(layer, (args, kwargs))
        with self.scope(hooked=self._hooked()):
            output = run(*args, **kwargs)
        if self.verifier is not None:
            self.verifier.after_call(layer, (args, kwargs))
        return output

    def _hooked(self) -> dict[str, bool]:
        """For `Scope.hooked`. One small exchange, since a hook may be on one rank only."""
        if not self.lists:
            return {}
        own, group = [], tensor_parallel_group()
        for block in self.blocks:
            if found := [layer for layer in _walk(block.layer) if _has_users_hook(layer)]:
                own.append((block.name, found != [block.layer]))
        with Agreement(group, "a parallelized model", skippable=True) as agreement:
            agreement.tell(len(own))
        if any(count for (count,) in agreement.told) and not is_unchecked():
            own = [tuple(pair) for each in share_objects(own, group) for pair in each]
        return dict(sorted(own))

    def _check(self) -> None:
        """Other code may have changed the model since its last call."""
        present = set()
        for layer in _walk(self.layer):
            present.add(id(layer))
            if type(table := parameter_table(layer)) is not Table:
                vars(layer)[PARAMETER_TABLE] = Table(table.items(), "?")
        for unit in self.units:
            if (not unit.split.roles and not unit.split.local) or id(unit.layer) not in present:
                continue  # it is right with any weights, or gone
            parameters = unit.parameters()
            changed = [
                name
                for name in unit.split.roles
                for parent, _, key in [name.rpartition(".")]
                if parent in unit.layers
                and children_of(unit.layers[parent]).get(key) is not unit.layers[name]
            ]
            changed += [
                name
                for name, placement in unit.split.cuts.items()
                if (x := parameters.get(name)) is None
                or shard_placement(x) is None
                or x.shape != placement.shape
            ]
            if changed:
                raise RuntimeError(
                    f"{changed[0]} was replaced or reshaped after parallelize, which cannot tell "
                    "what part of it this rank holds. Add LoRA and the like before parallelize."
                )

    def parts_inside(self, layer: Layer) -> list[Any]:
        """The units and blocks that a call of `layer` may reach."""
        name = next((n for n, x in self.layer.named_sublayers(include_self=True) if x is layer), "")
        return [part for part in self.parts if is_inside(part.name, name)]

    def mark_sliced_units(self) -> None:
        sliced = {block.name for block in self.blocks if block.sliced}
        for unit in self.units:
            parts = unit.name.split(".")
            unit.in_sliced_block = any(dotted(*parts[:n]) in sliced for n in range(len(parts)))


def _walk(layer: Layer) -> Iterator[Layer]:
    """`sublayers`, at a fraction of its cost."""
    seen, stack = set(), [layer]
    while stack:
        if (layer := stack.pop()) is not None and id(layer) not in seen:
            seen.add(id(layer))
            stack += children_of(layer).values()
            yield layer


def _has_users_hook(layer: Layer) -> bool:
    modules = (getattr(hook, "__module__", "") or "" for hook in forward_hooks(layer).values())
    return any(module.partition(".")[0] not in ("paddle", "paddle_tp") for module in modules)


def _unchanged(stock: Function, *args: Any, **kwargs: Any) -> Any:
    return stock(*args, **kwargs)


@functools.cache
def _method(index: int, original: Function, name: str) -> Function:
    """A method that finds all of its state on the layer, and so serves a deep copy too."""

    @entry_point
    def method(self: Layer, *args: Any, **kwargs: Any) -> Any:
        model, around, own = vars(self)[_WRAPPERS][index]
        stock = own or MethodType(getattr(type(self), name), self)
        if around is None:
            return stock(*args, **kwargs)
        if in_static_graph():
            raise NotImplementedError(
                "A parallelized model runs eagerly. Export paddle_tp.nn.to_dense(model) instead."
            )
        inside = (scope := current_scope()) is not None and scope.model is model
        if name != "forward":
            return stock(*args, **kwargs) if inside else around(model, stock, args, kwargs)
        if inside and scope.in_forward:
            return around(stock, *args, **kwargs)
        return model.enter(self, functools.partial(around, stock), args, kwargs)

    vars(method)["__signature__"] = inspect.signature(original)  # trainers read it
    method.__name__ = name
    return method


def _unwrap(layer: Layer, name: str, index: int, method: MethodType) -> None:
    wrappers = vars(layer)[_WRAPPERS]
    own = wrappers[index][2]
    wrappers[index] = (None, None, own)
    if vars(layer).get(name) != method:  # a later wrapper, such as `patch`'s, still calls it
        return
    del vars(layer)[name]
    vars(layer).update({} if own is None else {name: own})
    if index == len(wrappers) - 1:
        wrappers.pop()
    if not wrappers:
        del vars(layer)[_WRAPPERS]


def _remove_tables(model: Layer) -> None:
    for layer in _walk(model):
        for name in (PARAMETER_TABLE, BUFFER_TABLE):
            vars(layer)[name] = OrderedDict(vars(layer)[name].items())
