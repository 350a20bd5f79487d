"""Runs a layer on trial: on copies of its state, and with no rank left waiting if it fails."""

import copy
import math
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn import Layer

from paddle_tp._paddle.groups import Group
from paddle_tp._paddle.layers import (
    BUFFER_TABLE,
    PARAMETER_TABLE,
    buffer_table,
    exchange_gradient,
    parameter_table,
)
from paddle_tp._paddle.modes import amp_dtype, dtype_name, is_eager_parameter, without_amp
from paddle_tp._paddle.tensors import cast, computable, to_host_together
from paddle_tp._tree import leaves, reachable
from paddle_tp.comm import random_streams, traffic
from paddle_tp.comm.agreement import Agreement, share_objects
from paddle_tp.comm.placement import Placement, place
from paddle_tp.ops.matmul import widen
from paddle_tp.plan.scope import Inputs, labelled, shard_placement
from paddle_tp.plan.split import dotted

# The relative error, in the 2-norm, that another order of sums may cause in one layer. That of
# float32 allows for TF32.
_TOLERANCE = {"float64": 1e-4, "float32": 4e-3, "float16": 0.015, "bfloat16": 0.06}


@dataclass(frozen=True)
class Problem:
    """Why a trial failed. All ranks hold the same text."""

    text: str
    in_backward: bool = False
    cause: BaseException | None = field(default=None, compare=False)


class _PartedError(RuntimeError):
    pass


def together(group: Group, what: str, work: Callable[[], Problem | None]) -> Problem | None:
    """Run `work` on all ranks, and return the first problem that any has.

    The ranks announce each collective before they make it. So if one has failed, or has taken
    another branch, all of them stop there.
    """
    parted = announcing = False

    def announce(step: object, failed: bool = False) -> Any:
        nonlocal parted, announcing
        if not (parted or announcing):
            announcing = True
            try:
                with Agreement(group, "parallelize: a trial") as agreement:
                    agreement.same(step=step)
                    agreement.tell(failed)
                return any(told for (told,) in agreement.told)
            except ValueError:
                parted = True
            finally:
                announcing = False
        if parted and not announcing:
            raise _PartedError
        return False

    problem = None
    try:
        with traffic.watching(announce), paddle.enable_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            problem = work()
    except Exception as error:
        lines = [line.strip() for line in str(error).splitlines() if line.strip()]
        text = f"{what} raised {type(error).__name__}: {' '.join(lines)[:300]}"
        problem = None if parted else Problem(text, cause=error)
    with suppress(_PartedError):
        if not announce("the end", problem is not None):
            return None
    told = share_objects(problem and [problem.in_backward, problem.text], group)
    first: Any = min(filter(None, told), default=[False, f"the ranks part ways in {what}"])
    return Problem(first[1], first[0], problem.cause if problem else None)


@contextmanager
def rehearsing(
    layer: Layer, values: Mapping[int, Tensor], training: bool | None = True
) -> Iterator[None]:
    """Inside this block the layer has `values` for its parameters, by id, and copies of the rest.

    Its attributes and buffers, and all random states, are afterwards as they were.
    """
    with ExitStack() as stack:
        stack.callback(random_streams.snapshot())
        for each in layer.sublayers(include_self=True):
            state = vars(each)
            stack.callback(_restore, state, dict(state))
            for key, value in state.items():
                if type(value) in (list, dict, set) or key in (PARAMETER_TABLE, BUFFER_TABLE):
                    state[key] = copy.copy(value)
            own, buffers = parameter_table(each), buffer_table(each)
            own.update({key: values[id(x)] for key, x in own.items() if x is not None})
            buffers.update({key: x.detach().clone() for key, x in buffers.items() if x is not None})
            state["training"] = each.training if training is None else training
        yield


def _restore(state: dict[str, Any], before: dict[str, Any]) -> None:
    state.clear()
    state.update(before)


@contextmanager
def keeping_gradients(model: Layer) -> Iterator[None]:
    """For parameters that the model's code reaches past its layers, as through a plain list."""
    with ExitStack() as stack:
        for x in model.parameters():
            if not x.stop_gradient:
                stack.callback(exchange_gradient, x, exchange_gradient(x, None))
        yield


