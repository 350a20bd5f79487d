"""Lets contenders take turns, though they live in different processes.

A machine's speed drifts, so each round runs every contender once, and its fastest run counts.
A process waits for the file that is named after its next turn, and then makes the following one.
"""

import os
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from paddle_tp._tools.launch import Report, launch
from paddle_tp._tools.measure import measure

Results = dict[str, dict[str, float]]
_SETTLE_SECONDS = 0.3  # an idle pool of threads spins for up to 0.2 s


@dataclass(frozen=True)
class Process:
    rounds: Mapping[str, int]  # by contender
    python: str = sys.executable
    environment: Mapping[str, str] = field(default_factory=dict)


def compete(
    processes: Sequence[Process], settings: dict[str, Any], threads: int = 1, ranks: int = 1
) -> Results:
    """Each contender's least seconds and largest extra memory, both of its worst rank."""
    schedule: list[tuple[int, str | None]] = [(i, None) for i in range(len(processes))]  # set-up
    for done in range(max(max(process.rounds.values()) for process in processes)):
        for i, process in enumerate(processes):
            schedule += [(i, name) for name, rounds in process.rounds.items() if done < rounds]
    events: list[dict[str, Any]] = []

    def start(i: int) -> None:
        turns = [(turn, name) for turn, (owner, name) in enumerate(schedule) if owner == i]
        try:
            launch(
                "benchmark_turns:job",
                settings | {"turns": turns, "folder": folder, "last": len(schedule)},
                ranks,
                events.append,
                python=processes[i].python,
                environment={"OMP_NUM_THREADS": str(threads), **processes[i].environment},
                path=str(Path(__file__).parent),
            )
        except BaseException:
            Path(folder, "failed").touch()
            raise

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(processes)) as pool:
        Path(folder, "0").touch()
        list(pool.map(start, range(len(processes))))
    results: Results = {}
    for turn, (_, name) in enumerate(schedule):
        if name is not None:
            own = [event for event in events if event["turn"] == turn]
            seconds, memory = (max(event[key] for event in own) for key in ("seconds", "extra_mib"))
            best = results.setdefault(name, {"seconds": seconds, "extra_mib": memory})
            best["seconds"] = min(best["seconds"], seconds)
            best["extra_mib"] = max(best["extra_mib"], memory)
    return results


def job(settings: dict[str, Any], report: Report) -> None:
    from contenders import CONTENDERS, RANKS, barrier, problem_of

    folder = Path(settings["folder"])
    problem = problem_of(settings)
    for turn, name in settings["turns"]:
        if not _wait_for(folder / str(turn)):
            return
        if name is None:
            names = dict.fromkeys(name for _, name in settings["turns"] if name)
            workloads = {name: CONTENDERS[name](problem) for name in names}
        else:
            if RANKS > 1 or os.environ["OMP_NUM_THREADS"] != "1":
                time.sleep(_SETTLE_SECONDS)
            barrier()
            report(measure(workloads[name], settings.get("repeats", 1)) | {"turn": turn})
        barrier()
        (folder / str(turn + 1)).touch()
    _wait_for(folder / str(settings["last"]))  # to exit is work too


def _wait_for(path: Path) -> bool:
    """False if another process has failed."""
    while not path.exists():
        if path.with_name("failed").exists():
            return False
        time.sleep(0.1)
    return True
