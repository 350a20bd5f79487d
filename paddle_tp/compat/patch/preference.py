"""`patch()`: DPO and KTO on deferred logits.

The stock criteria cut responses out of a table of per-token losses, which they get by calling a
loss function on the logits. So they are given that table as logits of width 1, and a loss function
that returns its input. All that follows is their own unfused code, at any batch size.
"""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddle_tp._paddle.modes import in_static_graph
from paddle_tp.compat.patch.criteria import FusedCriterion
from paddle_tp.compat.patch.deferred import DeferredLogits, defer, find_deferred, head_arguments
from paddle_tp.compat.patch.edits import Edits, swapped
from paddle_tp.compat.patch.families import FAMILIES, FORMERS, NLP, Family
from paddle_tp.compat.patch.parts import check_whole_sequences
from paddle_tp.head.api.log_probs import linear_log_probs

SWITCH = "use_fused_head_and_loss_fn"
_SPARSE = "use_sparse_head_and_loss_fn"
_NO_LABEL = -100

Function = Callable[..., Any]


def fuse_preferences(library: str, edits: Edits, sparse_grad: float | None) -> None:
    def wrap(path: str, wrapper: Function, *settings: Any) -> None:
        owner, name = _locate(path)
        stock = getattr(owner, name)
        edits.set(owner, name, functools.wraps(stock)(wrapper(stock, *settings)))

    if library == FORMERS:  # its shared head defers by itself
        wrap(f"{FORMERS}.nn.criterion.dpo_loss:dpo_logps", _formers_logps, sparse_grad)
    else:
        home = f"{NLP}.transformers"
        wrap(f"{home}.dpo_criterion:DPOCriterion.dpo_logps", _nlp_logps, sparse_grad)
        wrap(f"{home}.kto_criterion:KTOCriterion.kto_logps", _nlp_logps, sparse_grad)
        wrap(f"{NLP}.generation.utils:GenerationMixin.generate", _generate)
        for family in (family for family in FAMILIES if family.library == NLP):
            head, criterion = (
                ":".join(n[0].rsplit(".", 1)) for n in (family.heads, family.criteria)
            )
            wrap(f"{head}.forward", _head, family)
            wrap(f"{criterion}.forward", _criterion, FusedCriterion(family, sparse_grad))
    losses = "DPO is" if library == FORMERS else "DPO and KTO are"
    edits.lines.append(f"{library}: {losses} fused where config.{SWITCH} is set")


def _locate(path: str) -> tuple[Any, str]:
    module, attributes = path.split(":")
    *owners, name = attributes.split(".")
    return functools.reduce(getattr, owners, importlib.import_module(module)), name


def _head(stock: Function, family: Family) -> Function:
    def forward(self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if in_static_graph() or not getattr(self.config, SWITCH, False):
            return stock(self, hidden_states, *args, **kwargs)
        check_whole_sequences(self.config)
        return defer(family, self, hidden_states)

    return forward


def _criterion(stock: Function, fused: FusedCriterion) -> Function:
    """A model whose head defers may still be called with labels."""

    def forward(self: Any, prediction_scores: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(prediction_scores, DeferredLogits):
            return stock(self, prediction_scores, *args, **kwargs)
        sliced = fused.family.gathers_sequence and self.config.sequence_parallel
        return fused.forward(self, sliced, None, prediction_scores, *args, **kwargs)

    return forward


def _generate(stock: Function) -> Function:
    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not getattr(self.config, SWITCH, False):
            return stock(self, *args, **kwargs)
        with swapped(self.config, **{SWITCH: False}):
            return stock(self, *args, **kwargs)

    return generate


def _nlp_logps(stock: Function, sparse_grad: float | None) -> Function:
    signature = inspect.signature(stock)

    def logps(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        self, output, first, second, spans, *rest = given.values()
        config = self.config
        if (logits := find_deferred(output)) is None:
            with swapped(config, **{SWITCH: False}):  # a reference model that made its logits
                return stock(*args, **kwargs)
        labels, spans = first + second, spans[0] if spans.ndim == 3 else spans
        packed = getattr(config, _SPARSE, False)
        kept = labels != getattr(self, "ignore_label", 0) if packed else _inside(spans, labels)
        losses = -_log_probs(logits, labels, kept, config, sparse_grad)
        if packed:  # the spans then count only the tokens that have a label, as one row
            index = paddle.nonzero(kept.flatten()).flatten()
            losses, first, second = (
                x.flatten().gather(index)[None] for x in (losses, first, second)
            )
            spans = paddle.concat([paddle.zeros_like(spans[:, :1]), spans[:, 1:]], 1)
        with swapped(config, **{SWITCH: False, _SPARSE: False}), swapped(self, logprobs=_as_given):
            return stock(self, losses.unsqueeze(-1), first, second, spans, *rest)

    return logps


def _formers_logps(stock: Function, sparse_grad: float | None) -> Function:
    signature = inspect.signature(stock)
    factors = ("hidden_states", "lm_head_weight", "lm_head_bias", "transpose_y")

    def logps(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        given = bound.arguments
        self, labels = given["self"], given["response_labels"]
        logits = find_deferred(given["logits"])
        if given.get("hidden_states") is not None:
            logits = DeferredLogits(*(given[name] for name in factors))
        if logits is None:
            return stock(*args, **kwargs)
        losses = -_log_probs(logits, labels, labels != _NO_LABEL, self.config, sparse_grad)
        if self.use_filtered_label_loss:  # it picks tokens from the first row, by flat index
            losses = losses.reshape([1, -1])
        given.update(logits=losses.unsqueeze(-1), hidden_states=None)
        with swapped(self, loss_func=_as_given, use_subbatch=False, **{SWITCH: False}):
            return stock(*bound.args, **bound.kwargs)

    return logps


def _as_given(table: Tensor, labels: Tensor) -> Tensor:
    return table


def _inside(spans: Tensor, labels: Tensor) -> Tensor:
    """The responses' tokens. Padding cannot tell: its label, 0, is a real id too."""
    inside = np.zeros(labels.shape, bool)
    for row, start, _, stop, *_ in spans.tolist():
        inside[row, start:stop] = True
    return paddle.to_tensor(inside)


def _log_probs(
    logits: DeferredLogits, labels: Tensor, kept: Tensor, config: Any, sparse_grad: float | None
) -> Tensor:
    labels = paddle.where(kept, labels, paddle.full_like(labels, _NO_LABEL))
    # Only a model that splits its tokens over the ranks hands its head a flat array of them.
    sliced = bool(config.sequence_parallel) and logits.hidden.ndim == 2
    arguments = head_arguments(logits, labels, sliced)
    return linear_log_probs(**arguments, sparse_grad=sparse_grad).log_probs
