"""Llama, Qwen2 and Qwen3 in plain Paddle under the names of `transformers`, and as a pipeline."""

import json
from types import SimpleNamespace

import paddle
import paddle.nn.functional as F
from paddle import nn
from paddle.distributed.fleet.meta_parallel import LayerDesc

import paddle_tp as tp
from support.plain_models import TiedHead, next_token_loss


def plain_linear(inputs, outputs, bias=False, block=1, rows=False):
    return nn.Linear(inputs, outputs, bias_attr=None if bias else False)


def parallel_linear(inputs, outputs, bias=False, block=1, rows=False):
    kind = tp.nn.RowParallelLinear if rows else tp.nn.ColumnParallelLinear
    ends = {"input_is_parallel": True} if rows else {"gather_output": False}
    return kind(inputs, outputs, has_bias=bias, block_size=block, **ends)


class Norm(nn.Layer):
    def __init__(self, size, epsilon):
        super().__init__()
        self.weight = self.create_parameter([size], default_initializer=nn.initializer.Constant(1))
        self.epsilon = epsilon

    def forward(self, x):
        return x * paddle.rsqrt(x.square().mean(-1, keepdim=True) + self.epsilon) * self.weight


class Attention(nn.Layer):
    def __init__(self, c, linear):
        super().__init__()
        self.head_dim = size = getattr(c, "head_dim", c.hidden_size // c.num_attention_heads)
        self.theta = c.rope_parameters["rope_theta"]
        queries, keys = size * c.num_attention_heads, size * c.num_key_value_heads
        group, bias = queries // c.num_key_value_heads, c.model_type == "qwen2"
        self.q_proj = linear(c.hidden_size, queries, bias, group)
        self.k_proj, self.v_proj = (linear(c.hidden_size, keys, bias, size) for _ in range(2))
        self.o_proj = linear(queries, c.hidden_size, block=group, rows=True)
        self.q_norm, self.k_norm = (
            Norm(size, c.rms_norm_eps) if c.model_type == "qwen3" else nn.Identity() for _ in "qk"
        )

    def forward(self, x):
        (batch, time, _), size = x.shape, self.head_dim
        q, k, v = (
            each(x).reshape([batch, time, -1, size]).transpose([0, 2, 1, 3])
            for each in (self.q_proj, self.k_proj, self.v_proj)
        )
        speeds = self.theta ** (paddle.arange(0, size, 2, "float32") / -size)
        angles = (paddle.arange(time, dtype="float32")[:, None] * speeds).tile([1, 2])
        q, k = (
            y * angles.cos()
            + paddle.concat([-y.chunk(2, -1)[1], y.chunk(2, -1)[0]], -1) * angles.sin()
            for y in (self.q_norm(q), self.k_norm(k))
        )
        k, v = (y.repeat_interleave(q.shape[1] // y.shape[1], 1) for y in (k, v))
        scores = q @ k.transpose([0, 1, 3, 2]) / size**0.5 + paddle.full([time, time], -1e9).triu(1)
        return self.o_proj((F.softmax(scores) @ v).transpose([0, 2, 1, 3]).flatten(2))


class MLP(nn.Layer):
    def __init__(self, c, linear):
        super().__init__()
        self.gate_proj, self.up_proj = (linear(c.hidden_size, c.intermediate_size) for _ in "gu")
        self.down_proj = linear(c.intermediate_size, c.hidden_size, rows=True)

    def forward(self, x):
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Layer):
    def __init__(self, c, linear=plain_linear):
        super().__init__()
        self.input_layernorm = Norm(c.hidden_size, c.rms_norm_eps)
        self.self_attn = Attention(c, linear)
        self.post_attention_layernorm = Norm(c.hidden_size, c.rms_norm_eps)
        self.mlp = MLP(c, linear)

    def forward(self, x):
        x = x + self.self_attn(self.input_layernorm(x))
        return x + self.mlp(self.post_attention_layernorm(x))


class Decoder(nn.Layer):
    def __init__(self, folder):
        super().__init__()
        self.config = json.loads((folder / "config.json").read_text())
        c, self.model = SimpleNamespace(**self.config), nn.Layer()
        self.model.embed_tokens = table = nn.Embedding(c.vocab_size, c.hidden_size)
        self.model.layers = nn.LayerList([Block(c) for _ in range(c.num_hidden_layers)])
        self.model.norm = Norm(c.hidden_size, c.rms_norm_eps)
        tied = c.tie_word_embeddings
        self.lm_head = TiedHead(table.weight) if tied else plain_linear(c.hidden_size, c.vocab_size)

    def forward(self, ids, labels=None):
        x = self.model.embed_tokens(ids)
        for block in self.model.layers:
            x = block(x)
        logits = self.lm_head(self.model.norm(x))
        return logits if labels is None else next_token_loss(logits, labels)


def pipelined(folder):
    """The `PipelineLM`, and the `rename` that leads to the folder's names."""
    c = SimpleNamespace(**json.loads((folder / "config.json").read_text()))
    blocks = [LayerDesc(Block, c, parallel_linear) for _ in range(c.num_hidden_layers)]
    head = LayerDesc(tp.nn.ParallelLMHead, c.hidden_size, c.vocab_size)
    model = tp.pipeline.PipelineLM(
        LayerDesc(tp.nn.VocabParallelEmbedding, c.vocab_size, c.hidden_size),
        [*blocks, LayerDesc(Norm, c.hidden_size, c.rms_norm_eps)],
        None if c.tie_word_embeddings else head,
    )
    ends = {
        "embedding.weight": "model.embed_tokens.weight",
        f"layers.{len(blocks)}.weight": "model.norm.weight",
        "head.weight": "lm_head.weight",
    }
    return model, lambda name: ends.get(name, f"model.{name}")
