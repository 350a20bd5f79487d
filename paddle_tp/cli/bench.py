"""`paddle-tp bench`: time and peak memory. Each step takes turns with the floor."""

import json
import os
from argparse import Namespace
from typing import Any

from tqdm import tqdm

from paddle_tp._paddle.modes import device_type
from paddle_tp._tools.launch import CommandError, launch
from paddle_tp.cli.limits import bench_bytes, check_memory

LABELS = {"floor": "floor", "paddle_tp": "paddle_tp", "unfused": "unfused Paddle"}
# How many [tokens, vocab] arrays each holds at once.
LOGITS_HELD = {"floor": 1, "paddle_tp": 0, "unfused": 3}
ROUNDS = 3


def run(arguments: Namespace) -> int:
    settings = {name: getattr(arguments, name) for name in ("tokens", "hidden", "vocab", "dtype")}

    def take_turns(*names: str) -> dict[str, Any]:
        """In a fresh process. Those that hold the full logits may run out of memory."""
        if device_type() == "cpu":  # a device's allocator refuses by itself
            check_memory("It", sum(bench_bytes(arguments, LOGITS_HELD[name]) for name in names))
        event: dict[str, Any] = {}
        job = settings | {"names": names, "rounds": ROUNDS}
        launch("paddle_tp._tools.workloads:job", job, 1, event.update)
        return event

    rows: dict[str, dict[str, Any]] = {name: {} for name in LABELS}
    with tqdm(desc="measuring", total=2, leave=False, disable=None) as progress:
        try:
            ours = take_turns("floor", "paddle_tp")
        except CommandError as error:
            rows["floor"], ours = {"error": error.gist}, take_turns("paddle_tp")
        rows |= _rows(ours["results"])
        progress.update()
        try:
            floor = [] if "error" in rows["floor"] else ["floor"]
            rows["unfused"] = _rows(take_turns(*floor, "unfused")["results"])["unfused"]
        except CommandError as error:
            rows["unfused"] = {"error": error.gist}
    summary = settings | {
        "backend": ours["backend"],
        "device": ours["device"],
        "threads": os.environ.get("OMP_NUM_THREADS", "1"),
        "floor": _floor(ours["device"], arguments.dtype),
        "results": rows,
    }
    print(json.dumps(summary) if arguments.json else _table(summary))
    return 0


def _floor(device: str, dtype: str) -> str:
    if device != "cpu":
        return f"the step's three bare matmuls, in {dtype}, through paddle.matmul on {device}"
    wide = dtype if dtype == "float64" else "float32"
    text = f"the step's three bare matmuls, in {wide}, through NumPy's BLAS"
    if wide != dtype:
        text += f", which has no {dtype}"
    if core := os.environ.get("OPENBLAS_CORETYPE"):
        text += f"; OPENBLAS_CORETYPE={core} may slow it"
    return text


def _rows(results: dict[str, dict[str, float]]) -> dict[str, dict[str, Any]]:
    floor = results.get("floor", {}).get("seconds")
    return {
        name: {
            "seconds": result["seconds"],
            "ratio_to_floor": result["seconds"] / floor if floor else None,
            "extra_peak_mib": None if name == "floor" else result["extra_mib"],
        }
        for name, result in results.items()
    }


def _table(summary: dict[str, Any]) -> str:
    lines = [
        "Forward and backward: N={tokens}, H={hidden}, V={vocab}, weight [V, H], {dtype}; "
        "{backend} back end on {device}, OMP_NUM_THREADS={threads}".format(**summary),
        f"The floor is {summary['floor']}.",
        f"{'':24}{'seconds':>9}{'x floor':>9}{'peak MiB beyond the gradients':>31}",
    ]
    for name, row in summary["results"].items():
        if "error" in row:
            lines.append(f"{LABELS[name]:24}  failed: {row['error']}")
            continue
        ratio = "" if row["ratio_to_floor"] is None else f"{row['ratio_to_floor']:.2f}"
        memory = "" if row["extra_peak_mib"] is None else f"{row['extra_peak_mib']:.0f}"
        lines.append(f"{LABELS[name]:24}{row['seconds']:9.3f}{ratio:>9}{memory:>31}")
    return "\n".join(lines)
