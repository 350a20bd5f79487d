"""Lets contenders take turns, though they live in different processes.

A machine's speed drifts, so each round runs every contender once, and its fastest run counts.
A process waits for the file that is named after its next turn, and then makes the following one.
"""

import importlib
import os
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from paddle_tp._tools.launch import Report, launch
from paddle_tp._tools.measure import keep_best, measure

Results = dict[str, dict[str, float]]
RANKS = int(os.environ.get("PADDLE_TRAINERS_NUM", "1"))
RANK = int(os.environ.get("PADDLE_TRAINER_ID", "0"))
# Peers allocate the full logits anew in each step, which huge pages make much cheaper.
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1", "THP_MEM_ALLOC_ENABLE": "1"}
_SLOWING = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")  # they would hold the floor back
_SETTLE_SECONDS = 0.3  # an idle pool of threads spins for up to 0.2 s


@dataclass(frozen=True)
class Process:
    rounds: Mapping[str, int]  # by contender
    python: str = sys.executable
    environment: Mapping[str, str] = field(default_factory=dict)
    ranks: int = 1


def compete(
    processes: Sequence[Process],
    settings: dict[str, Any],
    threads: int = 1,
    module: str = "contenders",
) -> Results:
    """Each contender's least seconds and largest other figures, all of its worst rank.

    The module's `workloads(names, settings)` makes a process's contenders.
    """
    for variable in _SLOWING:
        os.environ.pop(variable, None)
    schedule: list[tuple[int, str]] = []
    for done in range(max(max(process.rounds.values()) for process in processes)):
        for i, process in enumerate(processes):
            schedule += [(i, name) for name, rounds in process.rounds.items() if done < rounds]
    events: list[dict[str, Any]] = []

    def start(i: int) -> None:
        own = {"module": module, "folder": folder, "schedule": schedule, "process": i}
        try:
            launch(
                "benchmark_turns:job",
                settings | own | {"all_ranks": sum(process.ranks for process in processes)},
                processes[i].ranks,
                events.append,
                python=processes[i].python,
                environment={"OMP_NUM_THREADS": str(threads), **processes[i].environment},
                path=str(Path(__file__).parent),
            )
        except BaseException:
            if not Path(folder, "failed").exists():
                Path(folder, "failed").touch()
                raise

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(processes)) as pool:
        Path(folder, "0").touch()
        list(pool.map(start, range(len(processes))))
    results: Results = {}
    for turn, (_, name) in enumerate(schedule):
        ranks = [event["figures"] for event in events if event["turn"] == turn]
        worst = {key: max(figures[key] for figures in ranks) for key in ranks[0]}
        keep_best(results.setdefault(name, {}), worst)
    return results


def job(settings: dict[str, Any], report: Report) -> None:
    folder, process = Path(settings["folder"]), settings["process"]
    turns = {t: name for t, (owner, name) in enumerate(settings["schedule"]) if owner == process}
    module = importlib.import_module(settings["module"])
    workloads = module.workloads(list(dict.fromkeys(turns.values())), settings)

    def wait_for(pattern: str, count: int = 1, pause: float = 0.05) -> None:
        while len(list(folder.glob(pattern))) < count:
            if (folder / "failed").exists():
                sys.exit(1)  # the process that failed tells why
            time.sleep(pause)

    def meet(place: str, count: int, pause: float = 0.001) -> None:
        (folder / f"{place}.{process}.{RANK}").touch()
        wait_for(f"{place}.*", count, pause)

    meet("set-up", settings["all_ranks"], 0.05)
    for turn, name in turns.items():
        wait_for(str(turn))
        if RANKS > 1 or os.environ["OMP_NUM_THREADS"] != "1":
            time.sleep(_SETTLE_SECONDS)
        meet(f"before-{turn}", RANKS)
        report({"turn": turn, "figures": measure(workloads[name], settings.get("repeats", 1))})
        meet(f"after-{turn}", RANKS)
        (folder / str(turn + 1)).touch()
    wait_for(str(len(settings["schedule"])))  # to exit is work too


def markdown(rows: Iterable[Sequence[object]]) -> str:
    """A table whose first row is its header."""
    header, *body = (f"| {' | '.join(map(str, row))} |" for row in rows)
    return "\n".join([header, "|---" * (header.count("|") - 1) + "|", *body])
