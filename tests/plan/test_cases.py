"""Models that a split by names gets wrong train to their dense twins' weights."""

import pickle
import re
from functools import partial

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle.distributed.fleet.utils import recompute

import paddle_tp as tp
from paddle_tp.comm import traffic
from support import splits, unusual
from support.plain_models import VOCAB, assert_same_gradients, batch, dense_gradients
from support.splits import (
    USUAL_PLAN,
    assert_trains_to_the_twins_weights,
    on_each_rank,
    parallelized,
    refusal,
    with_twin,
)
from support.steps import assert_same, no_logits
from support.unusual import HIDDEN, LM, MLP, Attention, Block, initialised

pytestmark = pytest.mark.on(2)
either_way = pytest.mark.parametrize("sequence", [False, True], ids=["tensor", "sequence"])


def model_of(attention=Attention, mlp=MLP, blocks=1):
    return LM(*(Block(attention, mlp) for _ in range(blocks)))


def two_of(block):
    return LM(block(), block())


def case(part, build, culprit, sequence=False):
    return pytest.param(build, sequence, culprit, id=part.__name__)


# Each has the layer that a refusal must name.
CASES = [
    *(case(x, partial(model_of, x), r"layers\.0\.self_attn") for x in unusual.ATTENTIONS),
    *(case(x, partial(model_of, mlp=x), r"layers\.0\.mlp") for x in unusual.MLPS),
    *(case(x, partial(two_of, x), r"layers\.\d", True) for x in unusual.BLOCKS),
    *(
        case(x, x, rf"layers|embed_tokens|\bnorm\b|{x.__name__}", True)
        for x in [*unusual.MODELS, unusual.HandsEachTokenAGate]
    ),
    case(unusual.sharing_an_mlp, unusual.sharing_an_mlp, r"layers\.\d\.mlp"),
    case(unusual.tying_two_linears, unusual.tying_two_linears, r"layers\.0\.self_attn"),
    case(unusual.alike_but_for_a_flag, unusual.alike_but_for_a_flag, r"layers\.1\.mlp"),
]


@pytest.mark.parametrize(("build", "sequence", "culprit"), CASES)
def test_with_no_plan_it_is_right(build, sequence, culprit):
    model, twin = with_twin(build())
    parallelized(model, sequence_parallel=sequence)
    assert splits.largest_share(model, splits.block_sizes(twin)) < 0.7, tp.plan.report(model)
    assert_trains_to_the_twins_weights(model, twin)


@pytest.mark.large
@pytest.mark.parametrize(("build", "sequence", "culprit"), CASES)
def test_with_a_plan_it_is_right_or_names_the_layer(build, sequence, culprit):
    """A model that was refused is the dense one again."""
    model, twin = with_twin(build())
    if message := refusal(model, USUAL_PLAN, sequence_parallel=sequence):
        assert re.search(culprit, message), message
    else:
        assert not {row.step for row in tp.plan.report(model).rows} & {2, 3}
    assert_trains_to_the_twins_weights(model, twin)


@pytest.mark.parametrize("plan", [None, USUAL_PLAN], ids=["no_plan", "plan"])
@pytest.mark.parametrize(
    "part", [unusual.KeepsARoutersLoss, unusual.LossOnlyInTraining, unusual.BehindAZeroedOutput]
)
def test_an_example_without_labels_in_evaluation_mode_hides_nothing(part, plan):
    model, twin = with_twin(model_of(part) if part in unusual.ATTENTIONS else model_of(mlp=part))
    model.eval()
    if message := refusal(model, plan, example=(batch(),)):
        assert plan and re.search(r"layers\.0\.(mlp|self_attn)", message), message
    assert not any(layer.training for layer in model.sublayers(include_self=True))
    model.train()
    assert_trains_to_the_twins_weights(model, twin)


