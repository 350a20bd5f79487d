"""What runs in place of Paddle's own clips, so that they find the dense model's norm."""

import math
from contextvars import ContextVar
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn import ClipGradByValue

from paddle_tp._overrides.rows import Stock
from paddle_tp._paddle.modes import in_static_graph
from paddle_tp._paddle.names import defining_class
from paddle_tp._paddle.optimizers import Pairs, squared_norm
from paddle_tp._paddle.tensors import cast, to_host
from paddle_tp.comm.groups import tensor_parallel_group
from paddle_tp.comm.placement import groups_of, placement_of
from paddle_tp.state.gradients import (
    clip_factor,
    entries_of,
    gradient_of,
    has_entries,
    narrowed,
    scale_,
)
from paddle_tp.state.norms import dense_norm, norm_of, scalar
from paddle_tp.state.spread import VOUCH, Record, Spread, name_of

# During a step, the spread of all of the optimizer's parameters, of which a clip may see only some.
in_step: ContextVar[Spread | None] = ContextVar("paddle_tp_in_step", default=None)


def check_clip(clip: Any, spread: Spread, record: Record) -> None:
    """Refuse a clip that will not find the dense norm."""
    kind, reason = type(clip).__name__, None
    if clip is None or type(clip) is ClipGradByValue or getattr(clip, "supports_shards", False):
        return
    if kind == "HybridParallelClipGrad":
        near = set(whole.ranks) if (whole := tensor_parallel_group()) else set()
        for p in spread.shards:
            ranks = {rank for group in groups_of(p) for rank in group.ranks}
            if not (ranks <= near if placement_of(p) else ranks == near or hasattr(p, "no_sync")):
                reason = (
                    f"adds up over fleet's groups, and {name_of(p)} lies on ranks {sorted(ranks)}"
                )
                break
    elif kind == "GroupShardedClipGrad" and spread.own_shards:
        reason = "adds up over the sharding group alone. Use sharding stage 1, or 2 without offload"
    elif isinstance(clip, paddle.nn.clip.ClipGradBase) and spread.shards:
        owners = {defining_class(clip, name).__module__ for name in ("_dygraph_clip", "__call__")}
        if record.sharding is not None:
            reason = "sees only the parameters that sharding gives this rank"
        elif spread.own_shards and owners != {"paddle.nn.clip"}:
            reason = "may take a shard for the whole"
    if reason:
        raise ValueError(
            f"The optimizer's {kind} {reason}. You may leave grad_clip out, and call "
            f"paddle_tp.nn.clip_grad_norm_ before each step. {VOUCH}"
        )


def clip_by_global_norm(stock: Stock, clip: Any, pairs: Pairs) -> Pairs:
    """Like Paddle's, it works in place and does not average over replicas."""
    spread = in_step.get() or Spread.of([p for p, _ in pairs])
    if not (spread.shards or spread.stages):
        return stock(clip, pairs)
    with paddle.no_grad():
        clipped = [(p, x) for p, x in pairs if has_entries(x) and getattr(p, "need_clip", True)]
        local = {id(p): _quick_norm(x) for p, x in clipped}
        norm = dense_norm([p for p, _ in clipped], local, spread.tensor, spread.stages)
        scale_([x for _, x in clipped], clip_factor(norm, clip.clip_norm))
    return [(p, x) for p, x in pairs if x is not None]


@paddle.no_grad()
def clip_by_norm(stock: Stock, clip: Any, pairs: Pairs) -> Pairs:
    """Each shard costs one all-gather for each of its groups."""
    clipped = []
    for p, x in pairs:
        if x is None or not groups_of(p) or not getattr(p, "need_clip", True):
            clipped += stock(clip, [(p, x)])
            continue
        norm = dense_norm([p], {id(p): _quick_norm(x) if has_entries(x) else scalar(0)}, None, None)
        if has_entries(x):
            x = x if x.is_selected_rows() else x.clone()
            scale_([x], clip_factor(norm, clip.clip_norm))
        clipped.append((p, x))
    return clipped


def refuse_static_clip(stock: Stock, clip: Any, pairs: Pairs) -> Any:
    if tensor_parallel_group() is not None and not getattr(clip, "supports_shards", False):
        raise NotImplementedError(
            f"In a static graph, {type(clip).__name__} cannot tell which parameters are shards. "
            f"Run the optimizer's step eagerly. {VOUCH}"
        )
    return stock(clip, pairs)


def clip_grad_norm_(stock: Stock, parameters: Any, *args: Any, **kwargs: Any) -> Tensor:
    """That of `paddle.nn.utils`, which ignores `need_clip` and adds 1e-6 to the norm."""
    given = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if in_static_graph() or not ((spread := Spread.of(given)).shards or spread.stages):
        return stock(given, *args, **kwargs)
    return _clip_in_place(spread, *args, **kwargs)


@paddle.no_grad()
def _clip_in_place(
    spread: Spread, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> Tensor:
    if norm_type not in (1, 2, math.inf):
        raise ValueError(f"For a model in shards, norm_type must be 1, 2 or inf, got {norm_type}.")
    held = {id(p): p for p in spread.parameters}
    found = {key: x for key, p in held.items() if (x := gradient_of(p)) is not None}
    local = dict.fromkeys(held, scalar(0))
    local |= {key: norm_of(entries_of(x), norm_type) for key, x in found.items()}
    norm = dense_norm(list(held.values()), local, spread.tensor, spread.stages, norm_type)
    if error_if_nonfinite and not np.isfinite(to_host(norm)):
        raise RuntimeError("The gradients' norm is non-finite, and error_if_nonfinite is set.")
    scale_(found.values(), (float(max_norm) / (norm + 1e-6)).clip(max=1.0))
    return narrowed(norm, found.values())


def _quick_norm(gradient: Tensor) -> Tensor:
    """In one kernel, as Paddle's own clips take it."""
    return cast(squared_norm(entries_of(gradient)), "float64").reshape([]).sqrt()
