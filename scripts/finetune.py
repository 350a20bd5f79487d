"""Fine-tunes a language model with PaddleNLP's Trainer, without and with `paddle_tp.patch`.

    python scripts/finetune.py notes.txt --steps 20 --ranks 2

Needs the `nlp` extra. Each run is a fresh job, with the same seed and the same batches.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from paddle_tp._tools.launch import CommandError, Report, launch
from paddle_tp._tools.measure import MIB, HostMemory

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def model_folder(name: str) -> str:
    """PaddleNLP always gets a folder: a name would send it to a hub of its own."""
    if Path(name).is_dir():
        return name
    from huggingface_hub import snapshot_download

    try:
        return str(snapshot_download(name, allow_patterns=["*.json", "*.safetensors"]))
    except (OSError, ValueError) as error:
        raise CommandError(f"{name} is no folder, and the hub did not give it: {error}") from error


def encode(folder: str, text: str) -> list[int]:
    if (path := Path(folder, "tokenizer.json")).exists():
        from tokenizers import Tokenizer

        return list(Tokenizer.from_file(str(path)).encode(text, add_special_tokens=False).ids)
    from paddlenlp.transformers import AutoTokenizer

    return list(AutoTokenizer.from_pretrained(folder)(text, add_special_tokens=False)["input_ids"])


def load_model(folder: str, **settings: Any) -> Any:
    from paddlenlp.transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.from_pretrained(folder, dtype="float32", use_cache=False, **settings)
    return AutoModelForCausalLM.from_pretrained(
        folder, config=config, dtype="float32", convert_from_torch=_from_torch(folder)
    )


def _from_torch(folder: str) -> bool:
    from safetensors import safe_open

    for path in Path(folder).glob("*.safetensors"):
        with safe_open(path, "numpy") as tensors:
            return bool((tensors.metadata() or {}).get("format") == "pt")
    return False


def train(settings: dict[str, Any], report: Report) -> None:
    """One rank of one run."""
    import numpy as np
    import paddle
    from paddlenlp.trainer import Trainer, TrainerCallback, TrainingArguments

    import paddle_tp as tp

    folder, length, ranks = settings["folder"], settings["length"], settings["ranks"]
    ids = np.array(encode(folder, Path(settings["text"]).read_text("utf-8")), "int64")
    rows = [
        {"input_ids": ids[start : start + length], "labels": ids[start + 1 : start + length + 1]}
        for start in range(0, len(ids) - length, length)
    ]
    tensor = ranks if settings["parallel"] == "tensor" else 1
    per_step = settings["batch"] * settings["accumulate"] * ranks // tensor
    if len(rows) < per_step:
        raise CommandError(
            f"{settings['text']} has {len(ids)} tokens, and one step takes "
            f"{per_step * length + 1}. Give more text, or lower --length."
        )
    sharding = {}
    if ranks > 1:
        rank = tp.init(tensor=tensor).get_model_parallel_rank()
        sharding = {"tensor_parallel_degree": tensor, "tensor_parallel_rank": rank}
    model = load_model(folder, **sharding)
    on_gpu, memory = paddle.get_device().startswith("gpu"), HostMemory()

    class Reporter(TrainerCallback):
        def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
            self.start = time.perf_counter()

        def on_log(self, args: Any, state: Any, control: Any, logs: Any, **kwargs: Any) -> None:
            if "loss" in logs:
                peak = paddle.device.cuda.max_memory_allocated() if on_gpu else memory.peak()
                rate = per_step * length / (time.perf_counter() - self.start)
                report(
                    {"step": state.global_step, "loss": logs["loss"], "rate": rate, "peak": peak}
                )

    with tempfile.TemporaryDirectory() as scratch:
        arguments = TrainingArguments(
            output_dir=scratch,
            device=paddle.get_device().split(":")[0],
            max_steps=settings["steps"],
            per_device_train_batch_size=settings["batch"],
            gradient_accumulation_steps=settings["accumulate"],
            learning_rate=settings["learning_rate"],
            tensor_parallel_degree=tensor,
            dataloader_drop_last=True,
            logging_steps=1,
            save_strategy="no",
            report_to=["none"],
            disable_tqdm=True,
        )
        trainer = Trainer(model, args=arguments, train_dataset=rows, callbacks=[Reporter()])
        if settings["patched"]:
            tp.patch(model).average_exactly(trainer)
        memory.start()
        trainer.train()
        if settings["save"]:
            trainer.save_model(settings["save"], merge_tensor_parallel=tensor > 1)


def run(settings: dict[str, Any]) -> str:
    """Prints each step, and returns the run's row of the table."""
    name, events = "patched" if settings["patched"] else "stock", []

    def show(event: dict[str, Any]) -> None:
        events.append(event)
        if event["rank"] == 0:
            print(f"{name} step {event['step']}: loss {event['loss']:.5f}", flush=True)

    launch("finetune:train", settings, settings["ranks"], show, path=str(Path(__file__).parent))
    own = [event for event in events if event["rank"] == 0]
    timed = own[1:] or own  # the first step also allocates the optimizer's state
    rate = len(timed) / sum(1 / event["rate"] for event in timed)
    peak = max(event["peak"] for event in events) / MIB
    return f"| {name} | {own[0]['loss']:.5f} | {own[-1]['loss']:.5f} | {rate:.0f} | {peak:.0f} |"


def positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, got {text!r}")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", help="a UTF-8 text file")
    parser.add_argument("--model", default=SMOLLM2, help="a folder, or a Hugging Face name")
    parser.add_argument("--only", choices=["stock", "patched"], help="default: both")
    parser.add_argument("--ranks", type=positive, default=1)
    parser.add_argument(
        "--parallel",
        choices=["data", "tensor"],
        default="data",
        help="tensor needs a number of attention heads that the ranks divide",
    )
    parser.add_argument("--steps", type=positive, default=10)
    parser.add_argument("--length", type=positive, default=256, help="tokens in a sequence")
    parser.add_argument("--batch", type=positive, default=1, help="sequences in a micro-batch")
    parser.add_argument("--accumulate", type=positive, default=1, help="micro-batches in a step")
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    parser.add_argument("--save", help="a folder for the last run's model")
    options = parser.parse_args()
    if not Path(options.text).is_file():
        parser.error(f"{options.text} is not a file")
    runs = [options.only == "patched"] if options.only else [False, True]
    try:
        settings = vars(options) | {"folder": model_folder(options.model)}
        rows = [
            run(settings | {"patched": patched, "save": patched == runs[-1] and options.save})
            for patched in runs
        ]
    except CommandError as error:
        sys.exit(str(error))
    print("\n| Run | First loss | Last loss | Tokens a second | Peak MiB a rank |")
    print("|---|---|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
