"""Inputs that other fused or sharded losses get wrong, on each back end, whole and sharded."""

import itertools
import math
from functools import partial

import numpy as np
import paddle
import pytest
import torch

import paddle_tp as tp
from paddle_tp.comm import traffic
from support import reference
from support.cases import (
    NAMES,
    assert_close,
    check_cross_entropy,
    check_distillation,
    numbers,
    random_head,
    run,
    tensor,
)

pytestmark = pytest.mark.on(1, 3)
SUBSETS = [s for n in range(4) for s in itertools.combinations(NAMES, n)]


@pytest.fixture
def head(backend):
    return partial(random_head, backend=backend)


@pytest.mark.on(1, 2, 3, 4)
@pytest.mark.parametrize("transpose_y", [False, True])
@pytest.mark.parametrize(("vocab", "padding"), [(48, 0), (33, 0), (33, 15), (5, 43), (1, 0)])
def test_even_uneven_and_padded_shards(head, group, vocab, padding, transpose_y):
    check_cross_entropy(head(vocab=vocab, padding=padding, transpose_y=transpose_y), group)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("trainable", SUBSETS, ids="+".join)
@pytest.mark.also_on_cuda
def test_any_subset_may_be_frozen(head, group, trainable, reduction):
    check_cross_entropy(head(trainable=trainable, reduction=reduction, chunk_size=10), group)


def test_no_bias(head, group):
    check_cross_entropy(head(bias=None), group)


def test_a_uniform_mask_gives_the_unmasked_mean(head, group):
    masked = check_cross_entropy(head(token_weight=np.full(37, 0.5)), group)
    assert_close(masked, numbers(run(head(), group)[0]), 1e-6)


def test_a_mask_of_one_does_not_revive_an_ignored_label(head, group):
    masked = check_cross_entropy(head(token_weight=np.ones(37)), group)
    assert float(masked) == float(run(head(), group)[0])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_labels_and_weights_may_be_slices_of_a_batch(group, dtype):
    case = random_head(token_weight=np.linspace(0, 2, 37), class_weight=np.linspace(1, 2, 33))

    def call(hidden, weight, labels, bias, **options):
        for name in ("token_weight", "class_weight"):
            options[name] = paddle.stack([options[name] * i for i in (3, 1, 5)]).astype(dtype)[1]
        labels = paddle.stack([labels * 0, labels, labels * 0])[1]
        return tp.linear_cross_entropy(hidden, weight, labels, bias, **options)

    check_cross_entropy(case, group, call)


def test_negative_token_weights(head, group):
    check_cross_entropy(head(token_weight=np.linspace(-1, 2, 37), reduction="sum"), group)


def test_a_masked_token_may_have_any_label(head, group):
    case = head()
    weight = (case.labels != -100).astype(int)
    check_cross_entropy(case.but(labels=np.maximum(case.labels, -1), token_weight=weight), group)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("trainable", [NAMES, ("hidden",)], ids="+".join)
@pytest.mark.also_on_cuda
def test_nan_in_a_row_that_does_not_count_reaches_nothing(head, group, reduction, trainable):
    case = head(reduction=reduction, trainable=trainable, token_weight=np.arange(37) % 5)
    idle = (case.labels == -100) | (np.arange(37) % 5 == 0)
    loss, tensors = run(case.but(hidden=np.where(idle[:, None], np.nan, case.hidden)), group)
    dense = case.dense()
    expected = reference.cross_entropy(case.scores(dense), case.labels, **case.options)
    case.compare(loss, expected, tensors, dense, group)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.also_on_cuda
def test_a_broken_logit_shows_in_the_loss_of_every_rank(head, group, value):
    case = head(vocab=1100, labels=np.zeros(37, int))
    case.bias[777] = value
    loss, (hidden, _, _) = run(case, group)
    loss.backward()
    assert math.isnan(float(loss))
    assert np.isnan(hidden.grad.numpy()).all()


