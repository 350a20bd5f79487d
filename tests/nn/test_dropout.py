"""A Dropout's random stream in fleet's tracker, and in copies of the layer."""

import copy

import paddle
import pytest
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker

from paddle_tp import comm, nn


def mask(layer):
    return layer(paddle.ones([1, 64]))


@pytest.fixture
def tracker(monkeypatch):
    """Empty, as in a new process. Its streams come back after the test."""
    tracker = get_rng_state_tracker()
    monkeypatch.setattr(tracker, "states_", {})
    monkeypatch.setattr(tracker, "seeds_", set())
    return tracker


@pytest.mark.on(1, 2)
def test_a_new_process_resumes_the_masks_through_fleets_tracker(tracker):
    layers = [nn.Dropout(sharded=sharded) for sharded in (True, False)]
    first = [mask(layer).tolist() for layer in layers]
    states = tracker.get_states_tracker()
    expected = [mask(layer).tolist() for layer in layers]
    tracker.reset()
    paddle.seed(5)
    again = [nn.Dropout(sharded=sharded) for sharded in (True, False)]
    tracker.set_states_tracker(states)
    assert [mask(layer).tolist() for layer in again] == expected != first
    with pytest.raises(RuntimeError, match="tracker was reset"):
        mask(layers[0])


@pytest.mark.on(2)
@pytest.mark.parametrize("sharded", [False, True])
def test_a_deep_copy_draws_other_masks_that_fit_the_layout(group, sharded):
    layer = nn.Dropout(sharded=sharded)
    twin = copy.deepcopy(layer)
    ours, its = (comm.gather(mask(each), group).tolist() for each in (layer, twin))
    assert twin.group is group and ours != its
    assert (its[0] == its[1]) == (not sharded)
