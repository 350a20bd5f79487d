"""Runs `tests/cuda`, whose processes have no Paddle, as a machine with only a GPU would."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
ROOT = Path(__file__).parents[2]
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("triton")]  # one worker compiles


def python(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    return subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True
    )


@pytest.fixture(scope="module")
def launches(tmp_path_factory):
    result = python("tests/cuda/compile_kernels.py", tmp_path_factory.mktemp("triton"))
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_the_kernels_match_float64_through_the_loop_without_paddle():
    result = python("-m", "pytest", "tests/cuda", "-q", "--tb=short", "-p", "no:cacheprovider")
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_every_kernel_compiles(launches, target):
    assert {launch["kernel"] for launch in launches if launch["target"] == target} == {
        "softmax_kernels.statistics",
        "softmax_kernels.gradient",
        "softmax_kernels.statistics_and_gradient",
        "pick_kernels.hide",
        "pick_kernels.fill",
        "divergence_kernels.divergence",
        "divergence_kernels.gradient",
        "matrix_kernels.copy",
        "matrix_kernels.add_column_sums",
        "matrix_kernels.row_peaks",
        "matrix_kernels.common_unit",
    }


def test_launches_go_to_the_given_device_and_stream(launches):
    assert {(launch["device"], launch["target"], launch["stream"]) for launch in launches} == {
        (1, "sm_80", 0x5EED),
        (2, "sm_90", 0x5EED),
    }


def test_a_torch_without_cuda_does_not_get_in_the_way(launches):
    assert "beside torch" in {launch["stage"] for launch in launches}


def test_other_tokens_chunks_and_sizes_compile_nothing_new(launches):
    def binaries(stage):
        return {launch["binary"] for launch in launches if launch["stage"] == stage}

    assert binaries("other shapes") == binaries("plain") != set()


def test_logits_load_16_bytes_at_once_even_when_only_their_padded_width_is_aligned(launches):
    passes = [x for x in launches if x["stage"] in ("plain", "padded") and "softmax" in x["kernel"]]
    assert passes and all(launch["wide_loads"] for launch in passes)
