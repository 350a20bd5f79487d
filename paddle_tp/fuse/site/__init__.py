"""What `paddle-tp run` does inside each Python process of its command.

This folder goes first on the command's PYTHONPATH, where Python finds `sitecustomize`. Nothing
imports Paddle until the process itself imports a Trainer. Such a process leaves its summary in a
temporary folder. The outermost Python, which is often a launcher, prints one of them as it ends.
"""

import atexit
import contextlib
import functools
import importlib
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from types import ModuleType
from typing import Any

from paddle_tp._overrides import table

OPTIONS, COMMAND, _SUMMARIES = "PADDLE_TP_RUN", "PADDLE_TP_RUN_PID", "PADDLE_TP_RUN_SUMMARIES"


def start() -> None:
    options, process = json.loads(os.environ[OPTIONS]), os.getpid()
    # The folder is made only as a process ends, so a job that is killed leaves none behind.
    name = f"paddle-tp-{process}-{os.urandom(8).hex()}"
    folder = Path(os.environ.setdefault(_SUMMARIES, str(Path(tempfile.gettempdir(), name))))
    if folder.name.startswith(f"paddle-tp-{process}-"):  # which still holds after an exec
        atexit.register(_print_summary, folder, process)

    @functools.cache
    def patch_once() -> None:
        patching = importlib.import_module("paddle_tp.fuse.patching")
        summary = functools.partial(patching.summary, patching.patch_trainers(**options))
        atexit.register(_leave_summary, folder, summary)

    table.TRAINERS.on_import(lambda module: patch_once())
    for row, repair in (
        (table.CPU_TRAINER, "repair_trainer"),
        (table.CPU_LAUNCHER, "repair_launcher"),
        (table.CPU_DPO, "repair_dpo"),
    ):
        row.on_import(functools.partial(_on_cpu, repair))


def _on_cpu(repair: str, module: ModuleType) -> None:
    repairs = importlib.import_module("paddle_tp.fuse.site.cpu")
    if repairs.has_only_cpus():
        getattr(repairs, repair)(module)


def _rank() -> int:
    return int(os.environ.get("PADDLE_TRAINER_ID", 0))


def _leave_summary(folder: Path, summary: Any) -> None:
    if (found := summary()) is not None:
        with contextlib.suppress(OSError):
            os.kill(int(folder.name.split("-")[2]), 0)  # only asks whether its reader still runs
            folder.mkdir(0o700, exist_ok=True)
            (folder / str(os.getpid())).write_text(json.dumps([_rank(), *found]))


def _print_summary(folder: Path, process: int) -> None:
    """That of the first rank that saw a loss, which in a pipeline is on the last stage."""
    if os.getpid() != process:  # a fork
        return
    found = [json.loads(text) for path in folder.glob("*") if (text := path.read_text())]
    shutil.rmtree(folder, ignore_errors=True)
    is_the_job = "paddle" in sys.modules or os.environ.get(COMMAND) == str(process)
    if not found and is_the_job:
        found = [[_rank(), False, "no loss was fused: no process reported a Trainer."]]
    if any(rank == 0 for rank, _, _ in found):
        line = min(found, key=lambda each: (not each[1], each[0]))[2]
        print(f"paddle-tp run: {line}", file=sys.stderr, flush=True)
