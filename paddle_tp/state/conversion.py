"""Where the entries of a model's tensors lie in the tensors of a file.

Renaming, transposing, packing and stacking all come down to a list of boxes, each of which a
model's tensor shares with a stored one. Loading and saving copy the same boxes, in opposite
directions. Only names and shapes are needed to find them.
"""

import copy
import itertools
import json
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np
from paddle import Tensor
from paddle.nn import Layer

from paddle_tp._paddle.modes import dtype_name
from paddle_tp._paddle.names import lookup
from paddle_tp._paddle.tensors import narrow, to_host
from paddle_tp.comm.placement import Ranges

Shape: TypeAlias = tuple[int, ...]
Box: TypeAlias = tuple[slice, ...]
_FLEX = "paddle.distributed.flex_checkpoint"


@dataclass(frozen=True)
class Piece:
    """`stored[stored_box]` is `tensor[box].transpose(axes)`, for the model's tensor `name`."""

    name: str
    box: Box
    stored: str
    stored_shape: Shape
    stored_box: Box
    axes: Shape

    @classmethod
    def whole(cls, name: str, shape: Shape, stored: str, transposed: bool) -> "Piece":
        step, box = -1 if transposed else 1, tuple(slice(0, size) for size in shape)
        return cls(name, box, stored, shape[::step], box[::step], tuple(range(len(shape)))[::step])

    def within(self, ranges: Sequence[Ranges]) -> Iterator[tuple[Box, Box]]:
        """What a shard of these `ranges` holds of it: boxes of the shard and the stored tensor."""
        sides = []
        for axis, (own, span) in enumerate(zip(ranges, self.box, strict=True)):
            shift, at, side = self.stored_box[self.axes.index(axis)].start - span.start, 0, []
            for start, stop in own:
                low, high = max(start, span.start), min(stop, span.stop)
                if low < high:
                    held = slice(at + low - start, at + high - start)
                    side.append((held, slice(low + shift, high + shift)))
                at += stop - start
            sides.append(side)
        for box in itertools.product(*sides):
            yield tuple(held for held, _ in box), tuple(box[axis][1] for axis in self.axes)


@dataclass
class Conversion:
    """The pieces of each of a model's tensors.

    Attributes:
        matrices: the tensors whose pieces count the leading axes as one, as PaddleFormers does
            with stacked experts.
        casts: the dtypes that a library's rules give some of the stored tensors.
    """

    pieces: dict[str, list[Piece]]
    matrices: set[str] = field(default_factory=set)
    casts: dict[str, str] = field(default_factory=dict)

    def by_stored(self) -> dict[str, list[Piece]]:
        """In the order of the model's tensors."""
        found = defaultdict(list)
        for piece in itertools.chain(*self.pieces.values()):
            found[piece.stored].append(piece)
        return dict(found)

    def ranges(self, name: str, shape: Shape, ranges: Sequence[Ranges]) -> Sequence[Ranges]:
        """A shard's `ranges`, on the axes of its pieces."""
        if name not in self.matrices:
            return ranges
        rows = [expert * shape[1] for bounds in ranges[0] for expert in range(*bounds)]
        return [[(row + a, row + b) for row in rows for a, b in ranges[1]], ranges[2]]

    def assemble(
        self, pieces: Sequence[Piece], dense: Mapping[str, Tensor], dtype: np.dtype
    ) -> np.ndarray:
        """The stored tensor that these pieces of the `dense` tensors make up."""
        stored = np.empty(pieces[0].stored_shape, dtype)
        for piece in pieces:
            x = dense[piece.name]
            x = x.flatten(0, 1) if piece.name in self.matrices else x
            for axis, span in enumerate(piece.box):
                x = narrow(x, axis, span.start, span.stop)
            stored[piece.stored_box] = to_host(x).view(dtype_name(x)).transpose(piece.axes)
        return stored


