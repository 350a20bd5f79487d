"""Column- and row-parallel linears, norms and dropout, with and without sequence parallelism."""

from functools import partial

import numpy as np
import paddle
import pytest
import torch
from paddle.distributed.fleet.utils import recompute
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer

from paddle_tp import comm, nn, ops
from paddle_tp._tools.workloads import saved_bytes
from paddle_tp.ops import linear
from support.calls import native_calls
from support.cases import assert_close, even_sizes, numbers, own, rank_and_size, tensor
from support.twins import affine, check_twin, normal, whole

pytestmark = pytest.mark.on(1, 2, 3)
VARIANTS = [
    {},
    {"frozen": (0,)},
    {"frozen": (1,)},
    {"frozen": (0, 1)},
    {"dtype": "float64"},
    {"dtype": "float16"},
    pytest.param({"dtype": "bfloat16"}, marks=pytest.mark.on(1, 2, 3, "device2")),
]


def along(axis, group, on=True):
    return (lambda x: own(x, axis, even_sizes(x.shape[axis], group), group)) if on else whole


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
@pytest.mark.parametrize("sequence", [False, True])
@pytest.mark.parametrize("tokens", [(7, 2), (1,)], ids=str)
class TestAgainstDense:
    def test_column_parallel(self, group, tokens, sequence, variant):
        function = partial(ops.column_parallel_linear, group=group, sequence_parallel=sequence)
        cuts = along(0, group, sequence), along(1, group), along(0, group)
        inputs = normal((*tokens, 6), (6, 11), (11,))
        check_twin(function, affine, inputs, cuts, along(-1, group), **variant)

    def test_row_parallel(self, group, tokens, sequence, variant):
        function = partial(ops.row_parallel_linear, group=group, sequence_parallel=sequence)
        cuts = along(-1, group), along(0, group), whole
        inputs = normal((*tokens, 11), (11, 6), (6,))
        check_twin(function, affine, inputs, cuts, along(0, group, sequence), **variant)

    def test_layer_norm(self, group, tokens, sequence, variant):
        def dense(x, weight, bias):
            return torch.nn.functional.layer_norm(x, [6], weight, bias)

        function = partial(ops.layer_norm, group=group if sequence else None)
        cut, inputs = along(0, group, sequence), normal((*tokens, 6), (6,), (6,))
        check_twin(function, dense, inputs, [cut, whole, whole], cut, **variant)

    def test_rms_norm(self, group, tokens, sequence, variant):
        def dense(x, weight):
            return torch.nn.functional.rms_norm(x, [6], weight, 1e-6)

        function = partial(ops.rms_norm, group=group if sequence else None)
        cut = along(0, group, sequence)
        check_twin(function, dense, normal((*tokens, 6), (6,)), [cut, whole], cut, **variant)


@pytest.mark.on(2, 3)
@pytest.mark.parametrize(
    ("sequence", "expected"),
    [
        (False, ["matmul", "all_reduce", "matmul", "wait"]),
        (True, ["all_gather", "matmul", "reduce_scatter", "wait", "matmul", "wait"]),
    ],
)
def test_backward_overlaps_its_collectives_with_its_matmuls(group, monkeypatch, sequence, expected):
    """In strict mode results are garbage until `wait()`, so a missing one would show."""
    log = native_calls(group, monkeypatch)
    for name in ("product", "token_product"):
        call = getattr(linear, name)
        monkeypatch.setattr(
            linear, name, lambda *a, f=call, **k: log.append("matmul") or f(*a, **k)
        )

    def function(*inputs):
        y = ops.column_parallel_linear(*inputs, group, sequence_parallel=sequence)
        log.clear()
        return y

    cuts = along(0, group, sequence), along(1, group), whole
    check_twin(function, affine, normal((7, 6), (6, 11), None), cuts, along(-1, group))
    assert log == expected


@pytest.mark.on(2, 3)
def test_sequence_parallelism_saves_only_the_slice(group):
    layer = nn.ColumnParallelLinear(6, 12, gather_output=False, sequence_parallel=True)
    x = tensor(np.ones((5, 6)), trainable=True)
    assert saved_bytes(lambda: layer(x)) == 5 * 6 * 4


