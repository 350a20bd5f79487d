"""Notices replicated parameters that drift apart between tensor-parallel ranks.

Kernels that are not deterministic round differently on each rank, and Adam makes a full step out
of a gradient that is zero but for that rounding. So values that differ prove little, and the ranks
compare gradients, each as a short random projection, which preserves distances.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn import Layer
from paddle.optimizer import Optimizer

from paddle_tp._overrides.rows import Stock
from paddle_tp._paddle import optimizers
from paddle_tp._paddle.groups import Group
from paddle_tp._paddle.modes import dtype_name, has_data
from paddle_tp._paddle.optimizers import (
    MASTER,
    Pairs,
    merged_rows,
    pairs_of,
    slots_of,
)
from paddle_tp._paddle.tensors import HALVES, cast, narrow, pad, to_host
from paddle_tp.comm.agreement import Agreement, share_objects
from paddle_tp.comm.groups import replica_groups
from paddle_tp.comm.placement import groups_of, placement_of
from paddle_tp.comm.unchecked import is_unchecked
from paddle_tp.state.spread import Record, Spread, name_of, record_of

STEPS = 5  # a new LoRA's first matrix gets a gradient only once the second has moved
_WIDTH = 61  # numbers in a projection: a prime, so that the rows of no matrix line up with it
_CHUNK = _WIDTH * 2**15  # entries that are projected at a time
_SAMPLE = 128  # entries of a value
# The relative difference that rounding may cause. In half precision a GPU adds up the gradient of
# a frequent token's embedding in that precision, in any order.
_ROUNDING, _HALF_ROUNDING = 0.02, 0.1
# A difference is noise below this part of the model's largest gradient, entry for entry.
_FLOOR, _HALF_FLOOR = 2.0**-14, 2.0**-7
_DRIFT = "paddle_tp_drift"  # on a pipeline: an error that waits for its Runner's next step


@dataclass(frozen=True)
class Update:
    """What a step is about to do to a parameter, or to this rank's part of it."""

    part: str | None  # equal on the ranks that hold the same entries; None if no other does
    value: Tensor
    gradient: Tensor
    half: bool  # whether the parameter is in half precision, whatever its master weight is


@dataclass(frozen=True)
class _Copies:
    """One parameter on the ranks that hold the same entries of it, with a row for each."""

    index: int
    ranks: tuple[int, ...]
    size: int
    half: bool
    gradients: np.ndarray
    values: np.ndarray

    @property
    def magnitude(self) -> float:
        """The gradient's root mean square."""
        return _largest(self.gradients) / math.sqrt(self.size)

    @property
    def difference(self) -> float:
        """Relative to the gradient."""
        return _largest(self.gradients - self.gradients[0]) / (_largest(self.gradients) or 1)

    @property
    def is_close(self) -> bool:
        return not self.difference > (_HALF_ROUNDING if self.half else _ROUNDING)

    @property
    def is_scaled(self) -> bool:
        """Whether the gradients differ by a plain factor, as rounding never makes them."""
        first = self.gradients[0] / (_largest(self.gradients[:1]) or 1)
        lengths = self.gradients @ first
        rest = _largest(self.gradients - np.outer(lengths, first))
        return self.size >= 4 and np.ptp(lengths) > 1e-4 * abs(lengths[0]) + 8 * rest


