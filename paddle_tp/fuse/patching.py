"""`patch`, `patch_trainers` and their handle, and what `parallelize` needs of them."""

import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Literal

from paddle_tp._overrides.table import FORMERS, NLP
from paddle_tp._undo import UndoLog, swapped
from paddle_tp.fuse import trainers
from paddle_tp.fuse.call import PatchOptions, Report, suspended
from paddle_tp.fuse.fusion import fuse, fusion_of, unfuse
from paddle_tp.fuse.libraries import patch_library
from paddle_tp.head.api import Metrics


class Patch:
    """What `patch` and `patch_trainers` return. Dropping it leaves the changes in force.

    Printing it lists the changes, then how many losses of each model have really been fused, and
    why any were not.
    """

    def __init__(self, log: UndoLog, lines: list[str], reports: list[Report]) -> None:
        self._log, self._lines, self._reports, self._undone = log, lines, reports, False

    def __repr__(self) -> str:
        title = f"paddle_tp.patch{', now undone,' if self._undone else ''} changed:"
        return "\n  ".join([title, *self._lines, *map(str, self._reports)])

    @property
    def metrics(self) -> Metrics | None:
        """With `metrics=True`, those of the latest call's first fused loss on this rank."""
        found = [report.metrics for report in self._reports]
        return next((metrics for metrics in reversed(found) if metrics is not None), None)

    def undo(self) -> None:
        """Restore everything. A second call does nothing."""
        self._log.undo()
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
        trainers.average_exactly(trainer, self._reports, self._log)
        self._lines.append(f"{type(trainer).__name__}: the loss is the mean over a step's tokens")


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
    `linear_cross_entropy`. Beside that loss, the logits are None in the model's output.
    On their way they may be reshaped, sliced, transposed, cast, given a bias or a LoRA term,
    scaled or soft-capped. For anything else, and if anything keeps them, the real logits are made,
    with one warning. Parameters, state-dict keys and calls without a loss stay as they were.
    The libraries' stock criteria become true masked means.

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
    options, log = PatchOptions(eval_logits, sparse_grad, metrics), UndoLog()
    if model is not None:
        fusion = fuse(model, options, log)
        change = f"a head and its cross entropy are fused {options}"
        if not fusion.holds_head:
            change = "nothing, as another pipeline stage holds the head"
        return Patch(log, [f"{fusion.report.name}: {change}"], [fusion.report])
    if options.eval_logits is not True or options.metrics:
        given = "metrics=True" if options.metrics else f"eval_logits={eval_logits!r}"
        raise ValueError(f"{given} concerns one model: pass it to patch(model).")
    libraries = [name for name in (NLP, FORMERS) if name in sys.modules] or [
        name for name in (NLP, FORMERS) if importlib.util.find_spec(name)
    ]
    if not libraries:
        raise ImportError(f"patch() found neither {NLP} nor {FORMERS} to patch. Install one.")
    with log.atomic():
        lines = [line for name in libraries for line in patch_library(name, options, log)]
    return Patch(log, lines, [])


def patch_trainers(
    *,
    eval_logits: bool | Literal["ids"] = True,
    sparse_grad: float | None = None,
    metrics: bool = False,
) -> Patch:
    """Patch the model of every PaddleNLP, PaddleFormers or PaddleFleet Trainer built from now on.

    The library may be imported before or after. Reference models are patched too, and the fusion
    reaches a loss that the Trainer computes itself, as in DPO or with `criterion=`.

    A model that cannot be fused trains as it would have, with one warning that says why. If that
    shows only in the middle of its first forward pass, the pass is run again without the patch,
    from the same state. A model that is patched already keeps its own options.

    Args:
        eval_logits: as in `patch`.
        sparse_grad: as in `patch`.
        metrics: as in `patch`.

    Returns:
        A `Patch` that reports on all those models, and whose `undo` restores them and the Trainer.
    """
    found = trainers.Trainers(PatchOptions(eval_logits, sparse_grad, metrics))
    return Patch(found.log, found.lines, found.reports)


def summary(handle: Patch) -> tuple[bool, str] | None:
    """Whether the handle's models have met a loss, and a sentence on it. None without models."""
    if not (reports := handle._reports):
        return None
    fused, unfused = sum(x.fused for x in reports), sum(x.unfused for x in reports)
    problem = next((f"in {x.name}, {x.warning}".rstrip(".") for x in reports if x.warning), None)
    if not fused:
        idle = "no training step reached a head on this machine"
        return problem is not None, f"no loss was fused: {problem or idle}."
    text = f"{fused} of {fused + unfused} losses were fused"
    if spared := max(x.spared for x in reports):
        size = f"{spared / 2**20:,.0f} MiB" if spared >= 2**20 else f"{spared / 2**10:.0f} KiB"
        text += f", which spared up to {size} of logits in a forward pass"
    return True, f"{text}; {problem}." if problem else f"{text}."


def fuse_by_default(model: Any) -> None:
    """`patch(model)` unless that has been done. A later `patch` then only sets its options."""
    if fusion_of(model) is None:
        fuse(model, PatchOptions(), UndoLog()).is_default = True


def unfuse_default(model: Any) -> None:
    """Take `fuse_by_default` back, in a copy too, unless `patch` has been called since."""
    if (fusion := fusion_of(model)) is not None and fusion.is_default:
        unfuse(model)


@contextmanager
def unrecorded(model: Any) -> Iterator[None]:
    """Calls of the model in this block leave no counts, metrics or warnings."""
    fusion, report = fusion_of(model), Report(type(model).__name__, quiet=True)
    apart = swapped(fusion, report=report, step=None, untried=set()) if fusion else nullcontext()
    with suspended(), apart:
        yield


@contextmanager
def unfused(model: Any) -> Iterator[None]:
    """In this block the model runs as if it were not patched."""
    fusion = fusion_of(model)
    with suspended(), swapped(fusion, is_off=True) if fusion else nullcontext():
        yield
