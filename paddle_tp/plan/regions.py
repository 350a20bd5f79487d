"""The part of a model in which each rank works on its own slice of the sequence."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.nn import Layer

from paddle_tp._paddle.groups import Group
from paddle_tp._paddle.layers import parameter_table
from paddle_tp._paddle.modes import dtype_name
from paddle_tp.comm import collectives
from paddle_tp.plan.changes import Changes, OnRanks
from paddle_tp.plan.gradients import GradientSums, copies, view_parameters
from paddle_tp.plan.matching import Match, describe, is_inside
from paddle_tp.plan.randomness import OwnStream
from paddle_tp.plan.scope import (
    call_with,
    current_scope,
    is_local,
    main_output,
    scope,
    substitute,
    tensors_in,
)
from paddle_tp.plan.sequence import TimeSlices, running_tokens
from paddle_tp.plan.styles import MLP, Attention, Columns, Vocabulary

_MIXING = (nn.Conv1D, nn.Conv2D, nn.RNN, nn.LSTM, nn.GRU, nn.SimpleRNN, nn.BatchNorm1D)


class Region(OnRanks):
    """Splits the hidden states before the first block of a list, and joins them after the last.

    They are whole again before the model's code can pick a position from them. The trunk is the
    layer that runs the blocks. Without blocks it is the model, and the region lies between the
    embedding and the head.
    """

    def __init__(self, name: str, group: Group, sums: GradientSums, stream: OwnStream) -> None:
        super().__init__(group)
        self._name, self._sums, self._stream = name or "the model", sums, stream

    def trunk(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        tokens = TimeSlices(self.group)
        try:
            with scope(tokens=tokens):
                output = stock(*args, **kwargs)
        finally:
            tokens.running, tokens.first_arguments, tokens.views = False, [], []
        if tokens.is_split:
            raise RuntimeError(
                f"Under sequence parallelism, {self._name} must run its last block, or without "
                "blocks its head, since that is where the slices are joined."
            )
        return output

    def block(
        self, name: str, block: Layer, last: bool, stock: Callable[..., Any], *args: Any, **kw: Any
    ) -> Any:
        self._sums.cover(block)
        tokens: Any = getattr(current_scope(), "tokens", None)
        inputs = (args, kw)
        hidden = next(
            (x for x in tensors_in(inputs) if x.ndim == 3 and x.is_floating_point()), None
        )
        if hidden is None:
            raise ValueError(f"Under sequence parallelism, {name} must get [batch, time, hidden].")
        if tokens is not None and tokens.running and tokens.opener is None:
            tokens.opener, tokens.is_split = block, True
        running_tokens(name, sliced=True)  # raises outside of the region
        arguments = list(tensors_in(inputs))
        if tokens.running:  # a recompute gets detached tensors, which no longer show their origin
            tokens.whole[name] = self._whole_arguments(name, block, arguments, hidden, tokens)
        replacements = copies([arguments[i] for i in tokens.whole[name]], self.group)
        if tokens.opener is block:
            replacements[id(hidden)] = tokens.split(hidden)
        else:
            tokens.only_slice(name, hidden)
        with self._stream.use():
            output = call_with(name, stock, inputs, replacements)
        hidden = tokens.only_slice(f"whatever follows {name}", main_output(output))
        if not last:
            return output
        tokens.is_split = False
        return substitute(output, {id(hidden): tokens.gather(hidden)})

    def _whole_arguments(
        self, name: str, block: Layer, arguments: list[Tensor], hidden: Tensor, tokens: TimeSlices
    ) -> list[int]:
        """The positions of those whose gradients the block must sum over the ranks.

        What is computed between the blocks from a parameter or a slice must not be summed here.
        A tensor does not tell what it was computed from, so one that may be such is refused.
        Fleet's `recompute` passes other objects on, so tensors are known by their memory.
        """
        if tokens.opener is block:
            tokens.first_arguments = arguments
        whole = []
        for index, x in enumerate(arguments):
            if x is hidden or is_local(x):
                continue
            if tokens.tracks_gradients and not x.stop_gradient:
                if _is_among(x, [*tokens.views, *self._sums.hooked]):
                    continue
                suspect = tokens.views or list(x.shape[:2]) == [tokens.batch, tokens.size]
                if suspect and not _is_among(x, tokens.first_arguments):
                    raise RuntimeError(
                        f"Under sequence parallelism, {name} got a tensor of shape {list(x.shape)} "
                        "that may have been computed between the blocks, and would get a wrong "
                        "gradient. Compute it before the first block and pass it to every block, "
                        "or compute it inside the block."
                    )
            whole.append(index)
        return whole

    def embedding(self, stock: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        x, tokens = stock(*args, **kwargs), getattr(current_scope(), "tokens", None)
        if tokens is None:
            return x
        if x.ndim != 3 or (tokens.running and tokens.opener is not None):
            raise ValueError(
                "Under sequence parallelism, a model without a list of blocks must embed one "
                "tensor of ids, of shape [batch, time]."
            )
        tokens.opener, tokens.is_split = self, True
        return tokens.split(x)

    def head(self, stock: Callable[..., Any], hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        if (tokens := getattr(current_scope(), "tokens", None)) and tokens.opener is not None:
            hidden = tokens.gather(tokens.only_slice("the head", hidden))
            tokens.is_split = False
        return stock(hidden, *args, **kwargs)

    def view(self, name: str, parameter: Tensor) -> Tensor:
        """A parameter from outside the blocks, which may or may not be used on slices."""
        tokens = getattr(current_scope(), "tokens", None)
        if tokens is None or not (tokens.running and tokens.is_split) or parameter.stop_gradient:
            return parameter
        if tokens.tracks_gradients and not paddle.is_grad_enabled():
            raise RuntimeError(
                f"Under sequence parallelism, the parameter {name} of {self._name} is used between "
                "the blocks inside a recompute or no_grad. Move it into a block."
            )
        summed = collectives.replicated(parameter, [self.group], dtype_name(parameter))
        tokens.views.append(summed.clone())  # in memory of its own, by which a block knows it
        return tokens.views[-1]


def _is_among(x: Tensor, others: Sequence[Tensor]) -> bool:
    address = x.data_ptr()
    return any(address == other.data_ptr() for other in others)


def find_blocks(layers: Mapping[str, Layer], matches: Sequence[Match]) -> dict[str, list[str]]:
    """By the name of their trunk, the names of the blocks in each outermost list of them."""
    pairs = {match.name for match in matches if isinstance(match.style, Attention | MLP)}
    split = [match.name for match in matches if not isinstance(match.style, Vocabulary)]
    found: dict[str, list[str]] = {}
    lists: list[str] = []
    for name, layer in layers.items():
        if not isinstance(layer, nn.LayerList | nn.Sequential):
            continue
        if any(is_inside(name, outer) for outer in (*lists, *pairs)):
            continue
        children = [f"{name}.{child}".lstrip(".") for child, _ in layer.named_children()]
        if not any(c in pairs or any(s.startswith(f"{c}.") for s in split) for c in children):
            continue
        trunk = name.rpartition(".")[0] if isinstance(layer, nn.LayerList) else name
        if trunk in found or len(children) != len(layer):
            raise ValueError(
                "sequence_parallel=True needs one list of distinct blocks, but "
                f"{describe(trunk, layers[trunk])} has several lists, or repeats a block."
            )
        if isinstance(layer, nn.Sequential):  # it may hold the embedding and the head as well
            used = [i for i, c in enumerate(children) if any(is_inside(s, c) for s in split)]
            children = children[used[0] : used[-1] + 1]
        lists.append(name)
        found[trunk] = children
    return found


def install_regions(
    layers: Mapping[str, Layer],
    matches: Sequence[Match],
    blocks: Mapping[str, Sequence[str]],
    make: Callable[[str], Region],
    changes: Changes,
) -> None:
    """Call it after the styles are in place, so that the region's wrappers lie around theirs."""
    tables = [match for match in matches if isinstance(match.style, Vocabulary)]
    for trunk, names in (blocks or {"": []}).items():
        region = make(trunk)
        for name in names:
            last = name == names[-1]
            changes.wrap(layers[name], partial(region.block, name, layers[name], last))
        if not names:
            embeddings = [match for match in tables if isinstance(match.layer, nn.Embedding)]
            if not 0 < len(embeddings) < len(tables):
                raise ValueError(
                    "sequence_parallel=True needs a LayerList or Sequential of blocks, or else an "
                    "embedding and a head that are both split by vocabulary."
                )
            for match in tables:
                changes.wrap(match.layer, region.embedding if match in embeddings else region.head)
        changes.wrap(layers[trunk], region.trunk)
        covered = [*names, *(match.name for match in matches)]
        for name, layer in layers.items():
            if is_inside(name, trunk):
                if any(is_inside(name, block) for block in names or [""]):
                    _refuse_mixing(name, layer, matches)
                if parameter_table(layer) and not any(is_inside(name, c) for c in covered):
                    view_parameters(layer, region.view, changes)


def _refuse_mixing(name: str, layer: Layer, matches: Sequence[Match]) -> None:
    """Outside the split layers a rank sees only its own tokens."""
    around = [m for m in matches if is_inside(name, m.name)]
    gathering = [
        m
        for m in matches
        if isinstance(m.style, Attention)
        or (isinstance(m.style, Columns) and not m.style.gather_output)
    ]
    kind = type(layer).__name__.lower()
    attends = kind.endswith(("attention", "attn")) and not any(
        is_inside(m.name, name) for m in gathering
    )
    if "experts" in name.split(".") or (not around and (attends or isinstance(layer, _MIXING))):
        raise ValueError(
            f"sequence_parallel=True would show {describe(name, layer)} only a slice of the "
            "tokens. Give it the style Attention if it is one, or turn sequence_parallel off."
        )
