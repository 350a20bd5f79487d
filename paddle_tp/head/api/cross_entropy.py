"""Cross entropy over a sharded vocabulary, from a head or from logits."""

from functools import partial
from typing import Any, Literal

from paddle import Tensor

from paddle_tp._paddle.modes import entry_point, in_static_graph, without_amp
from paddle_tp.comm.groups import GroupArgument
from paddle_tp.head import eager
from paddle_tp.head.api.metrics import eager_metrics, traced_metrics
from paddle_tp.head.core.objectives import ClassWeight, CrossEntropy
from paddle_tp.head.inputs.heads import HeadTensors
from paddle_tp.head.inputs.options import (
    Counting,
    CrossEntropyOptions,
    Execution,
    Options,
    Scoring,
    Sharding,
)
from paddle_tp.head.inputs.plan import HeadCall, Plan, make_plan
from paddle_tp.head.inputs.targets import Targets
from paddle_tp.head.traced import TracedTokens, refuse_static_graph

Reduction = Literal["mean", "sum", "none"]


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
    options = Options(
        CrossEntropyOptions(label_smoothing, z_loss, metrics),
        Scoring(transpose_y, softcap, temperature),
        Counting(ignore_index, shift, reduction),
        Sharding(vocab_size, sequence_parallel),
        Execution(chunk_size, backend, sparse_grad, float32_logits),
    )
    head = HeadTensors(hidden, weight, bias, options.scoring)
    targets = Targets(labels, token_weight, class_weight)
    return _cross_entropy(
        make_plan(HeadCall("linear_cross_entropy", [head], targets, options), group)
    )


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
    options = Options(
        CrossEntropyOptions(label_smoothing, z_loss),
        Scoring(False, softcap, temperature),
        Counting(ignore_index, shift, reduction),
        Sharding(vocab_size),
        Execution(chunk_size, backend),
    )
    head = HeadTensors(logits, None, None, options.scoring, stored=True)
    targets = Targets(labels, token_weight, class_weight)
    call = HeadCall("vocab_parallel_cross_entropy", [head], targets, options)
    return _cross_entropy(make_plan(call, group))


def _cross_entropy(plan: Plan[CrossEntropyOptions]) -> Any:
    backend, shard, own = plan.backend, plan.shard, plan.options.own
    objective = partial(
        CrossEntropy,
        backend,
        shard,
        smoothing=own.label_smoothing,
        z_loss=own.z_loss,
        metrics=own.metrics,
    )
    if own.metrics:
        plan.require_small_ids()
    if in_static_graph():
        with without_amp():
            tokens = TracedTokens(plan)
            results = tokens.results(objective)
            loss = tokens.loss(results[0])
            return (loss, traced_metrics(tokens, results)) if own.metrics else loss
    labels, class_weight = plan.tokens.labels, None
    if (whole := plan.tokens.class_weight) is not None:
        of_shard = whole[shard.start : shard.start + shard.width]
        class_weight = ClassWeight(
            backend.upload(of_shard), backend.upload(whole[labels]), float(whole.sum())
        )
    of_labels = objective(backend.upload(labels), class_weight, sampler=plan.sampler())
    loss, results = eager.loss(plan, of_labels)
    return (loss, eager_metrics(plan, results)) if own.metrics else loss
