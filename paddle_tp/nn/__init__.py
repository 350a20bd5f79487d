"""Layers that hold their shard of a parameter."""

from paddle_tp._requirements import require_paddle

require_paddle()

from paddle_tp.nn.vocabulary import ParallelLMHead, VocabParallelEmbedding  # noqa: E402

__all__ = ["ParallelLMHead", "VocabParallelEmbedding"]
