"""Dense models as users write them, which know nothing of paddle_tp, and how to compare two."""

import copy
from dataclasses import dataclass

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn
from paddle.distributed.fleet.utils import recompute

import paddle_tp as tp
from paddle_tp.comm.placement import placement_of

VOCAB, HIDDEN, HEAD, INNER = 29, 12, 4, 13
GPT2_PLAN = {
    "wte": tp.plan.Vocabulary(),
    "h.*.attn": tp.plan.Attention(
        qkv="c_attn", output="c_proj", packing="parts", widths=["split_size"]
    ),
    "h.*.mlp": tp.plan.MLP(inputs=["c_fc"], output="c_proj"),
}


@dataclass(frozen=True)
class Config:
    heads: int = 9
    key_values: int = 3
    packing: str | None = None
    tied: bool = True
    extras: bool = False  # biases, a norm of the queries, LoRA and adapters
    recompute: bool | None = None  # if not None, whether it is reentrant
    blocks: int = 2


class Norm(nn.Layer):
    def __init__(self, size=HIDDEN):
        super().__init__()
        self.weight = self.create_parameter([size])

    def forward(self, x):
        return x * paddle.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * (1 + self.weight)


class LoRA(nn.Layer):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.base = nn.Linear(inputs, outputs)
        self.base.weight.trainable = False
        self.a, self.b = self.create_parameter([inputs, 2]), self.create_parameter([2, outputs])

    def forward(self, x):
        return self.base(x) + 0.5 * x @ self.a @ self.b


def linear(config, inputs, outputs):
    return LoRA(inputs, outputs) if config.extras else nn.Linear(inputs, outputs, bias_attr=False)


def attend(q, k, v):
    """[batch, time, heads, size] each. The queries are the last positions."""
    q, k, v = (x.transpose([0, 2, 1, 3]) for x in (q, k, v))
    new, every = q.shape[2], k.shape[2]
    mask = paddle.full([new, every], -1e4, q.dtype).triu(1 + every - new)
    weights = F.softmax(q @ k.transpose([0, 1, 3, 2]) / HEAD**0.5 + mask)
    return (weights @ v).transpose([0, 2, 1, 3]).flatten(2)


def rotate(x, start):
    angles = paddle.arange(start, start + x.shape[1]).astype(x.dtype).reshape([-1, 1, 1])
    first, second = x.chunk(2, -1)
    return x * angles.cos() + paddle.concat([-second, first], -1) * angles.sin()


class Attention(nn.Layer):
    def __init__(self, config):
        super().__init__()
        self.packing, self.head_dim = config.packing, HEAD
        self.num_heads, self.num_key_value_heads = config.heads, config.key_values
        self.num_key_value_groups = config.heads // config.key_values
        widths = [HEAD * count for count in (config.heads, config.key_values, config.key_values)]
        if config.packing:
            self.qkv_proj = linear(config, HIDDEN, sum(widths))
        else:
            self.q_proj, self.k_proj, self.v_proj = (linear(config, HIDDEN, n) for n in widths)
        self.q_norm = Norm(HEAD) if config.extras else nn.Identity()
        self.o_proj = linear(config, widths[0], HIDDEN)

    def forward(self, x, cache=None):
        batch, time, _ = x.shape
        heads, key_values = self.num_heads, self.num_key_value_heads
        if self.packing == "parts":
            parts = self.qkv_proj(x).split([HEAD * n for n in (heads, key_values, key_values)], -1)
        elif self.packing == "groups":
            groups = self.qkv_proj(x).reshape([batch, time, key_values, -1])
            parts = groups.split([self.num_key_value_groups * HEAD, HEAD, HEAD], -1)
        else:
            parts = self.q_proj(x), self.k_proj(x), self.v_proj(x)
        q, k, v = (part.reshape([batch, time, -1, HEAD]) for part in parts)
        start = cache[0].shape[1] if cache else 0
        q, k = rotate(self.q_norm(q), start), rotate(k, start)
        if cache:
            k, v = paddle.concat([cache[0], k], 1), paddle.concat([cache[1], v], 1)
        if cache is not None:
            cache[:] = k, v
        k, v = (each.repeat_interleave(self.num_key_value_groups, 2) for each in (k, v))
        return self.o_proj(attend(q, k, v))


class MLP(nn.Layer):
    def __init__(self, config):
        super().__init__()
        self.packed = config.packing is not None
        if self.packed:
            self.gate_up_proj = linear(config, HIDDEN, 2 * INNER)
        else:
            self.gate_proj, self.up_proj = (linear(config, HIDDEN, INNER) for _ in range(2))
        self.down_proj = linear(config, INNER, HIDDEN)
        self.bypass = LoRA(HIDDEN, HIDDEN) if config.extras else None

    def forward(self, x):
        if self.packed:
            gate, up = self.gate_up_proj(x).chunk(2, -1)
        else:
            gate, up = self.gate_proj(x), self.up_proj(x)
        y = self.down_proj(F.silu(gate) * up)
        return y if self.bypass is None else (y + self.bypass(x)).tanh()


class Block(nn.Layer):
    def __init__(self, config):
        super().__init__()
        self.input_layernorm, self.self_attn = Norm(), Attention(config)
        self.post_attention_layernorm, self.mlp = Norm(), MLP(config)

    def forward(self, x, cache=None, gain=1.0):
        x = x + gain * self.self_attn(self.input_layernorm(x), cache)
        return x + self.mlp(self.post_attention_layernorm(x))


class TiedHead(nn.Layer):
    def __init__(self, weight):
        super().__init__()
        self.weight = weight

    def forward(self, x):
        return paddle.matmul(x, self.weight, transpose_y=True)


def next_token_loss(logits, labels):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


