"""Ranks start as under Paddle's launcher, a failure names its rank, and no rank is left behind."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from paddle.distributed.launch.context import Context
from paddle.distributed.launch.context import device as devices
from paddle.distributed.launch.controllers import controller as controllers
from paddle.distributed.launch.controllers.collective import CollectiveController

from paddle_tp._paddle import modes
from paddle_tp._tools.environment import rank_environments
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
    launch("support.jobs:stuck_job", {}, 2, show, path=sys.argv[1])

sys.modules["paddle"] = types.SimpleNamespace(__version__="3.3.1")
sys.modules["paddle_tp._paddle.modes"] = types.SimpleNamespace(device_type=lambda: "cpu")
sys.modules["paddle_tp.cli.check"] = types.SimpleNamespace(run=run)
sys.exit(main(["check"]))
"""


def start_stuck_command(*prefix):
    command = [*prefix, sys.executable, "-c", STUCK_COMMAND, str(Path(__file__).parents[1])]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True)
    with process.stdout:
        return process, [json.loads(process.stdout.readline()) for _ in range(2)]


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
    assert not Path(events[0]["folder"]).exists()


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("name", ["SIGHUP", "SIGTERM", "SIGKILL", "SIGUSR1"])
def test_no_rank_outlives_the_command(name, send):
    process, events = start_stuck_command("env", "--default-signal")
    assert all(is_running(pid) for event in events for pid in event["pids"])
    send(process.pid, number := getattr(signal, name))
    assert process.wait(30) in (128 + number, -number)
    assert_nothing_is_left(events)


def test_a_command_under_nohup_survives_a_hangup():
    process, events = start_stuck_command("env", "--default-signal", "nohup")
    process.send_signal(signal.SIGHUP)
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(0.5)
    process.send_signal(signal.SIGINT)
    assert process.wait(30) == 130
    assert_nothing_is_left(events)


def test_ranks_that_take_too_long_are_stopped():
    with pytest.raises(CommandError, match=r"did not finish in 0\.3 s"):
        run_job(stuck_job, {}, 2, timeout=0.3)


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("error", "Rank 1 failed: Traceback.*KeyError: 'the cause'"),
        ("memory", "Rank 1 failed: It ran out of memory. the cause$"),
        ("exit", r"Rank 1 ended without a Python error \(status 0\).*last words"),
        ("SIGUSR2", "Rank 1 ended without a Python error .signal 12, .*last words"),
    ],
)
def test_a_rank_that_fails_is_named_and_its_peer_stopped(how, message):
    with pytest.raises(CommandError, match=f"(?s)^{message}"):
        run_job(failing_job, {"how": how}, 2)


def test_a_killed_rank_is_blamed_and_not_the_peer_that_lost_it():
    with pytest.raises(CommandError, match=r"^Rank 1 ended without a Python error .it was killed"):
        run_job(abandoning_job, {}, 2)


def test_a_surrounding_job_does_not_leak_in(monkeypatch):
    outer = {"PADDLE_TRAINER_ID": "5", "PADDLE_GLOBAL_SIZE": "8", "MASTER_PORT": "1"}
    for name, value in outer.items():
        monkeypatch.setenv(name, value)
    (event,) = run_job(environment_job, {}, 1, environment={"OMP_NUM_THREADS": "3"})
    assert event["rank"] == 0 and not set(outer) & set(event["environment"])
    assert event["environment"]["OMP_NUM_THREADS"] == "3"


@pytest.mark.parametrize("device", ["cpu", "gpu", "xpu", "npu"])
def test_ranks_get_the_variables_that_paddles_launcher_sets(device, monkeypatch, tmp_path):
    """Its controller lays out a job on two pretended devices, and starts nothing."""
    monkeypatch.setattr(os, "environ", {"PORT_RANGE": "20000:32000"})
    if device != "cpu":
        os.environ[f"{device.replace('gpu', 'cuda').upper()}_VISIBLE_DEVICES"] = "3,5"
    monkeypatch.setattr(devices, "get_all_custom_device_type", lambda: ["npu"] * (device == "npu"))
    monkeypatch.setattr(modes, "device_type", lambda: device)
    ours = rank_environments(2, tmp_path)

    options = ["--host", "127.0.0.1", "--nproc_per_node", "2", "--log_dir", str(tmp_path)]
    monkeypatch.setattr(sys, "argv", ["launch", *options, "script.py"])
    monkeypatch.setattr(signal, "signal", lambda number, handler: None)
    monkeypatch.setattr("socket.getfqdn", lambda name: "127.0.0.1")
    monkeypatch.setattr(controllers, "Watcher", lambda _: None)
    controller = CollectiveController(Context())
    controller.build_pod()
    for own, container in zip(ours, controller.pod.containers, strict=True):
        theirs = dict(container.env)
        del theirs["PADDLE_AUTO_CLUSTER"], theirs["POD_NAME"]  # which only the launcher reads
        for name in ("PADDLE_MASTER", "PADDLE_CURRENT_ENDPOINT", "PADDLE_TRAINER_ENDPOINTS"):
            assert own[name].count("127.0.0.1:") == theirs.pop(name).count("127.0.0.1:")
        assert {name: own.get(name) for name in theirs} == theirs
