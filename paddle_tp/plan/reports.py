"""What `parallelize` has done to a model, for its user to read."""

import math
import warnings
from collections import Counter
from dataclasses import dataclass

from paddle.nn import Layer

from paddle_tp._paddle.layers import parameter_table
from paddle_tp._paddle.wrappers import wrapper_chain
from paddle_tp.plan.model import RECORD, SplitModel
from paddle_tp.plan.scope import shard_placement
from paddle_tp.plan.split import pattern_of

_MUCH = 0.3  # of the weights, if they stay whole


@dataclass(frozen=True)
class Row:
    """Layers of one kind that were treated alike."""

    name: str  # such as "layers.*.mlp"
    kind: str  # their class
    count: int
    step: int | None  # 1 to 3, or None if they are whole on every rank
    split: str
    reason: str  # why they stepped down, or stayed whole


@dataclass(frozen=True)
class Report:
    """The result of `report`."""

    rows: tuple[Row, ...]
    share: float  # of the dense model's weights, on this rank
    whole_share: float  # of them, whole on every rank
    whole_tokens: tuple[str, ...] = ()  # the blocks that sequence parallelism does not slice
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        cells = [("Layer", "Class", "Count", "Step", "Split")]
        cells += [(r.name, r.kind, str(r.count), str(r.step or "-"), r.split) for r in self.rows]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
        lines.append(
            f"This rank holds {self.share:.0%} of the weights; {self.whole_share:.0%} are whole."
        )
        return "\n".join([*lines, *self.remarks])

    @property
    def remarks(self) -> list[str]:
        """A sentence for each layer or block that did not get the fastest split."""
        found = [f"{r.name} is {_verb(r)}: {r.reason.rstrip('.')}." for r in self.rows if r.reason]
        return [*found, *self.notes]


def _verb(row: Row) -> str:
    return (
        row.split
        if row.step in (None, 3)
        else f"split {row.split}".replace("split each", "split with each")
    )


def report(model: Layer) -> Report:
    """How each kind of layer is split, why any stepped down, and what stays whole.

    It needs no other rank. Print it for a table.

    Args:
        model: one that went through `parallelize`, also inside fleet's wrappers.
    """
    if not isinstance(model, Layer):
        raise TypeError(f"model must be a paddle.nn.Layer, got {type(model).__name__}.")
    layers = [*wrapper_chain(model), *model.sublayers()]
    record: SplitModel | None = next((vars(x)[RECORD] for x in layers if RECORD in vars(x)), None)
    model = record.layer if record else model
    sizes = {
        id(x): math.prod(own.dense_shape) if (own := shard_placement(x)) else int(x.size)
        for x in model.parameters()
    }
    total = sum(sizes.values()) or 1
    counts: Counter[tuple[str, str, int | None, str]] = Counter()
    reasons: dict[object, str] = {}
    for unit in record.units if record else ():
        key = pattern_of(unit.name), type(unit.layer).__name__, unit.split.step, unit.split.words
        counts[key] += 1
        reasons.setdefault(key, unit.reason)
    named = {unit.name for unit in record.units} if record else set()
    whole: dict[tuple[str, str], list[int]] = {}
    for name, layer in model.named_sublayers(include_self=True):
        tensors = [x for _, x in parameter_table(layer).items() if x is not None]
        size = sum(sizes[id(x)] for x in tensors if x.ndim > 1 and not shard_placement(x))
        if size and name not in named:
            whole.setdefault((pattern_of(name), type(layer).__name__), []).append(size)
    rows = [Row(*key[:2], count, *key[2:], reasons[key]) for key, count in counts.items()]
    rows += [
        Row(*key, len(n), None, "whole", "") for key, n in whole.items() if sum(n) > total / 100
    ]
    blocks = [block for block in record.blocks if not block.sliced] if record else []
    notes = list(record.notes) if record else []
    why = {pattern_of(block.name): block.reason for block in reversed(blocks)}
    for pattern, count in Counter(pattern_of(block.name) for block in blocks).items():
        notes.append(f"Whole tokens go to {count} of {pattern}: {why[pattern]}.")
    for each in record.lists if record else ():
        if each.joined and any(block.sliced for block in each.blocks):
            name = pattern_of(each.blocks[0].name)
            notes.append(f"The tokens are joined after each of {name}: {each.reason}.")
    return Report(
        tuple(rows),
        sum(int(x.size) for x in model.parameters()) / total,
        sum(sizes[id(x)] for x in model.parameters() if not shard_placement(x)) / total,
        tuple(block.name for block in blocks),
        tuple(notes),
    )


def warn_once(split: SplitModel, guessed: bool) -> None:
    found = report(split.layer)
    remarks = found.remarks
    if guessed and found.whole_share > _MUCH:
        remarks.append(f"{found.whole_share:.0%} of its weights stay whole on every rank.")
    if remarks and not split.has_warned:
        split.has_warned = True
        warnings.warn(
            f"parallelize has split this {type(split.layer).__name__} rightly, but not in the "
            "fastest way. See paddle_tp.plan.report(model).\n" + "\n".join(remarks),
            stacklevel=4,
        )
