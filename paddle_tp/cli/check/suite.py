"""The list of checks, and the job that runs them on each rank."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import paddle

import paddle_tp as tp
from paddle_tp._paddle.modes import device_type
from paddle_tp._paddle.tensors import FLOATS
from paddle_tp._tools.launch import Report
from paddle_tp.cli.check import head, layers, objectives, training
from paddle_tp.cli.check.reference import Errors, tolerance
from paddle_tp.comm.agreement import share_objects
from paddle_tp.comm.groups import world_group
from paddle_tp.kernels import select

Obstacles = dict[str, dict[str, str | None]]  # by back end and dtype


@dataclass(frozen=True)
class Check:
    name: str
    dtype: str
    run: Callable[[], Errors]


def job(settings: dict[str, Any], report: Report) -> None:
    tp.init(**settings["degrees"], strict=True)
    run_checks(settings["folder"], report)


def run_checks(folder: str, report: Report) -> None:
    """An exception ends the run, since the other ranks may be left inside a collective."""
    obstacles = _obstacles()
    checks = [*_head_checks(obstacles), *_layer_checks(), *_training_checks(folder)]
    report({"backends": obstacles, "checks": [(check.name, check.dtype) for check in checks]})
    for check in checks:
        errors = check.run()
        worst = max(errors, key=errors.__getitem__)
        result = {"quantity": worst, "error": errors[worst], "tolerance": tolerance(check.dtype)}
        report({"name": check.name, "dtype": check.dtype} | result)
        # No stage runs ahead, so the first check that some rank has not ended is the one to blame.
        share_objects(None, world_group())


def _dtypes() -> list[str]:
    if device_type() == "gpu" and not paddle.amp.is_bfloat16_supported():
        return [dtype for dtype in FLOATS if dtype != "bfloat16"]
    return list(FLOATS) if device_type() in ("cpu", "gpu") else ["float32"]


def _obstacles() -> Obstacles:
    """Why each back end cannot run, if that is so on any rank's device."""
    own = {
        name: {dtype: select.obstacle(name, dtype, device_type()) for dtype in _dtypes()}
        for name in select.NAMES
    }
    ranks = share_objects(own, world_group())
    return {
        name: {
            dtype: next(filter(None, (rank[name].get(dtype) for rank in ranks)), None)
            for dtype in reasons
        }
        for name, reasons in own.items()
    }


def _head_checks(obstacles: Obstacles) -> Iterator[Check]:
    ranks = tp.tensor_parallel_group()
    rows = [
        ("sharded" if group else "whole", head.cross_entropy, group)
        for group in dict.fromkeys([None, ranks])
    ]
    rows.append(("other ops", objectives.log_probs_and_distillation, ranks))
    for backend, reasons in obstacles.items():
        for kind, run, group in rows:
            name = f"head, {backend} back end, {kind}"
            for dtype in (dtype for dtype, reason in reasons.items() if reason is None):
                yield Check(name, dtype, partial(run, backend, dtype, group))


def _layer_checks() -> Iterator[Check]:
    sharded = tp.tensor_parallel_group() is not None
    for sequence in (False, True) if sharded else (False,):
        for name, run in (("norms", layers.norms), ("layers", layers.linears_and_embedding)):
            name += ", sequence parallel" * sequence
            yield from (Check(name, dtype, partial(run, dtype, sequence)) for dtype in _dtypes())
    if sharded:
        yield Check("fleet's wrapper, per-rank inputs", "float32", layers.wrapped_by_fleet)


def _training_checks(folder: str) -> Iterator[Check]:
    group, layouts = tp.tensor_parallel_group(), ["1d"]
    if group is not None:
        layouts.append("sequence")
        layouts += ["2d"] * (math.isqrt(group.nranks) ** 2 == group.nranks)
        layouts += ["3d"] * (round(group.nranks ** (1 / 3)) ** 3 == group.nranks)
    for layout in layouts:
        yield Check(f"training, tied head, {layout}", "float32", partial(training.step, layout))
    yield Check("checkpoint round trip", "float32", partial(training.round_trip, folder))
