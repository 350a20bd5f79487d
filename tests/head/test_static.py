"""The head under `to_static`, `enable_static` and `jit.save`."""

import math

import numpy as np
import paddle
import pytest

import paddle_tp as tp
from support import reference
from support.cases import (
    assert_close,
    check_cross_entropy,
    check_log_probs,
    random_head,
    rank_and_size,
    tensor,
)
from support.properties import assert_metrics

pytestmark = [pytest.mark.on(1, 2), pytest.mark.slow]


def traced(function, full_graph=True):
    """`function`, whose tensor arguments become the inputs of a graph."""

    def call(*tensors, **keywords):
        given = {k: v for k, v in keywords.items() if isinstance(v, paddle.Tensor)}
        fixed = {k: v for k, v in keywords.items() if k not in given}

        def graph(tensors, given):
            result = function(*tensors, **given, **fixed)
            return vars(result) if isinstance(result, tp.LogProbs) else result

        result = paddle.jit.to_static(graph, full_graph=full_graph)(tensors, given)
        return tp.LogProbs(**result) if isinstance(result, dict) else result

    return call


OPTIONS = [
    {},
    {"bias": None, "transpose_y": True, "reduction": "sum", "padding": 7},
    {"reduction": "none", "shift": True, "token_weight": np.arange(15).reshape(3, 5) % 4 / 2},
    {"class_weight": np.linspace(0, 2, 700), "label_smoothing": 0.1, "z_loss": 0.01},
    {"softcap": 4.0, "temperature": 0.7, "dtype": "float64", "label_smoothing": 0.1, "z_loss": 0.1},
    {"trainable": ("hidden",), "dtype": "bfloat16", "weight_dtype": "float32"},
    {"trainable": ("bias",)},
    {"labels": np.full((3, 5), -100)},
    {"sequence_parallel": True},
]


def on_its_layouts(options):
    """Options that the sharding of the vocabulary does not touch are traced on one rank alone."""
    sharded = options.keys() & {"padding", "class_weight", "weight_dtype", "sequence_parallel"}
    marks = pytest.mark.on(1, 2) if sharded else pytest.mark.on(1)
    return pytest.param(options, marks=marks, id="-".join(options))


@pytest.mark.parametrize("options", [on_its_layouts(options) for options in OPTIONS])
def test_cross_entropy_matches_dense(group, options):
    case = random_head((3, 5), vocab=700).but(**options)
    check_cross_entropy(case, group, traced(tp.linear_cross_entropy))


@pytest.mark.parametrize("options", OPTIONS[1:3], ids="-".join)
def test_cross_entropy_runs_eagerly_in_a_graph_that_may_break(group, options):
    case = random_head((3, 5), vocab=700).but(**options)
    check_cross_entropy(case, group, traced(tp.linear_cross_entropy, full_graph=False))


def test_metrics_match_dense(group):
    def flat(*tensors, **keywords):
        loss, metrics = tp.linear_cross_entropy(*tensors, **keywords, metrics=True)
        return loss, vars(metrics)

    def call(*tensors, **keywords):
        loss, metrics = traced(flat)(*tensors, **keywords)
        assert_metrics(tp.Metrics(**metrics), case)
        return loss

    case = random_head((3, 5), vocab=4, shift=True)
    check_cross_entropy(case, group, call)


@pytest.mark.parametrize("known", [pytest.param(True, marks=pytest.mark.on(1)), False])
def test_no_tokens_give_what_they_give_eagerly(group, known):
    hidden, weight, _ = random_head((2, 0)).tensors(group)
    spec = paddle.static.InputSpec
    specs = [spec([None, None, 24]), spec(weight.shape), spec([None, None], "int64")]

    def results(hidden, weight, labels):
        return (
            tp.linear_cross_entropy(hidden, weight, labels, shift=True, group=group),
            tp.linear_log_probs(hidden, weight, labels, group=group).log_probs,
            tp.linear_top_k(hidden, weight, 3, group=group)[1],
        )

    graph = paddle.jit.to_static(results, None if known else specs, full_graph=True)
    loss, log_probs, ids = graph(hidden, weight, paddle.zeros([2, 0], "int64"))
    loss.backward()
    assert float(loss) == 0 and not weight.grad.numpy().any()
    assert (list(log_probs.shape), list(ids.shape)) == ([2, 0], [2, 0, 3])


