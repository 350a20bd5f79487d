"""The demo trains to the one-process run's numbers on every layout, and moves between them."""

import pytest

from paddle_tp import pipeline
from paddle_tp.cli.demo import MAX_NORM
from paddle_tp.cli.model import BLOCKS, HEAD_SIZE, HEADS
from support.demo_runs import (
    FEW_BLOCKS,
    MORE,
    STEPS,
    assert_follows,
    one_process_run,
    run_alone,
    run_here,
)
from support.layouts import LAYOUTS

pytestmark = pytest.mark.slow
HIDDEN = HEADS * HEAD_SIZE


def on(ranks, *values):
    return pytest.param(*values, marks=pytest.mark.on(ranks))


def blocks_on(ranks):
    return BLOCKS if ranks == "pipeline4" else FEW_BLOCKS  # interleaving needs them all


def reference(folder, ranks):
    return one_process_run(folder, blocks_on(ranks))


def run_on(ranks, layout, *options):
    degrees = {"tensor": 1} | LAYOUTS[ranks]
    flags = [
        f"--{name}={degrees[name]}" for name in degrees.keys() & {"tensor", "pipeline", "data"}
    ]
    return run_here(blocks_on(ranks), *flags, "--layout", *layout.split(), *options)


def parameters_held(layout, ranks, vocab=4096):
    degrees = LAYOUTS[ranks]
    tensor, side = degrees.get("tensor", 1), 2 if layout in ("2d", "3d") else 1
    block = 12 * HIDDEN**2 // tensor + 6 * HIDDEN // side
    table = vocab * HIDDEN // tensor * (pipeline.is_first_stage() or pipeline.is_last_stage())
    norm = 2 * HIDDEN // side * pipeline.is_last_stage()
    return blocks_on(ranks) // degrees.get("pipeline", 1) * block + table + norm


def assert_trains(ranks, layout, expected, *options):
    assert min(expected["grad_norms"]) > MAX_NORM  # so that clipping has a part in each step
    run = run_on(ranks, layout, "--steps", STEPS, *options)
    assert_follows(run, expected)
    assert run["summary"]["backend"] == "cpu"
    if ranks != "3":  # whose shards are uneven
        assert run["parameters"] == parameters_held(layout, ranks)


def assert_resumed(run, expected):
    assert_follows(run, expected, STEPS)
    assert run["summary"]["eval_loss"] == pytest.approx(expected["summary"]["eval_loss"], abs=1e-4)


@pytest.mark.parametrize(
    "layout",
    [
        on("3", "sequence"),
        on("data2", "1d"),
        on("tensor4-pipeline2", "2d"),
        on("data2-tensor2-pipeline2", "sequence"),
    ],
)
def test_the_demo_matches_one_process(shared_folder, running_on, layout):
    assert_trains(running_on, layout, reference(shared_folder, running_on))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        on("2", "1d", "sequence"),
        on("4", "sequence", "2d"),
        on("pipeline4", "1d", "1d --interleave 2"),
    ],
)
def test_a_run_goes_on_in_another_layout(shared_folder, running_on, first, second):
    expected, saved = (
        reference(shared_folder, running_on),
        shared_folder / f"demo-moved-{running_on}",
    )
    assert_trains(running_on, first, expected, "--save", saved)
    resumed = run_on(running_on, second, "--steps", MORE, "--resume", saved)
    assert_resumed(resumed, expected)
    assert resumed["parameters"] == parameters_held(second, running_on)


@pytest.mark.parametrize("layout", [on("pipeline2", "1d"), on("tensor2-pipeline2", "sequence")])
def test_a_checkpoint_of_one_process_resumes_on_ranks(shared_folder, running_on, layout):
    expected = reference(shared_folder, running_on)
    resumed = run_on(running_on, layout, "--steps", MORE, "--resume", expected["checkpoint"])
    assert_resumed(resumed, expected)


@pytest.mark.parametrize("layout", [on("tensor2-pipeline2", "1d"), on("8", "3d")])
def test_a_checkpoint_of_ranks_resumes_in_one_process(shared_folder, running_on, layout):
    expected, saved = (
        reference(shared_folder, running_on),
        shared_folder / f"demo-left-{running_on}",
    )
    assert_trains(running_on, layout, expected, "--save", saved)
    (resumed,) = run_alone(
        saved.with_suffix(".json"), FEW_BLOCKS, ["--steps", MORE, "--resume", saved]
    )
    assert_resumed(resumed, expected)
