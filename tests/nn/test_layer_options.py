"""Packed weights, batch-first slices, decoding from a head, copies, and building together."""

import copy
from contextlib import nullcontext

import numpy as np
import paddle
import pytest
import torch
from paddle.nn.initializer import Assign

import paddle_tp as tp
from paddle_tp import nn
from paddle_tp._tools.workloads import saved_bytes
from paddle_tp.comm import Grid, Layout
from paddle_tp.comm.placement import placement_of
from paddle_tp.comm.unchecked import unchecked
from support import reference
from support.cases import assert_close, even_sizes, numbers, own, tensor
from support.plugin import counting
from support.twins import normal

pytestmark = pytest.mark.on(1, 3)
BATCH_FIRST = {"sequence_parallel": True, "sequence_axis": 1}


def sliced(array, axis, group):
    return own(array, axis, even_sizes(array.shape[axis], group), group)


def assert_gradient(parameter, leaf):
    assert_close(placement_of(parameter).join(parameter.grad), leaf.grad)


def head_and_weight(**options):
    (weight,) = normal((6, 11), seed=2)
    return nn.ParallelLMHead(6, 11, Assign(weight), **options), weight


@pytest.mark.on(1, 3, "device2")
@pytest.mark.parametrize("time", [5, 1])
def test_a_batch_first_model_with_a_packed_mlp_matches_dense(time):
    arrays = normal((11, 6), (6, 14), (7, 6))
    table = nn.VocabParallelEmbedding(11, 6, Assign(arrays[0]), **BATCH_FIRST)
    up = nn.ColumnParallelLinear(
        6, 14, Assign(arrays[1]), gather_output=False, parts=2, **BATCH_FIRST
    )
    down = nn.RowParallelLinear(7, 6, Assign(arrays[2]), input_is_parallel=True, **BATCH_FIRST)
    ids = np.arange(2 * time).reshape(2, time)
    gate, value = up(table(tensor(ids))).chunk(2, -1)
    loss = table.tied_head()(down(gate.tanh() * value), tensor(ids), shift=time > 1)
    loss.backward()

    leaves = [reference.leaf(array) for array in arrays]
    gate, value = (leaves[0][ids] @ leaves[1]).chunk(2, -1)
    logits = (gate.tanh() * value) @ leaves[2] @ leaves[0].T
    expected = reference.cross_entropy(logits, ids, shift=time > 1)
    expected.backward()
    assert_close(loss, expected)
    for layer, leaf in zip((table, up, down), leaves, strict=True):
        assert_gradient(layer.weight, leaf)


def test_a_packed_layer_gathers_its_output_and_state_in_the_dense_order():
    dense = paddle.nn.Linear(4, 20, bias_attr=Assign(np.arange(20.0)))
    layer = nn.ColumnParallelLinear.from_dense(dense, parts=[8, 6, 6], block_size=2)
    x, upstream = map(tensor, normal((3, 4), (3, 20)))
    for each in (dense, layer):
        each(x).backward(upstream)
    assert_close(layer(x), numbers(dense(x)))
    for name, value in nn.dense_state_dict(layer).items():
        shard, whole = getattr(layer, name), getattr(dense, name)
        assert_close(value, numbers(whole), 0)
        assert_close(placement_of(shard).join(shard.grad), numbers(whole.grad))
    for block in placement_of(layer.bias).blocks:
        (start,), (size,) = block.dense_offset, block.shape
        assert block.of(layer.bias).tolist() == list(range(start, start + size))


def gated(y):
    return paddle.multiply(*y.chunk(2, -1))


def gated_by_head(y):
    return gated(y.reshape([3, -1, 6])).flatten(1)


