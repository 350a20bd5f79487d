"""`patch(model)`: the head defers its logits, and the criterion takes the loss from them.

The model's own `forward` still runs, so its auxiliary losses and outputs need no copy here. No
Layer or Parameter is replaced. All state hangs on the model, so that a deep copy gets its own.
"""

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from types import MethodType
from typing import Any

from paddle_tp._paddle.modes import entry_point, in_static_graph
from paddle_tp.compat.patch.criteria import FusedCriterion
from paddle_tp.compat.patch.deferred import DeferredLogits, defer
from paddle_tp.compat.patch.edits import Edits, swapped
from paddle_tp.compat.patch.families import family_of
from paddle_tp.compat.patch.parts import head_and_criterion, is_pipe, unwrap

_STATE = "_paddle_tp_fusion"


class Fusion:
    """One patched model."""

    def __init__(self, model: Any, eval_logits: bool, sparse_grad: float | None) -> None:
        self.model, self.eval_logits = model, eval_logits
        self.family = family_of(model)
        self.loss = FusedCriterion(self.family, sparse_grad)

    def parts(self) -> tuple[Any, Any]:
        """Looked up on each call: resizing the vocabulary, for one, may replace the head."""
        return head_and_criterion(self.model, self.family)

    def applies(self, layer: Any) -> bool:
        return (layer.training or not self.eval_logits) and not in_static_graph()

    @entry_point
    def run(self, forward: Callable[[], Any]) -> Any:
        """The model's forward with labels. Head and criterion are changed only meanwhile."""
        head, criterion = self.parts()
        config, cap = self.model.config, self.family.softcap
        softcap = getattr(config, cap) if cap else None
        fused = functools.partial(self.loss.forward, criterion, self._sliced(head), softcap)
        with ExitStack() as stack:
            stack.enter_context(swapped(head, forward=functools.partial(self._defer, head)))
            stack.enter_context(swapped(criterion, forward=fused))
            if cap:
                stack.enter_context(swapped(config, **{cap: None}))
            return _without_logits(forward())

    def pipe_head(self, head: Any, *args: Any, **kwargs: Any) -> Any:
        if self.applies(head):
            return self._defer(head, *args, **kwargs)
        return type(head).forward(head, *args, **kwargs)

    def pipe_criterion(self, head: Any, criterion: Any, logits: Any, *args: Any) -> Any:
        if isinstance(logits, DeferredLogits):
            return self.loss.forward(criterion, self._sliced(head), None, logits, *args)
        return type(criterion).forward(criterion, logits, *args)

    def _defer(self, head: Any, hidden_states: Any, *args: Any, **kwargs: Any) -> DeferredLogits:
        return defer(self.family, head, hidden_states)

    def _sliced(self, head: Any) -> bool:
        return self.family.gathers_sequence and bool(head.config.sequence_parallel)


def fuse(outermost: Any, edits: Edits, eval_logits: bool, sparse_grad: float | None) -> Fusion:
    *wrappers, model = unwrap(outermost)
    name = type(model).__name__
    if _STATE in vars(model):
        raise ValueError(f"This {name} is patched already. Call undo() on that patch first.")
    fusion = Fusion(model, eval_logits, sparse_grad)
    head, criterion = fusion.parts()
    for layer in (model, head, criterion):
        if layer is not None and "forward" in vars(layer):
            raise ValueError(
                f"The forward of this {type(layer).__name__} has been replaced, by to_static or "
                "by hand, so patch cannot tell what it computes."
            )
    edits.set(model, _STATE, fusion)
    if head is None:
        edits.lines.append(f"{name}: nothing, as another pipeline stage holds the head")
        return fusion
    if is_pipe(model):
        edits.set(head, "forward", functools.partial(fusion.pipe_head, head))
        edits.set(criterion, "forward", functools.partial(fusion.pipe_criterion, head, criterion))
    else:
        forward = MethodType(_fusing(type(model).forward), model)
        edits.set(model, "forward", forward)
        for wrapper in wrappers:  # LoRA keeps the bound method that it found
            if getattr(vars(wrapper).get("forward"), "__self__", None) is model:
                edits.set(wrapper, "forward", forward)
    edits.lines.append(
        f"{name}: {type(head).__name__} and {type(criterion).__name__} are fused in training"
        + ("" if eval_logits else " and evaluation")
        + ("" if sparse_grad is None else f", with sparse_grad={sparse_grad:g}")
    )
    return fusion


def _fusing(stock: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(stock)
    position = list(signature.parameters).index("labels") - 1

    @functools.wraps(stock)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        fusion = vars(self).get(_STATE)  # None in a wrapper that kept this method past undo()
        labels = args[position] if len(args) > position else kwargs.get("labels")
        if fusion is None or labels is None or not fusion.applies(self):
            return stock(self, *args, **kwargs)
        return fusion.run(lambda: stock(self, *args, **kwargs))

    vars(forward)["__signature__"] = signature  # `jit.save` does not look behind a wrapper
    return forward


def _without_logits(output: Any) -> Any:
    if isinstance(output, dict):
        return type(output)(**{k: v for k, v in output.items() if k != "logits"})
    if isinstance(output, tuple | list):
        return type(output)(None if isinstance(x, DeferredLogits) else x for x in output)
    return output