def test_a_row_parallel_bias_is_added_once(group):
    layer = nn.RowParallelLinear(6, 2)
    layer.bias.set_value(paddle.ones([2]))
    assert layer(paddle.zeros([1, 6])).tolist() == [[1, 1]]


@pytest.mark.parametrize("sequence", [False, True])
def test_a_returned_residual_stays_float32_and_its_gradient_counts_once(group, sequence):
    twin = paddle.nn.Linear(4, 6)
    twin.weight.set_value(paddle.ones([4, 6]))
    twin.to(dtype="bfloat16")
    layer = nn.ColumnParallelLinear.from_dense(
        twin, return_residual=True, sequence_parallel=sequence
    )
    x = tensor(np.full((2, 4), 1 + 2**-20), trainable=True)
    y, residual = layer(x)
    assert y.dtype == paddle.bfloat16
    assert_close(residual, numbers(x), 0)
    (y.astype("float32").sum() + residual.sum()).backward()
    assert_close(x.grad, np.full((2, 4), 6 + 1), 0)


@pytest.mark.parametrize("kind", [nn.LayerNorm, nn.RMSNorm])
def test_a_final_norm_collects_the_full_batch_gradient_in_main_grad(group, kind):
    layer = kind(6, 1e-5, sequence_parallel=True)
    layer.to(dtype="bfloat16")
    MixPrecisionLayer(layer, "bfloat16")
    batches, upstream = normal((2, 5, 6), (2, 5, 6))
    for x, dy in zip(batches, upstream, strict=True):
        layer(tensor(along(0, group)(x))).backward(tensor(along(0, group)(dy)))
    functions = torch.nn.functional
    dense = functions.layer_norm if kind is nn.LayerNorm else functions.rms_norm
    expected = (dense(torch.tensor(batches), [6], eps=1e-5).numpy() * upstream).sum((0, 1))
    assert_close(layer.weight.main_grad, expected)


@pytest.mark.parametrize(("kind", "expected"), [(nn.LayerNorm, 0), (nn.RMSNorm, 1)])
def test_float16_statistics_do_not_overflow(kind, expected):
    y = kind(1024)(tensor(np.full((2, 1024), 8.0), "float16"))
    assert y.dtype == paddle.float16
    assert_close(y, np.full((2, 1024), expected), 0)


@pytest.mark.on(1)
def test_paddles_own_layer_norm_still_mistakes_a_frozen_weight():
    def theirs(x, weight):
        return paddle.nn.functional.layer_norm(x, [6], weight)

    def dense(x, weight):
        return torch.layer_norm(x, [6], weight)

    with pytest.raises(AssertionError, match="gradient 0"):
        check_twin(theirs, dense, normal((3, 6), (6,)), [whole] * 2, whole, frozen=(1,))


@pytest.mark.on(1, 2, 3, "device1", "device2")
@pytest.mark.parametrize("sequence", [False, True])
def test_layers_built_from_their_dense_twins_give_the_same_model(group, sequence):
    layers = paddle.nn
    dense = layers.Sequential(
        layers.Embedding(13, 6), layers.LayerNorm(6, 1e-3), layers.Linear(6, 14),
        layers.Tanh(), layers.Linear(14, 6), layers.Linear(6, 13, bias_attr=False),
    )  # fmt: skip
    for parameter in dense.parameters():
        parameter.set_value(paddle.randn(parameter.shape))
    dense[2].weight.trainable = False
    options = {"sequence_parallel": sequence}
    model = layers.Sequential(
        nn.VocabParallelEmbedding.from_dense(dense[0], **options),
        nn.LayerNorm.from_dense(dense[1], **options),
        nn.ColumnParallelLinear.from_dense(dense[2], gather_output=False, block_size=2, **options),
        layers.Tanh(),
        nn.RowParallelLinear.from_dense(dense[4], input_is_parallel=True, block_size=2, **options),
        nn.ParallelLMHead.from_dense(dense[5], **options),
    )
    assert model[2].weight.shape[1] == 2 * even_sizes(7, group)[rank_and_size(group)[0]]
    ids = paddle.arange(10).reshape([5, 2])
    for each in (model, dense):
        each(ids).square().sum().backward()
    assert_close(model(ids), numbers(dense(ids)))
    assert model[2].weight.grad is None
    squares = sum(
        np.square(numbers(p.grad), dtype=float).sum() for p in dense.parameters() if p.trainable
    )
    assert_close(nn.clip_grad_norm_(model.parameters(), 0.5), np.sqrt(squares))
    assert_close(nn.clip_grad_norm_(model.parameters(), None), np.array(0.5))

    state = nn.dense_state_dict(model)
    assert list(state) == list(dense.state_dict())
    for name, value in dense.state_dict().items():
        assert_close(state[name], numbers(value), 0)
    assert_close(nn.to_dense(model)(ids), numbers(dense(ids)))