class Llama(nn.Layer):
    def __init__(self, **settings):
        super().__init__()
        self.config = config = Config(**settings)
        self.embed_tokens = nn.Embedding(VOCAB, HIDDEN, padding_idx=3 if config.extras else None)
        self.layers = nn.LayerList([Block(config) for _ in range(config.blocks)])
        self.norm = Norm()
        self.lm_head = (
            TiedHead(self.embed_tokens.weight) if config.tied else nn.Linear(HIDDEN, VOCAB)
        )
        if config.extras:
            self.gain = self.create_parameter([1])
            self.between = Norm()  # before the first block, and so on whole activations too

    def forward(self, ids, labels=None, caches=None):
        x, extras = self.embed_tokens(ids), self.config.extras
        gain = 1 + self.gain if extras else 1.0
        for block, cache in zip(self.layers, caches or [None] * len(self.layers), strict=True):
            x = self.between(x) if extras else x
            if self.config.recompute is None:
                x = block(x, cache, gain=gain)
            else:
                x = recompute(block, x, None, gain, use_reentrant=self.config.recompute)
        logits = self.lm_head(self.norm(x if caches is None else x[:, -1:]))
        return logits if labels is None else next_token_loss(logits, labels)


class GPT2Attention(nn.Layer):
    def __init__(self, dropout):
        super().__init__()
        self.n_head, self.split_size = 6, 6 * HEAD
        self.c_attn, self.c_proj = nn.Linear(HIDDEN, 18 * HEAD), nn.Linear(6 * HEAD, HIDDEN)
        self.inner_dropout, self.dropout = nn.Dropout(dropout), nn.Dropout(dropout)

    def forward(self, x):
        parts = self.c_attn(x).split([self.split_size] * 3, -1)
        q, k, v = (part.reshape([*x.shape[:2], self.n_head, -1]) for part in parts)
        return self.dropout(self.c_proj(self.inner_dropout(attend(q, k, v))))


class GPT2Block(nn.Layer):
    def __init__(self, dropout):
        super().__init__()
        self.ln_1, self.attn = nn.LayerNorm(HIDDEN), GPT2Attention(dropout)
        self.ln_2 = nn.LayerNorm(HIDDEN)
        self.mlp = nn.Sequential(
            ("c_fc", nn.Linear(HIDDEN, INNER)),
            ("act", nn.GELU()),
            ("c_proj", nn.Linear(INNER, HIDDEN)),
        )

    def forward(self, x):
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class GPT2(nn.Layer):
    """It has no head layer: its forward multiplies by the embedding's weight."""

    def __init__(self, dropout=0.0, blocks=2):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(VOCAB, HIDDEN), nn.Embedding(16, HIDDEN)
        self.h = nn.Sequential(*(GPT2Block(dropout) for _ in range(blocks)))
        self.ln_f = nn.LayerNorm(HIDDEN)

    def forward(self, ids, labels=None):
        x = self.ln_f(self.h(self.wte(ids) + self.wpe(paddle.arange(ids.shape[1]))))
        logits = x @ self.wte.weight.T
        return logits if labels is None else next_token_loss(logits, labels)


def randomised(model):
    rng = np.random.default_rng(0)
    for parameter in model.parameters():
        parameter.set_value(rng.normal(0, 0.3, parameter.shape).astype("float32"))
    return model


def with_twin(model):
    """The model, with random weights, and a float64 copy of it."""
    twin = copy.deepcopy(randomised(model))
    twin.to(dtype="float64")
    return model, twin


def batch(time=7, seed=0):
    return paddle.to_tensor(np.random.default_rng(seed).integers(0, VOCAB, (2, time)))


def dense_gradients(model):
    return {
        name: (placement.join(p.grad) if (placement := placement_of(p)) else p.grad).numpy()
        for name, p in model.named_parameters()
        if p.grad is not None
    }


def gradient_norm(model):
    return sum(np.square(g, dtype=float).sum() for g in dense_gradients(model).values()) ** 0.5


def assert_same_gradients(model, twin):
    actual, expected = dense_gradients(model), dense_gradients(twin)
    assert list(actual) == list(expected)
    largest = max(np.abs(gradient).max() for gradient in expected.values())
    for name, gradient in expected.items():
        np.testing.assert_allclose(actual[name], gradient, 1e-4, 1e-5 * largest, err_msg=name)


def assert_same_step(model, twin, time=7, loss_of=lambda model, ids: model(ids, ids)):
    losses = [loss_of(each, batch(time)) for each in (model, twin)]
    for loss in losses:
        loss.backward()
    np.testing.assert_allclose(*map(float, losses), rtol=1e-5)
    assert_same_gradients(model, twin)


def assert_trains_alike(model, twin, loss_of=lambda model, ids: model(ids, ids)):
    """Five steps, at lengths that the ranks do not all divide."""
    histories = []
    for each in (model, twin):
        optimizer, history = paddle.optimizer.SGD(0.1, parameters=each.parameters()), []
        for step, time in enumerate((7, 2, 12, 5, 7)):
            loss = loss_of(each, batch(time, step))
            loss.backward()
            ours = each is model
            norm = tp.nn.clip_grad_norm_(each.parameters(), None) if ours else gradient_norm(each)
            history.append((float(loss), float(norm)))
            optimizer.step()
            optimizer.clear_grad()
        histories.append(history)
    np.testing.assert_allclose(*histories, rtol=1e-4)


def greedy(model, ids, cached=False):
    caches, new = [[] for _ in model.layers] if cached else None, ids
    with paddle.no_grad():
        for _ in range(4):
            logits = model(new, caches=caches) if cached else model(ids)
            new = logits[:, -1:].argmax(-1)
            ids = paddle.concat([ids, new], 1)
    return ids.tolist()
