"""Per-token log-probabilities and entropy, for DPO, GRPO and evaluation."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import paddle
from paddle import Tensor

from paddle_tp._paddle.autograd import custom_gradient
from paddle_tp._paddle.modes import entry_point, in_static_graph, without_amp
from paddle_tp._paddle.tensors import join, narrow
from paddle_tp.comm.groups import GroupArgument
from paddle_tp.head import eager
from paddle_tp.head.core.objectives import LogProbabilities
from paddle_tp.head.inputs.operands import Head
from paddle_tp.head.inputs.plan import make_plan
from paddle_tp.head.inputs.targets import Targets
from paddle_tp.head.traced import TracedTokens


@dataclass(frozen=True)
class LogProbs:
    """Each has the labels' shape. Where a token does not count, the floats are 0."""

    log_probs: Tensor  # of the label
    entropy: Tensor | None  # None unless asked for
    logsumexp: Tensor
    prediction: Tensor  # int64: the likeliest id, the lowest in a tie; or else `ignore_index`


@entry_point
def linear_log_probs(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Tensor | None = None,
    *,
    entropy: bool = False,
    transpose_y: bool = False,
    ignore_index: int = -100,
    token_weight: Tensor | None = None,
    shift: bool = False,
    softcap: float | None = None,
    temperature: float = 1.0,
    group: GroupArgument = "auto",
    vocab_size: int | None = None,
    sequence_parallel: bool = False,
    chunk_size: int | None = None,
    backend: str | None = None,
    sparse_grad: float | None = None,
) -> LogProbs:
    """What the softmax of `hidden @ weight + bias` says of each token, in one pass.

    The three float results are differentiable, and `token_weight` multiplies each. The other
    arguments are those of `linear_cross_entropy`. A step costs four matmuls; with a frozen head
    it costs two, as long as only `log_probs` reaches the loss.
    """
    plan = make_plan(
        [Head(hidden, weight, bias)],
        Targets(labels, token_weight),
        group,
        entropy=entropy,
        transpose_y=transpose_y,
        ignore_index=ignore_index,
        shift=shift,
        softcap=softcap,
        temperature=temperature,
        vocab_size=vocab_size,
        sequence_parallel=sequence_parallel,
        chunk_size=chunk_size,
        backend=backend,
        sparse_grad=sparse_grad,
    )
    plan.require_small_ids()
    objective = partial(LogProbabilities, plan.backend, plan.shard, entropy=plan.options.entropy)
    with without_amp():
        if in_static_graph():
            traced = TracedTokens(plan)
            table, counts = traced.results(objective), traced.like_labels(traced.counts)
            rows = [traced.like_labels(traced.weighted(table[i])) for i in range(3)]
            rows.append(traced.like_labels(table[3]))
        else:
            labels = plan.backend.upload(plan.tokens.labels)
            of_labels = objective(labels, sampler=plan.sampler())
            table = eager.per_token(plan, of_labels, outputs=4, weighted=3)
            rows = [_row(table, i, plan.shape) for i in range(4)]
            mask = np.zeros(plan.shape, bool)
            mask.flat[plan.tokens.rows] = True
            counts = paddle.to_tensor(mask)
        ids = rows[3].detach().astype("int64")
        if 0 not in plan.shape:
            ids = paddle.where(counts, ids, paddle.full_like(ids, plan.options.ignore_index))
    return LogProbs(rows[0], rows[2] if entropy else None, rows[1], ids)


def _row(table: Tensor, index: int, shape: list[int]) -> Tensor:
    """`table[index]`, in a way that stays in the autograd graph even if there are no tokens."""
    rows, tokens = table.shape

    def backward(gradient: Tensor) -> list[Tensor]:
        zeros = [paddle.zeros([n, tokens], gradient.dtype) for n in (index, rows - index - 1)]
        return [join([zeros[0], gradient.reshape([1, tokens]), zeros[1]], 0)]

    return custom_gradient(
        lambda x: paddle.assign(narrow(x, 0, index, index + 1)).reshape(shape), backward, [table]
    )
