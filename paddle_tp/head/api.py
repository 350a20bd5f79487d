"""The head's losses and log-probabilities: each picks an objective for the chunk loop.

A keyword has one meaning in all of them, so each hands its arguments to `prepare` by name.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
import paddle
from paddle import Tensor

from paddle_tp import _checks
from paddle_tp._paddle.groups import Group, hybrid_group
from paddle_tp._paddle.modes import dtype_name, entry_point, in_static_graph, is_tensor
from paddle_tp._paddle.tensors import sum_dtype
from paddle_tp.comm.agreement import Agreement
from paddle_tp.comm.groups import GroupArgument, check_group, world_group
from paddle_tp.head import autograd
from paddle_tp.head.objectives import (
    ClassWeight,
    CrossEntropy,
    Distillation,
    LogProbabilities,
    LogProbRows,
    MetricRows,
    Sampler,
    named,
)
from paddle_tp.head.picks import (
    REVERSE_KL_TAIL,
    PickedIds,
    PickedLogProbabilities,
    Picks,
    TeacherClasses,
    TopKDistillation,
)
from paddle_tp.head.prepare import Call, Options, prepare
from paddle_tp.head.traced import TracedTokens, refuse_static_graph
from paddle_tp.kernels.interface import Array, Divergence, SamplingBackend
from paddle_tp.kernels.portable import accurate_sum

Reduction = Literal["mean", "sum", "none"]


@dataclass(frozen=True)
class Metrics:
    """Tensors without gradients, the same on every rank. Nothing is read to the host for them.

    The means are plain: each token that counts has weight 1. They are 0 if no token counts.

    Attributes:
        tokens: how many tokens count, as an int64 scalar.
        accuracy: the share of them whose likeliest id is their label.
        entropy: the mean entropy of their softmaxes, in nats.
        prediction: int64, of the labels' shape. It is the likeliest id, the lowest in a tie, or
            `ignore_index` where a token does not count.
    """

    tokens: Tensor
    accuracy: Tensor
    entropy: Tensor
    prediction: Tensor


@entry_point
def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Tensor | None = None,
    *,
    transpose_y: bool = False,
    reduction: Reduction = "mean",
    ignore_index: int = -100,
    token_weight: Tensor | None = None,
    shift: bool = False,
    class_weight: Tensor | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    group: GroupArgument = "auto",
    vocab_size: int | None = None,
    sequence_parallel: bool = False,
    chunk_size: int | None = None,
    backend: str | None = None,
    sparse_grad: float | None = None,
    metrics: bool = False,
    float32_logits: bool = False,
) -> Any:
    """The cross entropy of `hidden @ weight + bias`, without ever holding those logits.

    With a group, `weight` and `bias` are this rank's slice of the vocabulary, in rank order and
    of any size. Every rank gets the full loss and the full hidden gradient. That takes one small
    all-gather a call, one of 3 or 4 numbers a token for each chunk, and one all-reduce backward.

    Args:
        hidden: [..., H].
        weight: [H, V] as in `nn.Linear`, or with `transpose_y` [V, H] as in `nn.Embedding`.
        labels: global ids, of hidden's leading shape.
        bias: [V].
        reduction: "mean" divides by the summed weight of the tokens that count, and is 0 if none
            does. "none" gives the labels' shape.
        ignore_index: tokens with this label do not count, and cost no matmul work.
        token_weight: multiplies each token's loss. A token of weight 0 does not count.
        shift: score position t against label t + 1, along the labels' last axis.
        class_weight: one weight for each entry of the whole true vocabulary.
        label_smoothing: the share of the target that is spread over the true vocabulary.
        z_loss: adds `z_loss * logsumexp**2` to each token's loss.
        softcap: turns each logit z into `softcap * tanh(z / softcap)`.
        temperature: divides the logits, after the softcap.
        group: the ranks that share the vocabulary, or None for a whole weight. "auto" is fleet's
            model-parallel group if the weight is a Parameter that `is_distributed`.
        vocab_size: the true vocabulary. Entries past it are padding, and take no part.
        sequence_parallel: `hidden` is this rank's slice of axis 0; the labels are whole.
        chunk_size: the most tokens whose logits exist at once. None follows a memory budget.
        backend: "portable", "cpu" or "cuda". None picks the fastest that fits.
        sparse_grad: a probability in (0, 1), such as 2**-12. Gradients then come from the entries
            at least that likely and from a random sample of the rest: unbiased, and much cheaper
            for a trained model on the "cpu" back end. The loss stays exact.
        metrics: also return `Metrics`, from the same matmuls.
        float32_logits: do not round the logits of half-precision inputs to their dtype.

    Returns:
        The loss in float32, or in float64 for float64 inputs. With `metrics`, (loss, `Metrics`).
    """
    with prepare("linear_cross_entropy", locals()) as call:
        return _cross_entropy(call)


@entry_point
def vocab_parallel_cross_entropy(
    logits: Tensor,
    labels: Tensor,
    *,
    reduction: Reduction = "mean",
    ignore_index: int = -100,
    token_weight: Tensor | None = None,
    shift: bool = False,
    class_weight: Tensor | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    group: GroupArgument = "auto",
    vocab_size: int | None = None,
    chunk_size: int | None = None,
    backend: str | None = None,
) -> Tensor:
    """`linear_cross_entropy` for logits [..., V] that exist already. They stay unchanged.

    With a group they are this rank's slice of the vocabulary. Logits do not say whether they are
    a slice, so above tensor degree 1 `group` must be given. Nothing is sent backward.
    """
    refuse_static_graph("vocab_parallel_cross_entropy")
    with prepare("vocab_parallel_cross_entropy", locals()) as call:
        return _cross_entropy(call)


def _cross_entropy(call: Call) -> Any:
    backend, shard, options, tokens = call.backend, call.shard, call.options, call.tokens
    objective = partial(
        CrossEntropy,
        backend,
        shard,
        smoothing=options.label_smoothing,
        z_loss=options.z_loss,
        metrics=options.metrics,
    )
    if options.metrics:
        call.require_small_ids()
    if in_static_graph():
        traced = TracedTokens(call)
        results = traced.results(objective)
        loss = traced.loss(results[0])
        return (loss, _traced_metrics(traced, results)) if options.metrics else loss
    class_weight = None
    if (whole := tokens.class_weight) is not None:
        of_shard = backend.upload(whole[shard.start : shard.start + shard.width])
        of_labels = backend.upload(whole[tokens.labels])
        class_weight = ClassWeight(of_shard, of_labels, float(whole.sum()))
    labels = backend.upload(tokens.labels)
    loss, results = autograd.loss(call, objective(labels, class_weight, sampler=_sampler(call)))
    return (loss, _eager_metrics(call, results)) if options.metrics else loss


def _sampler(call: Call) -> Sampler | None:
    """None where the gradient is exact. Each shard has its own offsets, whatever the chunks."""
    if call.options.sparse_grad is None or not isinstance(call.backend, SamplingBackend):
        return None
    offsets = np.random.default_rng([call.seed, call.shard.start]).random(len(call.tokens.rows))
    return Sampler(call.backend, call.options.sparse_grad, offsets)


def _eager_metrics(call: Call, results: Array) -> Metrics:
    count = paddle.full([], len(call.tokens.rows), "int64")
    prediction = _predicted_ids(call, results, MetricRows._fields.index("prediction"))
    if not len(call.tokens.rows):
        zero = paddle.zeros([], sum_dtype(dtype_name(call.inputs[0])))
        return Metrics(count, zero, zero.clone(), prediction)
    row = named(MetricRows, call.backend.to_tensor(results))
    right = row.prediction.astype("int64") == call.upload(call.tokens.labels)
    return _means(count, right, row.entropy, prediction)


def _traced_metrics(tokens: TracedTokens, results: Tensor) -> Metrics:
    row = named(MetricRows, results.detach())
    right = (row.prediction.astype("int64") == tokens.labels) & tokens.counts
    count = tokens.counts.astype("int64").sum()
    return _means(count, right, tokens.counted(row.entropy), tokens.ids(row.prediction))


def _means(count: Tensor, right: Tensor, entropy: Tensor, prediction: Tensor) -> Metrics:
    divisor = count.astype(entropy.dtype).clip(min=1)
    accuracy = right.astype("int64").sum().astype(entropy.dtype) / divisor
    return Metrics(count, accuracy, accurate_sum(entropy, 0) / divisor, prediction)


def _predicted_ids(call: Call, results: Array, row: int) -> Tensor:
    """That row of the results in the labels' shape, with `ignore_index` for the other tokens."""
    ids = paddle.full(call.shape, call.options.ignore_index, "int64")
    if not len(call.tokens.rows):
        return ids
    found = call.backend.to_tensor(results)[row].astype("int64")
    rows = call.upload(call.tokens.rows)
    return paddle.scatter(ids.reshape([-1]), rows, found).reshape(call.shape)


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
    with prepare("linear_log_probs", locals()) as call:
        call.require_small_ids()
        return _traced_log_probs(call) if in_static_graph() else _eager_log_probs(call)


