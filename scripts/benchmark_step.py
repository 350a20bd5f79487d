"""A whole training step of one Llama: `parallelize` beside PyTorch's tensor parallelism.

Both are sequence-parallel on two ranks of one thread, and shard the loss by vocabulary. Each also
runs dense, on one rank. A step is forward, backward and AdamW, in float32. The times need a quiet
machine. The activations do not, and `--activations` measures only those.
"""

import argparse
import ctypes
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from benchmark_turns import HUGE_PAGES, RANK, RANKS, Process, compete, markdown

from paddle_tp._tools.measure import MIB, Workload

# The dense run, and the split one.
PAIRS = {
    "paddle": ("Paddle, dense", "paddle_tp, 2 ranks"),
    "torch": ("PyTorch, dense", "PyTorch, 2 ranks"),
}


@dataclass(frozen=True)
class Shape:
    batch: int = 2
    time: int = 512
    hidden: int = 1024
    inner: int = 2816
    head: int = 64
    blocks: int = 4
    vocab: int = 32000

    def ids_and_labels(self) -> tuple[np.ndarray, np.ndarray]:
        ids = np.random.default_rng(0).integers(0, self.vocab, (self.batch, self.time + 1))
        return ids[:, :-1].copy(), ids[:, 1:].copy()

    def rotations(self) -> np.ndarray:
        """Cosines and sines, [2, time, 1, head / 2]."""
        speeds = 10000.0 ** (-np.arange(0, self.head, 2) / self.head)
        angles = np.outer(np.arange(self.time), speeds)[:, None]
        return np.stack([np.cos(angles), np.sin(angles)]).astype(np.float32)


@dataclass(frozen=True)
class Parts:
    """What the two frameworks spell differently."""

    layer: Any
    layers: Callable[..., Any]
    embedding: Callable[[int, int], Any]
    linear: Callable[[int, int], Any]
    norm: Callable[[int], Any]
    concat: Callable[..., Any]
    silu: Callable[..., Any]
    attend: Callable[..., Any]  # causally, on [batch, time, heads, head]
    cross_entropy: Callable[..., Any]
    tensor: Callable[..., Any]


def llama(shape: Shape, parts: Parts) -> Any:
    hidden, (cos, sin) = shape.hidden, map(parts.tensor, shape.rotations())

    def rotate(x: Any) -> Any:
        first, second = x.chunk(2, -1)
        return parts.concat([first * cos - second * sin, second * cos + first * sin], -1)

    class Attention(parts.layer):  # type: ignore[name-defined]
        def __init__(self) -> None:
            super().__init__()
            self.head_dim = shape.head
            self.q_proj, self.k_proj, self.v_proj, self.o_proj = (
                parts.linear(hidden, hidden) for _ in "qkvo"
            )

        def forward(self, x: Any) -> Any:
            q, k, v = (
                linear(x).reshape([*x.shape[:2], -1, self.head_dim])
                for linear in (self.q_proj, self.k_proj, self.v_proj)
            )
            return self.o_proj(parts.attend(rotate(q), rotate(k), v).flatten(2))

    class MLP(parts.layer):  # type: ignore[name-defined]
        def __init__(self) -> None:
            super().__init__()
            self.gate_proj, self.up_proj = (parts.linear(hidden, shape.inner) for _ in "gu")
            self.down_proj = parts.linear(shape.inner, hidden)

        def forward(self, x: Any) -> Any:
            return self.down_proj(parts.silu(self.gate_proj(x)) * self.up_proj(x))

    class Block(parts.layer):  # type: ignore[name-defined]
        def __init__(self) -> None:
            super().__init__()
            self.input_layernorm, self.self_attn = parts.norm(hidden), Attention()
            self.post_attention_layernorm, self.mlp = parts.norm(hidden), MLP()

        def forward(self, x: Any) -> Any:
            x = x + self.self_attn(self.input_layernorm(x))
            return x + self.mlp(self.post_attention_layernorm(x))

    class Llama(parts.layer):  # type: ignore[name-defined]
        def __init__(self) -> None:
            super().__init__()
            self.embed_tokens = parts.embedding(shape.vocab, hidden)
            self.layers = parts.layers([Block() for _ in range(shape.blocks)])
            self.norm, self.lm_head = parts.norm(hidden), parts.linear(hidden, shape.vocab)

        def forward(self, ids: Any, labels: Any) -> Any:
            x = self.embed_tokens(ids)
            for block in self.layers:
                x = block(x)
            return parts.cross_entropy(self.lm_head(self.norm(x)), labels)

    return Llama()


