"""Pipelines with a tied, fused head, against the dense model on the full batch."""

import threading

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
import torch
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import LayerDesc
from paddle.distributed.fleet.utils import mix_precision_utils

import paddle_tp as tp
from paddle_tp import nn, pipeline
from paddle_tp.comm.gloo import mailboxes
from support import reference
from support.cases import assert_close, numbers, tensor
from support.layouts import PIPELINES

pytestmark = pytest.mark.on(2, "data2", *PIPELINES)
VOCAB, HIDDEN, DEPTH = 11, 6, 8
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


def build(tied=True, extra=(), **options):
    return pipeline.PipelineLM(
        LayerDesc(nn.VocabParallelEmbedding, VOCAB, HIDDEN),
        [*(LayerDesc(Mix) for _ in range(DEPTH)), *extra],
        None if tied else LayerDesc(nn.ParallelLMHead, HIDDEN, VOCAB, has_bias=True),
        **options,
    )


def dense_forward(model, ids=IDS):
    """The dense parameters as float64 leaves, the last hidden states, and the logits."""
    p = {name: reference.leaf(numbers(x)) for name, x in nn.dense_state_dict(model).items()}
    x = p["embedding.weight"][ids]
    for i in range(DEPTH):
        inner = (x @ p[f"layers.{i}.up.weight"]).tanh()
        x = x + inner @ p[f"layers.{i}.down.weight"] + p[f"layers.{i}.down.bias"]
    if "head.weight" in p:
        return p, x, x @ p["head.weight"] + p["head.bias"]
    return p, x, x @ p["embedding.weight"].T


def mine(*arrays):
    group = fleet.get_hybrid_communicate_group().get_data_parallel_group()
    return [tensor(x[slice(*tp.shard_range(len(x), group))]) for x in arrays]


def assert_step(model, leaves, rate, tolerance=2e-5):
    """Every rank's parameters, both copies of a tied one too, took this gradient step."""
    for name, entry in nn.state.local_entries(model).items():
        expected = leaves[name].detach().numpy() - rate * reference.gradient(leaves[name])
        assert_close(entry.placement.join(entry.tensor.detach()), expected, tolerance, name)


def sgd(model, **options):
    return paddle.optimizer.SGD(1.0, model.parameters(), **options)


def stages():
    return fleet.get_hybrid_communicate_group().get_pipe_parallel_world_size()


@pytest.mark.parametrize("tied", [True, False])
def test_the_loss_is_the_mean_over_all_valid_tokens(tied):
    model = build(tied, [LayerDesc(Penalty)])
    runner = pipeline.Runner(model, 4, shift=True, z_loss=0.01)
    for length in (5, 3):  # the shapes may change from step to step
        ids, labels, mask = IDS[:, :length], LABELS[:, :length], MASK[:, :length]
        leaves, hidden, logits = dense_forward(model, ids)
        expected = reference.cross_entropy(
            logits, labels, z_loss=0.01, token_weight=mask, shift=True
        )
        expected = expected + 0.1 * hidden.square().mean()
        expected.backward()
        assert_close(runner.forward_backward(*mine(ids, labels, mask)), expected)
        norm = np.sqrt(sum(leaf.grad.square().sum().item() for leaf in leaves.values()))
        assert_close(nn.clip_grad_norm_(model.parameters(), 0.1), np.array(norm))
        (optimizer := sgd(model)).step()
        optimizer.clear_grad()
        assert_step(model, leaves, 0.1 / norm)


def check_fleet_step(model, micro_batches, wrap=lambda optimizer: optimizer, tolerance=2e-5):
    leaves, _, logits = dense_forward(model)
    expected = reference.cross_entropy(logits, LABELS)
    expected.backward()
    norm = np.sqrt(sum(np.square(reference.gradient(leaf)).sum() for leaf in leaves.values()))
    optimizer = wrap(sgd(model, grad_clip=paddle.nn.ClipGradByGlobalNorm(norm / 4)))
    runner = pipeline.Runner(model, micro_batches)
    loss = runner.train_batch(*mine(IDS, LABELS), optimizer=fleet.distributed_optimizer(optimizer))
    assert_close(loss, expected, tolerance)
    assert_step(model, leaves, 1 / 4, tolerance)
    return runner


def test_fleets_clipping_counts_the_tied_weight_once():
    check_fleet_step(build(), 2)


@pytest.mark.on("pipeline4")
@pytest.mark.parametrize("micro_batches", [4, 8])
def test_interleaved_schedules(micro_batches):
    model = build(num_virtual_pipeline_stages=2)
    runner = check_fleet_step(model, micro_batches)
    expected = reference.cross_entropy(dense_forward(model)[2], LABELS)
    assert_close(runner.evaluate(*mine(IDS, LABELS)).loss, expected)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_weights_with_main_grad(dtype):
    model = build()
    model.to(dtype=dtype)
    mix_precision_utils.MixPrecisionLayer(model, dtype)
    leaves, _, logits = dense_forward(model)
    expected = reference.cross_entropy(logits, LABELS)
    expected.backward()
    tolerance = {"bfloat16": 2**-4, "float16": 2**-7}[dtype]  # activations round in 16 layers
    assert_close(
        pipeline.Runner(model, 2).forward_backward(*mine(IDS, LABELS)), expected, tolerance
    )
    for name, entry in nn.state.local_entries(model).items():
        assert entry.tensor.grad is None and entry.tensor.main_grad.dtype == paddle.float32
        assert_close(
            entry.placement.join(entry.tensor.main_grad), leaves[name].grad, tolerance, name
        )


