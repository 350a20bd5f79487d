"""Gradients that go straight into `main_grad`, alone and under `DataParallel`."""

import copy
import gc
from contextlib import nullcontext

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils.hybrid_parallel_util import fused_allreduce_gradients
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer

import paddle_tp as tp
from paddle_tp._paddle.autograd import DeferredGradient, custom_gradient
from support.cases import TOLERANCE, assert_close, numbers, tensor
from support.twins import normal

LABELS = [2, 0, 4]
UNROUNDED = 1 + 2**-12  # bfloat16 would make it 1


def plain_loss(hidden, weight):
    logits = hidden @ weight.astype("float32")
    return paddle.nn.functional.cross_entropy(logits, paddle.to_tensor(LABELS))


def fused_loss(hidden, weight):
    return tp.linear_cross_entropy(hidden, weight, paddle.to_tensor(LABELS), group=None)


class Model(paddle.nn.Layer):
    """A float32 scale, which keeps `DataParallel` at work, and a weight of `dtype`."""

    def __init__(self, loss=fused_loss, dtype="bfloat16"):
        super().__init__()
        self.loss, ones = loss, paddle.nn.initializer.Constant(1)
        self.scale = self.create_parameter([4], ones)
        self.weight = self.create_parameter([4, 5], ones, dtype)
        self.weight.set_value(tensor(normal((4, 5))[0], dtype))

    def forward(self, x):
        return self.loss(x * self.scale, self.weight)


def batch(rank=None):
    rank = paddle.distributed.get_rank() if rank is None else rank
    return tensor(normal((3, 4), seed=1 + rank)[0], "bfloat16").astype("float32")


def mean_over_two_ranks():
    model = Model(plain_loss, "float32")
    model.weight.set_value(Model().weight.astype("float32"))
    ((model(batch(0)) + model(batch(1))) / 2).backward()
    return numbers(model.weight.grad)


@pytest.mark.on("data2")
def test_under_data_parallel_it_fills_and_averages_as_with_plain_ops():
    seen = []
    for loss in (fused_loss, plain_loss):
        model = Model(loss)
        wrapped = paddle.DataParallel(MixPrecisionLayer(model, "bfloat16"))
        wrapped(batch()).backward()
        seen.append(numbers(model.weight.main_grad))
        with wrapped.no_sync():
            wrapped(batch()).backward()
        fused_allreduce_gradients(model.parameters(), None)
        assert model.weight.grad is None
        assert_close(model.weight.main_grad, 2 * mean_over_two_ranks(), TOLERANCE["bfloat16"])
    assert_close(*seen, TOLERANCE["bfloat16"])


@pytest.mark.on("data2")
def test_data_parallel_averages_grad_and_a_main_grad_that_it_would_miss_is_refused():
    model = Model(dtype="float32")
    model.weight.set_value(Model().weight.astype("float32"))
    wrapped = paddle.DataParallel(model)
    wrapped(batch()).backward()
    assert_close(model.weight.grad, mean_over_two_ranks())
    model = Model()
    model.weight.main_grad = None
    with pytest.raises(ValueError, match="DataParallel would not average it"):
        paddle.DataParallel(model)(batch())


@pytest.mark.on("data2")
def test_a_data_parallel_that_is_older_than_the_guards_is_found_when_called(monkeypatch):
    model = Model()
    model.weight.main_grad = None
    monkeypatch.setattr(paddle.DataParallel, "__init__", paddle.DataParallel.__init__.__wrapped__)
    with pytest.raises(ValueError, match="DataParallel would not average it"):
        paddle.DataParallel(model)(batch())


@pytest.mark.on("data2")
@pytest.mark.parametrize("wrapped", [False, True], ids=["bare", "no_sync"])
def test_replicas_may_average_a_main_grad_that_was_set_by_hand(wrapped):
    model = Model()
    model.weight.main_grad = None
    runner = paddle.DataParallel(model) if wrapped else model
    with runner.no_sync() if wrapped else nullcontext():
        runner(batch()).backward()
    fused_allreduce_gradients(model.parameters(), None)
    assert_close(model.weight.main_grad, mean_over_two_ranks(), TOLERANCE["bfloat16"])


