"""Trains the demo's model, exports it, and scores a text through `paddle.inference`."""

import argparse
from pathlib import Path

import numpy as np
import paddle
from paddle import Tensor, inference

import paddle_tp as tp
from paddle_tp.cli import model as gpt
from paddle_tp.cli.corpus import Corpus, read_text


class Scorer(paddle.nn.Layer):
    """From ids and the labels that follow them, each label's log-probability."""

    def __init__(self, model: tp.pipeline.PipelineLM) -> None:
        super().__init__()
        self.body = paddle.nn.Sequential(*model.named_parts().values())
        self.head: paddle.nn.Layer = model.head

    def forward(self, ids: Tensor, labels: Tensor) -> Tensor:
        return self.head.log_probs(self.body(ids.flatten()), labels).log_probs


def train(corpus: Corpus, steps: int) -> tp.pipeline.PipelineLM:
    tp.init()
    model = gpt.pipelined(gpt.Config(corpus.vocab, "1d"))
    runner = tp.pipeline.Runner(model)
    optimizer = paddle.optimizer.AdamW(2e-3, parameters=model.parameters())
    for step in range(steps):
        ids = paddle.to_tensor(corpus.batch(step, 16, gpt.CONTEXT + 1))
        runner.forward_backward(ids[:, :-1].flatten(), ids[:, 1:])
        optimizer.step()
        optimizer.clear_grad()
    return model


def score(prefix: Path, ids: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """This needs only Paddle."""
    predictor = inference.create_predictor(
        inference.Config(f"{prefix}.json", f"{prefix}.pdiparams")
    )
    return predictor.run([paddle.to_tensor(ids), paddle.to_tensor(labels)])[0].numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--output", type=Path, default=Path("build/scorer"))
    arguments = parser.parse_args()
    corpus = Corpus.of(read_text(None))
    scorer = Scorer(train(corpus, arguments.steps))
    specs = [paddle.static.InputSpec([None, gpt.CONTEXT], "int64", n) for n in ("ids", "labels")]
    paddle.jit.save(scorer, str(arguments.output), specs)

    text = corpus.batch(0, 24, gpt.CONTEXT + 1, held_out=True)
    ids, labels = text[:, :-1].copy(), text[:, 1:].copy()
    exported = score(arguments.output, ids, labels)
    eager = scorer(paddle.to_tensor(ids), paddle.to_tensor(labels)).numpy()
    print(f"Perplexity of {labels.size} held-out words: {np.exp(-exported.mean()):.1f}")
    print(f"Largest difference from eager log-probs: {np.abs(exported - eager).max():.1e}")


if __name__ == "__main__":
    main()