def test_gathered_outputs_feed_a_row_parallel_linear(group):
    first, second = paddle.nn.Linear(4, 7), paddle.nn.Linear(7, 3)
    x = paddle.randn([2, 4])
    y = nn.RowParallelLinear.from_dense(second)(nn.ColumnParallelLinear.from_dense(first)(x))
    assert_close(y, numbers(second(first(x))))


@pytest.mark.on(2, 3, "device2")
@pytest.mark.parametrize("sharded", [False, True])
def test_dropout_differs_across_shards_and_agrees_across_replicas(group, sharded):
    paddle.seed(group.rank)
    layer = nn.Dropout(0.25, sharded=sharded)
    first, second = (comm.gather(layer(paddle.ones([1, 4000])), group).numpy() for _ in range(2))
    assert set(np.unique(first)) == {0, np.float32(1 / 0.75)}
    assert (first == 0).mean() == pytest.approx(0.25, abs=0.03)
    assert (first[0] == first[1]).all() == (not sharded)
    assert (first != second).any()
    layer.eval()
    assert layer(paddle.ones([3])).tolist() == [1] * 3


@pytest.mark.on(2, 3)
def test_dropout_on_an_empty_slice_keeps_the_ranks_in_step():
    first, second = (nn.RowParallelLinear(6, 2, sequence_parallel=True) for _ in range(2))
    x = paddle.ones([1, 6])
    (nn.Dropout(1e-9, sharded=True)(first(x) * 3) + second(x) * 1).sum().backward()
    assert [first.bias.grad.tolist(), second.bias.grad.tolist()] == [[3, 3], [1, 1]]


def test_clipping_takes_a_single_parameter():
    layer = nn.LayerNorm(4)
    (layer.weight * 5).sum().backward()
    assert float(nn.clip_grad_norm_(layer.weight, 1.0)) == 10
    assert layer.weight.grad.tolist() == [0.5] * 4


@pytest.mark.on(1, 2, "device2")
@pytest.mark.parametrize("reentrant", [True, False])
def test_dropout_repeats_under_a_seed_and_under_recompute(reentrant):
    results = []
    for _ in range(2):
        paddle.seed(3)
        layer, x = nn.Dropout(sharded=True), tensor(np.ones(200), trainable=True)
        for _ in range(2):
            y = recompute(layer, x, use_reentrant=reentrant)
            x.clear_gradient()
            y.sum().backward()
            assert (x.grad.numpy() == y.numpy()).all()
        results.append(y.numpy())
    assert (results[0] == results[1]).all()


def test_layers_that_do_not_fit_are_refused_with_the_numbers(group):
    with pytest.raises(ValueError, match=r"out_features=10 cannot be divided .* blocks of 4"):
        nn.ColumnParallelLinear(4, 10, block_size=4)
    with pytest.raises(ValueError, match="the last axis alone"):
        nn.LayerNorm([2, 3])
    with pytest.raises(ValueError, match=r"weight has 6 entries, but x has shape \[2, 5\]"):
        nn.RMSNorm(6)(paddle.ones([2, 5]))
    with pytest.raises(TypeError, match=r"needs a paddle\.nn\.Linear, got Embedding"):
        nn.RowParallelLinear.from_dense(paddle.nn.Embedding(4, 4))
