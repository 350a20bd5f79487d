"""What verification adds to `parallelize` for SmolLM2-135M on two ranks, beside a training step.

It needs the `nlp` extra, and downloads the model. Each setting runs in fresh processes.
"""

import argparse
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from benchmark_turns import markdown

from paddle_tp._tools.launch import launch
from paddle_tp._tools.measure import MIB, HostMemory

MODEL, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 512


def job(settings: Mapping[str, Any], report: Callable[[Any], None]) -> None:
    import paddle
    from paddlenlp.transformers import LlamaConfig, LlamaForCausalLM

    import paddle_tp as tp

    tp.init(tensor=2)
    with paddle.LazyGuard():
        model = LlamaForCausalLM(LlamaConfig.from_pretrained(settings["folder"], dtype="float32"))
    optimizer = paddle.optimizer.AdamW(2e-5, parameters=model.parameters())
    ids, memory = paddle.randint(0, 49152, [1, TOKENS]), HostMemory()

    def split() -> None:
        tp.parallelize(model, weights=settings["folder"], **settings["options"])

    def step() -> None:
        model(ids, labels=ids)[0].backward()
        optimizer.step()
        optimizer.clear_grad()

    before = memory.start()
    for work in [split] + [step] * 3 * settings["options"]["verify"]:
        start = time.perf_counter()
        work()
        seconds = time.perf_counter() - start
        report({"work": work.__name__, "seconds": seconds, "peak": memory.peak() - before})


def main() -> None:
    from huggingface_hub import snapshot_download

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequence-parallel", action="store_true")
    sequence = parser.parse_args().sequence_parallel
    folder = snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"])
    rows = [["", "Seconds", "A rank's peak MiB"]]
    for verify in (False, True):
        events: list[Any] = []
        settings = {"folder": folder, "options": {"verify": verify, "sequence_parallel": sequence}}
        one_thread, here = {"OMP_NUM_THREADS": "1"}, str(Path(__file__).parent)
        launch(
            "benchmark_verification:job",
            settings,
            2,
            events.append,
            path=here,
            environment=one_thread,
        )
        names = {"split": f"`parallelize`, verify={verify}", "step": f"A step of {TOKENS} tokens"}
        for key, name in names.items():
            if own := [event for event in events if event["work"] == key]:
                seconds, peak = min(x["seconds"] for x in own), max(x["peak"] for x in own)
                rows.append([name, f"{seconds:.1f}", f"{peak / MIB:.0f}"])
    print(markdown(rows))


if __name__ == "__main__":
    main()
