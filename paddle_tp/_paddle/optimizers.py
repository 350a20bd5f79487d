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
        if own.get("_rank2fused") or own.get("enable_fuse_optimizer_states"):
            raise ValueError(
                "This optimizer fuses the state of several parameters, which a checkpoint cannot "
                "hold. In fleet's sharding_configs, use split_param in place of tensor_fusion, "
                "without enable_fuse_optimizer_states. Or save its state_dict() on each rank."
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


def parameter_slices(optimizer: Any) -> list[tuple[Tensor, Tensor, int | None]]:
    """For each parameter that this rank updates: it, what the optimizer is given, and an offset.

    Under sharding with `split_param` the optimizer is given a slice of the flattened and padded
    parameter, which starts at that offset. Otherwise it is given the parameter, with no offset.
    """
    given = [p for p in unwrap_optimizer(optimizer)[1] if not p.stop_gradient]
    if not hasattr(optimizer, "_slice_params"):
        return [(p, p, None) for p in given]
    views = {
        name: view
        for buffer in optimizer._comm_buffer_list
        for name, view in buffer._sharding_param_grad_view.items()
    }
    if not views:
        raise ValueError(
            "This optimizer does not know its slices yet. With sharding_comm_overlap, it learns "
            "them in the pipeline's first step, so a checkpoint cannot hold its state before that."
        )
    slices: list[tuple[Tensor, Tensor, int | None]] = []
    for piece in given:
        if (view := views.get(piece.name)) and view._param_begin < view._param_end:
            view.fill_slice_param(piece)  # as every step does
            slices.append((view._param, piece, int(view._param_begin - view._index)))
    return slices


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
