"""With a guard against fleet's GPU defaults taken away, `paddle-tp check` sees the damage."""

import contextlib
import inspect

import pytest
from paddle.distributed.fleet.meta_parallel import TensorParallel
from paddle.distributed.fleet.meta_parallel.pp_utils import p2p_communication

from paddle_tp._overrides import pipeline
from paddle_tp.cli import checks
from paddle_tp.comm.agreement import share_objects
from paddle_tp.comm.groups import world_group
from paddle_tp.pipeline import runner

GROSS = 0.1  # far above the tolerance of any device


def worst(errors):
    return max(share_objects(max(errors.values()), world_group()))


@pytest.mark.on("tensor2-pipeline2")
def test_it_sees_activations_that_partial_sends_have_spliced(monkeypatch):
    @contextlib.contextmanager
    def partial_sends():
        with pipeline.whole_sends():  # which restores the setting
            pipeline.set_partial_sends(True)
            yield

    monkeypatch.setattr(runner, "whole_sends", partial_sends)
    monkeypatch.setattr(pipeline, "sends_partially", lambda: False)
    assert worst(checks.training("sequence")) > GROSS


@pytest.mark.on(2, "tensor2-pipeline2")
def test_it_sees_inputs_that_fleet_has_overwritten(monkeypatch):
    def unguarded(*args, **kwargs):
        return fleets_own(*args, **kwargs)

    fleets_own = inspect.unwrap(TensorParallel._pre_forward)
    monkeypatch.setattr(TensorParallel, "_pre_forward", unguarded)
    assert worst(checks.wrapped_by_fleet()) > GROSS


@pytest.mark.on("pipeline2")
def test_each_stage_hands_fleet_tensors_that_nccl_would_refuse(monkeypatch):
    """Letting the refusal happen would leave the other stage waiting."""
    exchange, contiguous = p2p_communication._p2p_helper, []

    def spy(tensor_send_next, tensor_send_prev, *args, **kwargs):
        sent = tensor_send_next, tensor_send_prev
        contiguous.extend(x.is_contiguous() for x in sent if x is not None)
        return exchange(*sent, *args, **kwargs)

    monkeypatch.setattr(p2p_communication, "_p2p_helper", spy)
    checks.Trainee("1d").step()
    assert contiguous and not any(contiguous)
