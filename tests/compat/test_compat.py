"""PaddleNLP's four names."""

import inspect
import sys
from types import SimpleNamespace

import numpy as np
import paddle
import pytest

import paddle_tp as tp
from paddle_tp.comm import traffic
from support import reference
from support.calls import native_calls
from support.cases import assert_close, even_sizes, own, random_head, rank_and_size, tensor

pytestmark = pytest.mark.on(1, 2, 3)
FUSED = (
    "hidden_states, lm_head_weight, lm_head_bias, labels, loss_mask, transpose_y, num_embeddings, "
    "tensor_parallel_degree, tensor_parallel_output, fused_linear, loop_chunk_size, "
    "return_token_loss, ignore_index"
)


@pytest.mark.on(1)
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (
            tp.parallel_matmul,
            "lm_output, logit_weights, tensor_parallel_output=True, training=True",
        ),
        (tp.parallel_linear, "lm_output, logit_weights, bias, tensor_parallel_output=True"),
        (tp.fused_head_and_loss_fn, FUSED),
        (tp.FusedHeadAndCrossEntropy.apply, FUSED),
    ],
)
def test_signatures(function, expected):
    parameters = inspect.signature(function).parameters.values()
    assert ", ".join(str(p.replace(annotation=p.empty)) for p in parameters) == expected
    assert issubclass(tp.FusedHeadAndCrossEntropy, paddle.autograd.PyLayer)


def as_parameter(x, sharded):
    parameter = paddle.create_parameter(x.shape, x.dtype)
    parameter.set_value(x.detach())
    parameter.is_distributed = sharded
    return parameter


def check_logits(group, linear, keep_sharded, wrap=lambda function: function):
    case = random_head((2, 5), transpose_y=not linear, **{} if linear else {"bias": None})
    (hidden, weight, bias), dense = case.tensors(group), case.dense()
    weight = as_parameter(weight, group is not None)

    def logits_of(hidden, weight, bias):
        if linear:
            return tp.parallel_linear(hidden, weight, bias, keep_sharded)
        return tp.parallel_matmul(hidden, weight, keep_sharded)

    logits, expected = wrap(logits_of)(hidden, weight, bias), case.scores(dense)
    mine = expected.detach().numpy()
    assert_close(logits, own(mine, -1, even_sizes(33, group), group) if keep_sharded else mine)
    logits.square().sum().backward()
    expected.square().sum().backward()
    gradients = case.shard([x if x is None else x.grad.numpy() for x in dense], group, 0)
    for x, gradient in zip((hidden, weight, bias), gradients, strict=True):
        if x is not None:
            assert_close(x.grad, gradient)


@pytest.mark.parametrize("keep_sharded", [True, False])
@pytest.mark.parametrize("linear", [False, True])
class TestLogits:
    def test_a_shard(self, group, linear, keep_sharded):
        check_logits(group, linear, keep_sharded)

    def test_a_weight_that_is_not_distributed_is_whole(self, linear, keep_sharded):
        check_logits(None, linear, keep_sharded)

    @pytest.mark.slow
    @pytest.mark.parametrize("full_graph", [True, False])
    def test_to_static(self, group, linear, keep_sharded, full_graph):
        check_logits(
            group, linear, keep_sharded, lambda f: paddle.jit.to_static(f, full_graph=full_graph)
        )

    @pytest.mark.on(2)
    def test_native_calls(self, group, linear, keep_sharded, monkeypatch):
        log = native_calls(group, monkeypatch)
        check_logits(group, linear, keep_sharded)
        assert log.count("c_identity") == 1
        assert log.count("c_concat") == (not keep_sharded)


def test_shapes_that_do_not_multiply_are_refused():
    with pytest.raises(ValueError, match=r"lm_output has shape \[2, 4\] and logit_weights"):
        tp.parallel_matmul(paddle.ones([2, 4]), paddle.ones([4, 9]))
    with pytest.raises(ValueError, match="bias has 1 entries"):
        tp.parallel_linear(paddle.ones([2, 4]), paddle.ones([4, 9]), paddle.ones([1]))


