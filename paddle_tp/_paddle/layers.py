"""The settings of Paddle's own layers."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import paddle

PARAMETER_TABLE, BUFFER_TABLE = "_parameters", "_buffers"
_HOOK_TABLES = ("_forward_pre_hooks", "_forward_post_hooks")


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


def parameter_table(layer: paddle.nn.Layer) -> dict[str, Any]:
    """The dict in which a layer looks its own parameters up."""
    return vars(layer)[PARAMETER_TABLE]


def buffer_table(layer: paddle.nn.Layer) -> dict[str, Any]:
    """That of its buffers. Paddle also keeps there any other tensor that is an attribute."""
    return vars(layer)[BUFFER_TABLE]


def children_of(layer: paddle.nn.Layer) -> dict[str, Any]:
    return vars(layer)["_sub_layers"]


def forward_hooks(layer: paddle.nn.Layer) -> dict[int, Any]:
    """Those before and after `forward`, by numbers that no other hook has."""
    return {key: hook for name in _HOOK_TABLES for key, hook in vars(layer)[name].items()}


@contextmanager
def only_hooks(model: paddle.nn.Layer, keys: Collection[int]) -> Iterator[None]:
    """In this block, the model's other `forward_hooks` do not run."""
    tables = [(vars(x), n, vars(x)[n]) for x in model.sublayers(True) for n in _HOOK_TABLES]
    try:
        for state, name, hooks in tables:
            state[name] = type(hooks)((key, hook) for key, hook in hooks.items() if key in keys)
        yield
    finally:
        for state, name, hooks in tables:
            state[name] = hooks


def embedding_extras(layer: paddle.nn.Embedding) -> list[str]:
    """Those of its options, other than `padding_idx`, that make it more than a lookup."""
    names = ("max_norm", "sparse", "scale_grad_by_freq")
    return [name for name in names if getattr(layer, f"_{name}", None)]


def exchange_data(x: paddle.Tensor, value: paddle.Tensor) -> paddle.Tensor:
    """Give the object `x` the memory and shape of `value`, and return its old ones."""
    before = paddle.empty([0], x.dtype)
    before.get_tensor()._share_data_with(x.get_tensor())
    x.get_tensor()._share_data_with(value.get_tensor())
    return before


def exchange_gradient(
    parameter: paddle.Tensor, value: paddle.Tensor | None
) -> paddle.Tensor | None:
    """Make `value` the parameter's gradient, and return the one before."""
    before = parameter.grad
    if before is not None:
        before = before.clone()
        parameter.clear_gradient(False)
    if value is not None:
        parameter._copy_gradient_from(value)
    return before