def library_of(model: Any) -> str | None:
    """The library of a model that is a `PretrainedModel`: "paddlenlp", or a successor's name."""
    bases = (cls for cls in type(model).__mro__ if cls.__name__ == "PretrainedModel")
    return next((cls.__module__.partition(".")[0] for cls in bases), None)


def library_degree(model: Any) -> int:
    """Above 1 if the library's own tensor parallelism has split the model."""
    config = getattr(model, "config", None) if library_of(model) else None
    names = ("tensor_parallel_degree", "tensor_model_parallel_size")
    return max(vars(config).get(name) or 1 for name in names) if hasattr(config, "__dict__") else 1


def hugging_face_conversion(
    model: Layer, shapes: Mapping[str, Shape], linears: Collection[str]
) -> Conversion:
    """By the model's library, if it has rules. Otherwise names stay, and linears are transposed."""
    found = Conversion({})
    if hasattr(model, "_gen_inv_aoa_config"):
        found = aoa_conversion(model, shapes, model._gen_inv_aoa_config(model.config))
    elif hasattr(model, "_gen_aoa_config"):
        rules = model._gen_aoa_config(model.config) | {"aoa_config_reverse": True}
        found = aoa_conversion(model, shapes, rules)
    elif library_of(model) == "paddlenlp":
        found = _paddlenlp_conversion(model, shapes, linears)
    pieces = {
        name: found.pieces.get(name) or [Piece.whole(name, shape, name, name in linears)]
        for name, shape in shapes.items()
    }
    return Conversion(pieces, found.matrices & found.pieces.keys())


def paddle_conversion(
    model: Layer, shapes: Mapping[str, Shape], stored: Collection[str]
) -> Conversion:
    """Tensors as the model holds them, but that the `stored` ones may be a packed one's parts."""
    pieces = {name: [Piece.whole(name, shape, name, False)] for name, shape in shapes.items()}
    if library_of(model) == "paddlenlp":
        pieces |= _unpacked(model, {n: s for n, s in shapes.items() if n not in stored}, stored)
    return Conversion(pieces)


def aoa_conversion(
    model: Layer, shapes: Mapping[str, Shape], rules: Mapping[str, Any]
) -> Conversion:
    """What Paddle's AOA statements make of the dense model. It has no pieces of what they drop.

    The statements for packed weights assume that shards are laid out as fleet's are, so they are
    never shown ours.
    """
    engine, describe = (
        lookup(f"{_FLEX}.{name}", "PaddleFormers' names for weights")
        for name in ("aoa.aoa_engine:AOAEngine", "dcp.sharded_weight:ShardedWeightDesc")
    )
    matrices = {
        f"{path}.{name}"
        for path, layer in model.named_sublayers()
        if type(layer).sharded_state_dict is not Layer.sharded_state_dict
        and type(layer).sharded_state_dict.__module__.startswith("paddleformers.")
        for name, x in layer.named_parameters(include_sublayers=False)
        if len(x.shape) == 3
    }
    sources = {}
    for name, shape in shapes.items():
        shape = (shape[0] * shape[1], shape[2]) if name in matrices else shape
        sources[name] = [describe(name, shape, shape, (0,) * len(shape), "float32")]
    result = engine(dict(rules), sources, None)
    pieces, casts = defaultdict(list), {}
    for stored, tensor in result.output_vars.items():
        for name, box, stored_box, steps in tensor.slices:
            axes = tuple(range(len(box)))
            for step in steps or ():
                if step.startswith("["):
                    axes = tuple(axes[axis] for axis in json.loads(step))
                else:
                    casts[stored] = step
            if name not in result.need_remove_input_vars:
                pieces[name].append(Piece(name, box, stored, tuple(tensor.shape), stored_box, axes))
    return Conversion({name: pieces[name] for name in shapes if name in pieces}, matrices, casts)


