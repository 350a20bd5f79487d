"""Paddle's own optimizers, clips and scaler, made to give the dense model's result on shards.

Whatever reduces over a parameter or its gradient gets the whole of it, or is refused. Parameters
that are not spread over ranks take Paddle's own path.
"""

import functools
import re
import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import paddle
from paddle import Tensor
from paddle.nn import ClipGradByValue, Layer
from paddle.optimizer import Optimizer

from paddle_tp._overrides import table
from paddle_tp._overrides.rows import around
from paddle_tp._paddle import optimizers
from paddle_tp._paddle.groups import Group
from paddle_tp._paddle.layers import exchange_data
from paddle_tp._paddle.modes import dtype_name, has_data, in_static_graph
from paddle_tp._paddle.names import MissingNameError
from paddle_tp._paddle.optimizers import MASTER, innermost, parameters_of, slots_of
from paddle_tp._paddle.tensors import HALVES, cast, to_host
from paddle_tp._paddle.wrappers import is_pipe, stage_count
from paddle_tp._undo import UndoLog, swapped
from paddle_tp.comm import transport
from paddle_tp.comm.agreement import Agreement
from paddle_tp.comm.groups import stage_group, tensor_parallel_group
from paddle_tp.comm.placement import Placement, placement_of
from paddle_tp.comm.unchecked import is_unchecked
from paddle_tp.state import clipping, drift
from paddle_tp.state.norms import groups_of, replica_groups

_Stock: TypeAlias = Callable[..., Any]
_RECORD = "paddle_tp_record"  # on a plain optimizer
_LOADS = "paddle_tp_loads"  # on a parameter: how often a loader has set it
_DRIFT = "paddle_tp_drift"  # on a pipeline: an error that waits for its Runner's next step
# By name, since most of these are other libraries'. Lamb and Lars are not among the first.
_ELEMENTWISE = {
    *("Adadelta", "Adagrad", "Adam", "Adamax", "AdamW", "ASGD", "Momentum", "NAdam", "RAdam"),
    *("RMSProp", "Rprop", "SGD", "LookAhead", "ModelAverage"),
    *("AdamW_16Bit", "AdamWCustom", "AdamWDL"),
}
_OPAQUE = {"LBFGS", "Muon"}
_VOUCH = "If it is right on shards as it stands, set its attribute supports_shards = True."

_watched: "weakref.WeakSet[Layer]" = weakref.WeakSet()  # a parameter does not know its model
_stepping: ContextVar["_Spread | None"] = ContextVar("paddle_tp_stepping", default=None)


def install(*, on_every_rank: bool = False) -> None:
    """Apply the rows. `on_every_rank` promises that all pipeline stages do."""
    clips = [_clip_globally, _clip_each, _refuse_static_clip, _refuse_static_clip]
    actions = [
        _follow_steps,
        lambda: table.CLIPS.replace(*map(around, clips)),
        lambda: table.OPTIMIZER_WRAPPERS.replace(around(_note_wrapper)),
        lambda: table.PARAMETER_UTILITIES.change(_rebind_utilities),
        lambda: table.SCALER.replace(around(_unscale)),
    ]
    if on_every_rank:
        actions.append(lambda: table.PIPELINE_STAGES.replace(around(_watch_pipeline)))
    for action in actions:
        try:
            action()
        except MissingNameError as error:
            warnings.warn(str(error), RuntimeWarning, stacklevel=1)


def watch(model: Layer) -> None:
    """Make known that the ranks share this model: as tensor-parallel ranks, or as its stages.

    That also covers an optimizer that holds none of its shards, and parameters that come later.
    """
    _watched.add(model)


def raise_drift(model: Layer) -> None:
    """Raise what this stage's last step has found. A Runner does, where all ranks hear of it."""
    if message := vars(model).pop(_DRIFT, None):
        raise ValueError(message)


def note_load(parameter: Tensor, undo: ExitStack) -> None:
    """Have any master weight follow the parameter, before its optimizer next uses it."""
    if dtype_name(parameter) in HALVES:
        _follow_steps()
        undo.callback(setattr, parameter, _LOADS, loads := getattr(parameter, _LOADS, 0))
        setattr(parameter, _LOADS, loads + 1)


