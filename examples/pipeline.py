"""Trains a small GPT on pipeline stages, each of which may be tensor parallel.

    python -m paddle.distributed.launch --nproc_per_node 2 examples/pipeline.py
    python -m paddle.distributed.launch --nproc_per_node 4 examples/pipeline.py --tensor 2

On CPUs, launch it with the settings in docs/distributed.md.
"""

import argparse
from pydoc_data.topics import topics

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor
from paddle.distributed.fleet.meta_parallel import LayerDesc

import paddle_tp as tp

HIDDEN, HEAD_SIZE, BLOCKS, SAMPLES, LENGTH = 64, 16, 4, 8, 32


class Block(paddle.nn.Layer):
    """Megatron's block: attention and the MLP are each a column- and a row-parallel linear."""

    def __init__(self) -> None:
        super().__init__()
        column, row = tp.nn.ColumnParallelLinear, tp.nn.RowParallelLinear
        self.attention_norm, self.mlp_norm = tp.nn.RMSNorm(HIDDEN), tp.nn.RMSNorm(HIDDEN)
        # `block_size` keeps each attention head whole on one rank.
        self.qkv = column(HIDDEN, 3 * HIDDEN, gather_output=False, block_size=3 * HEAD_SIZE)
        self.out = row(HIDDEN, HIDDEN, input_is_parallel=True, block_size=HEAD_SIZE)
        self.up = column(HIDDEN, 4 * HIDDEN, gather_output=False)
        self.down = row(4 * HIDDEN, HIDDEN, input_is_parallel=True)

    def forward(self, x: Tensor) -> Tensor:  # [samples, length, hidden]
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, [-1, 3, HEAD_SIZE])
        attended = F.scaled_dot_product_attention(*qkv.unbind(-2), is_causal=True)
        x = x + self.out(attended.flatten(2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pipeline", type=int, default=2)
    parser.add_argument("--tensor", type=int, default=1)
    parser.add_argument("--steps", type=int, default=100)
    arguments = parser.parse_args()
    tp.init(tensor=arguments.tensor, pipeline=arguments.pipeline, data=1)

    # The text is Python's own documentation, and each distinct word is a token.
    words, text = np.unique(" ".join(topics.values()).split(), return_inverse=True)
    rng = np.random.default_rng(0)  # the same seed on every rank, so all draw the same batches

    # Each rank builds only its own stage. The head is tied to the embedding, and fused.
    model = tp.pipeline.PipelineLM(
        LayerDesc(tp.nn.VocabParallelEmbedding, len(words), HIDDEN),
        [*(LayerDesc(Block) for _ in range(BLOCKS)), LayerDesc(tp.nn.RMSNorm, HIDDEN)],
    )
    runner = tp.pipeline.Runner(model, micro_batches=4, shift=True)
    optimizer = paddle.optimizer.AdamW(3e-3, parameters=model.parameters())

    for step in range(1, arguments.steps + 1):
        starts = rng.integers(len(text) - LENGTH, size=(SAMPLES, 1))
        ids = paddle.to_tensor(text[starts + np.arange(LENGTH)])
        loss = runner.forward_backward(ids, labels=ids)  # every rank gets the loss
        tp.nn.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.clear_grad()
        print(f"step {step}: loss {loss:.4f}")


if __name__ == "__main__":
    main()
