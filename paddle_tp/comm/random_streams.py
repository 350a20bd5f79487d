"""Random numbers that agree where the ranks hold copies, and differ where they hold shards.

Paddle's own generator is the shared stream, from which the ranks of a tensor-parallel group draw
alike. Every other stream lives in fleet's tracker, which `recompute` and checkpoints restore.
"""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import paddle
from paddle.distributed import fleet

from paddle_tp._paddle.groups import Group
from paddle_tp._paddle.modes import eager_mode
from paddle_tp._paddle.tensors import to_host
from paddle_tp._paddle.wrappers import unwrap
from paddle_tp.comm.agreement import Agreement

# Stored checkpoints hold both names.
_OWN = "paddle_tp.parallelize"
_OF_LAYER = "paddle_tp.dropout."


class Stream:
    """A named stream in fleet's tracker, which starts from `entropy`. Its copies share it."""

    def __init__(self, name: str, entropy: Sequence[int]) -> None:
        self.name = name
        self._seed = int(np.random.SeedSequence(entropy).generate_state(1)[0] >> 1)
        self._start()

    @contextmanager
    def use(self) -> Iterator[None]:
        """Paddle's random ops draw from this stream inside the block."""
        if self.name not in _tracker().states_:  # a Trainer resets the tracker as it seeds it
            self._start()
        with _tracker().rng_state(self.name):
            yield

    @property
    def is_tracked(self) -> bool:
        """After a reset of the tracker its name is gone, or is a newer stream's."""
        return bool(_tracker().states_.get(self.name) == self._slots)

    def _start(self) -> None:
        tracker = _tracker()
        with eager_mode():
            host_state = paddle.get_rng_state("cpu")  # which seeding resets on a GPU too
            if self.name not in tracker.states_:
                tracker.seeds_.discard(self._seed)  # two models may well be built from one seed
                tracker.add(self.name, self._seed)
            with tracker.rng_state(self.name):
                paddle.seed(self._seed)
            paddle.set_rng_state(host_state, "cpu")
        self._slots = list(tracker.states_[self.name])


def draw_seed(low: int = 0, high: int = 2**31 - 1) -> int:
    with eager_mode():
        return int(to_host(paddle.randint(low, high, [1]))[0])


def draw_seeds(group: Group | None, call: str, low: int = 0, high: int = 2**31 - 1) -> list[int]:
    """One draw from each rank's generator. One all-gather."""
    with Agreement(group, call) as agreement:
        agreement.tell(draw_seed(low, high))
    return [draw for (draw,) in agreement.told]


def own_stream(group: Group, call: str) -> Stream:
    """Make the shared stream agree across `group`, and start a stream that is this rank's alone.

    Paddle's generator is reseeded only if the ranks' differ. One all-gather.
    """
    state = paddle.get_rng_state()
    draws = draw_seeds(group, f"{call}: the seed")
    paddle.set_rng_state(state)
    if len(set(draws)) > 1:
        paddle.seed(draws[0])
    return Stream(_OWN, [draws[0], group.ranks[group.rank]])


def layer_stream(draw: int, group: Group | None, *, sharded: bool) -> Stream:
    """A new stream for one layer, from the first rank's `draw`. Replicas' streams always differ.

    Its name counts the layers built so far, so a checkpoint stores it under the layer's instead.
    """
    built = sum(name.startswith(_OF_LAYER) for name in _tracker().states_)
    first = group.ranks[0] if group else paddle.distributed.get_rank()
    return Stream(f"{_OF_LAYER}{built}", [draw, first, group.rank if sharded and group else 0])


def snapshot() -> Callable[[], None]:
    """A function that puts every generator and stream back to where it is now."""
    python, numpy, host = random.getstate(), np.random.get_state(), paddle.get_rng_state("cpu")
    shared, tracked = paddle.get_rng_state(), _tracker().get_states_tracker()

    def restore() -> None:
        random.setstate(python)
        np.random.set_state(numpy)
        _tracker().set_states_tracker({k: v for k, v in tracked.items() if k in _tracker().states_})
        paddle.set_rng_state(host, "cpu")
        paddle.set_rng_state(shared)

    return restore


def random_states(model: paddle.nn.Layer) -> dict[str, Any]:
    """This rank's states of Python, NumPy, Paddle and the streams, as JSON can hold them."""
    device, streams = _device_number(), {}
    for key, name in _stored_names(model).items():
        with _tracker().rng_state(name):
            streams[key] = _numbers(paddle.get_rng_state()[device])
    numpy = np.random.get_state(legacy=False)
    return {
        "python": random.getstate(),
        "numpy": numpy | {"state": {k: np.asarray(v).tolist() for k, v in numpy["state"].items()}},
        "cpu": _numbers(paddle.get_rng_state("cpu")[0]),
        "device": _numbers(paddle.get_rng_state()[device]),
        "streams": streams,
    }


def set_random_states(model: paddle.nn.Layer, states: Mapping[str, Any]) -> None:
    """The reverse of `random_states`. A stream that only one of the two jobs has is left alone."""
    version, words, spare = states["python"]
    random.setstate((version, tuple(words), spare))
    np.random.set_state(states["numpy"])
    _set_state(states["cpu"], "cpu")
    _set_state(states["device"])
    for key, name in _stored_names(model).items():
        if key in states["streams"]:
            with _tracker().rng_state(name):
                _set_state(states["streams"][key])


def _tracker() -> Any:
    return fleet.meta_parallel.get_rng_state_tracker()


def _stored_names(model: paddle.nn.Layer) -> dict[str, str]:
    """The tracker's name for each stream, by the name that a checkpoint gives it."""
    names = {f"tracker/{n}": n for n in _tracker().states_ if not n.startswith(_OF_LAYER)}
    for path, layer in unwrap(model).named_sublayers(include_self=True):
        stream = vars(layer).get("_stream")
        if isinstance(stream, Stream) and stream.name.startswith(_OF_LAYER) and stream.is_tracked:
            names[f"dropout/{path}"] = stream.name
    return names


def _device_number() -> int:
    """Paddle lists a state for every visible device. A rank uses one, and may next get another."""
    return int(paddle.get_device().partition(":")[2] or 0)


def _numbers(state: Any) -> list[Any]:
    """A generator's seed, offset and engine, without its device's number."""
    # Paddle gives the engine's text as a list of character codes.
    return [bytes(x).decode() if isinstance(x, list) else x for x in state.__getstate__()[1:]]


def _set_state(numbers: Sequence[Any], device: str | None = None) -> None:
    states, own = paddle.get_rng_state(device), 0 if device == "cpu" else _device_number()
    kind: Any = type(states[own])
    number = states[own].__getstate__()[0]
    fields = [list(x.encode()) if isinstance(x, str) else x for x in numbers]
    states[own] = kind.__new__(kind)
    states[own].__setstate__((number, *fields))
    paddle.set_rng_state(states, device)
