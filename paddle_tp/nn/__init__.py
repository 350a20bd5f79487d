"""Layers that hold their shard of a parameter, and the state of models that are made of them."""

from paddle_tp._requirements import require_paddle

require_paddle()

from paddle_tp.nn.checkpoint import load_checkpoint, save_checkpoint  # noqa: E402
from paddle_tp.nn.clipping import clip_grad_norm_  # noqa: E402
from paddle_tp.nn.dropout import Dropout  # noqa: E402
from paddle_tp.nn.grid import GridEmbedding, GridLayerNorm, GridLinear, GridLMHead  # noqa: E402
from paddle_tp.nn.linear import ColumnParallelLinear, RowParallelLinear  # noqa: E402
from paddle_tp.nn.norm import LayerNorm, RMSNorm  # noqa: E402
from paddle_tp.nn.state import dense_state_dict, load_dense_state_dict, to_dense  # noqa: E402
from paddle_tp.nn.vocabulary import ParallelLMHead, VocabParallelEmbedding  # noqa: E402

__all__ = [
    "ColumnParallelLinear",
    "Dropout",
    "GridEmbedding",
    "GridLMHead",
    "GridLayerNorm",
    "GridLinear",
    "LayerNorm",
    "ParallelLMHead",
    "RMSNorm",
    "RowParallelLinear",
    "VocabParallelEmbedding",
    "clip_grad_norm_",
    "dense_state_dict",
    "load_checkpoint",
    "load_dense_state_dict",
    "save_checkpoint",
    "to_dense",
]
