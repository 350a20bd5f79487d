"""Runs an example through the dense model and through the split one, and compares the two."""

import random
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker
from paddle.nn import Layer

from paddle_tp._paddle.groups import Group
from paddle_tp._paddle.layers import exchange_data, exchange_gradient
from paddle_tp._paddle.modes import amp_dtype, dtype_name, without_amp
from paddle_tp._paddle.tensors import cast, narrow
from paddle_tp.comm.agreement import Agreement, share_objects
from paddle_tp.comm.placement import placement_of
from paddle_tp.ops.matmul import widen
from paddle_tp.plan.matching import Match, describe, is_inside
from paddle_tp.plan.projections import sublayer
from paddle_tp.plan.scope import current_scope, is_local, main_output, substitute, tensors_in
from paddle_tp.plan.sequence import TIME
from paddle_tp.plan.styles import MLP, Attention, Vocabulary

# The relative error, in the 2-norm, that another order of sums may cause. A wrong split gives ~1.
_TOLERANCE = {"float64": 1e-5, "float32": 2e-3, "float16": 0.03, "bfloat16": 0.15}


class MismatchError(ValueError):
    """The split model is not the dense one. Every rank has raised it."""


@dataclass
class Trace:
    """What one forward and backward pass gave."""

    activations: list[tuple[str, Tensor, Any]] = field(default_factory=list)  # and their TimeSlices
    outputs: list[Tensor] = field(default_factory=list)
    gradients: dict[str, Tensor | None] = field(default_factory=dict)


class Proof:
    """Records the dense model's pass when it is made. `check` compares the split model's."""

    def __init__(self, model: Layer, matches: Sequence[Match], example: Any, group: Group) -> None:
        self._model, self._matches, self._example, self._group = model, matches, example, group
        self._running: list[str] = []
        dtypes = {dtype_name(p) for p in model.parameters()} | {amp_dtype()}
        self._tolerance = max(value for dtype, value in _TOLERANCE.items() if dtype in dtypes)
        with Agreement(group, "parallelize: the example"):
            self._dense = self._run(split=False)

    def check(self) -> None:
        try:
            problems = list(self._differences(self._run(split=True)))
        except MismatchError:
            raise
        except Exception as error:
            where = self._running[-1] if self._running else "backward"
            self._agree([f"{where} raised {type(error).__name__}: {error}"], error)
        self._agree(problems)

    def _agree(self, problems: Sequence[str | None], cause: Exception | None = None) -> None:
        """`problems` has an entry for each comparison. The earliest of any rank is raised."""
        own = [(index, text) for index, text in enumerate(problems) if text][:1]
        if found := [entry for listed in share_objects(own, self._group) for entry in listed]:
            raise MismatchError(min(found, key=lambda entry: entry[0])[1]) from cause

    def _run(self, split: bool) -> Trace:
        trace, self._running = Trace(), []
        with _undisturbed(self._model), paddle.enable_grad(), ExitStack() as hooks:
            for hook in self._hooks(trace, split):
                hooks.callback(hook.remove)
            fresh = {id(x): _leaf(x) for x in tensors_in(self._example)}
            example = substitute(self._example, fresh)
            output = self._model(**example) if isinstance(example, dict) else self._model(*example)
            trace.outputs = [x for x in tensors_in(output) if not is_local(x)]
            if not trace.outputs:
                raise TypeError(f"The model returned no tensor for example: {type(output)}.")
            if terms := [_probe(x) for x in trace.outputs if not x.stop_gradient]:
                sum(terms[1:], terms[0]).backward()
            for name, parameter in self._model.named_parameters():
                if not parameter.stop_gradient:
                    trace.gradients[name] = exchange_gradient(parameter, None)
        return trace

    def _hooks(self, trace: Trace, split: bool) -> Iterator[Any]:
        """They record the output of every layer that is not inside a split one."""
        inner = [match for match in self._matches if not isinstance(match.style, Vocabulary)]
        pairs = [match for match in inner if isinstance(match.style, Attention | MLP)]

        def enter(name: str, layer: Layer, inputs: Any) -> None:
            self._running.append(name)

        def leave(name: str, layer: Layer, inputs: Any, output: Any) -> None:
            self._running.pop()
            if any(layer is match.layer for match in pairs):
                main_output(output)
            tokens = getattr(current_scope(), "tokens", None)
            if (x := next(tensors_in(output), None)) is not None and not trace.outputs:
                sliced = tokens is not None and tokens.is_split
                trace.activations.append((name, x.detach().clone(), tokens if sliced else None))

        for name, layer in self._model.named_sublayers(include_self=True):
            if not any(name != match.name and is_inside(name, match.name) for match in inner):
                yield layer.register_forward_pre_hook(partial(enter, describe(name, layer)))
                yield layer.register_forward_post_hook(partial(leave, describe(name, layer)))

        def meet(width: int, layer: Layer, inputs: Any) -> None:
            """A rank whose heads made the layer's code fail must not leave the others waiting."""
            if inputs[0].shape[-1] == width and not trace.outputs:  # or else the linear raises
                self._agree([])

        for match in pairs if split else []:
            if isinstance(match.style, Attention | MLP):
                rows: Any = sublayer(match.layer, match.style.output)
                width = next(p.shape[0] for p in rows.parameters() if p.is_distributed)
                yield rows.register_forward_pre_hook(partial(meet, width))

    def _differences(self, trace: Trace) -> Iterator[str | None]:
        pairs = zip(trace.activations, self._dense.activations, strict=False)
        for (name, actual, tokens), (_, expected, _) in pairs:
            if tokens is not None and actual.ndim == 3 and actual.shape[TIME] == tokens.size:
                start, stop = tokens.bounds
                if expected.shape[TIME] == tokens.length:
                    actual = narrow(actual, TIME, 0, stop - start)
                    expected = narrow(expected, TIME, start, stop)
            # The outputs of `Columns` may stay split, and then only what follows is compared.
            comparable = actual.shape == expected.shape
            yield self._compare(f"the output of {name}", actual, expected) if comparable else None
        outputs = zip(trace.outputs, self._dense.outputs, strict=True)
        for index, (actual, expected) in enumerate(outputs):
            yield self._compare(f"the model's output {index}", actual, expected)
        yield from self._gradient_differences(trace)

    def _gradient_differences(self, trace: Trace) -> Iterator[str | None]:
        sizes = {name: _rms(x) for name, x in self._dense.gradients.items() if x is not None}
        by_layer: dict[str, float] = {}
        for name, size in sizes.items():
            layer = name.rpartition(".")[0]
            by_layer[layer] = max(size, by_layer.get(layer, 0))
        largest = max(sizes.values(), default=0)
        for name, parameter in reversed(list(self._model.named_parameters())):  # as backward goes
            actual, expected = trace.gradients.get(name), self._dense.gradients.get(name)
            if actual is None or expected is None:
                yield None if actual is expected else f"{name} has a gradient in only one of them"
                continue
            if (placement := placement_of(parameter)) is not None:
                expected = placement.take(expected)
            # Some gradients, such as a key bias's, are zero but for rounding.
            scale = max(sizes[name], 0.1 * by_layer[name.rpartition(".")[0]], 1e-4 * largest)
            yield self._compare(f"the gradient of {name}", actual, expected, scale)

    def _compare(
        self, what: str, actual: Tensor, expected: Tensor, scale: float | None = None
    ) -> str | None:
        if actual.shape != expected.shape:
            return f"{what} has shape {list(actual.shape)}, not {list(expected.shape)}"
        if 0 in expected.shape:
            return None
        error = _rms(_finite(actual) - _finite(expected))
        scale = _rms(expected) if scale is None else scale
        if error <= self._tolerance * scale:
            return None
        return f"{what} differs from the dense model's by {error / (scale or 1):.2g} of its size"


