"""Tests a split against the dense model, and steps down where it is wrong.

No rank ever holds the dense model. Verification goes from the small to the large:

1. The *reference* pass runs the model with one layer at a time made dense, and records what each
   unit and block gets and gives.
2. Each unit runs forward and backward on those inputs, dense and split, until a split agrees.
3. Each block does so on whole tokens and on slices.
4. The split model runs as a whole, with each unit's inputs and outputs set to the reference's, so
   that rounding neither adds up nor flips a router's choice.
5. It runs once more, with dropout and backward, and the ranks must agree on all they replicate.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.nn import Layer

from paddle_tp._paddle.layers import forward_hooks, only_hooks
from paddle_tp._undo import swapped
from paddle_tp.comm.groups import tensor_parallel_group
from paddle_tp.fuse.patching import unrecorded
from paddle_tp.plan.model import SplitModel
from paddle_tp.plan.passes import LayerTrial, ModelTrial
from paddle_tp.plan.reports import warn_once
from paddle_tp.plan.scope import Inputs
from paddle_tp.plan.sequence import Block, Blocks
from paddle_tp.plan.shard import Unit
from paddle_tp.plan.split import Split, describe, dotted, pattern_of
from paddle_tp.plan.trials import Problem, StandIns, keeping_gradients
from paddle_tp.plan.vocabulary import VocabularyUnit

_UNREACHED = "the inputs that verified the model did not reach it; pass an example that does"


class Verifier:
    """Verifies one model: in `parallelize`, and on real calls for what no inputs have reached."""

    def __init__(self, model: SplitModel, planned: bool) -> None:
        self.model, self.planned = model, planned
        self.hooks = {key for x in model.layer.sublayers(True) for key in forward_hooks(x)}
        self.tried: list[Layer] = []  # the layers that have been run as a whole

    def start(self, example: Any) -> None:
        """In `parallelize`, where any layer can still be cut again."""
        root = self.model.layer
        if example is not None:
            inputs = ((), example) if isinstance(example, dict) else (example, {})
            if problem := _Run(self, root, lambda unit, split: True).verify([inputs]):
                raise ValueError(
                    f"The dense model fails on example: {problem.text}"
                ) from problem.cause
        else:
            _Run(self, root, lambda unit, split: True).verify(list(made_up_inputs(self.model)))
        for unit in self.model.units if self.tried and not self.planned else ():
            if not unit.verified and unit.split.step == 1:
                unit.use(next(split for split in unit.splits if split.step != 1))
                unit.reason = _UNREACHED
        self._settle()

    def before_call(self, layer: Layer, inputs: Inputs) -> None:
        """The shards are in use by now, so only splits with the same ones can be tried."""
        if not any(each is layer or each is self.model.layer for each in self.tried):
            self._on_real_call(layer, inputs, lambda unit, split: split.cuts == unit.split.cuts)

    def after_call(self, layer: Layer, inputs: Inputs) -> None:
        """The call has taken a path that is new, and its result is made."""
        if any(unit.reached and not unit.verified for unit in self.model.units):
            self._on_real_call(layer, inputs, lambda unit, split: _key(split) == _key(unit.split))

    def _on_real_call(self, layer: Layer, inputs: Inputs, allows: Callable[..., bool]) -> None:
        if all(part.verified for part in self.model.parts_inside(layer)):
            return
        if problem := _Run(self, layer, allows, in_use=True).verify([inputs]):
            raise ValueError(
                f"parallelize verifies this model on its first call, but {problem.text}"
            ) from problem.cause
        self._settle()
        warn_once(self.model, guessed=False)

    def _settle(self) -> None:
        for block in (part for layer in self.tried for part in self.model.parts_inside(layer)):
            if isinstance(block, Block) and not block.verified:
                block.sliced, block.verified, block.reason = False, True, _UNREACHED
        for unit in self.model.units:
            unit.reached = False
        self.model.mark_sliced_units()
        done = all(part.verified for part in self.model.parts)
        self.model.verifier = None if done else self


class _Run:
    """One verification, of the layers that some inputs reach."""

    def __init__(
        self,
        verifier: Verifier,
        root: Layer,
        allows: Callable[[Unit, Split], bool],
        in_use: bool = False,
    ) -> None:
        self.verifier, self.model, self.root = verifier, verifier.model, root
        self.allows, self.in_use = allows, in_use
        self.group: Any = tensor_parallel_group()
        self.passed: dict[Any, Any] = {}  # by kind: the latest unit or block that has passed

    def verify(self, choices: Sequence[Inputs]) -> Problem | None:
        """With the first inputs that the dense model accepts. If none, returns why."""
        problem = None
        layer, hooks = self.model.layer, self.verifier.hooks
        with keeping_gradients(layer), unrecorded(layer), only_hooks(layer, hooks):
            self.stand_ins = StandIns(self.model.layer, self.group)
            for inputs in choices:
                # A real call's inputs, such as a cache, may suit only the mode that it is in.
                for training in (True, None)[: 1 + self.in_use]:
                    self.whole: ModelTrial = ModelTrial(
                        self.model, self.root, inputs, self.stand_ins, training
                    )
                    with _dense(self.model.units, self.model.lists):
                        problem = self.whole.reference()
                    if problem is None:
                        self._verify()
                        self.verifier.tried.append(self.root)
                        return None
        return problem

    def _verify(self) -> None:
        if self.whole.misread is not None:
            raise self._refusal(self.whole.misread)
        reached = self.whole.calls
        units = [unit for unit in self.model.units if unit in reached]
        for unit in sorted(units, key=lambda unit: unit.surrounds):
            if not unit.verified and not isinstance(unit, VocabularyUnit):
                self._choose(unit, unit.splits)
        for block in self.model.blocks:
            if not block.verified and block in reached:
                self._slice(block)
        for blocks in self.model.lists:
            ran = [block in reached for block in blocks.blocks]
            if blocks in self.whole.drawing or any(ran) != all(ran):
                blocks.joined, blocks.reason = True, "the model may skip a block"
        if problem := self.whole.split():
            self._find_culprits(units, problem)
        for part in reached:
            part.verified = True
        for unit in self.model.units:
            unit.verified |= isinstance(unit, VocabularyUnit) or unit.split.step is None

    def _choose(self, unit: Unit, splits: Sequence[Split]) -> None:
        """Give the unit the first of these splits that agrees with the dense layer."""
        options = [split for split in splits if self.allows(unit, split)]
        # Layers of one kind mostly end alike, but one odd layer must not pull the others down.
        twin = self.passed.get(_kind(unit))
        likely = _key(twin.split) if twin and twin is not unit else None
        first = [s for s in options if _key(s) == likely]
        options = [*options[: 1 if first and first[0].step != 1 else 0], *first, *options]
        problems: dict[Any, Problem] = {}
        for split in options:
            wrong_maths = any(
                k[:2] == _key(split)[:2] and not p.in_backward for k, p in problems.items()
            )
            if _key(split) in problems or wrong_maths:
                continue
            if problem := self._try(unit, split, twin if _key(split) == likely else None):
                problems[_key(split)] = problem
                continue
            if problems and (split.step != 1 or (splits[0].late and not split.late)):
                unit.reason = unit.reason or _nearest(problems).text
                unit.reason = [*problems.values()][-1].text if split.step is None else unit.reason
            self.passed[_kind(unit)] = unit
            return
        raise self._refusal(_nearest(problems))

    def _try(self, unit: Unit, split: Split, twin: Unit | None) -> Problem | None:
        """Leave the unit with `split`, less the hunches that it passes without.

        A few tokens cannot show that a window or a table of positions was cut by mistake.
        """

        def attempt(split: Split, twin: Unit | None = None) -> Problem | None:
            unit.use(split)
            with _dense([], self.model.lists):  # the unit may be a block too
                return self._trial(unit, twin).unit(self.whole.training) if split.step else None

        hunches = _hunches(unit, split)
        if twin is not None:
            unneeded = hunches.keys() - _hunches(twin, twin.split).keys()
            if not attempt(split.without([x for key in unneeded for x in hunches[key]]), twin):
                return None
        if problem := attempt(split):
            return problem
        for key in sorted(hunches):
            right = unit.split, unit.plain
            if attempt(unit.split.without(hunches[key])):
                unit.use(right[0])
                unit.plain = right[1]
        return None

    def _slice(self, block: Block) -> None:
        if problem := self._trial(block, self.passed.get(_kind(block))).block(self.whole.training):
            block.sliced, block.reason = False, problem.text
        else:
            self.passed[_kind(block)] = block

    def _trial(self, part: Unit | Block, twin: Any) -> LayerTrial:
        return LayerTrial(self.model, part, self.whole.calls[part], self.stand_ins, twin)

    def _find_culprits(self, units: list[Unit], problem: Problem) -> None:
        """Each layer is right by itself, but not the model. Bring them in, a kind at a time."""
        kinds: dict[Any, list[Unit]] = defaultdict(list)
        for unit in units:
            kinds[_kind(unit)].append(unit)
        waiting, lists = list(kinds.values()), list(self.model.lists)

        def attempt() -> Problem | None:
            with _dense([unit for kind in waiting for unit in kind], lists):
                return self.whole.split()

        if found := attempt():
            raise self._refusal(found)
        while waiting:
            kind = waiting.pop(0)
            while found := attempt():
                found = replace(found, text=f"with {kind[0]} split, {found.text}")
                for unit in kind:
                    lower = [s for s in unit.splits if (s.step or 4) > (unit.split.step or 4)]
                    if self.verifier.planned or not any(self.allows(unit, s) for s in lower):
                        raise self._refusal(found)
                    unit.reason = found.text
                    if isinstance(unit, VocabularyUnit):
                        unit.use(lower[0])
                    else:
                        self._choose(unit, lower)
        while lists:
            blocks = lists.pop(0)
            if found := attempt():
                blocks.joined, blocks.reason = True, found.text
            if found and (found := attempt()):
                for block in blocks.blocks:
                    block.sliced, block.reason = False, block.reason or found.text
                if found := attempt():
                    raise self._refusal(found)

    def _refusal(self, problem: Problem) -> ValueError:
        if self.in_use:
            way_out = (
                "The split is in use by now, and cannot be changed. Pass parallelize an example, "
                "such as this call's inputs, so that it can find the right split beforehand."
            )
        elif self.verifier.planned:
            way_out = "The model is whole again. Without a plan, parallelize finds a right split."
        else:
            way_out = "The model is whole again."
        name = describe("", self.model.layer)
        error = ValueError(f"parallelize's split of {name} is wrong: {problem.text}. {way_out}")
        error.__cause__ = problem.cause
        return error


def _kind(part: Unit | Block) -> tuple[Any, ...]:
    """Its classes and settings. Integers are left out, since a layer may know its position."""
    layers = part.layer.sublayers(include_self=True)
    settings = [
        (key, value)
        for layer in layers
        for key, value in vars(layer).items()
        if not key.startswith("_") and (value is None or type(value) in (bool, float))
    ]
    return type(part), pattern_of(part.name), *map(type, layers), *settings


def _hunches(unit: Unit, split: Split) -> dict[str, list[Any]]:
    """By their names within the unit, which all of its experts share."""
    found = defaultdict(list)
    for hunch in split.hunches:
        name = hunch if isinstance(hunch, str) else dotted(*hunch)
        found[pattern_of(name[len(unit.name) :])].append(hunch)
    return found


def _key(split: Split) -> tuple[Any, ...]:
    """Its place among a layer's splits, which is the same for all layers of a kind."""
    return split.step, split.maths, split.direct, len(split.summed)


