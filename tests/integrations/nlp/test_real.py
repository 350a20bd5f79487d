"""A pretrained model, and the fine-tuning script."""

import hashlib
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import paddle
import pytest
from scipy.special import logsumexp
from tokenizers import Tokenizer, models, pre_tokenizers

from support.steps import VOCAB, no_logits, patched, weights
from support.tiny import tiny

SCRIPTS = Path(__file__).parents[3] / "scripts"
TEXT = "\n\n".join(topics[name] for name in ("objects", "execmodel", "exceptions"))
# By the text's checksum, since Python's documentation changes between releases.
FLOAT64_LOSS = {"d740d1890a7f": 2.333618}


@pytest.fixture
def finetune(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    import finetune

    return finetune


def test_smollm2_gives_the_float64_loss(finetune):
    folder = finetune.model_folder(finetune.SMOLLM2)
    model, ids = finetune.load_model(folder), np.array(finetune.encode(folder, TEXT)[:2049])
    model.train()
    hidden = []
    model.lm_head.register_forward_pre_hook(lambda layer, inputs: hidden.append(inputs[0].numpy()))
    with patched(model), no_logits(model.lm_head), paddle.no_grad():
        loss = model(paddle.to_tensor(ids[None, :-1]), labels=paddle.to_tensor(ids[None, 1:]))[0]
    logits = hidden[0][0].astype("float64") @ model.lm_head.weight.numpy().astype("float64").T
    expected = (logsumexp(logits, -1) - logits[np.arange(2048), ids[1:]]).mean()
    assert float(loss) == pytest.approx(expected, abs=2e-5)
    known = FLOAT64_LOSS.get(hashlib.sha256(TEXT.encode()).hexdigest()[:12], expected)
    assert float(loss) == pytest.approx(known, abs=2e-5)


def run_script(*arguments):
    command = [sys.executable, SCRIPTS / "finetune.py", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=400)


@pytest.fixture
def folder(tmp_path):
    words = [f"w{index}" for index in range(VOCAB)]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    tiny().save_pretrained(str(tmp_path))
    (tmp_path / "text").write_text(" ".join(words[:8] * 9))
    return tmp_path


@pytest.mark.parametrize(("ranks", "parallel"), [(1, "data"), (2, "data"), (2, "tensor")])
def test_the_script_trains_alike_with_and_without_the_patch(folder, ranks, parallel, finetune):
    done = run_script(
        *(folder / "text", "--model", folder, "--ranks", ranks, "--parallel", parallel),
        *("--steps", 3, "--length", 8, "--learning-rate", 0.01, "--save", folder / "tuned"),
    )
    assert done.returncode == 0, done.stderr
    stock, fused = (
        [float(cell) for cell in line.split("|")[2:-1]] for line in done.stdout.splitlines()[-2:]
    )
    assert fused[:2] == pytest.approx(stock[:2], abs=1e-4) and fused[1] < fused[0] - 0.1
    before, after = (weights(finetune.load_model(str(f))) for f in (folder, folder / "tuned"))
    assert 0 < np.abs(after["lm_head.weight"] - before["lm_head.weight"]).max() < 0.05


def test_the_script_says_when_the_text_is_too_short(folder):
    done = run_script(folder / "text", "--model", folder)
    assert done.returncode == 1 and "has 72 tokens, and one step takes 257" in done.stderr
