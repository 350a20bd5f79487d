"""`paddle-tp run`, without a training library."""

import os
import signal
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow
RUN = [sys.executable, "-m", "paddle_tp", "run"]


def run(*arguments, **keywords):
    return subprocess.run([*RUN, *arguments], capture_output=True, text=True, **keywords)


def test_output_status_and_signals_are_the_commands_own():
    done = run("sh", "-c", "echo out; echo err >&2; exit 7")
    assert (done.returncode, done.stdout, done.stderr) == (7, "out\n", "err\n")
    assert run("sh", "-c", "kill -TERM $$").returncode == -signal.SIGTERM


def test_a_killed_python_leaves_no_files(tmp_path):
    code = "import os; os.kill(os.getpid(), 15)"
    done = run(sys.executable, "-c", code, env=os.environ | {"TMPDIR": str(tmp_path)})
    assert done.returncode == -signal.SIGTERM and not list(tmp_path.iterdir())


def test_a_missing_command_is_named():
    done = run("no-such-command")
    assert done.returncode == 1 and "Cannot run no-such-command: No such file" in done.stderr


SCRIPT = """
import builtins, sys
assert builtins.customised and "paddle" not in sys.modules
from paddlefleet.trainer.trainer import Trainer
import paddle, paddle_tp
class Model(paddle.nn.Linear):
    def forward(self, x):
        logits = super().forward(x)
        logits = logits.sin() if "sine" in sys.argv else logits
        return paddle.nn.functional.cross_entropy(logits, paddle.arange(512))
model = Model(2, 1024)
if "patched" in sys.argv:
    paddle_tp.patch(model)
Trainer(model)
print(vars(model)["_paddle_tp_fusion"].options)
for _ in range(3):
    model(paddle.ones([512, 2]))
"""
TRAINER = """
class TrainingArguments:
    def __post_init__(self): ...
class Trainer:
    def __init__(self, model): self.model = model
    compute_loss = train = evaluate = print
"""


FUSED = "3 of 3 losses were fused, which spared up to 2 MiB of logits in a forward pass."
UNFUSED = "no loss was fused: in Model, the full logits were made, since the model applies sin"


@pytest.mark.parametrize("kind", ["patched", "sine"])
def test_a_grandchild_that_imports_a_trainer_later_is_patched_and_reported(kind, tmp_path):
    (tmp_path / "paddlefleet" / "trainer").mkdir(parents=True)
    (tmp_path / "paddlefleet" / "trainer" / "trainer.py").write_text(TRAINER)
    (tmp_path / "sitecustomize.py").write_text("import builtins; builtins.customised = True")
    (tmp_path / "script.py").write_text(SCRIPT)
    paths = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    command = ["sh", "-c", '"$0" "$1" "$2"', sys.executable, tmp_path / "script.py", kind]
    done = run("--metrics", *command, env=os.environ | {"PYTHONPATH": paths})
    assert done.stdout == f"in training{', with metrics' * (kind != 'patched')}\n", done.stderr
    line = UNFUSED if kind == "sine" else FUSED
    assert done.stderr.splitlines()[-1].startswith(f"paddle-tp run: {line}")
    assert done.stderr.count("paddle-tp run:") == 1


def test_a_python_without_a_trainer_says_so():
    done = run(sys.executable, "-c", "pass")
    assert done.stderr == "paddle-tp run: no loss was fused: no process reported a Trainer.\n"
