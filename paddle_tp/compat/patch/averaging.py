"""One mean over all tokens of a Trainer's step, in place of a mean of micro-batch means."""

import functools
import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import paddle
from paddle import Tensor

from paddle_tp._paddle.modes import is_tensor
from paddle_tp.compat.patch.criteria import Step
from paddle_tp.compat.patch.edits import Edits, swapped
from paddle_tp.compat.patch.families import FORMERS, NLP, ancestry
from paddle_tp.compat.patch.fusion import Fusion
from paddle_tp.compat.patch.parts import is_pipe, unwrap
from paddle_tp.head.api.counting import count_tokens

_TRAINERS = {f"{library}.trainer.trainer.Trainer" for library in (NLP, FORMERS)}


def average_exactly(trainer: Any, fusion: Fusion, edits: Edits) -> None:
    if not _TRAINERS & ancestry(trainer):
        raise TypeError(
            f"trainer must be PaddleNLP's or PaddleFormers' Trainer, got {type(trainer).__name__}."
        )
    if unwrap(trainer.model)[-1] is not fusion.model:
        raise ValueError("This trainer trains another model than the one that was patched.")
    if "training_step" in vars(trainer):
        raise ValueError("This trainer's training_step has been replaced already.")
    if trainer.criterion is not None:
        raise ValueError("This trainer has a criterion of its own, so the fused loss never runs.")
    if getattr(fusion.parts()[1], "loss_type", "sft") != "sft":
        raise NotImplementedError("Exact averaging does not cover multi-token prediction.")
    edits.set(trainer, "training_step", _WholeSteps(trainer, fusion).training_step)
    edits.lines.append(f"{type(trainer).__name__}: the loss is the mean over each step's tokens")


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
        head, criterion = self.fusion.parts()
        if head is None:
            return self._run(model, batches)
        counted = [self._counted(criterion, batch) for batch in batches]
        count = functools.partial(_count, counted)
        # The Trainer divides by the number of micro-batches, which auxiliary losses still need.
        step = Step(count("auto").scale * len(batches))
        with swapped(self.fusion.loss, step=step):
            loss = self._run(model, batches)
        if not math.isclose(step.seen, expected := count(None).total, rel_tol=1e-6):
            raise RuntimeError(
                f"The step's batches hold {expected:g} tokens that count, but the fused loss saw "
                f"{step.seen:g}. Exact averaging needs the labels to reach the model unchanged."
            )
        return loss

    def _counted(self, criterion: Any, batch: dict[str, Any]) -> dict[str, Any]:
        if not is_tensor(batch.get("labels")):
            raise ValueError(f"Exact averaging needs a tensor 'labels', got keys {list(batch)}.")
        masked = self.fusion.family.takes_mask and not is_pipe(self.fusion.model)
        mask = batch.get("loss_mask") if masked else None
        return self.fusion.loss.counted(criterion, batch["labels"], mask)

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
