"""Fine-tunes SmolLM2-135M on a text file, on tensor-parallel ranks.

    python -m paddle.distributed.launch --nproc_per_node 2 examples/finetune_smollm2.py notes.txt \
        --save tuned

No rank ever holds the whole model: each reads its shards from the hub's folder, and `transformers`
opens the folder that is saved. The model has 9 heads and 3 key-value heads, which PaddleNLP's own
tensor parallelism cannot divide between 2 ranks. It needs the `nlp` extra, and downloads the model
from Hugging Face. On CPUs, launch it with the settings in docs/distributed.md.
"""

import argparse
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import paddle
from huggingface_hub import snapshot_download
from paddlenlp.transformers import LlamaConfig, LlamaForCausalLM
from tokenizers import Tokenizer

import paddle_tp as tp

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def download() -> Path:
    return Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"]))


def load(folder: Path) -> Any:
    """This rank's part of the model."""
    with paddle.LazyGuard():  # its parameters get no memory
        model = LlamaForCausalLM(LlamaConfig.from_pretrained(str(folder), dtype="float32"))
    return tp.parallelize(model, sequence_parallel=True, weights=folder)


def finetune(model: Any, ids: list[int], steps: int, length: int) -> Iterator[float]:
    """Yields each step's loss. It is the dense model's training loop."""
    model.train()
    clip = paddle.nn.ClipGradByGlobalNorm(1.0)
    optimizer = paddle.optimizer.AdamW(2e-5, parameters=model.parameters(), grad_clip=clip)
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
    parser.add_argument("--save", type=Path, help="a folder for the tuned model")
    options = parser.parse_args()
    tp.init(tensor=paddle.distributed.get_world_size())
    folder, needed = download(), options.steps * options.length + 1
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    if len(ids := tokenizer.encode(options.text.read_text("utf-8")).ids) < needed:
        raise SystemExit(f"The text has {len(ids)} tokens, and needs {needed}.")
    model = load(folder)
    for step, loss in enumerate(finetune(model, ids, options.steps, options.length)):
        print(f"step {step}: loss {loss:.6f}")
    if options.save:
        tp.nn.save_pretrained(model, options.save)  # every rank takes part
        if paddle.distributed.get_rank() == 0:
            for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
                shutil.copyfile(folder / name, options.save / name)


if __name__ == "__main__":
    main()
