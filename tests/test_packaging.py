"""The package as users install it, run outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent
PIP = ["-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation", "--no-cache-dir"]


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=400, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def source(tmp_path):
    """A copy of the sources, without anything that was built from them."""
    built = shutil.ignore_patterns(".*", "build", "dist", "*.so", "*.egg-info", "__pycache__")
    return shutil.copytree(ROOT, tmp_path / "source", ignore=built)


def install(requirement, folder, **variables):
    """Returns a function that runs the installed command, where the checkout cannot be seen."""
    target = folder / "installed"
    run(sys.executable, *PIP, "--target", target, requirement, env=os.environ | variables)
    assert (target / "paddle_tp" / "py.typed").exists()
    # An empty environment that borrows the dependencies, but not the editable install's hook.
    run(sys.executable, "-m", "venv", "--without-pip", folder / "empty")
    site = next((folder / "empty").glob("lib/python*/site-packages"))
    (site / "borrowed.pth").write_text(f"{target}\n{sysconfig.get_path('purelib')}\n")
    python, script = folder / "empty" / "bin" / "python", target / "bin" / "paddle-tp"
    environment = os.environ | {"PYTHONPATH": "", "CUDA_VISIBLE_DEVICES": ""}
    return lambda *arguments: run(python, script, *arguments, cwd=folder, env=environment)


def test_a_wheel_built_from_the_sdist_runs_the_demo(source, tmp_path):
    build = ["-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", source]
    run(sys.executable, *build)
    command = install(next(tmp_path.glob("dist/*.whl")), tmp_path)
    result = json.loads(command("demo", "--tensor", "1", "--steps", "2", "--json"))
    assert result["losses"][1] < result["losses"][0]
    assert result["backend"] == "cpu"


def test_an_install_from_git_without_a_compiler_passes_the_check(source, tmp_path):
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Sources"]):
        run(*git, *arguments)
    command = install(f"git+{source.as_uri()}", tmp_path, CC="no-such-compiler")
    report = command("check", "--tensor", "1")  # which trains, too
    assert re.search("cpu: not available: .*Install a C compiler", report)
    assert "head, portable back end" in report and "All checks passed." in report


def test_importing_changes_nothing_in_paddle_or_the_environment():
    script = """
import os, sys, paddle, paddle.distributed.fleet
def snapshot():
    spaces = [m for name, m in list(sys.modules.items()) if name.split(".")[0] == "paddle"]
    spaces += [paddle.Tensor, paddle.distributed.ParallelEnv, paddle.base.core.ProcessGroupGloo]
    return {(id(s), k): v for s in spaces for k, v in list(vars(s).items())}
before, environment = snapshot(), dict(os.environ)
from paddle_tp._overrides import mkl
mkl.is_amd_with_avx2 = lambda: True
import paddle_tp, paddle_tp.cli.main
for name in paddle_tp.__all__:
    getattr(paddle_tp, name)
after = snapshot()
changed = [k for k, v in before.items() if after[k] is not v and not k[1].startswith("__")]
assert not changed, changed
assert os.environ == environment
"""
    unset = {name: value for name, value in os.environ.items() if name != "MKL_DEBUG_CPU_TYPE"}
    run(sys.executable, "-c", script, env=unset)
