"""`patch()`: DPO and KTO on deferred logits.

The stock criteria cut responses out of a table of per-token losses, which they get by calling a
loss function on the logits. So they are given that table as logits of width 1, and a loss function
that returns its input. All that follows is their own unfused code, at any batch size.
"""

import functools
import importlib
import inspect
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddle_tp._paddle.modes import entry_point, in_static_graph
from paddle_tp.fuse import criteria, deferred
from paddle_tp.fuse.call import PatchOptions
from paddle_tp.fuse.edits import Edits, swapped
from paddle_tp.fuse.factors import Factors
from paddle_tp.fuse.interception import current, suspended
from paddle_tp.fuse.libraries import FORMERS, NLP, NLP_FAMILIES, nlp_module
from paddle_tp.fuse.operations import InterceptedCall, show_factors_to_data_parallel
from paddle_tp.fuse.report import Report
from paddle_tp.head.api import linear_log_probs

SWITCH = "use_fused_head_and_loss_fn"
_SPARSE = "use_sparse_head_and_loss_fn"
_NO_LABEL = -100

Function = Callable[..., Any]


def fuse_preferences(library: str, edits: Edits, options: PatchOptions) -> None:
    def wrap(path: str, wrapper: Function, *settings: Any) -> None:
        owner, name = _locate(path)
        stock = getattr(owner, name)
        edits.set(owner, name, functools.wraps(stock)(wrapper(stock, *settings)))

    if library == FORMERS:  # its shared head defers by itself
        wrap(f"{FORMERS}.nn.criterion.dpo_loss:dpo_logps", _formers_logps, options)
    else:
        home, report = f"{NLP}.transformers", Report(f"a model with {SWITCH}")
        wrap(f"{home}.dpo_criterion:DPOCriterion.dpo_logps", _nlp_logps, options)
        wrap(f"{home}.kto_criterion:KTOCriterion.kto_logps", _nlp_logps, options)
        wrap(f"{NLP}.generation.utils:GenerationMixin.generate", _generate)
        for family in NLP_FAMILIES:
            prefix = f"{nlp_module(family)}:{family}"
            wrap(f"{prefix}LMHead.forward", _head, options, report)
            wrap(f"{prefix}PretrainingCriterion.forward", _criterion, options, report)
        show_factors_to_data_parallel(edits)
    losses = "DPO is" if library == FORMERS else "DPO and KTO are"
    edits.lines.append(f"{library}: {losses} fused where config.{SWITCH} is set")


def _locate(path: str) -> tuple[Any, str]:
    module, attributes = path.split(":")
    *owners, name = attributes.split(".")
    return functools.reduce(getattr, owners, importlib.import_module(module)), name


def _head(stock: Function, options: PatchOptions, report: Report) -> Function:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if in_static_graph() or not getattr(self.config, SWITCH, False):
            return stock(self, *args, **kwargs)
        call = InterceptedCall(options, report, frozenset([self.config.vocab_size]))
        return _during(call, lambda: stock(self, *args, **kwargs))

    return forward


def _criterion(stock: Function, options: PatchOptions, report: Report) -> Function:
    """A model whose head defers may still be called with labels."""

    def forward(self: Any, prediction_scores: Any, *args: Any, **kwargs: Any) -> Any:
        if not deferred.is_deferred(prediction_scores):
            return stock(self, prediction_scores, *args, **kwargs)
        call = InterceptedCall(options, report, frozenset(), has_deferred=True)
        return _during(
            call,
            lambda: criteria.nlp_criterion(
                current(), stock, self, prediction_scores, *args, **kwargs
            ),
        )

    return forward


@entry_point
def _during(call: InterceptedCall, function: Callable[[], Any]) -> Any:
    with nullcontext() if current() else call.running():
        return function()


def _generate(stock: Function) -> Function:
    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not getattr(self.config, SWITCH, False):
            return stock(self, *args, **kwargs)
        with swapped(self.config, **{SWITCH: False}):
            return stock(self, *args, **kwargs)

    return generate


def _nlp_logps(stock: Function, options: PatchOptions) -> Function:
    signature = inspect.signature(stock)

    def logps(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        self, output, first, second, spans, *rest = given.values()
        config = self.config
        if not _is_unchanged(self.logprobs) or (logits := _unmade(output, config)) is None:
            with swapped(config, **{SWITCH: False}):  # a reference model may have made its logits
                return deferred.with_real_logits("a preference loss", stock, args, kwargs)
        labels, spans = first + second, spans[0] if spans.ndim == 3 else spans
        packed = getattr(config, _SPARSE, False)
        kept = labels != getattr(self, "ignore_label", 0) if packed else _inside(spans, labels)
        losses = -_log_probs(logits, labels, kept, options)
        if packed:  # the spans then count only the tokens that have a label, as one row
            index = paddle.nonzero(kept.flatten()).flatten()
            losses, first, second = (
                x.flatten().gather(index)[None] for x in (losses, first, second)
            )
            spans = paddle.concat([paddle.zeros_like(spans[:, :1]), spans[:, 1:]], 1)
        with swapped(config, **{SWITCH: False, _SPARSE: False}), swapped(self, logprobs=_as_given):
            return stock(self, losses.unsqueeze(-1), first, second, spans, *rest)

    return logps


def _formers_logps(stock: Function, options: PatchOptions) -> Function:
    signature = inspect.signature(stock)
    factors = ("hidden_states", "lm_head_weight", "lm_head_bias", "transpose_y")

    def logps(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        given = bound.arguments
        self, labels = given["self"], given["response_labels"]
        output = given["logits"]
        if given.get("hidden_states") is not None:
            output = tuple(given[name] for name in factors)
        if not _is_unchanged(self.loss_func) or (logits := _unmade(output, self.config)) is None:
            return stock(*args, **kwargs)
        losses = -_log_probs(logits, labels, labels != _NO_LABEL, options)
        if self.use_filtered_label_loss:  # it picks tokens from the first row, by flat index
            losses = losses.reshape([1, -1])
        given.update(logits=losses.unsqueeze(-1), hidden_states=None)
        with swapped(self, loss_func=_as_given, use_subbatch=False, **{SWITCH: False}):
            return stock(*bound.args, **bound.kwargs)

    return logps


def _is_unchanged(loss: Any) -> bool:
    return criteria.is_plain(loss) and loss.ignore_index == _NO_LABEL


def _as_given(table: Tensor, labels: Tensor) -> Tensor:
    return table


def _inside(spans: Tensor, labels: Tensor) -> Tensor:
    """The responses' tokens. Padding cannot tell: its label, 0, is a real id too."""
    inside = np.zeros(labels.shape, bool)
    for row, start, _, stop, *_ in spans.tolist():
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
    if (factors := deferred.factors_of(output)) is not None:
        for origin in output.origins:
            origin.taken = True
    return factors


def _log_probs(logits: Factors, labels: Tensor, kept: Tensor, options: PatchOptions) -> Tensor:
    labels = paddle.where(kept, labels, paddle.full_like(labels, _NO_LABEL))
    if (call := current()) is not None:
        call.report.fused += 1
    with suspended():
        arguments = logits.arguments(labels)
        return linear_log_probs(**arguments, sparse_grad=options.sparse_grad).log_probs
