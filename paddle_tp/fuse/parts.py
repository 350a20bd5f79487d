"""What `patch` needs to know of a model before it runs: its wrappers and its vocabulary."""

from typing import Any

import paddle

from paddle_tp._paddle.wrappers import embedding_rows, wrapped_model
from paddle_tp.comm.groups import tensor_parallel_group
from paddle_tp.comm.placement import placement_of
from paddle_tp.fuse.libraries import FLEET, FORMERS, NLP, ancestry

_ADAPTERS = tuple(f"{library}.peft." for library in (NLP, FORMERS, FLEET))
_NESTED_CONFIGS = ("text_config", "llm_config")


def unwrap(model: Any) -> list[Any]:
    """LoRA's and fleet's wrappers from the outside in, and last the model itself."""
    if not isinstance(model, paddle.nn.Layer):
        raise TypeError(f"model must be a paddle.nn.Layer or None, got {type(model).__name__}.")
    children = dict(model.named_children())
    adapter = any(name.startswith(_ADAPTERS) for name in ancestry(model))
    fleets = type(model).__module__.startswith("paddle.distributed.")
    inner = children.get("model") if adapter else wrapped_model(model) if fleets else None
    return [model] if inner is None else [model, *unwrap(inner)]


def configured_vocabularies(model: Any) -> set[int]:
    config = getattr(model, "config", None)
    configs = [config, *(_setting(config, name) for name in _NESTED_CONFIGS)]
    return _sizes(_setting(each, "vocab_size") for each in configs)


def built_vocabularies(model: Any) -> set[int]:
    """The sizes that may be a vocabulary's, by the model's layers. A wrong guess costs little.

    A config names the vocabulary, which leaves only a padded one to be found. Without one, it may
    be that of any embedding, or the wider side of the last weight, as on a pipeline's last stage.
    """
    layers = model.sublayers(include_self=True)
    rows = _sizes(map(embedding_rows, layers))
    named = _sizes(vars(layer).get("vocab_size") for layer in layers)
    if configured := configured_vocabularies(model):
        return named | {size for size in rows if size == max(rows | configured)}
    matrices = [_dense_shape(each) for each in model.parameters() if each.ndim == 2]
    features = {min(shape) for shape in matrices[-1:]}
    return named | (rows - features) | {max(shape) for shape in matrices[-1:]}


def _dense_shape(weight: paddle.Tensor) -> list[int]:
    if (placement := placement_of(weight)) is not None:
        return list(placement.dense_shape)
    shape, group = list(weight.shape), tensor_parallel_group()
    if group is not None and weight.is_distributed:
        shape[getattr(weight, "split_axis", shape.index(max(shape)))] *= group.nranks
    return shape


def _setting(config: Any, name: str) -> Any:
    return config.get(name) if isinstance(config, dict) else getattr(config, name, None)


def _sizes(values: Any) -> set[int]:
    return {value for value in values if isinstance(value, int) and value > 1}
