"""`parallelize`: tensor and sequence parallelism for a model that exists already."""

import os
import random
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, TypeVar

import numpy as np
from paddle.distributed import fleet
from paddle.nn import Layer

from paddle_tp import _checks
from paddle_tp._paddle.groups import Group
from paddle_tp._paddle.modes import dtype_name, entry_point, in_static_graph
from paddle_tp._paddle.unchecked import carry_into_backward
from paddle_tp._paddle.wrappers import wrapper_chain
from paddle_tp.comm import guards, random_streams
from paddle_tp.comm.agreement import Agreement, checksum, share_objects
from paddle_tp.comm.groups import tensor_parallel_group
from paddle_tp.fuse.patching import fuse_by_default, fusion_of, unfuse_default
from paddle_tp.nn.norm import LayerNorm, RMSNorm
from paddle_tp.plan.match import Matcher
from paddle_tp.plan.model import RECORD, SplitModel
from paddle_tp.plan.reports import warn_once
from paddle_tp.plan.scope import apply_overrides
from paddle_tp.plan.sequence import Blocks
from paddle_tp.plan.shard import Unit
from paddle_tp.plan.split import describe, is_inside
from paddle_tp.plan.styles import Style, Vocabulary
from paddle_tp.plan.verify import Verifier
from paddle_tp.plan.weights import distribute
from paddle_tp.state.libraries import adapt_saving
from paddle_tp.state.spread import watch

Model = TypeVar("Model", bound=Layer)


@entry_point
def parallelize(
    model: Model,
    plan: Mapping[str, Style] | None = None,
    *,
    sequence_parallel: bool = False,
    example: tuple[Any, ...] | dict[str, Any] | None = None,
    weights: str | os.PathLike[str] | None = None,
    verify: bool = True,
) -> Model:
    """Split a dense model over fleet's tensor-parallel ranks, in place. All ranks must call it.

    The model is called as before, with whole, batch-first inputs on every rank, and gives the
    dense model's outputs and gradients. Its Layers, Parameters and state-dict keys stay the same
    objects and names, but each split parameter shrinks to this rank's shard of the first rank's
    values. The head is fused with its loss, as by `patch`. At tensor degree 1 nothing is split.

    An attention layer, MLP or mixture of experts costs one all-reduce forward and one backward.
    Under sequence parallelism each becomes an all-gather and a reduce-scatter, and the activations
    outside those layers shrink to [batch, time / P, hidden]. Call it before
    `fleet.distributed_model` and `DataParallel`.

    Args:
        model: the whole model, on every rank. It may be on the host, or built under `LazyGuard`.
        plan: maps patterns of layer names, such as `"layers.*.mlp"`, to the styles in
            `paddle_tp.plan`. A pattern covers the end of a name. With None, each layer gets the
            fastest split that verification finds right, and one warning says if any is slower.
        sequence_parallel: also split the time axis, of any length, through the model's blocks.
        example: positional inputs or keywords to verify the split on, the same on every rank. With
            None it makes up a few ids, or if the model takes none, uses its first call.
        weights: a folder to load the shards from, as by `paddle_tp.nn.load_pretrained`.
        verify: compare each split layer with the dense one, forward and backward. That leaves
            weights, gradients, buffers and random states as they were. With False nothing is
            guessed: it splits by the plan, or else by the usual names of Llama's layers.

    Returns:
        `model`.

    Raises:
        ValueError: on every rank, if the plan matches nothing, or cannot be followed, or gives
            other results than the dense model. It names the layer, and the model is whole again.

    Example:
        ```python
        paddle_tp.init(tensor=2)
        model = paddle_tp.parallelize(Llama(), sequence_parallel=True)
        print(paddle_tp.plan.report(model))
        ```
    """
    group, units, lists = tensor_parallel_group(), [], []
    with Agreement(group, "parallelize", skippable=True) as agreement:
        _check_arguments(model, example, _checks.flag("verify", verify))
        _checks.flag("sequence_parallel", sequence_parallel)
        matcher, guess = Matcher(model), verify and plan is None
        styles = matcher.styles(plan, guess)
        if group is not None:
            _check_splittable(model)
            units = matcher.units(styles, group, guess, verify)
            lists = matcher.lists_of_blocks(units) if sequence_parallel else []
        shapes = [(name, list(p.shape), dtype_name(p)) for name, p in model.named_parameters()]
        layers = [(unit.name, styles.get(unit.name), len(unit.splits)) for unit in units]
        agreement.same(
            sequence_parallel=sequence_parallel,
            verify=verify,
            **{
                "Whether there is an example": example is None,
                "Whether there are weights": weights is None,
                "The checksum of the model's names and shapes": checksum(repr(shapes).encode()),
                "The checksum of the plan": checksum(repr(layers).encode()),
            },
        )
    has_head = any(isinstance(style, Vocabulary) for style in styles.values())
    if group is None:
        with ExitStack() as on_error:
            distribute(model, {}, weights, on_error)
            on_error.pop_all()
        if has_head:
            fuse_by_default(model)
        return model
    carry_into_backward()
    apply_overrides()
    with ExitStack() as on_error:
        on_error.callback(random_streams.snapshot())
        split = _split(model, units, lists, group, weights, on_error)
        if has_head and fusion_of(model) is None:
            fuse_by_default(model)
            split.log.on_undo(unfuse_default, model)
        if verify:
            Verifier(split, planned=plan is not None).start(example)
        else:
            _slice_only_known_blocks(split)
        adapt_saving(model, split.log)
        on_error.pop_all()
    guards.install()
    watch(model)
    split.notes += matcher.notes
    if sequence_parallel and not lists:
        split.notes.append("No tokens are sliced, since it has no list of blocks.")
    warn_once(split, guess)
    return model


