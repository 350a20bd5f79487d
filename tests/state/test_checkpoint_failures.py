"""Damage, failing disks and rival savers never give wrong weights, nor lose a good checkpoint."""

import errno
import fcntl
import hashlib
import itertools
import json
import os
import pickle
import random
import re
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist
import pytest

from paddle_tp import nn
from paddle_tp.state import entries, shards
from paddle_tp.state import folder as folders
from support.training import build, from_all, on_first_rank, snapshot, step

pytestmark = pytest.mark.on(1, 2)
FORMAT_1 = Path(__file__).parents[1] / "data" / "checkpoint-format-1"
STEPS = [
    (fcntl, "flock"),
    (os, "fsync"),
    (paddle, "set_rng_state"),
    (paddle.Tensor, "set_value"),
    (paddle.optimizer.Optimizer, "_add_accumulator"),
    (paddle.optimizer.lr.LRScheduler, "set_state_dict"),
    *[(Path, name) for name in ("iterdir", "mkdir", "open", "replace")],
]


def trained(steps=1):
    """Small, since each tensor is a step that can fail: a sharded weight and a replicated one."""
    model = paddle.nn.Sequential(nn.ColumnParallelLinear(4, 7, has_bias=False), nn.RMSNorm(7))
    rate = paddle.optimizer.lr.StepDecay(0.1, 1)
    optimizer = paddle.optimizer.Momentum(rate, parameters=model.parameters())
    for _ in range(steps):
        step(model, optimizer)
    return model, optimizer


def contents(folder):
    return sorted(str(path) for path in folder.rglob("*"))


def everything(model, optimizer):
    generator = paddle.get_rng_state()[0].__getstate__()
    return snapshot(model, optimizer), generator, np.random.get_state()[2], random.getstate()


def failure_of(function, *args):
    """The error's text, which all ranks must have if one does."""
    try:
        function(*args)
        text = None
    except (ValueError, OSError) as error:
        text = str(error)
    assert len({each is None for each in from_all(text)}) == 1
    return text


@contextmanager
def failing(nth, victim):
    """The `nth` step on rank `victim` raises. The list that is yielded then names that step."""
    calls, fired = itertools.count(), []

    def wrap(name, function):
        def wrapper(*args, **kwargs):
            if next(calls) == nth:
                fired.append(name)
                raise OSError("injected")
            return function(*args, **kwargs)

        return wrapper

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in STEPS if dist.get_rank() == victim else ():
            patch.setattr(owner, name, wrap(name, getattr(owner, name)))
        yield fired


def damage(path, rng):
    data = bytearray(path.read_bytes())
    at, kind = int(rng.integers(len(data))), rng.choice(5, p=[0.4, 0.3, 0.1, 0.1, 0.1])
    if kind == 0:
        data[at] ^= 1 << int(rng.integers(8))
    elif kind == 1:
        data[at : at + 16] = bytes(byte ^ int(rng.integers(1, 256)) for byte in data[at : at + 16])
    elif kind == 2:
        del data[at:]
    elif kind == 3:
        data += b"more"
    path.unlink() if kind == 4 else path.write_bytes(data)


@pytest.mark.parametrize("whole", [True, False], ids=["with_optimizer", "model_alone"])
def test_random_damage_to_any_file_is_refused_by_name(folder, whole):
    saved, (model, optimizer) = trained(2), trained()
    nn.save_checkpoint(folder, *saved)
    paddle.rand([1])
    before, rng = everything(model, optimizer), np.random.default_rng(whole)
    for path in [folder / "checkpoint.json", *sorted(folder.glob("state-*/*"))] * (
        6 if dist.get_world_size() == 1 else 2
    ):
        good = path.read_bytes()
        on_first_rank(lambda path=path: damage(path, rng))
        with pytest.raises(ValueError, match=re.escape(path.name)):
            nn.load_checkpoint(folder, model, optimizer if whole else None)
        assert everything(model, optimizer) == before
        on_first_rank(lambda path=path, good=good: path.write_bytes(good))
    nn.load_checkpoint(folder, model, optimizer)
    assert snapshot(model, optimizer) == snapshot(*saved)


