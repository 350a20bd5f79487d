"""Runs one library's tests that are marked `on(layout)`, in one launch of real ranks."""

import contextlib
import io
import math
import os
import shlex
from collections import Counter
from pathlib import Path

import pytest

import paddle_tp as tp
from paddle_tp.cli.launch import CommandError, launch

HERE = Path(__file__).parent
LAYOUTS = {"2": {"tensor": 2}, "data2": {"data": 2}, "pipeline2": {"pipeline": 2}}


def assert_every_rank_passes(folder, layout):
    passed, ranks = Counter(), math.prod(LAYOUTS[layout].values())
    arguments = [str(HERE / folder), *shlex.split(os.environ.get("RANK_PYTEST_ARGS", ""))]
    launch(
        "launches:run_tests",
        {"layout": layout, "arguments": arguments},
        ranks,
        lambda event: passed.update([event["rank"]]),
        timeout=500,
        path=str(HERE),
    )
    assert len(passed) == ranks and len(set(passed.values())) == 1


def run_tests(settings, send):
    layout = os.environ["PADDLE_TP_TEST_LAYOUT"] = settings["layout"]
    tp.init(**LAYOUTS[layout])

    class Reporter:
        def pytest_runtest_logreport(self, report):
            if report.when == "call" and report.passed:
                send({"passed": report.nodeid})

    options = ["-x", "-q", "--tb=short", "--show-capture=no", "-p", "no:cacheprovider"]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = pytest.main([*options, "-W", "ignore", *settings["arguments"]], [Reporter()])
    if status:
        raise CommandError(output.getvalue())
