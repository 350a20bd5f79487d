"""Dense state dicts and checkpoints: what is refused, and what a dying save leaves behind."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle.distributed import fleet

from paddle_tp import nn
from support.cases import assert_close, numbers

pytestmark = pytest.mark.on(1, 3)
STORED = Path(__file__).parents[1] / "data" / "checkpoint-format-1"


def build(outputs=7, dtype="float32"):
    model = paddle.nn.Sequential(
        nn.ColumnParallelLinear(4, outputs, has_bias=True), nn.LayerNorm(outputs)
    )
    model.to(dtype=dtype)
    rate = paddle.optimizer.lr.StepDecay(0.1, 1)
    return model, paddle.optimizer.AdamW(rate, parameters=model.parameters())


def step(model, optimizer):
    (model(paddle.eye(4)) ** 3).sum().backward()
    optimizer.step()
    optimizer.clear_grad()
    optimizer._learning_rate.step()


def assert_same(model, state, tolerance=0):
    for name, value in nn.dense_state_dict(model).items():
        assert_close(value, numbers(state[name]), tolerance, name)


@pytest.fixture
def folder(shared_folder, request, group):
    return shared_folder / f"{request.node.name}-{group.nranks if group else 1}"


def test_training_goes_on_as_if_unbroken(folder):
    model, optimizer = build()
    for count in (1, 2):
        step(model, optimizer)
        nn.save_checkpoint(folder, model, optimizer, {"step": count})
    assert len(list(folder.iterdir())) == 2
    again, its_optimizer = build()
    assert nn.load_checkpoint(folder, again, its_optimizer) == {"step": 2}
    step(model, optimizer)
    step(again, its_optimizer)
    assert_same(again, nn.dense_state_dict(model))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_weights_survive(folder, dtype):
    model, again, wide = build(dtype=dtype)[0], build(dtype=dtype)[0], build()[0]
    nn.save_checkpoint(folder, model)
    for each in (again, wide):
        nn.load_checkpoint(folder, each)
        assert_same(each, nn.dense_state_dict(model))
    as_numpy = {name: x.numpy() for name, x in nn.dense_state_dict(model).items()}
    nn.load_dense_state_dict(fresh := build(dtype=dtype)[0], as_numpy)
    assert_same(fresh, nn.dense_state_dict(model))


def test_a_checkpoint_of_format_1_from_three_ranks_opens():
    model, optimizer = build()
    assert nn.load_checkpoint(STORED, model, optimizer) == {"step": 2}
    step(model, optimizer)
    expected = json.loads((STORED.parent / "checkpoint-format-1.json").read_text())
    for name, value in nn.dense_state_dict(model).items():
        assert_close(value, np.array(expected[name]), what=name)


def test_what_does_not_fit_is_refused_and_changes_nothing(folder):
    model, optimizer = build()
    before = nn.dense_state_dict(model)
    with pytest.raises(ValueError, match="holds no checkpoint"):
        nn.load_checkpoint(folder, model)
    other = build(8)[0]
    nn.save_checkpoint(folder, other)
    with pytest.raises(ValueError, match=r"stored with shape \[4, 8\], but .* \[4, 7\]"):
        nn.load_checkpoint(folder, model)
    with pytest.raises(ValueError, match=r"lacks 16 tensors, such as .*optimizer/"):
        nn.load_checkpoint(folder, model, optimizer)
    doubled = {name: x * 2 for name, x in before.items()}
    with pytest.raises(ValueError, match=r"1\.bias is stored with shape \[2\]"):
        nn.load_dense_state_dict(model, doubled | {"1.bias": paddle.ones([2])})
    with pytest.raises(ValueError, match=r"no place for 1 tensors, such as \['stray'\]"):
        nn.load_dense_state_dict(model, doubled | {"stray": paddle.ones([2])})
    with pytest.raises(TypeError, match="not JSON serializable"):
        nn.save_checkpoint(folder, model, extra={"step": object()})
    if dist.get_rank() == 0:
        os.truncate(next(folder.glob("state-*/0_*")), 10)
    if dist.get_world_size() > 1:
        dist.barrier()
    with pytest.raises(ValueError, match="checkpoint is incomplete"):
        nn.load_checkpoint(folder, other)
    assert_same(model, before)


@pytest.mark.on(3)
def test_fleets_own_layers_convert_too():
    theirs = fleet.meta_parallel.ColumnParallelLinear(4, 6, has_bias=True)
    ours = nn.ColumnParallelLinear(4, 6, has_bias=True)
    nn.load_dense_state_dict(ours, nn.dense_state_dict(theirs))
    assert_close(ours.weight, numbers(theirs.weight), 0)


DYING_SAVE = """
import os, signal, sys, paddle
from paddle_tp import nn

def write_half_and_die(state, path, **options):
    with open(path, "wb") as file:
        file.write(b"half")
    os.kill(os.getpid(), signal.SIGKILL)

paddle.save = write_half_and_die
nn.save_checkpoint(sys.argv[1], nn.LayerNorm(3), extra={"step": 2})
"""


@pytest.mark.on(1)
def test_a_save_that_is_killed_leaves_the_previous_checkpoint(folder):
    model, again = build()[0], build()[0]
    nn.save_checkpoint(folder, model, extra={"step": 1})
    result = subprocess.run([sys.executable, "-c", DYING_SAVE, folder], timeout=120)
    assert result.returncode == -signal.SIGKILL and len(list(folder.glob("state-*"))) == 2
    assert nn.load_checkpoint(folder, again) == {"step": 1}
    assert_same(again, nn.dense_state_dict(model))
    nn.save_checkpoint(folder, model)
    assert len(list(folder.glob("state-*"))) == 1
