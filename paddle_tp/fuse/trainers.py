"""`patch` for the models of Trainers that someone else builds, and exact averaging."""

import functools
import math
import warnings
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from types import ModuleType
from typing import Any

import paddle
from paddle import Tensor

from paddle_tp._overrides import table
from paddle_tp._overrides.rows import around
from paddle_tp._paddle.modes import is_tensor
from paddle_tp._paddle.wrappers import is_last_stage, is_pipe, pipeline_losses
from paddle_tp._undo import UndoLog, swapped
from paddle_tp.fuse import criteria
from paddle_tp.fuse.call import PatchOptions, Report, Step
from paddle_tp.fuse.criteria import ancestry
from paddle_tp.fuse.fusion import Fusion, fuse, fusion_of
from paddle_tp.fuse.lazy import Function
from paddle_tp.head.api import count_tokens

_LOG = "_paddle_tp_undo"
# Many models take a `loss_mask`, but only these hand it on to their criterion.
_MASKED = tuple(
    f"{table.FORMERS}.transformers.{folder}."
    for folder in ("ernie4_5", "ernie4_5_moe", "paddleocr_vl", "phi3")
)


class Trainers:
    """Each model and Trainer holds its own undo log, so that this keeps none of them alive."""

    def __init__(self, options: PatchOptions) -> None:
        self.options, self.log, self.is_undone = options, UndoLog(), False
        self.owned: weakref.WeakSet[UndoLog] = weakref.WeakSet()
        self.lines = [f"Trainers: the head and cross entropy of each are fused {options}"]
        self.reports: list[Report] = []
        self.log.on_undo(self._undo)
        table.TRAINERS.on_import(self._wrap, self.log)

    def _undo(self) -> None:
        self.is_undone = True  # someone may have wrapped our `__init__`, which then stays
        for log in list(self.owned):
            log.undo()

    def _own_log(self, holder: Any) -> UndoLog:
        self.owned.add(log := UndoLog(copied=False))
        log.set(holder, _LOG, log)
        return log

    def _wrap(self, module: ModuleType) -> None:
        table.TRAINERS.replace(around(self._init), log=self.log, module=module.__name__)

    def _init(self, stock: Function, trainer: Any, *args: Any, **kwargs: Any) -> None:
        stock(trainer, *args, **kwargs)
        if self.is_undone or _LOG in vars(trainer):
            return
        log = self._own_log(trainer)
        if (fusion := self._fuse(trainer.model, self.options)) is None:
            return
        if not is_pipe(fusion.model):
            # A preference Trainer calls both models and its criterion in `get_batch_metrics`.
            preference = hasattr(trainer, "get_batch_metrics")
            name = "get_batch_metrics" if preference else "compute_loss"
            loss = functools.partial(_loss, fusion, getattr(trainer, name), preference)
            log.set(trainer, name, loss)
        for name in ("train", "evaluate"):  # a subclass sets its reference model after `__init__`
            method = getattr(trainer, name)
            log.set(trainer, name, functools.partial(self._with_reference, trainer, method))

    def _with_reference(self, trainer: Any, stock: Function, *args: Any, **kwargs: Any) -> Any:
        if (reference := getattr(trainer, "ref_model", None)) is not None:
            self._fuse(reference, replace(self.options, eval_logits=False, metrics=False))
        return stock(*args, **kwargs)

    def _fuse(self, model: Any, options: PatchOptions) -> Fusion | None:
        try:
            if (fusion := fusion_of(model)) is not None and not fusion.is_default:
                if fusion.report not in self.reports:
                    self.reports.append(fusion.report)
                return fusion
            fusion = fuse(model, options, undo := UndoLog())
        except (TypeError, ValueError) as error:
            text = f"{type(model).__name__} trains unpatched. {error}"
            self.reports.append(Report(type(model).__name__, warning=f"it is unpatched: {error}"))
            warnings.warn(f"paddle_tp.patch_trainers: {text}", stacklevel=2)
            return None
        log = self._own_log(fusion)
        log.on_undo(undo.undo)
        log.set(fusion, "untried", {True, False})
        self.reports.append(fusion.report)
        return fusion


def _loss(fusion: Fusion, stock: Function, always: bool, *args: Any, **kwargs: Any) -> Any:
    if fusion_of(fusion.model) is not fusion or not (always or fusion.applies()):
        return stock(*args, **kwargs)
    return fusion.run(stock, args, kwargs, is_loss=True)