def test_one_flipped_bit_in_a_weight_is_refused(folder):
    model = build()[0]
    nn.save_checkpoint(folder, model)
    path = next(folder.glob("state-*/0_0.distcp"))

    def flip():
        data = bytearray(path.read_bytes())
        data[data.index(model[0].weight.numpy().tobytes()) + 3] ^= 0x40
        path.write_bytes(data)

    on_first_rank(flip)
    with pytest.raises(ValueError, match=r"0_0\.distcp is damaged"):
        nn.load_checkpoint(folder, model)


@pytest.mark.on(1)
@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("0.metadata", b"0.bias", b"0.bia?"),
        ("0.metadata", b"storage_metadata", b"storage_metadat?"),
        ("0.metadata", b"2_0.distcp", b"3_0.distcp"),
        ("1_0.distcp", b"0.weight", b"0.weigh?"),
        ("checkpoint.json", b'"tensors"', b'"tensor?"'),
        ("checkpoint.json", b'"state-', b'"../te-'),
    ],
)
def test_damaged_metadata_of_format_1_is_refused_by_name(folder, name, old, new):
    path = next(Path(shutil.copytree(FORMAT_1, folder)).rglob(name))
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(ValueError, match=re.escape(name)):
        nn.load_checkpoint(folder, *build())


@pytest.mark.slow
def test_a_failure_at_any_step_of_a_save_leaves_one_whole_checkpoint(folder):
    runs, (model, optimizer), met = {"old": trained(1), "new": trained(2)}, trained(), set()
    run = None
    for victim in range(dist.get_world_size()):
        for nth in itertools.count():
            if run != "old":
                nn.save_checkpoint(folder, *runs["old"], {"run": "old"})
            before = contents(folder)
            with failing(nth, victim) as fired:
                failure = failure_of(nn.save_checkpoint, folder, *runs["new"], {"run": "new"})
            after, fired = contents(folder), from_all(fired)[victim]
            run = nn.load_checkpoint(folder, model, optimizer)["run"]
            assert snapshot(model, optimizer) == snapshot(*runs[run])
            if run == "old":
                assert "injected" in failure and after == before
            else:  # the flush after the index was replaced is the one failure that comes too late
                assert failure is None or fired == ["fsync"]
            met.update(fired)
            if not fired:
                break
    assert met >= {"flock", "fsync", "iterdir", "mkdir", "open", "replace"}


@pytest.mark.slow
def test_a_failure_at_any_step_of_a_load_changes_nothing(folder, monkeypatch):
    monkeypatch.setattr(entries, "BACKUP_BYTES", 60)  # so that some old values wait on the disk
    saved, met = trained(2), set()
    nn.save_checkpoint(folder, *saved)
    for victim, steps in zip(range(dist.get_world_size()), (0, 1), strict=False):
        failure = None
        for nth in itertools.count():
            if failure is None:
                model, optimizer = trained(steps)
            before = everything(model, optimizer)
            with failing(nth, victim) as fired:
                failure = failure_of(nn.load_checkpoint, folder, model, optimizer)
            if failure is None:
                assert snapshot(model, optimizer) == snapshot(*saved)
            else:
                assert "injected" in failure and everything(model, optimizer) == before
            met.update(fired := from_all(fired)[victim])
            if not fired:
                break
    assert met >= {"_add_accumulator", "open", "set_rng_state", "set_value"}


@pytest.mark.on(2)
def test_ranks_with_different_folders_fail_together_and_keep_the_checkpoint(folder):
    (model, _), (again, _) = build(), build()
    for name in "01":
        nn.save_checkpoint(folder / name, model, extra={"step": 1})
    before, own = contents(folder), folder / str(dist.get_rank())
    from_all(None)
    with pytest.raises(ValueError, match="must save into one shared folder"):
        nn.save_checkpoint(own, again, extra={"step": 2})
    assert contents(folder) == before
    with pytest.raises(ValueError, match="The checkpoint must be the same on every rank"):
        nn.load_checkpoint(own, again)
    assert nn.load_checkpoint(folder / "0", again) == {"step": 1}
    assert snapshot(again) == snapshot(model)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ('{"step": 3}', "not paddle_tp's"),
        ('{"format": 1, "folder": "theirs"}', "not paddle_tp's"),
        ("[", "not paddle_tp's"),
        (json.dumps({"format": 3, "folder": "state-" + "0" * 32}), "Upgrade paddle_tp"),
    ],
    ids=["foreign", "similar", "broken", "newer"],
)
def test_an_index_that_is_not_ours_is_left_alone(folder, text, reason):
    path = folder / "checkpoint.json"
    on_first_rank(lambda: folder.mkdir() or path.write_text(text))
    for function in (nn.save_checkpoint, nn.load_checkpoint):
        with pytest.raises(ValueError, match=rf"checkpoint\.json .*{reason}"):
            function(folder, build()[0])
    assert contents(folder) == [str(path)] and path.read_text() == text