@pytest.mark.also_on_cuda
def test_a_bias_of_minus_infinity_rules_entries_out(head, group):
    case = head(vocab=1100, labels=np.arange(1000, 1037))
    case.bias[:900] = -np.inf
    check_cross_entropy(case, group)


def test_the_mean_divides_by_the_tokens_that_count(head, group):
    case = head((4,), vocab=8, scale=0, bias=None, labels=np.array([1, 2, -100, -100]))
    assert float(check_cross_entropy(case, group)) == pytest.approx(math.log(8), rel=1e-6)


@pytest.mark.also_on_cuda
def test_per_token_loss_takes_any_upstream_gradient(head, group):
    case = head((4,), labels=np.arange(4), reduction="none")
    check_cross_entropy(case, group, upstream=np.arange(4.0))


def test_ignore_index_may_be_a_real_id(head, group):
    labels = np.arange(37) % 4
    loss, (hidden, _, _) = run(head(labels=labels, ignore_index=0), group)
    loss.backward()
    assert not hidden.grad.numpy()[labels == 0].any()
    check_cross_entropy(head(labels=labels, ignore_index=0), group)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.also_on_cuda
def test_only_ignored_labels_give_zeros(head, group, reduction):
    loss, tensors = run(head(labels=np.full(37, -100), reduction=reduction), group)
    loss.sum().backward()
    assert not any(x.numpy().any() for x in [loss, *(x.grad for x in tensors)])


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.also_on_cuda
def test_no_tokens(head, group, reduction):
    loss, tensors = run(head((0,), reduction=reduction), group)
    assert list(loss.shape) == ([0] if reduction == "none" else [])
    if reduction == "mean":
        loss.backward()
        assert float(loss) == 0 and not tensors[1].grad.numpy().any()


def test_micro_batches_of_one_seven_and_no_valid_tokens_add_up(head, group):
    labels = np.r_[3, [-100] * 7, np.arange(7), [-100] * 9].reshape(3, 8)
    case = head((3, 8), labels=labels)
    (hidden, weight, bias), dense = (tensors := case.tensors(group)), case.dense()
    options = case.keywords(group) | {"reduction": "sum"}
    parts = [
        tp.linear_cross_entropy(hidden[i], weight, tensor(labels[i]), bias, **options)
        for i in range(3)
    ]
    expected = reference.cross_entropy(case.scores(dense), labels)
    case.compare(sum(parts) / 8, expected, tensors, dense, group)


def test_float64_inputs_give_float64_accuracy(group):
    check_cross_entropy(random_head(dtype="float64", softcap=7.3, temperature=0.3), group)


@pytest.mark.also_on_cuda
def test_logits_near_200(head, group):
    case = head(vocab=600)
    check_cross_entropy(case.but(bias=case.bias + 200 * (-1) ** np.arange(600)), group)


def test_smoothing_covers_the_whole_vocabulary(head, group):
    check_cross_entropy(head(vocab=8, label_smoothing=0.1), group)
    check_cross_entropy(head(vocab=8, label_smoothing=0.1, padding=4), group)


def test_labels_may_be_flat_or_end_in_an_axis_of_one(head, group):
    case = head((4, 6), reduction="none", shift=True)
    hidden, weight, bias = case.tensors(group)
    call = partial(tp.linear_cross_entropy, bias=bias, **case.keywords(group))
    labels = tensor(case.labels).astype("int32")
    expected = numbers(check_cross_entropy(case, group))
    assert_close(call(hidden.reshape([24, -1]), weight, labels), expected, 0)
    expected = numbers(check_cross_entropy(case.but(shift=False), group))
    assert_close(call(hidden, weight, labels.unsqueeze(-1), shift=False), expected[..., None], 0)


