"""Inside `unchecked()`, the host waits no more often for a deep model than for a shallow one."""

from contextlib import nullcontext
from functools import partial
from unittest import mock

import numpy as np
import paddle
import pytest
import torch
from paddle.distributed.fleet import recompute as recomputes
from paddle.distributed.fleet.utils import recompute

import paddle_tp as tp
from paddle_tp import nn
from paddle_tp._paddle.autograd import custom_gradient
from paddle_tp.comm import Grid, Layout, agreement
from paddle_tp.comm.collectives import gather_tokens
from paddle_tp.comm.unchecked import is_unchecked
from paddle_tp.ops import grid
from support import reference
from support.cases import assert_close, numbers, tensor
from support.grids import block, cuts_of, grid_layout
from support.plugin import counting, on_device
from support.twins import check_twin, normal, whole

# The ranks divide only the tokens evenly.
TOKENS, HIDDEN, INNER, VOCAB = 8, 7, 13, 19


def two_rank_layout(axis):
    return Layout(Grid(**{name: 1 + (name == axis) for name in "iwo"}), ("w", "i"), "o")


def layers_of(kind):
    """Builders of the embedding, the two norms and the two linears."""
    if kind not in ("1d", "sequence"):
        layout = grid_layout() if kind in ("2d", "3d") else two_rank_layout(kind)
        kinds = nn.GridEmbedding, nn.GridLayerNorm, nn.GridRMSNorm, nn.GridLinear
        down = partial(nn.GridLinear, layout=layout.output)
        return [*(partial(each, layout=layout) for each in kinds), down]
    up = partial(nn.ColumnParallelLinear, has_bias=True, gather_output=False)
    down = partial(nn.RowParallelLinear, input_is_parallel=True)
    kinds = nn.VocabParallelEmbedding, nn.LayerNorm, nn.RMSNorm, up, down
    return [partial(each, sequence_parallel=kind == "sequence") for each in kinds]


class Model(paddle.nn.Layer):
    def __init__(self, kind):
        super().__init__()
        embedding, layer_norm, rms_norm, up, down = layers_of(kind)
        self.embedding = embedding(VOCAB, HIDDEN)
        self.block = paddle.nn.Sequential(
            layer_norm(HIDDEN), up(HIDDEN, INNER), paddle.nn.Tanh(), down(INNER, HIDDEN)
        )
        self.block.add_sublayer("last", rms_norm(HIDDEN))
        self.head = self.embedding.tied_head()

    def step(self, depth, forward=nullcontext, backward=nullcontext, run=lambda f, x: f(x)):
        """The loss and the gradients, with the block applied `depth` times."""
        ids = paddle.arange(TOKENS) * 2
        self.clear_gradients(set_to_zero=False)
        with forward():
            x = self.embedding(ids)
            for _ in range(depth):
                x = x + run(self.block, x)
            loss = self.head(x, ids, shift=True)
        with backward():
            loss.backward()
        return [numbers(x) for x in (loss, *(p.grad for p in self.parameters()))]


def reads_of(step, *args, **kwargs):
    """The copies between host and device, and the result. CPU ranks count their checks instead."""
    if not on_device():
        with mock.patch.object(agreement, "_exchange", wraps=agreement._exchange) as exchange:
            result = step(*args, **kwargs)
        return exchange.call_count, result
    with counting() as costs:
        result = step(*args, **kwargs)
    return costs.reads + costs.writes, result


def assert_same(results, expected):
    for actual, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(actual, wanted)


@pytest.mark.parametrize(
    "kind",
    [
        *(
            pytest.param(kind, marks=pytest.mark.on("device2"))
            for kind in ("1d", "sequence", *"io")
        ),
        pytest.param("2d", marks=pytest.mark.on(4)),
        pytest.param("3d", marks=pytest.mark.on(8)),
    ],
)
def test_six_blocks_read_as_often_as_two_and_give_the_checked_numbers(kind):
    model = Model(kind)
    checked, expected = reads_of(model.step, 2)
    shallow, results = reads_of(model.step, 2, tp.unchecked)
    deep, _ = reads_of(model.step, 6, tp.unchecked)
    assert deep == shallow < checked
    assert_same(results, expected)


@pytest.mark.on("device2")
@pytest.mark.parametrize("reentrant", [True, False])
def test_a_recomputed_block_reads_nothing_though_backward_is_outside(reentrant):
    model = Model("sequence")
    plain, expected = reads_of(model.step, 2, tp.unchecked)
    run = partial(recompute, use_reentrant=reentrant, preserve_rng_state=False)
    recomputed, results = reads_of(model.step, 2, tp.unchecked, run=run)
    assert recomputed == plain
    for actual, wanted in zip(results, expected, strict=True):
        assert_close(actual, wanted)


