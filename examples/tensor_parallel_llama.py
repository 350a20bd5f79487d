"""A plain-Paddle Llama, made tensor- and sequence-parallel by one line.

    python -m paddle.distributed.launch --nproc_per_node 2 examples/tensor_parallel_llama.py

It learns to count, with the losses of the dense model. On CPUs, launch it with the settings in
docs/distributed.md.
"""

import paddle
import paddle.nn.functional as F
from paddle import Tensor, nn

import paddle_tp as tp

VOCAB, HIDDEN, INNER, HEADS, KEY_VALUE_HEADS, HEAD_DIM = 101, 72, 190, 9, 3, 8


class RMSNorm(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.weight = self.create_parameter([HIDDEN], nn.initializer.Constant(1.0))

    def forward(self, x: Tensor) -> Tensor:
        return x * paddle.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * self.weight


def rotate(x: Tensor) -> Tensor:
    """Rotary positions, for [batch, heads, time, HEAD_DIM]."""
    speeds = 10000.0 ** (-paddle.arange(0, HEAD_DIM, 2, dtype="float32") / HEAD_DIM)
    angles = paddle.outer(paddle.arange(x.shape[2], dtype="float32"), speeds)
    (first, second), cos, sin = x.chunk(2, -1), angles.cos(), angles.sin()
    return paddle.concat([first * cos - second * sin, second * cos + first * sin], -1)


class Attention(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.head_dim, self.num_key_value_groups = HEAD_DIM, HEADS // KEY_VALUE_HEADS
        self.q_proj = nn.Linear(HIDDEN, HEADS * HEAD_DIM, bias_attr=False)
        self.k_proj = nn.Linear(HIDDEN, KEY_VALUE_HEADS * HEAD_DIM, bias_attr=False)
        self.v_proj = nn.Linear(HIDDEN, KEY_VALUE_HEADS * HEAD_DIM, bias_attr=False)
        self.o_proj = nn.Linear(HEADS * HEAD_DIM, HIDDEN, bias_attr=False)

    def forward(self, x: Tensor) -> Tensor:
        batch, time, _ = x.shape
        q, k, v = (
            linear(x).reshape([batch, time, -1, HEAD_DIM]).transpose([0, 2, 1, 3])
            for linear in (self.q_proj, self.k_proj, self.v_proj)
        )
        k, v = (each.repeat_interleave(self.num_key_value_groups, 1) for each in (k, v))
        scores = paddle.matmul(rotate(q), rotate(k), transpose_y=True) / HEAD_DIM**0.5
        weights = F.softmax(scores + paddle.full([time, time], -1e9).triu(1))
        return self.o_proj((weights @ v).transpose([0, 2, 1, 3]).flatten(2))


class MLP(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.gate_up_proj = nn.Linear(HIDDEN, 2 * INNER, bias_attr=False)
        self.down_proj = nn.Linear(INNER, HIDDEN, bias_attr=False)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up_proj(x).chunk(2, -1)
        return self.down_proj(F.silu(gate) * up)


class Block(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.input_layernorm, self.self_attn = RMSNorm(), Attention()
        self.post_attention_layernorm, self.mlp = RMSNorm(), MLP()

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x))
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(VOCAB, HIDDEN)
        self.layers = nn.LayerList([Block(), Block()])
        self.norm = RMSNorm()
        self.lm_head = nn.Linear(HIDDEN, VOCAB, bias_attr=False)

    def forward(self, ids: Tensor, labels: Tensor | None = None) -> Tensor:
        x = self.embed_tokens(ids)
        for block in self.layers:
            x = block(x)
        logits = self.lm_head(self.norm(x))
        return logits if labels is None else F.cross_entropy(logits, labels)


def counting(length: int) -> tuple[Tensor, Tensor]:
    """Ids and their labels. The ranks are seeded alike, so they draw the same batch."""
    ids = (paddle.randint(0, VOCAB, [8, 1]) + paddle.arange(length + 1)) % VOCAB
    return ids[:, :-1], ids[:, 1:]


def train(steps: int = 30) -> list[float]:
    paddle.seed(0)
    model = tp.parallelize(Llama(), sequence_parallel=True, example=counting(5))
    optimizer, losses = paddle.optimizer.AdamW(3e-3, parameters=model.parameters()), []
    for _ in range(steps):
        loss = model(*counting(17))
        loss.backward()
        tp.nn.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.clear_grad()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    tp.init(tensor=paddle.distributed.get_world_size())
    for step, loss in enumerate(train()):
        print(f"step {step}: loss {loss:.4f}")
