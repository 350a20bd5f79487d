"""What a patched head returns in place of logits, and the losses that are taken from it."""

import math
from typing import Any, NamedTuple

from paddle import Tensor

from paddle_tp._paddle.modes import entry_point, is_tensor
from paddle_tp._paddle.wrappers import is_stage_3_parameter
from paddle_tp.comm import collectives
from paddle_tp.comm.groups import tensor_parallel_group
from paddle_tp.compat.patch.families import Family


class DeferredLogits(NamedTuple):
    """The factors of logits that were not made.

    `DataParallel` takes a parameter for unused unless a tensor in the model's output was computed
    from it. So this is a tuple, which it searches, and `traces` holds such tensors.
    """

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    transpose_y: bool
    traces: tuple[Tensor, ...] = ()

    def astype(self, dtype: Any) -> "DeferredLogits":
        """Mistral casts its logits to float32, in which the fused loss works anyway."""
        return self

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"These logits have no {name!r}: paddle_tp.patch fused the head with the loss, so "
            "they were never made. Only the model's own criterion can take them."
        )


@entry_point
def defer(family: Family, head: Any, hidden: Any) -> DeferredLogits:
    weight = getattr(head, family.weight)
    if is_stage_3_parameter(weight):
        raise NotImplementedError(
            "Sharding stage 3 frees the head's weight before the fused loss can use it. Use "
            "stage 1 or 2, or undo the patch."
        )
    if isinstance(hidden, tuple):  # a pipeline hands masks and positions along with it
        hidden = hidden[0]
    bias = getattr(head, "bias", None)
    traces = tuple(x[:1] for x in (weight, bias) if x is not None and not x.stop_gradient)
    return DeferredLogits(hidden, weight, bias, family.is_transposed(head), traces)


def find_deferred(output: Any) -> DeferredLogits | None:
    """The head's factors in a model's output, or None if it holds real logits."""
    if isinstance(output, DeferredLogits):
        return output
    if isinstance(output, dict):
        return find_deferred(output.get("logits"))
    if not isinstance(output, tuple | list) or not output:
        return None
    if len(output) == 4 and isinstance(output[3], bool):  # from PaddleFormers' own head
        return DeferredLogits(*output)
    return find_deferred(output[0])


def head_arguments(logits: DeferredLogits, labels: Tensor, sliced: bool) -> dict[str, Any]:
    """The arguments of `linear_cross_entropy` or `linear_log_probs` for these logits.

    With `sliced`, each tensor-parallel rank holds its part of the flattened tokens.
    """
    hidden, ranks = logits.hidden, tensor_parallel_group()
    group = ranks if getattr(logits.weight, "is_distributed", False) else None
    sliced = sliced and ranks is not None
    if sliced:
        hidden = hidden.reshape([-1, hidden.shape[-1]])
        if group is None:  # a vocabulary that does not divide stays whole on every rank
            hidden, sliced = collectives.gather(hidden, ranks), False
    flat = not sliced and is_tensor(labels) and (hidden.ndim == 2 or labels.ndim == 1)
    if flat and math.prod(hidden.shape[:-1]) == math.prod(labels.shape):
        hidden = hidden.reshape([*labels.shape, hidden.shape[-1]])
    return {
        "hidden": hidden,
        "weight": logits.weight,
        "labels": labels,
        "bias": logits.bias,
        "transpose_y": logits.transpose_y,
        "group": group,
        "sequence_parallel": sliced,
    }