def hybrid(function, x):
    """The recompute of pipelines."""
    group = paddle.distributed.fleet.get_hybrid_communicate_group().get_model_parallel_group()
    return recomputes.recompute_hybrid({"mp_group": group}, function, x)


def nested(function, x):
    return recompute(lambda y: recompute(function, y * 2), x)


@pytest.mark.parametrize("inside", [True, False], ids=["forward-inside", "backward-inside"])
@pytest.mark.parametrize(
    "run",
    [
        pytest.param(recompute, id="reentrant"),
        pytest.param(partial(recompute, use_reentrant=False), id="hooks"),
        pytest.param(nested, id="nested"),
        pytest.param(hybrid, id="hybrid", marks=pytest.mark.on(2)),
    ],
)
def test_backward_and_recompute_keep_the_setting_of_forward(run, inside, monkeypatch):
    seen = []

    def function(x):
        seen.append(is_unchecked())
        y = custom_gradient(paddle.clone, lambda g: seen.append(is_unchecked()) or [g], [x])
        return y.tanh()

    with tp.unchecked() if inside else nullcontext(), monkeypatch.context() as patch:
        if run is hybrid:  # it refuses a CPU by name, and needs nothing else of a GPU
            patch.setattr(paddle, "get_device", lambda: "gpu:0")
            patch.setattr(paddle, "get_rng_state", partial(paddle.get_rng_state, "cpu"))
        y = run(function, tensor([1.0], trainable=True))
    with nullcontext() if inside else tp.unchecked():
        y.backward()
    assert len(seen) >= 3 and set(seen) == {inside}


def test_blocks_nest_and_an_error_ends_them():
    with pytest.raises(KeyError), tp.unchecked():
        with tp.unchecked():
            pass
        assert is_unchecked()
        raise KeyError
    assert not is_unchecked()


@pytest.mark.on("device2")
def test_a_gather_of_tokens_or_of_given_sizes_reads_nothing(group):
    x = paddle.full([2], group.rank, "float32")
    with tp.unchecked(), counting() as costs:
        results = gather_tokens(x, group), tp.comm.all_gather(x, group, sizes=[2, 2])
    assert costs.reads == costs.writes == 0
    assert [y.tolist() for y in results] == [[0, 0, 1, 1]] * 2


@pytest.mark.on(2)
@pytest.mark.parametrize("axis", [0, 1])
def test_gathers_join_uneven_shards(group, axis):
    (table,) = normal((VOCAB, HIDDEN))
    shard = tensor(np.array_split(table, 2, axis)[group.rank])
    with tp.unchecked():
        assert_close(tp.comm.gather(shard, group, axis), table)
        assert_close(tp.comm.all_gather(shard, group, axis), table)


@pytest.mark.on(2)
def test_parallel_matmul_gathers_an_odd_vocabulary(group):
    x, table = normal((TOKENS, HIDDEN), (VOCAB, HIDDEN))
    shard = tensor(np.array_split(table, 2)[group.rank])
    shard.is_distributed = True
    with tp.unchecked():
        assert_close(tp.parallel_matmul(tensor(x), shard, False), x @ table.T)


@pytest.mark.on(2, 4)
def test_grid_functions_take_uneven_tensors_that_no_layer_made(group):
    layout = grid_layout() if group.nranks == 4 else two_rank_layout("i")
    labels = np.arange(TOKENS) * 2
    x, weight, _, y = cuts_of(layout)
    hidden, table, logits = normal((TOKENS, HIDDEN), (HIDDEN, VOCAB), (TOKENS, VOCAB))
    matmul = partial(grid.matmul, layout=layout)
    with tp.unchecked():
        check_twin(matmul, torch.matmul, (hidden, table), (x, weight), y)
        transposed = partial(matmul, transpose_x=True)
        check_twin(transposed, lambda a, b: a.T @ b, (hidden, logits), (x, y), weight)
        check_twin(layout.output.gather, torch.clone, [logits], [y], whole)
        check_twin(
            lambda h, w: grid.linear_cross_entropy(h, w, tensor(labels), None, layout),
            lambda h, w: reference.cross_entropy(h @ w, labels),
            (hidden, table),
            (x, weight),
            whole,
        )
        check_twin(
            lambda z: grid.cross_entropy(z, tensor(labels), layout.output),
            lambda z: reference.cross_entropy(z, labels),
            [logits],
            [y],
            whole,
        )


@pytest.mark.on("device2")
def test_a_grid_norm_counts_uneven_features_without_a_read():
    layout = two_rank_layout("o")

    def norm(x, weight):
        reads, y = reads_of(grid.rms_norm, x, weight, layout)
        assert reads == 0
        return y

    def dense(x, weight):
        return torch.rms_norm(x, [HIDDEN], weight, 1e-6)

    x, vector = cuts_of(layout)[0], block(layout, [[layout.features]])
    with tp.unchecked():
        check_twin(norm, dense, normal((4, HIDDEN), (HIDDEN,)), (x, vector), x)
