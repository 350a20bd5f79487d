"""An optimizer's state under the dense model's names, and its learning-rate schedule."""

import dataclasses
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from paddle import Tensor
from paddle.optimizer.lr import CosineAnnealingWarmRestarts, LRScheduler

from paddle_tp._paddle.optimizers import (
    forgetter_of_new_slots,
    optimizer_slots,
    parameter_slices,
    unwrap_optimizer,
)
from paddle_tp.comm.placement import Placement
from paddle_tp.state.entries import Entry

PREFIX = "optimizer/"
_RESTART = ("T_cur", "T_i")  # the state that CosineAnnealingWarmRestarts' state dict leaves out


def optimizer_entries(
    optimizer: Any, entries: Mapping[str, Entry], undo: ExitStack
) -> dict[str, Entry]:
    """What this rank's optimizer keeps for `entries`, named `optimizer/PARAMETER/KIND`.

    State that does not exist before the first step is created. Closing `undo` drops it again.
    """
    if optimizer is None:
        return {}
    plain, slices = unwrap_optimizer(optimizer)[0], parameter_slices(optimizer)
    inside = {id(entry.tensor) for entry in entries.values()}
    if outside := [p.name for p, _, _ in slices if id(p) not in inside]:
        raise ValueError(f"The optimizer trains parameters outside the model: {outside[:3]}.")
    undo.callback(forgetter_of_new_slots(plain))
    slots = optimizer_slots(plain, [given for _, given, _ in slices])
    trained = {id(p): (given, offset) for p, given, offset in slices}
    return {
        f"{PREFIX}{name}/{kind}": _slot(kind, x, entry.placement, *trained[id(entry.tensor)])
        for name, entry in entries.items()
        if id(entry.tensor) in trained
        for kind, x in slots[entry.tensor.name].items()
    }


def is_power(name: str) -> bool:
    """Whether it names a slot that holds a power of beta, and so one number in every entry."""
    return name.startswith(PREFIX) and "pow" in name.rpartition("/")[2]


def scheduler_of(optimizer: Any) -> LRScheduler | None:
    rate = None if optimizer is None else unwrap_optimizer(optimizer)[2]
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
    # Adam's powers of beta and ASGD's count are single numbers, even for a shard of one entry.
    counts = shape == [1] and (kind.endswith("_pow_acc") or kind == "m")
    if not counts and lead >= 0 and shape[lead:] == list(given.shape):
        if lead == 0:
            return Entry(x, parameter, offset)
        if offset is None:
            cuts = tuple(dataclasses.replace(cut, axis=cut.axis + lead) for cut in parameter.cuts)
            return Entry(x, Placement((*shape[:lead], *parameter.dense_shape), cuts))
    if (parameter.cuts or offset is not None) and shape not in ([], [1]):
        raise ValueError(
            f"The optimizer's {kind} has shape {shape} for a shard of shape {list(given.shape)}, "
            "so there is no telling which part of the dense model's it is."
        )
    return Entry(x, Placement(tuple(shape), ()))
