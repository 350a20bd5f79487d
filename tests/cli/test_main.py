"""The command line, and what happens before a command starts."""

import subprocess
import sys

import pytest

from paddle_tp.cli.main import parser


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("python -m x --metrics -h", (True, None, False, "python -m x --metrics -h")),
        ("--eval-logits False --metrics x", (False, None, True, "x")),
        ("--eval-logits ids --sparse-grad 1e-3 -- x -- y", ("ids", 0.001, False, "x -- y")),
    ],
)
def test_run_takes_its_own_options_and_leaves_the_rest(line, expected):
    got = parser().parse_args(["run", *line.split()])
    assert (got.eval_logits, got.sparse_grad, got.metrics, " ".join(got.argv)) == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run", "a command to run is required"),
        ("run --metrics --", "a command to run is required"),
        ("run --eval-logits maybe x", "must be true, false or ids"),
        ("run --sparse-grad nan x", "above 0 and below 1"),
        ("check --pipeline 0", "whole number above 0"),
        ("demo --layout 2d --tensor 1" + "0" * 400, "must be at most"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_option_is_named(capsys, line, message):
    with pytest.raises(SystemExit, match="2"):
        parser().parse_args(line.split())
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("stand_in", "message"),
    [
        ("None", "none is installed"),
        ("type(sys)('paddle'); paddle.__version__ = '3.2.2'", "found paddle 3.2.2"),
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
        assert message in result.stderr and "pip install 'paddlepaddle>=3.3'" in result.stderr
