"""Usual and unusual parts of small language models, which know nothing of paddle_tp.

The usual ones also run in bfloat16, for which a CPU has few kernels: they compute in float32
between their linears. Sizes differ, so that no axis can pass for another.
"""

from functools import partial
from types import SimpleNamespace

import paddle
import paddle.nn.functional as F
from paddle import nn

from support.plain_models import VOCAB, next_token_loss, randomised

HIDDEN, HEADS, HEAD, INNER = 18, 6, 4, 14
WIDTH = HEADS * HEAD


def wide(x):
    return x.astype("float32") if x.dtype == paddle.bfloat16 else x


def like(y, x):
    return y if y.dtype == x.dtype else y.astype(x.dtype)


def plus(x, y):
    return like(wide(x) + wide(y), x)


def normalised(x):
    return x * paddle.rsqrt(x.square().mean(-1, keepdim=True) + 1e-3)


def positions(x):
    return paddle.arange(x.shape[1]).astype(x.dtype)


def distances(scores):
    """[queries, keys]: how far back each key lies."""
    steps = paddle.arange(scores.shape[-1])
    return (steps[:, None] - steps[None]).clip(min=0)


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias_attr=False)


def by_head(x):
    return wide(x).reshape([0, 0, -1, HEAD])


def causal_scores(q, k):
    """[batch, time, heads, size] each -> [batch, heads, time, time]."""
    scores = paddle.matmul(q.transpose([0, 2, 1, 3]), k.transpose([0, 2, 3, 1])) / HEAD**0.5
    return scores + paddle.full_like(scores, -1e4).triu(1)


def mixed(weights, v):
    return paddle.matmul(weights, v.transpose([0, 2, 1, 3])).transpose([0, 2, 1, 3])


