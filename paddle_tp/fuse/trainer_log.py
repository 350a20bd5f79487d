"""What a patched model does for the Trainer that calls it.

`patch(model)` is given no Trainer, so the model looks for one among its callers. It does that only
with `metrics=True` or an `eval_logits` other than True.
"""

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import paddle

from paddle_tp.comm import transport
from paddle_tp.comm.groups import world_group
from paddle_tp.fuse.call import PatchOptions
from paddle_tp.fuse.edits import Edits
from paddle_tp.fuse.libraries import is_trainer
from paddle_tp.fuse.report import Report

_STEPS = ("training_step", "prediction_step")
_MARK = "_paddle_tp_logs"


def look_for_trainer(options: PatchOptions, report: Report, edits: Edits, training: bool) -> None:
    needs_no_logits = options.eval_logits is False and not training
    if not (options.metrics or needs_no_logits) or (frame := _trainers_step()) is None:
        return
    trainer = frame.f_locals["self"]
    if needs_no_logits and _wants_predictions(frame) and not _is_pipeline(trainer):
        raise ValueError(
            "The Trainer wants predictions, for compute_metrics or predict, but with "
            'eval_logits=False the patched model returns none. Use eval_logits="ids" or True.'
        )
    if options.metrics and _MARK not in vars(trainer):
        edits.set(trainer, _MARK, True)
        edits.set(trainer, "log", functools.partial(_log, trainer.log, report))


def is_predicting() -> bool:
    """Whether a Trainer is about to take the model's output for its predictions."""
    frame = _trainers_step()
    return frame is not None and _wants_predictions(frame)


def _trainers_step() -> FrameType | None:
    """None inside `generate`, which a sequence-to-sequence Trainer calls from its step."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != "generate":
        if frame.f_code.co_name in _STEPS and is_trainer(frame.f_locals.get("self")):
            return frame
        frame = frame.f_back
    return None


def _wants_predictions(frame: FrameType) -> bool:
    names = frame.f_locals
    generates = getattr(names["self"], "do_generation", False) or getattr(
        names["self"].args, "predict_with_generate", False
    )
    return not (names.get("prediction_loss_only", True) or generates)


def _is_pipeline(trainer: Any) -> bool:
    """There the Trainer never sees logits."""
    names = ("pipeline_parallel_degree", "pipeline_model_parallel_size")
    return any(getattr(trainer.args, name, 1) > 1 for name in names)


def _log(stock: Callable[..., Any], report: Report, logs: dict[str, Any], **others: Any) -> Any:
    """Adds the means over all ranks' tokens since the last entry of the same kind.

    Ranks that share tokens count them several times, which leaves the means as they are.
    """
    key = "loss" if "loss" in logs else next((k for k in logs if k.endswith("_loss")), "train_loss")
    if key != "train_loss":  # that is the summary at the end of training
        sums = report.totals.pop(key == "loss", paddle.zeros([3], "float64"))
        if (everyone := world_group()) is not None:
            sums = transport.start_all_reduce(sums, everyone).wait()
        right, entropy, tokens = sums.tolist()
        if tokens:
            prefix = key.removesuffix("loss")
            logs[f"{prefix}token_accuracy"] = right / tokens
            logs[f"{prefix}token_entropy"] = entropy / tokens
    return stock(logs, **others)