@paddle.no_grad()
def catch_up(optimizer: Optimizer, *, masters: bool = True) -> None:
    """Bring a plain optimizer's state up to date with its parameters' splits and loads.

    Without `masters`, the master weights were loaded along with the parameters.
    """
    record = _record_of(optimizer)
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


@dataclass(frozen=True)
class _Spread:
    """How some parameters lie on the ranks. All ranks that share them find the same."""

    parameters: Sequence[Tensor]
    shards: Sequence[Tensor]
    model: Layer | None  # the watched one to which they belong

    @classmethod
    def of(cls, parameters: Sequence[Tensor]) -> "_Spread":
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
class _Record:
    """What we know of one plain optimizer."""

    fleet: bool = False  # whether fleet's hybrid optimizer wraps it
    sharding: Any = None  # the wrapper that divides its state among replicas
    originals: dict[str, Tensor] = field(default_factory=dict)  # by name, before that wrapper
    stamps: dict[str, tuple[Placement | None, int]] = field(default_factory=dict)
    spread: _Spread | None = None
    reduces: bool = False  # whether its update needs whole tensors
    to_compare: int | None = None  # updates, of which a step makes one for each group
    comparisons: dict[int, drift.Comparison] = field(default_factory=dict)

    def original(self, given: Tensor) -> Tensor:
        return self.originals.get(given.name, given)

    def stamp(self, given: Tensor) -> tuple[Placement | None, int]:
        return placement_of(original := self.original(given)), getattr(original, _LOADS, 0)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Record":
        return _Record()  # it holds process groups


def _record_of(optimizer: Any) -> _Record:
    return vars(optimizer).get(_RECORD) or vars(optimizer).setdefault(_RECORD, _Record())


def _spread_of(optimizer: Optimizer, in_use: Iterable[Tensor] = ()) -> _Spread:
    """That of all its parameters, also of those that sharding gives to other ranks.

    It is worked out again only if one of those `in_use` is new, or has been split.
    """
    record = _record_of(optimizer)
    if any(record.stamps.get(p.name) != record.stamp(p) for p in in_use):
        catch_up(optimizer)
    if record.spread is None:
        spread = _Spread.of(list(record.originals.values()) or parameters_of(optimizer))
        for clip in optimizers.clips_of(optimizer):
            _check_clip(clip, spread, record)
        record.reduces = bool(spread.own_shards) and _reduces(optimizer, spread, record)
        record.spread = spread
    return record.spread


def _follow_steps() -> None:
    table.OPTIMIZER_STEP.replace(around(_step))
    table.OWN_STEPS.change(_wrap_own_steps)


