"""Checks a training step on the pipeline, and its checkpoint, against a plain Paddle model."""

from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.distributed.fleet.meta_parallel import LayerDesc
from paddle.nn import Layer

from paddle_tp import nn
from paddle_tp._paddle.groups import hybrid_group
from paddle_tp.cli.check.reference import Errors, compare, defaults, dense_gradients, host
from paddle_tp.cli.demo.gpt import HIDDEN, OneAxis, OnGrid, layers_of
from paddle_tp.pipeline import PipelineLM, Runner

VOCAB, SAMPLES, MICRO_BATCHES, RATE = 131, 4, 2, 0.5


class PlainLayers:
    """Paddle's own layers, in place of those of a parallel layout."""

    def norm(self) -> LayerDesc:
        return LayerDesc(paddle.nn.LayerNorm, HIDDEN)

    def expand(self, size: int) -> Layer:
        return paddle.nn.Linear(HIDDEN, size, bias_attr=False)

    def contract(self, size: int) -> Layer:
        return paddle.nn.Linear(size, HIDDEN)


class TransposingBlock(Layer):
    """An MLP whose output and input gradient are transposed views, which NCCL will not send."""

    def __init__(self, kit: OneAxis | OnGrid | PlainLayers) -> None:
        super().__init__()
        self.norm = kit.norm().build_layer()
        self.up, self.down = kit.expand(2 * HIDDEN), kit.contract(2 * HIDDEN)

    def forward(self, x: Tensor) -> Tensor:
        x = (x.T * 0.5).contiguous().T
        y = x + self.down(paddle.tanh(self.up(self.norm(x))))
        return (y.T * 2).contiguous().T


class PlainModel(Layer):
    """The dense twin, whose parameters have the names that they have in a `PipelineLM`."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = paddle.nn.Embedding(VOCAB, HIDDEN)
        self.layers = paddle.nn.Sequential(*(d.build_layer() for d in _descs(PlainLayers())))

    def forward(self, ids: Tensor, labels: Tensor) -> Tensor:
        logits, labels = (
            self.layers(self.embedding(ids)) @ self.embedding.weight.T,
            labels.flatten(),
        )
        chosen = (labels.unsqueeze(1) == paddle.arange(VOCAB)).astype(logits.dtype)
        return -(paddle.nn.functional.log_softmax(logits) * chosen).sum() / chosen.sum()


class Trainee:
    """This rank's part of the parallel model, with its optimizer."""

    def __init__(self, layout: str) -> None:
        kit = layers_of(layout)
        self.model = PipelineLM(kit.embedding(VOCAB), _descs(kit))
        self.runner = Runner(self.model, MICRO_BATCHES)
        self.optimizer = paddle.optimizer.Momentum(RATE, parameters=self.model.parameters())

    def step(self) -> dict[str, Any]:
        loss = self.runner.forward_backward(*_batch(0))
        norm = nn.clip_grad_norm_(self.model.parameters(), None)
        gradients = dense_gradients(self.model)
        self.optimizer.step()
        self.optimizer.clear_grad()
        return {"loss": loss, "gradient norm": norm} | gradients

    def weights(self) -> dict[str, np.ndarray]:
        return {name: host(x) for name, x in nn.dense_state_dict(self.model).items()}


def step(layout: str) -> Errors:
    """The loss after the step shows whether both copies of the tied weight took it."""
    ours = Trainee(layout)
    before, got = ours.weights(), ours.step()
    got["loss after the step"] = ours.runner.evaluate(*_batch(1)).loss
    with defaults("float64", "cpu"):
        plain = PlainModel()
        plain.set_state_dict(before)
        (loss := plain(*_batch(0))).backward()
        expected = {f"{name} gradient": host(p.grad) for name, p in plain.named_parameters()}
        norm = np.sqrt(sum(np.square(gradient).sum() for gradient in expected.values()))
        paddle.optimizer.SGD(RATE, plain.parameters()).step()
        after = plain(*_batch(1))
    expected |= {"loss": loss, "gradient norm": norm, "loss after the step": after}
    return compare(got, expected, "the ")


def round_trip(folder: str) -> Errors:
    """A resumed run takes the unbroken run's next step, and the shards load as whole weights."""
    unbroken, resumed, plain = Trainee("1d"), Trainee("1d"), PlainModel()
    unbroken.step()
    nn.save_checkpoint(folder, unbroken.model, unbroken.optimizer)
    nn.load_checkpoint(folder, resumed.model, resumed.optimizer)
    nn.load_checkpoint(folder, plain)
    errors = compare(plain.state_dict(), unbroken.weights(), "the resharded ")
    errors |= compare(resumed.step(), unbroken.step(), "the resumed ")
    return errors | compare(resumed.weights(), unbroken.weights(), "the resumed ")


def _descs(kit: OneAxis | OnGrid | PlainLayers) -> list[LayerDesc]:
    blocks = max(hybrid_group().get_pipe_parallel_world_size(), 2)
    return [*(LayerDesc(TransposingBlock, kit) for _ in range(blocks)), kit.norm()]


def _batch(seed: int) -> tuple[Tensor, Tensor]:
    """Flat ids, and labels of which the micro-batches ignore different numbers."""
    rng = np.random.default_rng(seed)
    length = 4 * hybrid_group().get_model_parallel_world_size()
    ids, labels = rng.integers(VOCAB, size=(2, SAMPLES, length))
    labels[0, ::2] = -100
    return paddle.to_tensor(ids.flatten()), paddle.to_tensor(labels)