def _split(
    model: Layer,
    units: list[Unit],
    lists: list[Blocks],
    group: Group,
    weights: Any,
    on_error: ExitStack,
) -> SplitModel:
    stream = random_streams.own_stream(group, "parallelize")
    _share_host_generators(group)
    placements = {
        id(x): unit.split.cuts[name]
        for unit in units
        for name, x in unit.parameters().items()
        if name in unit.split.cuts
    }
    distribute(model, placements, weights, on_error)
    split = SplitModel(model, units, lists, stream)
    on_error.callback(split.log.undo)
    split.install()
    return split


def _share_host_generators(group: Group) -> None:
    """A model may decide a branch by Python's or NumPy's generator too."""
    state: Any = np.random.get_state()
    name, keys, *rest = state
    python, numpy = share_objects([random.getstate(), [name, keys.tolist(), *rest]], group)[0]
    random.setstate((python[0], tuple(python[1]), python[2]))
    np.random.set_state(tuple(numpy))


def _slice_only_known_blocks(split: SplitModel) -> None:
    """Without verification, a block with matrices that no style covers may well mix tokens."""
    covered = {id(x) for unit in split.units for x in unit.parameters().values()}
    for block in split.blocks:
        inner = [unit.name for unit in split.units if is_inside(unit.name, block.name)]
        unknown = any(x.ndim > 1 and id(x) not in covered for x in block.layer.parameters())
        if unknown or any("expert" in name for name in inner):
            block.sliced, block.reason = False, "it has layers that no style covers"
    split.mark_sliced_units()


def _check_arguments(model: Any, example: Any, verify: bool) -> None:
    if not isinstance(model, Layer):
        raise TypeError(f"model must be a paddle.nn.Layer, got {type(model).__name__}.")
    if example is not None and not isinstance(example, tuple | dict):
        raise TypeError(
            "example must be a tuple of positional inputs or a dict of keywords, such as (ids,), "
            f"got {type(example).__name__}."
        )
    if example is not None and not verify:
        raise ValueError("example is what the split is verified on, so it needs verify=True.")
    if in_static_graph():
        raise NotImplementedError("parallelize works on eager models only.")


def _check_splittable(model: Layer) -> None:
    for name, layer in model.named_sublayers(include_self=True):
        if RECORD in vars(layer):
            raise ValueError(f"{describe(name, layer)} is parallelized already.")
        if isinstance(layer, fleet.meta_parallel.PipelineLayer):
            raise ValueError("parallelize takes no pipeline. Build its stages from paddle_tp.nn.")
        if len(wrapper_chain(layer)) > 1:
            raise ValueError(
                f"Call parallelize before wrapping the model in {type(layer).__name__}."
            )
        if isinstance(layer, LayerNorm | RMSNorm) and layer.group is not None:
            raise ValueError(f"{describe(name, layer)} is built for sequence parallelism already.")
    for name, parameter in model.named_parameters():
        if parameter.is_distributed:
            raise ValueError(f"parallelize needs a dense model, but {name} is a shard already.")
        if hasattr(parameter, "main_grad"):
            raise ValueError(f"{name} has a main_grad. Call parallelize before MixPrecisionLayer.")
