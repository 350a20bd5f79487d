"""Sizes that cannot fit get one line that states the limit, before any rank starts."""

import subprocess
import sys

import pytest

from paddle_tp.cli import limits
from support.command import paddle_tp


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (
            "bench --vocab 1000000000000",
            "--vocab 1000000000000 is above the limit of 2,147,483,647",
        ),
        ("bench --tokens 1000000000000 --hidden 1", "above the limit"),
        ("bench --vocab 2000000000 --hidden 1000000", "GiB of memory, and this machine's limit is"),
        ("check --tensor 1000000", "--tensor 1000000 is above the limit of 64"),
        ("check --pipeline 65", "--pipeline 65 is above the limit of 64"),
        ("demo --text large.txt", "large.txt is larger than the demo's limit of 256 MiB"),
    ],
)
def test_a_refusal_does_not_even_wait_for_paddle(tmp_path, line, message):
    with (tmp_path / "large.txt").open("wb") as sparse:
        sparse.truncate(10**9)
    script = "import sys; sys.modules['paddle'] = None; import paddle_tp.__main__"
    command = [sys.executable, "-c", script, *line.split()]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 1 and message in result.stderr and result.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("demo --tensor 8 --pipeline 8 --data 2", "Running 128 ranks needs about 50.0 GiB"),
        ("check --tensor 64 --pipeline 64", "this machine's limit is 2.0 GiB"),
        ("demo --data 1000000000000", "cannot be divided"),
        ("demo --pipeline 1000000000000", "cannot be divided"),
        ("demo --pipeline 4 --interleave 1000000000000", "cannot be divided"),
        ("demo --layout 3d --tensor 1000000000000000000", "cannot share 8 attention heads"),
    ],
)
def test_too_many_ranks_are_refused(monkeypatch, tmp_path, line, message):
    (tmp_path / "unlimited").write_text("max\n")
    (tmp_path / "limited").write_text(f"{2 * limits.GIB}\n")
    paths = [tmp_path / name for name in ("absent", "unlimited", "limited")]
    monkeypatch.setattr(limits, "_CGROUP_LIMITS", paths)
    finished = paddle_tp(*line.split())
    assert finished.status == 1 and message in finished.errors


def test_more_ranks_than_devices_are_refused(monkeypatch):
    monkeypatch.setattr("paddle_tp._paddle.devices.device_count", lambda: 2)
    assert "needs 4 ranks, but there are 2 devices" in paddle_tp("demo", "--tensor", 4).errors


def test_a_text_that_never_ends_is_refused(monkeypatch):
    monkeypatch.setattr(limits, "LARGEST_TEXT", limits.MIB)
    assert "larger than the demo's limit" in paddle_tp("demo", "--text", "/dev/zero").errors