def test_float16_gradients_without_main_grad_are_summed_rightly():
    model = build()
    model.to(dtype="float16")
    leaves, _, logits = dense_forward(model)
    reference.cross_entropy(logits, LABELS).backward()
    pipeline.Runner(model).forward_backward(*mine(IDS, LABELS))
    for name, entry in nn.state.local_entries(model).items():
        assert_close(entry.placement.join(entry.tensor.grad), leaves[name].grad, 2**-7, name)


def test_a_frozen_first_stage_leaves_nobody_waiting():
    model = build()
    for prefix, part in model.named_parts().items():
        for parameter in part.parameters():
            parameter.trainable = prefix == f"layers.{DEPTH - 1}."
    leaves, _, logits = dense_forward(model)
    reference.cross_entropy(logits, LABELS).backward()
    pipeline.Runner(model, 2).forward_backward(*mine(IDS, LABELS))
    for name, entry in nn.state.local_entries(model).items():
        if entry.tensor.trainable:
            assert_close(entry.placement.join(entry.tensor.grad), leaves[name].grad)
        else:
            assert entry.tensor.grad is None


def test_evaluation_under_a_mask():
    model = build()
    logits = dense_forward(model)[2].detach()
    labels = np.where(RNG.random(IDS.shape) < 0.75, logits.argmax(-1).numpy(), LABELS)
    mask = MASK * (np.arange(16) != 7)[:, None]
    result = pipeline.Runner(model, 2, label_smoothing=0.5).evaluate(*mine(IDS, labels, mask))
    counts, right = (labels != -100) & (mask != 0), logits.argmax(-1).numpy() == labels
    expected = reference.cross_entropy(logits, labels, token_weight=mask).item()
    assert result.loss == pytest.approx(expected, rel=1e-5)
    assert result.perplexity == pytest.approx(np.exp(expected), rel=1e-4)
    assert result.token_accuracy == right[counts].mean()
    assert 0 < result.sample_accuracy == (right | ~counts).all(1)[counts.any(1)].mean() < 1
    assert (result + result).tokens == 2 * counts.sum()
    assert model.training and all(p.grad is None for p in model.parameters())


def test_a_dense_state_reaches_both_copies_of_the_tied_weight():
    model = build()
    state = {
        name: np.random.default_rng(1).normal(size=x.shape)
        for name, x in nn.dense_state_dict(model).items()
    }
    nn.load_dense_state_dict(model, state)
    assert_step(model, {name: torch.tensor(x) for name, x in state.items()}, 0, 1e-7)
    assert ("embedding." in model.named_parts()) == (
        pipeline.is_first_stage() or pipeline.is_last_stage()
    )


def test_bad_input_fails_on_every_stage():
    runner = pipeline.Runner(build(), 2)
    with pytest.raises(ValueError, match="labels holds 11"):
        runner.forward_backward(*mine(IDS, np.where(np.arange(16)[:, None] == 15, 11, LABELS)))
    with pytest.raises(ValueError, match="ids holds -1"):
        runner.evaluate(*mine(IDS - 1, LABELS))
    with pytest.raises(ValueError, match="3 rows, which 2 micro-batches do not divide"):
        runner.forward_backward(tensor(IDS[:3]), tensor(LABELS[:3]))
    if stages() > 1:
        with pytest.raises(
            ValueError, match=f"9 Mix layers cannot be divided evenly among {stages()}"
        ):
            build(extra=[LayerDesc(Mix)])
    assert runner.evaluate(*mine(IDS, LABELS)).tokens == (LABELS != -100).sum()


def test_tensors_travel_from_the_last_stage():
    values = np.arange(6.0).reshape(2, 3)
    x = tensor(values, "bfloat16", strided=True) if pipeline.is_last_stage() else None
    assert_close(pipeline.broadcast_from_last_stage(x), values, 0)
    copied = pipeline.copy_from_last_to_first_stage(x)
    if pipeline.is_first_stage() or pipeline.is_last_stage():
        assert copied.dtype == paddle.bfloat16
        assert_close(copied, values, 0)
    else:
        assert copied is None


@pytest.mark.on("pipeline2")
def test_a_stage_that_runs_ahead_queues_only_so_much():
    group = fleet.get_hybrid_communicate_group().get_pipe_parallel_group()
    count, sent = 3 * mailboxes.QUEUED_MESSAGES, []

    def send_all():
        for i in range(count):
            dist.isend(paddle.full([2], i), 1, group).wait()
            sent.append(i)

    if group.rank == 0:
        (sender := threading.Thread(target=send_all)).start()
        sender.join(1)
        assert len(sent) <= mailboxes.QUEUED_MESSAGES + 1
        dist.barrier()
        sender.join()
    else:
        dist.barrier()
        buffers = paddle.zeros([2, count])
        for task in reversed([dist.irecv(buffers[:, i], 0, group) for i in range(count)]):
            task.wait()
        assert buffers.tolist() == [list(range(count))] * 2
