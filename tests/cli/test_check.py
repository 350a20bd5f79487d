"""`paddle-tp check` passes on a sound machine, and says what is wrong on any other."""

import ctypes
import json
import os
import subprocess
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest

from paddle_tp._tools.launch import CommandError
from paddle_tp.cli import check as command
from paddle_tp.cli import checks as suite
from paddle_tp.cli import main
from paddle_tp.cli.check import Findings, describe_machine, render
from paddle_tp.cli.checks import tolerance
from paddle_tp.comm.agreement import share_objects
from paddle_tp.comm.groups import world_group
from paddle_tp.kernels import select
from paddle_tp.kernels.cpu.backend import CpuBackend
from support import plugin
from support.command import paddle_tp

SCREEN = 24
RECOMPUTE = "paddle.distributed.fleet.recompute.recompute"


@pytest.fixture(autouse=True)
def without_a_gpu(monkeypatch):
    """Also on a machine that has one."""
    monkeypatch.setattr(command, "ctypes", pretended_driver(gpus=0))


def pretended_driver(gpus):
    def writes(value):
        return lambda pointer: pointer.__setitem__(0, value)

    driver = SimpleNamespace(
        cuInit=lambda flags: 0 if gpus else 100,
        cuDeviceGetCount=writes(gpus),
        cuDriverGetVersion=writes(12040),
    )
    return SimpleNamespace(**vars(ctypes) | {"CDLL": lambda name: driver})


@pytest.fixture
def check_here(monkeypatch):
    """The command in this process, on a small cross entropy alone, unless a test asks for more."""

    def launch(job, settings, ranks, on_event, timeout):
        try:
            suite.run_checks(settings["folder"], lambda event: on_event(event | {"rank": 0}))
        except RuntimeError as error:
            raise CommandError(f"Rank 0 failed: {error}") from None

    monkeypatch.setattr(command, "launch", launch)
    monkeypatch.setattr(suite, "_model_checks", lambda folder: [])
    monkeypatch.setattr(suite, "TOKENS", 10)

    def run(*options, also=()):
        with monkeypatch.context() as patch:
            if "layers" not in also:
                patch.setattr(suite, "_layer_checks", list)
            if "other ops" not in also:
                patch.setattr(suite, "other_ops", lambda *_: {"none": 0.0})
            return paddle_tp("check", "--tensor", 1, *options)

    return run


@pytest.mark.slow
def test_the_command_passes_on_two_stages():
    finished = paddle_tp("check", "--pipeline", 2, "--json")
    assert finished.status == 0, finished.output + finished.errors
    result = finished.json
    assert result["passed"] and (result["tensor"], result["pipeline"]) == (1, 2)
    assert {"paddle_tp", "Paddle", "Python", "Triton"} <= set(result["versions"])
    assert result["checks"][-1]["name"] == "checkpoint round trip"
    assert "Not checked: tensor parallelism inside a pipeline" in render(result)


@pytest.mark.slow
def test_the_command_takes_the_two_devices_of_a_plug_in(tmp_path):
    line = [sys.executable, "-m", "paddle_tp", "check", "--json"]
    environment = os.environ | plugin.environment(tmp_path)
    finished = subprocess.run(line, env=environment, capture_output=True, text=True, timeout=900)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    result = json.loads(finished.stdout.splitlines()[-1])
    assert (result["device"], result["tensor"], result["pipeline"]) == ("mock", 2, 1)
    assert {"patch", "parallelize"} <= {check["name"] for check in result["checks"]}


def test_a_name_that_paddle_has_lost_is_reported(check_here, monkeypatch):
    monkeypatch.delattr(sys.modules[RECOMPUTE], "_recompute_without_reentrant")
    (missing,) = (result := check_here("--json").json)["missing_names"]
    assert missing.endswith(":_recompute_without_reentrant")
    assert missing.replace(":", ".") in render(result)


def test_a_loss_that_patch_leaves_unfused_fails(monkeypatch):
    config = suite.Config(suite.VOCAB, "plain", 1, 2, suite.CONTEXT)
    monkeypatch.setattr(suite, "_config", lambda layout: config)
    assert max(suite.patched().values()) < tolerance("float32")
    monkeypatch.setattr(suite.tp, "patch", lambda *_, **__: SimpleNamespace(metrics=None))
    with pytest.raises(CommandError, match="did not fuse"):
        suite.patched()


@pytest.mark.slow
@pytest.mark.on("tensor2-pipeline2")
def test_every_check_passes_and_the_report_fits_a_screen(shared_folder):
    findings, events = Findings(describe_machine(), {"tensor": 2, "pipeline": 2}), []
    suite.run_checks(str(shared_folder / "check"), events.append)
    for rank, sent in enumerate(share_objects(events, world_group())):
        for event in sent:
            findings.add(event | {"rank": rank})
    summary = findings.summary()
    lines = render(summary).splitlines()
    assert summary["passed"] and lines[-1] == "All checks passed.", "\n".join(lines)
    assert len(lines) <= SCREEN and "MKL_DEBUG_CPU_TYPE" in lines[1]
    ran = {(check["name"], check["dtype"]) for check in summary["checks"]}
    assert len(ran) == 21 + 16 + 7 and ran >= {
        ("head, cpu back end, sharded", "bfloat16"),
        ("norms, sequence parallel", "float16"),
        ("training, tied head, sequence", "float32"),
        ("patch", "float32"),
        ("parallelize, sequence parallel", "float32"),
    }


