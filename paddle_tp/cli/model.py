"""The small GPT that `demo` trains and `check` compares, on every layout and in plain Paddle.

Activations are [tokens, features], with the samples one after the other. Whatever the layout,
attention sees whole samples and whole heads, so it needs no communication.
"""

from dataclasses import dataclass
from typing import Any

import paddle
import paddle.nn.functional as F
from paddle import Tensor
from paddle.distributed.fleet.meta_parallel import LayerDesc
from paddle.nn import Layer

from paddle_tp import nn
from paddle_tp.comm import Layout
from paddle_tp.pipeline import PipelineLM

BLOCKS, HEADS, HEAD_SIZE, CONTEXT = 8, 8, 8, 32
GRID_AXES = {"2d": 2, "3d": 3}
START = paddle.nn.initializer.Normal(std=0.05)


@dataclass(frozen=True)
class Config:
    """The model's sizes, and the Layers of its layout: "plain", "1d", "sequence" or a grid's."""

    vocab: int
    layout: str | Layout
    blocks: int = BLOCKS
    heads: int = HEADS
    context: int = CONTEXT

    @classmethod
    def of(cls, vocab: int, layout: str, **sizes: int) -> "Config":
        """For "2d" and "3d" this creates the grid, so all ranks must call it."""
        grids = {"2d": Layout.square, "3d": Layout.cube}
        return cls(vocab, grids[layout]() if layout in grids else layout, **sizes)

    @property
    def hidden(self) -> int:
        return self.heads * HEAD_SIZE

    def embedding(self) -> LayerDesc:
        kinds = paddle.nn.Embedding, nn.VocabParallelEmbedding, nn.GridEmbedding
        return self._describe(kinds, self.vocab, self.hidden, weight_attr=START)

    def norm(self) -> LayerDesc:
        return self._describe((paddle.nn.LayerNorm, nn.LayerNorm, nn.GridLayerNorm), self.hidden)

    def expand(self, size: int, block: int = 1) -> Layer:
        if isinstance(self.layout, Layout):
            return nn.GridLinear(self.hidden, size, START, False, layout=self.layout)
        if self.layout == "plain":
            return paddle.nn.Linear(self.hidden, size, START, bias_attr=False)
        options = {"gather_output": False, "block_size": block, **self._sequence}
        return nn.ColumnParallelLinear(self.hidden, size, START, **options)

    def contract(self, size: int, block: int = 1) -> Layer:
        if isinstance(self.layout, Layout):
            return nn.GridLinear(size, self.hidden, START, layout=self.layout.output)
        if self.layout == "plain":
            return paddle.nn.Linear(size, self.hidden, START)
        options = {"input_is_parallel": True, "block_size": block, **self._sequence}
        return nn.RowParallelLinear(size, self.hidden, START, **options)

    @property
    def _sequence(self) -> dict[str, Any]:
        return {"sequence_parallel": self.layout == "sequence"}

    def _describe(self, kinds: tuple[type, type, type], *args: Any, **options: Any) -> LayerDesc:
        plain, one_axis, on_grid = kinds
        if isinstance(self.layout, Layout):
            return LayerDesc(on_grid, *args, **options, layout=self.layout)
        if self.layout == "plain":
            return LayerDesc(plain, *args, **options)
        return LayerDesc(one_axis, *args, **options, **self._sequence)


class Block(Layer):
    def __init__(self, config: Config) -> None:
        super().__init__()
        hidden, self.context = config.hidden, config.context
        self.attention_norm, self.mlp_norm = (config.norm().build_layer() for _ in range(2))
        self.qkv = config.expand(3 * hidden, 3 * HEAD_SIZE)
        self.mix = config.contract(hidden, HEAD_SIZE)
        self.up, self.down = config.expand(4 * hidden), config.contract(4 * hidden)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.mix(attend(self.qkv(self.attention_norm(x)), self.context))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


class NestedBlock(Layer):
    """A `Block` with its attention and MLP as sublayers, as most models have them."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = (config.norm().build_layer() for _ in range(2))
        self.attention, wide = Attention(config), 4 * config.hidden
        self.mlp = paddle.nn.Sequential(
            config.expand(wide), paddle.nn.GELU(), config.contract(wide)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class Attention(Layer):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.context, self.head_dim = config.context, HEAD_SIZE
        self.qkv_proj, self.o_proj = (
            config.expand(3 * config.hidden),
            config.contract(config.hidden),
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.o_proj(attend(self.qkv_proj(x), self.context))


def attend(qkv: Tensor, context: int) -> Tensor:
    """Causal, with a penalty on distance in place of position embeddings."""
    heads = qkv.shape[-1] // (3 * HEAD_SIZE)
    by_head = qkv.reshape([-1, context, heads, 3, HEAD_SIZE])
    q, k, v = by_head.transpose([3, 0, 2, 1, 4]).unbind()
    position = paddle.arange(context, dtype=qkv.dtype)
    distance = position.unsqueeze(1) - position
    penalty = 0.25 * distance + 1e4 * (distance < 0).astype(qkv.dtype)
    scores = paddle.matmul(q, k, transpose_y=True) * HEAD_SIZE**-0.5 - penalty
    mixed = paddle.matmul(F.softmax(scores), v).transpose([0, 2, 1, 3])
    return mixed.reshape([*qkv.shape[:-1], heads * HEAD_SIZE])


def pipelined(config: Config, interleave: int = 1, block: type[Block] = Block) -> PipelineLM:
    """This rank's part of the model. The head is tied to the embedding."""
    layers = [*(LayerDesc(block, config) for _ in range(config.blocks)), config.norm()]
    return PipelineLM(config.embedding(), layers, num_virtual_pipeline_stages=interleave)


class PlainGPT(Layer):
    """The model as a user would have it. With `Block`s its weights have a `PipelineLM`'s names."""

    def __init__(self, config: Config, block: type[Layer] = Block) -> None:
        super().__init__()
        self.embedding = config.embedding().build_layer()
        blocks = [block(config) for _ in range(config.blocks)]
        self.layers = paddle.nn.LayerList([*blocks, config.norm().build_layer()])

    def forward(self, ids: Tensor, labels: Tensor) -> Tensor:
        x = self.embedding(ids)
        for layer in self.layers:
            x = layer(x)
        logits = paddle.matmul(x, self.embedding.weight, transpose_y=True)
        losses = F.cross_entropy(logits, labels.unsqueeze(-1), reduction="none")
        return losses.sum() / (labels != -100).astype(losses.dtype).sum()
