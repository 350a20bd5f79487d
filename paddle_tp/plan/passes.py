"""The runs that verification compares: of one layer, and of the whole model."""

import random
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn import Layer

from paddle_tp._paddle.autograd import custom_gradient
from paddle_tp._paddle.layers import exchange_data
from paddle_tp._paddle.modes import dtype_name
from paddle_tp._paddle.tensors import cast, computable, narrow, to_host, to_host_together
from paddle_tp._undo import swapped
from paddle_tp.comm import transport
from paddle_tp.comm.agreement import share_objects
from paddle_tp.comm.groups import tensor_parallel_group
from paddle_tp.comm.random_streams import draw_seed, snapshot
from paddle_tp.fuse.patching import unfused, unrecorded
from paddle_tp.ops.matmul import widen
from paddle_tp.plan.model import SplitModel
from paddle_tp.plan.scope import (
    TIME,
    Inputs,
    Tokens,
    current_scope,
    floats_in,
    shard_placement,
    substitute,
)
from paddle_tp.plan.sequence import Block, Blocks
from paddle_tp.plan.shard import Unit
from paddle_tp.plan.split import describe
from paddle_tp.plan.trials import (
    Comparison,
    Problem,
    StandIns,
    backward_from,
    copied,
    held_by,
    jittered,
    leaf,
    like,
    rehearsing,
    results_of,
    together,
)


class Boundaries:
    """Sees the hidden states that enter and leave each unit, and sets them to known values.

    Without `expected`, whole ones become the first rank's, and all are recorded. Kernels that are
    not deterministic could otherwise drive the ranks apart.
    """

    def __init__(
        self, comparison: Comparison, expected: "Boundaries | None" = None, shared: bool = True
    ) -> None:
        self.comparison, self.expected, self.shared = comparison, expected, shared
        self.values: dict[str, list[Tensor]] = defaultdict(list)
        self.running = True  # afterwards only a recompute can come

    def __call__(self, part: Any, run: Callable[[Inputs], Any], inputs: Inputs) -> Any:
        if not self.running or not isinstance(part, Unit):
            return run(inputs)
        self.see(f"the input of {part}", inputs)
        output = run(inputs)
        if not getattr(part, "is_head", False):  # its logits may be lazy
            self.see(f"the output of {part}", output)
        return output

    def see(self, what: str, value: Any) -> None:
        scope = current_scope()
        for x in floats_in(value)[:1]:
            tokens: Tokens | None = (
                scope.tokens if scope.tokens and scope.tokens.is_slice(x) else None
            )
            known, seen = x.detach().clone(), self.values[what]
            if self.expected is not None:
                if len(seen) >= len(self.expected.values[what]):
                    raise RuntimeError(f"{what} comes more often than in the dense model")
                known = self.expected.values[what][len(seen)]
                if tokens is not None and known.shape[:2] == [tokens.batch, tokens.length]:
                    known = transport.own_part(known, scope.group, TIME, tokens.sizes)
            elif tokens is None and self.shared:
                known = transport.broadcast(known, scope.group, 0, x.shape, dtype_name(x))
            seen.append(known)
            self.comparison.add(what, x, known)
            if x.shape == known.shape and x.dtype == known.dtype and x.size:
                exchange_data(x, known.clone())

    def not_finite(self) -> Problem | None:
        """Any split would seem right on such values."""
        finite = [widen(x[0]).isfinite().all().astype("int32") for x in self.values.values()]
        flags = zip(self.values, to_host_together(finite), strict=True)
        return next((Problem(f"{what} is not finite") for what, flag in flags if not flag), None)


