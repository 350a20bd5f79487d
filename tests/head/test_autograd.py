"""The head inside Paddle's autograd: grad modes, recompute, AMP and `main_grad`."""

import gc
import weakref
from collections import Counter
from contextlib import contextmanager

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils import recompute
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer

import paddle_tp as tp
from paddle_tp._paddle.modes import amp_dtype
from paddle_tp.kernels.cpu.backend import CpuBackend
from paddle_tp.kernels.cpu.library import Kernel, Pass, load_library
from support import properties, reference
from support.cases import NAMES, assert_close, check_cross_entropy, random_head, tensor

pytestmark = pytest.mark.on(1, 2)


def loss_of(case, group, tensors, **options):
    hidden, weight, bias = tensors
    keywords = case.keywords(group) | options
    return tp.linear_cross_entropy(hidden, weight, tensor(case.labels), bias, **keywords)


@pytest.fixture
def work(monkeypatch):
    """The CPU back end's matmul work, in units of rows times columns times depth."""
    counts, run = Counter(), Kernel.run

    def counting(self, which, parts, fields):
        backward = which == Pass.BACKWARD
        products = ("dx" in fields) + ("dw" in fields) if backward else "weight" in fields
        counts["matmul"] += products * fields["tokens"] * fields["width"] * fields.get("hidden", 0)
        run(self, which, parts, fields)

    monkeypatch.setattr(Kernel, "run", counting)
    return counts


@pytest.mark.on(1)
@pytest.mark.parametrize(
    ("trainable", "reduction", "matmuls"),
    [(NAMES, "mean", 3), (["hidden"], "mean", 2), (["hidden"], "none", 2), (NAMES, "none", 4)],
)
def test_only_needed_matmuls_run_and_only_for_tokens_that_count(
    work, trainable, reduction, matmuls
):
    case = random_head(trainable=trainable, reduction=reduction, backend="cpu", chunk_size=8)
    check_cross_entropy(case)
    assert work["matmul"] == matmuls * (case.labels != -100).sum() * 24 * 33


@pytest.mark.on(1)
def test_no_grad_makes_no_gradient_buffer(work, monkeypatch):
    case, shapes, empty = random_head(backend="cpu"), [], CpuBackend.empty
    monkeypatch.setattr(CpuBackend, "empty", lambda self, s: shapes.append(s) or empty(self, s))
    with paddle.no_grad():
        loss = loss_of(case, None, case.tensors(None))
    counted = (case.labels != -100).sum()
    assert shapes == [(3, counted)] and work["matmul"] == counted * 24 * 33
    assert loss.stop_gradient
    assert_close(loss, reference.cross_entropy(case.scores(case.dense()), case.labels))


@pytest.mark.on(1)
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("retain_graph", [False, True])
def test_a_second_backward_raises(group, backend, reduction, retain_graph):
    case = random_head(reduction=reduction, backend=backend)
    loss = loss_of(case, group, case.tensors(group))
    loss.backward(retain_graph=retain_graph)
    with pytest.raises(RuntimeError, match="second backward"):
        loss.backward()
    if retain_graph:
        with pytest.raises(OSError, match="RuntimeError: A second backward"):  # Paddle wraps it
            (loss * 2).backward()


def test_second_derivatives_are_refused(group):
    case = random_head()
    tensors = case.tensors(group)
    with pytest.raises(OSError, match="no second derivative"):
        paddle.grad(loss_of(case, group, tensors), tensors[0], create_graph=True)


def test_changing_a_saved_input_in_place_is_refused(group):
    case = random_head(reduction="none")
    hidden, weight, bias = case.tensors(group)
    hidden = hidden * 1
    loss = loss_of(case, group, [hidden, weight, bias])
    hidden.scale_(2.0)
    with pytest.raises(OSError, match="changed in place"):
        loss.sum().backward()


def test_a_loss_that_is_dropped_frees_its_inputs(group, backend):
    case = random_head(backend=backend)
    tensors = case.tensors(group)
    gc.disable()
    try:
        loss = loss_of(case, group, tensors)
        alive = weakref.ref(tensors[1])
        del loss, tensors
        assert alive() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("trainable", [NAMES, ("hidden",)], ids=["trained", "lora"])
@pytest.mark.parametrize("reentrant", [True, False])
def test_recompute(group, backend, reentrant, trainable, reduction):
    case = random_head(trainable=trainable, reduction=reduction, backend=backend)
    tensors, dense = case.tensors(group), case.dense()

    def block(x):
        return loss_of(case, group, [x.tanh(), *tensors[1:]])

    loss = recompute(block, tensors[0], use_reentrant=reentrant, preserve_rng_state=False)
    scores = case.scores([dense[0].tanh(), *dense[1:]])
    expected = reference.cross_entropy(scores, case.labels, reduction)
    case.compare(loss, expected, tensors, dense, group)