def _step(
    stock: _Stock,
    optimizer: Optimizer,
    loss: Any,
    startup_program: Any,
    params_grads: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """In place of `_apply_optimize`, which clips and updates one group of parameters."""
    with ExitStack() as stack:
        if not in_static_graph():
            record = _record_of(optimizer)
            spread = _spread_of(optimizer, (p for p, _ in _pairs(params_grads)))
            stack.callback(_stepping.reset, _stepping.set(spread))
            guards: dict[str, Any] = (
                {"_append_optimize_op": _update_whole} if record.reduces else {}
            )
            if (spread.own_shards or spread.model is not None) and _is_early(optimizer, record):
                guards["_create_optimization_pass"] = _compare_first
            for name, guard in guards.items():
                method = functools.partial(guard, getattr(optimizer, name), optimizer)
                stack.enter_context(swapped(optimizer, **{name: method}))
        return stock(optimizer, loss, startup_program, params_grads, *args, **kwargs)


def _pairs(params_grads: Any) -> clipping.Pairs:
    return params_grads["params"] if isinstance(params_grads, dict) else params_grads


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


# Optimizers that are not elementwise.


def _owner(value: Any, method: str) -> type:
    return next(kind for kind in type(value).__mro__ if method in vars(kind))


def _reduces(optimizer: Optimizer, spread: _Spread, record: _Record) -> bool:
    """Any update is taken to reduce, unless it is known not to."""
    if getattr(optimizer, "supports_shards", False):
        return False
    if _owner(optimizer, "_append_optimize_op").__name__ in _ELEMENTWISE:
        return False
    for p in spread.shards:
        placement = placement_of(p)
        tiny = placement and any(min(cut.sizes) * len(p.shape) < 2 for cut in placement.cuts)
        if record.sharding is not None or placement is None or tiny:
            raise ValueError(
                f"{type(optimizer).__name__} may reduce over a whole parameter, and {_name(p)} "
                "cannot be gathered for it: that takes a shard of paddle_tp's, of at least two "
                f"entries, and no sharding. Use an elementwise optimizer such as AdamW. {_VOUCH}"
            )
    return True


def _update_whole(stock: _Stock, optimizer: Optimizer, block: Any, given: Any) -> Any:
    """Gather one shard with its gradient and state, update them, and keep this rank's part."""
    parameter, gradient = _pairs(given)
    if (placement := placement_of(parameter)) is None or not placement.cuts:
        return stock(block, given)
    slots = slots_of(optimizer, parameter)
    divided = [parameter, *(slot for slot in slots.values() if slot.shape == parameter.shape)]
    if odd := [k for k, slot in slots.items() if slot.shape not in ([], [1], parameter.shape)]:
        raise ValueError(
            f"{type(optimizer).__name__} keeps a {odd[0]} for a part of the shard "
            f"{_name(parameter)}. Use an elementwise optimizer such as AdamW. {_VOUCH}"
        )
    pair = parameter, placement.join(gradient)
    shards = [exchange_data(x, placement.join(x.detach())) for x in divided]
    try:
        return stock(block, given | {"params": pair} if isinstance(given, dict) else pair)
    finally:
        for x, shard in zip(divided, shards, strict=True):
            x.set_value(placement.take(exchange_data(x, shard)))


def _wrap_own_steps(log: UndoLog) -> None:
    def wrap(kind: type) -> None:
        if kind.__name__ in _OPAQUE or not kind.__module__.startswith("paddle."):
            for name in {"step", "_apply_optimize"} & set(vars(kind)):
                log.set(kind, name, around(_own_step)(vars(kind)[name]))

    def on_subclass(kind: Any, **options: Any) -> None:
        super(Optimizer, kind).__init_subclass__(**options)
        wrap(kind)

    kinds = Optimizer.__subclasses__()
    for kind in kinds:
        kinds += kind.__subclasses__()
    for kind in dict.fromkeys(kinds):
        wrap(kind)
    log.set(Optimizer, "__init_subclass__", classmethod(on_subclass))


def _own_step(stock: _Stock, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    if not getattr(optimizer, "supports_shards", False):
        held = _record_of(optimizer).originals.values() or parameters_of(optimizer)
        if shard := _first_shard(held):
            raise ValueError(
                f"{type(optimizer).__name__} has a step of its own, which would take the shard "
                f"{shard} for the whole. Give the parameters that are is_distributed to an "
                f"elementwise optimizer such as AdamW. {_VOUCH}"
            )
    if hasattr(optimizer, "_accumulators") and not in_static_graph():
        catch_up(optimizer)
    return stock(optimizer, *args, **kwargs)


def _note_wrapper(build: _Stock, wrapper: Any, *args: Any, **kwargs: Any) -> None:
    wrapped = [innermost(x) for x in (*args, *kwargs.values())]
    for optimizer in (x for x in wrapped if isinstance(x, Optimizer)):
        record = _record_of(optimizer)
        record.spread = None
        if any(kind.__name__ == "HybridParallelOptimizer" for kind in type(wrapper).__mro__):
            record.fleet = True
        elif record.sharding is None:
            record.sharding = wrapper
            record.originals = {p.name: p for p in parameters_of(optimizer)}
    build(wrapper, *args, **kwargs)


# Clips, the scaler, and `paddle.nn.utils`.


def _check_clip(clip: Any, spread: _Spread, record: _Record) -> None:
    """Refuse a clip that will not find the dense norm."""
    kind, reason = type(clip).__name__, None
    if clip is None or type(clip) is ClipGradByValue or getattr(clip, "supports_shards", False):
        return
    if kind == "HybridParallelClipGrad":
        near = set(whole.ranks) if (whole := tensor_parallel_group()) else set()
        for p in spread.shards:
            ranks = {rank for group in groups_of(p) for rank in group.ranks}
            if not (ranks <= near if placement_of(p) else ranks == near or hasattr(p, "no_sync")):
                reason = (
                    f"adds up over fleet's groups, and {_name(p)} lies on ranks {sorted(ranks)}"
                )
                break
    elif kind == "GroupShardedClipGrad" and spread.own_shards:
        reason = "adds up over the sharding group alone. Use sharding stage 1, or 2 without offload"
    elif isinstance(clip, paddle.nn.clip.ClipGradBase) and spread.shards:
        owners = {_owner(clip, name).__module__ for name in ("_dygraph_clip", "__call__")}
        if record.sharding is not None:
            reason = "sees only the parameters that sharding gives this rank"
        elif spread.own_shards and owners != {"paddle.nn.clip"}:
            reason = "may take a shard for the whole"
    if reason:
        raise ValueError(
            f"The optimizer's {kind} {reason}. You may leave grad_clip out, and call "
            f"paddle_tp.nn.clip_grad_norm_ before each step. {_VOUCH}"
        )


def _clip_globally(stock: _Stock, clip: Any, pairs: clipping.Pairs) -> Any:
    spread = _stepping.get() or _Spread.of([p for p, _ in pairs])
    if not (spread.shards or spread.stages):
        return stock(clip, pairs)
    return clipping.clip_by_global_norm(pairs, clip.clip_norm, spread.tensor, spread.stages)


def _clip_each(stock: _Stock, clip: Any, pairs: clipping.Pairs) -> Any:
    clipped = []
    for p, gradient in pairs:
        if gradient is not None and groups_of(p) and getattr(p, "need_clip", True):
            clipped.append((p, clipping.clip_by_own_norm(p, gradient, clip.clip_norm)))
        else:
            clipped += stock(clip, [(p, gradient)])
    return clipped


def _refuse_static_clip(stock: _Stock, clip: Any, pairs: clipping.Pairs) -> Any:
    if tensor_parallel_group() is not None and not getattr(clip, "supports_shards", False):
        raise NotImplementedError(
            f"In a static graph, {type(clip).__name__} cannot tell which parameters are shards. "
            f"Run the optimizer's step eagerly. {_VOUCH}"
        )
    return stock(clip, pairs)


def _unscale(stock: _Stock, scaler: Any, optimizer: Any) -> None:
    """If any part of the model's gradient has overflowed, all ranks skip the step."""
    stock(scaler, optimizer)
    if scaler.is_enable() and isinstance(plain := innermost(optimizer), Optimizer):
        spread = _spread_of(plain, parameters_of(plain))
        groups = [*spread.groups, *filter(None, [spread.stages])]
        if groups and _record_of(plain).fleet:  # it has yet to average the replicas' gradients
            groups += replica_groups().values()
        for group in groups:
            count = transport.start_all_reduce(scaler._found_inf.astype("int32"), group).wait()
            scaler._found_inf = count.astype("bool")


def _rebind_utilities(log: UndoLog) -> None:
    guards = {
        "clip_grad_norm_": _clip_utility,
        "parameters_to_vector": lambda stock, parameters, *args, **kwargs: stock(
            _all_whole(stock, parameters), *args, **kwargs
        ),
        "vector_to_parameters": lambda stock, vec, parameters, *args, **kwargs: stock(
            vec, _all_whole(stock, parameters), *args, **kwargs
        ),
    }
    for module, name in table.PARAMETER_UTILITIES.sites():
        log.rebind(stock := getattr(module, name), around(guards.get(name, _reparametrize))(stock))


def _clip_utility(stock: _Stock, parameters: Any, *args: Any, **kwargs: Any) -> Tensor:
    given = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if in_static_graph() or not ((spread := _Spread.of(given)).shards or spread.stages):
        return stock(given, *args, **kwargs)
    return clipping.clip_as_paddle(given, spread.tensor, spread.stages, *args, **kwargs)


def _reparametrize(
    stock: _Stock, layer: Layer, name: str = "weight", *args: Any, **kwargs: Any
) -> Any:
    _all_whole(stock, [getattr(layer, name, None)])
    return stock(layer, name, *args, **kwargs)


def _all_whole(function: _Stock, parameters: Iterable[Any]) -> list[Any]:
    if shard := _first_shard(given := list(parameters)):
        raise ValueError(
            f"{function.__name__} needs whole parameters, but {shard} is a shard. Use it on the "
            "result of paddle_tp.nn.to_dense, or go through dense_state_dict and "
            "load_dense_state_dict."
        )
    return given


def _first_shard(parameters: Iterable[Any]) -> str | None:
    """The name of one of paddle_tp's, if there is any."""
    return next((_name(p) for p in parameters if (own := placement_of(p)) and own.cuts), None)


def _name(parameter: Tensor) -> str:
    """Its dotted name in the outermost model that holds it. This is slow, and serves errors."""
    layers, name = optimizers.live_layers(), parameter.name
    parents = {id(child): (layer, key) for layer in layers for key, child in layer.named_children()}
    for layer in layers:
        for key, p in layer.named_parameters(include_sublayers=False):
            if p is parameter:
                while id(layer) in parents:
                    layer, outer = parents.pop(id(layer))
                    key = f"{outer}.{key}"
                return key.removeprefix("_layers.")
    return name


# Drift.


def _watch_pipeline(build: _Stock, model: Layer, *args: Any, **kwargs: Any) -> None:
    build(model, *args, **kwargs)
    if stage_count(model) > 1:
        watch(model)


def _is_early(optimizer: Optimizer, record: _Record) -> bool:
    """Whether this is one of the first steps. Those that a scaler skips do not count."""
    if record.to_compare is None:
        record.to_compare = drift.STEPS * len(optimizers.clips_of(optimizer))
    if not record.to_compare or is_unchecked():
        return False
    skipped = optimizers.found_inf(optimizer)
    return not (to_host(skipped).any() if isinstance(skipped, Tensor) else skipped)


def _compare_first(
    stock: _Stock, optimizer: Optimizer, params_grads: Any, *args: Any, **kwargs: Any
) -> Any:
    """Compare the replicas after the clip, and before anything is updated."""
    record, spread = _record_of(optimizer), _spread_of(optimizer)
    # In order of creation: a list that was made from a set has another order on each rank.
    parameters = sorted(spread.parameters, key=lambda p: _natural(p.name))
    updates = _updates(optimizer, parameters, _pairs(params_grads))
    whole = [] if record.sharding else [i for i, p in enumerate(parameters) if not groups_of(p)]
    groups = spread.groups if spread.own_shards or not spread.stages else []
    message = None
    for group in groups:
        comparison = record.comparisons.setdefault(group.id, drift.Comparison(group))
        if (found := comparison.step(updates, whole)) and message is None:
            name = _name(parameters[found[0]]) if found[0] < len(parameters) else "a parameter"
            message = (
                f"Ranks {group.ranks} each hold a copy of {name}, and the copies drift apart: "
                f"{found[1]}. These ranks need the same inputs, seed and optimizer, and no code "
                "may take a shard for the whole, as in a norm. Mark a parameter that is meant to "
                "differ with is_distributed = True, or step inside paddle_tp.unchecked()."
            )
    if record.fleet:  # all ranks are in this step
        groups = [*groups, *filter(None, [spread.stages]), *replica_groups().values()]
    elif message and spread.stages and hasattr(spread.model, "named_parts"):
        vars(spread.model)[_DRIFT], message = message, None
    with ExitStack() as agreements:
        for group in reversed(groups):
            agreements.enter_context(Agreement(group, "an optimizer's step"))
        if message:
            raise ValueError(message)
    record.to_compare = (record.to_compare or 1) - 1
    return stock(params_grads, *args, **kwargs)


def _updates(
    optimizer: Optimizer, parameters: Sequence[Tensor], pairs: clipping.Pairs
) -> dict[int, drift.Update]:
    record, places = _record_of(optimizer), {p.name: i for i, p in enumerate(parameters)}
    offsets = {}
    if any(record.original(given) is not given for given, _ in pairs):
        offsets = {p.name: at for p, _, at in optimizers.parameter_slices(record.sharding)}
    updates = {}
    for given, gradient in pairs:
        if given.name in places and gradient is not None and has_data(gradient) and given.size:
            p = record.original(given)
            placement, part = placement_of(p), None
            if placement or not p.is_distributed:
                part = repr((placement and placement.ranges, offsets.get(p.name), given.shape))
            updates[places[p.name]] = drift.Update(
                None if getattr(p, "no_sync", False) else part,
                slots_of(optimizer, given).get(MASTER, given),
                gradient,
                dtype_name(given) in HALVES,
            )
    return updates


def _natural(name: str) -> list[Any]:
    return [int(word) if word.isdigit() else word for word in re.split(r"(\d+)", name)]