def attend(q, k, v):
    k, v = (each.repeat_interleave(q.shape[2] // k.shape[2], 2) for each in (k, v))
    return mixed(F.softmax(causal_scores(q, k)), v).flatten(2)


class Norm(nn.Layer):
    def __init__(self, size=HIDDEN):
        super().__init__()
        self.weight = self.create_parameter([size])

    def forward(self, x):
        return like(normalised(wide(x)) * (1 + wide(self.weight)), x)


# Attention


class Attention(nn.Layer):
    """Each variant replaces one of its steps."""

    def __init__(self, key_values=2):
        super().__init__()
        self.num_heads, self.num_key_value_heads, self.head_dim = HEADS, key_values, HEAD
        self.num_key_value_groups = HEADS // key_values
        self.q_proj = nn.Linear(HIDDEN, WIDTH)
        self.k_proj, self.v_proj = (linear(HIDDEN, key_values * HEAD) for _ in range(2))
        self.o_proj = nn.Linear(WIDTH, HIDDEN)

    def queries(self, x):
        return by_head(self.q_proj(x))

    def weights(self, scores):
        return F.softmax(scores)

    def result(self, heads, x):
        return heads.flatten(2)

    def forward(self, x):
        q, k, v = self.queries(x), by_head(self.k_proj(x)), by_head(self.v_proj(x))
        k, v = (each.repeat_interleave(self.num_key_value_groups, 2) for each in (k, v))
        heads = mixed(self.weights(causal_scores(q, k)), v)
        return self.o_proj(like(self.result(heads, x), x))


class ScaleFromHeadCount(Attention):
    def queries(self, x):
        return super().queries(x) * (x.shape[-1] // self.num_heads) ** -0.5


class OtherCountName(nn.Layer):
    def __init__(self):
        super().__init__()
        self.heads, self.head_dim = HEADS, HEAD
        self.q_proj, self.k_proj, self.v_proj = (linear(HIDDEN, WIDTH) for _ in range(3))
        self.o_proj = linear(WIDTH, HIDDEN)

    def count(self):
        return self.heads

    def forward(self, x):
        shape = [*x.shape[:2], self.count(), -1]
        q, k, v = (each(x).reshape(shape) for each in (self.q_proj, self.k_proj, self.v_proj))
        return self.o_proj(attend(q, k, v))


class CountInConfig(OtherCountName):
    def __init__(self):
        super().__init__()
        self.config = SimpleNamespace(num_attention_heads=HEADS)

    def count(self):
        return self.config.num_attention_heads


class CountInCode(OtherCountName):
    def count(self):
        return HEADS


class SlopesFromHeadCount(Attention):
    def slopes(self):
        return paddle.to_tensor([2 ** (-4 * i / self.num_heads) for i in range(self.num_heads)])

    def weights(self, scores):
        slopes = like(self.slopes(), scores).reshape([-1, 1, 1])
        return F.softmax(scores - slopes * like(distances(scores), scores))


class SlopesInABuffer(SlopesFromHeadCount):
    def __init__(self):
        super().__init__()
        self.register_buffer("alibi", super().slopes().reshape([1, HEADS, 1, 1]))

    def slopes(self):
        return self.alibi


class SlopesInAList(SlopesFromHeadCount):
    def __init__(self):
        super().__init__()
        self.alibi = super().slopes().tolist()

    def slopes(self):
        return paddle.to_tensor(self.alibi[: self.num_heads])


class Sinks(Attention):
    def __init__(self):
        super().__init__()
        self.sinks = self.create_parameter([HEADS])

    def weights(self, scores):
        sinks = self.sinks.reshape([1, -1, 1, 1]).expand([*scores.shape[:3], 1])
        return F.softmax(paddle.concat([scores, sinks], -1))[..., :-1]


class WeightlessQueryNorm(Attention):
    def queries(self, x):
        return by_head(normalised(self.q_proj(x)))


class WeightedQueryNorm(Attention):
    def __init__(self):
        super().__init__()
        self.q_norm = Norm(WIDTH)

    def queries(self, x):
        return by_head(self.q_norm(self.q_proj(x)))


class NormOfEachHead(Attention):
    def __init__(self):
        super().__init__()
        self.q_norm, self.temperature = Norm(HEAD), self.create_parameter([HEADS, 1])

    def queries(self, x):
        return self.q_norm(super().queries(x)) * self.temperature.exp()


class Gated(Attention):
    def __init__(self):
        super().__init__()
        self.g_proj = linear(HIDDEN, WIDTH)

    def result(self, heads, x):
        return heads.flatten(2) * F.sigmoid(self.g_proj(x))


class GatedByHead(Attention):
    def __init__(self):
        super().__init__()
        self.g_proj = linear(HIDDEN, HEADS)

    def result(self, heads, x):
        return (heads * F.sigmoid(self.g_proj(x))[..., None]).flatten(2)


class GateBesideEachQuery(Attention):
    def __init__(self):
        super().__init__()
        self.q_proj = linear(HIDDEN, 2 * WIDTH)

    def forward(self, x):
        q, gate = self.q_proj(x).reshape([0, 0, -1, 2 * HEAD]).chunk(2, -1)
        y = attend(q, by_head(self.k_proj(x)), by_head(self.v_proj(x)))
        return self.o_proj(y * F.sigmoid(gate.flatten(2)))


class TalkingHeads(Attention):
    def __init__(self):
        super().__init__()
        self.talk = self.create_parameter([HEADS, HEADS])

    def weights(self, scores):
        return (F.softmax(scores).transpose([0, 2, 3, 1]) @ self.talk).transpose([0, 3, 1, 2])


class MeanOfHeads(Attention):
    def result(self, heads, x):
        return (heads - heads.mean(2, keepdim=True)).flatten(2)


class HeadsLast(Attention):
    def queries(self, x):
        return self.q_proj(x).reshape([0, 0, HEAD, -1]).transpose([0, 1, 3, 2])


class KeepsItsSharpness(Attention):
    def weights(self, scores):
        weights = F.softmax(scores)
        self.aux = 5 * weights.square().mean()
        return weights


class CallsNoLinear(Attention):
    def queries(self, x):
        return by_head(F.linear(x, self.q_proj.weight, self.q_proj.bias))


class BehindAZeroedOutput(WeightlessQueryNorm):
    zeroed = ("o_proj.weight",)


class Packed(nn.Layer):
    """[Q | K | V]."""

    def __init__(self):
        super().__init__()
        self.n_head, self.n_kv_heads = HEADS, 2
        self.to_qkv, self.to_out = nn.Linear(HIDDEN, WIDTH + 4 * HEAD), nn.Linear(WIDTH, HIDDEN)

    def forward(self, x):
        counts = [self.n_head, self.n_kv_heads, self.n_kv_heads]
        return self.to_out(attend(*by_head(self.to_qkv(x)).split(counts, 2)))


class PackedByGroup(Packed):
    def forward(self, x):
        groups = self.to_qkv(x).reshape([0, 0, self.n_kv_heads, -1, HEAD])
        parts = groups[:, :, :, :-2].flatten(2, 3), groups[:, :, :, -2], groups[:, :, :, -1]
        return self.to_out(attend(*parts))


class Latent(nn.Layer):
    """DeepSeek's: 4 features of each key are its head's own, and 2 are common to all."""

    def __init__(self):
        super().__init__()
        self.num_heads = HEADS
        self.q_a_proj, self.q_a_layernorm = linear(HIDDEN, 9), Norm(9)
        self.q_b_proj = linear(9, HEADS * (4 + 2))
        self.kv_a_proj_with_mqa, self.kv_a_layernorm = linear(HIDDEN, 8 + 2), Norm(8)
        self.kv_b_proj, self.o_proj = linear(8, HEADS * (4 + 7)), linear(HEADS * 7, HIDDEN)

    def forward(self, x):
        shape = [0, 0, self.num_heads, -1]
        q = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x))).reshape(shape)
        latent, common = self.kv_a_proj_with_mqa(x).split([8, 2], -1)
        k, v = self.kv_b_proj(self.kv_a_layernorm(latent)).reshape(shape).split([4, 7], -1)
        k = paddle.concat([k, common[:, :, None].expand([-1, -1, self.num_heads, -1])], -1)
        return self.o_proj(attend(q, k, v))


