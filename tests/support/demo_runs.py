"""The demo, as a command and as a job inside a launch that is running already."""

import json
import subprocess
import sys

import numpy as np
import paddle.distributed as dist
import pytest

from paddle_tp.cli import main
from paddle_tp.cli.demo import command as demo
from paddle_tp.cli.demo import train
from paddle_tp.cli.demo.text import Corpus, read_text

STEPS, MORE = 10, 2


def command(*arguments, **options):
    full = [sys.executable, "-m", "paddle_tp", *map(str, arguments)]
    return subprocess.run(full, capture_output=True, text=True, timeout=400, **options)


def demo_json(*arguments):
    result = command("demo", "--json", *arguments)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


def one_process_run(folder):
    """STEPS + MORE steps without a break. A checkpoint after STEPS is left in the folder too."""
    path = folder / "one-process.json"
    if not path.exists():
        demo_json("--tensor", 1, "--steps", STEPS, "--save", folder / "checkpoints" / "1")
        path.write_text(json.dumps(demo_json("--tensor", 1, "--steps", STEPS + MORE)))
    return json.loads(path.read_text())


def run_here(folder, *options):
    """What `paddle-tp demo` has each rank do, with the settings that it would derive."""
    arguments = main.parser().parse_args(["demo", *map(str, options)])
    corpus, events = Corpus.of(read_text(None)), []
    np.save(ids := folder / f"ids-{dist.get_rank()}.npy", corpus.ids)
    train.job(demo.settings_of(arguments) | {"ids": ids, "vocab": corpus.vocab}, events.append)
    *steps, final = events
    return final | {
        "losses": [step["loss"] for step in steps],
        "grad_norms": [step["grad_norm"] for step in steps],
    }


def assert_follows(run, expected, start=0):
    steps = slice(start, start + len(run["losses"]))
    assert run["losses"] == pytest.approx(expected["losses"][steps], abs=1e-4)
    assert run["grad_norms"] == pytest.approx(expected["grad_norms"][steps], rel=1e-4)