@pytest.mark.parametrize("function", [tp.fused_head_and_loss_fn, tp.FusedHeadAndCrossEntropy.apply])
@pytest.mark.parametrize("per_token", [False, True])
@pytest.mark.parametrize("flag", [False, True])
def test_the_fused_loss(group, function, per_token, flag):
    mask = np.arange(12).reshape(2, 6) % 3 / 2
    case = random_head((2, 6), transpose_y=flag, padding=3, token_weight=mask)
    tensors, dense, degree = case.tensors(group), case.dense(), rank_and_size(group)[1]
    labels = tensor(case.labels.reshape(-1) if flag else case.labels)
    with traffic.recording() as messages:
        loss = function(
            *tensors, labels, tensor(mask), flag, 33, degree, flag, flag, 5, per_token, -100
        )
    assert all(np.prod(message.shape) <= 15 for message in messages)
    reduction = "none" if per_token else "mean"
    expected = reference.cross_entropy(
        case.scores(dense), case.labels, reduction, token_weight=mask
    )
    case.compare(loss, expected, tensors, dense, group)


def test_the_fused_loss_follows_its_degree():
    case = random_head()
    arguments = [*case.tensors(None), tensor(case.labels), None, False, 33]
    with paddle.no_grad():
        loss = tp.FusedHeadAndCrossEntropy.apply(*arguments, 1, True, False, 8, False, -100)
    assert loss.stop_gradient
    assert_close(loss, reference.cross_entropy(case.scores(case.dense()), case.labels))
    with pytest.raises(ValueError, match="tensor_parallel_degree is 5, but fleet's"):
        tp.fused_head_and_loss_fn(*arguments, 5, True, False, 8, False, -100)


@pytest.mark.on(1)
def test_the_pylayers_own_forward_and_backward_run_behind_its_guards():
    class Doubled(tp.FusedHeadAndCrossEntropy):
        @staticmethod
        def backward(ctx, gradient):
            return tp.FusedHeadAndCrossEntropy.backward(ctx, gradient * 2)

    case = random_head()
    tensors, dense = case.tensors(None), case.dense()
    settings = [tensor(case.labels), None, False, 33, -1, True, False, 8, False, -100]
    tensors[1].stop_gradient = True
    loss = Doubled.apply(*tensors, *settings)
    loss.backward()
    (2 * reference.cross_entropy(case.scores(dense), case.labels)).backward()
    assert_close(tensors[0].grad, dense[0].grad.numpy())
    assert tensors[1].grad is None
    with pytest.raises(RuntimeError, match="second backward"):
        loss.backward()


@pytest.mark.on(1)
class TestXpuDispatch:
    x, weight = paddle.ones([2, 3]), paddle.ones([4, 3])

    @pytest.fixture
    def install(self, monkeypatch):
        def install(call, device="xpu"):
            monkeypatch.setattr(paddle, "get_device", lambda: f"{device}:0")
            module = call and SimpleNamespace(parallel_matmul=lambda: call)
            for name in ("paddle_xpu", "paddle_xpu.layers", "paddle_xpu.layers.nn"):
                monkeypatch.setitem(sys.modules, name, module)

        return install

    def test_an_xpu_calls_paddle_xpu(self, install):
        install(lambda *args, **kwargs: (args, kwargs))
        (x, weight), kwargs = tp.parallel_matmul(self.x, self.weight, False, False)
        assert x is self.x and weight is self.weight
        assert kwargs == {"tensor_parallel_output": False, "training": False}

    def test_other_devices_do_not(self, install):
        install(lambda *args, **kwargs: pytest.fail("dispatched"), "cpu")
        assert tp.parallel_matmul(self.x, self.weight).tolist() == [[3] * 4] * 2

    def test_a_failed_import_falls_back(self, install):
        install(None)
        assert tp.parallel_matmul(self.x, self.weight).tolist() == [[3] * 4] * 2

    def test_an_error_inside_is_the_callers_to_see(self, install):
        def fail(*args, **kwargs):
            raise ImportError("inside")

        install(fail)
        with pytest.raises(ImportError, match="inside"):
            tp.parallel_matmul(self.x, self.weight)
