"""PaddleFleet's `GPTLMHead`, whose matmul hides inside a PyLayer of its own.

Its `LanguageLoss` calls Paddle's cross entropies, and needs no adapter for real logits.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from paddle_tp.comm import collectives
from paddle_tp.comm.groups import check_group, tensor_parallel_group
from paddle_tp.fuse.call import Call
from paddle_tp.fuse.libraries import FLEET, ancestry
from paddle_tp.fuse.products import bound_arguments, defer_head

Function = Callable[..., Any]

_HEAD = f"{FLEET}.models.gpt.lm_head.GPTLMHead"
_LAYERS = f"{FLEET}.tensor_parallel.layers"
_LOSS = f"{FLEET}.models.common.language_loss.language_loss"
# With any of these, the layer does something other than Megatron's column-parallel linear.
_VARIANTS = ("fp8", "explicit_expert_comm", "disable_grad_reduce")


def sites() -> Iterator[tuple[Any, str, Function]]:
    if layer := getattr(sys.modules.get(_LAYERS), "ColumnParallelLinear", None):
        yield layer, "forward", _column_parallel
    if loss := getattr(sys.modules.get(_LOSS), "LanguageLoss", None):
        yield loss, "forward_impl", _language_loss


def _column_parallel(call: Call, stock: Function, head: Any, *args: Any, **kwargs: Any) -> Any:
    real = functools.partial(stock, head, *args, **kwargs)
    if _HEAD not in ancestry(head) or any(getattr(head, name, False) for name in _VARIANTS):
        return real()
    config = head.config
    if config.defer_embedding_wgrad_compute or (head.skip_bias_add and head.bias is not None):
        return real()
    given = bound_arguments(stock, (head, *args), kwargs)
    weight = head.weight if given["weight"] is None else given["weight"]
    group = check_group(head.tp_group) if head.world_size > 1 else None
    gathered = given["runtime_gather_output"]
    gathered = head.gather_output if gathered is None else gathered
    sliced = head.sequence_parallel
    if getattr(config, "gpt_model_use_experimental_version", False):
        sliced, gathered = True, False
    hidden = collectives.gather_tokens(given["input_"], group) if sliced else given["input_"]
    settings = {"transpose_y": False, "group": group, "gathered": gathered}
    return defer_head(lambda: real()[0], hidden, weight, head.bias, **settings), None


def _language_loss(call: Call, stock: Function, loss: Any, logits: Any, labels: Any) -> Any:
    """With `fused_linear_ce_loss_chunk` the head returns its factors, batch first."""
    if isinstance(logits, tuple) and len(logits) == 3:
        hidden, weight, bias = logits
        group = tensor_parallel_group() if weight.is_distributed else None
        if loss.config.sequence_parallel:
            hidden = collectives.gather_tokens(hidden, group, 1)
        gathered = not loss.enable_parallel_cross_entropy
        logits = defer_head(
            None, hidden, weight, bias, transpose_y=True, group=group, gathered=gathered
        )
    return stock(loss, logits, labels)