class Cross(nn.Layer):
    def __init__(self):
        super().__init__()
        self.n_heads = HEADS
        self.wq, self.wk, self.wv = (linear(HIDDEN, WIDTH) for _ in range(3))
        self.wo = linear(WIDTH, HIDDEN)

    def forward(self, x, memory):
        q, k, v = (
            each.reshape([0, 0, self.n_heads, HEAD])
            for each in (self.wq(x), self.wk(memory), self.wv(memory))
        )
        weights = F.softmax(q.transpose([0, 2, 1, 3]) @ k.transpose([0, 2, 3, 1]))
        return self.wo(mixed(weights, v).flatten(2))


class RelativeBias(nn.Layer):
    """T5's: the first block looks the bias up, and hands it to the others."""

    def __init__(self, first):
        super().__init__()
        self.n_heads, self.inner_dim = HEADS, WIDTH
        self.q, self.k, self.v = (linear(HIDDEN, WIDTH) for _ in range(3))
        self.o = linear(WIDTH, HIDDEN)
        self.relative_attention_bias = nn.Embedding(5, HEADS) if first else None

    def forward(self, x, bias):
        q, k, v = (each(x).reshape([0, 0, self.n_heads, HEAD]) for each in (self.q, self.k, self.v))
        scores = causal_scores(q, k)
        if bias is None:
            bias = self.relative_attention_bias(distances(scores).clip(max=4)).transpose([2, 0, 1])
        return self.o(mixed(F.softmax(scores + bias), v).reshape([0, 0, self.inner_dim])), bias


# MLPs


