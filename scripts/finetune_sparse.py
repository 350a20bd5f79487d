"""Fine-tunes distilgpt2 with exact and with sampled gradients. Prints a table, draws the curves.

The last block, the final norm and the head are trained in Paddle, on Python's own documentation.
The lower blocks stay frozen, so their activations are computed once, by transformers.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor
from tqdm import trange

import paddle_tp as tp

MODEL = "distilbert/distilgpt2"
WINDOW, BATCH, HELD_OUT = 64, 4, 48  # tokens in a window; windows in a step, and held out
HEADS = 12
LEARNING_RATE = 2e-4
EVALUATIONS = 6


@dataclass(frozen=True)
class Pretrained:
    """The first `HELD_OUT` windows are never trained on."""

    weights: dict[str, np.ndarray]
    states: np.ndarray  # [windows, WINDOW, H], as they enter the last block
    labels: np.ndarray
    first_loss: float  # of the first window, by transformers


@dataclass(frozen=True)
class Curves:
    training: list[float]
    held_out: dict[int, float]  # by step


def pretrained(windows: int) -> Pretrained:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    # Topics quote each other, and a repeated paragraph would leak into the held-out text.
    paragraphs = (" ".join(p.split()) for text in topics.values() for p in text.split("\n\n"))
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    ids = np.array(tokenizer("\n".join(dict.fromkeys(paragraphs)), verbose=False).input_ids)
    table = ids[: len(ids) - len(ids) % (WINDOW + 1)].reshape(-1, WINDOW + 1)
    if windows > len(table):
        raise SystemExit(f"The text lasts for {(len(table) - HELD_OUT) // BATCH} steps.")
    chosen = torch.tensor(np.random.default_rng(0).permutation(table)[:windows])

    network = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    body, states = network.transformer, []
    weights = body.h[-1].state_dict() | body.ln_f.state_dict(prefix="ln_f.")
    weights["head"] = network.lm_head.weight.detach()
    with torch.no_grad():
        first_loss = network(chosen[:1], labels=chosen[:1]).loss.item()
        body.h, body.ln_f = body.h[:-1], torch.nn.Identity()
        for batch in chosen.split(16):
            states.append(body(batch[:, :-1], use_cache=False).last_hidden_state.numpy())
    arrays = {name: value.numpy() for name, value in weights.items()}
    return Pretrained(arrays, np.concatenate(states), chosen[:, 1:].numpy(), first_loss)


def last_block(x: Tensor, weights: dict[str, Tensor]) -> Tensor:
    """GPT-2's block and final norm, without dropout."""

    def norm(name: str, x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1], weights[f"{name}.weight"], weights[f"{name}.bias"])

    def linear(name: str, x: Tensor) -> Tensor:
        return F.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    packed = linear("attn.c_attn", norm("ln_1", x)).reshape([len(x), WINDOW, 3, HEADS, -1])
    query, key, value = packed.transpose([2, 0, 3, 1, 4]).contiguous().unbind()
    scores = paddle.matmul(query, key, transpose_y=True) / query.shape[-1] ** 0.5
    future = paddle.full([WINDOW, WINDOW], -1e9).triu(1)
    mixed = (F.softmax(scores + future) @ value).transpose([0, 2, 1, 3]).reshape(x.shape)
    x = x + linear("attn.c_proj", mixed)
    x = x + linear("mlp.c_proj", F.gelu(linear("mlp.c_fc", norm("ln_2", x)), approximate=True))
    return norm("ln_f", x)


def train(model: Pretrained, steps: int, sparse_grad: float | None) -> Curves:
    paddle.seed(0)
    weights = {}
    for name, array in model.weights.items():
        weights[name] = paddle.create_parameter(array.shape, "float32")
        weights[name].set_value(array)
    schedule = paddle.optimizer.lr.PolynomialDecay(LEARNING_RATE, steps, end_lr=0.0)
    optimizer = paddle.optimizer.Adam(schedule, parameters=list(weights.values()))

    def loss_of(start: int, count: int, sparse_grad: float | None = None) -> Tensor:
        x, labels = (paddle.to_tensor(a[start:][:count]) for a in (model.states, model.labels))
        hidden = last_block(x, weights)
        return tp.linear_cross_entropy(
            hidden, weights["head"], labels, transpose_y=True, sparse_grad=sparse_grad
        )

    evaluate = paddle.no_grad()(loss_of)
    if abs(float(evaluate(0, 1)) - model.first_loss) > 1e-3:
        raise SystemExit("The block in Paddle does not reproduce the pretrained model's loss.")
    curves = Curves([], {0: float(evaluate(0, HELD_OUT))})
    for step in trange(1, steps + 1, leave=False, disable=None):
        loss = loss_of(HELD_OUT + (step - 1) * BATCH, BATCH, sparse_grad)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad(set_to_zero=False)
        schedule.step()
        curves.training.append(float(loss))
        if step * EVALUATIONS % steps < EVALUATIONS:
            curves.held_out[step] = float(evaluate(0, HELD_OUT))
    return curves


def plot(exact: Curves, sampled: Curves, label: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.2), dpi=120, layout="constrained")
    left, right = figure.subplots(1, 2)
    for curves, name, style in ((exact, "exact", "C0-"), (sampled, label, "C3--")):
        left.plot(range(1, len(curves.training) + 1), curves.training, style, linewidth=1)
        right.plot(list(curves.held_out), list(curves.held_out.values()), f"{style}o", label=name)
    for axes, title in ((left, "training loss"), (right, "held-out loss")):
        axes.set(xlabel="step", ylabel=title)
        axes.spines[["top", "right"]].set_visible(False)
    right.legend(frameon=False)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--exponent", type=int, default=12, help="sparse_grad is 2**-exponent")
    parser.add_argument("--plot", type=Path, default=Path(__file__).parents[1] / "docs/sparse.png")
    arguments = parser.parse_args()
    model = pretrained(HELD_OUT + arguments.steps * BATCH)
    exact, sampled = (train(model, arguments.steps, t) for t in (None, 2.0**-arguments.exponent))
    print("| Step | Held-out loss, exact | Sampled | Difference |\n|---|---|---|---|")
    for step, loss in exact.held_out.items():
        other = sampled.held_out[step]
        print(f"| {step} | {loss:.4f} | {other:.4f} | {other / loss - 1:+.3%} |")
    plot(exact, sampled, f"sparse_grad=2**-{arguments.exponent}", arguments.plot)


if __name__ == "__main__":
    main()
