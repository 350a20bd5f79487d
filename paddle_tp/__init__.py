"""Tensor-parallel ops for PaddlePaddle, around a language-model head fused with its loss.

The public API is what `__all__` lists, here and in `comm`, `ops`, `ops.grid`, `nn`, `pipeline` and
`plan`. Names load on first use, so the import neither imports Paddle nor changes it.
"""

import importlib
from typing import TYPE_CHECKING, Any

from paddle_tp._requirements import require_paddle as _require_paddle

__version__ = "0.1.0"

_EXPORTS = {
    "comm": ["init", "shard_range", "tensor_parallel_group"],
    "comm.unchecked": ["unchecked"],
    "compat.fused_loss": ["FusedHeadAndCrossEntropy", "fused_head_and_loss_fn"],
    "compat.matmul": ["parallel_linear", "parallel_matmul"],
    "fuse.patching": ["Patch", "patch", "patch_trainers"],
    "head.api": [
        "LogProbs",
        "Metrics",
        "TokenCount",
        "count_tokens",
        "linear_cross_entropy",
        "linear_distillation",
        "linear_log_probs",
        "linear_top_k_distillation",
        "vocab_parallel_cross_entropy",
    ],
    "head.decoding": ["linear_sample", "linear_top_k"],
    "plan.apply": ["parallelize"],
}
_SUBPACKAGES = ["comm", "nn", "ops", "pipeline", "plan"]
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}

__all__ = [
    "FusedHeadAndCrossEntropy",
    "LogProbs",
    "Metrics",
    "Patch",
    "TokenCount",
    "comm",
    "count_tokens",
    "fused_head_and_loss_fn",
    "init",
    "linear_cross_entropy",
    "linear_distillation",
    "linear_log_probs",
    "linear_sample",
    "linear_top_k",
    "linear_top_k_distillation",
    "nn",
    "ops",
    "parallel_linear",
    "parallel_matmul",
    "parallelize",
    "patch",
    "patch_trainers",
    "pipeline",
    "plan",
    "shard_range",
    "tensor_parallel_group",
    "unchecked",
    "vocab_parallel_cross_entropy",
]

if TYPE_CHECKING:
    from paddle_tp import comm, nn, ops, pipeline, plan
    from paddle_tp.comm import init, shard_range, tensor_parallel_group
    from paddle_tp.comm.unchecked import unchecked
    from paddle_tp.compat.fused_loss import FusedHeadAndCrossEntropy, fused_head_and_loss_fn
    from paddle_tp.compat.matmul import parallel_linear, parallel_matmul
    from paddle_tp.fuse.patching import Patch, patch, patch_trainers
    from paddle_tp.head.api import (
        LogProbs,
        Metrics,
        TokenCount,
        count_tokens,
        linear_cross_entropy,
        linear_distillation,
        linear_log_probs,
        linear_top_k_distillation,
        vocab_parallel_cross_entropy,
    )
    from paddle_tp.head.decoding import linear_sample, linear_top_k
    from paddle_tp.plan.apply import parallelize
else:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'paddle_tp' has no attribute {name!r}")
        _require_paddle()
        if name in _SUBPACKAGES:
            return importlib.import_module(f"paddle_tp.{name}")
        value = globals()[name] = getattr(
            importlib.import_module(f"paddle_tp.{_HOMES[name]}"), name
        )
        return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
