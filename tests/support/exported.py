"""A small language model to export, and the job that loads its shards in a fresh launch."""

from pathlib import Path

import numpy as np
import paddle

import paddle_tp as tp
from paddle_tp import nn
from support import plugin

VOCAB = 601
SPECS = [paddle.static.InputSpec([None, None], "int64", name) for name in ("ids", "labels")]
SHAPES = [(2, 5), (3, 7), (5, 1)]


class Scorer(paddle.nn.Layer):
    def __init__(self, sequence_parallel):
        super().__init__()
        options = {"sequence_parallel": sequence_parallel}
        start = paddle.nn.initializer.Normal()
        self.embedding = nn.VocabParallelEmbedding(VOCAB, 6, start, **options)
        self.first_norm, self.last_norm = nn.LayerNorm(6, **options), nn.RMSNorm(6, **options)
        self.up = nn.ColumnParallelLinear(6, 9, has_bias=True, gather_output=False, **options)
        self.down = nn.RowParallelLinear(9, 6, input_is_parallel=True, **options)
        self.head = self.embedding.tied_head()

    def hidden(self, ids):
        x = self.embedding(ids)
        return self.last_norm(x + self.down(self.up(self.first_norm(x)).tanh()))

    def forward(self, ids, labels):
        hidden, head = self.hidden(ids), self.head
        options = {"transpose_y": True, "group": head.group}
        options["sequence_parallel"] = head.sequence_parallel
        best = tp.linear_top_k(hidden, head.weight, 3, **options)
        return head(hidden, labels), head.log_probs(hidden, labels).log_probs, best[0], best[1]


def build(sequence_parallel):
    paddle.seed(7)
    return Scorer(sequence_parallel)


def batch(shape):
    rng = np.random.default_rng(shape)
    labels = np.where(rng.random(shape) < 0.2, -100, rng.integers(VOCAB, size=shape))
    return rng.integers(VOCAB, size=shape), labels


def assert_same_outputs(actual, expected):
    for got, want in zip(actual, expected, strict=True):
        np.testing.assert_allclose(np.asarray(got), np.asarray(want), rtol=0, atol=1e-5)


def export_shards(settings, report):
    rank = tp.init(tensor=2).get_model_parallel_rank()
    for name in ("1d", "sequence"):
        model, folder = build(name == "sequence"), Path(settings["folder"])
        paddle.jit.save(model, str(folder / f"{name}-{rank}"), SPECS)
        dense = nn.to_dense(model)
        if rank == 0:
            paddle.jit.save(dense, str(folder / f"{name}-dense"), SPECS)


def load_shards(settings, report):
    rank = tp.init(tensor=2).get_model_parallel_rank()
    for name in ("1d", "sequence"):
        # CPU ranks need nothing but Paddle's own loader.
        load = nn.load_export if plugin.on_device() or name == "sequence" else paddle.jit.load
        loaded = load(str(Path(settings["folder"]) / f"{name}-{rank}"))
        for shape in SHAPES:
            outputs = loaded(*map(paddle.to_tensor, batch(shape)))
            report({"shape": shape, "outputs": [x.tolist() for x in outputs]})
