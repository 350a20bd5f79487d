"""Ctrl-C during a backward pass ends it as it ends one of plain ops: whole, and then raising."""

import _thread
import os
import signal

import paddle
import pytest

import paddle_tp as tp
from paddle_tp.head.autograd import HeadOp
from support import reference
from support.cases import assert_close, random_head, tensor

pytestmark = pytest.mark.on(1, 2)


@pytest.fixture(autouse=True)
def default_handler():
    """A job in the background may have been started with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def press():
    os.kill(os.getpid(), signal.SIGINT)


def step(group):
    case = random_head(reduction="none")
    (hidden, weight, bias), dense = case.tensors(group), case.dense()
    reference.cross_entropy(case.scores(dense), case.labels, "sum").backward()
    loss = tp.linear_cross_entropy(
        hidden, weight, tensor(case.labels), bias, **case.keywords(group)
    )
    return loss.sum(), hidden, reference.gradient(dense[0])


def test_in_the_heads_backward(group, monkeypatch):
    backward = HeadOp.backward
    monkeypatch.setattr(HeadOp, "backward", lambda *args: press() or backward(*args))
    loss, hidden, expected = step(group)
    with pytest.raises(KeyboardInterrupt):
        loss.backward()
    assert_close(hidden.grad, expected)
    with pytest.raises(KeyboardInterrupt):
        paddle.grad(*step(group)[:2])


def test_in_the_plain_ops_before_it(group):
    loss, hidden, expected = step(group)
    leaf = tensor(1.0, trainable=True)
    leaf._register_backward_hook(_thread.interrupt_main)  # like a kernel, it runs no bytecode
    with pytest.raises(KeyboardInterrupt):
        (loss * 1 * 1 * leaf).backward()
    assert_close(hidden.grad, expected)


def test_after_a_pass_that_failed(group):
    for pressed in (True, False):
        loss, hidden, _ = step(group)
        hidden.register_hook(lambda gradient: 1 / 0)
        with pytest.raises(OSError, match="ZeroDivisionError"):
            loss.backward()
        if pressed:
            with pytest.raises(KeyboardInterrupt):
                press()
    step(group)[0].backward()
