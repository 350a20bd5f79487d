"""The head on a device that is not the CPU: its numbers, and what a GPU would pay for them."""

from contextlib import nullcontext

import numpy as np
import paddle
import pytest

import paddle_tp as tp
from paddle_tp._paddle.tensors import on_device, to_host
from support import properties, reference
from support.cases import (
    NAMES,
    TOLERANCE,
    assert_close,
    check_cross_entropy,
    check_distillation,
    check_log_probs,
    random_head,
    tensor,
)
from support.plugin import counting

pytestmark = pytest.mark.on("device1", "device2")
TOKENS, VOCAB = 24, 33
IDS = np.random.default_rng(0).permuted(np.tile(np.arange(VOCAB), (TOKENS, 1)), axis=1)[:, :3]
TEACHER = np.log(np.tile([0.5, 0.2, 0.1], (TOKENS, 1)))
OPTIONS = {"softcap": 8.0, "temperature": 0.7, "token_weight": np.linspace(0, 2, TOKENS)}


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_every_dtype_gives_the_dense_numbers(group, dtype):
    case = random_head((TOKENS,), dtype=dtype, chunk_size=7, padding=3, float32_logits=True)
    check_cross_entropy(case, group)
    check_cross_entropy(case.but(label_smoothing=0.1, transpose_y=True, **OPTIONS), group)
    check_log_probs(case.but(entropy=True, sequence_parallel=True), group)
    check_log_probs(case.but(trainable=("hidden",)), group)
    teacher = random_head((TOKENS,), 11, seed=1, dtype=dtype, padding=12)
    check_distillation(case.but(divergence="jsd"), teacher, group)
    properties.check_top_k_distillation(case, TEACHER, IDS, group)


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_every_dtype_decodes(group, dtype):
    """The logits are small integers, which every dtype holds, and so they tie."""
    rng = np.random.default_rng(0)
    hidden, weight = (rng.integers(-2, 3, shape).astype(float) for shape in ((5, 4), (4, VOCAB)))
    case = random_head((5,), bias=None, weight=weight, dtype=dtype, chunk_size=2).but(hidden=hidden)
    dense = case.scores(case.dense()).log_softmax(-1).detach().numpy()
    best, (x, w, _) = np.argsort(-(hidden @ weight), 1, kind="stable"), case.tensors(group)
    log_probs, ids = tp.linear_top_k(x, w, 6, **case.keywords(group))
    assert (ids.numpy() == best[:, :6]).all()
    assert_close(log_probs, np.take_along_axis(dense, best[:, :6], 1))
    for narrowest in ({"top_k": 1}, {"top_p": 1e-9}):
        ids = tp.linear_sample(x, w, **case.keywords(group), **narrowest)
        assert (ids.numpy() == best[:, 0]).all()


def test_bfloat16_matmuls_round_no_more_than_the_logits(group):
    case = random_head(dtype="bfloat16", chunk_size=16)
    (hidden, weight, bias), dense = (tensors := case.tensors(group)), case.dense()
    loss = tp.linear_cross_entropy(hidden, weight, tensor(case.labels), bias, group=group)
    expected = reference.cross_entropy(case.scores(dense), case.labels)
    assert_close(loss, expected, TOLERANCE["bfloat16"])
    loss.backward(), expected.backward()
    gradients = case.shard([reference.gradient(x) for x in dense], group, 0)
    for x, gradient in zip(tensors, gradients, strict=True):
        assert_close(x.grad, gradient, 2 * TOLERANCE["bfloat16"])  # the logits', then its own


def calls(case, group):
    """Each function of the head as a step, with its tensors on the device already."""
    (hidden, weight, bias), labels = case.tensors(group), tensor(case.labels)
    keywords, teacher = case.keywords(group), (tensor(TEACHER), tensor(IDS))
    on_head = {name: keywords[name] for name in keywords.keys() - {"token_weight"}}
    classes, other = tensor(np.linspace(1, 2, case.weight.shape[1])), paddle.ones([24, 25])

    def cross_entropy(**options):
        return tp.linear_cross_entropy(hidden, weight, labels, bias, **keywords, **options)

    def log_probs(**options):
        return tp.linear_log_probs(hidden, weight, labels, bias, **keywords, **options)

    def distillation(*teacher, **options):
        return tp.linear_distillation(hidden, weight, *teacher, **keywords, **options)

    return {
        "mean": cross_entropy,
        "per token": lambda: cross_entropy(reduction="none", shift=True),
        "smoothing": lambda: cross_entropy(label_smoothing=0.1, z_loss=0.1, class_weight=classes),
        "metrics": lambda: cross_entropy(metrics=True)[0],
        "sparse_grad": lambda: cross_entropy(sparse_grad=0.01),
        "log-probs": lambda: log_probs().log_probs,
        "entropy": lambda: log_probs(entropy=True).entropy,
        "ids": lambda: log_probs(ids=teacher[1]).selected,
        "distillation": lambda: distillation(hidden, weight, labels=labels, divergence="jsd"),
        "other shards": lambda: distillation(hidden, other, labels=labels, vocab_size=20),
        "top-k teacher": lambda: tp.linear_top_k_distillation(hidden, weight, *teacher, **keywords),
        "logits": lambda: tp.vocab_parallel_cross_entropy(
            hidden @ weight, labels, **keywords, label_smoothing=0.1
        ),
        "top-k": lambda: tp.linear_top_k(hidden, weight, 3, bias, **on_head)[0],
    }


