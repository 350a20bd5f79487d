"""Finds a model's head and criterion, and refuses those that the fused loss would not match."""

from typing import Any

import paddle
from paddle.distributed.fleet.meta_parallel import PipelineLayer

from paddle_tp._paddle.wrappers import pipeline_settings, wrapped_model
from paddle_tp.compat.patch.families import FORMERS, NLP, Family, ancestry, forward_owner, full_name

_ADAPTERS = (f"{NLP}.peft.", f"{FORMERS}.peft.")
_SEQUENCE_SPLITS = (
    "sep_parallel_degree",
    "context_parallel_degree",
    "sep_parallel_size",
    "context_parallel_size",
)
_PREFERENCE_HINT = (
    "For DPO and KTO call paddle_tp.patch() with no model, and set "
    "config.use_fused_head_and_loss_fn = True."
)


def unwrap(model: Any) -> list[Any]:
    """LoRA's and fleet's wrappers from the outside in, and last the model itself."""
    if not isinstance(model, paddle.nn.Layer):
        raise TypeError(f"model must be a paddle.nn.Layer or None, got {type(model).__name__}.")
    children = dict(model.named_children())
    adapter = any(name.startswith(_ADAPTERS) for name in ancestry(model))
    fleets = full_name(type(model)).startswith("paddle.distributed.")
    inner = children.get("model") if adapter else wrapped_model(model) if fleets else None
    return [model] if inner is None else [model, *unwrap(inner)]


def is_pipe(model: Any) -> bool:
    return isinstance(model, PipelineLayer)


def head_and_criterion(model: Any, family: Family) -> tuple[Any, Any]:
    """The head is None on a pipeline stage that does not hold it."""
    name = type(model).__name__
    head, criterion = _of_pipe(model, family) if is_pipe(model) else _of_plain(model)
    for role, layer, known in (
        ("criterion", criterion, family.criteria),
        ("head", head, family.heads),
    ):
        if (layer is not None or not is_pipe(model)) and forward_owner(layer) not in known:
            raise TypeError(
                f"patch does not know {name}'s {role}, a {full_name(type(layer))}; it expects a "
                f"{known[0]}. {_PREFERENCE_HINT if role == 'criterion' else ''}".strip()
            )
    if (kind := getattr(criterion, "loss_type", "sft")) not in ("sft", "mtp_sft"):
        raise ValueError(f"{name}'s criterion computes the {kind!r} loss. {_PREFERENCE_HINT}")
    if kind == "mtp_sft" and is_pipe(model):
        raise NotImplementedError(f"patch cannot fuse {name} with num_nextn_predict_layers > 0.")
    check_whole_sequences(model.config)
    if getattr(model.config, "use_fused_linear_cross_entropy", False):
        raise ValueError(
            f"With use_fused_linear_cross_entropy, {name} never calls its head. Set it to False."
        )
    return head, criterion


def check_whole_sequences(config: Any) -> None:
    """Under segment and context parallelism the stock criteria join the ranks' losses."""
    for split in _SEQUENCE_SPLITS:
        if (degree := getattr(config, split, None) or 1) > 1:
            raise NotImplementedError(f"patch cannot fuse a head under {split}={degree}.")


def _of_plain(model: Any) -> tuple[Any, Any]:
    return getattr(model, "lm_head", None), getattr(model, "criterion", None)


def _of_pipe(model: Any, family: Family) -> tuple[Any, Any]:
    name = type(model).__name__
    losses, recompute_interval, is_last = pipeline_settings(model)
    if len(losses) != 1 or losses[0] is None or recompute_interval:
        raise NotImplementedError(f"patch needs {name} to have one loss and no recompute_interval.")
    heads = [layer for layer in model.sublayers() if family.heads[0] in ancestry(layer)]
    if not heads and is_last:
        raise TypeError(f"The last stage of {name} holds no {family.heads[0]}.")
    return (heads[-1] if heads else None), losses[0]
