"""Paddle's cross entropies, on lazy logits.

Only the kernel that gives each token's loss is replaced. Class weights and the reduction are
applied by Paddle's own code, so they mean exactly what they mean without the patch.
"""

from contextlib import nullcontext
from typing import Any

import paddle
from paddle import Tensor

from paddle_tp._paddle.modes import amp_dtype, dtype_name, without_amp
from paddle_tp._paddle.tensors import INTEGERS, cast, to_host
from paddle_tp.fuse import lazy
from paddle_tp.fuse.call import Call, suspended
from paddle_tp.fuse.lazy import Function, Logits, factors_of, stay_lazy
from paddle_tp.fuse.products import bound_arguments, is_same_group
from paddle_tp.fuse.rules import Factors
from paddle_tp.head.api import linear_cross_entropy
from paddle_tp.head.autograd import Expectation, expecting_equal_gradients


def fused_loss(call: Call, logits: Logits, labels: Tensor, **options: Any) -> Tensor:
    """`linear_cross_entropy` of lazy logits. `labels` has one entry a token, in any shape."""
    factors, report, product = logits._node.factors, call.report, logits._product
    measured = call.options.metrics and not call.losses
    # Gradients that are made in forward are kept until backward. A criterion that works through
    # its logits in slices would keep a weight gradient for each.
    report.weighs_tokens |= any(each.missed for each in report.expectations)
    early = not (report.weighs_tokens or product.fused)
    expecting = expecting_equal_gradients() if early else nullcontext(Expectation())
    with suspended(), without_amp(), expecting as expectation:
        loss = linear_cross_entropy(
            **factors.arguments(labels),
            **options,
            sparse_grad=call.options.sparse_grad,
            metrics=measured,
        )
        if measured:
            loss, metrics = loss
            report.record(metrics, call.training)
    report.expectations.append(expectation)
    call.losses += 1
    report.fused += 1
    product.note_loss(loss)
    return loss


def cross_entropy_kernel(call: Call, stock: Function, *args: Any) -> Any:
    """The kernel also returns the softmax, which is lazy too, and which most callers drop."""
    logits, label, soft_label, use_softmax, _, ignore_index, axis = args
    z = factors_of(logits)
    plain = z is not None and use_softmax and not soft_label and not z.is_shard
    if not (z and plain and _has_label_per_token(z, label, axis) and stay_lazy(logits)):
        return _unfused(call, logits, "a cross entropy that cannot be fused", stock, args, {})
    softmax = lazy.derive(z, lambda *args: stock(*args)[0], args, {}, is_logits=False)
    return softmax, _token_losses(call, logits, label, ignore_index)


def parallel_cross_entropy(call: Call, stock: Function, *args: Any, **kwargs: Any) -> Any:
    given = bound_arguments(stock, args, kwargs)
    logits, label, z = given["logits"], given["label"], factors_of(given["logits"])
    if z is not None and z.is_shard and is_same_group(z.group, given["group"]):
        label = label.unsqueeze(-1) if label.ndim < logits.ndim else label
        if not given["return_softmax"] and _has_label_per_token(z, label, -1) and stay_lazy(logits):
            return _token_losses(call, logits, label, given["ignore_index"])
    return _unfused(call, logits, "this ParallelCrossEntropy", stock, args, kwargs, always=True)


def smoothed_cross_entropy(call: Call, stock: Function, *args: Any, **kwargs: Any) -> Any:
    """With label smoothing, Paddle would make a one-hot array as large as the logits."""
    keywords = {"label" if key == "target" else key: x for key, x in kwargs.items()}
    given = bound_arguments(stock, args, keywords)
    logits, label, smoothing = given["input"], given["label"], given.get("label_smoothing")
    z = factors_of(logits)
    if z is None or not smoothing or not (_smooths_plainly(z, given) and stay_lazy(logits)):
        return stock(*args, **kwargs)
    loss = _token_losses(call, logits, label.unsqueeze(-1), -100, label_smoothing=smoothing)
    divisor = None
    if (weight := given["weight"]) is not None:  # by the mean weight of the smoothed target
        each = (1 - smoothing) * weight.gather(label.flatten()) + smoothing * weight.mean()
        loss, divisor = cast(loss, dtype_name(weight)) * each.reshape(loss.shape), each.sum()
    if given["reduction"] == "mean":
        return loss.mean() if divisor is None else loss.sum() / divisor
    return loss.sum() if given["reduction"] == "sum" else loss


def _smooths_plainly(z: Factors, given: dict[str, Any]) -> bool:
    """Paddle's smoothing has no ignored labels, and its mean miscounts for an index above -1."""
    label, weight = given["label"], given["weight"]
    return (
        not (z.is_shard or given["soft_label"] or given["ignore_index"] >= 0 or 0 in z.shape)
        and given["use_softmax"]
        and given["axis"] == z.axis == -1
        and given["reduction"] in ("mean", "sum", "none")
        and _has_label_per_token(z, label.unsqueeze(-1), -1)
        and bool((to_host(label) >= 0).all())
        and (weight is None or (list(weight.shape) == [z.width] and _is_positive(weight)))
    )


def _is_positive(weight: Tensor) -> bool:
    return bool((to_host(weight, "float32") > 0).all())


def _has_label_per_token(z: Factors, label: Tensor, axis: int) -> bool:
    expected = z.shape
    expected[z.axis] = 1
    same_axis = (axis - z.axis) % len(expected) == 0
    return same_axis and list(label.shape) == expected and dtype_name(label) in INTEGERS


def _token_losses(
    call: Call, logits: Logits, label: Tensor, ignore_index: int, **options: Any
) -> Tensor:
    """In the shape of `label`, which has size 1 on the vocabulary's axis."""
    z = logits._node.factors
    labels = label.squeeze(z.axis)
    loss = fused_loss(call, logits, labels, reduction="none", ignore_index=ignore_index, **options)
    return cast(paddle.unsqueeze(loss, z.axis), dtype_name(loss) if amp_dtype() else z.dtype)


def _unfused(
    call: Call,
    logits: Any,
    cause: str,
    stock: Function,
    args: Any,
    kwargs: dict[str, Any],
    always: bool = False,
) -> Any:
    result = lazy.with_real_logits(cause, stock, args, kwargs)
    is_a_heads = isinstance(logits, Logits) or not call.vocabularies.isdisjoint(logits.shape[1:])
    if always or is_a_heads:  # and not some small classifier's
        call.report.note_unfused()
    return result
