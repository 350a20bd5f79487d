"""What crosses a stage's edge under fleet's GPU defaults: token slices, blocks and transposes."""

import numpy as np
import paddle
import pytest
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import LayerDesc, PipelineLayer

import paddle_tp as tp
from paddle_tp import nn, pipeline
from paddle_tp._overrides.pipeline import temporary_strategy, whole_sends
from paddle_tp._paddle.groups import fleet_strategy
from paddle_tp.comm import traffic
from paddle_tp.comm.unchecked import unchecked
from support import reference
from support.cases import assert_close, tensor
from support.fleet_init import as_after, either_start
from support.staged import HIDDEN, IDS, LABELS, VOCAB, Mix, build, dense_forward, mine


class SequenceMix(Mix):
    def __init__(self):
        paddle.nn.Layer.__init__(self)
        self.up = nn.ColumnParallelLinear(HIDDEN, 7, gather_output=False, sequence_parallel=True)
        self.down = nn.RowParallelLinear(7, HIDDEN, input_is_parallel=True, sequence_parallel=True)


class GridMix(Mix):
    def __init__(self, layout):
        paddle.nn.Layer.__init__(self)
        self.up = nn.GridLinear(HIDDEN, 7, has_bias=False, layout=layout)
        self.down = nn.GridLinear(7, HIDDEN, has_bias=True, layout=layout.output)


class Transpose(paddle.nn.Layer):
    def forward(self, x):
        return x.transpose([1, 0, 2])


def assert_dense_loss_and_norm(model, micro_batches=2, rows=16):
    leaves, _, logits = dense_forward(model, IDS[-rows:])
    (expected := reference.cross_entropy(logits, LABELS[-rows:])).backward()
    loss = pipeline.Runner(model, micro_batches).forward_backward(
        *mine(IDS[-rows:], LABELS[-rows:])
    )
    norm = np.sqrt(sum(leaf.grad.square().sum().item() for leaf in leaves.values()))
    assert_close(loss, expected, 1e-5)
    assert_close(nn.clip_grad_norm_(model.parameters(), 1e9), np.array(norm), 1e-5)


def sequence_parallel_model(depth=2):
    return pipeline.PipelineLM(
        LayerDesc(nn.VocabParallelEmbedding, VOCAB, HIDDEN, sequence_parallel=True),
        [LayerDesc(SequenceMix) for _ in range(depth)],
    )


@pytest.mark.on("tensor2-pipeline2", "data2-tensor2-pipeline2")
# With two replicas the slices are equal, uneven and empty.
@pytest.mark.parametrize("rows", [16, 12, 4])
def test_token_slices_cross_stages_unmixed(rows):
    assert_dense_loss_and_norm(sequence_parallel_model(), rows=rows)


@pytest.mark.on("tensor2-pipeline2")
def test_a_last_stage_that_is_only_a_head_takes_slices_of_flat_ids():
    embedding = LayerDesc(nn.VocabParallelEmbedding, VOCAB, HIDDEN, sequence_parallel=True)
    model = pipeline.PipelineLM(embedding, [LayerDesc(SequenceMix)], seg_method=[0, 2, 3])
    expected = reference.cross_entropy(dense_forward(model)[2], LABELS)
    assert_close(pipeline.Runner(model, 2).evaluate(*mine(IDS.ravel(), LABELS)).loss, expected)


@pytest.mark.on("tensor2-pipeline2")
def test_the_runner_is_right_under_the_users_own_fleet_init(monkeypatch):
    as_after("fleet.init", monkeypatch)
    before = str(fleet_strategy().strategy)
    assert_dense_loss_and_norm(sequence_parallel_model())
    assert str(fleet_strategy().strategy) == before


@pytest.mark.on("tensor4-pipeline2")
def test_a_grids_blocks_cross_stages_unmixed():
    layout = tp.comm.Layout.square()
    embedding = LayerDesc(nn.GridEmbedding, VOCAB, HIDDEN, layout=layout)
    assert_dense_loss_and_norm(pipeline.PipelineLM(embedding, [LayerDesc(GridMix, layout)] * 2))


@pytest.mark.on("pipeline2", "device-pipeline2")
@either_start
def test_stages_may_end_and_begin_with_a_transpose(start, monkeypatch):
    as_after(start, monkeypatch)
    # The first stage sends a transposed activation, and the second a transposed gradient.
    model = build(extra=[LayerDesc(Transpose)] * 2, depth=1, seg_method=[0, 3, 5])
    assert_dense_loss_and_norm(model)


@pytest.mark.on("tensor2-pipeline2")
def test_unchecked_steps_exchange_no_more_for_more_blocks():
    counts = []
    for depth in (2, 4):
        model = sequence_parallel_model(depth)
        runner = pipeline.Runner(model, 2)
        with unchecked(), traffic.recording() as messages:
            loss = runner.forward_backward(*mine(IDS, LABELS))
        assert loss == runner.forward_backward(*mine(IDS, LABELS))
        counts.append(
            sum(
                len(message.shape) == 1
                for message in messages
                if message.collective == "all_gather"
            )
        )
    assert counts[0] == counts[1]


class Slices(paddle.nn.Layer):
    """Keeps this rank's tokens, or joins them again, with no Layer of paddle_tp."""

    def __init__(self, op):
        super().__init__()
        self.op = op

    def forward(self, x):
        return self.op(x, tp.tensor_parallel_group())


def users_engine(layers, edge):
    hybrid = fleet.get_hybrid_communicate_group()
    model = PipelineLayer(
        layers,
        topology=hybrid.topology(),
        loss_fn=lambda y, target: (y * target).sum(),
        seg_method=[0, edge, len(layers)],
    )
    with temporary_strategy() as strategy:
        strategy.pipeline_configs = {"accumulate_steps": 1, "micro_batch_size": 4}
        return fleet.distributed_model(model)


@pytest.mark.on("tensor2-pipeline2")
@pytest.mark.parametrize("sliced", [True, False])
def test_the_users_own_pipeline_layer_is_right(sliced):
    x, target = np.random.default_rng(0).normal(size=(2, 4, HIDDEN))
    dense = paddle.nn.Linear(HIDDEN, HIDDEN, bias_attr=False)
    dense.weight.set_value(tensor(weight := np.random.default_rng(1).normal(size=(6, 6))))
    column = nn.ColumnParallelLinear.from_dense(dense, gather_output=True, sequence_parallel=sliced)
    first = Slices(tp.comm.split if sliced else lambda x, _: 1 * x)
    with whole_sends():  # restores the setting for later tests
        engine = users_engine([paddle.nn.Identity(), first, column], edge=2)
        # Only the last stage holds a Layer on token slices. Without one, the sends are partial.
        loss = engine.eval_batch([tensor(x), tensor(target)], compute_loss=True)
    assert_close(loss.reshape([]), np.array((x @ weight * target).sum()))


@pytest.mark.on("tensor2-pipeline2")
def test_token_slices_inside_a_stage_may_meet_partial_sends():
    x, target = np.random.default_rng(0).normal(size=(2, 4, HIDDEN))
    layers = [paddle.nn.Identity(), Slices(tp.comm.split), Slices(tp.comm.all_gather)]
    with whole_sends():
        engine = users_engine(layers, edge=1)
        loss = engine.eval_batch([tensor(x), tensor(target)], compute_loss=True)
    assert_close(loss.reshape([]), np.array((x * target).sum()))