class MLP(nn.Layer):
    def __init__(self, inner=INNER):
        super().__init__()
        self.gate_proj, self.up_proj = linear(HIDDEN, inner), nn.Linear(HIDDEN, inner)
        self.down_proj = nn.Linear(inner, HIDDEN)

    def inner(self, features, x):
        return features

    def forward(self, x):
        features = F.silu(wide(self.gate_proj(x))) * wide(self.up_proj(x))
        return self.down_proj(like(self.inner(features, x), x))


class Numbered(nn.Layer):
    def __init__(self):
        super().__init__()
        self.w1, self.w2, self.w3 = linear(HIDDEN, 10), linear(10, HIDDEN), linear(HIDDEN, 10)

    def forward(self, x):
        return self.w2(F.silu(self.w1(x)) * self.w3(x))


def sequential():
    return nn.Sequential(nn.Linear(HIDDEN, INNER), nn.GELU(), nn.Linear(INNER, HIDDEN))


class Interleaved(nn.Layer):
    def __init__(self):
        super().__init__()
        self.gate_up_proj, self.down_proj = nn.Linear(HIDDEN, 2 * INNER), linear(INNER, HIDDEN)

    def forward(self, x):
        both = self.gate_up_proj(x)
        return self.down_proj(F.silu(both[..., ::2]) * both[..., 1::2])


class CutAtAConstant(Interleaved):
    def forward(self, x):
        both = self.gate_up_proj(x)
        return self.down_proj(F.silu(both[..., :INNER]) * both[..., -INNER:])


class WeightlessInnerNorm(MLP):
    def inner(self, features, x):
        return normalised(features)


class WeightedInnerNorm(MLP):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(INNER)

    def inner(self, features, x):
        return self.norm(features)


class GainForEachFeature(MLP):
    def __init__(self):
        super().__init__()
        self.gain = self.create_parameter([INNER])

    def inner(self, features, x):
        return features * (1 + self.gain)


class ScaleFromWidth(MLP):
    def inner(self, features, x):
        return features * 4 * features.shape[-1] ** -0.5


class NormalisesItsWeight(MLP):
    def inner(self, features, x):
        return features * 4 / self.up_proj.weight.square().sum().sqrt()


class WrongOnlyInBackward(MLP):
    def inner(self, features, x):
        mean = features.mean(-1, keepdim=True)
        return features + 3 * (mean - mean.detach())


class NormOnlyInEvaluation(MLP):
    def inner(self, features, x):
        return features if self.training else normalised(features)


class LossOnlyInTraining(MLP):
    def inner(self, features, x):
        self.aux = features.square().mean() if self.training else None
        return features


class KeepsARoutersLoss(MLP):
    def __init__(self):
        super().__init__()
        self.router = linear(HIDDEN, 3)

    def inner(self, features, x):
        shares = F.softmax(self.router(x))
        self.aux = 3 * shares.mean([0, 1]).square().sum()
        return features * shares[..., :1]


class BehindAZeroedGain(MLP):
    zeroed = ("gain",)

    def __init__(self):
        super().__init__()
        self.gain = self.create_parameter([1])

    def inner(self, features, x):
        return features + self.gain * normalised(features)


class SquashedOutput(MLP):
    def forward(self, x):
        return (super().forward(x) + x).tanh()


# Mixtures of experts


class Mixture(nn.Layer):
    """Each token goes to two experts and a shared one. It keeps a balance loss and a z-loss."""

    def __init__(self, experts):
        super().__init__()
        self.num_experts, self.router = experts, linear(HIDDEN, experts)
        self.shared_expert, self.shared_gate = MLP(22), linear(HIDDEN, 1)

    def forward(self, x):
        tokens = x.reshape([-1, HIDDEN])
        logits = wide(self.router(tokens))
        shares = F.softmax(logits)
        weights, chosen = shares.topk(2)
        load = like(F.one_hot(chosen, self.num_experts), shares).mean([0, 1])
        self.aux = (load * shares.mean(0)).sum() + 0.05 * logits.logsumexp(-1).square().mean()
        y = wide(self.shared_expert(tokens)) * F.sigmoid(wide(self.shared_gate(tokens)))
        for index in range(self.num_experts):
            rows, places = (chosen == index).nonzero().unbind(1)
            if rows.shape[0]:
                own = wide(self.expert(index, like(wide(tokens).gather(rows), x)))
                y = y.index_add(rows, 0, own * weights.flatten().gather(2 * rows + places)[:, None])
        return like(y, x).reshape(x.shape)


