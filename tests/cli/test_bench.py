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
    assert "in float32" in finished.json["floor"] and "no bfloat16" in finished.json["floor"]


def test_each_step_takes_turns_with_a_floor_of_its_own(in_this_process, monkeypatch):
    """The machine gets slower with every turn."""
    turns = []

    def measure(step, repeats, memory):
        turns.append("step" if step.gradient_bytes else "floor")
        return {"seconds": float(len(turns)), "extra_mib": 0.0}

    monkeypatch.setattr(workloads, "measure", measure)
    results = paddle_tp("bench", *SIZES, "--json").json["results"]
    assert turns == ["floor", "step"] * 6
    assert [row["ratio_to_floor"] for row in results.values()] == [1, 2 / 1, 8 / 7]


@pytest.mark.on("device1")
def test_on_a_custom_device_the_memory_is_that_devices(in_this_process, monkeypatch, group):
    monkeypatch.delattr(workloads, "HostMemory")
    monkeypatch.delattr(workloads, "cpu_floor")
    summary = paddle_tp("bench", *SIZES, "--json").json
    assert summary["device"] == "mock" and "on mock" in summary["floor"]
    logits = 256 * 999 * 4 / 2**20
    assert logits < summary["results"]["unfused"]["extra_peak_mib"] < 6 * logits


@pytest.mark.slow
def test_contenders_whose_logits_cannot_fit_are_left_out(monkeypatch):
    monkeypatch.setattr(limits, "machine_memory", lambda: 256 * 999 * 4)
    finished = paddle_tp("bench", *SIZES)
    floor, ours, unfused = finished.output.splitlines()[-3:]
    assert finished.status == 0 and ours.startswith("paddle_tp") and float(ours.split()[1]) >= 0
    assert "failed: It needs about" in floor and "failed: It needs about" in unfused
