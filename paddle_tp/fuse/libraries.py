"""`patch()` with no model: our functions in place of the libraries' shared ones, DPO and KTO.

The stock preference criteria cut responses out of a table of per-token losses, which they get by
calling a loss function on the logits. So they are given that table as logits of width 1, and a loss
function that returns its input. All that follows is their own unfused code, at any batch size.
"""

import functools
import inspect
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddle_tp._overrides import table
from paddle_tp._overrides.rows import around
from paddle_tp._overrides.table import FORMERS, NLP
from paddle_tp._paddle.modes import device_type, entry_point, in_static_graph
from paddle_tp._paddle.tensors import to_host
from paddle_tp._undo import UndoLog, swapped
from paddle_tp.comm.groups import tensor_parallel_group
from paddle_tp.compat import matmul
from paddle_tp.compat.fused_loss import FusedHeadAndCrossEntropy, fused_head_and_loss_fn
from paddle_tp.fuse import criteria, interception, lazy
from paddle_tp.fuse.call import PatchOptions, Report, current, suspended
from paddle_tp.fuse.interception import InterceptedCall
from paddle_tp.fuse.lazy import Function
from paddle_tp.fuse.products import bound_arguments
from paddle_tp.fuse.rules import Factors
from paddle_tp.head.api import linear_log_probs

SWITCH = "use_fused_head_and_loss_fn"
_SPARSE = "use_sparse_head_and_loss_fn"
_NO_LABEL = -100
_MARK = "_paddle_tp_replacement"
# In these the weight is [V, H], and above degree 1 it is a shard whatever `is_distributed` says.
_ALWAYS_SHARDED = ("bloom", "chatglm", "glm")


def patch_library(library: str, options: PatchOptions, log: UndoLog) -> list[str]:
    """Returns the lines that describe the changes."""
    row, lines = table.NLP_FUNCTIONS if library == NLP else table.FORMERS_FUNCTIONS, []
    for stock in [getattr(owner, name) for owner, name in row.sites()]:
        if hasattr(stock, _MARK):
            raise ValueError(f"{library} is patched already. Call undo() on that patch first.")
        places = log.rebind(stock, _replacement(stock))
        lines.append(
            f"{stock.__module__}.{stock.__name__}: replaced in {places} place{'s' * (places != 1)}"
        )

    def wrap(guard: Function, *settings: Any) -> Any:
        return around(functools.partial(guard, *settings))

    if library == FORMERS:  # its shared head returns its factors by itself
        table.FORMERS_PREFERENCES.replace(wrap(_formers_logps, options), log=log)
    else:
        report = Report(f"a model with {SWITCH}")
        wraps = [wrap(_nlp_logps, options)] * 2 + [around(_generate)]
        for guard in (_head, _criterion):
            wraps += [wrap(guard, options, report)] * len(table.NLP_MODELS)
        table.NLP_PREFERENCES.replace(*wraps, log=log)
        table.UNUSED_PARAMETERS.replace(around(interception.find_tensors), log=log)
    losses = "DPO is" if library == FORMERS else "DPO and KTO are"
    return [*lines, f"{library}: {losses} fused where config.{SWITCH} is set"]


def _replacement(stock: Any) -> Any:
    """Ours, under the signature of `stock`, which as a local is out of reach of `rebind`."""
    if isinstance(stock, type):  # a class of its own, so that undoing spares whoever imported ours
        return type(stock.__name__, (FusedHeadAndCrossEntropy,), {})
    signature = inspect.signature(stock)

    def replacement(*args: Any, **kwargs: Any) -> Tensor:
        given = bound_arguments(stock, args, kwargs)
        if stock.__name__ == "fused_head_and_loss_fn":  # the libraries name the degree differently
            return fused_head_and_loss_fn(*given.values())
        return _matmul(stock, given)

    replacement.__name__ = replacement.__qualname__ = stock.__name__
    vars(replacement).update({"__signature__": signature, _MARK: True})
    return entry_point(replacement)


def _matmul(stock: Function, given: dict[str, Any]) -> Tensor:
    home = stock.__module__.split(".")[2]
    is_shared = home == "tensor_parallel_utils" and stock.__name__ == "parallel_matmul"
    if is_shared and device_type() == "xpu" and matmul.xpu_layer() is not None:
        return stock(**given)
    (x_name, x), (weight_name, weight), *_ = given.items()
    bias = given.get("bias")
    transpose_y = given.get("transpose_y", is_shared or home in _ALWAYS_SHARDED)
    keep_sharded = bool(given.get("tensor_parallel_output", given.get("parallel_output")))
    group = tensor_parallel_group() if home in _ALWAYS_SHARDED else matmul.group_of(weight)
    return matmul.logits((x_name, weight_name), x, weight, bias, transpose_y, group, keep_sharded)