@pytest.mark.parametrize("plan", [None, USUAL_PLAN], ids=["no_plan", "plan"])
@pytest.mark.parametrize("kind", [unusual.PenalisesAllParameters, unusual.PenalisesOneWeight])
def test_a_penalty_on_weights_from_outside_their_layers_is_right_or_refused(kind, plan):
    model, twin = with_twin(kind(Block()))
    refusal(model, plan)
    assert_trains_to_the_twins_weights(model, twin)


def test_weights_that_code_holds_past_their_layers():
    model, twin = with_twin(unusual.holding_weights_in_closures())
    assert "embed_tokens is whole" in parallelized(model, sequence_parallel=True)[0]
    assert_trains_to_the_twins_weights(model, twin)


@either_way
def test_experts_whose_results_are_normalised(sequence):
    model, twin = with_twin(model_of(mlp=unusual.NormalisedExperts))
    parallelized(model, sequence_parallel=sequence)
    assert_trains_to_the_twins_weights(model, twin)


class TakesFeatures(LM):
    def forward(self, features):
        return self.body(features).square().mean()


@pytest.mark.parametrize("mlp", [MLP, unusual.WeightlessInnerNorm])
def test_a_model_that_takes_no_ids_is_verified_by_its_first_call(mlp):
    model, twin = with_twin(TakesFeatures(Block(Attention, mlp)))
    parallelized(model)
    features = paddle.to_tensor(np.random.default_rng(0).normal(size=(2, 7, HIDDEN)), "float32")
    try:
        loss = model(features)
    except ValueError as error:
        assert mlp is not MLP and re.search(r"layers\.0\.mlp", str(error))
        assert "example" in str(error)
        return
    expected = twin(features.astype("float64"))
    assert float(loss) == pytest.approx(float(expected), rel=1e-5)
    loss.backward()
    expected.backward()
    assert_same_gradients(model, twin)


def test_stepping_down_warns_once_and_the_report_says_where_and_why():
    model, twin = with_twin(model_of(mlp=unusual.WeightlessInnerNorm, blocks=3))
    assert on_each_rank(len(parallelized(model))).any()
    report = tp.plan.report(model)
    rows = {row.name: row for row in report.rows}
    mlp, attention = rows["layers.*.mlp"], rows["layers.*.self_attn"]
    assert (mlp.kind, mlp.count, mlp.step) == ("WeightlessInnerNorm", 3, 2) and mlp.reason
    assert (attention.kind, attention.step, attention.reason) == ("Attention", 1, "")
    own, dense = (sum(int(p.size) for p in each.parameters()) for each in (model, twin))
    assert report.share == pytest.approx(own / dense)
    assert "layers.*.mlp" in str(report)


def test_only_the_block_that_mixes_tokens_gets_them_whole():
    model, twin = with_twin(LM(Block(), unusual.ShiftsTokens(), Block()))
    parallelized(model, sequence_parallel=True)
    assert list(tp.plan.report(model).whole_tokens) == ["layers.1"]
    assert_trains_to_the_twins_weights(model, twin)


# The fast step

FAST_ATTENTIONS = [
    unusual.Sinks,
    unusual.SlopesInABuffer,
    unusual.NormOfEachHead,
    unusual.Gated,
    unusual.GatedByHead,
    unusual.GateBesideEachQuery,
    unusual.Packed,
    unusual.PackedByGroup,
    unusual.Latent,
]
FAST_MLPS = [
    unusual.Numbered,
    unusual.sequential,
    unusual.Interleaved,
    unusual.GainForEachFeature,
    unusual.ListedExperts,
    unusual.StackedExperts,
]
FAST = (
    {x.__name__: partial(model_of, x) for x in FAST_ATTENTIONS}
    | {x.__name__: partial(model_of, mlp=x) for x in FAST_MLPS}
    | {x.__name__: partial(two_of, x) for x in (unusual.MLPInTheBlock, unusual.paddles_own_block)}
    | {"HandsOnABias": unusual.HandsOnABias}
)


def collectives(model):
    return splits.collectives_of_a_step(model.layers, lambda: model(batch(), batch()))