def _traced_log_probs(call: Call) -> LogProbs:
    tokens, entropy = TracedTokens(call), call.options.entropy
    objective = partial(LogProbabilities, call.backend, call.shard, entropy=entropy)
    row = named(LogProbRows, tokens.results(objective))

    def shaped(values: Tensor) -> Tensor:
        return tokens.like_labels(tokens.weighted(values))

    return LogProbs(
        shaped(row.log_prob),
        shaped(row.entropy) if entropy else None,
        shaped(row.logsumexp),
        tokens.ids(row.prediction),
    )


def _eager_log_probs(call: Call) -> LogProbs:
    backend, shard, tokens, entropy = call.backend, call.shard, call.tokens, call.options.entropy
    labels, selected = backend.upload(tokens.labels), None
    plain = LogProbabilities(backend, shard, labels, sampler=_sampler(call), entropy=entropy)
    if tokens.ids is None:
        row = LogProbRows(*range(plain.size))  # where each lies among the results
        op = autograd.PerTokenOp(call, plain, row.entropy + 1)
        table = op.apply(call.inputs)
    else:
        empty = tokens.ids == call.options.ignore_index
        no_label_is = np.zeros((len(empty), 1), bool)
        picks = Picks.of(np.c_[tokens.labels, tokens.ids], np.c_[no_label_is, empty])
        objective = PickedLogProbabilities(PickedIds.of(backend, shard, picks), plain)
        row = LogProbRows(*range(objective.size - plain.size, objective.size))._replace(log_prob=0)
        op = autograd.PerTokenOp(call, objective, row.entropy + 1, trims=False)
        table = op.apply(call.inputs)
        selected = op.slots(table, picks.slots[:, 1:])
    return LogProbs(
        op.row(table, row.log_prob),
        op.row(table, row.entropy) if entropy else None,
        op.row(table, row.logsumexp),
        _predicted_ids(call, op.results, row.prediction),
        selected,
    )


