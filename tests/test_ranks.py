"""Runs the tests that are marked for several ranks, one launch for each layout.

A launch runs the files that this pytest run collected, or all of them if that was this file alone.
RANK_PYTEST_ARGS is passed on to the ranks' pytest.
"""

import os
import shlex
from collections import Counter
from pathlib import Path

import pytest
from demo_runs import MORE, STEPS, assert_follows, demo_json, one_process_run
from layouts import LAYOUTS, ranks_of

from paddle_tp.cli.launch import launch

HERE = Path(__file__).parent


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_rank_passes(layout, request, shared_folder):
    collected, passed = request.config.files_by_layout, Counter()
    files = sorted(collected.get(layout, ())) if collected else [str(HERE)]
    if not files:
        pytest.skip("none of the chosen files has a test for this layout")
    with_demo = not collected or any("test_demo_layouts" in name for name in files)
    expected = one_process_run(shared_folder) if with_demo else None
    arguments = shlex.split(os.environ.get("RANK_PYTEST_ARGS", ""))
    launch(
        "layouts:run_tests",
        {"layout": layout, "files": files, "arguments": arguments},
        ranks_of(layout),
        lambda event: passed.update([event["rank"]]),
        timeout=600,
        path=str(HERE),
    )
    assert len(passed) == ranks_of(layout)
    assert len(set(passed.values())) == 1
    print(f"{passed[0]} tests passed on each of {len(passed)} ranks")
    saved = list(shared_folder.glob(f"checkpoints/{layout}-*"))
    if saved and layout in ("tensor2-pipeline2", "8"):
        resumed = demo_json("--tensor", 1, "--steps", MORE, "--resume", saved[0])
        assert_follows(resumed, expected, STEPS)
