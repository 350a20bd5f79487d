"""PaddleNLP's `fused_head_and_loss_fn` and `FusedHeadAndCrossEntropy`."""

import inspect
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from paddle import Tensor
from paddle.autograd import PyLayer

from paddle_tp import _checks
from paddle_tp._paddle.autograd import Gradients, custom_gradient
from paddle_tp._paddle.groups import Group
from paddle_tp._paddle.modes import entry_point, in_static_graph, is_tensor
from paddle_tp._paddle.sites import current_modes
from paddle_tp._paddle.tensors import shape_of
from paddle_tp.comm.groups import tensor_parallel_group
from paddle_tp.head.api import linear_cross_entropy
from paddle_tp.head.autograd import loss_op
from paddle_tp.head.objectives import CrossEntropy
from paddle_tp.head.prepare import prepare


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
    `tensor_parallel_degree` of 1 or -1 means a whole weight; any other must be fleet's, and means a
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


_SIGNATURE = inspect.signature(fused_head_and_loss_fn)


def _with_fused_signature(method: Callable[..., Tensor]) -> Callable[..., Tensor]:
    cls = inspect.Parameter("cls", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    signature = _SIGNATURE.replace(parameters=[cls, *_SIGNATURE.parameters.values()])
    vars(method)["__signature__"] = signature
    return entry_point(method)


class FusedHeadAndCrossEntropy(PyLayer):
    """`fused_head_and_loss_fn` as a PyLayer: `apply` takes the same arguments.

    For a mean, `forward` makes the loss and the gradients chunk by chunk, and `backward` scales
    them. For per-token losses `backward` makes the logits again. With a sharded vocabulary it
    also sums the hidden states' gradient over the ranks.
    """

    @staticmethod
    def forward(
        ctx: Any,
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
        """The loss. `ctx.modes` has the caller's grad mode and `auto_cast`, which Paddle hides."""
        arguments = {
            "hidden": hidden_states,
            "weight": lm_head_weight,
            "bias": lm_head_bias,
            "labels": _like_tokens(labels, hidden_states),
            "token_weight": _like_tokens(loss_mask, hidden_states),
            "transpose_y": transpose_y,
            "reduction": "none" if return_token_loss else "mean",
            "ignore_index": ignore_index,
            "group": _group_of_degree(tensor_parallel_degree),
            "vocab_size": num_embeddings,
            "chunk_size": loop_chunk_size,
        }
        with ctx.modes(), prepare("linear_cross_entropy", arguments) as call:
            ids = call.backend.upload(call.tokens.labels)
            ctx.chunks = loss_op(call, CrossEntropy(call.backend, call.shard, ids))
        ctx.saved = call.inputs if return_token_loss else ()
        loss = ctx.chunks.forward(*call.inputs)
        return loss.reshape(call.shape) if return_token_loss else loss

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        """The gradients of the hidden states, the weight and the bias; None for frozen ones."""
        upstream = gradient.reshape([1, math.prod(gradient.shape)]) if ctx.saved else gradient
        return ctx.chunks.backward(upstream, *ctx.saved)

    @classmethod
    @_with_fused_signature
    def apply(cls, *args: Any, **kwargs: Any) -> Tensor:
        """Run `forward`, with `backward` behind the guards that a bare PyLayer lacks.

        It honours `no_grad`, hooks and `main_grad`, works in a static graph, and raises where a
        second backward pass would crash the process.
        """
        return _apply(cls, *_SIGNATURE.bind(*args, **kwargs).args)


def _apply(cls: type[FusedHeadAndCrossEntropy], *arguments: Any) -> Tensor:
    inputs, settings = arguments[:3], arguments[3:]
    if in_static_graph() or not all(x is None or is_tensor(x) for x in inputs):
        return fused_head_and_loss_fn(*arguments)  # which traces it, or names the bad argument
    ctx = SimpleNamespace(modes=current_modes())
    return custom_gradient(
        lambda *inputs: cls.forward(ctx, *inputs, *settings),
        lambda gradient, *unchanged: cls.backward(ctx, gradient),
        inputs,
        save_inputs=bool(arguments[-2]),  # `return_token_loss`: backward needs them unchanged
    )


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
