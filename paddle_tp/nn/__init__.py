"""Layers that hold their shard of a parameter, and the state of models that are made of them."""

import importlib
from typing import TYPE_CHECKING, Any

from paddle_tp._requirements import require_paddle

require_paddle()

from paddle_tp.nn.dropout import Dropout  # noqa: E402
from paddle_tp.nn.export import load_export  # noqa: E402
from paddle_tp.nn.grid import (  # noqa: E402
    GridEmbedding,
    GridLayerNorm,
    GridLinear,
    GridLMHead,
    GridRMSNorm,
)
from paddle_tp.nn.linear import ColumnParallelLinear, RowParallelLinear  # noqa: E402
from paddle_tp.nn.norm import LayerNorm, RMSNorm  # noqa: E402
from paddle_tp.nn.vocabulary import (  # noqa: E402
    ParallelCrossEntropy,
    ParallelLMHead,
    VocabParallelEmbedding,
)

__all__ = [
    "ColumnParallelLinear",
    "Dropout",
    "GridEmbedding",
    "GridLMHead",
    "GridLayerNorm",
    "GridLinear",
    "GridRMSNorm",
    "LayerNorm",
    "ParallelCrossEntropy",
    "ParallelLMHead",
    "RMSNorm",
    "RowParallelLinear",
    "VocabParallelEmbedding",
    "clip_grad_norm_",
    "dense_state_dict",
    "load_checkpoint",
    "load_dense_state_dict",
    "load_export",
    "load_pretrained",
    "save_checkpoint",
    "save_pretrained",
    "to_dense",
]

# `state` builds on these layers, so its names load on first use.
_STATE = {
    "clip_grad_norm_": "clipping",
    "dense_state_dict": "dense",
    "load_checkpoint": "checkpoint",
    "load_dense_state_dict": "dense",
    "load_pretrained": "pretrained",
    "save_checkpoint": "checkpoint",
    "save_pretrained": "pretrained",
    "to_dense": "dense",
}

if TYPE_CHECKING:
    from paddle_tp.state.checkpoint import load_checkpoint, save_checkpoint
    from paddle_tp.state.clipping import clip_grad_norm_
    from paddle_tp.state.dense import dense_state_dict, load_dense_state_dict, to_dense
    from paddle_tp.state.pretrained import load_pretrained, save_pretrained
else:

    def __getattr__(name: str) -> Any:
        if name not in _STATE:
            raise AttributeError(f"module 'paddle_tp.nn' has no attribute {name!r}")
        return getattr(importlib.import_module(f"paddle_tp.state.{_STATE[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *_STATE]
