"""The examples run as they are, and learn."""

import runpy
import sys
from pathlib import Path

import pytest

from support.layouts import LAYOUTS

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def losses_of(monkeypatch, capsys):
    def run(name, *options):
        monkeypatch.setattr(sys, "argv", [name, *map(str, options)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        lines = capsys.readouterr().out.splitlines()
        return [float(line.split()[-1]) for line in lines if line.startswith("step ")]

    return run


def test_the_plain_loop_learns(losses_of):
    losses = losses_of("train.py", "--steps", 8)
    assert len(losses) == 8 and losses[-1] < losses[0] - 0.5


@pytest.mark.slow
@pytest.mark.on("pipeline2", "tensor2-pipeline2")
def test_the_pipeline_learns(losses_of, running_on):
    tensor = LAYOUTS[running_on].get("tensor", 1)
    losses = losses_of("pipeline.py", "--tensor", tensor, "--steps", 3)
    assert len(losses) == 3 and losses[-1] < losses[0] - 0.1
