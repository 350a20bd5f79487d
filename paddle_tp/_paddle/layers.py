"""The settings of Paddle's own layers."""

from typing import Any

import paddle


def to_param_attr(attr: Any) -> paddle.ParamAttr:
    """A ParamAttr from anything that a layer's `weight_attr` may be."""
    if attr is False:
        raise ValueError("weight_attr=False would leave the layer without its weight.")
    return paddle.ParamAttr._to_attr(attr)


def norm_epsilon(layer: Any) -> float | None:
    """That of Paddle's, PaddleNLP's or our own norm layers."""
    names = ("_epsilon", "epsilon", "variance_epsilon", "eps")
    return next((getattr(layer, name) for name in names if hasattr(layer, name)), None)


def embedding_padding_index(layer: paddle.nn.Embedding) -> int | None:
    return layer._padding_idx


def layer_norm_shape(layer: paddle.nn.LayerNorm) -> list[int]:
    return layer._normalized_shape
