"""What training does, and the few tokens that verified the split did not."""

import random

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

import paddle_tp as tp
from paddle_tp.comm import roll_call
from support import unusual
from support.plain_models import VOCAB, assert_same_gradients, next_token_loss
from support.splits import with_twin
from support.unusual import HEADS, HIDDEN, LM, MLP, WIDTH, Attention, Block, by_head, distances

pytestmark = [pytest.mark.on(2), pytest.mark.filterwarnings("ignore:parallelize has split")]


def ids(rows=2, time=7):
    return paddle.to_tensor(np.random.default_rng(1).integers(0, VOCAB, (rows, time)))


def loss_of(model, *shape):
    return model(ids(*shape), ids(*shape))


def split(model, **options):
    model, twin = with_twin(model)
    return tp.parallelize(model, **options), twin


def assert_same_step(pair, loss=loss_of):
    actual, expected = map(loss, pair)
    assert float(actual) == pytest.approx(float(expected), rel=1e-5)
    actual.backward()
    expected.backward()
    assert_same_gradients(*pair)


class SizesThatCoincide(Attention):
    """Its window and its table of positions are as long as its heads are wide."""

    def __init__(self):
        super().__init__()
        self.hidden_size = self.sliding_window = WIDTH
        self.register_buffer("decay", paddle.arange(WIDTH).astype("float32") / 9)

    def weights(self, scores):
        outside = (distances(scores) >= self.sliding_window).astype(scores.dtype)
        return F.softmax(scores + self.decay[: scores.shape[-1]] - 1e4 * outside)

    def result(self, heads, x):
        return heads.reshape([0, 0, self.hidden_size])


def test_a_size_that_only_coincides_with_a_split_one_stays():
    pair = split(LM(Block(SizesThatCoincide), Block(SizesThatCoincide)))
    assert {row.step for row in tp.plan.report(pair[0]).rows} == {1}
    assert_same_step(pair, lambda model: loss_of(model, 2, WIDTH - 2))


class Biased(Attention):
    def forward(self, x, attn_bias):
        q, k, v = self.queries(x), by_head(self.k_proj(x)), by_head(self.v_proj(x))
        k, v = (each.repeat_interleave(self.num_key_value_groups, 2) for each in (k, v))
        scores = unusual.causal_scores(q, k) + attn_bias.unsqueeze(-3)
        weights = (scores - scores.max(-1, keepdim=True).detach()).exp()
        return self.o_proj(unusual.mixed(weights / weights.sum(-1, keepdim=True), v).flatten(2))


class BiasedBlock(Block):
    def forward(self, x, bias):
        x = x + self.self_attn(self.input_layernorm(x), bias)
        return x + self.mlp(self.post_attention_layernorm(x))


class LearnedBias(LM):
    def __init__(self):
        super().__init__(BiasedBlock(Biased))
        self.table = self.create_parameter([32])

    def body(self, x):
        steps = distances(x[..., 0])
        return self.layers[0](x, self.table.gather(steps.flatten()).reshape(steps.shape))


@pytest.mark.parametrize("sequence", [False, True], ids=["tensor", "sequence"])
def test_a_learned_bias_beside_frozen_hidden_states(sequence):
    model = LearnedBias()
    for name, parameter in model.named_parameters():
        parameter.trainable = name == "table" or "proj" in name
    assert_same_step(split(model, sequence_parallel=sequence))


class BiasOfEachRow(LM):
    def body(self, x):
        return self.layers[0](x, (x[..., :1] * x[..., 1][:, None]).detach())


def test_a_batch_of_as_many_rows_as_heads():
    pair = split(BiasOfEachRow(BiasedBlock(Biased)))
    assert_same_step(pair, lambda model: loss_of(model, HEADS))


class NormalisedQueries(Biased, unusual.WeightlessQueryNorm):
    pass


class TakesPadding(LM):
    def forward(self, ids, is_padding):
        x = self.embed_tokens(ids)
        x = self.layers[0](x, (1 - is_padding).astype(x.dtype).log()[..., None])
        return next_token_loss(self.lm_head(x), ids)


def test_made_up_inputs_that_give_nan_verify_nothing():
    model, _ = split(TakesPadding(BiasedBlock(NormalisedQueries)))
    with pytest.raises(ValueError, match=r"layers\.0\.self_attn.*example"):
        model(ids(), paddle.zeros_like(ids()))


class PenalisedMLP(MLP):
    def norm(self):
        return self.up_proj.weight.square().sum()