class ListedExperts(Mixture):
    def __init__(self, experts=5):
        super().__init__(experts)
        self.experts = nn.LayerList([MLP(10) for _ in range(experts)])

    def expert(self, index, x):
        return self.experts[index](x)


class StackedExperts(Mixture):
    def __init__(self, experts=5):
        super().__init__(experts)
        self.gate_up = self.create_parameter([experts, HIDDEN, 20])
        self.gate_up_bias = self.create_parameter([experts, 20])
        self.down = self.create_parameter([experts, 10, HIDDEN])
        self.down_bias = self.create_parameter([experts, HIDDEN])

    def expert(self, index, x):
        gate, up = (x @ self.gate_up[index] + self.gate_up_bias[index]).chunk(2, -1)
        return (F.silu(gate) * up) @ self.down[index] + self.down_bias[index]


class NormalisedExperts(ListedExperts):
    """A sum over the ranks cannot wait for the layer's end."""

    def expert(self, index, x):
        return normalised(self.experts[index](x))


# Blocks


class Block(nn.Layer):
    def __init__(self, attention=Attention, mlp=MLP):
        super().__init__()
        self.input_layernorm, self.self_attn = Norm(), attention()
        self.post_attention_layernorm, self.mlp = Norm(), mlp()

    def between(self, x):
        return x

    def forward(self, x):
        x = self.between(plus(x, self.self_attn(self.input_layernorm(x))))
        return plus(x, self.mlp(self.post_attention_layernorm(x)))


class AddsPositions(Block):
    def between(self, x):
        return x + positions(x).sin()[:, None]


class ShiftsTokens(Block):
    def between(self, x):
        return x + 0.5 * paddle.concat([paddle.zeros_like(x[:, :1]), x], 1)[:, :-1]


class KeepsABalanceLoss(Block):
    def __init__(self, *parts):
        super().__init__(*parts)
        self.router = linear(HIDDEN, 3)

    def between(self, x):
        self.aux = 3 * F.softmax(self.router(x)).mean([0, 1]).square().sum()
        return x


class SubtractsTheMeanToken(Block):
    def between(self, x):
        return x - x.mean(1, keepdim=True)


class ScalesByLength(Block):
    def between(self, x):
        return x * (1 + 1 / x.shape[1])


class Convolves(Block):
    def __init__(self, *parts):
        super().__init__(*parts)
        self.conv = nn.Conv1D(HIDDEN, HIDDEN, 3, padding=1, groups=HIDDEN, data_format="NLC")

    def between(self, x):
        return x + self.conv(x)


class KeepsARunningMean(Block):
    """Only its buffer shows which tokens it saw, until it is evaluated."""

    def __init__(self, *parts):
        super().__init__(*parts)
        self.register_buffer("mean", paddle.zeros([HIDDEN]))

    def between(self, x):
        if self.training:
            self.mean.set_value(0.5 * self.mean + 0.5 * x.detach().mean([0, 1]))
        return x if self.training else x - self.mean


class Parallel(Block):
    def forward(self, x):
        y = self.input_layernorm(x)
        return self.post_attention_layernorm(x + self.self_attn(y) + self.mlp(y))


class MLPInTheBlock(nn.Layer):
    def __init__(self):
        super().__init__()
        self.norm1, self.attn, self.norm2 = nn.LayerNorm(HIDDEN), Attention(), nn.LayerNorm(HIDDEN)
        self.linear1, self.linear2 = nn.Linear(HIDDEN, INNER), nn.Linear(INNER, HIDDEN)

    def forward(self, x):
        x = self.norm1(x + self.attn(x))
        return self.norm2(x + self.linear2(F.gelu(self.linear1(x))))


