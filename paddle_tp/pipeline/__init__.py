"""What fleet's pipelines lack for a language model: a tied, fused head, and exact means."""

from paddle_tp._requirements import require_paddle

require_paddle()

from paddle_tp.pipeline.model import PipelineLM  # noqa: E402
from paddle_tp.pipeline.runner import Evaluation, Runner  # noqa: E402
from paddle_tp.pipeline.stages import (  # noqa: E402
    broadcast_from_last_stage,
    copy_from_last_to_first_stage,
    is_first_stage,
    is_last_stage,
)

__all__ = [
    "Evaluation",
    "PipelineLM",
    "Runner",
    "broadcast_from_last_stage",
    "copy_from_last_to_first_stage",
    "is_first_stage",
    "is_last_stage",
]
