"""`paddle-tp check`: starts the ranks that run `checks`, and reports what they find."""

import ctypes
import json
import math
import os
import platform
import sys
import tempfile
import textwrap
from argparse import Namespace
from importlib import metadata
from typing import Any

import numpy as np
import paddle

from paddle_tp import __version__
from paddle_tp._overrides import mkl
from paddle_tp._overrides import report as overrides
from paddle_tp._paddle import devices
from paddle_tp._paddle.modes import device_type
from paddle_tp._tools.launch import CommandError, launch
from paddle_tp.cli.limits import check_ranks
from paddle_tp.kernels import select
from paddle_tp.kernels.cpu.backend import CpuBackend

TIMEOUT_SECONDS = 900
_WIDTH, _NAME_WIDTH, _CELL_WIDTH = 100, 36, 11
_PROBLEMS_SHOWN = 3


def run(arguments: Namespace) -> int:
    degrees = degrees_of(arguments)
    ranks = check_ranks(degrees["tensor"] * degrees["pipeline"], devices.device_count())
    findings = Findings(describe_machine(), degrees)
    print(f"Checking on {ranks} rank{'s' * (ranks > 1)}...", file=sys.stderr)
    with tempfile.TemporaryDirectory(prefix="paddle-tp-") as folder:
        job, settings = "paddle_tp.cli.checks:job", {"degrees": degrees, "folder": folder}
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
    available = devices.device_count() or 4
    return {"tensor": min(available, 2), "pipeline": 2 if available >= 4 else 1}


class Findings:
    def __init__(self, machine: dict[str, Any], degrees: dict[str, int]) -> None:
        self.machine, self.degrees = machine, degrees
        self.crash: CommandError | None = None
        self._backends: dict[str, dict[str, str | None]] = {}
        self._results: dict[tuple[str, str], list[dict[str, Any]]] = {}

    def add(self, event: dict[str, Any]) -> None:
        """Each rank first announces the back ends and the checks, and then gives each result."""
        if "checks" in event:
            self._backends = event["backends"]
            for name, dtype in event["checks"]:
                self._results.setdefault((name, dtype), [])
        else:
            self._results[event["name"], event["dtype"]].append(event)

    def summary(self) -> dict[str, Any]:
        checks = [self._verdict(*key, results) for key, results in self._results.items()]
        problems = [*self._cuda_problems(), *_mismatches(checks)]
        if self.crash is not None:
            stopped = next((check for check in checks if check["status"] == "not run"), None)
            if stopped is not None:
                stopped["status"] = "failed"
            where = f"{stopped['name']} in {stopped['dtype']}" if stopped else "A rank"
            problems.append(f"{where} failed: {self.crash.gist}")
        return {
            "passed": not problems and {check["status"] for check in checks} == {"ok"},
            "problems": problems,
            **self.machine,
            **self.degrees,
            "backends": self._backends,
            "checks": checks,
            "overrides": overrides.summary(),
            "missing_names": sorted({error.target for error in overrides.missing_names()}),
            "crash": self.crash and str(self.crash),
        }

    def _verdict(self, name: str, dtype: str, results: list[dict[str, Any]]) -> dict[str, Any]:
        """The worst rank's result."""
        if len(results) < math.prod(self.degrees.values()):
            return {"name": name, "dtype": dtype, "status": "not run"}
        worst = max(results, key=lambda result: result["error"])
        status = "ok" if worst["error"] <= worst["tolerance"] else "mismatch"
        error = worst["error"] if math.isfinite(worst["error"]) else None  # JSON has no infinity
        return worst | {"status": status, "error": error}

    def _cuda_problems(self) -> list[str]:
        if not self.machine["nvidia_gpus"] or self.machine["device"] not in ("cpu", "gpu"):
            return []
        if self.machine["device"] == "cpu":
            return [
                "There is an NVIDIA GPU, but this Paddle does not use it. Install a GPU build of "
                "Paddle, or set CUDA_VISIBLE_DEVICES= to check only the CPU."
            ]
        reasons = self._backends.get("cuda", {})
        if failed := [dtype for dtype, reason in reasons.items() if reason and dtype != "float64"]:
            return [f"The CUDA back end cannot start in {', '.join(failed)}: {reasons[failed[0]]}."]
        return []


