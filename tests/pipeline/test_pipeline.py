"""Pipelines with a tied, fused head, against the dense model on the full batch."""

import numpy as np
import paddle
import pytest
import torch
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import LayerDesc
from paddle.distributed.fleet.utils import mix_precision_utils

from paddle_tp import nn, pipeline
from paddle_tp.state.entries import local_entries
from support import reference
from support.cases import assert_close, tensor
from support.staged import (
    DEPTH,
    IDS,
    LABELS,
    MASK,
    Mix,
    Penalty,
    assert_step,
    build,
    dense_forward,
    mine,
    sgd,
    stages,
)

pytestmark = pytest.mark.on(2, "pipeline2", "tensor2-pipeline2")
REPLICATED = ("data2", "sharding2")
ON_DEVICES = ("device-data2", "device-pipeline2")
EVERYTHING = "data2-tensor2-pipeline2"


@pytest.mark.on(2, *REPLICATED, "pipeline2", "pipeline4", "tensor2-pipeline2", "plain", *ON_DEVICES)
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


@pytest.mark.on(2, *REPLICATED, "pipeline2", "tensor2-pipeline2", EVERYTHING, *ON_DEVICES)
def test_fleets_clipping_counts_the_tied_weight_once():
    check_fleet_step(build(depth=2), 2)


@pytest.mark.on("pipeline4")
@pytest.mark.parametrize("micro_batches", [4, 8])
def test_interleaved_schedules(micro_batches):
    model = build(depth=8, num_virtual_pipeline_stages=2)
    runner = check_fleet_step(model, micro_batches)
    expected = reference.cross_entropy(dense_forward(model)[2], LABELS)
    assert_close(runner.evaluate(*mine(IDS, LABELS)).loss, expected)


@pytest.mark.on("data2", "tensor2-pipeline2")
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_weights_with_main_grad(dtype):
    model = build()
    model.to(dtype=dtype)
    mix_precision_utils.MixPrecisionLayer(model, dtype)
    leaves, _, logits = dense_forward(model)
    expected = reference.cross_entropy(logits, LABELS)
    expected.backward()
    tolerance = {"bfloat16": 2**-4, "float16": 2**-7}[dtype]  # activations round in 8 layers
    assert_close(
        pipeline.Runner(model, 2).forward_backward(*mine(IDS, LABELS)), expected, tolerance
    )
    for name, entry in local_entries(model).items():
        assert entry.tensor.grad is None and entry.tensor.main_grad.dtype == paddle.float32
        assert_close(
            entry.placement.join(entry.tensor.main_grad), leaves[name].grad, tolerance, name
        )


@pytest.mark.on("data2", "pipeline2", "plain")
def test_float16_gradients_without_main_grad_are_summed_rightly():
    model = build()
    model.to(dtype="float16")
    leaves, _, logits = dense_forward(model)
    reference.cross_entropy(logits, LABELS).backward()
    pipeline.Runner(model).forward_backward(*mine(IDS, LABELS))
    for name, entry in local_entries(model).items():
        assert_close(entry.placement.join(entry.tensor.grad), leaves[name].grad, 2**-7, name)


@pytest.mark.on("data2", "pipeline2", "pipeline4")
def test_a_frozen_first_stage_leaves_nobody_waiting():
    model = build()
    for prefix, part in model.named_parts().items():
        for parameter in part.parameters():
            parameter.trainable = prefix == f"layers.{DEPTH - 1}."
    leaves, _, logits = dense_forward(model)
    reference.cross_entropy(logits, LABELS).backward()
    pipeline.Runner(model, 2).forward_backward(*mine(IDS, LABELS))
    for name, entry in local_entries(model).items():
        if entry.tensor.trainable:
            assert_close(entry.placement.join(entry.tensor.grad), leaves[name].grad)
        else:
            assert entry.tensor.grad is None


@pytest.mark.on(*REPLICATED, "tensor2-pipeline2", "device-pipeline2")
def test_evaluation_under_a_mask():
    model = build()
    logits = dense_forward(model)[2].detach()
    labels = np.where(
        np.random.default_rng(1).random(IDS.shape) < 0.75, logits.argmax(-1).numpy(), LABELS
    )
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


@pytest.mark.on("pipeline4", "tensor2-pipeline2")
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


@pytest.mark.on("data2", "tensor2-pipeline2")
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
            ValueError, match=f"5 Mix layers cannot be divided evenly among {stages()}"
        ):
            build(extra=[LayerDesc(Mix)])
    assert runner.evaluate(*mine(IDS, LABELS)).tokens == (LABELS != -100).sum()


@pytest.mark.on("pipeline2")
def test_bad_options_fail_on_every_stage_before_a_step():
    model = build()
    with pytest.raises(TypeError, match="top_k is not an option"):
        pipeline.Runner(model, top_k=5)
    with pytest.raises(TypeError, match="metrics cannot be given"):
        pipeline.Runner(model, metrics=True)
    with pytest.raises(ValueError, match="backend='cuda' cannot run"):
        pipeline.Runner(model, backend="cuda")
    with pytest.raises(ValueError, match="micro_batches must be the same on every rank"):
        pipeline.Runner(model, 1 + pipeline.is_last_stage())
    with pytest.raises(ValueError, match="fewer than vocab_size=12"):
        pipeline.Runner(model, vocab_size=12).forward_backward(*mine(IDS, LABELS))
    with pytest.raises(ValueError, match="class_weight"):
        pipeline.Runner(model, class_weight=paddle.ones([12])).forward_backward(*mine(IDS, LABELS))


@pytest.mark.on(2, "pipeline2")
def test_ranks_that_call_different_methods_all_raise():
    runner = pipeline.Runner(build(depth=2))
    method = runner.evaluate if paddle.distributed.get_rank() else runner.forward_backward
    with pytest.raises(ValueError, match=r"forward_backward where rank 1 called Runner\.evaluate"):
        method(*mine(IDS, LABELS))


@pytest.mark.on(2, "pipeline4", "plain", "device-pipeline2")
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


@pytest.mark.on(*REPLICATED, "pipeline2")
@pytest.mark.parametrize(
    "main_grad", [False, pytest.param(True, marks=pytest.mark.on("pipeline2", EVERYTHING))]
)
def test_gradients_add_up_over_calls(main_grad):
    model = build(depth=2)
    if main_grad:
        mix_precision_utils.MixPrecisionLayer(model, "bfloat16")
    runner = pipeline.Runner(model, 2)
    leaves, _, logits = dense_forward(model)
    for labels in (LABELS, IDS, LABELS[::-1].copy()):
        reference.cross_entropy(logits, labels).backward(retain_graph=True)
        runner.forward_backward(*mine(IDS, labels))
    for name, entry in local_entries(model).items():
        gradient = entry.tensor.main_grad if main_grad else entry.tensor.grad
        assert_close(entry.placement.join(gradient), leaves[name].grad, what=name)


@pytest.mark.on(*REPLICATED, "pipeline2")
def test_train_batch_steps_on_what_earlier_calls_added():
    model = build(depth=2)
    runner, optimizer = pipeline.Runner(model, 2), fleet.distributed_optimizer(sgd(model))
    for _ in range(2):
        leaves, _, logits = dense_forward(model)
        sum(reference.cross_entropy(logits, labels) for labels in (IDS, LABELS)).backward()
        runner.forward_backward(*mine(IDS, IDS))
        runner.train_batch(*mine(IDS, LABELS), optimizer=optimizer)
        assert_step(model, leaves, 1)
