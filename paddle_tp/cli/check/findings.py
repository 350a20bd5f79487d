"""Gathers what the ranks report into one verdict."""

import math
from typing import Any

from paddle_tp._tools.launch import CommandError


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
        if not self.machine["nvidia_gpus"]:
            return []
        if self.machine["device"] != "gpu":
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
