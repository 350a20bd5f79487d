"""`patch` and its handle."""

import importlib.util
import sys
from typing import Any

from paddle_tp import _checks
from paddle_tp.compat.patch import averaging
from paddle_tp.compat.patch.edits import Edits
from paddle_tp.compat.patch.families import FORMERS, NLP
from paddle_tp.compat.patch.fusion import Fusion, fuse
from paddle_tp.compat.patch.preference import fuse_preferences
from paddle_tp.compat.patch.shared import replace_functions
from paddle_tp.head.inputs.options import Execution


class Patch:
    """What `patch` returns. Printing it lists the changes; dropping it leaves them in force."""

    def __init__(self, edits: Edits, fusion: Fusion | None) -> None:
        self._edits, self._fusion, self._undone = edits, fusion, False

    def __repr__(self) -> str:
        title = (
            "paddle_tp.patch, now undone, changed:" if self._undone else "paddle_tp.patch changed:"
        )
        return "\n  ".join([title, *self._edits.lines])

    def undo(self) -> None:
        """Restore everything. A second call does nothing."""
        self._edits.undo()
        self._undone = True

    def average_exactly(self, trainer: Any) -> None:
        """Make each of this Trainer's steps one mean over all its tokens.

        The Trainer averages the means of its micro-batches and data-parallel ranks, which gives
        a token in a short micro-batch more weight than one in a long one. Auxiliary losses are
        still averaged that way. Call this before `trainer.train()`.
        """
        if self._fusion is None or self._undone:
            raise ValueError("average_exactly needs a patch(model) that has not been undone.")
        averaging.average_exactly(trainer, self._fusion, self._edits)


def patch(
    model: Any = None, *, eval_logits: bool = True, sparse_grad: float | None = None
) -> Patch:
    """Fuse the head and loss of a PaddleNLP or PaddleFormers model, in place.

    In training mode, a call with labels then returns the mean loss over the tokens that count,
    and None for the logits. Parameters, state-dict keys and all other calls stay as they were.
    A model that is not known raises, and is left unchanged.

    With no model, replace the libraries' own `parallel_matmul`, `parallel_linear` and fused loss
    wherever they were imported, and fuse DPO and KTO for every model whose config sets
    `use_fused_head_and_loss_fn`. That covers the libraries that are imported, or if neither is,
    those that are installed.

    Args:
        model: a causal language model or its `Pipe`, bare or inside LoRA's or fleet's wrappers.
        eval_logits: False fuses in evaluation mode too, which then returns no logits.
        sparse_grad: as in `linear_cross_entropy`.
    """
    eval_logits = _checks.flag("eval_logits", eval_logits)
    sparse_grad = Execution(sparse_grad=sparse_grad).checked().sparse_grad
    edits = Edits()
    if model is not None:
        return Patch(edits, fuse(model, edits, eval_logits, sparse_grad))
    if not eval_logits:
        raise ValueError("eval_logits=False concerns one model: pass it to patch(model).")
    try:
        for library in _libraries():
            replace_functions(library, edits)
            fuse_preferences(library, edits, sparse_grad)
    except BaseException:
        edits.undo()
        raise
    return Patch(edits, None)


def _libraries() -> list[str]:
    found = [name for name in (NLP, FORMERS) if name in sys.modules] or [
        name for name in (NLP, FORMERS) if importlib.util.find_spec(name)
    ]
    if not found:
        raise ImportError(f"patch() found neither {NLP} nor {FORMERS} to patch. Install one.")
    return found