def split_and_trained(model, sequence):
    model, twin = with_twin(model)
    assert not parallelized(model, sequence_parallel=sequence)
    assert splits.largest_share(model, splits.block_sizes(twin)) < 0.65, tp.plan.report(model)
    assert_trains_to_the_twins_weights(model, twin)
    return model


@either_way
@pytest.mark.parametrize("name", FAST)
def test_the_fast_step(name, sequence):
    model = split_and_trained(FAST[name](), sequence)
    splits.assert_fast(model)
    splits.assert_megatrons_collectives(collectives(model)[0], 2 * len(model.layers), sequence)


@either_way
def test_the_fast_step_for_cross_attention(sequence):
    model = split_and_trained(unusual.EncoderDecoder(), sequence)
    assert {row.step for row in tp.plan.report(model).rows} - {None} == {1}
    if not sequence:
        splits.assert_megatrons_collectives(collectives(model)[0], 3 * 2, sequence)


@either_way
def test_the_fast_step_for_attention_that_lies_in_the_block(sequence):
    model = split_and_trained(two_of(unusual.AllInTheBlock), sequence)
    assert {row.step for row in tp.plan.report(model).rows} - {None} == {1}
    if not sequence:
        splits.assert_megatrons_collectives(collectives(model)[0], 2 * 2, sequence)


@either_way
def test_a_tied_head_with_a_bias_is_split_and_fused(sequence):
    model = split_and_trained(LM(Block(), tied=True), sequence)
    splits.assert_fast(model)
    shapes = {name: list(x.shape) for name, x in model.state_dict().items()}
    assert shapes["lm_head.weight"][0] == shapes["lm_head.bias"][0] <= VOCAB // 2 + 1
    with no_logits(model.lm_head):
        model(batch(), batch()).backward()


@either_way
@pytest.mark.parametrize("kind", [unusual.ListedExperts, unusual.StackedExperts])
def test_the_collectives_do_not_grow_with_the_experts(kind, sequence):
    counts = []
    for experts in (3, 11):
        model = initialised(model_of(mlp=partial(kind, experts)))
        parallelized(model, sequence_parallel=sequence)
        collectives(model)  # the first step may check more than the others
        counts.append(len(collectives(model)[1]))
    assert counts[1] <= counts[0]


# Random numbers

SEEN = {}  # by place: the masks and decisions of the latest calls
REPLAY = []  # decisions for the twin to repeat


def dropped(place, x, training):
    y = F.dropout(x, 0.5, training=training)
    SEEN.setdefault(place, []).append((y == 0).astype("int32").flatten()[:56])
    return y


def coin():
    heads = REPLAY.pop(0) if REPLAY else bool(paddle.rand([]) < 0.5)
    SEEN.setdefault("coin", []).append(heads)
    return heads


class DropsHeads(Attention):
    def result(self, heads, x):
        return dropped("heads", heads, self.training).flatten(2)

    def forward(self, x):
        return dropped("output", super().forward(x), self.training)


class DropsInAnAdapter(MLP):
    """Between its linears it drops split features, and then features of its whole input."""

    def __init__(self):
        super().__init__()
        self.a, self.b = self.create_parameter([HIDDEN, 3]), self.create_parameter([3, HIDDEN])

    def forward(self, x):
        features = dropped("features", self.gate_proj(x) * self.up_proj(x), self.training)
        adapted = dropped("adapter", x, self.training) @ self.a @ self.b
        return self.down_proj(features) + adapted


class DropsTokens(Block):
    def between(self, x):
        return dropped("tokens", x, self.training)


class SkipsItsMLP(Block):
    def forward(self, x):
        x = x + self.self_attn(self.input_layernorm(x))
        if self.training and coin():
            return x
        return x + self.mlp(self.post_attention_layernorm(x))


class FlipsBetweenItsLinears(MLP):
    def inner(self, features, x):
        return -features if self.training and coin() else features


class Recomputed(LM):
    reentrant = None

    def body(self, x):
        if self.reentrant is None or not self.training:
            return super().body(x)
        for block in self.layers:
            x = recompute(block, x, use_reentrant=self.reentrant)
        return x


