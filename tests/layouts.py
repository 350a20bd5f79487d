"""The layouts that tests run on, and the job that each of their ranks runs."""

import contextlib
import io
import math
import os
from pathlib import Path

LAYOUTS = {
    "2": {"tensor": 2},
    "3": {"tensor": 3},
    "4": {"tensor": 4},
    "data2-tensor2": {"data": 2, "tensor": 2},
    "data2-tensor4": {"data": 2, "tensor": 4},
}


def ranks_of(layout):
    return math.prod(LAYOUTS[layout].values())


def run_tests(settings, report):
    import pytest

    import paddle_tp as tp
    from paddle_tp.cli.launch import CommandError

    layout = os.environ["PADDLE_TP_TEST_LAYOUT"] = settings["layout"]
    tp.init(**LAYOUTS[layout])

    class Reporter:
        def pytest_runtest_logreport(self, report):
            if report.when == "call" and report.passed:
                send({"passed": report.nodeid})

    send, output = report, io.StringIO()
    arguments = ["-x", "-q", "--tb=short", "-p", "no:cacheprovider", *settings["arguments"]]
    # Collecting is slow on a crowded machine, and a named layout concerns few files.
    tests = sorted(Path(__file__).parent.glob("test_*.py"))
    files = [str(path) for path in tests if layout in path.read_text()]
    with contextlib.redirect_stdout(output):
        status = pytest.main([*files, *arguments], plugins=[Reporter()])
    if status:
        raise CommandError(output.getvalue())
