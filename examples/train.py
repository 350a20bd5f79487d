"""Trains a small Transformer in one process. Only the line that computes the loss is paddle_tp's.

python examples/train.py --steps 100
"""

import argparse
from pydoc_data.topics import topics

import numpy as np
import paddle
from paddle import Tensor, nn

import paddle_tp as tp

HIDDEN, HEADS, BLOCKS, SAMPLES, LENGTH = 64, 4, 2, 8, 32


class Model(nn.Layer):
    """Returns hidden states, [samples, length, hidden]. It has no head and makes no logits."""

    def __init__(self, vocab: int) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(vocab, HIDDEN), nn.Embedding(LENGTH, HIDDEN)
        block = nn.TransformerEncoderLayer(HIDDEN, HEADS, 4 * HIDDEN, 0.0, normalize_before=True)
        self.blocks = nn.TransformerEncoder(block, BLOCKS, norm=nn.LayerNorm(HIDDEN))

    def forward(self, ids: Tensor) -> Tensor:
        causal = paddle.full([LENGTH, LENGTH], -1e9).triu(1)
        return self.blocks(self.words(ids) + self.positions.weight, causal)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    arguments = parser.parse_args()

    # The text is Python's own documentation, and each distinct word is a token.
    words, text = np.unique(" ".join(topics.values()).split(), return_inverse=True)
    rng = np.random.default_rng(0)
    paddle.seed(0)
    model = Model(len(words))
    optimizer = paddle.optimizer.AdamW(3e-3, parameters=model.parameters())

    for step in range(1, arguments.steps + 1):
        starts = rng.integers(len(text) - LENGTH, size=(SAMPLES, 1))
        ids = paddle.to_tensor(text[starts + np.arange(LENGTH)])
        # The head is tied to the embedding, whose weight is [vocab, hidden]: hence `transpose_y`.
        # `shift` scores each position against the next id.
        loss = tp.linear_cross_entropy(
            model(ids), model.words.weight, ids, transpose_y=True, shift=True
        )
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        print(f"step {step}: loss {float(loss):.4f}")


if __name__ == "__main__":
    main()