@pytest.mark.parametrize(
    "grid",
    [pytest.param("2d", marks=pytest.mark.on(4)), pytest.param("3d", marks=pytest.mark.on(8))],
)
def test_a_grid_is_checked_where_the_ranks_form_one(grid):
    checks = {check.name: check for check in suite._model_checks("")}
    assert len(checks) == 7
    assert max(checks[f"training, tied head, {grid}"].run().values()) < tolerance("float32")


@pytest.mark.on("pipeline2")
def test_no_stage_starts_a_check_before_all_have_ended_the_last(shared_folder, monkeypatch):
    """Or a crash on one stage would be blamed on the earlier check that another was still in."""
    ended, seen = shared_folder / "the-slow-stage-has-ended", []

    def first():
        if world_group().rank == 0:
            time.sleep(0.3)
            ended.touch()
        return {"none": 0.0}

    def second():
        seen.append(ended.exists())
        return {"none": 0.0}

    checks = [suite.Check(run.__name__, "float32", run) for run in (first, second)]
    monkeypatch.setattr(suite, "_head_checks", lambda obstacles: checks)
    monkeypatch.setattr(suite, "_layer_checks", list)
    monkeypatch.setattr(suite, "_model_checks", lambda folder: [])
    suite.run_checks("", lambda event: None)
    assert seen == [True]


@pytest.mark.slow
@pytest.mark.backends("cuda")
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_tolerances_allow_for_the_rounding_of_the_cuda_kernels(backend, dtype):
    errors = suite.other_ops(backend, dtype, None)
    assert max(errors.values()) < tolerance(dtype) / 2, errors


@pytest.mark.parametrize("factor", [1.001, np.nan])
def test_a_wrong_kernel_fails_its_own_rows(check_here, monkeypatch, factor):
    right = CpuBackend.take
    monkeypatch.setattr(CpuBackend, "take", lambda *args: right(*args) * np.float32(factor))
    finished = check_here("--json", also=["other ops"])
    result = json.loads(finished.output, parse_constant=pytest.fail)
    wrong = {check["name"] for check in result["checks"] if check["status"] != "ok"}
    assert finished.status == 1
    assert wrong == {"head, cpu back end, whole", "head, cpu back end, other ops"}
    assert "MISMATCH" in render(result) and "All checks passed" not in render(result)


@pytest.mark.parametrize(
    ("breaks", "dtype"),
    [
        (lambda layer, x: x.dtype.name == "FLOAT16", "float16"),
        (lambda layer, x: layer.weight.stop_gradient, "float32"),
    ],
    ids=["float16", "frozen"],
)
def test_an_rms_norm_kernel_that_raises_is_named(check_here, monkeypatch, breaks, dtype):
    right = suite.nn.RMSNorm.forward

    def forward(layer, x):
        if breaks(layer, x):
            raise RuntimeError("no such kernel")
        return right(layer, x)

    monkeypatch.setattr(suite.nn.RMSNorm, "forward", forward)
    finished = check_here(also=["layers"])
    assert finished.status == 1 and "FAILED" in finished.output and "not run" in finished.output
    assert f"norms in {dtype} failed: Rank 0 failed: no such kernel" in finished.output


def test_a_gpu_that_paddle_does_not_use_fails(check_here, monkeypatch):
    assert check_here().status == 0
    monkeypatch.setattr(command, "ctypes", pretended_driver(gpus=1))
    finished = check_here()
    assert finished.status == 1 and "this Paddle does not use it" in finished.output
    assert "CUDA driver 12.4" in finished.output


@pytest.mark.parametrize("broken", [["float32", "float16", "bfloat16"], ["bfloat16"]])
def test_a_cuda_back_end_that_cannot_start_fails(check_here, monkeypatch, broken):
    """Where it is said to start, the portable back end stands in for it."""
    described, obstacle, loss = describe_machine(), select.obstacle, suite.cross_entropy

    def pretended(name, dtype, device):
        if name != "cuda":
            return obstacle(name, dtype, device)
        return "ptxas is too new" if dtype in [*broken, "float64"] else None

    monkeypatch.setattr(
        command, "describe_machine", lambda: described | {"device": "gpu", "nvidia_gpus": 1}
    )
    monkeypatch.setattr(suite, "select", SimpleNamespace(NAMES=select.NAMES, obstacle=pretended))
    monkeypatch.setattr(suite, "cross_entropy", lambda backend, *rest: loss("portable", *rest))
    finished = check_here()
    assert finished.status == 1 and "All checks passed" not in finished.output
    assert f"cannot start in {', '.join(broken)}: ptxas is too new" in finished.output


@pytest.mark.on(2)
def test_a_back_end_that_fails_on_one_rank_is_off_on_all(group, monkeypatch):
    monkeypatch.setattr(select, "obstacle", lambda *_: "a bad GPU" if group.rank else None)
    assert suite._obstacles()["cuda"]["float16"] == "a bad GPU"


@pytest.mark.parametrize(
    ("flags", "devices", "expected"),
    [
        ("", None, (2, 2)),
        ("", 1, (1, 1)),
        ("", 3, (2, 1)),
        ("", 8, (2, 2)),
        ("--tensor 4", 8, (4, 1)),
        ("--pipeline 2", 2, (1, 2)),
    ],
)
def test_the_default_layout_fits_the_devices(monkeypatch, flags, devices, expected):
    monkeypatch.setattr("paddle_tp._paddle.devices.device_count", lambda: devices)
    degrees = command.degrees_of(main.parser().parse_args(["check", *flags.split()]))
    assert (degrees["tensor"], degrees["pipeline"]) == expected
