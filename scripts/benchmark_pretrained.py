"""A rank's peak memory while a Llama is loaded into shards on two ranks, and while it is saved.

It needs the `nlp` extra. The peaks are the host's resident memory, or on an accelerator what Paddle
has allocated there. Each contender runs in fresh processes, after a warm-up on a tiny model.
"""

import argparse
import gc
import runpy
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from paddle_tp._tools.launch import launch
from paddle_tp._tools.measure import MIB, HostMemory

HIDDEN, INNER, VOCAB, FILE_MIB = 384, 1024, 4096, 32
OURS, UNVERIFIED = "lazy, with `weights`", "the same, with `verify=False`"
THEIRS, EAGER = "PaddleNLP's own loader", "built whole"


def config_of(blocks: int, **settings: Any) -> Any:
    from paddlenlp.transformers import LlamaConfig

    sizes = {"hidden_size": HIDDEN, "intermediate_size": INNER, "vocab_size": VOCAB}
    sizes |= {"num_attention_heads": 6, "max_position_embeddings": 32, "seq_length": 32}
    return LlamaConfig(**sizes, num_hidden_layers=blocks, tie_word_embeddings=False, **settings)


def write_model(settings: Mapping[str, Any], report: Callable[[Any], None]) -> None:
    """In PaddleNLP's own format, which its loader reads by slices, in files of `FILE_MIB`."""
    import json

    import paddle
    from paddlenlp.transformers import LlamaForCausalLM
    from paddlenlp.transformers.model_utils import no_init_weights

    rng = np.random.default_rng(0)
    for blocks in settings["depths"]:
        with paddle.LazyGuard(), no_init_weights():
            model = LlamaForCausalLM(config_of(blocks))
        (folder := Path(settings["folder"], str(blocks))).mkdir()
        model.config.save_pretrained(str(folder))
        shapes, files = {name: x.shape for name, x in model.state_dict().items()}, {}
        size = 0
        for name, shape in shapes.items():
            size += 4 * int(np.prod(shape))
            files[name] = f"model-{size // (FILE_MIB * MIB)}.safetensors"
        for file in set(files.values()):
            own = [name for name in shapes if files[name] == file]
            values = {name: (rng.random(shapes[name], np.float32) - 0.5) / 8 for name in own}
            save_file(values, folder / file, {"format": "np"})
        index = {"metadata": {"total_size": size}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        report({"blocks": blocks, "bytes": size})


def measure(settings: Mapping[str, Any], report: Callable[[Any], None]) -> None:
    import paddle
    from paddlenlp.transformers import LlamaForCausalLM

    import paddle_tp as tp
    from paddle_tp._paddle.devices import DeviceMemory

    rank = tp.init(tensor=2).get_model_parallel_rank()
    memory: Any = HostMemory() if paddle.get_device() == "cpu" else DeviceMemory()

    def load(blocks: int) -> Any:
        folder = Path(settings["folder"], str(blocks))
        if settings["contender"] == THEIRS:
            config = config_of(blocks, tensor_parallel_degree=2, tensor_parallel_rank=rank)
            options = {"dtype": "float32", "low_cpu_mem_usage": True}
            return LlamaForCausalLM.from_pretrained(str(folder), config=config, **options)
        if settings["contender"] == EAGER:
            return tp.parallelize(LlamaForCausalLM.from_pretrained(str(folder), dtype="float32"))
        with paddle.LazyGuard():
            model = LlamaForCausalLM(config_of(blocks))
        return tp.parallelize(model, weights=folder, verify=settings["contender"] == OURS)

    def start() -> int:
        gc.collect()  # garbage that is freed later would hide a part of the peak
        return memory.start()

    for blocks in (1, settings["blocks"]):
        before = start()
        model = load(blocks)
        result = {"load": memory.peak() - before, "save": None}
        result["share"] = 4 * sum(int(x.size) for x in model.parameters())
        if settings["contender"] == OURS:
            before = start()
            saved = Path(settings["folder"], "saved")
            tp.nn.save_pretrained(model, saved, max_shard_size=FILE_MIB * MIB)
            result["save"] = memory.peak() - before
        del model
    report(result)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, nargs="+", default=[16, 160])
    parser.add_argument("--plug-in", action="store_true", help="on the tests' simulated device")
    arguments, here = parser.parse_args(), Path(__file__).parent
    print("| Blocks | Dense MiB | Loaded | A rank's share | Peak in loading | Saving adds |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:

        def run(job: str, ranks: int, **settings: Any) -> list[Any]:
            events: list[Any] = []
            environment = {}
            if arguments.plug_in and ranks > 1:
                plug_in = runpy.run_path(str(here.parent / "tests/support/plugin/__init__.py"))
                environment = plug_in["environment"](tempfile.mkdtemp(dir=folder))
            job, settings = f"benchmark_pretrained:{job}", settings | {"folder": folder}
            launch(job, settings, ranks, events.append, path=str(here), environment=environment)
            return events

        written = run("write_model", 1, depths=sorted({1, *arguments.blocks}))
        sizes = {event["blocks"]: event["bytes"] for event in written}
        for blocks in arguments.blocks:
            for contender in (OURS, UNVERIFIED, THEIRS, *[EAGER] * (blocks == arguments.blocks[0])):
                ranks = run("measure", 2, blocks=blocks, contender=contender)
                cells = [
                    "" if ranks[0][key] is None else f"{max(x[key] for x in ranks) / MIB:.0f}"
                    for key in ("share", "load", "save")
                ]
                cells = [str(blocks), f"{sizes[blocks] / MIB:.0f}", contender, *cells]
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