class StandIns:
    """Makes the tensors that stand in for a model's parameters in a trial.

    A parameter that is one number throughout, such as a new LoRA's zeros, would hide paths and
    wrong cuts. Its stand-in has noise added, which is the same in every trial.
    """

    def __init__(self, model: Layer, group: Group) -> None:
        named = [(n, x) for n, x in model.named_parameters() if x.is_floating_point() and x.size]
        samples = [_sample(x) for _, x in named]
        own = "".join(str(int(np.ptp(each) == 0)) for each in to_host_together(samples))
        flags = zip(named, *share_objects(own, group), strict=True)
        self._seeds = {id(x): zlib.crc32(n.encode()) for (n, x), *each in flags if "0" not in each}
        self.state: set[int] = set()  # the frozen parameters that forward updates, like buffers
        dtypes = {dtype_name(x) for _, x in named} | {amp_dtype() or "float64"}
        self.tolerance = max(value for dtype, value in _TOLERANCE.items() if dtype in dtypes)

    def value(self, x: Tensor) -> Tensor:
        """A shard keeps its memory, since no trial may change one. Other parameters are copied."""
        placement, value = shard_placement(x), x.detach()
        if id(x) not in self._seeds:
            return value if placement else value.clone()
        shape = placement.dense_shape if placement else x.shape
        size = 0.5 / math.sqrt(max(shape)) if len(shape) > 1 else 0.2
        noise = normal(shape, self._seeds[id(x)]) * size
        return _plus(value, placement.take(noise) if placement else noise)

    def find_state(self, model: Layer, used: Mapping[int, Tensor]) -> None:
        """From the stand-ins that a forward pass has run with."""
        frozen = [x for x in model.parameters() if x.stop_gradient and not shard_placement(x)]
        same = {
            id(x): paddle.equal_all(widen(self.value(x)), widen(used[id(x)])).astype("int32")
            for x in frozen
            if x.is_floating_point() and x.size
        }
        flags = zip(same, to_host_together([*same.values()]), strict=True)
        self.state = {key for key, is_same in flags if not is_same}

    def of(self, layer: Layer, shards: bool, wholes: bool) -> dict[int, Tensor]:
        """By id. The flags say which kinds get gradients."""
        return {
            id(x): leaf(self.value(x), shards if own else wholes and id(x) not in self.state, own)
            for x in layer.parameters()
            for own in [shard_placement(x)]
        }