@pytest.mark.on(1)
def test_bfloat16_gradients_do_not_depend_on_the_chunks(head, group):
    case = head((256,), labels=np.arange(256) % 33, dtype="bfloat16")
    dense = case.dense()
    reference.cross_entropy(case.scores(dense), case.labels).backward()
    exact = case.shard([reference.gradient(x) for x in dense], group, 0)[1]
    errors = []
    for chunk_size in (256, 1):
        loss, (_, weight, _) = run(case.but(chunk_size=chunk_size), group)
        loss.backward()
        errors.append(np.linalg.norm(numbers(weight.grad) - exact) / np.linalg.norm(exact))
    assert errors[1] == pytest.approx(errors[0], rel=0.02) and errors[0] < 2**-8


@pytest.mark.slow
@pytest.mark.on(1)
def test_float16_with_loss_scaling_keeps_the_gradients_of_a_large_vocabulary(head, group):
    tokens, vocab, scale = 1024, 128256, 1024.0
    case = head((tokens,), 4, vocab, bias=None, dtype="float16", labels=np.arange(tokens))
    loss, (hidden, weight, _) = run(case, group)
    (loss * scale).backward()
    dense = case.dense()
    for rows in np.split(np.arange(tokens), 16):
        scores = dense[0][rows] @ dense[1]
        (reference.cross_entropy(scores, case.labels[rows]) * scale / 16).backward()
    expected = case.shard([dense[0].grad.numpy(), dense[1].grad.numpy(), None], group, 0)
    assert_close(hidden.grad, expected[0], 2**-10)
    # Most columns are nobody's label, so all that they get is the tail that could underflow.
    assert_close(weight.grad[:, tokens:], expected[1][:, tokens:], 2**-10)


@pytest.mark.on(1)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("weighted", [False, True])
def test_options_that_pytorch_has_mean_the_same(head, reduction, smoothing, weighted):
    class_weight = np.linspace(0, 2, 33) if weighted else None
    case = head(reduction=reduction, label_smoothing=smoothing, class_weight=class_weight)
    dense = case.dense()
    expected = torch.nn.functional.cross_entropy(
        case.scores(dense),
        torch.tensor(case.labels),
        None if class_weight is None else torch.tensor(class_weight),
        reduction=reduction,
        label_smoothing=smoothing,
    )
    loss, tensors = run(case, None)
    case.compare(loss, expected, tensors, dense, None)


@pytest.mark.on(2, 3)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_one_exchange_a_chunk_and_no_message_grows_with_the_vocabulary(head, group, reduction):
    records = []
    for vocab in (33, 3300):
        options = {"label_smoothing": 0.1, "z_loss": 0.1, "softcap": 9.0, "reduction": reduction}
        case = head((40,), vocab=vocab, labels=np.arange(40) % 33, chunk_size=10, **options)
        with traffic.recording() as messages:
            run(case, group)[0].sum().backward()
        records.append([(m.collective, m.shape) for m in messages])
    agreement, *rest = records[0]
    assert agreement[0] == "all_gather" and math.prod(agreement[1]) < 20
    assert rest == [("all_gather", (4, 10))] * 4 + [("all_reduce", (40, 24))]
    assert records[1] == records[0]


@pytest.mark.on(2, 3)
@pytest.mark.parametrize(("padding", "teachers"), [(0, 15), (15, 3), (3, 90), (90, 3)])
def test_distillation_between_vocabularies_that_are_padded_differently(
    group, backend, padding, teachers
):
    """Each is split evenly by its own padded size, so the cuts differ, by up to whole shards."""
    case = random_head(padding=padding, backend=backend, chunk_size=16)
    layout = {"transpose_y": group.rank == 1, "dtype": "bfloat16" if padding else "float16"}
    teacher = random_head(hidden=11, seed=1, padding=teachers, **layout)
    check_distillation(case, teacher, group)
    with tp.unchecked():
        check_distillation(case.but(divergence="reverse_kl", reduction="none"), teacher, group)