def _mismatches(checks: list[dict[str, Any]]) -> list[str]:
    return [
        f"{check['name']} in {check['dtype']}: {check['quantity']} on rank {check['rank']} is "
        + ("not finite" if check["error"] is None else f"off by {check['error']:.1e}")
        + f", where {check['tolerance']:.0e} is allowed."
        for check in checks
        if check["status"] == "mismatch"
    ]


def describe_machine() -> dict[str, Any]:
    """What a bug report needs to know."""
    device, (gpus, driver) = device_type(), _nvidia_driver()
    versions = {
        "paddle_tp": __version__,
        "Paddle": paddle.__version__,
        "Python": platform.python_version(),
        "NumPy": np.__version__,
        "Triton": _installed("triton"),
        "torch": _installed("torch"),
    }
    if paddle.is_compiled_with_cuda():
        versions |= {"CUDA": paddle.version.cuda(), "NCCL": str(paddle.version.nccl())}
    if driver is not None:
        versions["CUDA driver"] = driver
    return {
        "versions": versions,
        "platform": platform.platform(),
        "device": device,
        "device_name": _device_name(device),
        "nvidia_gpus": gpus,
        "mkl_debug_cpu_type": os.environ.get(mkl.VARIABLE),
    }


def _nvidia_driver() -> tuple[int, str | None]:
    """The visible GPUs and the driver's CUDA version. A CPU build of Paddle would see neither."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0, None
    count, version = ctypes.c_int(0), ctypes.c_int(0)
    driver.cuDriverGetVersion(ctypes.pointer(version))
    if driver.cuInit(0) == 0:
        driver.cuDeviceGetCount(ctypes.pointer(count))
    return count.value, f"{version.value // 1000}.{version.value % 1000 // 10}"


def _device_name(device: str) -> str:
    if device == "gpu":
        major, minor = paddle.device.cuda.get_device_capability()
        return f"{paddle.device.cuda.get_device_name()}, compute capability {major}.{minor}"
    if select.obstacle("cpu", "float32", device) is None:
        return f"cpu with {CpuBackend().instruction_set}"
    return device


def _installed(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def render(summary: dict[str, Any]) -> str:
    """One screen of text."""
    lines = *_heading(summary), *_rows(summary["checks"]), *summary["overrides"]
    return "\n".join([*lines, *_verdict(summary)])


def _heading(summary: dict[str, Any]) -> list[str]:
    versions = ", ".join(f"{name} {at or 'absent'}" for name, at in summary["versions"].items())
    setting = summary["mkl_debug_cpu_type"]
    strict = " (strict ranks)" if summary["device"] == "cpu" else ""
    lines = [
        versions,
        f"{summary['platform']}; {mkl.VARIABLE}"
        + (" is not set" if setting is None else f"={setting}"),
        "tensor {tensor} x pipeline {pipeline} on {device_name}".format(**summary) + strict,
    ]
    for name, reasons in summary["backends"].items():
        if all(reasons.values()):
            lines.append(_short(f"{name}: not available: {reasons['float32']}."))
    return lines


def _rows(checks: list[dict[str, Any]]) -> list[str]:
    dtypes = list(dict.fromkeys(check["dtype"] for check in checks))
    rows = {"relative error": {dtype: dtype for dtype in dtypes}} if checks else {}
    for check in checks:
        rows.setdefault(check["name"], {})[check["dtype"]] = _cell(check)
    return [
        name.ljust(_NAME_WIDTH)
        + "".join(cells.get(dtype, "").rjust(_CELL_WIDTH) for dtype in dtypes).rstrip()
        for name, cells in rows.items()
    ]


def _cell(check: dict[str, Any]) -> str:
    if check["status"] == "ok":
        return f"{check['error']:.1e}"
    return check["status"] if check["status"] == "not run" else check["status"].upper()


def _verdict(summary: dict[str, Any]) -> list[str]:
    if not summary["passed"]:
        problems = summary["problems"]
        count = f"{len(problems)} problem{'s' * (len(problems) != 1)}"
        more = " --json lists them all." if len(problems) > _PROBLEMS_SHOWN else ""
        return [*map(_short, problems[:_PROBLEMS_SHOWN]), f"The check failed, with {count}.{more}"]
    if min(summary["tensor"], summary["pipeline"]) > 1:
        return ["All checks passed."]
    return [
        "Not checked: tensor parallelism inside a pipeline, which takes --tensor 2 --pipeline 2.",
        "All checks passed.",
    ]


def _short(text: str) -> str:
    return textwrap.shorten(text, 3 * _WIDTH, placeholder=" ...")
