"""What an optimizer keeps for its parameters."""

from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor


def optimizer_slots(optimizer: Any, parameters: Sequence[Tensor]) -> dict[str, dict[str, Tensor]]:
    """By parameter name, the tensors that a plain optimizer keeps for it, created if need be."""
    optimizer._create_accumulators(
        paddle.base.framework.default_main_program().global_block(), parameters
    )
    slots: dict[str, dict[str, Tensor]] = {}
    for parameter in parameters:
        master = optimizer._master_weights.get(parameter.name)
        owner = parameter.name if master is None else master.name
        slots[parameter.name] = {
            kind: by_owner[owner]
            for kind, by_owner in optimizer._accumulators.items()
            if owner in by_owner
        } | ({} if master is None else {"master_weight": master})
    return slots


def unwrap_optimizer(optimizer: Any) -> tuple[Any, list[Tensor], Any]:
    """The plain optimizer inside fleet's wrappers, its parameters, and its learning rate."""
    while "_inner_opt" in vars(optimizer):
        optimizer = optimizer._inner_opt
    entries = optimizer._parameter_list
    parameters = [p for e in entries for p in (e["params"] if isinstance(e, dict) else [e])]
    return optimizer, parameters, optimizer._learning_rate
