"""`paddle-tp bench`: time and peak memory, each contender in a fresh process."""

import json
import os
from argparse import Namespace
from typing import Any

from tqdm import tqdm

from paddle_tp._paddle.modes import device_type
from paddle_tp._tools.launch import CommandError, launch
from paddle_tp.cli.limits import bench_bytes, check_memory

CONTENDERS = {
    "floor": "floor (three matmuls)",
    "paddle_tp": "paddle_tp",
    "unfused": "unfused Paddle",
}
# How many [tokens, vocab] arrays each holds at once.
LOGITS_HELD = {"floor": 1, "paddle_tp": 0, "unfused": 3}


def run(arguments: Namespace) -> int:
    settings = {name: getattr(arguments, name) for name in ("tokens", "hidden", "vocab", "dtype")}
    results: dict[str, dict[str, Any]] = {name: {} for name in CONTENDERS}
    for name in tqdm(CONTENDERS, "measuring", leave=False, disable=None):
        job = settings | {"name": name, "repeats": 3}
        try:
            if device_type() == "cpu":  # a device's allocator refuses by itself
                check_memory("It", bench_bytes(arguments, LOGITS_HELD[name]))
            launch("paddle_tp._tools.workloads:job", job, 1, results[name].update)
        except CommandError as error:
            if name == "paddle_tp":
                raise
            # The others hold the full logits, and may well run out of memory where we do not.
            results[name] = {"error": error.gist}
    floor = results["floor"].get("seconds")
    summary = settings | {
        "backend": results["paddle_tp"]["backend"],
        "device": results["paddle_tp"]["device"],
        "threads": os.environ.get("OMP_NUM_THREADS", "1"),
        "results": {name: _row(name, result, floor) for name, result in results.items()},
    }
    print(json.dumps(summary) if arguments.json else _table(summary))
    return 0


def _row(name: str, result: dict[str, Any], floor: float | None) -> dict[str, Any]:
    if "error" in result:
        return result
    return {
        "seconds": result["seconds"],
        "ratio_to_floor": result["seconds"] / floor if floor else None,
        "extra_peak_mib": None if name == "floor" else result["extra_mib"],
    }


def _table(summary: dict[str, Any]) -> str:
    lines = [
        "Forward and backward: N={tokens}, H={hidden}, V={vocab}, {dtype}; {backend} back end on "
        "{device}, OMP_NUM_THREADS={threads}".format(**summary),
        f"{'':24}{'seconds':>9}{'x floor':>9}{'peak MiB beyond the gradients':>31}",
    ]
    for name, row in summary["results"].items():
        if "error" in row:
            lines.append(f"{CONTENDERS[name]:24}  failed: {row['error']}")
            continue
        ratio = "" if row["ratio_to_floor"] is None else f"{row['ratio_to_floor']:.2f}"
        memory = "" if row["extra_peak_mib"] is None else f"{row['extra_peak_mib']:.0f}"
        lines.append(f"{CONTENDERS[name]:24}{row['seconds']:9.3f}{ratio:>9}{memory:>31}")
    return "\n".join(lines)
