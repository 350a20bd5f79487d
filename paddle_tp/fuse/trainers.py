"""`patch_trainers`: `patch` for the models of Trainers that someone else builds."""

import functools
import warnings
import weakref
from collections.abc import Callable
from dataclasses import replace
from types import ModuleType
from typing import Any, Literal

from paddle_tp._paddle.wrappers import is_pipe
from paddle_tp.fuse.call import PatchOptions
from paddle_tp.fuse.edits import Edits
from paddle_tp.fuse.fusion import Fusion, fuse, fusion_of
from paddle_tp.fuse.imports import after_import
from paddle_tp.fuse.libraries import TRAINER_MODULES
from paddle_tp.fuse.patching import Patch
from paddle_tp.fuse.report import Report

Function = Callable[..., Any]
_EDITS = "_paddle_tp_edits"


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
    shows only in the middle of a forward pass, the pass is run again without the patch, from the
    same random state. A model that is patched already keeps its own options.

    Args:
        eval_logits: as in `patch`.
        sparse_grad: as in `patch`.
        metrics: as in `patch`.

    Returns:
        A `Patch` that reports on all those models, and whose `undo` restores them and the Trainer.
    """
    trainers = _Trainers(PatchOptions(eval_logits, sparse_grad, metrics))
    edits = trainers.edits
    edits.lines.append(f"Trainers: the head and cross entropy of each are fused {trainers.options}")
    edits.on_undo(trainers.undo)
    edits.on_undo(after_import(dict.fromkeys(TRAINER_MODULES, trainers.wrap)))
    return Patch(edits, trainers.reports)


class _Trainers:
    """Each model and Trainer holds its own edits, so that this keeps none of them alive."""

    def __init__(self, options: PatchOptions) -> None:
        self.options, self.edits, self.is_undone = options, Edits(), False
        self.owned: weakref.WeakSet[Edits] = weakref.WeakSet()
        self.reports: list[Report] = []

    def undo(self) -> None:
        self.is_undone = True  # someone may have wrapped our `__init__`, which then stays
        for edits in list(self.owned):
            edits.undo()

    def wrap(self, module: ModuleType) -> None:
        stock = module.Trainer.__init__

        @functools.wraps(stock)
        def init(trainer: Any, *args: Any, **kwargs: Any) -> None:
            stock(trainer, *args, **kwargs)
            if not self.is_undone and _EDITS not in vars(trainer):
                self._attach(trainer)

        self.edits.set(module.Trainer, "__init__", init)

    def _attach(self, trainer: Any) -> None:
        edits = Edits()
        self.owned.add(edits)
        edits.set(trainer, _EDITS, edits)
        if (fusion := self._fuse(trainer.model, self.options)) is None:
            return
        if not is_pipe(fusion.model):
            # A preference Trainer calls both models and its criterion in `get_batch_metrics`.
            preference = hasattr(trainer, "get_batch_metrics")
            name = "get_batch_metrics" if preference else "compute_loss"
            loss = functools.partial(_loss, fusion, getattr(trainer, name), preference)
            edits.set(trainer, name, loss)
        for name in ("train", "evaluate"):  # a subclass sets its reference model after `__init__`
            stock = getattr(trainer, name)
            edits.set(trainer, name, functools.partial(self._with_reference, trainer, stock))

    def _with_reference(self, trainer: Any, stock: Function, *args: Any, **kwargs: Any) -> Any:
        if (reference := getattr(trainer, "ref_model", None)) is not None:
            self._fuse(reference, replace(self.options, eval_logits=False, metrics=False))
        return stock(*args, **kwargs)

    def _fuse(self, model: Any, options: PatchOptions) -> Fusion | None:
        edits = Edits()
        try:
            if (fusion := fusion_of(model)) is not None and not fusion.is_default:
                return fusion
            fusion = fuse(model, options, edits)
        except (TypeError, ValueError) as error:
            edits.undo()
            text = f"{type(model).__name__} trains unpatched. {error}"
            self.edits.lines.append(text)
            warnings.warn(f"paddle_tp.patch_trainers: {text}", stacklevel=2)
            return None
        edits.set(fusion, "falls_back", True)
        self.owned.add(edits)
        self.reports.append(fusion.report)
        return fusion


def _loss(fusion: Fusion, stock: Function, always: bool, *args: Any, **kwargs: Any) -> Any:
    if fusion_of(fusion.model) is not fusion or not (always or fusion.applies()):
        return stock(*args, **kwargs)

    def attempt() -> Any:
        # The Trainer takes the labels out of its batch, and a second attempt needs them.
        return stock(*(dict(x) if type(x) is dict else x for x in args), **kwargs)

    return fusion.run(attempt, is_loss=True)
