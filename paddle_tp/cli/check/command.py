"""`paddle-tp check`: chooses the layout, starts the ranks, and sets the exit status."""

import json
import sys
import tempfile
from argparse import Namespace

from paddle_tp._tools.launch import CommandError, launch
from paddle_tp.cli.check import machine
from paddle_tp.cli.check.findings import Findings
from paddle_tp.cli.check.table import render
from paddle_tp.cli.devices import check_ranks, default_ranks, device_count

TIMEOUT_SECONDS = 900


def run(arguments: Namespace) -> int:
    degrees = degrees_of(arguments)
    ranks = check_ranks(degrees["tensor"] * degrees["pipeline"])
    findings = Findings(machine.describe(), degrees)
    print(f"Checking on {ranks} rank{'s' * (ranks > 1)}...", file=sys.stderr)
    with tempfile.TemporaryDirectory(prefix="paddle-tp-") as folder:
        job, settings = "paddle_tp.cli.check.suite:job", {"degrees": degrees, "folder": folder}
        try:
            launch(job, settings, ranks, findings.add, timeout=TIMEOUT_SECONDS)
        except CommandError as error:
            findings.crash = error
            print(error, file=sys.stderr)
    summary = findings.summary()
    print(json.dumps(summary) if arguments.json else render(summary))
    return 0 if summary["passed"] else 1


def degrees_of(arguments: Namespace) -> dict[str, int]:
    """Without a flag, up to two tensor ranks in each of two stages, as the devices allow."""
    if arguments.tensor or arguments.pipeline:
        return {"tensor": arguments.tensor or 1, "pipeline": arguments.pipeline or 1}
    return {"tensor": default_ranks(), "pipeline": 2 if (device_count() or 4) >= 4 else 1}