@pytest.mark.on("data2")
@pytest.mark.parametrize("loss", [plain_loss, fused_loss])
def test_backward_outlives_a_data_parallel_that_was_dropped(loss):
    """Paddle's own hooks would reach into the freed reducer."""
    model = Model(loss, "float32")
    model.weight.set_value(Model().weight.astype("float32"))
    for _ in range(2):
        model.clear_gradients()
        result = paddle.DataParallel(model)(batch())
        gc.collect()
        result.backward()
        assert_close(model.weight.grad, mean_over_two_ranks())
    copy.deepcopy(model)(batch()).backward()


def test_a_main_grad_that_was_set_by_hand_is_filled_by_backward_alone():
    model, twin = Model(), Model(plain_loss)
    model.weight.main_grad = None
    paddle.grad(model(batch()), model.scale)
    assert model.weight.main_grad is None
    model(batch()).backward()
    twin(batch()).backward()
    assert_close(model.weight.main_grad, numbers(twin.weight.grad), TOLERANCE["bfloat16"])


def test_a_hook_on_the_parameter_still_shapes_main_grad():
    model, mask = Model(), np.arange(5) % 2.0
    model.weight.register_hook(lambda g: (g.astype("float32") * tensor(mask)).astype(g.dtype))
    MixPrecisionLayer(model, "bfloat16")
    model(batch()).backward()
    assert (numbers(model.weight.main_grad).any(0) == mask).all()


@pytest.mark.parametrize("when", ["before", "after forward", "on a copy"])
@pytest.mark.parametrize("fleet", [False, True], ids=["by hand", "fleet"])
def test_a_users_hook_sees_what_it_sees_with_plain_ops(fleet, when):
    def run(loss):
        model, seen = Model(loss), []
        if fleet:
            MixPrecisionLayer(model, "bfloat16")
        else:
            model.weight.main_grad = None
        if when == "on a copy":  # which has `main_grad`, and no hooks
            model(batch())
            model = copy.deepcopy(model)
        result = model(batch()) if when == "after forward" else None
        model.weight.register_hook(lambda gradient: seen.append(gradient))
        (model(batch()) if result is None else result).backward()
        in_main_grad = fleet and when != "on a copy"
        return seen[0], model.weight.main_grad if in_main_grad else model.weight.grad

    for ours, plain in zip(run(fused_loss), run(plain_loss), strict=True):
        if plain is not None and plain._is_initialized():  # fleet's hook, if first, uses it up
            assert_close(ours, numbers(plain), TOLERANCE["bfloat16"])


def test_main_grad_never_shares_memory_with_another_gradient():
    weight = MixPrecisionLayer(Model(), "bfloat16").parameters()[1]
    upstream = paddle.full([4, 5], UNROUNDED)
    for _ in range(2):
        tp.comm.collectives.replicated(weight, [], "float32").backward(upstream)
    assert_close(weight.main_grad, np.full((4, 5), 2 * UNROUNDED), 0)
    assert_close(upstream, np.full((4, 5), UNROUNDED), 0)


class Logged(DeferredGradient):
    def __init__(self, log):
        self.shape, self.log = [4, 5], log

    def to_tensor(self, dtype):
        self.log.append(dtype)
        return paddle.full(self.shape, UNROUNDED).astype(dtype)

    def add_to(self, total):
        self.log.append("add")
        total.add_(paddle.full(self.shape, UNROUNDED))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_deferred_gradient_is_finished_once_for_its_destination(dtype):
    model, log = Model(dtype=dtype), []

    def loss():
        def backward(upstream):
            return [paddle.ones([4]), Logged(log)]

        return custom_gradient(lambda *_: paddle.ones([]), backward, model.parameters())

    loss().backward()
    assert log == [dtype] and model.weight.grad.dtype == model.weight.dtype
    model = Model(dtype=dtype)
    MixPrecisionLayer(model, "bfloat16")
    paddle.grad(loss(), model.scale)
    for _ in range(3):
        loss().backward()
    assert log == [dtype, "float32", "add", "add"]
    assert_close(model.weight.main_grad, np.full((4, 5), 3 * UNROUNDED), 0)
