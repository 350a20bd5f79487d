"""Fine-tunes SmolLM2-135M on a text file, on tensor-parallel ranks.

    python -m paddle.distributed.launch --nproc_per_node 2 examples/finetune_smollm2.py notes.txt

The model has 9 heads and 3 key-value heads, which PaddleNLP's own tensor parallelism cannot divide
between 2 ranks. It needs the `nlp` extra, and downloads the model from Hugging Face. On CPUs,
launch it with the settings in docs/distributed.md.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import paddle
from huggingface_hub import snapshot_download
from paddlenlp.transformers import LlamaForCausalLM
from tokenizers import Tokenizer

import paddle_tp as tp

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load(text: str) -> tuple[Any, list[int]]:
    """The dense model, and the text's ids."""
    folder = snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"])
    model = LlamaForCausalLM.from_pretrained(folder, dtype="float32", convert_from_torch=True)
    return model, Tokenizer.from_file(f"{folder}/tokenizer.json").encode(text).ids


def finetune(model: Any, ids: list[int], steps: int, length: int) -> Iterator[float]:
    """Yields each step's loss."""
    if len(ids) <= steps * length:
        raise SystemExit(f"The text has {len(ids)} tokens, and needs {steps * length + 1}.")
    tp.parallelize(model, sequence_parallel=True)  # the one added line
    model.train()
    optimizer = paddle.optimizer.AdamW(2e-5, parameters=model.parameters())
    for start in range(0, steps * length, length):
        row = paddle.to_tensor([ids[start : start + length + 1]])
        loss = model(row[:, :-1], labels=row[:, 1:])[0]
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        yield loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tune SmolLM2-135M on a text file.")
    parser.add_argument("text", type=Path)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--length", type=int, default=255, help="tokens in a step")
    parser.add_argument("--save", help="a file for the dense state dict")
    options = parser.parse_args()
    tp.init(tensor=paddle.distributed.get_world_size())
    model, ids = load(options.text.read_text("utf-8"))
    for step, loss in enumerate(finetune(model, ids, options.steps, options.length)):
        print(f"step {step}: loss {loss:.6f}")
    if options.save:
        state = tp.nn.dense_state_dict(model)  # every rank takes part
        if paddle.distributed.get_rank() == 0:
            paddle.save(state, options.save)


if __name__ == "__main__":
    main()
