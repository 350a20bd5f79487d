"""PaddleNLP's `fused_head_and_loss_fn` and `FusedHeadAndCrossEntropy`."""

import math
from typing import Any

from paddle import Tensor
from paddle.autograd import PyLayer

from paddle_tp import _checks
from paddle_tp._paddle.groups import Group
from paddle_tp._paddle.modes import entry_point, is_tensor
from paddle_tp._paddle.tensors import shape_of
from paddle_tp.comm.groups import tensor_parallel_group
from paddle_tp.head.api.cross_entropy import linear_cross_entropy


@entry_point
def fused_head_and_loss_fn(
    hidden_states: Tensor,
    lm_head_weight: Tensor,
    lm_head_bias: Tensor | None,
    labels: Tensor,
    loss_mask: Tensor | None,
    transpose_y: bool,
    num_embeddings: int,
    tensor_parallel_degree: int,
    tensor_parallel_output: bool,
    fused_linear: bool,
    loop_chunk_size: int,
    return_token_loss: bool,
    ignore_index: int,
) -> Tensor:
    """`linear_cross_entropy` under PaddleNLP's signature.

    `loss_mask` is its `token_weight`, `num_embeddings` its `vocab_size` and `loop_chunk_size` its
    `chunk_size`. `return_token_loss` gives each token's loss instead of the mean. A
    `tensor_parallel_degree` of 1 means a whole weight; any other must be fleet's, and means a
    shard. `tensor_parallel_output` and `fused_linear` change no result, and are ignored.
    """
    return linear_cross_entropy(
        hidden_states,
        lm_head_weight,
        _like_tokens(labels, hidden_states),
        lm_head_bias,
        transpose_y=transpose_y,
        reduction="none" if return_token_loss else "mean",
        ignore_index=ignore_index,
        token_weight=_like_tokens(loss_mask, hidden_states),
        group=_group_of_degree(tensor_parallel_degree),
        vocab_size=num_embeddings,
        chunk_size=loop_chunk_size,
    )


class FusedHeadAndCrossEntropy(PyLayer):
    """`FusedHeadAndCrossEntropy.apply` takes the arguments of `fused_head_and_loss_fn`."""

    # Inside a PyLayer's forward, `no_grad` cannot be seen. So `apply` is the function that looks
    # first, and then enters the head's own PyLayer.
    apply: Any = staticmethod(fused_head_and_loss_fn)


def _group_of_degree(degree: int) -> Group | None:
    if _checks.integer("tensor_parallel_degree", degree) in (1, -1):  # -1 is the libraries' "unset"
        return None
    group = tensor_parallel_group()
    if group is None or group.nranks != degree:
        raise ValueError(
            f"tensor_parallel_degree is {degree}, but fleet's tensor degree is "
            f"{group.nranks if group else 1}. Pass 1 for a whole weight, or fleet's for a shard."
        )
    return group


def _like_tokens(x: Any, hidden: Tensor) -> Any:
    """PaddleNLP flattens labels and masks, so it takes any shape with one entry a token."""
    if not (is_tensor(x) and is_tensor(hidden)):
        return x
    shape = list(hidden.shape)[:-1]
    if -1 in (*shape, *x.shape):
        return x.reshape(shape_of(hidden)[:-1])
    return x.reshape(shape) if math.prod(x.shape) == math.prod(shape) else x