@pytest.mark.on(2)
@pytest.mark.parametrize(
    ("combine", "column", "row"),
    [
        (gated, {"parts": 2}, {}),
        (gated_by_head, {"parts": 1}, {}),
        (gated_by_head, {"block_size": 6}, {"block_size": 3}),
    ],
    ids=["parts", "one part", "blocks"],
)
def test_a_packed_weight_that_is_declared_is_right(combine, column, row):
    dense_up, dense_down, x = paddle.nn.Linear(4, 12), paddle.nn.Linear(6, 4), paddle.randn([3, 4])
    up = nn.ColumnParallelLinear.from_dense(dense_up, gather_output=False, **column)
    down = nn.RowParallelLinear.from_dense(dense_down, input_is_parallel=True, **row)
    assert_close(down(combine(up(x))), numbers(dense_down(combine(dense_up(x)))))


@pytest.mark.on(2)
@pytest.mark.parametrize("from_dense", [True, False])
@pytest.mark.parametrize("blocks", [{}, {"block_size": 3}], ids=str)
@pytest.mark.parametrize("then_another", [False, True])
def test_a_packed_weight_without_parts_is_refused(from_dense, blocks, then_another):
    options, x = {"gather_output": False, **blocks}, paddle.randn([3, 4])
    up, other = (nn.ColumnParallelLinear(4, width, **options) for width in (12, 6))
    if from_dense:
        up = nn.ColumnParallelLinear.from_dense(paddle.nn.Linear(4, 12), **options)
    down = nn.RowParallelLinear(6, 4, input_is_parallel=True, **blocks)
    inner = gated(up(x)) * (other(x) if then_another else 1)
    with pytest.raises(
        ValueError, match="made 12 features, and the next RowParallelLinear takes 6"
    ):
        down(inner)
    down(other(x))


def sliced_tokens(axis, shape=(3, 4)):
    table = nn.VocabParallelEmbedding(11, 6, sequence_parallel=True, sequence_axis=axis)
    ids = paddle.arange(12).reshape(shape) % 11
    return table(ids), ids.reshape([3, 4])


@pytest.mark.on(2, 3)
@pytest.mark.parametrize("unchecked_too", [False, pytest.param(True, marks=pytest.mark.on(2))])
def test_a_flattened_slice_is_refused_whatever_takes_it(group, unchecked_too):
    head, _ = head_and_weight(sequence_parallel=True)
    up = nn.ColumnParallelLinear(6, 6, gather_output=False, sequence_parallel=True)
    down = nn.RowParallelLinear(6, 6, input_is_parallel=True, sequence_parallel=True)
    hidden, labels = sliced_tokens(axis=1)
    flat, options = hidden.flatten(0, 1), {"group": group, "sequence_parallel": True}
    for call in (
        lambda: head(flat, labels),
        lambda: head(flat, labels.flatten()),
        lambda: head.log_probs(flat, labels),
        lambda: head(flat),
        lambda: head.top_k(flat, 1),
        lambda: tp.linear_cross_entropy(flat, head.weight, labels, **options),
        lambda: head(down(up(flat)), labels),
    ):
        checks = unchecked() if unchecked_too else nullcontext()
        with pytest.raises(ValueError, match="Do not flatten a slice"), checks:
            call()


@pytest.mark.on(2)
def test_flat_rows_take_batched_labels_only_if_they_were_flattened_before_the_split(group):
    head, weight = head_and_weight(sequence_parallel=True)
    (whole,), labels = normal((3, 4, 6)), np.arange(12).reshape(3, 4) % 11
    with pytest.raises(ValueError, match="no paddle_tp op made that slice"):
        head(tensor(sliced(whole, 1, group)).flatten(0, 1), tensor(labels))
    expected = reference.cross_entropy(torch.tensor(whole @ weight), labels, shift=True)
    hidden = tp.comm.split(tensor(whole).flatten(0, 1), group)
    assert_close(head(hidden, tensor(labels), shift=True), expected)


