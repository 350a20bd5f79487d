"""How an optimizer's parameters lie on the ranks, and their splits and loads since its steps."""

import functools
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import paddle
from paddle import Tensor
from paddle.nn import Layer
from paddle.optimizer import Optimizer

from paddle_tp._overrides.rows import Stock
from paddle_tp._paddle import optimizers
from paddle_tp._paddle.groups import Group
from paddle_tp._paddle.layers import exchange_data
from paddle_tp._paddle.modes import dtype_name, has_data
from paddle_tp._paddle.optimizers import MASTER, innermost, parameters_of, slots_of
from paddle_tp._paddle.tensors import cast
from paddle_tp._paddle.wrappers import is_pipe
from paddle_tp.comm.groups import stage_group, tensor_parallel_group
from paddle_tp.comm.placement import Placement, groups_of, placement_of

_RECORD = "paddle_tp_record"  # on a plain optimizer
LOADS = "paddle_tp_loads"  # on a parameter: how often a loader has set it
VOUCH = "If it is right on shards as it stands, set its attribute supports_shards = True."

_watched: "weakref.WeakSet[Layer]" = weakref.WeakSet()  # a parameter does not know its model


def watch(model: Layer) -> None:
    """Make known that the ranks share this model: as tensor-parallel ranks, or as its stages.

    That also covers an optimizer that holds none of its shards, and parameters that come later.
    """
    _watched.add(model)


@dataclass(frozen=True)
class Spread:
    """How some parameters lie on the ranks. All ranks that share them find the same."""

    parameters: Sequence[Tensor]
    shards: Sequence[Tensor]
    model: Layer | None  # the watched one to which they belong

    @classmethod
    def of(cls, parameters: Sequence[Tensor]) -> "Spread":
        ids = {id(p) for p in parameters}
        models = (m for m in list(_watched) if any(id(p) in ids for p in m.parameters()))
        outermost = max(models, key=is_pipe, default=None)
        return cls(parameters, [p for p in parameters if groups_of(p)], outermost)

    @functools.cached_property
    def own_shards(self) -> list[Tensor]:
        """A model that only other libraries have divided is theirs to check."""
        return [p for p in self.shards if placement_of(p)]

    @functools.cached_property
    def stages(self) -> Group | None:
        return stage_group() if self.model is not None and is_pipe(self.model) else None

    @functools.cached_property
    def groups(self) -> list[Group]:
        groups = [group for p in self.shards for group in groups_of(p)]
        if self.model is not None and not is_pipe(self.model):
            groups.append(tensor_parallel_group())
        return list({group.id: group for group in groups if group is not None}.values())

    @functools.cached_property
    def tensor(self) -> Group | None:
        """Fleet's tensor group, unless a part of it may be training this model by itself."""
        whole = tensor_parallel_group()
        spanned = (
            self.stages
            or len(self.groups) > 1
            or any(g.ranks == getattr(whole, "ranks", ()) for g in self.groups)
        )
        return whole if spanned else None


@dataclass
class Record:
    """What we know of one plain optimizer."""

    fleet: bool = False  # whether fleet's hybrid optimizer wraps it
    sharding: Any = None  # the wrapper that divides its state among replicas
    originals: dict[str, Tensor] = field(default_factory=dict)  # by name, before that wrapper
    stamps: dict[str, tuple[Placement | None, int]] = field(default_factory=dict)
    spread: Spread | None = None
    reduces: bool = False  # whether its update needs whole tensors
    to_compare: int | None = None  # updates, of which a step makes one for each group
    comparisons: dict[int, Any] = field(default_factory=dict)  # those of `drift`, by group

    def original(self, given: Tensor) -> Tensor:
        return self.originals.get(given.name, given)

    def stamp(self, given: Tensor) -> tuple[Placement | None, int]:
        return placement_of(original := self.original(given)), getattr(original, LOADS, 0)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Record":
        return Record()  # it holds process groups


def record_of(optimizer: Any) -> Record:
    return vars(optimizer).get(_RECORD) or vars(optimizer).setdefault(_RECORD, Record())


def note_wrapper(build: Stock, wrapper: Any, *args: Any, **kwargs: Any) -> None:
    wrapped = [innermost(x) for x in (*args, *kwargs.values())]
    for optimizer in (x for x in wrapped if isinstance(x, Optimizer)):
        record = record_of(optimizer)
        record.spread = None
        if any(kind.__name__ == "HybridParallelOptimizer" for kind in type(wrapper).__mro__):
            record.fleet = True
        elif record.sharding is None:
            record.sharding = wrapper
            record.originals = {p.name: p for p in parameters_of(optimizer)}
    build(wrapper, *args, **kwargs)


@paddle.no_grad()
def catch_up(optimizer: Optimizer, *, masters: bool = True) -> None:
    """Bring a plain optimizer's state up to date with its parameters' splits and loads.

    Without `masters`, the master weights were loaded along with the parameters.
    """
    record = record_of(optimizer)
    for given in parameters_of(optimizer):
        placement, loads = stamp = record.stamp(given)
        seen = record.stamps.get(given.name, (None, 0))
        if placement is not seen[0] and placement and placement_of(given):
            _cut_state(optimizer, given, placement)
        master = slots_of(optimizer, given).get(MASTER)
        if masters and loads != seen[1] and master is not None:
            if not has_data(given):  # fleet fills its slices in the step
                continue
            # An entry that rounds to the loaded value may have been loaded too, with more digits.
            loaded, wide = cast(given.detach(), "float32"), master.to(given.place)
            agrees = cast(cast(wide, dtype_name(given)), "float32") == loaded
            master.set_value(paddle.where(agrees, wide, loaded))
        if hasattr(original := record.original(given), "is_firstly_shared"):
            given.is_firstly_shared = original.is_firstly_shared  # fleet's slices lose that mark
        if given.name not in record.stamps or placement is not seen[0]:
            record.spread = None
        record.stamps[given.name] = stamp


def _cut_state(optimizer: Optimizer, parameter: Tensor, placement: Placement) -> None:
    """Shrink what the optimizer has kept from before the split."""
    dense = list(placement.dense_shape)

    def is_dense(x: Any) -> bool:
        return dense != placement.shape and list(getattr(x, "shape", ()))[-len(dense) :] == dense

    def cut(x: Tensor) -> Tensor:
        return placement.behind(x.shape[: -len(dense)]).take(x.detach()).clone()

    for kind, slot in slots_of(optimizer, parameter).items():
        if is_dense(slot) and not optimizers.is_counter(kind, slot):
            exchange_data(slot, cut(slot))
    for waiting, key in optimizers.pending_slots(optimizer, parameter):
        if is_dense(waiting[key]) and "_pow_acc" not in key:
            waiting[key] = cut(paddle.to_tensor(waiting[key]))


def first_shard(parameters: Iterable[Any]) -> str | None:
    """The name of one of paddle_tp's, if there is any."""
    return next((name_of(p) for p in parameters if (own := placement_of(p)) and own.cuts), None)


def name_of(parameter: Tensor) -> str:
    """For errors: its dotted name in the outermost watched model, or else Paddle's."""
    names = (name for m in list(_watched) for name, p in m.named_parameters() if p is parameter)
    return max(names, key=len, default=parameter.name)