@entry_point
def linear_distillation(
    hidden: Tensor,
    weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    *,
    divergence: Literal["forward_kl", "reverse_kl", "jsd"] = "forward_kl",
    beta: float = 0.5,
    labels: Tensor | None = None,
    bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    teacher_transpose_y: bool | None = None,
    teacher_softcap: float | None = None,
    transpose_y: bool = False,
    reduction: Reduction = "mean",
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
    float32_logits: bool = False,
) -> Tensor:
    """The divergence between two heads' softmaxes, without holding either's logits.

    The heads may differ in hidden size, padding and shard sizes. The teacher gets no gradient.
    Each chunk takes two small all-gathers: the normalisers, then the divergence's sums. Where the
    shards differ, the ranks first exchange the teacher's entries between the two sets of cuts.

    Args:
        divergence: "forward_kl" is KL(teacher || student), "reverse_kl" is KL(student ||
            teacher), and "jsd" is `beta * KL(teacher || m) + (1 - beta) * KL(student || m)`.
        beta: the teacher's share of the mixture m, in (0, 1).
        labels: only select the tokens that count. Without them, all do.
        teacher_transpose_y: None follows `transpose_y`.
        teacher_softcap: the teacher's own; `softcap` is the student's alone.
        temperature: applies to both heads. The result is not multiplied by its square.

    The other arguments are those of `linear_cross_entropy`.
    """
    refuse_static_graph("linear_distillation")
    with prepare("linear_distillation", locals(), needs_labels=False) as call:
        labels = call.backend.upload(call.tokens.labels)
        objective = Distillation(call.backend, call.shard, labels, _divergence(call.options))
        return autograd.loss(call, objective)[0]


