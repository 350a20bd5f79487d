"""One rank's random states, as JSON can hold them."""

import random
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import paddle
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker

from paddle_tp._paddle.checkpoints import generator_numbers, generator_state, unwrap_model
from paddle_tp._paddle.groups import hybrid_group
from paddle_tp._paddle.modes import device_type
from paddle_tp.nn.dropout import STREAM_PREFIX, Dropout


def job_layout() -> dict[str, Any]:
    """What must be unchanged for a rank's random states to mean the same in another job."""
    degrees = {}
    if (hybrid := hybrid_group()) is not None:
        topology = hybrid.topology()
        degrees = {axis: topology.get_dim(axis) for axis in topology.get_hybrid_group_names()}
    return {
        "device": device_type(),
        "ranks": paddle.distributed.get_world_size(),
        "degrees": [[axis, degree] for axis, degree in degrees.items() if degree > 1],
    }


def random_states(model: paddle.nn.Layer) -> dict[str, Any]:
    """Those of Python, NumPy and Paddle, and the streams in fleet's tracker."""
    device, streams = _device_number(), {}
    for key, name in _streams(model).items():
        with get_rng_state_tracker().rng_state(name):
            streams[key] = generator_numbers(paddle.get_rng_state()[device])
    numpy = np.random.get_state(legacy=False)
    return {
        "python": random.getstate(),
        "numpy": numpy | {"state": {k: np.asarray(v).tolist() for k, v in numpy["state"].items()}},
        "cpu": generator_numbers(paddle.get_rng_state("cpu")[0]),
        "device": generator_numbers(paddle.get_rng_state()[device]),
        "streams": streams,
    }


def set_random_states(model: paddle.nn.Layer, states: Mapping[str, Any]) -> None:
    """A stream that only one of the two jobs has is left alone."""
    version, words, spare = states["python"]
    random.setstate((version, tuple(words), spare))
    np.random.set_state(states["numpy"])
    _set(states["cpu"], "cpu")
    _set(states["device"])
    for key, name in _streams(model).items():
        if key in states["streams"]:
            with get_rng_state_tracker().rng_state(name):
                _set(states["streams"][key])


def _streams(model: paddle.nn.Layer) -> dict[str, str]:
    """The tracker's name for each stream, by the name that a checkpoint gives it.

    A Dropout's stream goes by the layer's name, which does not depend on what else was built.
    """
    tracked = get_rng_state_tracker().states_
    layers = unwrap_model(model).named_sublayers(include_self=True)
    return {f"tracker/{name}": name for name in tracked if not name.startswith(STREAM_PREFIX)} | {
        f"dropout/{name}": layer._stream
        for name, layer in layers
        if isinstance(layer, Dropout) and layer._has_stream()
    }


def _device_number() -> int:
    """Paddle lists a state for every visible device. A rank uses one, and may next get another."""
    return int(paddle.get_device().partition(":")[2] or 0)


def _set(numbers: Sequence[Any], device: str | None = None) -> None:
    states, own = paddle.get_rng_state(device), 0 if device == "cpu" else _device_number()
    states[own] = generator_state(numbers, states[own])
    paddle.set_rng_state(states, device)