def assert_replicas_agree(model, dense):
    for own, whole in zip(model.named_parameters(), dense.parameters(), strict=True):
        name, parameter = own
        if on_each_rank(int(parameter.size == whole.size)).all() and parameter.grad is not None:
            first, second = on_each_rank(parameter.grad)
            np.testing.assert_allclose(first, second, 1e-5, 1e-6, err_msg=name)


@either_way
def test_only_split_tensors_get_masks_of_their_own_and_recompute_repeats_them(sequence):
    results = []
    for reentrant in (None, True, False):
        paddle.seed(0)
        model, twin = with_twin(Recomputed(DropsTokens(DropsHeads, DropsInAnAdapter)))
        parallelized(model, sequence_parallel=sequence)
        assert {row.step for row in tp.plan.report(model).rows} - {None} == {1}
        model.reentrant = reentrant
        SEEN.clear()
        losses = [model(batch(8), batch(8)) for _ in range(2)]
        assert float(losses[0]) != float(losses[1])
        assert len(set(on_each_rank(float(losses[1])))) == 1
        differ = {place: len(np.unique(on_each_rank(SEEN[place][0]), axis=0)) > 1 for place in SEEN}
        assert differ["heads"] and differ["features"]
        if sequence:  # the others may be slices or whole
            assert differ["tokens"]
        else:
            assert not (differ["tokens"] or differ["output"] or differ["adapter"])
        sum(losses).backward()
        assert_replicas_agree(model, twin)
        results.append(dense_gradients(model))
    for result in results[1:]:
        assert_same(result, results[0])


@either_way
@pytest.mark.parametrize("reentrant", [None, True, False], ids=["once", "reentrant", "hooks"])
def test_the_ranks_take_the_same_branches(reentrant, sequence):
    blocks = (SkipsItsMLP(Attention, FlipsBetweenItsLinears) for _ in range(2))
    model, twin = with_twin(Recomputed(*blocks))
    model.reentrant = reentrant
    parallelized(model, sequence_parallel=sequence)
    taken = []
    for step in range(4):
        ids = batch(seed=step)
        SEEN.clear()
        loss = model(ids, ids)
        decisions = list(SEEN["coin"])
        loss.backward()
        REPLAY[:] = decisions
        expected = twin(ids, ids)
        expected.backward()
        assert float(loss) == pytest.approx(float(expected), rel=1e-5)
        taken += decisions
    assert set(taken) == {False, True}
    assert_same_gradients(model, twin)


# Export


def attributes(model):
    model._built = True  # Paddle notes there that a call has run hooks
    return {
        name: (
            type(layer),
            {key: x if isinstance(x, int | float) else type(x) for key, x in vars(layer).items()},
            len(layer._forward_pre_hooks) + len(layer._forward_post_hooks),
            {key: (type(p), p.shape, p.is_distributed) for key, p in layer.named_parameters()},
        )
        for name, layer in model.named_sublayers(include_self=True)
    }


@either_way
def test_to_dense_leaves_no_wrapper(sequence, tmp_path):
    """Of any of the three steps."""

    def build():
        last = Block(unusual.CallsNoLinear, unusual.WeightlessInnerNorm)
        return initialised(LM(Block(unusual.SlopesInABuffer), last, tied=True))

    model, stock = build(), build()
    parallelized(model, sequence_parallel=sequence)
    model(batch(), batch()).backward()
    dense = tp.nn.to_dense(model)
    assert attributes(dense) == attributes(stock)
    assert dense.lm_head.weight is dense.embed_tokens.weight

    pickled = pickle.dumps(dense)
    assert b"paddle_tp" not in pickled
    path = str(tmp_path / "dense")
    with traffic.recording() as sent:
        paddle.jit.save(dense, path, [paddle.static.InputSpec([None, 7], "int64")])
        for each in (dense, pickle.loads(pickled), paddle.jit.load(path)):
            np.testing.assert_allclose(each(batch()).numpy(), stock(batch()).numpy(), 1e-4, 1e-5)
    assert not sent