class AllInTheBlock(nn.Layer):
    def __init__(self):
        super().__init__()
        self.num_heads, self.norm1, self.norm2 = HEADS, Norm(), Norm()
        self.query, self.key, self.value = (linear(HIDDEN, WIDTH) for _ in range(3))
        self.dense = nn.Linear(WIDTH, HIDDEN)
        self.fc1, self.fc2 = nn.Linear(HIDDEN, INNER), nn.Linear(INNER, HIDDEN)

    def forward(self, x):
        y, shape = self.norm1(x), [0, 0, self.num_heads, HEAD]
        q, k, v = (each(y).reshape(shape) for each in (self.query, self.key, self.value))
        x = x + self.dense(attend(q, k, v))
        return x + self.fc2(F.gelu(self.fc1(self.norm2(x))))


def paddles_own_block():
    return nn.TransformerEncoderLayer(HIDDEN, HEADS, INNER, dropout=0.0, activation="gelu")


class CrossBlock(Block):
    def __init__(self):
        super().__init__()
        self.cross_norm, self.cross_attn = Norm(), Cross()

    def forward(self, x, memory):
        return super().forward(x + self.cross_attn(self.cross_norm(x), memory))


class RelativeBlock(Block):
    def __init__(self, first):
        super().__init__(lambda: RelativeBias(first))

    def forward(self, x, bias):
        y, bias = self.self_attn(self.input_layernorm(x), bias)
        return x + y + self.mlp(self.post_attention_layernorm(x + y)), bias


class GatedBlock(Block):
    def forward(self, x, gate):
        return x + gate * (super().forward(x) - x)


# Models


class TiedHead(nn.Layer):
    def __init__(self, weight):
        super().__init__()
        self.weight, self.bias = weight, self.create_parameter([VOCAB])

    def forward(self, x):
        return paddle.matmul(x, self.weight, transpose_y=True) + self.bias


class LM(nn.Layer):
    """Its loss includes whatever its layers keep as `aux`."""

    def __init__(self, *blocks, tied=False):
        super().__init__()
        self.embed_tokens = nn.Embedding(VOCAB, HIDDEN)
        self.layers, self.norm = nn.LayerList(blocks or [Block(), Block()]), Norm()
        self.lm_head = TiedHead(self.embed_tokens.weight) if tied else linear(HIDDEN, VOCAB)

    def body(self, x):
        for block in self.layers:
            x = block(x)
        return x

    def penalty(self):
        kept = (getattr(layer, "aux", None) for layer in self.sublayers(include_self=True))
        return sum(loss for loss in kept if loss is not None)

    def forward(self, ids, labels=None):
        logits = wide(self.lm_head(self.norm(self.body(self.embed_tokens(ids)))))
        return logits if labels is None else next_token_loss(logits, labels) + self.penalty()


class PenalisesAllParameters(LM):
    def penalty(self):
        return 0.02 * sum(p.square().sum() for p in self.parameters())


class PenalisesOneWeight(LM):
    def penalty(self):
        return self.layers[0].mlp.up_proj.weight.square().mean()


class AddsTheEmbeddingBetweenBlocks(LM):
    def body(self, x):
        first = x.tanh()
        for block in self.layers:
            x = block(x) + first
        return x


class AddsASummaryBetweenBlocks(LM):
    """The summary has no time axis, so it fits a slice of the tokens too."""

    def body(self, x):
        summary = x.mean(1, keepdim=True)
        for block in self.layers:
            x = block(x) + summary
        return x


class MixesTokensBetweenBlocks(LM):
    def body(self, x):
        for block in self.layers:
            x = block(x).flip(1)
        return x


class PenalisesHiddenStates(LM):
    def body(self, x):
        states = []
        for block in self.layers:
            states.append(x := block(x))
        self.aux = 0.1 * sum(each.square().mean() for each in states)
        return x


class AveragesItsBlocks(LM):
    def body(self, x):
        states = [x]
        for block in self.layers:
            states.append(block(states[-1]))
        return sum(states) / len(states)


