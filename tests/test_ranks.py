"""Runs the tests that are marked for several ranks, one launch for each layout."""

import os
import shlex
from collections import Counter
from pathlib import Path

import pytest
from layouts import LAYOUTS, ranks_of

from paddle_tp.cli.launch import launch


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_rank_passes(layout):
    passed = Counter()
    launch(
        "layouts:run_tests",
        {"layout": layout, "arguments": shlex.split(os.environ.get("RANK_PYTEST_ARGS", ""))},
        ranks_of(layout),
        lambda event: passed.update([event["rank"]]),
        timeout=400,
        path=str(Path(__file__).parent),
    )
    assert len(passed) == ranks_of(layout)
    assert len(set(passed.values())) == 1
    print(f"{passed[0]} tests passed on each of {len(passed)} ranks")