@pytest.mark.on(2, "device2")
@pytest.mark.parametrize(
    ("axis", "shape", "last"),
    [
        (1, (3, 4), lambda x: x[:, -1]),
        (1, (3, 4), lambda x: x[:, -1:]),
        (0, (4, 3), lambda x: x[-1]),
        (0, (12,), lambda x: x[-1:]),
    ],
    ids=["batch first", "kept axis", "time first", "flat"],
)
def test_the_end_of_a_slice_is_not_taken_for_the_last_position(axis, shape, last):
    heads = [head_and_weight(sequence_parallel=on, sequence_axis=axis)[0] for on in (True, False)]
    hidden, _ = sliced_tokens(axis, shape)
    for head in heads:
        for call in (head, head.sample):
            with pytest.raises(ValueError, match="with last_hidden"):
                call(last(hidden))
    whole = heads[0].last_hidden(hidden, axis)
    assert_close(heads[1](whole * 1), numbers(heads[0](whole)))


@pytest.mark.on(2)
@pytest.mark.parametrize("axis", [1, -2])
def test_a_batch_first_head_refuses_a_flattened_slice_and_its_last_row(axis):
    head, _ = head_and_weight(sequence_parallel=True, sequence_axis=axis)
    hidden = paddle.ones([2, 3, 6])
    with pytest.raises(ValueError, match="Do not flatten a slice"):
        head(hidden.flatten(0, 1), paddle.zeros([2, 6], "int64"))
    with pytest.raises(ValueError, match="with last_hidden"):
        head.sample(hidden[:, -1])


@pytest.mark.on("device2")
@pytest.mark.parametrize("axis", "iwo")
def test_a_grid_head_decodes_as_the_dense_one_does(group, axis):
    layout = Layout(Grid(**{name: 1 + (name == axis) for name in "iwo"}), ("w", "i"), "o")
    whole, weight, bias = normal((3, 4, 6), (6, 11), (11,))
    dense = paddle.nn.Linear(6, 11, Assign(weight), Assign(bias))
    table = nn.GridEmbedding(11, 6, Assign(weight.T.copy()), layout=layout)
    hidden = layout.shard(tensor(whole))
    for head, logits in (
        (nn.GridLMHead.from_dense(dense, layout=layout), whole @ weight + bias),
        (table.tied_head(), whole @ weight),
    ):
        log_probs, ids = head.top_k(hidden, 2)
        expected = torch.tensor(logits).log_softmax(-1).topk(2)
        assert ids.tolist() == expected.indices.tolist()
        assert_close(log_probs, expected.values)
    for time in (0, 1):
        best = logits.take(-1, time).argmax(-1)
        assert head.sample(head.last_hidden(hidden, time), top_k=1).tolist() == best.tolist()
    paddle.seed(group.rank)
    first, second = tp.comm.gather(head.sample(hidden, temperature=100.0)[None], group).tolist()
    assert first == second


@pytest.mark.parametrize("parts", [3, [4, 4], 10**12])
def test_parts_must_make_up_the_outputs(parts):
    with pytest.raises(ValueError, match="out_features=20 does not consist of parts="):
        nn.ColumnParallelLinear(4, 20, parts=parts)


@pytest.mark.parametrize(("split", "time"), [(1, 5), (1, 2), (0, 5)])
def test_a_head_decodes_from_slices_as_the_dense_one_does(group, split, time):
    head, weight = head_and_weight(sequence_parallel=True, sequence_axis=split)
    (whole,) = normal((2, time, 6))
    hidden, best = tensor(sliced(whole, split, group), trainable=True), (whole @ weight).argmax(-1)
    assert head.sample(hidden, top_k=1).tolist() == best.tolist()
    log_probs, ids = head.top_k(hidden, 2)
    expected = torch.tensor(whole @ weight).log_softmax(-1).topk(2)
    assert ids.tolist() == expected.indices.tolist()
    assert_close(log_probs, expected.values)

    last = head.last_hidden(hidden, axis=1)
    assert_close(last, whole[:, -1])
    assert head.sample(last, top_k=1).tolist() == best[:, -1].tolist()
    head(last).sum().backward()
    gradient = np.zeros_like(whole)
    gradient[:, -1] = weight.sum(1)
    if 0 not in hidden.shape:
        assert_close(hidden.grad, sliced(gradient, split, group), floor=1)