def test_what_does_not_fit_is_refused_and_changes_nothing(folder):
    model, optimizer = build()
    step(model, optimizer)
    before = snapshot(model, optimizer)
    with pytest.raises(ValueError, match="holds no checkpoint"):
        nn.load_checkpoint(folder, model)
    with pytest.raises(TypeError, match="not JSON serializable"):
        nn.save_checkpoint(folder, model, extra={"step": object()})
    with pytest.raises(ValueError, match="parameters outside the model"):
        nn.save_checkpoint(folder, model[0], optimizer)
    with pytest.raises(ValueError, match="LookAhead keeps state of its own"):
        nn.save_checkpoint(folder, model, paddle.incubate.LookAhead(optimizer))
    assert not on_first_rank(folder.exists)
    nn.save_checkpoint(folder, build(8)[0])
    with pytest.raises(ValueError, match=r"stored with shape \[4, 8\], but .* \[4, 7\]"):
        nn.load_checkpoint(folder, model)
    nn.save_checkpoint(folder, *build(rate=0.1))
    with pytest.raises(ValueError, match="has a learning-rate schedule"):
        nn.load_checkpoint(folder, model, optimizer)
    nn.save_checkpoint(folder, model, optimizer)
    with pytest.raises(ValueError, match="not that of a ReduceOnPlateau"):
        nn.load_checkpoint(folder, *build(rate=paddle.optimizer.lr.ReduceOnPlateau(0.1)))
    assert snapshot(model, optimizer) == before


def test_a_save_gives_up_on_a_lock_that_is_never_released(folder, monkeypatch):
    monkeypatch.setattr(folders, "LOCK_SECONDS", 0.01)
    nn.save_checkpoint(folder, model := build()[0])
    with (folder / "checkpoint.lock").open() as rival:
        on_first_rank(lambda: fcntl.flock(rival, fcntl.LOCK_EX))
        with pytest.raises(ValueError, match="Another save has held"):
            nn.save_checkpoint(folder, model)


def refusing(code):
    def refuse(*arguments):
        raise OSError(code, os.strerror(code))

    return refuse


@pytest.mark.on(1)
@pytest.mark.parametrize("code", [errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOSYS])
def test_a_file_system_without_locks_or_flushes_saves_and_loses_nothing(folder, monkeypatch, code):
    monkeypatch.setattr(fcntl, "flock", refusing(code))
    monkeypatch.setattr(os, "fsync", refusing(errno.EINVAL))
    folder.mkdir()
    (folder / "checkpoint.lock").write_text("1\nanother-host\n")  # the marker of a job that died
    models, model = {name: build()[0] for name in ("old", "first", "second")}, build()[0]
    calls, outcomes = itertools.count(), set()

    def save(name):
        return failure_of(nn.save_checkpoint, folder, models[name], None, {"name": name})

    def interrupted(function, nth):
        def wrapper(*args, **kwargs):
            if next(calls) == nth:
                assert save("second") is None
                fired.append(nth)
            return function(*args, **kwargs)

        return wrapper

    for nth in itertools.count() if code == errno.ENOSYS else [12]:
        assert save("old") is None
        calls, fired = itertools.count(), []
        with pytest.MonkeyPatch.context() as patch:  # a rival saves before each step in turn
            for name in ("iterdir", "mkdir", "open", "replace", "touch", "unlink"):
                patch.setattr(Path, name, interrupted(getattr(Path, name), nth))
            failure = save("first")
        name = nn.load_checkpoint(folder, model)["name"]
        assert snapshot(model) == snapshot(models[name])
        assert name == "second" if failure else name != "old"
        outcomes.add((name, failure is None))
        if not fired:
            break
    assert ("second", False) in outcomes


