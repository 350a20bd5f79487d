"""What an optimizer keeps for its parameters."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle import Tensor
from paddle.distributed import fleet

# The attributes in which Paddle's optimizers record the state that they create on first use.
_RECORDS = (
    "_accumulators_holder",
    "_already_create_accumulator",
    "_master_weights",
    "_opti_name_list",
)


def optimizer_slots(optimizer: Any, parameters: Sequence[Tensor]) -> dict[str, dict[str, Tensor]]:
    """By parameter name, the tensors that a plain optimizer keeps for it, created if need be."""
    # Paddle's own state dicts go by these tensors' names, so no name may be used up here.
    with paddle.utils.unique_name.guard(), paddle.no_grad():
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


def forgetter_of_new_slots(optimizer: Any) -> Callable[[], None]:
    """A function that drops what `optimizer_slots` creates from now on.

    A master weight is a copy of its parameter at that moment. Left behind, it would overwrite
    whatever is loaded into the parameter before the first step.
    """
    before = {name: copy.copy(getattr(optimizer, name)) for name in _RECORDS}
    before["_accumulators"] = copy.copy(optimizer._accumulators)
    before["_accumulators"].update({k: dict(v) for k, v in optimizer._accumulators.items()})
    return lambda: vars(optimizer).update(before)


def unwrap_optimizer(optimizer: Any) -> tuple[Any, list[Tensor], Any]:
    """The plain optimizer inside fleet's wrappers, its parameters, and its learning rate.

    Under sharding stage 1, the parameters are those that this rank updates.
    """
    while "_inner_opt" in (own := getattr(optimizer, "__dict__", {})):
        if "_slice_params" in own or own.get("_rank2fused"):
            raise ValueError(
                "With split_param, tensor_fusion or comm_overlap in fleet's sharding_configs, the "
                "optimizer keeps its state in flat buffers, which a checkpoint cannot hold. Turn "
                "them off, or pass no optimizer and save its state_dict() on each rank."
            )
        optimizer = optimizer._inner_opt
    if not isinstance(optimizer, paddle.optimizer.Optimizer):
        raise TypeError(f"optimizer must be a Paddle optimizer, got {type(optimizer).__name__}.")
    if isinstance(optimizer, paddle.optimizer.LBFGS) or {"_optim", "inner_optimizer"} & set(own):
        raise ValueError(
            f"{type(optimizer).__name__} keeps state of its own, which a checkpoint cannot hold. "
            "Pass no optimizer, and save its state_dict() on each rank."
        )
    entries = optimizer._parameter_list
    parameters = [p for e in entries for p in (e["params"] if isinstance(e, dict) else [e])]
    return optimizer, parameters, optimizer._learning_rate


def sharding_reduces_in_backward() -> bool:
    """Whether each sharding rank is left with the averaged gradients of only its own part."""
    configs = fleet.fleet._user_defined_strategy.hybrid_configs
    return bool(
        configs["sharding_configs"].comm_overlap or configs["pp_configs"].sharding_comm_overlap
    )


def stored_rows(gradient: Tensor) -> Tensor:
    """A dense view of the rows that a sparse embedding's gradient stores. Ids may repeat."""
    return gradient._get_tensor_from_selected_rows()


def merged_rows(gradient: Tensor) -> Tensor:
    """The rows of a sparse embedding's gradient, with those of one id added up."""
    return stored_rows(paddle._C_ops.merge_selected_rows(gradient))
