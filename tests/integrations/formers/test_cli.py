"""`paddle-tp run paddleformers-cli train`, on recipes that do not mention paddle_tp."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml
from tokenizers import Tokenizer, models, pre_tokenizers

from support.tiny_formers import tiny

VOCAB, TOKENS = 16384, 2048
# It records each step's loss and the peak memory. For the stock run it also takes the patch away,
# which leaves the repairs that the CLI needs on a CPU.
HOOK = """
import json, os, resource
from paddleformers.trainer import Trainer
if os.environ["SIDE"] == "stock":
    Trainer.__init__ = Trainer.__init__.__wrapped__
log = Trainer.log
def record(self, logs, **others):
    if "loss" in logs and self.args.process_index == 0:
        fusions = [vars(x).get("_paddle_tp_fusion") for x in self.model.sublayers(True)]
        fused = [[x.report.fused, x.report.warning] for x in fusions if x]
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        with open(os.environ["SIDE"] + ".jsonl", "a") as lines:
            print(json.dumps({"loss": logs["loss"], "peak": peak, "fused": fused}), file=lines)
    log(self, logs, **others)
Trainer.log = record
"""


def write_inputs(folder, words):
    names = ["<pad>", "<s>", "</s>", "<unk>", *(f"w{index}" for index in range(4, VOCAB))]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(names)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    ids = {"bos_token_id": 1, "eos_token_id": 2, "max_position_embeddings": TOKENS}
    tiny(vocab_size=VOCAB, num_hidden_layers=1, **ids).save_pretrained(str(folder / "model"))
    tokenizer.save(str(folder / "model" / "tokenizer.json"))
    settings = dict(zip(["pad_token", "bos_token", "eos_token", "unk_token"], names, strict=False))
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    settings["chat_template"] = "{% for m in messages %}{{ m['content'] }} {% endfor %}"
    (folder / "model" / "tokenizer_config.json").write_text(json.dumps(settings))
    rng = np.random.default_rng(0)

    def say(role, count):
        return [{"role": role, "content": " ".join(names[i] for i in rng.integers(4, 99, count))}]

    sft = [{"messages": say("user", 4) + say("assistant", words)} for _ in range(32)]
    dpo = [
        {"messages": say("user", 4)}
        | {f"{kind}_response": say("assistant", 9) for kind in ("chosen", "rejected")}
        for _ in range(32)
    ]
    for name, rows in (("SFT", sft), ("DPO", dpo)):
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (folder / "hook.py").write_text(HOOK)


def start(folder, side, ranks, **settings):
    data = f"./{settings.setdefault('stage', 'SFT')}.jsonl"
    # Loading deletes and rewrites a metadata file in the model's folder, so jobs cannot share one.
    shutil.copytree(folder / "model", folder / f"{side}-model")
    recipe = {
        "model_name_or_path": f"./{side}-model",
        "output_dir": f"./{side}",
        "device": "cpu",
        "_attn_implementation": "eager",
        "fine_tuning": "full",
        **{f"{kind}_dataset_type": "messages" for kind in ("train", "eval")},
        **{f"{kind}_dataset_path": data for kind in ("train", "eval")},
        **{f"{kind}_dataset_prob": "1.0" for kind in ("train", "eval")},
        "max_seq_len": 64,
        "do_train": True,
        "max_steps": 3,
        "learning_rate": 0.01,
        "logging_steps": 1,
        "amp_master_grad": False,
        "report_to": "none",
        "custom_register_path": "./hook.py",
    }
    (folder / f"{side}.yaml").write_text(yaml.safe_dump(recipe | settings))
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = os.environ | {
        "SIDE": side,
        "MASTER_PORT": str(port),
        "PADDLEFORMERS_DIST_LOG": f"{side}-logs",
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }
    environment |= {"CUDA_VISIBLE_DEVICES": "0,1"} if ranks == 2 else {}
    command = [sys.executable, "-m", "paddle_tp", "run", "paddleformers-cli", "train"]
    with (folder / f"{side}.log").open("w") as log:
        streams = {"stdout": log, "stderr": log}
        return subprocess.Popen([*command, f"{side}.yaml"], cwd=folder, env=environment, **streams)


def compare(folder, ranks=1, words=20, **settings):
    write_inputs(folder, words)
    sides = {side: start(folder, side, ranks, **settings) for side in ("stock", "patched")}
    statuses = {side: process.wait() for side, process in sides.items()}
    for side, status in statuses.items():
        assert status == 0, (folder / f"{side}.log").read_text()[-3000:]
    stock, fused = (
        list(map(json.loads, (folder / f"{side}.jsonl").read_text().splitlines())) for side in sides
    )
    assert len(stock) == 3 and not stock[-1]["fused"]
    assert [x["loss"] for x in fused] == pytest.approx([x["loss"] for x in stock], rel=2e-5)
    [(count, warning)] = fused[-1]["fused"]
    assert count >= 3 and warning is None
    last = (folder / "patched.log").read_text().splitlines()[-1]
    assert re.fullmatch(r"paddle-tp run: (\d+) of \1 losses were fused, which spared .*", last)
    return stock[-1], fused[-1]


def test_sft_gives_the_stock_losses_in_less_memory(tmp_path):
    sizes = {"max_seq_len": 256, "per_device_train_batch_size": TOKENS // 256}
    stock, fused = compare(tmp_path, words=248, gradient_accumulation_steps=1, **sizes)
    print(f"Peak MiB: stock {stock['peak'] / 2**20:.0f}, patched {fused['peak'] / 2**20:.0f}")
    assert stock["peak"] - fused["peak"] > TOKENS * VOCAB * 4


def test_lora_gives_the_stock_losses(tmp_path):
    compare(tmp_path, fine_tuning="lora", lora=True, gradient_accumulation_steps=2)


def test_dpo_gives_the_stock_losses(tmp_path):
    compare(tmp_path, stage="DPO", max_prompt_len=16, gradient_accumulation_steps=1)


def test_sft_on_two_tensor_ranks_gives_the_stock_losses(tmp_path):
    compare(tmp_path, ranks=2, tensor_model_parallel_size=2, gradient_accumulation_steps=1)