@pytest.mark.parametrize("label_shape", [(2, 3), (2, 3, 1)])
def test_fleets_cross_entropy_takes_uneven_slices(group, label_shape):
    (whole,), labels = normal((2, 3, 11)), np.array([[0, 10, 7], [4, 7, 9]])
    logits, leaf = tensor(sliced(whole, 2, group), trainable=True), reference.leaf(whole)
    loss = nn.ParallelCrossEntropy(ignore_index=7)(logits, tensor(labels.reshape(label_shape)))
    expected = reference.cross_entropy(leaf, labels, ignore_index=7, reduction="none")
    loss.sum().backward()
    expected.sum().backward()
    assert_close(loss, expected[..., None])
    assert_close(logits.grad, sliced(leaf.grad.numpy(), 2, group))


def test_a_deep_copy_has_its_own_shards_on_the_same_ranks(group):
    table = nn.VocabParallelEmbedding(11, 6, sequence_parallel=True)
    model = paddle.nn.Sequential(table, nn.RMSNorm(6, sequence_parallel=True), table.tied_head())
    twin, ids = copy.deepcopy(model), paddle.arange(5)
    before = numbers(model(ids))
    table.weight.set_value(table.weight * 2)
    assert_close(twin(ids), before, 0)
    assert twin[0].weight is twin[2].weight and twin[0].group is group
    assert placement_of(twin[0].weight) is placement_of(table.weight)
    assert getattr(twin[0].weight, "split_axis", None) == (0 if group else None)


def test_an_initializer_may_have_the_shape_of_the_shard_as_in_fleet(group):
    (whole,) = normal((4, 7))
    layer = nn.ColumnParallelLinear(4, 7, Assign(sliced(whole, 1, group)))
    assert_close(layer(paddle.eye(4)), whole)


@pytest.mark.on(3)
@pytest.mark.parametrize(
    ("odd_one", "message"),
    [
        ({"weight_attr": Assign(np.ones((4, 5)))}, r"initializer .* has shape \[4, 5\]"),
        ({"block_size": 0}, "block_size"),
        ({"in_features": 5}, "dense shape of weight must be the same on every rank"),
        ({"parts": 2}, "split of weight must be the same on every rank"),
    ],
    ids=["initializer", "argument", "shape", "split"],
)
def test_a_layer_that_one_rank_cannot_build_fails_on_all(group, odd_one, message):
    arguments = {"in_features": 4, "out_features": 6} | (odd_one if group.rank == 1 else {})
    with pytest.raises(ValueError, match=message):
        nn.ColumnParallelLinear(**arguments)


@pytest.mark.on("device2")
def test_unchecked_layers_read_nothing_on_the_host():
    model = paddle.nn.Sequential(
        nn.VocabParallelEmbedding(11, 6, **BATCH_FIRST),
        nn.ColumnParallelLinear(6, 7, **BATCH_FIRST),
        nn.RowParallelLinear(7, 6, **BATCH_FIRST),
        nn.ParallelLMHead(6, 11, **BATCH_FIRST),
    )
    ids = paddle.arange(6).reshape([1, 6])
    expected = numbers(model(ids))
    with unchecked(), counting() as costs:
        (logits := model(ids)).sum().backward()
    assert costs.reads == costs.writes == 0
    assert_close(logits, expected, 0)


@pytest.mark.on(3)
def test_a_frozen_linear_saves_no_input_and_an_embedding_no_output(group):
    x = tensor(np.ones((50, 6)), trainable=True)
    for layer in (nn.ColumnParallelLinear(6, 6), nn.RowParallelLinear(6, 6)):
        layer.weight.trainable = False
        assert saved_bytes(lambda layer=layer: layer(x)) == 0
    table, ids = tp.nn.VocabParallelEmbedding(11, 64), paddle.zeros([50], "int64")
    assert saved_bytes(lambda: table(ids)) <= 50 * 8