def _paddlenlp_conversion(
    model: Any, shapes: Mapping[str, Shape], linears: Collection[str]
) -> Conversion:
    config = copy.deepcopy(model.config)
    config.architectures = [architecture(model)]  # the mappings' prefixes follow it
    try:
        mappings = {each.target_name: each for each in model._get_name_mappings(config)}
    except NotImplementedError:
        mappings = {}
    parts = _unpacked(model, shapes, mappings)
    pieces = {}
    for name, shape in shapes.items():
        own = parts.get(name) or [Piece.whole(name, shape, name, False)]
        if all(piece.stored in mappings for piece in own):
            pieces[name] = [_mapped(piece, mappings[piece.stored]) for piece in own]
        elif name.startswith(prefix := f"{model.base_model_prefix}.") and mappings:
            # A bias or a norm that the mappings do not list lies beside those that they do.
            outer = next(iter(mappings.values())).source_name.partition(".")[0]
            stored = f"{outer}.{name.removeprefix(prefix)}"
            pieces[name] = [Piece.whole(name, shape, stored, name in linears)]
    return Conversion(pieces)


def _mapped(piece: Piece, mapping: Any) -> Piece:
    """`piece`, whose stored tensor is one that a mapping of PaddleNLP's makes from the file's."""
    shape, box, axes = piece.stored_shape, piece.stored_box, piece.axes
    if mapping.action == "transpose":
        shape, box, axes = shape[::-1], box[::-1], axes[::-1]
    elif mapping.action == "split":  # into thirds
        start = mapping.index * shape[-1]
        box = (*box[:-1], slice(start + box[-1].start, start + box[-1].stop))
        shape = (*shape[:-1], 3 * shape[-1])
    elif mapping.action is not None:
        raise ValueError(
            f"PaddleNLP makes {piece.name} from {mapping.source_name} by {mapping.action!r}, which "
            "paddle_tp cannot apply to slices. Use the class's own from_pretrained."
        )
    return replace(piece, stored=mapping.source_name, stored_shape=shape, stored_box=box, axes=axes)


def _unpacked(
    model: Any, shapes: Mapping[str, Shape], names: Collection[str]
) -> dict[str, list[Piece]]:
    """The pieces of the weights that PaddleNLP packs from tensors among `names`.

    Its own function packs the columns' numbers, which shows where each column goes.
    """
    actions, _ = model.get_fuse_or_split_param_convert_actions(model.config, names, is_fuse=True)
    found: dict[str, list[Piece]] = defaultdict(list)
    for (*parts, name), pack in actions.items():
        if name not in shapes:
            continue
        shape, options = shapes[name], getattr(pack, "keywords", {})
        shares = [1] * len(parts)
        if options.get("is_qkv") and len(parts) == 3:
            shares = [options["num_heads"], *[options["num_key_value_heads"]] * 2]
        widths = [shape[-1] * share // sum(shares) for share in shares]
        gap = shape[-1] + 1  # between the parts' numbers, so that no run spans two
        order = pack([n * gap + np.arange(width) for n, width in enumerate(widths)])
        ends = [0, *(np.flatnonzero(np.diff(order) != 1) + 1).tolist(), len(order)]
        rest = tuple(slice(0, size) for size in shape[:-1])
        for start, stop in itertools.pairwise(ends):
            part, at = divmod(int(order[start]), gap)
            box, stored_box = (*rest, slice(start, stop)), (*rest, slice(at, at + stop - start))
            stored_shape, axes = (*shape[:-1], widths[part]), tuple(range(len(shape)))
            found[name].append(Piece(name, box, parts[part], stored_shape, stored_box, axes))
    return dict(found)


def architecture(model: Layer) -> str:
    """The name of the library's class, of which the model's own may be a subclass."""
    classes = [cls for cls in type(model).__mro__ if cls.__module__.startswith("paddle")]
    own = classes[0].__name__ if library_of(model) else ""
    return own if own and "Pretrained" not in own else type(model).__name__


def size_of(box: Box) -> int:
    return math.prod(span.stop - span.start for span in box)