class ModelTrial:
    """The model on one set of inputs."""

    def __init__(
        self, model: SplitModel, root: Layer, inputs: Inputs, stand_ins: StandIns, training: Any
    ) -> None:
        self.model, self.root, self.inputs = model, root, inputs
        self.stand_ins, self.training = stand_ins, training
        self.group: Any = tensor_parallel_group()
        self.name = describe("", root)
        self.calls: dict[Any, Inputs] = {}  # the inputs of each unit's and block's first call
        self.misread: Problem | None = None
        self.drawing: set[Blocks] = set()  # the lists between whose blocks random numbers are drawn

    def _run(self, values: Mapping[int, Tensor], then: Callable[..., Any], **scope: Any) -> Any:
        """`then(results)` runs while the stand-ins are still in place."""
        with unrecorded(self.model.layer), rehearsing(self.model.layer, values, self.training):
            args, kwargs = copied(self.inputs, like)
            before = held_by(self.root)
            with self.model.scope(**scope):
                output = self.root(*args, **kwargs)
            return then(results_of("", self.root, output, before))

    def reference(self) -> Problem | None:
        """Returns why the dense model fails. All units must be dense, and all blocks whole."""
        self.boundaries = Boundaries(self._between_ranks())
        values = self.stand_ins.of(self.model.layer, shards=True, wholes=False)
        draws: dict[Blocks, Any] = {}

        def observe(part: Any, run: Callable[[Inputs], Any], inputs: Inputs) -> Any:
            if self.boundaries.running and part not in self.calls:
                self.calls[part] = copied(inputs, like)
            if isinstance(part, Block):
                if draws.setdefault(part.blocks, now := _next_draws()) != now:
                    self.drawing.add(part.blocks)
                output, draws[part.blocks] = run(inputs), _next_draws()
                return output
            return self.boundaries(part, lambda inputs: _without_graph(run, inputs), inputs)

        def finish(results: dict[str, Tensor]) -> None:
            self.boundaries.running = False
            self.results = {label: x.detach() for label, x in results.items()}
            backward_from(results)

        def gather(shard: Tensor, placement: Any) -> Tensor:
            return placement.join(shard.detach())

        def work() -> Problem | None:
            with unfused(self.model.layer):
                self._run(values, finish, observer=observe, gather=gather, dropout=False)
            self.stand_ins.find_state(self.model.layer, values)
            return self.boundaries.not_finite()

        def check() -> Problem | None:
            for name, x in self.model.layer.named_parameters():
                if shard_placement(x) and (values[id(x)].grad is not None or x.grad is not None):
                    return Problem(
                        f"its forward computes with {name} by another way than as the attribute "
                        "of its layer, such as parameters(), and so would take a shard for the "
                        "whole weight. For a penalty on weights, use the optimizer's weight decay"
                    )
            return self._disagreement(self.boundaries.comparison, self.results)

        if (problem := together(self.group, self.name, work)) is None:
            self.misread = together(self.group, self.name, check)
        return problem

    def split(self) -> Problem | None:
        """The model as it is split now: against the reference, and then with dropout."""

        def against_the_reference() -> Problem | None:
            comparison = Comparison(self.stand_ins.tolerance, "the dense model's")

            def finish(results: dict[str, Tensor]) -> Problem | None:
                for label in list(results):
                    actual, expected = results[label], self.results.get(label)
                    if expected is None or (
                        actual.shape != expected.shape and self._by_head(actual, expected)
                    ):
                        del results[label]
                    else:
                        comparison.add(f"the model's {label}", actual, expected)
                apart = self._disagreement(self._between_ranks(), results)
                return comparison.problem() or apart

            with paddle.no_grad():
                values = self.stand_ins.of(self.model.layer, shards=False, wholes=False)
                observer = Boundaries(comparison, self.boundaries)
                return self._run(values, finish, observer=observer, dropout=False)

        def with_dropout() -> Problem | None:
            values = self.stand_ins.of(self.model.layer, shards=False, wholes=True)
            boundaries = Boundaries(self._between_ranks())
            # Code that holds a parameter itself, as in a closure, gets no stand-in.
            real = [(n, x) for n, x in self.model.layer.named_parameters() if not x.stop_gradient]
            for _, x in real:
                x.clear_gradient(False)

            def finish(results: dict[str, Tensor]) -> Problem | None:
                boundaries.running, gradients = False, self._between_ranks()
                draws = share_objects(draw_seed(), self.group)
                results = {
                    label: x
                    for label, x in results.items()
                    if label not in self.results or x.shape == self.results[label].shape
                }
                apart = self._disagreement(boundaries.comparison, results, exactly=False)
                backward_from(results)
                for name, x in (*self.model.layer.named_parameters(), *real):
                    if x.grad is not None:
                        gradients.add(f"the gradient of {name}", x.grad, self._first(x.grad))
                if len(set(draws)) > 1:
                    apart = apart or Problem("the ranks draw different amounts of random numbers")
                return apart or gradients.problem(gradients=True)

            return self._run(values, finish, observer=boundaries)

        problem = together(self.group, self.name, against_the_reference)
        return problem or together(self.group, f"{self.name}, in a training step,", with_dropout)

    def _by_head(self, actual: Tensor, expected: Tensor) -> bool:
        """Whether it has this rank's heads where the dense model's result has all."""
        pairs = [(a, b) for a, b in zip(actual.shape, expected.shape, strict=False) if a != b]
        counts = {unit.split.heads for unit in self.model.units} - {None}
        sliced = (
            actual.ndim == 3
            and actual.shape[0] == expected.shape[0]
            and pairs[0][0] == actual.shape[1]
        )
        return bool(counts) and actual.ndim == expected.ndim > 2 and len(pairs) == 1 and not sliced

    def _between_ranks(self) -> Comparison:
        return Comparison(self.stand_ins.tolerance, "the first rank's")

    def _first(self, x: Tensor) -> Tensor:
        return transport.broadcast(x.detach().clone(), self.group, 0, x.shape, dtype_name(x))

    def _disagreement(
        self, comparison: Comparison, results: Mapping[str, Tensor], exactly: bool = True
    ) -> Problem | None:
        """A loss comes from equal hidden states, so even a small term that differs must show."""
        for label, x in results.items():
            if x.ndim < 4 and x.is_floating_point():
                tight = exactly and x.size == 1 and x.element_size() > 2
                comparison.add(f"the model's {label}", x, self._first(x), 1e-5 if tight else None)
        return comparison.problem()


