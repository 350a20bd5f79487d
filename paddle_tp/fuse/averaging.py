"""One mean over all tokens of a Trainer's step, in place of a mean of micro-batch means."""

import functools
import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import paddle
from paddle import Tensor

from paddle_tp._paddle.modes import is_tensor
from paddle_tp._paddle.wrappers import is_last_stage, is_pipe, pipeline_losses
from paddle_tp.fuse import criteria
from paddle_tp.fuse.call import Step
from paddle_tp.fuse.edits import Edits, swapped
from paddle_tp.fuse.fusion import Fusion, fusion_of
from paddle_tp.fuse.libraries import FORMERS, ancestry, is_trainer
from paddle_tp.fuse.report import Report
from paddle_tp.head.api import count_tokens

# Many models take a `loss_mask`, but only these hand it on to their criterion.
_MASKED = tuple(
    f"{FORMERS}.transformers.{folder}."
    for folder in ("ernie4_5", "ernie4_5_moe", "paddleocr_vl", "phi3")
)


def average_exactly(trainer: Any, reports: list[Report], edits: Edits) -> None:
    if not is_trainer(trainer):
        raise TypeError(
            f"trainer must be PaddleNLP's or PaddleFormers' Trainer, got {type(trainer).__name__}."
        )
    if (fusion := fusion_of(trainer.model)) is None or fusion.report not in reports:
        raise ValueError("This trainer trains another model than the one that was patched.")
    if "training_step" in vars(trainer):
        raise ValueError("This trainer's training_step has been replaced already.")
    if trainer.criterion is not None:
        raise ValueError("This trainer has a criterion of its own, which may average in any way.")
    criterion = _criterion(fusion.model)
    if not criteria.is_adapted(criterion):
        raise TypeError(
            f"average_exactly does not know how {type(fusion.model).__name__} reduces its loss. It "
            "needs one of the stock criteria that patch corrects, with its own loss_func, and "
            "without segment or context parallelism."
        )
    if (kind := getattr(criterion, "loss_type", "sft")) != "sft":
        what = "multi-token prediction" if kind == "mtp_sft" else f"the {kind!r} loss"
        raise NotImplementedError(f"Exact averaging does not cover {what}.")
    edits.set(trainer, "training_step", _WholeSteps(trainer, fusion).training_step)
    edits.lines.append(f"{type(trainer).__name__}: the loss is the mean over each step's tokens")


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
            with _unsynchronised(model):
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


def _unsynchronised(model: Any) -> Any:
    return model.no_sync() if isinstance(model, paddle.DataParallel) else nullcontext()