class RunsItsBlocksTwice(LM):
    def body(self, x):
        return super().body(super().body(x))


class RunsItsBlocksBackwards(LM):
    def body(self, x):
        for block in reversed(list(self.layers)):
            x = block(x)
        return x


class HandsEachTokenAGate(LM):
    def __init__(self):
        super().__init__(GatedBlock(), GatedBlock())

    def body(self, x):
        gate = F.sigmoid(x[..., :1])
        for block in self.layers:
            x = block(x, gate)
        return x


class EncoderDecoder(LM):
    def __init__(self):
        super().__init__(CrossBlock(), CrossBlock())
        self.encoder = nn.LayerList([Block()])

    def body(self, x):
        memory = self.encoder[0](paddle.concat([x.flip(1), x[:, :2]], 1))
        for block in self.layers:
            x = block(x, memory)
        return x


class HandsOnABias(LM):
    def __init__(self):
        super().__init__(RelativeBlock(first=True), RelativeBlock(first=False))

    def body(self, x):
        bias = None
        for block in self.layers:
            x, bias = block(x, bias)
        return x


def sharing_an_mlp():
    model = LM()
    model.layers[1].mlp = model.layers[0].mlp
    return model


def tying_two_linears():
    model = LM(Block())
    model.layers[0].self_attn.v_proj.weight = model.layers[0].self_attn.k_proj.weight
    return model


def holding_weights_in_closures():
    model = LM()
    table, block = model.embed_tokens.weight, model.layers[0]
    gain = block.input_layernorm.weight
    del model.lm_head
    model.lm_head = partial(paddle.matmul, y=table, transpose_y=True)
    block.between = partial(paddle.multiply, y=gain)
    return model


def alike_but_for_a_flag():
    """Layers of one class and shape, of which only the last must not be split by features."""
    model = LM(Block(Attention, Switched), Block(Attention, Switched))
    model.layers[1].mlp.normalises = True
    return model


class Switched(MLP):
    normalises = False

    def inner(self, features, x):
        return normalised(features) if self.normalises else features


def initialised(model):
    """With random weights, but for those that a layer names as `zeroed`."""
    for layer in randomised(model).sublayers():
        for name, parameter in layer.named_parameters():
            if name in getattr(layer, "zeroed", ()):
                parameter.set_value(paddle.zeros_like(parameter))
    return model


# Layers that the usual plan can name, and that a split by heads or features may get wrong.
ATTENTIONS = [
    ScaleFromHeadCount,
    OtherCountName,
    CountInConfig,
    CountInCode,
    SlopesFromHeadCount,
    SlopesInABuffer,
    SlopesInAList,
    Sinks,
    WeightlessQueryNorm,
    WeightedQueryNorm,
    Gated,
    TalkingHeads,
    MeanOfHeads,
    HeadsLast,
    KeepsItsSharpness,
    CallsNoLinear,
    BehindAZeroedOutput,
]
MLPS = [
    Interleaved,
    CutAtAConstant,
    WeightlessInnerNorm,
    WeightedInnerNorm,
    ScaleFromWidth,
    NormalisesItsWeight,
    WrongOnlyInBackward,
    NormOnlyInEvaluation,
    LossOnlyInTraining,
    KeepsARoutersLoss,
    BehindAZeroedGain,
    SquashedOutput,
]
# Blocks and models that a split of the tokens may get wrong.
BLOCKS = [
    AddsPositions,
    ShiftsTokens,
    KeepsABalanceLoss,
    SubtractsTheMeanToken,
    ScalesByLength,
    Convolves,
    KeepsARunningMean,
]
MODELS = [
    AddsTheEmbeddingBetweenBlocks,
    AddsASummaryBetweenBlocks,
    MixesTokensBetweenBlocks,
    PenalisesHiddenStates,
    AveragesItsBlocks,
    RunsItsBlocksTwice,
    RunsItsBlocksBackwards,
]