def _nearest(problems: dict[Any, Problem]) -> Problem:
    """That of the guess that came nearest: one that ran, and was right at least in forward."""
    fast = [problem for key, problem in problems.items() if key[0] == 1] or [*problems.values()]
    return min(fast, key=lambda problem: (not problem.in_backward, " raised " in problem.text))


@contextmanager
def _dense(units: Sequence[Unit], lists: Sequence[Blocks]) -> Iterator[None]:
    with ExitStack() as stack:
        for unit in units:
            stack.enter_context(unit.dense())
        for blocks in lists:
            stack.enter_context(swapped(blocks, joined=True))
            for block in blocks.blocks:
                stack.enter_context(swapped(block, sliced=False))
        yield


def made_up_inputs(model: SplitModel) -> Iterator[Inputs]:
    """A few ids, in the ways in which a language model may take them, those with labels first."""
    tables = [
        next(iter(unit.splits[0].cuts.values())).dense_shape[0]
        for unit in model.units
        if isinstance(unit, VocabularyUnit) and not unit.is_head
    ] or [x.weight.shape[0] for x in model.layer.sublayers() if isinstance(x, nn.Embedding)]
    if not tables:
        return
    group: Any = tensor_parallel_group()
    rng, shape = np.random.default_rng(0), (2, 2 * group.nranks + 3)
    # An index past a table would end a GPU's process, and a classifier may have only two labels.
    ids: Tensor = paddle.to_tensor(rng.integers(min(tables) > 4, min(*tables, 64), shape))
    labels = paddle.to_tensor(rng.integers(0, 2, shape))
    parameters = inspect.signature(model.layer.forward).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    names = [n for n in parameters if n in ("labels", "label", "targets", "target", "y")][:1]
    first = ((), {"input_ids": ids}) if "input_ids" in parameters else ((ids,), {})
    decoder = [{"decoder_input_ids": ids.flip(1)}] if "decoder_input_ids" in parameters else []
    for loss in [*({name: labels} for name in names or ["labels"] * takes_any), {}]:
        for more in (*decoder, {}):
            yield first[0], first[1] | loss | more
    if [each.default for each in parameters.values()][1:2] == [inspect.Parameter.empty]:
        yield (ids, labels), {}
