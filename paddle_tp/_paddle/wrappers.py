"""What fleet's wrappers do to a model."""

from typing import Any

import paddle

_FLEET_WRAPPERS = (
    "DataParallel",
    "GroupShardedStage2",
    "GroupShardedStage3",
    "MetaParallelBase",
    "MixPrecisionLayer",
)


def wrapper_chain(model: paddle.nn.Layer, *, adapters: bool = False) -> list[paddle.nn.Layer]:
    """Fleet's wrappers from the outside in, and last the model itself.

    With `adapters`, the LoRA and prefix models of PaddleNLP and its successors count as wrappers.
    """
    if not isinstance(model, paddle.nn.Layer):
        raise TypeError(f"model must be a paddle.nn.Layer, got {type(model).__name__}.")
    children, inner = dict(model.named_children()), None
    for cls in type(model).__mro__:
        library, _, module = cls.__module__.partition(".")
        if library.startswith("paddle") and cls.__name__ in _FLEET_WRAPPERS:
            inner = children.get("_layers", children.get("_layer"))
        elif library.startswith("paddle") and adapters and module.startswith("peft."):
            inner = children.get("model")
    return [model] if inner is None else [model, *wrapper_chain(inner, adapters=adapters)]


def unwrap(model: paddle.nn.Layer, *, adapters: bool = False) -> paddle.nn.Layer:
    """The model inside the wrappers of `wrapper_chain`."""
    return wrapper_chain(model, adapters=adapters)[-1]


def is_pipe(model: Any) -> bool:
    """True for fleet's `PipelineLayer`, and for a library's own copy of it."""
    return "_loss_fn" in vars(model) and "_num_stages" in vars(model)


def pipeline_losses(model: Any) -> list[Any]:
    """The list of a `PipelineLayer`'s loss functions, which the schedule reads on each step."""
    return model._loss_fn


def stage_count(model: Any) -> int:
    return model._num_stages


def is_last_stage(model: Any) -> bool:
    return bool(model._stage_id == model._num_stages - 1)


def is_last_chunk(model: Any, chunk_id: int | None) -> bool:
    """An interleaved schedule runs each stage in several chunks."""
    return chunk_id in (None, model._num_virtual_pipeline_stages - 1)


def embedding_rows(layer: Any) -> int | None:
    """The whole vocabulary of an embedding, sharded or not."""
    rows = vars(layer).get("num_embeddings", vars(layer).get("_num_embeddings"))
    return rows if isinstance(rows, int) else None


def configure_pipeline(accumulate_steps: int, micro_batch_size: int, delay_scale: bool) -> None:
    """Give a fleet that already runs the settings that its pipeline schedule reads.

    With `delay_scale`, the schedule leaves it to its caller to divide by `accumulate_steps`.
    """
    strategy = paddle.distributed.fleet.fleet._user_defined_strategy
    strategy.hybrid_configs["pp_configs"].delay_scale_loss = delay_scale
    strategy.pipeline_configs = {
        "accumulate_steps": accumulate_steps,
        "micro_batch_size": micro_batch_size,
    }


def has_hooks(layer: Any) -> bool:
    return bool(layer._forward_pre_hooks or layer._forward_post_hooks)
