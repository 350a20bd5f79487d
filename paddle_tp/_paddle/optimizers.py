"""What an optimizer keeps for its parameters."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import paddle
from paddle import Tensor

from paddle_tp._paddle.groups import fleet_strategy

Pairs: TypeAlias = list[tuple[Tensor, Tensor]]  # parameters and their gradients
MASTER = "master_weight"
# The attributes in which Paddle's optimizers record the state that they create on first use.
_RECORDS = (
    "_accumulators_holder",
    "_already_create_accumulator",
    "_master_weights",
    "_opti_name_list",
)


def innermost(optimizer: Any) -> Any:
    """The optimizer inside fleet's wrappers."""
    while "_inner_opt" in getattr(optimizer, "__dict__", {}):
        optimizer = optimizer._inner_opt
    return optimizer


def parameters_of(optimizer: Any) -> list[Tensor]:
    """Those of all its groups. Inside a sharding wrapper, they are what this rank updates."""
    entries = getattr(optimizer, "_parameter_list", None) or []
    if entries and isinstance(entries[0], dict):
        return [p for group in optimizer._param_groups for p in group["params"]]
    return list(entries)


def pairs_of(params_grads: Any) -> Pairs:
    """With groups of parameters, Paddle passes them in a dict with the group's settings."""
    return params_grads["params"] if isinstance(params_grads, dict) else params_grads


def clips_of(optimizer: Any) -> list[Any]:
    """One for each group of parameters, which may be None."""
    groups = [each for each in optimizer._param_groups if isinstance(each, dict)]
    return [group.get("grad_clip") for group in groups] or [optimizer._grad_clip]


def rate_of(optimizer: Any) -> Any:
    return innermost(optimizer)._learning_rate


def found_inf(optimizer: Any) -> Any:
    """What a `GradScaler` has told it of this step: None, a bool or a Tensor."""
    return optimizer._get_auxiliary_var("found_inf")


def slots_of(optimizer: Any, parameter: Tensor) -> dict[str, Tensor]:
    """By kind, the tensors that a plain optimizer keeps for the parameter now."""
    master = optimizer._master_weights.get(parameter.name)
    owner = parameter.name if master is None else master.name
    slots = {kind: held[owner] for kind, held in optimizer._accumulators.items() if owner in held}
    return slots if master is None else slots | {MASTER: master}


def is_counter(kind: str, slot: Tensor) -> bool:
    """Adam's powers of beta and ASGD's count are single numbers, even for a shard of one entry."""
    return list(slot.shape) == [1] and (kind.endswith("_pow_acc") or kind == "m")


def pending_slots(optimizer: Any, parameter: Tensor) -> Iterator[tuple[dict[str, Any], str]]:
    """The dict and key of each value that `set_state_dict` left for the parameter's first step."""
    waiting, prefix = optimizer._accumulators_holder, f"{parameter.name}_"
    return ((waiting, key) for key in list(waiting) if key.startswith(prefix))


def create_slots(optimizer: Any, parameters: Sequence[Tensor]) -> None:
    """As the first step does."""
    # Paddle's own state dicts go by these tensors' names, so no name may be used up here.
    with paddle.utils.unique_name.guard(), paddle.no_grad():
        block = paddle.base.framework.default_main_program().global_block()
        optimizer._create_accumulators(block, parameters)


def drop_slots(optimizer: Any, parameter: Tensor) -> None:
    """Make it as if the parameter had never been updated."""
    owner = optimizer._master_weights.pop(parameter.name, parameter).name
    optimizer._already_create_accumulator.discard(parameter.name)
    for held in optimizer._accumulators.values():
        held.pop(owner, None)


def slot_restorer(optimizer: Any) -> Callable[[], None]:
    """A function that takes back `create_slots` and `drop_slots` from now on."""
    before = {name: copy.copy(getattr(optimizer, name)) for name in _RECORDS}
    before["_accumulators"] = copy.copy(optimizer._accumulators)
    before["_accumulators"].update({k: dict(v) for k, v in optimizer._accumulators.items()})
    return lambda: vars(optimizer).update(before)


def check_storable(optimizer: Any) -> None:
    """Raise unless all of its state is in slots."""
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


def parameter_slices(optimizer: Any) -> list[tuple[Tensor, Tensor, int | None]]:
    """For each parameter that this rank updates: it, what the optimizer is given, and an offset.

    Under sharding with `split_param` the optimizer is given a slice of the flattened and padded
    parameter, which starts at that offset. Otherwise it is given the parameter, with no offset.
    """
    given = parameters_of(innermost(optimizer))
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
    configs = fleet_strategy().hybrid_configs
    return bool(
        configs["sharding_configs"].comm_overlap or configs["pp_configs"].sharding_comm_overlap
    )


def stored_rows(gradient: Tensor) -> Tensor:
    """A dense view of the rows that a sparse embedding's gradient stores. Ids may repeat."""
    return gradient._get_tensor_from_selected_rows()


def merged_rows(gradient: Tensor) -> Tensor:
    """The rows of a sparse embedding's gradient, with those of one id added up."""
    return stored_rows(paddle._C_ops.merge_selected_rows(gradient))


def squared_norm(x: Tensor) -> Tensor:
    return paddle._C_ops.squared_l2_norm(x)
