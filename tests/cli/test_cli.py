"""The `paddle-tp` command, as a user runs it."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from paddle_tp._tools.launch import CommandError, launch
from paddle_tp.cli import check, main
from paddle_tp.cli.demo.text import Corpus, read_text
from support.demo_runs import STEPS, assert_follows, command, demo_json, one_process_run

TEXT = "Café au lait, naïve résumé.\nThe quick brown fox; 你好。\n" * 5


@pytest.fixture
def run(capsys):
    def run(*arguments):
        handler = signal.getsignal(signal.SIGTERM)
        status = main.main(list(map(str, arguments)))
        signal.signal(signal.SIGTERM, handler)
        return status, *capsys.readouterr()

    return run


def test_the_demo_learns_on_two_ranks_as_on_one(shared_folder):
    result, alone = demo_json("--steps", STEPS), one_process_run(shared_folder)
    assert_follows(result, alone)
    assert result["losses"][-1] < result["losses"][0] - 0.5 and len(result["losses"]) == STEPS
    assert result["backend"] == "cpu" and len(result["ranks"]) == 2
    for rank in result["ranks"]:
        assert rank["parameters"] < 0.51 * alone["ranks"][0]["parameters"]
        assert rank["bytes_sent"] > 0 == alone["ranks"][0]["bytes_sent"]


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        TEXT.replace("é", "e\u0301").encode(),
        ("\ufeff" + TEXT).encode("utf-16-be"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        TEXT.encode("utf-16-le"),
        TEXT.encode("utf-16-be"),
        TEXT.encode("utf-32"),
    ],
    ids=range(9),
)
def test_a_file_gives_the_same_ids_however_it_was_saved(tmp_path, data):
    (path := tmp_path / "text.txt").write_bytes(data)
    assert np.array_equal(Corpus.of(read_text(path)).ids, Corpus.of(TEXT).ids)


def test_the_demo_trains_on_a_tiny_file(tmp_path):
    (path := tmp_path / "text.txt").write_text("Hello world", "utf-16")
    losses = demo_json("--text", path, "--tensor", 1, "--steps", 5)["losses"]
    assert losses[-1] < losses[0]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        ("café au lait".encode("latin-1"), "byte 3 is not valid UTF-8"),
        ("abc".encode("utf-16")[:-1], "not valid UTF-16"),
        (b"\0" * 64, "not a text file"),
        (None, "No such file"),
    ],
)
def test_a_file_that_cannot_be_used_gets_a_message(run, tmp_path, data, message):
    if data is not None:
        (tmp_path / "text.txt").write_bytes(data)
    status, _, error = run("demo", "--text", tmp_path / "text.txt")
    assert status == 1 and message in error and "text.txt" in error


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--tensor 9", "--tensor 9 is more than the model's 8 attention heads"),
        ("--layout 2d --tensor 2", "needs 1, 4, 9, 16"),
        ("--layout 3d --tensor 4", "needs 1, 8, 27, 64"),
        ("--layout 2d --tensor 9", "side 3 cannot share 8 attention heads"),
        ("--pipeline 3", "8 blocks cannot be divided evenly into 3 parts"),
        ("--pipeline 2 --interleave 2", "at least 3 stages"),
        ("--data 3", "16 samples cannot be divided evenly into 3 parts"),
        ("--resume /dev/null/x", "holds no checkpoint"),
        ("--save /dev/null/x", "Cannot save into"),
    ],
)
def test_what_does_not_fit_is_refused_before_any_rank_starts(run, arguments, message):
    status, _, error = run("demo", *arguments.split())
    assert status == 1 and message in error


def test_resuming_on_another_text_is_refused(run, shared_folder, tmp_path):
    one_process_run(shared_folder)
    (path := tmp_path / "text.txt").write_text(TEXT, "utf-8")
    status, _, error = run("demo", "--text", path, "--resume", shared_folder / "checkpoints" / "1")
    assert status == 1 and "not trained on this text" in error


def failing_job(settings, report):
    import paddle

    import paddle_tp as tp

    group = tp.init(tensor=2).get_model_parallel_group()
    if group.rank == 1 and settings["killed"]:
        os.kill(os.getpid(), signal.SIGKILL)
    if group.rank == 1:
        raise KeyError("the cause")
    tp.comm.all_reduce(paddle.ones([1]), group)


@pytest.mark.parametrize(
    ("killed", "message"), [(False, "(?s)Rank 1 failed.*the cause"), (True, "Rank 1 ended without")]
)
def test_a_rank_that_dies_is_named_with_its_error(killed, message):
    with pytest.raises(CommandError, match=message):
        launch(
            "test_cli:failing_job",
            {"killed": killed},
            2,
            timeout=200,
            path=str(Path(__file__).parent),
        )


def test_check_passes_for_every_back_end_whole_and_sharded():
    result = command("check")
    assert result.returncode == 0, result.stdout + result.stderr
    rows = [line.split()[:3] for line in result.stdout.splitlines() if line.endswith(" ok")]
    assert len(rows) == 14 and ["cpu", "bfloat16", "2"] in rows


@pytest.mark.parametrize("factor", [1.001, np.nan])
def test_check_fails_on_a_wrong_gradient(run, monkeypatch, factor):
    from paddle_tp.kernels.cpu.backend import CpuProjection

    right = CpuProjection.input_gradient
    monkeypatch.setattr(CpuProjection, "input_gradient", lambda *args: right(*args) * factor)
    monkeypatch.setattr(check.tp, "init", lambda **degrees: None)
    monkeypatch.setattr(check, "launch", lambda job, s, n, report, **_: check.job(s, report))
    status, output, _ = run("check", "--tensor", 1)
    assert status == 1
    assert {line.split()[0] for line in output.splitlines() if "MISMATCH" in line} == {"cpu"}


def test_bench_reports_all_three(run):
    status, output, _ = run(
        "bench", "--tokens", 32, "--hidden", 8, "--vocab", 99, "--dtype", "bfloat16", "--json"
    )
    result = json.loads(output.splitlines()[-1])
    assert status == 0 and result["backend"] == "cpu"
    assert list(result["results"]) == ["floor", "paddle_tp", "unfused"]
    assert all(row["seconds"] > 0 for row in result["results"].values())


@pytest.mark.parametrize(
    ("stand_in", "message"),
    [
        ("None", "none is installed"),
        ("type(sys)('paddle'); paddle.__version__ = '2.6.2'", "found paddle 2.6.2"),
    ],
)
def test_a_missing_or_old_paddle_gets_advice(stand_in, message):
    setup = f"import sys; sys.modules['paddle'] = paddle = {stand_in}\n"
    for use in [
        "import paddle_tp; paddle_tp.init",
        "import paddle_tp.nn",
        "import paddle_tp.__main__",
    ]:
        result = subprocess.run(
            [sys.executable, "-c", setup + use, "check"], capture_output=True, text=True
        )
        assert result.returncode == 1
        assert message in result.stderr and "pip install 'paddlepaddle>=3.0'" in result.stderr
