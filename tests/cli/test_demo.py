"""`paddle-tp demo`, as a user runs it."""

import pytest

from support.command import paddle_tp
from support.demo_runs import STEPS, assert_follows, one_process_run


@pytest.mark.slow
def test_the_demo_learns_on_two_ranks_as_on_one(shared_folder):
    result, alone = paddle_tp("demo", "--steps", 10, "--json").json, one_process_run(shared_folder)
    assert_follows({name: result[name][:STEPS] for name in ("losses", "grad_norms")}, alone)
    assert result["losses"][-1] < result["losses"][0] - 0.5 and len(result["losses"]) == 10
    assert result["backend"] == "cpu" and len(result["ranks"]) == 2
    for rank in result["ranks"]:
        assert rank["parameters"] < 0.51 * alone["parameters"]
        assert rank["bytes_sent"] > 0 == alone["bytes_sent"]


@pytest.mark.slow
def test_the_demo_trains_on_a_tiny_file(tmp_path):
    (path := tmp_path / "text.txt").write_text("Hello world", "utf-16")
    finished = paddle_tp(
        "demo", "--text", path, "--encoding", "utf-16", "--tensor", 1, "--steps", 5
    )
    _, first, _, last, *_ = finished.output.split()
    assert finished.status == 0 and float(last) < float(first)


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
def test_what_does_not_fit_is_refused_before_any_rank_starts(arguments, message):
    finished = paddle_tp("demo", *arguments.split())
    assert finished.status == 1 and message in finished.errors


@pytest.mark.slow
def test_resuming_on_another_text_is_refused(shared_folder, tmp_path):
    (path := tmp_path / "text.txt").write_text("Another text.")
    checkpoint = one_process_run(shared_folder)["checkpoint"]
    finished = paddle_tp("demo", "--text", path, "--resume", checkpoint)
    assert finished.status == 1 and "not trained on this text" in finished.errors
