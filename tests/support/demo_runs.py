"""The demo's training, inside a launch that is running already and in a process of its own."""

import functools
import json
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from filelock import FileLock

from paddle_tp.cli import demo, main
from paddle_tp.cli.corpus import Corpus, read_text
from support.jobs import run_job

STEPS, MORE = 3, 2
FEW_BLOCKS = 2  # a step on many ranks costs what its blocks' collectives cost


@functools.cache
def default_corpus():
    return Corpus.of(read_text(None))


def run_here(blocks, *options):
    """What `paddle-tp demo` has each rank do, with the settings that it would derive."""
    arguments = main.parser().parse_args(["demo", *map(str, options)])
    corpus, events = default_corpus(), []
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(demo, "BLOCKS", blocks):
        np.save(ids := Path(folder) / "ids.npy", corpus.ids)
        demo.job(demo.settings_of(arguments) | {"ids": ids, "vocab": corpus.vocab}, events.append)
    *steps, final = events
    return final | {
        "losses": [step["loss"] for step in steps],
        "grad_norms": [step["grad_norm"] for step in steps],
    }


def runs_job(settings, report):
    for options in settings["runs"]:
        report(run_here(settings["blocks"], "--tensor", 1, *options))


def run_alone(record, blocks, *runs):
    """In one fresh process. Of all the callers that name one `record`, only the first runs."""
    with FileLock(f"{record}.lock"):
        if not record.exists():
            settings = {"blocks": blocks, "runs": [list(map(str, options)) for options in runs]}
            record.write_text(json.dumps(run_job(runs_job, settings, 1)))
        return json.loads(record.read_text())


def one_process_run(folder, blocks=demo.BLOCKS):
    """STEPS + MORE steps without a break, and under "checkpoint" the folder of one after STEPS."""
    checkpoint = folder / f"demo-one-process-{blocks}"
    runs = ["--steps", STEPS + MORE], ["--steps", STEPS, "--save", checkpoint]
    return run_alone(checkpoint.with_suffix(".json"), blocks, *runs)[0] | {"checkpoint": checkpoint}


def assert_follows(run, expected, start=0):
    steps = slice(start, start + len(run["losses"]))
    assert run["losses"] == pytest.approx(expected["losses"][steps], abs=1e-4)
    assert run["grad_norms"] == pytest.approx(expected["grad_norms"][steps], rel=1e-4)
