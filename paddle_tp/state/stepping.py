"""Paddle's own optimizers, scaler and `nn.utils`, made to give the dense model's result on shards.

Whatever reduces over a parameter or its gradient gets the whole of it, or is refused. Parameters
that are not spread over ranks take Paddle's own path.
"""

import functools
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from paddle import Tensor
from paddle.nn import Layer
from paddle.optimizer import Optimizer

from paddle_tp._overrides import table
from paddle_tp._overrides.rows import Stock, apply_or_warn, around
from paddle_tp._paddle import optimizers
from paddle_tp._paddle.layers import exchange_data
from paddle_tp._paddle.modes import dtype_name, in_static_graph
from paddle_tp._paddle.names import defining_class
from paddle_tp._paddle.optimizers import innermost, pairs_of, parameters_of, slots_of
from paddle_tp._paddle.tensors import HALVES
from paddle_tp._paddle.wrappers import stage_count
from paddle_tp._undo import UndoLog, swapped
from paddle_tp.comm import transport
from paddle_tp.comm.groups import replica_groups
from paddle_tp.comm.placement import placement_of
from paddle_tp.state import drift, stock_clips
from paddle_tp.state.spread import (
    LOADS,
    VOUCH,
    Record,
    Spread,
    catch_up,
    first_shard,
    name_of,
    note_wrapper,
    record_of,
    watch,
)

# By name, since most of these are other libraries'. Lamb and Lars are not among the first.
_ELEMENTWISE = {
    *("Adadelta", "Adagrad", "Adam", "Adamax", "AdamW", "ASGD", "Momentum", "NAdam", "RAdam"),
    *("RMSProp", "Rprop", "SGD", "LookAhead", "ModelAverage"),
    *("AdamW_16Bit", "AdamWCustom", "AdamWDL"),
}
_OPAQUE = {"LBFGS", "Muon"}


def install(*, on_every_rank: bool = False) -> None:
    """Apply the rows. `on_every_rank` promises that all pipeline stages do."""
    clips = [
        stock_clips.clip_by_global_norm,
        stock_clips.clip_by_norm,
        *[stock_clips.refuse_static_clip] * 2,
    ]
    actions = [
        _follow_steps,
        lambda: table.CLIPS.replace(*map(around, clips)),
        lambda: table.OPTIMIZER_WRAPPERS.replace(around(note_wrapper)),
        lambda: table.PARAMETER_UTILITIES.change(_rebind_utilities),
        lambda: table.SCALER.replace(around(_unscale)),
    ]
    if on_every_rank:
        actions.append(lambda: table.PIPELINE_STAGES.replace(around(_watch_pipeline)))
    apply_or_warn(*actions)


def note_load(parameter: Tensor, undo: ExitStack) -> None:
    """Have any master weight follow the parameter, before its optimizer next uses it."""
    if dtype_name(parameter) in HALVES:
        _follow_steps()
        undo.callback(setattr, parameter, LOADS, loads := getattr(parameter, LOADS, 0))
        setattr(parameter, LOADS, loads + 1)


def _spread_of(optimizer: Optimizer, in_use: Iterable[Tensor] = ()) -> Spread:
    """That of all its parameters, also of those that sharding gives to other ranks.

    It is worked out again only if one of those `in_use` is new, or has been split.
    """
    record = record_of(optimizer)
    if any(record.stamps.get(p.name) != record.stamp(p) for p in in_use):
        catch_up(optimizer)
    if record.spread is None:
        spread = Spread.of(list(record.originals.values()) or parameters_of(optimizer))
        for clip in optimizers.clips_of(optimizer):
            stock_clips.check_clip(clip, spread, record)
        record.reduces = bool(spread.own_shards) and _reduces(optimizer, spread, record)
        record.spread = spread
    return record.spread


def _follow_steps() -> None:
    table.OPTIMIZER_STEP.replace(around(_apply_optimize), around(_step))
    table.OWN_STEPS.change(_wrap_own_steps)