def average_exactly(trainer: Any, reports: list[Report], log: UndoLog) -> None:
    if ancestry(trainer).isdisjoint(f"{module}.Trainer" for module in table.TRAINER_MODULES):
        raise TypeError(
            f"trainer must be PaddleNLP's or PaddleFormers' Trainer, got {type(trainer).__name__}."
        )
    if (fusion := fusion_of(trainer.model)) is None or fusion.report not in reports:
        raise ValueError("This trainer trains another model than the one that was patched.")
    if "training_step" in vars(trainer):
        raise ValueError("This trainer's training_step has been replaced already.")
    criterion = _criterion(fusion.model)
    # PaddleFormers' Trainer takes a pipeline's loss for its criterion.
    if trainer.criterion not in (None, criterion if is_pipe(fusion.model) else None):
        raise ValueError("This trainer has a criterion of its own, which may average in any way.")
    if not criteria.is_adapted(criterion):
        raise TypeError(
            f"average_exactly does not know how {type(fusion.model).__name__} reduces its loss. It "
            "needs one of the stock criteria that patch corrects, with its own loss_func, and "
            "without segment or context parallelism."
        )
    if (kind := getattr(criterion, "loss_type", "sft")) != "sft":
        what = "multi-token prediction" if kind == "mtp_sft" else f"the {kind!r} loss"
        raise NotImplementedError(f"Exact averaging does not cover {what}.")
    log.set(trainer, "training_step", _WholeSteps(trainer, fusion).training_step)


def _criterion(model: Any) -> Any:
    if not is_pipe(model):
        return getattr(model, "criterion", None)
    losses = pipeline_losses(model)
    return losses[0] if len(losses) == 1 else None


class _WholeSteps:
    """Holds micro-batches back until the step's last, since the divisor needs all their labels."""

    def __init__(self, trainer: Any, fusion: Fusion) -> None:
        self.trainer, self.fusion = trainer, fusion
        self.stock: Callable[..., Tensor] = trainer.training_step
        self.waiting: list[dict[str, Any]] = []

    def training_step(self, model: Any, inputs: dict[str, Any], step_control: int = 0) -> Tensor:
        if step_control == 0:  # the Trainer starts anew after an epoch that ended in mid-step
            self.waiting = []
        self.waiting.append(inputs)
        if len(self.waiting) < self.trainer.args.gradient_accumulation_steps:
            return paddle.zeros([])
        batches, self.waiting = self.waiting, []
        if is_pipe(self.fusion.model) and not is_last_stage(self.fusion.model):
            return self._run(model, batches)
        counted = [self._counted(batch) for batch in batches]
        count = functools.partial(_count, counted)
        # The Trainer divides by the number of micro-batches, which auxiliary losses still need.
        step = Step(count("auto").scale * len(batches))
        with swapped(self.fusion, step=step):
            loss = self._run(model, batches)
        if not math.isclose(step.seen, expected := count(None).total, rel_tol=1e-6):
            raise RuntimeError(
                f"The step's batches hold {expected:g} tokens that count, but the fused loss saw "
                f"{step.seen:g}. Exact averaging needs the labels to reach the model unchanged, "
                "and the logits to reach its criterion unmade."
            )
        return loss

    def _counted(self, batch: dict[str, Any]) -> dict[str, Any]:
        if not is_tensor(batch.get("labels")):
            raise ValueError(f"Exact averaging needs a tensor 'labels', got keys {list(batch)}.")
        model = self.fusion.model
        masked = not is_pipe(model) and any(name.startswith(_MASKED) for name in ancestry(model))
        mask = batch.get("loss_mask") if masked else None
        return criteria.counted(_criterion(model), batch["labels"], mask)

    def _run(self, model: Any, batches: list[dict[str, Any]]) -> Tensor:
        losses = []
        for batch in batches[:-1]:
            with model.no_sync() if isinstance(model, paddle.DataParallel) else nullcontext():
                losses.append(self.stock(model, batch))
        return sum(losses, self.stock(model, batches[-1]))


def _count(counted: list[dict[str, Any]], group: Any) -> Any:
    masks = [each["token_weight"] for each in counted]
    return count_tokens(
        [each["labels"] for each in counted],
        token_weight=None if all(mask is None for mask in masks) else masks,
        ignore_index=counted[0]["ignore_index"],
        group=group,
    )
