"""Adapters for the libraries' criteria, and for PaddleFleet's head.

PaddleNLP's and PaddleFormers' criteria compute a masked mean of token losses, which we correct and
`average_exactly` can rescale. An adapter steps aside as soon as its criterion has been changed in
any way: the criterion's own code then runs, and is fused like any other. PaddleFleet's loss always
runs its own code.
"""

import functools
import math
from typing import Any

import paddle
from paddle import Tensor
from paddle.distributed.fleet.meta_parallel import ParallelCrossEntropy

from paddle_tp._overrides.table import FLEET_LIBRARY, FORMERS, NLP_MODELS
from paddle_tp._paddle.modes import is_tensor
from paddle_tp._paddle.sites import is_transpose_of
from paddle_tp._paddle.wrappers import has_hooks
from paddle_tp._undo import swapped
from paddle_tp.comm import collectives
from paddle_tp.comm.groups import check_group, tensor_parallel_group
from paddle_tp.fuse.call import Call
from paddle_tp.fuse.lazy import Function, Logits, defer, factors_of, stay_lazy
from paddle_tp.fuse.losses import fused_loss
from paddle_tp.fuse.products import bound_arguments, defer_head, make_factors
from paddle_tp.fuse.rules import Factors
from paddle_tp.head.api import count_tokens

_PADDLE_IGNORE_INDEX = -100
_FORMERS_HOME = f"{FORMERS}.nn.criterion"
_FORMERS_CRITERION = f"{_FORMERS_HOME}.interface.CriterionLayer"
_NLP_CRITERIA = frozenset(f"{home}.{name}PretrainingCriterion" for name, home in NLP_MODELS.items())
_FLEET_HEAD = f"{FLEET_LIBRARY}.models.gpt.lm_head.GPTLMHead"
# With any of these, its layer does something other than Megatron's column-parallel linear.
_FLEET_VARIANTS = ("fp8", "explicit_expert_comm", "disable_grad_reduce")


def ancestry(value: Any) -> set[str]:
    """Classes go by their full names, so that nothing here imports the libraries."""
    return {f"{cls.__module__}.{cls.__qualname__}" for cls in type(value).__mro__}


def is_adapted(criterion: Any) -> bool:
    names = ancestry(criterion)
    if _FORMERS_CRITERION not in names:
        if names.isdisjoint(_NLP_CRITERIA):
            return False
        config = getattr(criterion, "config", None)
        # Under segment and context parallelism these criteria join the ranks' losses first.
        for split in ("sep_parallel_degree", "context_parallel_degree"):
            if (getattr(config, split, None) or 1) > 1:
                return False
    loss = criterion.loss_func
    return is_plain(loss) and (
        loss.ignore_index == _PADDLE_IGNORE_INDEX or not _has_own_index(criterion)
    )


def is_plain(loss: Any) -> bool:
    """Whether this layer gives each token's cross entropy, and does nothing else."""
    if type(loss) not in (paddle.nn.CrossEntropyLoss, ParallelCrossEntropy):
        return False
    if "forward" in vars(loss) or has_hooks(loss):
        return False
    return type(loss) is ParallelCrossEntropy or (
        loss.weight is None
        and (loss.reduction, loss.axis, loss.use_softmax) == ("none", -1, True)
        and not (loss.soft_label or loss.label_smoothing)
    )


def _has_own_index(criterion: Any) -> bool:
    """These mask tokens by an index of their own, and leave their `loss_func` at Paddle's."""
    bloom = f"{NLP_MODELS['Bloom']}.BloomPretrainingCriterion"
    return not ancestry(criterion).isdisjoint((_FORMERS_CRITERION, bloom))


def counted(criterion: Any, labels: Tensor, mask: Tensor | None) -> dict[str, Any]:
    """The arguments that say which tokens count for this criterion."""
    if _FORMERS_CRITERION in ancestry(criterion):
        mask = None if criterion.use_filtered_label_loss else mask
        # There a mask takes the place of `ignored_index`.
        ignore_index = criterion.ignored_index if mask is None else _PADDLE_IGNORE_INDEX
    else:
        owner = criterion if _has_own_index(criterion) else criterion.loss_func
        ignore_index = owner.ignore_index
    if mask is not None and math.prod(mask.shape) == math.prod(labels.shape):
        mask = mask.reshape(labels.shape)
    return {"labels": labels, "token_weight": mask, "ignore_index": ignore_index}


def formers_factors(config: Any, output: tuple[Any, ...]) -> Factors:
    """From the four values that PaddleFormers' head returns under its fused switch."""
    hidden, weight, bias, transpose_y = output
    ranks = tensor_parallel_group()
    if config.sequence_parallel:
        hidden = collectives.gather_tokens(hidden, ranks)
    group = ranks if weight.is_distributed else None
    gathered = group is not None and not config.tensor_parallel_output
    sizes = (weight.shape[0],) * group.nranks if group and gathered else None
    return make_factors(hidden, weight, bias, transpose_y, group, sizes)


def is_formers_head(output: Any) -> bool:
    return isinstance(output, tuple) and len(output) == 4 and isinstance(output[3], bool)


def _fits(criterion: Any, logits: Any, labels: Any, mask: Any) -> bool:
    z = factors_of(logits)
    return (
        z is not None
        and z.axis == -1
        and z.is_shard == (type(criterion.loss_func) is ParallelCrossEntropy)
        and is_tensor(labels)
        and math.prod(labels.shape) == math.prod(z.shape[:-1])
        and (mask is None or (is_tensor(mask) and mask.stop_gradient))
        and stay_lazy(logits)
    )


