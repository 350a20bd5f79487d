"""Paddle's MKL is told to use AVX2 on AMD processors. The processor here is a pretended one."""

import os

import pytest

from paddle_tp._overrides import mkl
from paddle_tp.cli.main import main
from support.jobs import environment_job, run_job

AMD = "vendor_id\t: AuthenticAMD\nflags\t\t: fpu avx avx2 fma\n\nvendor_id\t: AuthenticAMD\n"


@pytest.fixture
def cpu_info(monkeypatch, tmp_path):
    monkeypatch.setattr(mkl, "CPU_INFO", str(tmp_path / "cpuinfo"))
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if k != mkl.VARIABLE})
    return tmp_path / "cpuinfo"


@pytest.mark.parametrize(
    ("text", "before", "after"),
    [
        (AMD, None, "5"),
        (AMD, "1", "1"),
        (AMD, "", ""),
        (AMD.replace(" avx2", ""), None, None),
        (AMD.replace("AuthenticAMD", "GenuineIntel"), None, None),
        (None, None, None),
    ],
    ids=["amd", "set", "set empty", "no avx2", "intel", "no file"],
)
def test_the_variable_is_set_on_amd_with_avx2_unless_the_user_set_it(cpu_info, text, before, after):
    if text is not None:
        cpu_info.write_text(text)
    if before is not None:
        os.environ[mkl.VARIABLE] = before
    mkl.use_full_speed()
    assert os.environ.get(mkl.VARIABLE) == after


def test_the_command_sets_it(cpu_info, monkeypatch):
    cpu_info.write_text(AMD)
    monkeypatch.setattr("signal.signal", lambda number, handler: None)
    monkeypatch.setattr("paddle_tp.cli.bench.run", lambda arguments: os.environ[mkl.VARIABLE])
    assert main(["bench"]) == "5"


@pytest.mark.slow
def test_a_rank_sets_it_for_itself(cpu_info):
    cpu_info.write_text(AMD)
    (cpu_info.parent / "sitecustomize.py").write_text(
        f"from paddle_tp._overrides import mkl\nmkl.CPU_INFO = {str(cpu_info)!r}\n"
    )
    path = os.pathsep.join([str(cpu_info.parent), os.environ.get("PYTHONPATH", "")])
    (event,) = run_job(environment_job, {}, 1, environment={"PYTHONPATH": path})
    assert event["environment"][mkl.VARIABLE] == "5"
