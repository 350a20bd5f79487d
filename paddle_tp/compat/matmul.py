"""PaddleNLP's `parallel_matmul` and `parallel_linear`."""

from collections.abc import Callable
from contextvars import ContextVar

from paddle import Tensor

from paddle_tp._paddle.groups import Group
from paddle_tp._paddle.modes import device_type, entry_point, in_static_graph
from paddle_tp.comm import collectives
from paddle_tp.comm.groups import tensor_parallel_group
from paddle_tp.ops.matmul import check_linear, linear

_NAMES = ("lm_output", "logit_weights")
# What computes the logits, given a function that makes them and their factors. `patch` sets it.
head: ContextVar[Callable[..., Tensor] | None] = ContextVar("head", default=None)


@entry_point
def parallel_matmul(
    lm_output: Tensor,
    logit_weights: Tensor,
    tensor_parallel_output: bool = True,
    training: bool = True,
) -> Tensor:
    """Logits from a [V, H] weight, or from this rank's [V / P, H] shard of it.

    The weight is a shard if fleet's tensor degree is above 1 and it `is_distributed`. A static
    graph loses that flag, so there the degree alone decides. A shard's logits are gathered unless
    `tensor_parallel_output`. On an XPU that has `paddle_xpu`, its `parallel_matmul` does the
    work; `training` is only for that.
    """
    if device_type() == "xpu" and (layer := xpu_layer()) is not None:
        return layer()(
            lm_output,
            logit_weights,
            tensor_parallel_output=tensor_parallel_output,
            training=training,
        )
    group = group_of(logit_weights)
    return logits(_NAMES, lm_output, logit_weights, None, True, group, tensor_parallel_output)


@entry_point
def parallel_linear(
    lm_output: Tensor,
    logit_weights: Tensor,
    bias: Tensor | None,
    tensor_parallel_output: bool = True,
) -> Tensor:
    """As `parallel_matmul`, for an [H, V] weight and a bias that is sharded with it."""
    group = group_of(logit_weights)
    return logits(_NAMES, lm_output, logit_weights, bias, False, group, tensor_parallel_output)


def logits(
    names: tuple[str, str],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    transpose_y: bool,
    group: Group | None,
    keep_sharded: bool,
) -> Tensor:
    """Behind every `parallel_matmul`: ours, and those that `patch()` puts into the libraries."""
    check_linear(names, x, weight, bias, transpose_y)

    def make() -> Tensor:
        shard = linear(collectives.copy(x, group), weight, bias, transpose_y)
        return shard if keep_sharded else collectives.gather(shard, group, axis=-1)

    if (defer := head.get()) is None:
        return make()
    return defer(
        make, x, weight, bias, transpose_y=transpose_y, group=group, gathered=not keep_sharded
    )


def group_of(weight: Tensor) -> Group | None:
    sharded = in_static_graph() or getattr(weight, "is_distributed", False)
    return tensor_parallel_group() if sharded else None


def xpu_layer() -> Callable[[], Callable[..., Tensor]] | None:
    try:
        from paddle_xpu.layers.nn import parallel_matmul as layer
    except ImportError:
        return None
    return layer
