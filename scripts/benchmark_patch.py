"""One forward and backward pass in PaddleNLP on a CPU, without and with the patch.

The model is SmolLM2, or with `--model bert` an untrained BERT-base with labels on 15% of its
tokens. Prints a Markdown table. Needs the `nlp` extra and 5 GB. Each side runs in a fresh process.
"""

import argparse
import os
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from finetune import SMOLLM2, encode, load_model, model_folder, positive

from paddle_tp._tools.launch import CommandError, Report, launch
from paddle_tp._tools.measure import MIB, HostMemory

BERT, MASK_ID = "bert", 103


def causal(folder: str, shape: list[int]) -> tuple[Any, Any, Any, Any]:
    """The model, its head, and a batch's inputs and labels."""
    import paddle

    model, tokens = load_model(folder), shape[0] * shape[1]
    ids = encode(folder, "\n\n".join(topics[name] for name in sorted(topics)))
    inputs, labels = (paddle.to_tensor(ids[i : tokens + i]).reshape(shape) for i in (0, 1))
    return model, model.lm_head, inputs, labels


def masked(shape: list[int]) -> tuple[Any, Any, Any, Any]:
    import paddle
    from paddlenlp.transformers import BertConfig, BertForMaskedLM

    paddle.seed(0)
    model, rng = BertForMaskedLM(BertConfig()), np.random.default_rng(0)
    ids = rng.integers(1000, model.config.vocab_size, shape)
    chosen = rng.permutation(ids.size).reshape(shape) < round(0.15 * ids.size)
    inputs, labels = np.where(chosen, MASK_ID, ids), np.where(chosen, ids, -100)
    return model, model.cls.predictions.decoder, paddle.to_tensor(inputs), paddle.to_tensor(labels)


def measure(settings: dict[str, Any], report: Report) -> None:
    import paddle

    import paddle_tp as tp

    paddle.set_device("cpu")
    folder, shape = settings["folder"], [settings["batch"], settings["length"]]
    model, head, inputs, labels = masked(shape) if folder == BERT else causal(folder, shape)
    model.train()
    if settings["patched"]:
        tp.patch(model)
    tokens = shape[0] * shape[1]
    marks: dict[str, float] = {}

    def mark(name: str) -> None:
        marks[name] = time.perf_counter()

    # The head's time runs from its call, through the loss, until its input has its gradient.
    def on_head(layer: Any, arguments: tuple[Any, ...]) -> None:
        mark("head")
        arguments[0].register_hook(lambda gradient: mark("body"))

    def step(inputs: Any, labels: Any) -> float:
        loss = model(inputs, labels=labels)[0]  # the Trainer, too, lets go of the logits here
        loss.backward()
        model.clear_gradients()
        return float(loss)

    head.register_forward_pre_hook(on_head)
    step(inputs[:1, :64], labels[:1, :64])  # from here on the gradients exist, as in training
    memory = HostMemory()
    memory.start()
    for _ in range(settings["repeats"]):
        mark("start")
        loss = step(inputs, labels)
        report(
            {
                "loss": loss,
                "head": marks["body"] - marks["head"],
                "step": time.perf_counter() - marks["start"],
                "peak": memory.peak() / MIB,
                "logits": tokens * model.config.vocab_size * 4 / MIB,
            }
        )


def best_of(settings: dict[str, Any]) -> dict[str, float]:
    events: list[dict[str, Any]] = []
    threads = {"OMP_NUM_THREADS": str(settings["threads"])}
    here = str(Path(__file__).parent)
    launch("benchmark_patch:measure", settings, 1, events.append, environment=threads, path=here)
    return events[-1] | {key: min(event[key] for event in events) for key in ("head", "step")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=SMOLLM2, help="a folder, a Hugging Face name, or bert")
    parser.add_argument("--batch", type=positive, default=4)
    parser.add_argument("--length", type=positive, default=256)
    parser.add_argument("--repeats", type=positive, default=1)
    parser.add_argument("--threads", type=positive, default=os.cpu_count())
    options = parser.parse_args()
    try:
        folder = BERT if options.model == BERT else model_folder(options.model)
        settings = vars(options) | {"folder": folder}
        stock, patched = (best_of(settings | {"patched": side}) for side in (False, True))
    except CommandError as error:
        sys.exit(str(error))
    tokens, saved = options.batch * options.length, stock["peak"] - patched["peak"]
    runs = "one run" if options.repeats == 1 else f"best of {options.repeats} runs"
    print(
        f"{options.model}, float32, {options.batch} sequences of {options.length} tokens, "
        f"{options.threads} threads, {runs}. "
        f"One logits array is {stock['logits']:.0f} MiB.\n\n"
        "| | Loss | Head and loss, s | Whole step, s | Tokens a second | Peak MiB |\n"
        "|---|---|---|---|---|---|"
    )
    for name, run in (("Stock", stock), ("Patched", patched)):
        print(
            f"| {name} | {run['loss']:.5f} | {run['head']:.2f} | {run['step']:.2f} "
            f"| {tokens / run['step']:.0f} | {run['peak']:.0f} |"
        )
    print(
        f"| Gain | | {stock['head'] / patched['head']:.2f} times "
        f"| {stock['step'] / patched['step']:.2f} times | "
        f"| {saved:.0f}, or {saved / stock['logits']:.2f} logits arrays |"
    )


if __name__ == "__main__":
    main()
