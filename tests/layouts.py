"""The layouts that tests run on, and the job that each of their ranks runs."""

import contextlib
import io
import math
import os

LAYOUTS = {
    "2": {"tensor": 2},
    "3": {"tensor": 3},
    "4": {"tensor": 4},
    "8": {"tensor": 8},
    "9": {"tensor": 9},
    "data2": {"data": 2},
    "data2-tensor4": {"data": 2, "tensor": 4},
    "pipeline2": {"pipeline": 2},
    "pipeline4": {"pipeline": 4},
    "tensor2-pipeline2": {"tensor": 2, "pipeline": 2},
    "data2-pipeline2": {"data": 2, "pipeline": 2},
    "data2-tensor2-pipeline2": {"data": 2, "tensor": 2, "pipeline": 2},
}


PIPELINES = [name for name in LAYOUTS if "pipeline" in name]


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
    with contextlib.redirect_stdout(output):
        status = pytest.main([*settings["files"], *arguments], plugins=[Reporter()])
    if status:
        raise CommandError(output.getvalue())
