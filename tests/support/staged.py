"""A small model in pipeline stages, a batch for it, and its dense float64 twin."""

import numpy as np
import paddle
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import LayerDesc

import paddle_tp as tp
from paddle_tp import nn, pipeline
from paddle_tp.state.entries import local_entries
from support import reference
from support.cases import assert_close, numbers, tensor

VOCAB, HIDDEN, DEPTH = 11, 6, 4
RNG = np.random.default_rng(0)
IDS = RNG.integers(VOCAB, size=(16, 5))
LABELS = np.where(RNG.random((16, 5)) < 0.3, -100, RNG.integers(VOCAB, size=(16, 5)))
LABELS[:4] = -100  # whole micro-batches in which nothing counts
MASK = RNG.choice([0, 0.5, 1], (16, 5))


class Mix(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.up = nn.ColumnParallelLinear(HIDDEN, 7, gather_output=False)
        self.down = nn.RowParallelLinear(7, HIDDEN, input_is_parallel=True)

    def forward(self, x):
        x = x.astype("float32")
        return x + self.down(self.up(x).astype("float32").tanh()).astype("float32")


class Penalty(paddle.nn.Layer):
    def forward(self, x):
        return x, 0.1 * x.square().mean()


def build(tied=True, extra=(), depth=DEPTH, **options):
    return pipeline.PipelineLM(
        LayerDesc(nn.VocabParallelEmbedding, VOCAB, HIDDEN),
        [*(LayerDesc(Mix) for _ in range(depth)), *extra],
        None if tied else LayerDesc(nn.ParallelLMHead, HIDDEN, VOCAB, has_bias=True),
        **options,
    )


def dense_forward(model, ids=IDS):
    """The dense parameters as float64 leaves, the last hidden states, and the logits."""
    p = {name: reference.leaf(numbers(x)) for name, x in nn.dense_state_dict(model).items()}
    x = p["embedding.weight"][ids]
    for i in range(sum(name.endswith("up.weight") for name in p)):
        inner = (x @ p[f"layers.{i}.up.weight"]).tanh()
        x = x + inner @ p[f"layers.{i}.down.weight"] + p[f"layers.{i}.down.bias"]
    if "head.weight" in p:
        return p, x, x @ p["head.weight"] + p["head.bias"]
    return p, x, x @ p["embedding.weight"].T


def mine(*arrays):
    hybrid = fleet.get_hybrid_communicate_group()
    for group in (hybrid.get_data_parallel_group(), hybrid.get_sharding_parallel_group()):
        arrays = [x[slice(*tp.shard_range(len(x), group))] for x in arrays]
    return [tensor(x) for x in arrays]


def assert_step(model, leaves, rate, tolerance=2e-5):
    """Every rank's parameters, both copies of a tied one too, took this gradient step."""
    for name, entry in local_entries(model).items():
        expected = leaves[name].detach().numpy() - rate * reference.gradient(leaves[name])
        assert_close(entry.placement.join(entry.tensor.detach()), expected, tolerance, name)


def sgd(model, **options):
    return paddle.optimizer.SGD(1.0, model.parameters(), **options)


def stages():
    return fleet.get_hybrid_communicate_group().get_pipe_parallel_world_size()
