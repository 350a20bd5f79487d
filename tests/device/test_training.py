"""`patch` and `parallelize` on the plug-in: the dense numbers, and what a GPU would pay."""

import numpy as np
import paddle
import pytest
from paddle.distributed import fleet

import paddle_tp as tp
from paddle_tp._paddle.tensors import on_device
from paddle_tp.cli.model import Config, NestedBlock, PlainGPT
from paddle_tp.comm.placement import placement_of
from paddle_tp.nn.sharded import default_dtype
from support.cases import assert_close, numbers, tensor
from support.plugin import counting

CONTEXT = 8


def build(blocks=1, vocab=131):
    paddle.seed(0)
    return PlainGPT(Config(vocab, "plain", blocks, heads=2, context=CONTEXT), NestedBlock)


def batch(samples=4):
    return np.random.default_rng(0).integers(131, size=(2, samples, CONTEXT))


def assert_dense_gradients(model, weights):
    with default_dtype("float64"), on_device("cpu"):
        twin = build()
        twin.set_state_dict({name: x.astype(float) for name, x in weights.items()})
        twin(*map(tensor, batch())).backward()
    for (name, ours), dense in zip(model.named_parameters(), twin.parameters(), strict=True):
        assert ours.place.is_custom_place() and ours.grad.place.is_custom_place()
        gradient = placement_of(ours).join(ours.grad) if placement_of(ours) else ours.grad
        assert_close(gradient, numbers(dense.grad), what=name)


def weights_of(model):
    return {name: numbers(x) for name, x in model.state_dict().items()}


def costs_of_a_step(model, samples=4):
    inputs = list(map(tensor, batch(samples)))
    model(*inputs).backward()  # the first step verifies, and allocates the gradients
    with tp.unchecked(), counting() as costs:
        model(*inputs).backward()
    return costs


@pytest.mark.on("device-data2")
def test_a_patched_model_trains_under_data_parallel():
    weights = weights_of(model := build())
    handle, wrapped = tp.patch(model, metrics=True), fleet.distributed_model(model)
    wrapped(*map(tensor, np.split(batch(), 2, 1)[paddle.distributed.get_rank()])).backward()
    assert int(handle.metrics.tokens) == 2 * CONTEXT
    assert_dense_gradients(model, weights)


@pytest.mark.on("device1", "device2")
def test_a_fused_step_reads_twice_and_never_holds_the_logits(group):
    samples, vocab = 1024, 8192
    model = build(vocab=vocab)
    tp.parallelize(model, example=tuple(map(tensor, batch()))) if group else tp.patch(model)
    costs = costs_of_a_step(model, samples)
    assert costs.reads == 2  # the labels, and one flag since the model takes the mean itself
    assert costs.peak_bytes < 4 * samples * CONTEXT * vocab


@pytest.mark.on("device2")
@pytest.mark.parametrize("sequence", [False, True])
def test_a_split_model_is_right_and_its_blocks_read_nothing(sequence):
    weights = weights_of(shallow := build())
    deep = build(blocks=3)
    for model in (shallow, deep):
        tp.parallelize(model, sequence_parallel=sequence, example=tuple(map(tensor, batch())))
        assert {row.step for row in tp.plan.report(model).rows} - {None} == {1}
    shallow(*map(tensor, batch())).backward()
    assert_dense_gradients(shallow, weights)
    few, many = costs_of_a_step(shallow), costs_of_a_step(deep)
    assert (many.reads, many.writes) == (few.reads, few.writes)
    assert many.collectives > few.collectives