@contextmanager
def autocast(dtype):
    """`auto_cast` turns itself off on a CPU, so this sets the state that it sets on a GPU."""
    state = paddle.base.core._get_amp_attrs()
    before = state._amp_level, state._amp_dtype
    state._amp_level, state._amp_dtype = paddle.base.core.AmpLevel.O1, dtype
    try:
        yield
    finally:
        state._amp_level, state._amp_dtype = before


@pytest.fixture
def float32_products(monkeypatch):
    """bfloat16 products round the logits' gradient, which would hide a rounding of their sum."""
    monkeypatch.setattr(load_library(), "has_bfloat16", lambda: 0)


@pytest.mark.usefixtures("float32_products")
@pytest.mark.parametrize(("dtype", "reduction"), [("float16", "mean"), ("bfloat16", "none")])
def test_auto_cast_narrows_the_activations_alone(group, backend, dtype, reduction):
    case = random_head(backend=backend, reduction=reduction)
    half = case.but(dtype=dtype, weight_dtype="float32", backend="portable")  # an exact weight
    tensors, dense = case.tensors(group), half.dense()
    with autocast(dtype):
        loss = loss_of(case, group, tensors)
        loss.backward(paddle.ones_like(loss))
    expected = reference.cross_entropy(half.scores(dense), case.labels, reduction)
    expected.sum().backward()
    assert loss.dtype == tensors[0].grad.dtype == tensors[1].grad.dtype == paddle.float32
    assert_close(loss, expected)
    gradients = case.shard([reference.gradient(x) for x in dense], group, 0)
    assert_close(tensors[0].grad, gradients[0], 2**-7)
    assert_close(tensors[1].grad, gradients[1])


@pytest.mark.on(1)
def test_auto_cast_without_promotion_rounds_no_weight_loss_or_id(backend, monkeypatch):
    """On a GPU, O2 with use_promote=False rounds the input of any op that is on neither list.

    The stand-in follows GetAmpDestDtype in paddle/fluid/imperative/amp_utils.h.
    """

    def rounding(op):
        def wrapper(x, *arguments):
            rounds = amp_dtype() and x.dtype == paddle.float32
            return op(x.astype(amp_dtype()) if rounds else x, *arguments)

        return wrapper

    case = random_head(vocab=3000, dtype="bfloat16", backend=backend, reduction="none", shift=False)
    case = case.but(token_weight=np.linspace(0.1, 1, 37, dtype=np.float32).astype(float))
    tensors, weights = case.tensors(None), tensor(case.options["token_weight"])
    with monkeypatch.context() as patch, autocast("bfloat16"):
        for name in ("reshape", "__getitem__", "clone"):
            patch.setattr(paddle.Tensor, name, rounding(getattr(paddle.Tensor, name)))
        loss, metrics = loss_of(case, None, tensors, token_weight=weights, metrics=True)
    scores = case.scores(case.dense())
    assert_close(loss, reference.cross_entropy(scores, case.labels, **case.options))
    properties.assert_metrics(metrics, case)


@pytest.mark.usefixtures("float32_products")
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_main_grad_gets_unrounded_gradients_and_hooks_still_fire(group, backend, dtype, reduction):
    case = random_head(dtype=dtype, backend=backend, reduction=reduction)
    hidden, *values = case.tensors(group)
    layer, fired = paddle.nn.Layer(), []
    for name, value in zip(("weight", "bias"), values, strict=True):
        zeros = paddle.nn.initializer.Constant()
        setattr(layer, name, layer.create_parameter(value.shape, zeros, dtype))
        getattr(layer, name).set_value(value.detach())
    MixPrecisionLayer(layer, dtype)
    layer.weight._register_backward_hook(lambda: fired.append(True))
    for _ in range(2):
        loss_of(case, group, [hidden.detach(), layer.weight, layer.bias]).sum().backward()
    dense = case.dense()
    (2 * reference.cross_entropy(case.scores(dense), case.labels, "sum")).backward()
    expected = case.shard([reference.gradient(x) for x in dense], group, 0)
    assert layer.weight.grad is None and len(fired) == 2
    assert_close(layer.weight.main_grad, expected[1])
    assert_close(layer.bias.main_grad, expected[2])


def test_two_calls_share_a_weight_that_is_not_a_leaf(group, backend):
    case = random_head(backend=backend, transpose_y=True)
    (hidden, weight, bias), dense = (tensors := case.tensors(group)), case.dense()
    shared = [hidden, (weight * 2).T, bias]
    loss = sum(k * loss_of(case, group, shared, transpose_y=False) for k in (1, 3))
    scores = case.scores([dense[0], dense[1] * 2, dense[2]])
    case.compare(loss, 4 * reference.cross_entropy(scores, case.labels), tensors, dense, group)


def test_inputs_stay_as_they_were(group, backend):
    case = random_head(backend=backend, softcap=5.0)
    tensors = case.tensors(group)
    before = [x.numpy() for x in tensors]
    (loss_of(case, group, tensors) * 3).backward()
    assert all(np.array_equal(x.numpy(), y) for x, y in zip(tensors, before, strict=True))
