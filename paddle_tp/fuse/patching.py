"""`patch` and its handle."""

import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Literal

from paddle_tp.fuse import averaging
from paddle_tp.fuse.call import PatchOptions
from paddle_tp.fuse.edits import Edits, swapped
from paddle_tp.fuse.fusion import fuse, fusion_of
from paddle_tp.fuse.libraries import FORMERS, NLP
from paddle_tp.fuse.preference import fuse_preferences
from paddle_tp.fuse.report import Report
from paddle_tp.fuse.shared import replace_functions
from paddle_tp.head.api import Metrics


class Patch:
    """What `patch` and `patch_trainers` return. Dropping it leaves the changes in force.

    Printing it lists the changes, then how many losses of each model have really been fused, and
    why any were not.
    """

    def __init__(self, edits: Edits, reports: list[Report]) -> None:
        self._edits, self._reports, self._undone = edits, reports, False

    def __repr__(self) -> str:
        title = f"paddle_tp.patch{', now undone,' if self._undone else ''} changed:"
        return "\n  ".join([title, *self._edits.lines, *map(str, self._reports)])

    @property
    def metrics(self) -> Metrics | None:
        """With `metrics=True`, those of the latest call's first fused loss on this rank."""
        found = [report.metrics for report in self._reports]
        return next((metrics for metrics in reversed(found) if metrics is not None), None)

    def undo(self) -> None:
        """Restore everything. A second call does nothing."""
        self._edits.undo()
        self._undone = True

    def average_exactly(self, trainer: Any) -> None:
        """Make each of this Trainer's steps one mean over all its tokens.

        The Trainer averages the means of its micro-batches and data-parallel ranks, which gives
        a token in a short micro-batch more weight than one in a long one. Auxiliary losses are
        still averaged that way. Call this before `trainer.train()`.

        Raises:
            TypeError: if the model's criterion is not one of the masked means that `patch` knows.
        """
        if not self._reports or self._undone:
            raise ValueError("average_exactly needs a patch(model) that has not been undone.")
        averaging.average_exactly(trainer, self._reports, self._edits)


def patch(
    model: Any = None,
    *,
    eval_logits: bool | Literal["ids"] = True,
    sparse_grad: float | None = None,
    metrics: bool = False,
) -> Patch:
    """Fuse a model's language-model head with its cross entropy, in place.

    The model may be of any class. In training mode, a matmul with a vocabulary-sized weight is
    put off, and if its result reaches Paddle's cross entropy, the two run as one
    `linear_cross_entropy`. The loss is the model's own, and the logits are None in its output.
    On their way they may be reshaped, sliced, transposed, cast, given a bias or a LoRA term,
    scaled or soft-capped. For anything else the real logits are made, with one warning.
    Parameters, state-dict keys and calls without a loss stay as they were.

    With no model, replace PaddleNLP's and PaddleFormers' own `parallel_matmul`, `parallel_linear`
    and fused loss wherever they were imported, and fuse DPO and KTO for every model whose config
    sets `use_fused_head_and_loss_fn`. That covers the libraries that are imported, or if neither
    is, those that are installed.

    Args:
        model: a Layer that computes its own loss, or a `PipelineLayer`; bare, or inside LoRA's or
            fleet's wrappers.
        eval_logits: True leaves evaluation mode alone. False fuses it too, and returns no logits.
            "ids" fuses it, and returns each token's likeliest id in place of its logits.
        sparse_grad: as in `linear_cross_entropy`.
        metrics: keep each call's `Metrics` on the handle, and add `token_accuracy` and
            `token_entropy` to the log of a Trainer that runs the model.
    """
    options, edits = PatchOptions(eval_logits, sparse_grad, metrics), Edits()
    if model is None and (options.eval_logits is not True or options.metrics):
        given = "metrics=True" if options.metrics else f"eval_logits={eval_logits!r}"
        raise ValueError(f"{given} concerns one model: pass it to patch(model).")
    try:
        reports = [] if model is None else [fuse(model, options, edits).report]
        for library in _libraries() if model is None else ():
            replace_functions(library, edits)
            fuse_preferences(library, edits, options)
    except BaseException:
        edits.undo()
        raise
    return Patch(edits, reports)


def fuse_by_default(model: Any) -> None:
    """`patch(model)` unless that has been done. A later `patch` then only sets its options."""
    if fusion_of(model) is None:
        fusion = fuse(model, PatchOptions(), Edits())
        fusion.is_default, fusion.default_edits = True, fusion.edits


def unfuse_default(model: Any) -> None:
    """Take `fuse_by_default` back, unless `patch` has been called since."""
    if (fusion := fusion_of(model)) is not None and fusion.is_default:
        fusion.default_edits.undo()


@contextmanager
def unrecorded(model: Any) -> Iterator[None]:
    """Calls of the model in this block leave no counts, metrics or warnings."""
    fusion = fusion_of(model)
    with swapped(fusion, report=Report("", warning="")) if fusion else nullcontext():
        yield


@contextmanager
def unfused(model: Any) -> Iterator[None]:
    """In this block the model runs as if it were not patched."""
    fusion = fusion_of(model)
    with swapped(fusion, has_given_up=True) if fusion else nullcontext():
        yield


def _libraries() -> list[str]:
    found = [name for name in (NLP, FORMERS) if name in sys.modules] or [
        name for name in (NLP, FORMERS) if importlib.util.find_spec(name)
    ]
    if not found:
        raise ImportError(f"patch() found neither {NLP} nor {FORMERS} to patch. Install one.")
    return found