@entry_point
def linear_top_k_distillation(
    hidden: Tensor,
    weight: Tensor,
    teacher_log_probs: Tensor,
    teacher_ids: Tensor,
    bias: Tensor | None = None,
    *,
    divergence: Literal["forward_kl", "reverse_kl", "jsd"] = "forward_kl",
    beta: float = 0.5,
    tail: bool = True,
    labels: Tensor | None = None,
    transpose_y: bool = False,
    reduction: Reduction = "mean",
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
    float32_logits: bool = False,
) -> Tensor:
    """The divergence of a head's softmax from a teacher's stored top-k, or from sparse soft labels.

    It costs the matmuls of a cross entropy, and one all-gather of K + 3 numbers a token for each
    chunk. The teacher gets no gradient.

    Args:
        teacher_log_probs: [..., K], over the teacher's whole vocabulary, as `linear_top_k` returns
            them. They align with `hidden`, never shift, and are whole under `sequence_parallel`.
        teacher_ids: [..., K]. A slot that holds `ignore_index` is empty, and repeated ids add
            their probabilities. A token with only empty slots does not count.
        divergence: as in `linear_distillation`, like `beta`.
        tail: if true, all other ids together are one more class on both sides. Under reverse KL
            the teacher gives it at least 1e-7. If false, both sides are renormalised over the K.
        labels: only select the tokens that count. Without them, all do.
        temperature: applies to the student alone, like `softcap`.

    The other arguments are those of `linear_cross_entropy`.
    """
    refuse_static_graph("linear_top_k_distillation")
    with prepare("linear_top_k_distillation", locals(), needs_labels=False) as call:
        options, ids, log_probs = call.options, call.tokens.ids, call.tokens.teacher_log_probs
        assert ids is not None and log_probs is not None
        picks = Picks.of(ids, ids == options.ignore_index)
        least_tail = REVERSE_KL_TAIL * (divergence == "reverse_kl") if options.tail else None
        teacher = TeacherClasses.of(picks, log_probs, dtype_name(teacher_log_probs), least_tail)
        objective = TopKDistillation(
            PickedIds.of(call.backend, call.shard, picks),
            call.backend.upload(teacher.log_probs.T),
            call.backend.upload(teacher.tail_is_rounding.astype(np.float64)),
            _divergence(options),
            tail=options.tail,
        )
        return autograd.loss(call, objective)[0]


def _divergence(options: Options) -> Divergence:
    return Divergence({"forward_kl": 1.0, "reverse_kl": 0.0}.get(options.divergence, options.beta))


@dataclass(frozen=True)
class TokenCount:
    """The result of `count_tokens`: the summed weight of all tokens, and the ranks it spans."""

    total: float  # the summed weight of the tokens that count: without weights, their number
    ranks: int  # over which it was summed

    @property
    def scale(self) -> float:
        """What to multiply each `reduction="sum"` loss by, given that ranks average gradients."""
        return self.ranks / self.total if self.total else 0.0


def count_tokens(
    labels: Tensor | Sequence[Tensor],
    *,
    ignore_index: int = -100,
    token_weight: Tensor | Sequence[Tensor] | None = None,
    shift: bool = False,
    class_weight: Tensor | None = None,
    group: GroupArgument = "auto",
) -> TokenCount:
    """What `reduction="mean"` would divide by, had all micro-batches of all ranks been one batch.

    `labels` and `token_weight` hold one tensor for each micro-batch of this rank. `group` is the
    ranks that see different data: "auto" is fleet's data-parallel and sharding groups, or all
    ranks where only `init_parallel_env` has run. One small all-gather for each.
    """
    refuse_static_graph("count_tokens")
    total, ranks = 0.0, 1
    for index, peers in enumerate(_data_groups(group) or [None]):
        with Agreement(peers, "count_tokens") as agreement:
            if index == 0:
                options = Options.of({"ignore_index": ignore_index, "shift": shift})
                total = _local_total(labels, token_weight, class_weight, options)
            agreement.tell(int(np.float64(total).view(np.int64)))
        total = float(np.array(agreement.told, np.int64).view(np.float64).sum())
        ranks *= len(agreement.told)
    return TokenCount(total, ranks)


def _data_groups(group: GroupArgument) -> list[Group | None]:
    if not isinstance(group, str):
        return [check_group(group)]
    _checks.choice("group, as a string,", group, ["auto"])
    if (hybrid := hybrid_group()) is not None:
        groups = [hybrid.get_data_parallel_group(), hybrid.get_sharding_parallel_group()]
        return [peers for peers in groups if check_group(peers)]
    return [world_group()]


def _local_total(
    labels: Tensor | Sequence[Tensor],
    token_weight: Tensor | Sequence[Tensor] | None,
    class_weight: Tensor | None,
    options: Options,
) -> float:
    batches = _as_list("labels", labels)
    weights = (
        [None] * len(batches) if token_weight is None else _as_list("token_weight", token_weight)
    )
    if len(weights) != len(batches):
        raise ValueError(
            f"token_weight has {len(weights)} micro-batches, and labels has {len(batches)}."
        )
    total = 0.0
    for batch, weight in zip(batches, weights, strict=True):
        given = {"labels": batch, "token_weight": weight, "class_weight": class_weight}
        targets = options.targets(given)
        tokens = targets.read()
        if tokens.class_weight is not None:
            targets.check_vocabulary(tokens, len(tokens.class_weight))
        total += float(tokens.shares().sum())
    return total


def _as_list(name: str, value: Tensor | Sequence[Tensor]) -> list[Tensor]:
    if is_tensor(value):
        return [value]
    if not isinstance(value, Sequence):
        raise TypeError(f"{name} must be a tensor or a list of them, got {type(value).__name__}.")
    return list(value)
