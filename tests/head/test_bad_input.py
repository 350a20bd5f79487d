"""Bad input gets an error that names the cause, on every rank, and the group works afterwards."""

import numpy as np
import paddle
import pytest

import paddle_tp as tp
from support.cases import check_cross_entropy, random_head, tensor

pytestmark = pytest.mark.on(1, 2, 3)
CASE = random_head((6,), 8, 33, labels=np.arange(6))


def call(group, function=tp.linear_cross_entropy, **changes):
    arguments = dict(zip(("hidden", "weight", "bias"), CASE.tensors(group), strict=True))
    return function(**arguments | {"labels": tensor(CASE.labels), "group": group} | changes)


def labels(*values):
    return paddle.to_tensor([*values, *[0] * (6 - len(values))])


BAD = [
    (ValueError, r"labels holds 33, outside the vocabulary \[0, 33\)", {"labels": labels(33)}),
    (ValueError, r"labels holds -1, .*ignore_index \(-100\)", {"labels": labels(-1)}),
    (ValueError, "labels holds 4611686018427387904", {"labels": labels(2**62)}),
    (ValueError, r"labels holds 30, .*\[0, 30\)", {"labels": labels(30), "vocab_size": 30}),
    (TypeError, "labels is float32", {"labels": paddle.zeros([6])}),
    (TypeError, "labels must be a paddle.Tensor", {"labels": [0] * 6}),
    (TypeError, "labels must be a paddle.Tensor", {"labels": None}),
    (ValueError, r"labels has shape \[5\]", {"labels": paddle.zeros([5], "int64")}),
    (
        ValueError,
        r"labels has shape \[3, 2\]",
        {"labels": labels().reshape([3, 2]), "hidden": paddle.ones([2, 3, 8])},
    ),
    (ValueError, "labels has shape", {"labels": labels().reshape([6, 1]), "shift": True}),
    (TypeError, "hidden must be a paddle.Tensor", {"hidden": np.ones((6, 8))}),
    (TypeError, "hidden is int64", {"hidden": paddle.ones([6, 8], "int64")}),
    (ValueError, "hidden must have at least one axis", {"hidden": paddle.ones([])}),
    (ValueError, r"hidden has shape \[6, 7\]", {"hidden": paddle.ones([6, 7])}),
    (TypeError, "float64 does not mix", {"hidden": paddle.ones([6, 8], "float64")}),
    (ValueError, r"transpose_y=True the weight must be \[vocabulary", {"transpose_y": True}),
    (ValueError, "weight must be 2-D", {"weight": paddle.ones([8])}),
    (TypeError, "weight must be a paddle.Tensor", {"weight": None}),
    (TypeError, "plain dense", {"weight": paddle.ones([8, 4]).to_sparse_coo(2)}),
    (
        TypeError,
        "one half-precision dtype",
        {"hidden": tensor(CASE.hidden, "float16"), "weight": tensor(CASE.weight, "bfloat16")},
    ),
    (ValueError, "bias has 2 entries", {"bias": paddle.ones([2])}),
    (ValueError, "token_weight has shape", {"token_weight": paddle.ones([3])}),
    (ValueError, "token_weight holds nan", {"token_weight": paddle.full([6], np.nan)}),
    (ValueError, "entries cancel", {"token_weight": paddle.to_tensor([1.0, -1.0] * 3)}),
    (ValueError, "class_weight has 4 entries", {"class_weight": paddle.ones([4])}),
    (ValueError, "class_weight holds -1", {"class_weight": -paddle.ones([33])}),
    (ValueError, "fewer than vocab_size=34", {"vocab_size": 34}),
    (ValueError, "vocab_size must be at least 1", {"vocab_size": 0}),
    (ValueError, "chunk_size must be at least 1, got 0", {"chunk_size": 0}),
    (ValueError, "chunk_size must be at least 1, got -1", {"chunk_size": -1}),
    (TypeError, "chunk_size must be an integer", {"chunk_size": 2.5}),
    (ValueError, "reduction must be one of", {"reduction": "average"}),
    (TypeError, "ignore_index must be an integer", {"ignore_index": None}),
    (ValueError, "ignore_index must fit in 64 bits", {"ignore_index": 2**70}),
    (TypeError, "transpose_y must be True or False", {"transpose_y": "yes"}),
    (ValueError, "backend must be one of", {"backend": "fast"}),
    (ValueError, "backend='cuda' cannot run", {"backend": "cuda"}),
    (ValueError, r"label_smoothing must be in \[0, 1\]", {"label_smoothing": 1.1}),
    (ValueError, "z_loss must be in", {"z_loss": -1e-4}),
    (ValueError, r"softcap must be in \(0", {"softcap": 0}),
    (ValueError, r"temperature must be in \(0", {"temperature": -1.0}),
    (ValueError, "temperature must be in", {"temperature": float("nan")}),
    (
        ValueError,
        "time on axis 0",
        {"hidden": paddle.ones([2, 3, 8]), "shift": True, "sequence_parallel": True},
    ),
]


@pytest.mark.parametrize(("error", "message", "changes"), BAD, ids=[row[1] for row in BAD])
def test_bad_input_on_every_rank(group, error, message, changes):
    with pytest.raises(error, match=message):
        call(group, **changes)


