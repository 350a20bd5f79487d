"""`paddle-tp bench` reports each contender, or why it could not run."""

import pytest

from paddle_tp._tools import workloads
from paddle_tp.cli import bench, limits
from support.command import paddle_tp

SIZES = ["--tokens", 256, "--hidden", 4, "--vocab", 999]


@pytest.fixture
def in_this_process(monkeypatch):
    monkeypatch.setattr(bench, "launch", lambda job, sizes, _, report: workloads.job(sizes, report))


def test_bench_reports_all_three(in_this_process):
    finished = paddle_tp("bench", *SIZES, "--dtype", "bfloat16", "--json")
    assert finished.status == 0 and finished.json["backend"] == "cpu"
    assert list(finished.json["results"]) == ["floor", "paddle_tp", "unfused"]
    assert all(row["seconds"] > 0 for row in finished.json["results"].values())


@pytest.mark.slow
def test_contenders_whose_logits_cannot_fit_are_left_out(monkeypatch):
    monkeypatch.setattr(limits, "machine_memory", lambda: 256 * 999 * 4)
    finished = paddle_tp("bench", *SIZES)
    floor, ours, unfused = finished.output.splitlines()[-3:]
    assert finished.status == 0 and ours.startswith("paddle_tp") and float(ours.split()[1]) >= 0
    assert "failed: It needs about" in floor and "failed: It needs about" in unfused
