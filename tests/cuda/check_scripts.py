"""The GPU scripts' own logic, with stand-ins for the clock and memory counters of a GPU."""

import itertools
import time
from types import SimpleNamespace

import benchmark_cuda
import gpu_report
import pytest
import torch


@pytest.fixture
def benchmark(device, monkeypatch, capsys):
    def hanging(device):
        return lambda *head: time.sleep(60)

    def missing(device):
        return lambda *head: __import__("a_peer_that_is_not_installed")

    own = dict(itertools.islice(benchmark_cuda.CONTENDERS.items(), 3))
    monkeypatch.setattr(benchmark_cuda, "CONTENDERS", own | {"missing": missing, "slow": hanging})
    monkeypatch.setattr(benchmark_cuda, "TorchDevice", lambda: device)
    if device.place == "cpu":
        event = SimpleNamespace(record=lambda: None, elapsed_time=lambda other: 2.0)
        answers = {"is_available": True, "get_device_name": "no GPU", "Event": event}
        counters = "reset_peak_memory_stats", "memory_allocated", "max_memory_allocated"
        for name in (*answers, *counters, "synchronize"):
            monkeypatch.setattr(torch.cuda, name, lambda name=name, **_: answers.get(name, 0))

    def rows(*options):
        benchmark_cuda.main(["--shape", "2", "16", "32", "--runs", "1", *options])
        lines = [line.split("|") for line in capsys.readouterr().out.splitlines()]
        return {cells[1].strip(): cells[2:-1] for cells in lines if len(cells) > 2}

    return rows


def test_the_benchmark_reports_errors_and_outlives_missing_and_slow_peers(benchmark):
    rows = benchmark("--seconds", "2")
    assert all(float(error) < 2**-7 for error in rows["paddle_tp"][-3:])
    assert "not run" in rows["missing"][0] and "TimeoutError" in rows["slow"][0]


def test_the_sweep_has_a_ratio_for_each_tile_and_chunk(benchmark, monkeypatch):
    monkeypatch.setattr(benchmark_cuda, "CHUNKS", [1, 2])
    monkeypatch.setattr(benchmark_cuda, "TILES", benchmark_cuda.TILES[-1:])
    assert [float(cell) > 0 for cell in benchmark("--sweep")["16384, 32"]] == [True, True]


def test_the_report_fills_the_page_and_says_what_failed_within_8_minutes(tmp_path):
    assert sum(part.seconds for part in gpu_report.PARTS) < 470
    parts = [
        gpu_report.Part("Fine", "-c print(6*7);print(8*9)", 30, last_lines=1),
        gpu_report.Part("Broken", "-c exit(3)", 30),
        gpu_report.Part("Slow", "-c __import__('time').sleep(60)", 0.2),
    ]
    assert not gpu_report.report(parts, tmp_path / "page.md")
    page, written = gpu_report.PAGE.read_text(), (tmp_path / "page.md").read_text()
    before, rest = written.split(gpu_report.BEGIN)
    section, after = rest.split(gpu_report.END)
    assert page.startswith(before) and page.endswith(after)
    assert "\n72\n" in section and "42" not in section
    assert "exit status 3" in section and "stopped after 0.2 seconds" in section