@pytest.mark.parametrize("full_graph", [True, False])
def test_log_probs_match_dense(group, full_graph):
    case = random_head((3, 5), vocab=700, entropy=True, shift=True, padding=3, softcap=20.0)
    check_log_probs(case, group, call=traced(tp.linear_log_probs, full_graph))


@pytest.mark.parametrize("full_graph", [True, False])
def test_top_k_matches_eager(group, full_graph):
    case = random_head((3, 5), vocab=700, padding=3)
    hidden, weight, bias = case.tensors(group)
    options = case.keywords(group) | {"k": 300, "bias": bias}
    expected = tp.linear_top_k(hidden, weight, **options)
    log_probs, ids = traced(tp.linear_top_k, full_graph)(hidden, weight, **options)
    assert_close(log_probs, expected[0].numpy())
    assert (ids.numpy() == expected[1].numpy()).all()


@pytest.mark.parametrize("function", [tp.fused_head_and_loss_fn, tp.FusedHeadAndCrossEntropy.apply])
def test_one_trace_of_the_fused_loss_serves_every_length(group, function):
    degree, traces = rank_and_size(group)[1], []

    def loss_of(hidden, weight, bias, labels):
        traces.append(None)
        return function(
            hidden, weight, bias, labels, None, False, 700, degree, True, False, 4, False, -100
        )

    spec = paddle.static.InputSpec
    weight, bias = random_head(vocab=700).tensors(group)[1:]
    specs = [
        spec([None, None, 24]),
        spec(weight.shape),
        spec(bias.shape),
        spec([None, None], "int64"),
    ]
    graph = paddle.jit.to_static(loss_of, specs, full_graph=True)
    for shape in [(2, 5), (1, 1), (3, 11)]:
        case = random_head(shape, vocab=700, seed=1)
        tensors, dense = case.tensors(group), case.dense()
        expected = reference.cross_entropy(case.scores(dense), case.labels)
        case.compare(graph(*tensors, tensor(case.labels)), expected, tensors, dense, group)
    assert len(traces) == 1


@pytest.mark.on(1)
def test_nan_in_an_ignored_row_reaches_nothing(group):
    case = random_head()
    spoilt = case.but(hidden=np.where(case.labels[:, None] == -100, np.nan, case.hidden))
    (hidden, weight, bias), dense = (tensors := spoilt.tensors(group)), case.dense()
    loss = traced(tp.linear_cross_entropy)(hidden, weight, tensor(case.labels), bias, group=group)
    expected = reference.cross_entropy(case.scores(dense), case.labels)
    case.compare(loss, expected, tensors, dense, group)


@pytest.mark.parametrize("label", [33, -1])
def test_a_bad_label_never_gives_a_number(group, label):
    hidden, weight, _ = random_head((2,)).tensors(group)
    labels = paddle.to_tensor([0, label])
    assert math.isnan(traced(tp.linear_cross_entropy)(hidden, weight, labels, group=group))


@pytest.mark.on(1)
def test_labels_of_a_shape_that_the_graph_could_not_check_never_give_a_number(group):
    hidden, weight, _ = random_head((2, 3)).tensors(group)
    spec = paddle.static.InputSpec
    specs = [spec([None, None, 24]), spec([None, None], "int64"), spec(weight.shape)]

    def loss_of(hidden, labels, weight):
        return tp.linear_cross_entropy(hidden, weight, labels, group=group)

    graph = paddle.jit.to_static(loss_of, specs, full_graph=True)
    assert math.isfinite(graph(hidden, paddle.zeros([2, 3], "int64"), weight))
    assert math.isnan(graph(hidden, paddle.zeros([3, 2], "int64"), weight))


def test_what_a_graph_cannot_hold_is_refused(group):
    hidden, weight, _ = random_head().tensors(group)
    with pytest.raises(NotImplementedError, match="linear_sample cannot be part of a static graph"):
        traced(tp.linear_sample)(hidden, weight, group=group)
    with pytest.raises(ValueError, match="a static graph holds only Paddle's own ops"):
        traced(tp.linear_top_k)(hidden, weight, k=1, group=group, backend="cpu")
    if group:
        with pytest.raises(ValueError, match="cannot tell whether weight is a shard"):
            traced(tp.linear_top_k)(hidden, weight, k=1)