def _head(options: PatchOptions, report: Report, stock: Function, *args: Any, **kw: Any) -> Any:
    config = args[0].config
    if in_static_graph() or not getattr(config, SWITCH, False):
        return stock(*args, **kw)
    call = InterceptedCall(options, report, frozenset([config.vocab_size]))
    return call.run(lambda: stock(*args, **kw), hand_on=True)


def _criterion(
    options: PatchOptions, report: Report, stock: Function, *args: Any, **kw: Any
) -> Any:
    """A model whose head hands lazy logits on may still be called with labels."""
    if not lazy.lazy_logits((args, kw)):
        return stock(*args, **kw)
    call = InterceptedCall(options, report, frozenset())
    return call.run(
        lambda: criteria.nlp_criterion(current.get() or call, stock, *args, **kw), (args, kw)
    )


def _generate(stock: Function, model: Any, *args: Any, **kwargs: Any) -> Any:
    with swapped(model.config, **({SWITCH: False} if getattr(model.config, SWITCH, 0) else {})):
        return stock(model, *args, **kwargs)


def _nlp_logps(options: PatchOptions, stock: Function, *args: Any, **kwargs: Any) -> Any:
    self, output, first, second, spans, *rest = bound_arguments(stock, args, kwargs).values()
    config = self.config
    if not _is_unchanged(self.logprobs) or (logits := _unmade(output, config)) is None:
        with swapped(config, **{SWITCH: False}):  # a reference model may have made its logits
            return lazy.with_real_logits("a preference loss", stock, args, kwargs)
    labels, spans = first + second, spans[0] if spans.ndim == 3 else spans
    packed = getattr(config, _SPARSE, False)
    kept = labels != getattr(self, "ignore_label", 0) if packed else _inside(spans, labels)
    losses = -_log_probs(logits, labels, kept, options)
    if packed:  # the spans then count only the tokens that have a label, as one row
        index = paddle.nonzero(kept.flatten()).flatten()
        losses, first, second = (x.flatten().gather(index)[None] for x in (losses, first, second))
        spans = paddle.concat([paddle.zeros_like(spans[:, :1]), spans[:, 1:]], 1)
    with swapped(config, **{SWITCH: False, _SPARSE: False}), swapped(self, logprobs=_as_given):
        return stock(self, losses.unsqueeze(-1), first, second, spans, *rest)


def _formers_logps(options: PatchOptions, stock: Function, *args: Any, **kwargs: Any) -> Any:
    bound = inspect.signature(stock).bind(*args, **kwargs)
    given = bound.arguments
    self, labels, output = given["self"], given["response_labels"], given["logits"]
    if given.get("hidden_states") is not None:
        names = ("hidden_states", "lm_head_weight", "lm_head_bias", "transpose_y")
        output = tuple(given[name] for name in names)
    if not _is_unchanged(self.loss_func) or (logits := _unmade(output, self.config)) is None:
        return stock(*args, **kwargs)
    losses = -_log_probs(logits, labels, labels != _NO_LABEL, options)
    if self.use_filtered_label_loss:  # it picks tokens from the first row, by flat index
        losses = losses.reshape([1, -1])
    given.update(logits=losses.unsqueeze(-1), hidden_states=None)
    with swapped(self, loss_func=_as_given, use_subbatch=False, **{SWITCH: False}):
        return stock(*bound.args, **bound.kwargs)


def _is_unchanged(loss: Any) -> bool:
    return criteria.is_plain(loss) and loss.ignore_index == _NO_LABEL


def _as_given(losses: Tensor, labels: Tensor) -> Tensor:
    return losses


def _inside(spans: Tensor, labels: Tensor) -> Tensor:
    """The responses' tokens. Padding cannot tell: its label, 0, is a real id too."""
    inside = np.zeros(labels.shape, bool)
    for row, start, _, stop, *_ in to_host(spans).tolist():
        inside[row, start:stop] = True
    return paddle.to_tensor(inside)


def _unmade(output: Any, config: Any) -> Factors | None:
    """The head's factors in a model's output, or None if it holds real logits."""
    if criteria.is_formers_head(output):
        return criteria.formers_factors(config, output)
    if isinstance(output, dict):
        return _unmade(output.get("logits"), config)
    if isinstance(output, tuple | list) and output:
        return _unmade(output[0], config)
    if (factors := lazy.factors_of(output)) is None or not lazy.stay_lazy(output):
        return None
    output._product.check_weights("a preference loss")
    output._product.fused = True
    return factors


def _log_probs(logits: Factors, labels: Tensor, kept: Tensor, options: PatchOptions) -> Tensor:
    labels = paddle.where(kept, labels, paddle.full_like(labels, _NO_LABEL))
    if (call := current.get()) is not None:
        call.report.fused += 1
    with suspended():
        arguments = logits.arguments(labels)
        return linear_log_probs(**arguments, sparse_grad=options.sparse_grad).log_probs