def _sample(x: Tensor) -> Tensor:
    flat = x.detach().reshape([-1])
    return widen(flat[:: max(flat.shape[0] // 61, 1)].contiguous())


def leaf(x: Tensor, trainable: bool, placement: Placement | None = None) -> Tensor:
    x = x.detach()
    x.stop_gradient, x.is_distributed = not (trainable and x.is_floating_point()), False
    if placement is not None:
        place(x, placement)
    return x


def normal(shape: Any, seed: int) -> Tensor:
    """The same on every rank, without a draw from any generator."""
    return paddle.to_tensor(np.random.default_rng(seed).standard_normal(shape, np.float32))


def _plus(x: Tensor, noise: Tensor) -> Tensor:
    with without_amp():
        return cast(computable(x) + cast(noise, dtype_name(computable(x))), dtype_name(x))


def jittered(x: Tensor) -> Tensor:
    """Hidden states whose tokens all differ, which those of a new, deep model may hardly do."""
    size = widen(x).square().mean().sqrt().clip(min=0.02)
    return _plus(x, normal(x.shape, 0) * cast(size, "float32"))


def copied(inputs: Inputs, change: Callable[[Tensor], Tensor]) -> Inputs:
    """A deep copy, since a call may fill a cache, with `change(x)` for each tensor."""

    def is_data(x: Any) -> bool:
        is_shared = callable(x) or isinstance(x, Tensor | ModuleType | Group)
        return isinstance(x, tuple | list | dict) or (hasattr(x, "__dict__") and not is_shared)

    memo = {id(x): change(x) if isinstance(x, Tensor) else x for x in reachable(inputs, is_data)}
    return copy.deepcopy(inputs, memo)


def like(x: Tensor) -> Tensor:
    """A copy that is no part of any graph."""
    return leaf(x.detach().clone(), not x.stop_gradient)


def results_of(
    name: str, layer: Layer, output: Any, before: Mapping[int, Tensor]
) -> dict[str, Tensor]:
    """What a call has returned, and the tensors that it may have left on the layers."""
    found = labelled(output, "output")
    for path, each in layer.named_sublayers(include_self=True):
        kept = {k: v for k, v in vars(each).items() if type(v) in (list, dict, tuple)}
        for key, value in (dict(buffer_table(each).items()) | kept).items():
            for index, x in enumerate(leaves(value, Tensor)):
                may_be_new = id(x) not in before or x.inplace_version or x.size <= 2**16
                if may_be_new and not is_eager_parameter(x):
                    found[dotted(name, path, key) + (f".{index}" if index else "")] = x
    return found


def held_by(layer: Layer) -> dict[int, Tensor]:
    """Before a call: by id, the tensors that are not its results."""
    return {id(x): x for each in layer.sublayers(True) for _, x in buffer_table(each).items()}


def backward_from(results: Mapping[str, Tensor]) -> None:
    """With a gradient that differs from entry to entry, and is the same on every rank."""
    needing = {id(x): (n, x) for n, x in [*results.items()][::-1] if not x.stop_gradient and x.size}
    with without_amp():
        terms = [
            (
                widen(x) * cast(normal(x.shape, zlib.crc32(n.encode())) + 0.5, dtype_name(widen(x)))
            ).sum()
            for n, x in needing.values()
        ]
        if terms:
            paddle.add_n([cast(term, "float32") for term in terms]).backward()


class Comparison:
    """Pairs of tensors that should be close. The host waits once, in `problem`."""

    def __init__(self, tolerance: float, other: str = "the dense layer's") -> None:
        self._tolerance, self._other = tolerance, other
        self._rows: list[tuple[str, Any, int, float]] = []

    def add(self, what: str, actual: Any, expected: Any, tolerance: float | None = None) -> None:
        found: Any
        if actual is None or expected is None:
            found = None if actual is expected else f"{what} exists in only one of the two runs"
        elif actual.shape != expected.shape:
            found = f"{what} has the shape {list(actual.shape)}, not {list(expected.shape)}"
        else:
            found = _squares(actual, expected, "gradient" not in what) if actual.size else None
        if found is not None:
            count = 1 if isinstance(found, str) else int(expected.size)
            self._rows.append((what, found, count, tolerance or self._tolerance))

    def problem(self, gradients: bool = False) -> Problem | None:
        """The first pair that differs.

        Some gradients, such as a key bias's, are zero but for rounding, so `gradients` are also
        measured against the largest of their kind.
        """
        sums = to_host_together([None if isinstance(x, str) else x for _, x, _, _ in self._rows])
        rms = [
            (0, 0) if x is None else np.sqrt(x / row[2])
            for x, row in zip(sums, self._rows, strict=True)
        ]
        sizes = [
            (row[0].endswith("bias"), size) for row, (_, size) in zip(self._rows, rms, strict=True)
        ]
        largest = max((size for _, size in sizes), default=0)
        of_biases = max((size for is_bias, size in sizes if is_bias), default=0)
        for (what, text, _, tolerance), (error, size) in zip(self._rows, rms, strict=True):
            if gradients:
                size = max(size, 1e-4 * largest, 0.25 * of_biases * what.endswith("bias"))
            if not isinstance(text, str) and not error <= tolerance * size:
                text = f"{what} differs from {self._other} by {error / (size or 1):.2g} of its size"
            if isinstance(text, str):
                return Problem(text, gradients)
        return None


def _squares(actual: Tensor, expected: Tensor, masked: bool) -> Tensor:
    """The sums of the squares of their difference, and of `expected`, without infinities."""
    with without_amp(), paddle.no_grad():
        a, b = (cast(x.detach(), "float32").reshape([-1]) for x in (actual, expected))
        if masked:
            a, b = (paddle.where(x.abs() < 1e15, x, paddle.zeros_like(x)) for x in (a, b))
        return paddle.stack([paddle.dot(x, x) for x in (a - b, b)])