class Comparison:
    """The first steps of one optimizer, over one group. All of its ranks reach the same verdict."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._magnitude = 0.0  # of the largest gradient so far
        self._exact = True  # whether all gradients so far were equal, bit for bit
        self._starts: dict[tuple[int, tuple[int, ...]], np.ndarray] = {}
        self._strikes: Counter[tuple[int, tuple[int, ...]]] = Counter()

    def step(self, updates: Mapping[int, Update], whole: Sequence[int]) -> tuple[int, str] | None:
        """The index of a parameter that drifts, and the evidence. Two small all-gathers.

        `whole` lists the parameters that all ranks update if one does.
        """
        ranks = share_objects([_summary(*each) for each in updates.items()], self._group)
        copies = _copies(ranks, set(whole))
        sizes = [row["magnitude"] for rows in ranks for row in rows]
        if not all(map(math.isfinite, sizes)):
            self._exact = False
            return None
        self._magnitude = max([self._magnitude, *sizes])
        # Where the other gradients agree closely, so must the small ones.
        noise = max([each.difference for each in copies if each.is_close], default=0)
        half = any(row["half"] for rows in ranks for row in rows)
        floor = self._magnitude * (
            _HALF_FLOOR if half else np.clip(30 * noise, _FLOOR, _HALF_FLOOR)
        )
        for each in copies:
            if evidence := self._compare_values(each, floor):
                return each.index, evidence
        self._exact &= not any(each.difference for each in copies)
        large = [each for each in copies if each.magnitude > floor]
        scaled = 2 * sum(each.is_scaled for each in large) > len(large)
        for each in sorted(large, key=lambda each: -each.difference):
            if (scaled and each.is_scaled) or (
                not each.is_close and each.difference * each.magnitude > floor
            ):
                # Once is not enough: rounding may send one token to another expert.
                self._strikes[key := (each.index, each.ranks)] += 1
                if self._strikes[key] > 1:
                    return each.index, f"its gradients differ by {each.difference:.2%}"
        return None

    def _compare_values(self, copies: _Copies, floor: float) -> str | None:
        values, key = copies.values, (copies.index, copies.ranks)
        if key not in self._starts:
            # Earlier training may have left noise in some entries, or in all if it had no gradient.
            apart = np.ptp(values, axis=0) > 0.05 * abs(values).max(0)
            if apart.mean() > 0.75 and not 0 < copies.magnitude <= floor:
                return "its values differ before the first step"
            self._starts[key] = values
        moves = values - self._starts[key]
        rounding = (2**-7 if copies.half else 2**-20) * abs(values).sum(1).max()
        if (
            self._exact
            and np.ptp(moves, axis=0).sum() > _ROUNDING * abs(moves).sum(1).max() + rounding
        ):
            return "equal gradients have changed it differently"
        return None


def raise_drift(model: Layer) -> None:
    """Raise what this stage's last step has found. A Runner does, where all ranks hear of it."""
    if message := vars(model).pop(_DRIFT, None):
        raise ValueError(message)


def is_early(optimizer: Optimizer, record: Record) -> bool:
    """Whether this is one of the first steps. Those that a scaler skips do not count."""
    if record.to_compare is None:
        record.to_compare = STEPS * len(optimizers.clips_of(optimizer))
    if not record.to_compare or is_unchecked():
        return False
    skipped = optimizers.found_inf(optimizer)
    return not (to_host(skipped).any() if isinstance(skipped, Tensor) else skipped)


def compare_first(
    spread: Spread, stock: Stock, optimizer: Optimizer, params_grads: Any, *args: Any, **kwargs: Any
) -> Any:
    """Compare the replicas after the clip, and before anything is updated."""
    record = record_of(optimizer)
    # In order of creation: a list that was made from a set has another order on each rank.
    parameters = sorted(spread.parameters, key=lambda p: _natural(p.name))
    updates = _updates(optimizer, parameters, pairs_of(params_grads))
    whole = [] if record.sharding else [i for i, p in enumerate(parameters) if not groups_of(p)]
    groups = spread.groups if spread.own_shards or not spread.stages else []
    message = None
    for group in groups:
        comparison = record.comparisons.setdefault(group.id, Comparison(group))
        if (found := comparison.step(updates, whole)) and message is None:
            name = name_of(parameters[found[0]]) if found[0] < len(parameters) else "a parameter"
            message = (
                f"Ranks {group.ranks} each hold a copy of {name}, and the copies drift apart: "
                f"{found[1]}. These ranks need the same inputs, seed and optimizer, and no code "
                "may take a shard for the whole, as in a norm. Mark a parameter that is meant to "
                "differ with is_distributed = True, or step inside paddle_tp.unchecked()."
            )
    if record.fleet:  # all ranks are in this step
        groups = [*groups, *filter(None, [spread.stages]), *replica_groups().values()]
    elif message and spread.stages and hasattr(spread.model, "named_parts"):
        vars(spread.model)[_DRIFT], message = message, None
    with ExitStack() as agreements:
        for group in reversed(groups):
            agreements.enter_context(Agreement(group, "an optimizer's step"))
        if message:
            raise ValueError(message)
    record.to_compare = (record.to_compare or 1) - 1
    return stock(params_grads, *args, **kwargs)