# The loss, the whole step, and each block's function that registers a hook before its forward.
Training = tuple[Callable[[], Any], Callable[[], None], Sequence[Callable[..., Any]]]


def paddle_training(shape: Shape) -> Training:
    import paddle
    import paddle.nn.functional as F
    from paddle import nn

    import paddle_tp as tp

    class RMSNorm(nn.Layer):
        def __init__(self, size: int) -> None:
            super().__init__()
            ones = nn.initializer.Constant(1.0)
            self.weight = self.create_parameter([size], default_initializer=ones)

        def forward(self, x: Any) -> Any:
            return x * paddle.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6) * self.weight

    parts = Parts(
        nn.Layer,
        nn.LayerList,
        nn.Embedding,
        lambda inputs, outputs: nn.Linear(inputs, outputs, bias_attr=False),
        RMSNorm,
        paddle.concat,
        F.silu,
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
        lambda logits, labels: F.cross_entropy(logits, labels),
        paddle.to_tensor,
    )
    if RANKS > 1:
        tp.init(tensor=RANKS)
    paddle.seed(0)
    model, batch = llama(shape, parts), tuple(map(paddle.to_tensor, shape.ids_and_labels()))
    if RANKS > 1:
        tp.parallelize(model, sequence_parallel=True, example=batch)
    optimizer = paddle.optimizer.AdamW(1e-5, parameters=model.parameters())

    def step() -> None:
        model(*batch).backward()
        optimizer.step()
        optimizer.clear_grad(False)

    return lambda: model(*batch), step, [b.register_forward_pre_hook for b in model.layers]