def _apply_optimize(
    stock: Stock,
    optimizer: Optimizer,
    loss: Any,
    startup_program: Any,
    params_grads: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    def update(optimizer: Optimizer, params_grads: Any) -> Any:
        return stock(optimizer, loss, startup_program, params_grads, *args, **kwargs)

    return _step(update, optimizer, params_grads)


def _step(stock: Stock, optimizer: Optimizer, params_grads: Any) -> Any:
    """Around the clipping and the update of one group of parameters."""
    if in_static_graph():
        return stock(optimizer, params_grads)
    record = record_of(optimizer)
    spread = _spread_of(optimizer, (p for p, _ in pairs_of(params_grads)))
    guards: dict[str, Any] = {"_append_optimize_op": _update_whole} if record.reduces else {}
    if (spread.own_shards or spread.model is not None) and drift.is_early(optimizer, record):
        guards["_create_optimization_pass"] = functools.partial(drift.compare_first, spread)
    with ExitStack() as stack:
        stack.callback(stock_clips.in_step.reset, stock_clips.in_step.set(spread))
        for name, guard in guards.items():
            method = functools.partial(guard, getattr(optimizer, name), optimizer)
            stack.enter_context(swapped(optimizer, **{name: method}))
        return stock(optimizer, params_grads)


def _reduces(optimizer: Optimizer, spread: Spread, record: Record) -> bool:
    """Any update is taken to reduce, unless it is known not to."""
    if getattr(optimizer, "supports_shards", False):
        return False
    kind = defining_class(optimizer, "_append_optimize_op")
    if kind.__name__ in _ELEMENTWISE and kind.__module__.startswith("paddle"):
        return False
    for p in spread.shards:
        placement = placement_of(p)
        tiny = placement and any(min(cut.sizes) * len(p.shape) < 2 for cut in placement.cuts)
        if record.sharding is not None or placement is None or tiny:
            raise ValueError(
                f"{type(optimizer).__name__} may reduce over a whole parameter, and {name_of(p)} "
                "cannot be gathered for it: that takes a shard of paddle_tp's, of at least two "
                f"entries, and no sharding. Use an elementwise optimizer such as AdamW. {VOUCH}"
            )
    return True


def _update_whole(stock: Stock, optimizer: Optimizer, block: Any, given: Any) -> Any:
    """Gather one shard with its gradient and state, update them, and keep this rank's part."""
    parameter, gradient = given["params"] if isinstance(given, dict) else given
    if (placement := placement_of(parameter)) is None or not placement.cuts:
        return stock(block, given)
    slots = slots_of(optimizer, parameter)
    divided = [parameter, *(slot for slot in slots.values() if slot.shape == parameter.shape)]
    if odd := [k for k, slot in slots.items() if slot.shape not in ([], [1], parameter.shape)]:
        raise ValueError(
            f"{type(optimizer).__name__} keeps a {odd[0]} for a part of the shard "
            f"{name_of(parameter)}. Use an elementwise optimizer such as AdamW. {VOUCH}"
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


def _own_step(stock: Stock, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    if not getattr(optimizer, "supports_shards", False):
        held = record_of(optimizer).originals.values() or parameters_of(optimizer)
        if shard := first_shard(held):
            raise ValueError(
                f"{type(optimizer).__name__} has a step of its own, which would take the shard "
                f"{shard} for the whole. Give the parameters that are is_distributed to an "
                f"elementwise optimizer such as AdamW. {VOUCH}"
            )
    if hasattr(optimizer, "_accumulators") and not in_static_graph():
        catch_up(optimizer)
    return stock(optimizer, *args, **kwargs)


def _unscale(stock: Stock, scaler: Any, optimizer: Any) -> None:
    """If any part of the model's gradient has overflowed, all ranks skip the step."""
    stock(scaler, optimizer)
    if scaler.is_enable() and isinstance(plain := innermost(optimizer), Optimizer):
        spread = _spread_of(plain, parameters_of(plain))
        groups = [*spread.groups, *filter(None, [spread.stages])]
        if groups and record_of(plain).fleet:  # it has yet to average the replicas' gradients
            groups += replica_groups().values()
        for group in groups:
            count = transport.start_all_reduce(scaler._found_inf.astype("int32"), group).wait()
            scaler._found_inf = count.astype("bool")


def _rebind_utilities(log: UndoLog) -> None:
    guards: dict[str, Stock] = {
        "clip_grad_norm_": stock_clips.clip_grad_norm_,
        "parameters_to_vector": lambda stock, parameters, *args, **kwargs: stock(
            _all_whole(stock, parameters), *args, **kwargs
        ),
        "vector_to_parameters": lambda stock, vec, parameters, *args, **kwargs: stock(
            vec, _all_whole(stock, parameters), *args, **kwargs
        ),
    }
    for module, name in table.PARAMETER_UTILITIES.sites():
        log.rebind(stock := getattr(module, name), around(guards.get(name, _reparametrize))(stock))


def _reparametrize(
    stock: Stock, layer: Layer, name: str = "weight", *args: Any, **kwargs: Any
) -> Any:
    _all_whole(stock, [getattr(layer, name, None)])
    return stock(layer, name, *args, **kwargs)


def _all_whole(function: Stock, parameters: Iterable[Any]) -> list[Any]:
    if shard := first_shard(given := list(parameters)):
        raise ValueError(
            f"{function.__name__} needs whole parameters, but {shard} is a shard. Use it on the "
            "result of paddle_tp.nn.to_dense, or go through dense_state_dict and "
            "load_dense_state_dict."
        )
    return given


def _watch_pipeline(build: Stock, model: Layer, *args: Any, **kwargs: Any) -> None:
    build(model, *args, **kwargs)
    if stage_count(model) > 1:
        watch(model)