@pytest.mark.on(1)
def test_saves_that_die_in_a_row_leave_two_subfolders_at_most(folder):
    nn.save_checkpoint(folder, model := build()[0], extra={"step": 1})
    for _ in range(5):
        with folders.drafting(folder) as draft:
            shutil.copytree(folder, folder.with_name("at death"))
        shutil.rmtree(folder)
        folder.with_name("at death").rename(folder)
        assert draft.is_dir() and len(list(folder.glob("state-*"))) == 2
    assert nn.load_checkpoint(folder, model) == {"step": 1}
    nn.save_checkpoint(folder, model)
    assert len(list(folder.iterdir())) == 3  # the index, the lock and one subfolder


@pytest.mark.parametrize("name", ["0.metadata", "0_0.distcp"])
def test_a_file_that_names_a_function_is_refused_and_runs_nothing(folder, name):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(folder / "ran"),)

    def replace():
        index = folders.read_index(folder)
        (folder / index["folder"] / name).write_bytes(data := pickle.dumps({"x": Call()}))
        index["files"][name], index["sha256"][name] = len(data), hashlib.sha256(data).hexdigest()
        checksum = hashlib.sha256(json.dumps(index, sort_keys=True).encode()).hexdigest()
        (folder / "checkpoint.json").write_text(json.dumps(index | {"checksum": checksum}))

    nn.save_checkpoint(folder, model := build()[0])
    on_first_rank(replace)
    with pytest.raises(ValueError, match=rf"{name}: It names posix.mkdir"):
        nn.load_checkpoint(folder, model)
    assert not (folder / "ran").exists()


@pytest.mark.parametrize("stage", ["__init__", "read"])
def test_a_load_starts_again_when_a_save_replaces_its_files(folder, monkeypatch, stage):
    old, new, model = (build()[0] for _ in range(3))
    nn.save_checkpoint(folder / "new", new, extra={"step": 2})
    nn.save_checkpoint(folder / "live", old, extra={"step": 1})
    load = getattr(shards.Reader, stage)

    def replaced_first(*args, **kwargs):
        monkeypatch.undo()
        on_first_rank(lambda: shutil.rmtree(folder / "live") or os.rename(*paths))
        return load(*args, **kwargs)

    paths = folder / "new", folder / "live"
    monkeypatch.setattr(shards.Reader, stage, replaced_first)
    assert nn.load_checkpoint(folder / "live", model) == {"step": 2}
    assert snapshot(model) == snapshot(new)


RIVAL = """
import os, signal, sys, paddle
from paddle_tp import nn
from paddle_tp.state import shards

model = nn.LayerNorm(3)
print("ready", flush=True)
for value in range(100, 120):
    model.weight.set_value(paddle.full([3], value, "float32"))
    nn.save_checkpoint(sys.argv[1], model, extra={"value": value})

def write_half_and_die(path, *arguments):
    with open(path, "wb") as file:
        file.write(b"half")
    os.kill(os.getpid(), signal.SIGKILL)

input()
shards.write_arrays = write_half_and_die
nn.save_checkpoint(sys.argv[1], model)
"""


@pytest.mark.on(1)
@pytest.mark.slow
def test_a_process_that_saves_at_the_same_time_or_is_killed_loses_nothing(folder):
    model, pipes = nn.LayerNorm(3), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}

    def assert_whole():
        value = nn.load_checkpoint(folder, model)["value"]
        assert model.weight.tolist() == [value] * 3

    with subprocess.Popen([sys.executable, "-c", RIVAL, folder], **pipes) as rival:
        assert rival.stdout.readline() == b"ready\n"
        for value in range(20):
            model.weight.set_value(paddle.full([3], value, "float32"))
            nn.save_checkpoint(folder, model, extra={"value": value})
            assert_whole()
        rival.communicate(b"\n", timeout=120)
    assert rival.returncode == -signal.SIGKILL and len(list(folder.glob("state-*"))) == 2
    assert_whole()
    nn.save_checkpoint(folder, model)  # the lock died with its holder
    assert len(list(folder.glob("state-*"))) == 1