def torch_training(shape: Shape, folder: str) -> Training:
    import torch
    import torch.nn.functional as F
    from torch import nn
    from torch.distributed.tensor.parallel import loss_parallel

    def attend(*qkv: Any) -> Any:
        q, k, v = (x.transpose(1, 2) for x in qkv)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)

    parts = Parts(
        nn.Module,
        nn.ModuleList,
        nn.Embedding,
        lambda inputs, outputs: nn.Linear(inputs, outputs, bias=False),
        lambda size: nn.RMSNorm(size, 1e-6),
        torch.cat,
        F.silu,
        attend,
        lambda logits, labels: F.cross_entropy(logits.flatten(0, 1), labels.flatten()),
        torch.tensor,
    )
    torch.manual_seed(0)
    model, batch = llama(shape, parts), tuple(map(torch.tensor, shape.ids_and_labels()))
    if RANKS > 1:
        _split_as_torchtitan_does(model, folder)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    sharded_loss = loss_parallel if RANKS > 1 else nullcontext

    def loss() -> Any:
        with sharded_loss():
            return model(*batch)

    def step() -> None:
        with sharded_loss():
            model(*batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    return loss, step, [block.register_forward_pre_hook for block in model.layers]


def _split_as_torchtitan_does(model: Any, folder: str) -> None:
    import torch.distributed as dist
    from torch.distributed.tensor import Replicate, Shard, init_device_mesh
    from torch.distributed.tensor import parallel as styles

    dist.init_process_group("gloo", f"file://{folder}/store", rank=RANK, world_size=RANKS)
    mesh, by_time = init_device_mesh("cpu", (RANKS,)), Shard(1)
    plan: dict[str, Any] = {
        "embed_tokens": styles.RowwiseParallel(input_layouts=Replicate(), output_layouts=by_time),
        "norm": styles.SequenceParallel(),
        "lm_head": styles.ColwiseParallel(
            input_layouts=by_time, output_layouts=Shard(-1), use_local_output=False
        ),
    }
    for name in ("input_layernorm", "post_attention_layernorm"):
        plan[f"layers.*.{name}"] = styles.SequenceParallel()
    for name in ("self_attn", "mlp"):
        plan[f"layers.*.{name}"] = styles.PrepareModuleInput(
            input_layouts=by_time, desired_input_layouts=Replicate()
        )
    for name in ("self_attn.[qkv]_proj", "mlp.gate_proj", "mlp.up_proj"):
        plan[f"layers.*.{name}"] = styles.ColwiseParallel()
    for name in ("self_attn.o_proj", "mlp.down_proj"):
        plan[f"layers.*.{name}"] = styles.RowwiseParallel(output_layouts=by_time)
    styles.parallelize_module(model, mesh, plan)


class _MallocInfo(ctypes.Structure):
    _fields_ = [("sizes", ctypes.c_size_t * 10)]


def allocated_bytes() -> int:
    """What glibc has handed out, which is every tensor of either framework, whoever holds it."""
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = _MallocInfo
    sizes = mallinfo2().sizes
    return sizes[4] + sizes[7]  # hblkhd and uordblks


def workloads(names: list[str], settings: dict[str, Any]) -> dict[str, Workload]:
    (name,), shape = names, Shape(**settings["shape"])
    is_torch = name in PAIRS["torch"]
    loss, step, hooks = (
        torch_training(shape, settings["folder"]) if is_torch else paddle_training(shape)
    )
    # What a block keeps is how far memory grows from its start to the next block's. The first
    # block also fills caches.
    levels: list[int] = []
    handles = [hook(lambda *_: levels.append(allocated_bytes())) for hook in hooks]
    loss()
    for handle in handles:
        handle.remove()
    kept = {"block_mib": (levels[-1] - levels[1]) / (len(levels) - 2) / MIB}
    if not settings["timed"]:
        return {name: Workload(lambda: None, 0, kept)}
    # The optimizer makes its state, and in its first five steps paddle_tp compares the replicas.
    for _ in range(5 if name == PAIRS["paddle"][1] else 1):
        step()
    return {name: Workload(step, 0, kept)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--activations", action="store_true", help="no times; it is much quicker")
    parser.add_argument("--only", choices=list(PAIRS), help="one framework")
    parser.add_argument("--rounds", type=int, default=3)
    for name, default in asdict(Shape()).items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"({default})")
    arguments = parser.parse_args()
    shape = {name: getattr(arguments, name) for name in asdict(Shape())}
    if shape["blocks"] < 3:
        parser.error("--blocks must be at least 3")
    timed = not arguments.activations
    if not timed:  # neither changes what a block keeps
        shape |= {"blocks": 3, "vocab": 64}
    pairs = [pair for key, pair in PAIRS.items() if arguments.only in (None, key)]
    processes = [
        Process({name: arguments.rounds if timed else 1}, environment=HUGE_PAGES, ranks=ranks)
        for pair in pairs
        for ranks, name in enumerate(pair, 1)
    ]
    results = compete(processes, {"shape": shape, "timed": timed}, module="benchmark_step")
    peer = results.get(PAIRS["torch"][1], results[pairs[0][1]])["seconds"]
    rows = [["A whole step", "Seconds", "× PyTorch's on 2 ranks", "MiB a block keeps", "× dense"]]  # noqa: RUF001
    for pair in pairs:
        for name in pair:
            seconds, kept = results[name]["seconds"], results[name]["block_mib"]
            share = kept / results[pair[0]]["block_mib"]
            ratio = f"{seconds / peer:.2f}" if timed and arguments.only != "paddle" else ""
            rows.append([name, f"{seconds:.2f}", ratio, f"{kept:.1f}", f"{share:.3f}"])
    print(markdown(row if timed else [row[0], *row[3:]] for row in rows))


if __name__ == "__main__":
    main()
