"""An optimizer's state under the dense model's names, and its learning-rate schedule."""

from collections.abc import Collection, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from paddle import Tensor
from paddle.optimizer.lr import CosineAnnealingWarmRestarts, LRScheduler

from paddle_tp._paddle import optimizers
from paddle_tp.comm.placement import Placement
from paddle_tp.state.entries import Entry
from paddle_tp.state.spread import catch_up

PREFIX = "optimizer/"
_RESTART = ("T_cur", "T_i")  # the state that CosineAnnealingWarmRestarts' state dict leaves out


def optimizer_entries(
    optimizer: Any,
    entries: Mapping[str, Entry],
    undo: ExitStack,
    stored: Collection[str] | None = None,
    frozen: Collection[str] = (),
) -> dict[str, Entry]:
    """What this rank's optimizer keeps for `entries`, named `optimizer/PARAMETER/KIND`.

    State that does not exist before the first step is created. For a load, `stored` names the
    parameters that have state in the checkpoint. Any other loses its state, if it is frozen now or
    was `frozen` then. Closing `undo` takes both back.
    """
    if optimizer is None:
        return {}
    plain, slices = optimizers.innermost(optimizer), optimizers.parameter_slices(optimizer)
    names: dict[int, list[str]] = {}
    for name, entry in entries.items():
        names.setdefault(id(entry.tensor), []).append(name)
    if outside := [p.name for p, _, _ in slices if id(p) not in names and not p.stop_gradient]:
        raise ValueError(f"The optimizer trains parameters outside the model: {outside[:3]}.")
    catch_up(plain)
    undo.callback(optimizers.slot_restorer(plain))
    found: dict[int, dict[str, Entry]] = {}
    for p, given, offset in (each for each in slices if id(each[0]) in names):
        old = optimizers.slots_of(plain, given)
        if stored is None:
            stateful = old or any(optimizers.pending_slots(plain, given)) or not p.stop_gradient
        else:
            skipped = p.stop_gradient or any(name in frozen for name in names[id(p)])
            stateful = any(name in stored for name in names[id(p)]) or not skipped
        if stateful:
            optimizers.create_slots(plain, [given])
        else:
            optimizers.drop_slots(plain, given)
        placement = entries[names[id(p)][0]].placement
        found[id(p)] = {
            kind: replace(_slot(kind, x, placement, given, offset), is_new=kind not in old)
            for kind, x in optimizers.slots_of(plain, given).items()
        }
    return {
        f"{PREFIX}{name}/{kind}": slot
        for name, entry in entries.items()
        for kind, slot in found.get(id(entry.tensor), {}).items()
    }


def is_power(name: str) -> bool:
    """Whether it names a slot that holds a power of beta, and so one number in every entry."""
    return name.startswith(PREFIX) and "pow" in name.rpartition("/")[2]


def scheduler_of(optimizer: Any) -> LRScheduler | None:
    rate = None if optimizer is None else optimizers.rate_of(optimizer)
    return rate if isinstance(rate, LRScheduler) else None


def scheduler_state(scheduler: LRScheduler) -> dict[str, Any]:
    state = dict(scheduler.state_dict())
    if isinstance(scheduler, CosineAnnealingWarmRestarts):
        state |= {key: getattr(scheduler, key) for key in _RESTART}
    return state


def set_scheduler_state(scheduler: LRScheduler, state: Mapping[str, Any]) -> None:
    restarts = isinstance(scheduler, CosineAnnealingWarmRestarts)
    try:
        scheduler.set_state_dict(
            {k: v for k, v in state.items() if not (restarts and k in _RESTART)}
        )
    except (KeyError, RuntimeError) as error:
        raise ValueError(
            f"The stored learning-rate schedule is not that of a {type(scheduler).__name__}: "
            f"it holds {sorted(state)}."
        ) from error
    if restarts:
        position, period = scheduler.last_epoch, scheduler.T_0  # format 1 stores neither
        while position >= period:
            position, period = position - period, period * scheduler.T_mult
        scheduler.T_cur, scheduler.T_i = state.get("T_cur", position), state.get("T_i", period)


def _slot(kind: str, x: Tensor, parameter: Placement, given: Tensor, offset: int | None) -> Entry:
    """A slot is divided as its parameter is, behind any leading axes, or is a single number."""
    shape = list(x.shape)
    lead = len(shape) - len(given.shape)
    if not optimizers.is_counter(kind, x) and lead >= 0 and shape[lead:] == list(given.shape):
        if lead == 0:
            return Entry(x, parameter, offset)
        if offset is None:
            return Entry(x, parameter.behind(shape[:lead]))
    if (parameter.cuts or offset is not None) and shape not in ([], [1]):
        raise ValueError(
            f"The optimizer's {kind} has shape {shape} for a shard of shape {list(given.shape)}, "
            "so there is no telling which part of the dense model's it is."
        )
    return Entry(x, Placement(tuple(shape), ()))
