"""Starts ranks on this machine through `paddle.distributed.launch`, and reports who failed."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import paddle_tp
from paddle_tp._tools import lifeline

_SCRIPT = """\
import sys
sys.path += {paths!r}
from paddle_tp._overrides.mkl import use_full_speed
from paddle_tp._tools import launch, lifeline
lifeline.watch({folder!r} + "/lifeline")
use_full_speed()
from {module} import {function} as job
launch.serve(job, {folder!r})
"""
_GRACE_SECONDS = 30

# A job runs on every rank, with its settings and a function that sends an event to the parent.
Report = Callable[[dict[str, Any]], None]
Job = Callable[[dict[str, Any], Report], None]


class CommandError(Exception):
    """A failure whose message is all that the user needs."""

    @property
    def gist(self) -> str:
        """One line: the exception of a rank's traceback, or else the first."""
        first, *rest = str(self).strip().splitlines()
        unindented = [line for line in rest if line and not line[0].isspace()]
        return unindented[0] if "Traceback" in first and unindented else first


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
    with tempfile.TemporaryDirectory(prefix="paddle-tp-") as name:
        folder = Path(name)
        (folder / "settings.json").write_text(json.dumps(settings))
        (folder / "events").touch()
        script = folder / "rank.py"
        script.write_text(
            _SCRIPT.format(paths=paths, module=module, function=function, folder=name), "utf-8"
        )
        command = [python, "-u", str(script)]
        if ranks > 1:
            # An option that the launcher does not know would switch it to its slow legacy mode.
            command[-1:-1] = ["-m", "paddle.distributed.launch", "--host", "127.0.0.1"]
            command[-1:-1] = ["--nproc_per_node", str(ranks), "--log_dir", name]
        with ExitStack() as stack, lifeline.held(f"{name}/lifeline"):
            with (folder / "output").open("wb") as output:
                process = subprocess.Popen(
                    command,
                    env=_environment(ranks) | dict(environment or {}),
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                )
            stack.callback(_stop, process)  # after the lifeline, so that it need not wait for ranks
            finished = _follow(process, folder / "events", on_event, timeout)
        if not finished:
            raise CommandError(f"The ranks did not finish in {timeout} s.\n{_logs(folder)}")
        if process.returncode or len(list(folder.glob("done.*"))) != ranks:
            raise CommandError(_diagnosis(folder, process.returncode))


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


def _environment(ranks: int) -> dict[str, str]:
    # A surrounding job's rank numbers must not leak in, and loopback needs no proxy.
    inherited = (
        "PADDLE_TRAINER",
        "PADDLE_MASTER",
        "PADDLE_NNODES",
        "PADDLE_BACKUP_ENV_PATH",
        "MASTER_ADDR",
        "MASTER_PORT",
    )
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(inherited) and name.lower() not in ("http_proxy", "https_proxy")
    }
    if not environment.get("CUDA_VISIBLE_DEVICES", "unset") and ranks > 1:
        # The launcher cannot parse an empty list. Gloo keeps the ranks on the CPU all the same.
        del environment["CUDA_VISIBLE_DEVICES"]
        environment["PADDLE_DISTRI_BACKEND"] = "gloo"
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        environment[name] = loopback
    environment.setdefault("OMP_NUM_THREADS", "1")
    # Below the ports that the kernel hands out, so that no other socket takes the chosen one.
    environment.setdefault("PORT_RANGE", "20000:32000")
    return environment


def _follow(
    process: subprocess.Popen[bytes], path: Path, on_event: Report, timeout: float | None
) -> bool:
    """Pass on events until the process ends. False if the time ran out first."""
    start, pending = time.monotonic(), b""
    with path.open("rb") as events:
        while timeout is None or time.monotonic() - start < timeout:
            ended = process.poll() is not None
            *lines, pending = (pending + events.read()).split(b"\n")
            for line in lines:
                on_event(json.loads(line))
            if ended:
                return True
            time.sleep(0.02)
    return False


def _stop(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        process.terminate()
        try:
            process.wait(_GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def _diagnosis(folder: Path, status: int) -> str:
    """The first failure. Those after it are mostly ranks that lost their peer."""
    errors = sorted(folder.glob("error.*"), key=lambda path: path.stat().st_mtime_ns)
    texts = [(path.suffix[1:], path.read_text("utf-8").strip()) for path in errors]
    for rank, text in texts:
        if "gloo/transport" not in text:
            return f"Rank {rank} failed: {text}"
    silent = [
        log
        for log in sorted(folder.glob("workerlog.*"))
        if not any((folder / f"{kind}{log.suffix}").exists() for kind in ("error", "done"))
    ]
    ranks = ", ".join(log.suffix[1:] for log in silent) or "0"
    how = f"exit status {status}"
    if -status % 256 == signal.SIGKILL:  # the launcher exits with its rank's negative status
        how = "it was killed, as happens when the machine runs out of memory"
    if not silent and any(folder.glob("done.*")) and not errors:
        return f"A rank finished, but crashed as it exited ({how}).\n" + _logs(folder)
    return f"Rank {ranks} ended without a Python error ({how}).\n" + _logs(folder, silent)


def _logs(folder: Path, logs: list[Path] | None = None) -> str:
    logs = logs or sorted(folder.glob("workerlog.*")) or [folder / "output"]
    return "\n".join(
        f"--- the end of {log.name} ---\n{log.read_text('utf-8', 'replace')[-3000:]}"
        for log in logs
    )
