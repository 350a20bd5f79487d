"""The stock language-model criteria, on deferred logits."""

import math
import sys
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from paddle import Tensor

from paddle_tp._paddle.modes import entry_point, is_tensor
from paddle_tp.compat.patch.deferred import DeferredLogits, head_arguments
from paddle_tp.compat.patch.edits import swapped
from paddle_tp.compat.patch.families import FORMERS, Family
from paddle_tp.head.api.counting import count_tokens
from paddle_tp.head.api.cross_entropy import linear_cross_entropy

_PADDLE_IGNORE_INDEX = -100


@dataclass
class Step:
    """An optimizer step whose micro-batches share one divisor."""

    scale: float  # of each micro-batch's summed loss
    seen: float = 0.0  # the weight of the tokens that have reached the criterion


@dataclass
class FusedCriterion:
    family: Family
    sparse_grad: float | None
    step: Step | None = None

    @entry_point
    def forward(
        self, criterion: Any, sliced: bool, softcap: float | None, *args: Any, **kwargs: Any
    ) -> Any:
        """`criterion.forward`, whose first argument is a `DeferredLogits`."""

        def nlp_loss(
            prediction_scores: DeferredLogits,
            masked_lm_labels: Tensor,
            loss_mask: Tensor | None = None,
        ) -> Tensor:
            counted = self.counted(criterion, masked_lm_labels, loss_mask)
            return self._loss(prediction_scores, counted, sliced, softcap)

        def formers_loss(
            _: Any, logits: DeferredLogits, labels: Tensor, loss_mask: Any = None, **unused: Any
        ) -> Any:
            counted = self.counted(criterion, labels, loss_mask)
            loss = self._loss(logits, counted, sliced, softcap)
            if criterion.training and not criterion.return_tuple:
                return loss
            scale = self.step.scale if self.step else count_tokens(**counted, group=None).scale
            total = loss.detach() / (scale or 1.0)
            return (loss, total) if criterion.return_tuple else total

        if self.family.library != FORMERS:
            return nlp_loss(*args, **kwargs)
        # Only the token loss is replaced: multi-token and router losses are still added to it.
        outer = formers_loss if criterion.loss_type == "sft" else criterion.loss_foward_fn
        with (
            swapped(criterion, loss_foward_fn=outer),
            swapped(sys.modules[f"{FORMERS}.nn.criterion.sft_loss"], sft_loss_forward=formers_loss),
        ):
            return type(criterion).forward(criterion, *args, **kwargs)

    def counted(self, criterion: Any, labels: Tensor, mask: Tensor | None) -> dict[str, Any]:
        """The arguments that say which tokens count for this criterion."""
        ignore_index = attrgetter(self.family.ignore_index)(criterion)
        if self.family.library == FORMERS and mask is not None:
            if criterion.use_filtered_label_loss:
                mask = None
            else:  # there a mask takes the place of `ignored_index`
                ignore_index = _PADDLE_IGNORE_INDEX
        both = is_tensor(mask) and is_tensor(labels)
        if both and mask is not None and math.prod(mask.shape) == math.prod(labels.shape):
            mask = mask.reshape(labels.shape)
        return {"labels": labels, "token_weight": mask, "ignore_index": ignore_index}

    def _loss(
        self, logits: DeferredLogits, counted: dict[str, Any], sliced: bool, softcap: float | None
    ) -> Tensor:
        loss = linear_cross_entropy(
            **(head_arguments(logits, counted["labels"], sliced) | counted),
            reduction="sum" if self.step else "mean",
            softcap=softcap,
            sparse_grad=self.sparse_grad,
        )
        if self.step is None:
            return loss
        self.step.seen += count_tokens(**counted, group=None).total
        return loss * self.step.scale