def _finite(x: Tensor) -> Tensor:
    """Infinities, as in masks, become numbers that can be equal, and whose squares fit."""
    x = cast(x.detach(), "float32")
    return paddle.where(x.isnan(), paddle.full_like(x, 1e14), x).clip(-1e15, 1e15)


def _rms(x: Tensor) -> float:
    return float(_finite(x).square().mean().sqrt())


def _leaf(x: Tensor) -> Tensor:
    twin = x.detach().clone()
    twin.stop_gradient = x.stop_gradient
    return twin


def _probe(x: Tensor) -> Tensor:
    """A scalar that depends on each entry differently, and alike on every rank."""
    weights = np.random.default_rng(0).standard_normal(x.shape, np.float32) if x.ndim else 1.0
    with without_amp():
        wide = widen(x)
        return (wide * paddle.to_tensor(weights, wide.dtype)).sum() / max(x.size, 1) ** 0.5


@contextmanager
def _undisturbed(model: Layer) -> Iterator[None]:
    """Evaluation mode. Gradients, buffers and random states are then put back as they were."""
    tracker, layers = get_rng_state_tracker(), model.sublayers(include_self=True)
    with ExitStack() as stack:
        stack.callback(paddle.set_rng_state, paddle.get_rng_state("cpu"), "cpu")
        stack.callback(paddle.set_rng_state, paddle.get_rng_state())
        stack.callback(tracker.set_states_tracker, tracker.get_states_tracker())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(random.setstate, random.getstate())
        for layer in layers:
            stack.callback(setattr, layer, "training", layer.training)
            layer.training = False
            for name, buffer in layer.named_buffers(include_sublayers=False):
                stack.callback(setattr, layer, name, buffer)
                stack.callback(exchange_data, buffer, exchange_data(buffer, buffer.clone()))
        for parameter in model.parameters():
            if not parameter.stop_gradient:
                stack.callback(exchange_gradient, parameter, exchange_gradient(parameter, None))
        yield
