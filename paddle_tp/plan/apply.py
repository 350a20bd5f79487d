"""`parallelize`: tensor and sequence parallelism for a model that exists already."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, TypeVar

import paddle
from paddle.distributed.fleet.meta_parallel import PipelineLayer
from paddle.distributed.fleet.meta_parallel.meta_parallel_base import MetaParallelBase
from paddle.nn import Layer

from paddle_tp import _checks
from paddle_tp._paddle.groups import Group
from paddle_tp._paddle.modes import device_type, dtype_name, entry_point, has_data, in_static_graph
from paddle_tp._paddle.unchecked import carry_into_backward
from paddle_tp.comm import guards, transport
from paddle_tp.comm.agreement import Agreement, checksum
from paddle_tp.comm.groups import tensor_parallel_group
from paddle_tp.fuse.patching import fuse_by_default
from paddle_tp.ops.matmul import widen
from paddle_tp.plan.changes import RECORD, Changes
from paddle_tp.plan.gradients import GradientSums
from paddle_tp.plan.matching import Match, describe, match_layers
from paddle_tp.plan.proof import MismatchError, Proof
from paddle_tp.plan.randomness import OwnStream, align_generators
from paddle_tp.plan.splitting import Splitter, packing_of
from paddle_tp.plan.styles import PACKINGS, Style, Vocabulary
from paddle_tp.state.libraries import adapt_saving
from paddle_tp.state.stepping import watch

Model = TypeVar("Model", bound=Layer)


@entry_point
def parallelize(
    model: Model,
    plan: Mapping[str, Style] | None = None,
    *,
    sequence_parallel: bool = False,
    example: tuple[Any, ...] | dict[str, Any] | None = None,
) -> Model:
    """Split a dense model over fleet's tensor-parallel ranks, in place. All ranks must call it.

    The model is called as before, with whole, batch-first inputs on every rank, and gives the
    dense model's outputs and gradients. Its Layers, Parameters and state-dict keys stay the same
    objects and names, but each split parameter shrinks to this rank's shard of the first rank's
    values. The head is fused with its loss, as by `patch`. At tensor degree 1 that is all it does.

    An attention layer or MLP costs one all-reduce forward and one backward. Under sequence
    parallelism each becomes an all-gather and a reduce-scatter, and the activations outside those
    layers shrink to [batch, time / P, hidden]. Call it before `fleet.distributed_model`,
    `DataParallel` and the first optimizer step.

    Args:
        model: the whole model, on every rank.
        plan: maps patterns of layer names, such as `"layers.*.mlp"`, to the styles in
            `paddle_tp.plan`. A pattern covers the end of a name. None looks for `embed_tokens`,
            `lm_head`, and layers that hold `q_proj`, `k_proj`, `v_proj` or `qkv_proj` with
            `o_proj`, or `gate_proj`, `up_proj`, `gate_up_proj` or `gate_up_fused_proj` with
            `down_proj`.
        sequence_parallel: also split the time axis, of any length, through the model's blocks.
        example: positional inputs or keywords, the same on every rank. The model runs on them
            before and after, in evaluation mode, and the outputs and gradients must agree.
            Gradients, buffers and random states are left as they were.

    Returns:
        `model`.

    Raises:
        ValueError: on every rank, if the plan matches nothing, a layer cannot be split, or the
            example's results differ. It names the layer, and the model is left as it was.

    Example:
        ```python
        paddle_tp.init(tensor=2)
        model = paddle_tp.parallelize(Llama(), sequence_parallel=True, example=(ids, labels))
        ```
    """
    group = tensor_parallel_group()
    with Agreement(group, "parallelize", skippable=True) as agreement:
        _check_arguments(model, example)
        matches = match_layers(model, plan)
        if group is not None:
            _check_splittable(model, matches, example)
        shapes = [(name, list(p.shape), dtype_name(p)) for name, p in model.named_parameters()]
        agreement.same(
            sequence_parallel=_checks.flag("sequence_parallel", sequence_parallel),
            **{
                "Whether there is an example": example is None,
                "The checksum of the model's names and shapes": checksum(repr(shapes).encode()),
                "The checksum of the plan": checksum(
                    repr([(match.name, match.style) for match in matches]).encode()
                ),
            },
        )
    with ExitStack() as on_error:
        if group is not None:
            on_error.callback(paddle.set_rng_state, paddle.get_rng_state())
            on_error.callback((alignment := Changes()).revert)
            _take_first_ranks_values(model, group, alignment)
            changes = _split(model, matches, group, sequence_parallel, example)
            on_error.callback(changes.revert)
            changes.set(model, RECORD, changes)
            adapt_saving(model, changes)  # type: ignore[arg-type]
        if any(isinstance(match.style, Vocabulary) for match in matches):
            fuse_by_default(model)
        on_error.pop_all()
    if group is not None:
        changes.commit()
        carry_into_backward()
        guards.install()
        watch(model)
    return model


def _split(
    model: Layer, matches: Sequence[Match], group: Group, sequence_parallel: bool, example: Any
) -> Changes:
    """If a packing is not known, try each against the example."""
    stream = OwnStream(align_generators(group))
    proof = None if example is None else Proof(model, matches, example, group)
    guessing = any(packing_of(match) is None for match in matches)
    problems = []
    for packing in PACKINGS if guessing else PACKINGS[:1]:
        changes = Changes()
        try:
            with Agreement(group, "parallelize: the layers", skippable=True):
                splitter = Splitter(group, stream, changes, GradientSums(group), packing)
                splitter.split(model, matches, sequence_parallel)
            if proof is not None:
                proof.check()
            return changes
        except MismatchError as error:
            changes.revert()
            problems.append(f'With packing="{packing}", {error}' if guessing else str(error))
            cause = error.__cause__
        except BaseException:
            changes.revert()
            raise
    raise ValueError(
        "On the example, the split model is not the dense one, so parallelize has restored it. "
        + "\n".join(["It went wrong first here:", *problems])
    ) from cause


def _check_arguments(model: Any, example: Any) -> None:
    if not isinstance(model, Layer):
        raise TypeError(f"model must be a paddle.nn.Layer, got {type(model).__name__}.")
    if example is not None and not isinstance(example, tuple | dict):
        raise TypeError(
            "example must be a tuple of positional inputs or a dict of keywords, such as (ids,), "
            f"got {type(example).__name__}."
        )
    if in_static_graph():
        raise NotImplementedError("parallelize works on eager models only.")


def _check_splittable(model: Layer, matches: Sequence[Match], example: Any) -> None:
    for name, layer in model.named_sublayers(include_self=True):
        if RECORD in vars(layer):
            raise ValueError(f"{describe(name, layer)} is parallelized already.")
        if isinstance(layer, paddle.DataParallel | MetaParallelBase):
            raise ValueError(
                f"Call parallelize before wrapping the model in {type(layer).__name__}."
            )
        if isinstance(layer, PipelineLayer):
            raise ValueError("parallelize takes no pipeline. Build its stages from paddle_tp.nn.")
    for name, parameter in model.named_parameters():
        if parameter.is_distributed:
            raise ValueError(f"parallelize needs a dense model, but {name} is a shard already.")
        if not has_data(parameter):
            raise ValueError(f"{name} holds no data: it is lazily initialised, or was released.")
        if hasattr(parameter, "main_grad"):
            raise ValueError(f"{name} has a main_grad. Call parallelize before MixPrecisionLayer.")
    for match in matches:
        if example is None and packing_of(match) is None:
            raise match.refusal(
                "its q/k/v weight may be packed by parts or by groups. Pass an example, or a plan "
                'with Attention(packing="parts") or Attention(packing="groups").'
            )


@paddle.no_grad()
def _take_first_ranks_values(model: Layer, group: Group, changes: Changes) -> None:
    """Ranks that were not seeded alike have built different models."""
    buffers = [x for x in model.buffers() if device_type(x) == device_type()]
    for x in (*model.parameters(), *buffers):
        if x.is_floating_point() and 0 not in x.shape:
            first = transport.broadcast(x.detach(), group, 0, x.shape, dtype_name(x))
            if group.rank and not paddle.equal_all(widen(first), widen(x)):
                changes.replace_data(x, first, None if x.stop_gradient else x.grad)
