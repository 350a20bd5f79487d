"""Per-token log-probabilities and entropy, for DPO, GRPO and evaluation."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import paddle
from paddle import Tensor

from paddle_tp._paddle.autograd import custom_gradient
from paddle_tp._paddle.modes import entry_point, in_static_graph, without_amp
from paddle_tp._paddle.tensors import join, narrow, pad
from paddle_tp.comm.groups import GroupArgument
from paddle_tp.head import eager
from paddle_tp.head.api.metrics import as_tensor, predicted_ids
from paddle_tp.head.core.objectives import LogProbabilities, LogProbRows, named
from paddle_tp.head.core.picked import PickedIds, PickedLogProbabilities
from paddle_tp.head.inputs.heads import HeadTensors
from paddle_tp.head.inputs.options import (
    Counting,
    Execution,
    LogProbOptions,
    Options,
    Scoring,
    Sharding,
)
from paddle_tp.head.inputs.picks import Picks
from paddle_tp.head.inputs.plan import HeadCall, Plan, make_plan
from paddle_tp.head.inputs.targets import Targets
from paddle_tp.head.traced import TracedTokens, refuse_static_graph


@dataclass(frozen=True)
class LogProbs:
    """Each has the labels' shape. Where a token does not count, the floats are 0.

    Attributes:
        log_probs: the label's log-probability.
        entropy: that of the softmax, in nats; None unless asked for.
        logsumexp: the softmax's normaliser.
        prediction: int64. It is the likeliest id, the lowest in a tie, or `ignore_index` where a
            token does not count.
        selected: the log-probabilities at `ids`, in their shape; None without `ids`.
    """

    log_probs: Tensor
    entropy: Tensor | None
    logsumexp: Tensor
    prediction: Tensor
    selected: Tensor | None = None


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
    ids: Tensor | None = None,
    float32_logits: bool = False,
) -> LogProbs:
    """What the softmax of `hidden @ weight + bias` says of each token, in one pass.

    The float results are differentiable, and `token_weight` multiplies each. A step costs four
    matmuls. With a frozen head it costs two, as long as only `log_probs` reaches the loss and
    there are no `ids`.

    Args:
        entropy: also return each token's entropy.
        ids: the labels' shape and then an axis of K ids, whose log-probabilities come back as
            `selected`. They move with the labels under `shift`, and may repeat. A slot that
            holds `ignore_index` gives 0 and no gradient. Each chunk's all-gather grows by K
            numbers a token, and `sparse_grad` then leaves the gradient exact.

    The other arguments are those of `linear_cross_entropy`.
    """
    if ids is not None:
        refuse_static_graph("linear_log_probs with ids")
    options = Options(
        LogProbOptions(entropy),
        Scoring(transpose_y, softcap, temperature),
        Counting(ignore_index, shift),
        Sharding(vocab_size, sequence_parallel),
        Execution(chunk_size, backend, sparse_grad, float32_logits),
    )
    head = HeadTensors(hidden, weight, bias, options.scoring)
    targets = Targets(labels, token_weight, ids=ids)
    plan = make_plan(HeadCall("linear_log_probs", [head], targets, options), group)
    plan.require_small_ids()
    with without_amp():
        return _traced(plan) if in_static_graph() else _eager(plan)


def _traced(plan: Plan[LogProbOptions]) -> LogProbs:
    tokens, entropy = TracedTokens(plan), plan.options.own.entropy
    objective = partial(LogProbabilities, plan.backend, plan.shard, entropy=entropy)
    row = named(LogProbRows, tokens.results(objective))

    def shaped(values: Tensor) -> Tensor:
        return tokens.like_labels(tokens.weighted(values))

    return LogProbs(
        shaped(row.log_prob),
        shaped(row.entropy) if entropy else None,
        shaped(row.logsumexp),
        tokens.ids(row.prediction),
    )


def _eager(plan: Plan[LogProbOptions]) -> LogProbs:
    backend, tokens, entropy = plan.backend, plan.tokens, plan.options.own.entropy
    labels, selected = backend.upload(tokens.labels), None
    plain = LogProbabilities(backend, plan.shard, labels, sampler=plan.sampler(), entropy=entropy)
    if tokens.ids is None:
        row = LogProbRows(*range(plain.size))  # where each lies among the results
        table, results = eager.per_token(plan, plain, row.entropy + 1, mostly_first=True)
    else:
        empty = tokens.ids == plan.options.counting.ignore_index
        no_label_is = np.zeros((len(empty), 1), bool)
        picks = Picks.of(np.c_[tokens.labels, tokens.ids], np.c_[no_label_is, empty])
        objective = PickedLogProbabilities(picked_ids(plan, picks), plain)
        row = LogProbRows(*range(objective.size - plain.size, objective.size))._replace(log_prob=0)
        table, results = eager.per_token(plan, objective, row.entropy + 1, mostly_first=False)
        selected = _slots(plan, table, picks.slots[:, 1:])
    return LogProbs(
        _row(table, row.log_prob, plan.shape),
        _row(table, row.entropy, plan.shape) if entropy else None,
        _row(table, row.logsumexp, plan.shape),
        predicted_ids(plan, results, row.prediction),
        selected,
    )


def picked_ids(plan: Plan, picks: Picks) -> PickedIds:
    backend = plan.backend
    floats = backend.upload(picks.ids.T.astype(np.float64))
    return PickedIds(backend, plan.shard, backend.upload(picks.ids), floats)


def _row(table: Tensor, index: int, shape: list[int]) -> Tensor:
    """`table[index]`, in a way that stays in the autograd graph even if there are no tokens."""
    rows, tokens = table.shape

    def backward(gradient: Tensor) -> list[Tensor]:
        zeros = [paddle.zeros([n, tokens], gradient.dtype) for n in (index, rows - index - 1)]
        return [join([zeros[0], gradient.reshape([1, tokens]), zeros[1]], 0)]

    return custom_gradient(
        lambda x: paddle.assign(narrow(x, 0, index, index + 1)).reshape(shape), backward, [table]
    )


def _slots(plan: Plan, table: Tensor, slots: np.ndarray) -> Tensor:
    """For each token that counts, the rows of `table` that `slots` names; 0 for -1."""
    shape, table_shape = [*plan.shape, slots.shape[1]], list(table.shape)
    tokens, size, rows = table_shape[1], math.prod(table_shape), plan.tokens.rows
    if not tokens:
        return custom_gradient(
            lambda x: paddle.zeros(shape, x.dtype),
            lambda gradient: [paddle.zeros(table_shape, gradient.dtype)],
            [table],
        )
    places = np.full((tokens, slots.shape[1]), size)  # of a zero that follows the flat table
    places[rows] = np.where(slots < 0, size, slots * tokens + rows[:, None])
    index = as_tensor(plan, places.reshape(-1))

    def forward(x: Tensor) -> Tensor:
        return paddle.gather(pad(x.reshape([-1]), 0, size + 1), index).reshape(shape)

    def backward(gradient: Tensor) -> list[Tensor]:
        zeros = paddle.zeros([size + 1], gradient.dtype)
        sums = paddle.scatter_nd_add(zeros, index.unsqueeze(1), gradient.reshape([-1]))
        return [sums[:size].reshape(table_shape)]

    return custom_gradient(forward, backward, [table])
