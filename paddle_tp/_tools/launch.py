"""Runs a job on ranks of this machine, passes on their events, and reports who failed."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import paddle_tp
from paddle_tp._tools.environment import rank_environments
from paddle_tp._tools.guard import guarded_group

_SCRIPT = """\
import os, sys
os.setpgid(0, {group})
sys.path += {paths!r}
from paddle_tp._paddle.mkl import use_full_speed
from paddle_tp._tools.launch import serve
use_full_speed()
from {module} import {function} as job
serve(job, {folder!r})
"""
_POLL_SECONDS = 0.05
# A rank can notice that its peer has died, and fail, before the peer is seen to have ended.
_GRACE_SECONDS = 1

# A job runs on every rank, with its settings and a function that sends an event to the parent.
Report = Callable[[dict[str, Any]], None]
Job = Callable[[dict[str, Any], Report], None]


class CommandError(Exception):
    """A failure whose message is all that the user needs."""


def launch(
    job: str,
    settings: Mapping[str, Any],
    ranks: int,
    on_event: Report = lambda event: None,
    *,
    timeout: float | None = None,
    python: str = sys.executable,
    environment: Mapping[str, str] | None = None,
    path: str | None = None,
) -> None:
    """Run the `Job` named "module:function" in fresh processes. Any rank's failure raises.

    `path` is a further folder in which to look for the module. The ranks, and the processes that
    they start, end when this call does, even if the calling process is killed.
    """
    module, function = job.split(":")
    paths = [str(Path(paddle_tp.__file__).parent.parent), *([path] if path else [])]
    with tempfile.TemporaryDirectory(prefix="paddle-tp-") as name, guarded_group(name) as group:
        folder = Path(name)
        (folder / "settings.json").write_text(json.dumps(settings))
        (folder / "events").touch()
        script = folder / "rank.py"
        source = _SCRIPT.format(
            group=group.id, paths=paths, module=module, function=function, folder=name
        )
        script.write_text(source, "utf-8")
        for rank, variables in enumerate(rank_environments(ranks, folder)):
            command = [python, "-u", str(script)]
            group.start(command, variables | dict(environment or {}), folder / f"log.{rank}")
        _follow(group.members, folder, on_event, timeout)


def serve(job: Job, name: str) -> None:
    """A rank's main function."""
    folder, rank = Path(name), os.environ.get("PADDLE_TRAINER_ID", "0")

    def report(event: dict[str, Any]) -> None:
        with (folder / "events").open("ab", buffering=0) as events:
            events.write(json.dumps(event | {"rank": int(rank)}).encode() + b"\n")

    try:
        job(json.loads((folder / "settings.json").read_text()), report)
    except Exception as error:
        (folder / f"error.{rank}").write_text(_describe(error), "utf-8")
        sys.stdout.flush()
        os._exit(1)  # a clean exit would wait for the other ranks, which wait for this one
    (folder / f"done.{rank}").touch()


def _describe(error: Exception) -> str:
    if isinstance(error, MemoryError):  # which Paddle raises for a device's memory too
        return f"It ran out of memory. {error}"
    return str(error) if isinstance(error, CommandError) else traceback.format_exc()


def _follow(
    ranks: Sequence[subprocess.Popen[bytes]], folder: Path, on_event: Report, timeout: float | None
) -> None:
    """Pass on events until all ranks have ended. Raises if one fails, or if the time runs out."""
    start, failed_at, pending = time.monotonic(), None, b""
    with (folder / "events").open("rb") as events:
        while True:
            now, statuses = time.monotonic(), [process.poll() for process in ranks]
            *lines, pending = (pending + events.read()).split(b"\n")
            for line in lines:
                on_event(json.loads(line))
            failures = {
                rank: status
                for rank, status in enumerate(statuses)
                if status or (status == 0 and not (folder / f"done.{rank}").exists())
            }
            if failures:
                failed_at = failed_at or now
                if None not in statuses or now - failed_at > _GRACE_SECONDS:
                    raise CommandError(_diagnosis(folder, failures))
            elif None not in statuses:
                return
            elif timeout is not None and now - start > timeout:
                logs = "\n".join(_log(folder, rank) for rank in range(len(ranks)))
                raise CommandError(f"The ranks did not finish in {timeout} s.\n{logs}")
            time.sleep(_POLL_SECONDS)


def _diagnosis(folder: Path, failures: Mapping[int, int]) -> str:
    """The first failure. Those after it are mostly ranks that lost their peer."""
    paths = [path for rank in failures if (path := folder / f"error.{rank}").exists()]
    paths.sort(key=lambda path: path.stat().st_mtime_ns)
    errors = {int(path.suffix[1:]): path.read_text("utf-8").strip() for path in paths}
    silent = [rank for rank in failures if rank not in errors]
    causes = [rank for rank, text in errors.items() if "gloo/transport" not in text]
    if causes or not silent:
        rank = (causes or list(errors))[0]
        return f"Rank {rank} failed: {errors[rank]}"
    return "\n".join(
        f"Rank {rank} ended without a Python error ({_ending(failures[rank])}).\n"
        + _log(folder, rank)
        for rank in silent
    )


def _ending(status: int) -> str:
    if status == -signal.SIGKILL:
        return "it was killed, as happens when the machine runs out of memory"
    return f"signal {-status}, {signal.strsignal(-status)}" if status < 0 else f"status {status}"


def _log(folder: Path, rank: int) -> str:
    text = (folder / f"log.{rank}").read_text("utf-8", "replace")
    return f"--- the end of rank {rank}'s output ---\n{text[-3000:]}"
