"""A failure names its rank and its cause, and no rank is left behind."""

import itertools
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from paddle_tp._tools.launch import CommandError
from support.jobs import abandoning_job, environment_job, failing_job, run_job, stuck_job

pytestmark = pytest.mark.slow

# The real `main`, around a command whose ranks get stuck. Paddle is a stand-in, to start faster.
STUCK_COMMAND = """
import json, sys, types
from paddle_tp._tools.launch import launch
from paddle_tp.cli.main import main

def run(arguments):
    show = lambda event: print(json.dumps(event), flush=True)
    launch("support.jobs:stuck_job", {}, int(sys.argv[2]), show, path=sys.argv[1])

sys.modules["paddle"] = types.SimpleNamespace(__version__="3.3.1")
sys.modules["paddle_tp.cli.check"] = types.SimpleNamespace(run=run)
sys.exit(main(["check"]))
"""


def start_stuck_command(ranks, *prefix):
    command = ["env", "--default-signal", *prefix, sys.executable, "-c", STUCK_COMMAND]
    command += [str(Path(__file__).parents[1]), str(ranks)]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True)
    with process.stdout:
        return process, [json.loads(process.stdout.readline()) for _ in range(ranks)]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()[0] != "Z"
    except OSError:
        return False


def assert_nothing_is_left(events):
    pids, deadline = [pid for event in events for pid in event["pids"]], time.monotonic() + 30
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert pids and not any(map(is_running, pids))


@pytest.mark.parametrize(
    ("ranks", "name", "send"),
    [
        *itertools.product([1], ["SIGHUP", "SIGTERM", "SIGKILL", "SIGUSR1"], [os.kill, os.killpg]),
        (2, "SIGHUP", os.killpg),  # a terminal closes, which also kills Paddle's launcher
        (2, "SIGKILL", os.kill),
    ],
)
def test_no_rank_outlives_the_command(ranks, name, send):
    process, events = start_stuck_command(ranks)
    assert all(is_running(pid) for event in events for pid in event["pids"])
    send(process.pid, number := getattr(signal, name))
    assert process.wait(30) in (128 + number, -number)
    assert_nothing_is_left(events)


def test_a_command_under_nohup_survives_a_hangup():
    process, events = start_stuck_command(1, "nohup")
    process.send_signal(signal.SIGHUP)
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(0.5)
    process.send_signal(signal.SIGINT)
    assert process.wait(30) == 130
    assert_nothing_is_left(events)


def test_a_rank_that_takes_too_long_is_stopped():
    with pytest.raises(CommandError, match=r"did not finish in 0\.3 s"):
        run_job(stuck_job, {}, 1, timeout=0.3)


@pytest.mark.parametrize(
    ("ranks", "how", "gist"),
    [
        (2, "error", "KeyError: 'the cause'"),
        (1, "memory", "Rank 0 failed: It ran out of memory. the cause"),
        (1, "exit", "Rank 0 ended without a Python error (exit status 0)."),
    ],
)
def test_a_rank_that_fails_is_named_with_its_cause(ranks, how, gist):
    with pytest.raises(CommandError, match=f"^Rank {ranks - 1} ") as caught:
        run_job(failing_job, {"how": how, "ranks": ranks}, ranks)
    assert caught.value.gist == gist
    assert ("last words" in str(caught.value)) == (how == "exit")


def test_no_rank_is_blamed_for_a_crash_after_all_have_finished():
    with pytest.raises(CommandError, match=r"^A rank finished, but crashed as it exited \(exit"):
        run_job(failing_job, {"how": "late", "ranks": 1}, 1)


def test_a_killed_rank_is_blamed_and_not_the_peer_that_lost_it():
    with pytest.raises(CommandError, match=r"^Rank 1 ended without a Python error"):
        run_job(abandoning_job, {}, 2)


@pytest.mark.on(2)
def test_ranks_come_from_paddles_current_launcher():
    """Its legacy mode, which a stray option selects, sets no PADDLE_MASTER."""
    assert os.environ["PADDLE_MASTER"].startswith("127.0.0.1:")
    assert b"paddle.distributed.launch" in Path(f"/proc/{os.getppid()}/cmdline").read_bytes()


def test_a_surrounding_job_does_not_leak_in(monkeypatch):
    outer = {"PADDLE_TRAINER_ID": "5", "PADDLE_TRAINERS_NUM": "8", "MASTER_PORT": "1"}
    for name, value in outer.items():
        monkeypatch.setenv(name, value)
    (event,) = run_job(environment_job, {}, 1, environment={"OMP_NUM_THREADS": "3"})
    assert event["rank"] == 0 and not set(outer) & set(event["environment"])
    assert event["environment"]["OMP_NUM_THREADS"] == "3"