def _next_draws() -> tuple[float, ...]:
    restore = snapshot()
    draws = draw_seed(), random.random(), np.random.rand()
    restore()
    return draws


def _without_graph(run: Callable[[Inputs], Any], inputs: Inputs) -> Any:
    """Its results seem to depend on its inputs, but keep no gathered weight alive."""
    with paddle.no_grad():
        output = run(inputs)
    given = floats_in(inputs)
    sources = [leaf(paddle.zeros([1]), True), *given]
    shapes = [(x.shape, x.dtype) for x in sources]

    def linked(y: Tensor) -> Tensor:
        return custom_gradient(
            lambda *_: y.detach(), lambda _: [paddle.zeros(*each) for each in shapes], sources
        )

    made = [y for y in floats_in(output) if not any(y is x for x in given)]
    return substitute(output, {id(y): linked(y) for y in made})


@dataclass
class Outcome:
    """Of one call of a layer, and its backward pass."""

    results: dict[str, Tensor]
    gradients: dict[str, Tensor | None] = field(default_factory=dict)


class LayerTrial:
    """One unit or block, on the inputs that it got in the reference pass."""

    def __init__(
        self, model: SplitModel, part: Any, inputs: Inputs, stand_ins: StandIns, twin: Any = None
    ) -> None:
        """`twin` is a layer of its kind that has passed, and answers for evaluation mode."""
        self.model, self.part, self.stand_ins, self.twin = model, part, stand_ins, twin
        self.group: Any = tensor_parallel_group()
        self.inputs = inputs

    def _run(
        self,
        values: Mapping[int, Tensor],
        named: Mapping[str, Tensor],
        training: bool | None,
        skipped: Callable[[str, Tensor], bool] | None = None,
        **scope: Any,
    ) -> Outcome:
        """With `skipped`, backward runs too, from the other results."""
        layer, hidden = self.part.layer, floats_in(self.inputs)[:1]
        sources: dict[str, Tensor] = {}

        def fresh(x: Tensor) -> Tensor:
            is_hidden = bool(hidden) and x is hidden[0] and x.ndim > 1 and x.size > 0
            source = leaf(
                jittered(x.detach()) if is_hidden else x, is_hidden or not x.stop_gradient
            )
            if not source.stop_gradient:
                sources[f"input {len(sources)}"] = source
            return source.clone()  # which the layer may change in place

        with rehearsing(layer, values, training), paddle.set_grad_enabled(skipped is not None):
            args, kwargs = copied(self.inputs, fresh)
            before = held_by(layer)
            with self.model.scope(dropout=False, **scope):
                output = layer.forward(*args, **kwargs)
            outcome = Outcome(results_of(self.part.name, layer, output, before))
            if (observer := scope.get("observer")) is not None:
                observer.running = False
            if skipped is not None:
                backward_from({n: x for n, x in outcome.results.items() if not skipped(n, x)})
                outcome.gradients = {n: values[id(x)].grad for n, x in named.items()}
                outcome.gradients |= {n: x.grad for n, x in sources.items()}
                state = self.stand_ins.state
                outcome.results |= {n: values[id(x)] for n, x in named.items() if id(x) in state}
        return outcome

    def _compared(
        self, actual: Outcome, expected: Outcome, comparison: Comparison, mode: str = ""
    ) -> Problem | None:
        for label in expected.results | actual.results:
            what = f"the {label} of {self.part}" if label.startswith("output") else label
            what = what.replace("output 0 of", "output of") + mode
            comparison.add(what, actual.results.get(label), expected.results.get(label))
        gradients = Comparison(self.stand_ins.tolerance)
        for name, gradient in expected.gradients.items():
            what = f"{name} of {self.part}" if name.startswith("input ") else name
            gradients.add(f"the gradient of {what}", actual.gradients[name], gradient)
        return comparison.problem() or gradients.problem(gradients=True)

    def unit(self, training: bool | None) -> Problem | None:
        """Its split against the dense layer, also in evaluation mode."""
        unit: Unit = self.part
        named = {name: x for name, x in unit.parameters().items() if x.is_floating_point()}
        shards = self.stand_ins.of(unit.layer, shards=False, wholes=False)
        dense = dict(shards)
        for x in {id(x): x for x in named.values()}.values():
            value, placement = shards[id(x)], shard_placement(x)
            if placement is not None:
                # Unequal shards make any statistic over all heads or features differ by rank.
                if self.group.rank % 2:
                    value = cast(computable(value) * 0.5, dtype_name(value))
                value = placement.join(value)
            trains, own = (
                id(x) not in self.stand_ins.state,
                placement.take(value) if placement else value,
            )
            dense[id(x)], shards[id(x)] = leaf(value, trains), leaf(own.clone(), trains, placement)
        by_head = set(self.twin.split.by_head if self.twin else ())

        def run(split: bool, training: bool | None, backward: bool) -> Outcome:
            attends = unit.split.heads is not None
            with ExitStack() as stack:
                if not split:
                    stack.enter_context(unit.dense())
                skip = (
                    (lambda n, x: attends and (x.ndim == 4 or n in by_head)) if backward else None
                )
                return self._run(shards if split else dense, named, training, skip)

        def without_heads(actual: Outcome, expected: Outcome) -> list[str]:
            """Take out the results that hold this rank's heads, and return their labels."""
            labels = [
                label
                for label, x in list(actual.results.items())[1:]
                if unit.split.heads and label in expected.results and x.ndim > 2
                if x.shape != expected.results[label].shape
            ]
            for label in labels:
                del actual.results[label], expected.results[label]
            return labels

        def evaluate() -> Problem | None:
            expected, actual = (run(split, False, backward=False) for split in (False, True))
            by_head.update(without_heads(actual, expected))
            comparison = Comparison(self.stand_ins.tolerance)
            return self._compared(actual, expected, comparison, ", in evaluation mode,")

        def work() -> Problem | None:
            heads = {
                name: narrow(dense[id(x)].detach(), 0, 0, 1).clone()
                for name, x in named.items()
                if name in unit.split.cuts
            }
            # A pass without backward comes first, since most wrong guesses fail there.
            in_evaluation = None if self.twin else evaluate()
            expected = run(False, training, backward=True)
            changes = Comparison(1e-30)
            for name, before in heads.items():
                changes.add(name, narrow(dense[id(named[name])].detach(), 0, 0, 1), before)
            for name, x in named.items():
                if (gradient := expected.gradients[name]) is not None and (
                    own := shard_placement(x)
                ):
                    expected.gradients[name] = own.take(gradient)
            actual = run(True, training, backward=True)
            without_heads(actual, expected)
            if changed := changes.problem():
                return Problem(
                    f"the forward of {unit} changes {changed.text.split()[0]}; if it does so only "
                    "once, call the model before parallelize"
                )
            problem = self._compared(actual, expected, Comparison(self.stand_ins.tolerance))
            if problem is not None and not problem.in_backward:
                return problem
            wholes = [n for n in named if n not in unit.split.cuts and n not in actual.results]
            unused = [name for name in wholes if actual.gradients[name] is None]
            if unused and unit.split.direct and unit.split.rows and not unit.surrounds:
                problem = problem or Problem(f"{unused[0]} is unused, and may lie anywhere", True)
            return in_evaluation or problem

        if problem := together(self.group, str(unit), work):
            return problem
        labels = {label for own in share_objects(sorted(by_head), self.group) for label in own}
        unit.split = replace(unit.split, by_head=frozenset(labels))
        unit.plain = bool(self.twin and self.twin.plain)
        if (
            not self.twin
            and self.model.lists
            and len(unit.split.rows) == 1
            and unit.split.step == 1
        ):
            unit.plain = not together(self.group, str(unit), lambda: self._not_plain(shards))
        return None

    def _not_plain(self, values: Mapping[int, Tensor]) -> Problem | None:
        """Whether anything follows its row-parallel linear. A clip shows on large values."""
        made = []

        def enlarge(layer: Layer, inputs: Any, y: Tensor) -> Tensor:
            wide = widen(y)
            made.append(cast(wide * (3e4 / (wide.abs().max() + 1e-20)), dtype_name(y)))
            return made[-1].clone()

        hook = self.part.layers[self.part.split.rows[0]].register_forward_post_hook(enlarge)
        try:
            outputs = [
                next(iter(self._run(values, {}, mode).results.values())) for mode in (True, False)
            ]
        finally:
            hook.remove()
        for y, term in zip(outputs, made, strict=True):
            if y.shape != term.shape or not to_host(paddle.equal_all(widen(y), widen(term))):
                return Problem("something follows")
        return None

    def block(self, training: bool | None) -> Problem | None:
        """On slices against whole tokens, also in evaluation mode."""
        block: Block = self.part
        named = {
            n: x for n, x in block.layer.named_parameters(block.name) if not shard_placement(x)
        }

        def work() -> Problem | None:
            tensors = floats_in(self.inputs)
            hidden = next((x for x in tensors if x.ndim == 3), None)
            if hidden is None or hidden.shape[TIME] <= self.group.nranks:
                shape = hidden is not None and list(hidden.shape)
                return Problem(
                    f"{block} got {shape or 'no 3-D tensor'}, not [batch, time, hidden] with "
                    "more tokens than ranks"
                )
            if not block.can_slice(tensors, hidden, Tokens(self.group, *hidden.shape[:2])):
                return Problem(f"another input of {block} has the shape of a slice of the tokens")
            problems, modes = [], [(training, lambda label, x: False), (False, None)]
            for mode, backward in modes[: 1 if self.twin else 2]:
                comparison = Comparison(self.stand_ins.tolerance, "that on whole tokens")
                whole = Boundaries(Comparison(1), shared=False)
                outcomes = []
                for sliced, observer in ((False, whole), (True, Boundaries(comparison, whole))):
                    values = self.stand_ins.of(block.layer, shards=False, wholes=True)
                    with swapped(block, sliced=sliced), swapped(block.blocks, joined=True):
                        outcomes.append(self._run(values, named, mode, backward, observer=observer))
                problems.append(self._compared(outcomes[1], outcomes[0], comparison))
            return problems[0] or problems[-1]

        return together(self.group, f"{block}, on a slice of the tokens,", work)