class WithMethods(LM):
    def norms(self):
        return sum(block.mlp.down_proj.weight.square().sum() for block in self.layers)

    def freeze(self):
        self.embed_tokens.weight.stop_gradient = True
        self.layers[0].mlp.gate_proj.weight.trainable = False

    def groups(self):
        return [{"params": [self.lm_head.weight]}]


def test_a_models_methods_work_on_dense_weights(group, monkeypatch):
    model, twin = pair = split(WithMethods(Block(mlp=PenalisedMLP)))
    model.freeze()
    twin.freeze()
    assert [[x.stop_gradient for x in each.parameters()].count(True) for each in pair] == [2, 2]
    assert_same_step(pair, lambda each: loss_of(each) + each.norms() + each.layers[0].mlp.norm())
    assert model.groups()[0]["params"][0] is model.lm_head.weight
    monkeypatch.setattr(roll_call, "SECONDS", 0.1)
    if group.rank == 0:
        with pytest.raises(RuntimeError, match="must call norms"):
            model.norms()


@pytest.mark.parametrize("name", ["layers.0", "layers.1.mlp"])
def test_a_hook_sees_whole_tokens_also_on_one_rank(name, group):
    def with_features(model):
        layer, seen = dict(model.named_sublayers())[name], []
        hook = layer.register_forward_post_hook(lambda _, inputs, y: seen.extend([inputs[0], y]))
        loss = loss_of(model, 2, 8) + sum(x.square().mean() for x in seen)
        hook.remove()
        return loss

    pair = split(LM(), sequence_parallel=True)
    assert_same_step(pair, with_features)
    if group.rank == 0:
        dict(pair[0].named_sublayers())[name].register_forward_pre_hook(lambda *_: None)
    assert_same_step(pair)


class TakesFeatures(LM):
    def forward(self, features):
        return self.body(features).square().mean()


def test_a_later_hook_does_not_see_the_verification_of_the_first_call():
    model, _ = split(TakesFeatures(Block()))
    seen = []
    model.layers[0].register_forward_post_hook(lambda *_: seen.append(1))
    model(paddle.rand([2, 7, HIDDEN]))
    assert seen == [1]


class DropsBlocks(LM):
    def body(self, x):
        for block in self.layers:
            x = x if self.training and random.random() < 0.2 else block(x)
        return x


def test_a_model_that_skips_its_last_block_at_random():
    random.seed(0)  # verification then runs both blocks
    pair = split(DropsBlocks(), sequence_parallel=True)
    assert_same_step(pair, lambda model: random.seed(15) or loss_of(model))


class Balanced(MLP):
    def __init__(self):
        super().__init__()
        self.balance = self.create_parameter([3])
        self.balance.trainable = False

    def forward(self, x):
        y = super().forward(x) * (1 + self.balance[0])
        self.balance.add_(paddle.full([3], 0.01, self.balance.dtype))
        return y


def test_a_frozen_parameter_that_forward_updates():
    pair = split(LM(Block(mlp=Balanced)))
    assert {row.step for row in tp.plan.report(pair[0]).rows} == {1}
    assert_same_step(pair)
    np.testing.assert_allclose(*(x.layers[0].mlp.balance.numpy() for x in pair), 1e-6)


def test_a_linear_that_is_wrapped_after_the_split_is_refused():
    model, _ = split(LM(Block()))
    attention = model.layers[0].self_attn
    attention.q_proj = nn.Sequential(attention.q_proj)
    with pytest.raises(RuntimeError, match="q_proj was replaced"):
        loss_of(model)


class Scorer(nn.Layer):
    def __init__(self, vocab):
        super().__init__()
        self.embed_tokens, self.layers = nn.Embedding(vocab, HIDDEN), nn.LayerList([Block()])
        self.lm_head = unusual.linear(HIDDEN, vocab)

    def hidden(self, ids):
        return self.layers[0](self.embed_tokens(ids))

    def forward(self, ids):
        return self.lm_head(self.hidden(ids))


def test_distillation_between_vocabularies_that_are_padded_differently():
    (student, twin), (teacher, dense_teacher) = split(Scorer(32)), split(Scorer(40))

    def divergence(model):
        if model is student:
            heads = [
                x for each in (student, teacher) for x in (each.hidden(ids()), each.lm_head.weight)
            ]
            return tp.linear_distillation(*heads, vocab_size=VOCAB)
        q, p = (F.log_softmax(each(ids())[..., :VOCAB]) for each in (twin, dense_teacher))
        return (p.detach().exp() * (p.detach() - q)).sum(-1).mean()

    assert_same_step((student, twin), divergence)