def _updates(optimizer: Optimizer, parameters: Sequence[Tensor], pairs: Pairs) -> dict[int, Update]:
    record, places = record_of(optimizer), {p.name: i for i, p in enumerate(parameters)}
    offsets = {}
    if any(record.original(given) is not given for given, _ in pairs):
        offsets = {p.name: at for p, _, at in optimizers.parameter_slices(record.sharding)}
    updates = {}
    for given, gradient in pairs:
        if given.name in places and gradient is not None and has_data(gradient) and given.size:
            p = record.original(given)
            placement, part = placement_of(p), None
            if placement or not p.is_distributed:
                part = repr((placement and placement.ranges, offsets.get(p.name), given.shape))
            updates[places[p.name]] = Update(
                None if getattr(p, "no_sync", False) else part,
                slots_of(optimizer, given).get(MASTER, given),
                gradient,
                dtype_name(given) in HALVES,
            )
    return updates


def _natural(name: str) -> list[Any]:
    return [int(word) if word.isdigit() else word for word in re.split(r"(\d+)", name)]


def _summary(index: int, update: Update) -> dict[str, Any]:
    gradient = update.gradient
    flat = (merged_rows(gradient) if gradient.is_selected_rows() else gradient).reshape([-1])
    projection, size = _projection(flat), flat.shape[0]
    row = {"magnitude": _largest(projection[None]) / math.sqrt(size), "half": update.half}
    if update.part is None:
        return row
    value = update.value.detach().reshape([-1])
    if value.shape[0] > _SAMPLE:
        places = np.random.default_rng(0).integers(value.shape[0], size=_SAMPLE)
        value = paddle.index_select(value, paddle.to_tensor(places))
    copy = {"gradient": projection.tolist(), "value": to_host(value, "float64").tolist()}
    return row | copy | {"index": index, "part": update.part, "size": size}


def _projection(flat: Tensor) -> np.ndarray:
    """Entry j is a sum, with random signs, of the entries j, j + 61, j + 122 and so on."""
    dtype = "float32" if dtype_name(flat) in HALVES else dtype_name(flat)
    total, rng = paddle.zeros([_WIDTH], dtype), np.random.default_rng(0)
    for start in range(0, flat.shape[0], _CHUNK):
        part = cast(narrow(flat, 0, start, min(start + _CHUNK, flat.shape[0])), dtype)
        rows = -(-part.shape[0] // _WIDTH)
        signs = paddle.to_tensor(rng.choice([-1.0, 1.0], (rows, 1)).astype(dtype))
        total += (pad(part, 0, rows * _WIDTH).reshape([rows, _WIDTH]) * signs).sum(0)
    return to_host(total, "float64")


def _copies(ranks: Sequence[Sequence[Mapping[str, Any]]], whole: set[int]) -> list[_Copies]:
    holders: dict[tuple[int, str], dict[int, Mapping[str, Any]]] = defaultdict(dict)
    for rank, rows in enumerate(ranks):
        for row in rows:
            if "part" in row:
                holders[row["index"], row["part"]][rank] = row
    copies = []
    for (index, _), held in holders.items():
        first = next(iter(held.values()))
        if index in whole:  # a rank without a gradient has one of zeros
            unused = {**first, "gradient": [0.0] * _WIDTH}
            held = {rank: held.get(rank, unused) for rank in range(len(ranks))}
        if len(held) > 1:
            arrays = (np.array([row[k] for row in held.values()]) for k in ("gradient", "value"))
            copies.append(_Copies(index, tuple(held), first["size"], first["half"], *arrays))
    return copies


def _largest(rows: np.ndarray) -> float:
    """The 2-norm of the longest row."""
    return float(np.linalg.norm(rows, axis=1).max())