def _mean(call: Call, logits: Logits, tokens: dict[str, Any]) -> Tensor:
    loss = fused_loss(call, logits, **tokens, reduction="sum" if call.step else "mean")
    if call.step is None:
        return loss
    call.step.seen += count_tokens(**tokens, group=None).total
    return loss * call.step.scale


def nlp_criterion(call: Call, stock: Function, *args: Any, **kwargs: Any) -> Any:
    criterion, logits, labels, *rest = bound_arguments(stock, args, kwargs).values()
    mask = rest[0] if rest else None
    if not (_is_stock(stock) and is_adapted(criterion) and _fits(criterion, logits, labels, mask)):
        return stock(*args, **kwargs)
    return _mean(call, logits, counted(criterion, labels, mask))


def formers_criterion(call: Call, stock: Function, criterion: Any, *args: Any, **kw: Any) -> Any:
    """The criterion keeps the loss function that it was built with, which is not ours."""
    own = criterion.loss_foward_fn
    if _is_stock(stock) and getattr(own, "__name__", None) == "sft_loss_forward":
        given = bound_arguments(stock, (criterion, *args), kw)
        arguments = (given["logits"], given["labels"], given["loss_mask"])
        return formers_token_loss(call, own, criterion, *arguments, **given["kwargs"])
    return stock(criterion, *args, **kw)


def formers_token_loss(
    call: Call,
    stock: Function,
    criterion: Any,
    logits: Any,
    labels: Any,
    loss_mask: Any = None,
    **others: Any,
) -> Any:
    """Multi-token and router losses are added to this one by PaddleFormers' own code."""
    z = logits[0] if isinstance(logits, tuple) and len(logits) == 1 else logits
    adapted = _is_stock(stock) and is_adapted(criterion)
    if adapted and is_formers_head(z):
        z = defer(call, formers_factors(criterion.config, z))
    if not (adapted and _fits(criterion, z, labels, loss_mask)):
        return stock(criterion, logits, labels, loss_mask, **others)
    tokens = counted(criterion, labels, loss_mask)
    loss = _mean(call, z, tokens)
    if criterion.training and not criterion.return_tuple:
        return loss
    scale = call.step.scale if call.step else count_tokens(**tokens, group=None).scale
    total = loss.detach() / (scale or 1.0)
    return (loss, total) if criterion.return_tuple else total


def _is_stock(function: Function) -> bool:
    """False for whatever someone has put in its place, `functools.wraps` or not."""
    home = getattr(function, "__globals__", {}).get("__name__", "")
    return bool(home.startswith(_FORMERS_HOME) or home in NLP_MODELS.values())


def fleet_head(call: Call, stock: Function, head: Any, *args: Any, **kwargs: Any) -> Any:
    """`GPTLMHead` is a column-parallel linear, whose matmul hides inside a PyLayer."""
    real = functools.partial(stock, head, *args, **kwargs)
    if _FLEET_HEAD not in ancestry(head) or any(getattr(head, x, False) for x in _FLEET_VARIANTS):
        return real()
    config = head.config
    if config.defer_embedding_wgrad_compute or (head.skip_bias_add and head.bias is not None):
        return real()
    given = bound_arguments(stock, (head, *args), kwargs)
    weight = head.weight if given["weight"] is None else given["weight"]
    if transpose_y := is_transpose_of(weight, head.weight):
        weight = head.weight  # whose gradient can then go straight into `main_grad`
    group = check_group(head.tp_group) if head.world_size > 1 else None
    gathered = given["runtime_gather_output"]
    gathered = head.gather_output if gathered is None else gathered
    sliced = head.sequence_parallel
    if getattr(config, "gpt_model_use_experimental_version", False):
        sliced, gathered = True, False
    hidden = collectives.gather_tokens(given["input_"], group) if sliced else given["input_"]
    settings = {"transpose_y": transpose_y, "group": group, "gathered": gathered}
    return defer_head(lambda: real()[0], hidden, weight, head.bias, **settings), None


def fleet_loss(call: Call, stock: Function, loss: Any, logits: Any, labels: Any) -> Any:
    """With `fused_linear_ce_loss_chunk` the head returns its factors, batch first.

    The loss has a branch for those, which may reduce in another way than its branch for logits.
    That branch runs, with `fleet_token_losses` for a kernel that takes no sharded vocabulary.
    """
    if not (isinstance(logits, tuple) and len(logits) == 3 and logits[1].is_distributed):
        return stock(loss, logits, labels)
    if loss.config.sequence_parallel:
        logits = collectives.gather_tokens(logits[0], tensor_parallel_group(), 1), *logits[1:]
    with swapped(loss, enable_parallel_cross_entropy=False):
        return stock(loss, logits, labels)


def is_fleet_token_losses(pylayer: type, args: tuple[Any, ...]) -> bool:
    """Two more arguments would be the parameters of a learnt change of the logits."""
    ours = pylayer.__name__ == "LigerFusedLinearCrossEntropyFunction"
    home = pylayer.__module__.partition(".")[0]
    return ours and home == FLEET_LIBRARY and len(args) in (7, 8) and args[5] == "none"


def fleet_token_losses(call: Call, args: tuple[Any, ...]) -> Tensor:
    hidden, weight, labels, bias, ignore_index, *_ = args
    group = tensor_parallel_group() if weight.is_distributed else None
    logits = defer(call, make_factors(hidden, weight, bias, True, group, None))
    return fused_loss(call, logits, labels, reduction="none", ignore_index=ignore_index)
