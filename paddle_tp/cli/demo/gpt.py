"""The demo's GPT: one model for every layout.

Activations are [tokens, features], with the samples one after the other. Whatever the layout,
attention sees whole samples and whole heads, so it needs no communication.
"""

from typing import Any

import paddle
from paddle import Tensor
from paddle.distributed.fleet.meta_parallel import LayerDesc

from paddle_tp import nn
from paddle_tp.comm import Layout
from paddle_tp.pipeline import PipelineLM

BLOCKS, HIDDEN, HEADS, CONTEXT = 8, 64, 8, 32
HEAD_SIZE = HIDDEN // HEADS
START = paddle.nn.initializer.Normal(std=0.05)


class OneAxis:
    """The layers of the 1d and sequence layouts."""

    def __init__(self, sequence_parallel: bool) -> None:
        self.options: dict[str, Any] = {"sequence_parallel": sequence_parallel}

    def embedding(self, vocab: int) -> LayerDesc:
        return LayerDesc(nn.VocabParallelEmbedding, vocab, HIDDEN, START, **self.options)

    def norm(self) -> LayerDesc:
        return LayerDesc(nn.LayerNorm, HIDDEN, **self.options)

    def expand(self, size: int, block: int = 1) -> paddle.nn.Layer:
        return nn.ColumnParallelLinear(
            HIDDEN,
            size,
            START,
            has_bias=False,
            gather_output=False,
            block_size=block,
            **self.options,
        )

    def contract(self, size: int, block: int = 1) -> paddle.nn.Layer:
        return nn.RowParallelLinear(
            size, HIDDEN, START, input_is_parallel=True, block_size=block, **self.options
        )


class OnGrid:
    """The layers of the 2d and 3d layouts."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout

    def embedding(self, vocab: int) -> LayerDesc:
        return LayerDesc(nn.GridEmbedding, vocab, HIDDEN, START, layout=self.layout)

    def norm(self) -> LayerDesc:
        return LayerDesc(nn.GridLayerNorm, HIDDEN, layout=self.layout)

    def expand(self, size: int, block: int = 1) -> paddle.nn.Layer:
        return nn.GridLinear(HIDDEN, size, START, has_bias=False, layout=self.layout)

    def contract(self, size: int, block: int = 1) -> paddle.nn.Layer:
        return nn.GridLinear(size, HIDDEN, START, layout=self.layout.output)


class TransformerBlock(paddle.nn.Layer):
    def __init__(self, kit: OneAxis | OnGrid) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = kit.norm().build_layer(), kit.norm().build_layer()
        self.qkv = kit.expand(3 * HIDDEN, 3 * HEAD_SIZE)
        self.mix = kit.contract(HIDDEN, HEAD_SIZE)
        self.up, self.down = kit.expand(4 * HIDDEN), kit.contract(4 * HIDDEN)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.mix(attention(self.qkv(self.attention_norm(x))))
        return x + self.down(paddle.nn.functional.gelu(self.up(self.mlp_norm(x))))


def attention(qkv: Tensor) -> Tensor:
    """Causal, with a penalty on distance in place of position embeddings."""
    heads = qkv.shape[-1] // (3 * HEAD_SIZE)
    q, k, v = qkv.reshape([-1, CONTEXT, heads, 3, HEAD_SIZE]).transpose([3, 0, 2, 1, 4]).unbind()
    position = paddle.arange(CONTEXT, dtype="float32")
    distance = position.unsqueeze(1) - position
    penalty = 0.25 * distance + 1e4 * (distance < 0).astype("float32")
    scores = paddle.matmul(q, k, transpose_y=True) * HEAD_SIZE**-0.5 - penalty
    mixed = paddle.matmul(paddle.nn.functional.softmax(scores), v)
    return mixed.transpose([0, 2, 1, 3]).reshape([-1, heads * HEAD_SIZE])


def layers_of(layout: str) -> OneAxis | OnGrid:
    grids = {"2d": Layout.square, "3d": Layout.cube}
    return OnGrid(grids[layout]()) if layout in grids else OneAxis(layout == "sequence")


def build(vocab: int, layout: str = "1d", interleave: int = 1) -> PipelineLM:
    """This rank's part of the model. The head is tied to the embedding."""
    kit = layers_of(layout)
    layers = [*(LayerDesc(TransformerBlock, kit) for _ in range(BLOCKS)), kit.norm()]
    return PipelineLM(kit.embedding(vocab), layers, num_virtual_pipeline_stages=interleave)