def cost_of(step):
    with counting() as costs:
        with tp.unchecked():
            result = step()
        if not result.stop_gradient:
            result.sum().backward()
    return costs


@pytest.mark.parametrize("options", [{}, OPTIONS], ids=["plain", "options"])
@pytest.mark.parametrize("trainable", [NAMES, ("hidden",)], ids=["trained", "frozen"])
def test_a_step_waits_once_whatever_its_options_and_chunks(group, options, trainable):
    case = random_head((TOKENS,), labels=np.arange(TOKENS) % 20, trainable=trainable, **options)
    one, three = (calls(case.but(chunk_size=size), group) for size in (TOKENS, TOKENS // 3))
    for name in one:
        few, many = cost_of(one[name]), cost_of(three[name])
        expected = 0 if name == "top-k" and group is None else 1  # it has no labels
        assert (few.reads, many.reads) == (expected, expected), name
        assert few.writes == many.writes, name


@pytest.mark.on("device2")
def test_uneven_shards_and_slices_are_right_after_that_one_read(group):
    case = random_head((7,), vocab=35, token_weight=np.arange(7.0), sequence_parallel=True)
    (hidden, weight, bias), dense = (tensors := case.tensors(group)), case.dense()
    keywords, labels = case.keywords(group), tensor(case.labels)
    with counting() as costs, tp.unchecked():
        loss = tp.linear_cross_entropy(hidden, weight, labels, bias, **keywords)
    assert costs.reads == 1
    expected = reference.cross_entropy(case.scores(dense), case.labels, **case.options)
    case.compare(loss, expected, tensors, dense, group)


def test_no_step_allocates_the_full_logits(group):
    tokens, vocab = 512, 4096
    case = random_head((tokens,), 4, vocab, chunk_size=32)
    (hidden, weight, bias), labels = case.tensors(group), tensor(case.labels)
    head, keywords = (hidden, weight, labels, bias), case.keywords(group)
    for step in (
        lambda: tp.linear_cross_entropy(*head, **keywords),
        lambda: tp.linear_log_probs(*head, entropy=True, softcap=9.0, **keywords).entropy,
        lambda: tp.linear_distillation(hidden, weight, hidden, weight, **keywords),
        lambda: tp.linear_top_k(hidden, weight, 4, **keywords)[0],
        lambda: tp.linear_sample(hidden, weight, top_p=0.9, **keywords),
    ):
        assert 0 < cost_of(step).peak_bytes < 4 * tokens * weight.shape[1]


def test_labels_that_are_cut_from_a_corpus_cost_only_their_own_bytes(group):
    case, corpus = random_head((6,), labels=np.arange(6)), paddle.arange(100_000) % 10
    hidden, weight, _ = case.tensors(group)
    with counting() as costs:
        tp.linear_cross_entropy(hidden, weight, corpus[500:506], group=group)
        tp.linear_sample(hidden, weight, group=group)
    assert costs.read_bytes < 2000


@pytest.mark.on("device1")
def test_a_read_waits_for_the_current_stream_first(monkeypatch):
    """The plug-in is synchronous, so this can only watch the calls."""
    x, stream, log = paddle.arange(4), paddle.device.Stream(), []
    cpu = paddle.Tensor.cpu
    monkeypatch.setattr(paddle.Tensor, "cpu", lambda x: log.append("copy") or cpu(x))
    monkeypatch.setattr(paddle.device.Stream, "synchronize", lambda s: log.append(repr(s)))
    with paddle.device.stream_guard(stream):
        assert to_host(x[1:3]).tolist() == [1, 2]
    assert log == [repr(stream), "copy"] != [repr(paddle.device.current_stream()), "copy"]


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_inputs_on_the_host_get_their_gradients_there(group, reduction):
    """Alone they are never sent to the device. Ranks need it, to communicate."""
    case = random_head(reduction=reduction, backend="portable")
    with on_device("cpu"):
        (hidden, weight, bias), labels = (tensors := case.tensors(group)), tensor(case.labels)
        upstream = paddle.ones([] if reduction == "mean" else labels.shape)
    with counting() if group is None else nullcontext() as costs:
        loss = tp.linear_cross_entropy(hidden, weight, labels, bias, **case.keywords(group))
        loss.backward(upstream if group is None else None)
    assert group is not None or (loss.place.is_cpu_place() and costs.peak_bytes == 0)
    dense = case.dense()
    reference.cross_entropy(case.scores(dense), case.labels, reduction).sum().backward()
    gradients = case.shard([reference.gradient(x) for x in dense], group, 0)
    for x, expected in zip(tensors, gradients, strict=True):
        assert x.grad.place.is_cpu_place()
        assert_close(x.grad, expected)
    assert paddle.get_device().startswith("mock")