@pytest.mark.on(2, 3)
@pytest.mark.parametrize(
    ("error", "message", "changes"),
    [
        (ValueError, "labels must be the same.* rank 1 .* to 99", {"labels": labels(99)}),
        (ValueError, "labels must be the same", {"labels": labels(5, 4, 3, 2, 1)}),
        (TypeError, "labels is float32", {"labels": paddle.zeros([6])}),
        (ValueError, "chunk_size must be at least 1", {"chunk_size": 0}),
        (ValueError, "reduction must be the same", {"reduction": "sum"}),
        (ValueError, "token_weight must be the same", {"token_weight": paddle.full([6], 2.0)}),
        (ValueError, "need a gradient must be the same", {"hidden": tensor(CASE.hidden)}),
        (ValueError, "hidden's shape must be the same", {"hidden": paddle.ones([7, 8])}),
    ],
)
def test_bad_input_on_one_rank_fails_on_all(group, error, message, changes):
    with pytest.raises(error, match=message):
        call(group, **changes if group.rank == 1 else {})
    check_cross_entropy(CASE, group)


@pytest.mark.on(2, 3)
def test_ranks_may_differ_in_how_they_work(group):
    odd = group.rank % 2
    case = CASE.but(backend=["cpu", "portable"][odd], chunk_size=2 + odd, transpose_y=odd)
    check_cross_entropy(case, group)


def test_the_cpu_back_end_refuses_float64(group):
    with pytest.raises(ValueError, match=r"backend='cpu' cannot run: .*float64"):
        check_cross_entropy(CASE.but(dtype="float64", backend="cpu"), group)


def test_a_released_tensor_is_not_read(group):
    weight = CASE.tensors(group)[1]
    weight._clear_data()
    with pytest.raises(ValueError, match="weight holds no data"):
        call(group, weight=weight)


def test_group_must_be_a_group():
    with pytest.raises(TypeError, match="group must be a Paddle process group"):
        tp.linear_cross_entropy(*CASE.tensors(None)[:2], labels(), group=2)
    with pytest.raises(ValueError, match="must be one of 'auto'"):
        tp.linear_cross_entropy(*CASE.tensors(None)[:2], labels(), group="model")


@pytest.mark.on(2, 3)
def test_auto_reads_is_distributed_and_asks_where_it_is_lost(group):
    expected = float(call(None))
    for owner in (None, group):
        hidden, values, bias = CASE.tensors(owner)
        weight = paddle.create_parameter(values.shape, "float32")
        weight.set_value(values.detach())
        weight.is_distributed = owner is not None
        loss = tp.linear_cross_entropy(hidden, weight, tensor(CASE.labels), bias)
        assert float(loss) == pytest.approx(expected, rel=1e-6)
    for derived in (weight.detach(), weight.astype("float16"), weight.T):
        with pytest.raises(ValueError, match="cannot tell whether weight is a shard"):
            tp.linear_cross_entropy(hidden, derived, labels())


@pytest.mark.on(2, 3)
def test_a_whole_vocabulary_on_every_rank_is_not_taken_for_shards(group):
    hidden, weight, _ = CASE.tensors(None)
    with pytest.raises(ValueError, match="it is whole, not a shard"):
        tp.linear_cross_entropy(hidden, weight, labels(), group=group, vocab_size=33)
    with pytest.raises(ValueError, match="it is whole, not a shard"):
        tp.vocab_parallel_cross_entropy(hidden @ weight, labels(), group=group, vocab_size=33)
    flat = tp.vocab_parallel_cross_entropy(
        paddle.zeros([6, 8]), labels(), group=group, vocab_size=8
    )
    assert float(flat) == pytest.approx(np.log(8))


@pytest.mark.parametrize(
    ("message", "changes"),
    [
        ("divergence must be one of", {"divergence": "kl"}),
        (r"beta must be in \(0, 1\)", {"beta": 1.0}),
        ("teacher_softcap must be in", {"teacher_softcap": -1.0}),
        ("must hold the same tokens", {"teacher_hidden": paddle.ones([5, 8])}),
        ("must have one vocabulary: give vocab_size", {"teacher_weight": paddle.ones([8, 40])}),
        ("teacher_bias has 2 entries", {"teacher_bias": paddle.ones([2])}),
    ],
)
def test_bad_distillation(group, message, changes):
    hidden, weight, _ = CASE.tensors(group)
    teacher = {"teacher_hidden": hidden, "teacher_weight": weight}
    with pytest.raises(ValueError, match=message):
        call(group, tp.linear_distillation, **teacher | changes)


@pytest.mark.parametrize(
    ("function", "message", "changes"),
    [
        (tp.linear_top_k, "k is 34, but the vocabulary has only 33", {"k": 34}),
        (tp.linear_top_k, "k is 31, but the vocabulary has only 30", {"k": 31, "vocab_size": 30}),
        (tp.linear_top_k, "k must be at least 1", {"k": 0}),
        (tp.linear_sample, "top_k is 34", {"top_k": 34}),
        (tp.linear_sample, "top_p must be in", {"top_p": 0}),
        (tp.linear_sample, "top_p must be in", {"top_p": 1.5}),
        (tp.linear_sample, "temperature must be in", {"temperature": 0}),
        (tp.linear_sample, "no distribution", {"hidden": paddle.full([6, 8], np.nan)}),
    ],
)
def test_bad_decoding(group, function, message, changes):
    hidden, weight, _ = CASE.tensors(group)
    with pytest.raises(ValueError, match=message):
        function(**{"hidden": hidden, "weight": weight, "group": group} | changes)
