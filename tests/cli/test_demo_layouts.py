"""The demo trains to the one-process run's numbers on every layout, and moves between them."""

import os

import pytest

from paddle_tp import pipeline
from paddle_tp.cli.demo.gpt import BLOCKS, HIDDEN
from paddle_tp.cli.demo.train import MAX_NORM
from support.demo_runs import MORE, STEPS, assert_follows, one_process_run, run_here
from support.layouts import LAYOUTS

RUNS = [
    ("2", "1d", 1),
    ("2", "sequence", 1),
    ("3", "sequence", 1),
    ("4", "1d", 1),
    ("4", "sequence", 1),
    ("4", "2d", 1),
    ("8", "3d", 1),
    ("data2-tensor4", "2d", 1),
    ("pipeline2", "1d", 1),
    ("pipeline4", "1d", 1),
    ("pipeline4", "1d", 2),
    ("tensor2-pipeline2", "1d", 1),
    ("data2-pipeline2", "1d", 1),
    ("data2-tensor2-pipeline2", "sequence", 1),
]


def parameters_held(layout, tensor=1, pipeline_degree=1, vocab=4096):
    side = 2 if layout in ("2d", "3d") else 1
    block = 12 * HIDDEN**2 // tensor + 6 * HIDDEN // side
    table = vocab * HIDDEN // tensor * (pipeline.is_first_stage() or pipeline.is_last_stage())
    return BLOCKS // pipeline_degree * block + table + 2 * HIDDEN // side * pipeline.is_last_stage()


@pytest.mark.parametrize(
    ("ranks", "layout", "interleave"),
    [pytest.param(*run, marks=pytest.mark.on(run[0])) for run in RUNS],
)
def test_the_demo_matches_one_process(shared_folder, ranks, layout, interleave):
    degrees, expected = {"tensor": 1} | LAYOUTS[ranks], one_process_run(shared_folder)
    options = [f"--{name}={value}" for name, value in degrees.items()]
    options += ["--layout", layout, "--interleave", interleave]
    assert min(expected["grad_norms"]) > MAX_NORM

    # The latest checkpoint is that of the run before this one, on another layout.
    saved = shared_folder / "checkpoints"
    latest = max(saved.glob("*/checkpoint.json"), key=os.path.getmtime).parent
    checkpoints = [latest] if layout in ("2d", "3d") or interleave > 1 else []
    for checkpoint in [saved / "1"] if ranks == "tensor2-pipeline2" else checkpoints:
        resumed = run_here(shared_folder, *options, "--steps", MORE, "--resume", checkpoint)
        assert_follows(resumed, expected, STEPS)
        assert resumed["summary"]["eval_loss"] == pytest.approx(expected["eval_loss"], abs=1e-4)

    target = saved / f"{ranks}-{layout}-{interleave}"
    run = run_here(shared_folder, *options, "--steps", STEPS, "--save", target)
    assert_follows(run, expected)
    assert run["summary"]["backend"] == "cpu"
    if ranks != "3":
        held = parameters_held(layout, degrees["tensor"], degrees.get("pipeline", 1))
        assert run["parameters"] == held
