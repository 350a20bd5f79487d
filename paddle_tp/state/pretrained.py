"""Hugging Face folders, read into shards and written from them."""

import dataclasses
import functools
import json
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn import Layer
from tqdm import tqdm

from paddle_tp import _checks
from paddle_tp._paddle.groups import Group
from paddle_tp._paddle.tensors import FLOATS
from paddle_tp._paddle.wrappers import unwrap
from paddle_tp.comm.agreement import Agreement, checksum
from paddle_tp.comm.groups import world_group
from paddle_tp.comm.placement import Placement
from paddle_tp.comm.roll_call import roll_call
from paddle_tp.state.conversion import (
    Conversion,
    Piece,
    architecture,
    hugging_face_conversion,
    library_degree,
    library_of,
    paddle_conversion,
    size_of,
)
from paddle_tp.state.dense import WRAPPED_LINEARS, DenseModel
from paddle_tp.state.entries import assign, local_entries
from paddle_tp.state.weight_files import (
    BFLOAT16,
    FLOAT_CODES,
    STEM,
    Draft,
    WeightFiles,
    read_config,
)

Rename: TypeAlias = Mapping[str, str] | Callable[[str], str] | None
_WRAPPED = re.compile(rf"\.({'|'.join(WRAPPED_LINEARS)})(?=\.(weight|bias)$)")
_COMPUTED = r"rotary_emb\.inv_freq$"  # older files hold it, and every model makes its own
_COMPARED = 1 << 22  # numbers at a time


class UnmatchedNames(NamedTuple):
    """The model's tensors that the folder lacks, and the folder's that the model lacks."""

    missing: list[str]
    unexpected: list[str]


def load_pretrained(
    model: Layer, folder: str | os.PathLike[str], *, rename: Rename = None, strict: bool = True
) -> UnmatchedNames:
    """Give each rank its shards of a Hugging Face folder's weights. All ranks must call it.

    A rank reads only its slices, one tensor at a time, and casts them to the model's dtypes. No
    tensor travels between ranks. The files may hold a linear's weight as [out, in], as those of
    `transformers` do, or as [in, out], as PaddleNLP's do.

    Args:
        model: any Layer on any layout, also inside fleet's wrappers or a library's `LoRAModel`.
        folder: holds `model.safetensors`, or `model.safetensors.index.json` and its files.
        rename: a dict or a function from a key of the model's dense state dict to the file's name.
            Other names stay, or follow the rules of a PaddleNLP or PaddleFormers class.
        strict: refuse missing and unexpected names. Adapters may always be missing.

    Returns:
        The lists `(missing, unexpected)`.

    Raises:
        ValueError: on every rank, with nothing changed, for a file or tensor that is missing, cut,
            of the wrong shape or quantised. It names that file or tensor.
    """
    world = world_group()
    with Agreement(world, "load_pretrained") as agreement:
        agreement.same(strict=_checks.flag("strict", strict))
        model = unwrap(model, adapters=True)
        entries = local_entries(model)
    return load_into(DenseModel(model, entries), world, folder, rename=rename, strict=strict)


def save_pretrained(
    model: Layer,
    folder: str | os.PathLike[str],
    *,
    rename: Rename = None,
    dtype: Any = None,
    max_shard_size: int = 2**30,
) -> None:
    """Write the dense model as a folder that `transformers` opens. All ranks must call it.

    The ranks gather one tensor at a time, and the first of them holds and writes one file at a
    time. A tied weight is stored once, and `model.config` goes along. The folder keeps its old
    weights until the new ones are whole, and keeps its other files, such as a tokenizer's.

    Args:
        model: any Layer on any layout. A library's adapters must be merged, and are left out.
        folder: where the first rank writes.
        rename: as in `load_pretrained`.
        dtype: that of the stored floating-point tensors. None keeps the model's.
        max_shard_size: the bytes of a file. Only a larger tensor exceeds it.

    Raises:
        ValueError: on every rank, if the folder cannot be written.
        RuntimeError: after 50 seconds, if other ranks do not call it.
    """
    roll_call(world := world_group(), "save_pretrained")
    with Agreement(world, "save_pretrained"):
        dtype = None if dtype is None else paddle.base.data_feeder.convert_dtype(dtype)
        dtype = "bfloat16" if dtype == "uint16" else dtype
        if dtype is not None:
            _checks.choice("dtype", dtype, FLOATS)
        _checks.integer("max_shard_size", max_shard_size, minimum=1)
        given, model = unwrap(model), unwrap(model, adapters=True)
        merged = _merged_adapters(given, model)
        entries = {k: e for k, e in local_entries(model).items() if id(e.tensor) not in merged}
    dense = DenseModel(model, entries)
    with Agreement(world, "save_pretrained: names"):
        conversion = _hugging_face(dense, rename)
        for name, tensor in dense.tensors.items():
            if name != min(tensor.names, key=lambda each: "head" in each):
                del conversion.pieces[name]
        config = _config_of(dense, dtype, Path(folder))
    write(dense, conversion, world, folder, dtype=dtype, file_size=max_shard_size, config=config)


class StoredModel:
    """A folder that has been checked against a model. Nothing here communicates."""

    def __init__(
        self, dense: DenseModel, files: WeightFiles, rename: Rename = None, strict: bool = True
    ) -> None:
        self._dense, self._files = dense, files
        self._conversion = _choose(dense, files, rename)
        pieces = self._conversion.pieces
        lacking = {
            name: [piece.stored for piece in own if piece.stored not in files.tensors]
            for name, own in pieces.items()
        }
        # For each of the model's names, those of its tensor under which the folder has it.
        self._found = {
            name: [each for each in tensor.names if not lacking[each]]
            for name, tensor in dense.tensors.items()
        }
        used = {p.stored: p for name in pieces if not lacking[name] for p in pieces[name]}
        for piece in used.values():
            self._check(piece)
        missing = [name for name, found in self._found.items() if not found]
        unexpected = [name for name in files.tensors if not (name in used or self._is_spare(name))]
        if strict and (needed := [name for name in missing if not dense.tensors[name].is_adapter]):
            others = f" Instead it has {unexpected[:3]}: see rename." if unexpected else ""
            raise ValueError(
                f"{files.folder} lacks {len(needed)} of the model's tensors, such as "
                f"{[lacking[name][0] for name in needed[:3]]}.{others}"
            )
        if strict and unexpected:
            raise ValueError(
                f"The model has no place for {len(unexpected)} tensors of {files.folder}, such as "
                f"{unexpected[:3]}."
            )
        self.unmatched = UnmatchedNames(missing, unexpected)
        for name, entry in dense.entries.items():
            if name in self._found[name][1:]:
                first = self._found[name][0]
                if not _same(*(self._read(each, entry.placement) for each in (first, name))):
                    raise ValueError(
                        f"{first} and {name} are one tied tensor in the model, but {files.folder} "
                        "holds them with different values."
                    )

    @property
    def names(self) -> list[str]:
        """One name for each of this rank's tensors that the folder has, the largest first.

        In that order, the copies that are on their way add least to a growing model's peak.
        """
        own = [name for name in self._dense.entries if self._found[name][:1] == [name]]
        return sorted(own, key=lambda name: -math.prod(self._dense.tensors[name].shape))

    def shard(self, name: str) -> Tensor:
        """This rank's part of a tensor, in the model's dtype and on the current device."""
        return to_tensor(self._read(name, self._dense.entries[name].placement))

    def _read(self, name: str, placement: Placement) -> np.ndarray:
        tensor = self._dense.tensors[name]
        ranges = self._conversion.ranges(name, tensor.shape, placement.ranges)
        shard = np.empty([sum(b - a for a, b in own) for own in ranges], tensor.dtype)
        copies: dict[str, list[Any]] = {}
        for piece in self._conversion.pieces[name]:
            for held, stored in piece.within(ranges):
                copies.setdefault(piece.stored, []).append((stored, held, piece.axes))
        for stored_name, own in copies.items():
            boxes = self._files.read(stored_name, [stored for stored, _, _ in own])
            for values, (_, held, axes) in zip(boxes, own, strict=True):
                shard[held] = values.transpose([axes.index(axis) for axis in range(len(axes))])
        return shard.reshape(placement.shape)

    def _check(self, piece: Piece) -> None:
        stored, tensor = self._files.tensors[piece.stored], self._dense.tensors[piece.name]
        if (stored.code in FLOAT_CODES) != (tensor.dtype in FLOATS) or stored.code[:2] == "F8":
            raise ValueError(
                f"{stored.path} holds {piece.stored} as {stored.code}, and the model's is "
                f"{tensor.dtype}. Quantised weights cannot be loaded."
            )
        if stored.shape != piece.stored_shape:
            raise ValueError(
                f"{stored.path} holds {piece.stored} with shape {list(stored.shape)}, but the "
                f"model needs {list(piece.stored_shape)}."
            )

    def _is_spare(self, name: str) -> bool:
        """Whether a stored tensor tells nothing new, as the head of a model that has none."""
        ignored = getattr(self._dense.model, "_keys_to_ignore_on_load_unexpected", None) or ()
        if any(re.search(pattern, name) for pattern in (_COMPUTED, *ignored)):
            return True
        stored = self._files.tensors
        if len(shape := stored[name].shape) != 2 or not name.endswith("head.weight"):
            return False
        step = _COMPARED // max(shape[1], 1) + 1
        boxes = [(slice(at, min(at + step, shape[0])),) for at in range(0, shape[0], step)]
        return any(
            all(_same(*self._files.read(name, [b]), *self._files.read(table, [b])) for b in boxes)
            for table in self._conversion.by_stored()
            if table in stored and stored[table].shape == shape
        )


def load_into(
    dense: DenseModel, group: Group | None, folder: Any, stem: str = STEM, **options: Any
) -> UnmatchedNames:
    """No rank of `group` changes a tensor until all of them have checked the folder."""
    with Agreement(group, "load_pretrained: check"):
        stored = StoredModel(dense, WeightFiles(Path(folder), stem), **options)
    with ExitStack() as undo:
        with Agreement(group, "load_pretrained: read"):
            matches = [(dense.entries[name], [name]) for name in stored.names]
            with progress(None, "Loading", len(matches)) as bar:
                assign(matches, lambda name: (bar.update(), stored.shard(name))[1], undo)
        undo.pop_all()
    return stored.unmatched


def write(
    dense: DenseModel,
    conversion: Conversion,
    group: Group | None,
    folder: Any,
    *,
    dtype: str | None = None,
    file_size: int = 2**30,
    config: Mapping[str, Any] | None = None,
    native_stem: str | None = None,
) -> None:
    """The first rank of `group` writes. With a `native_stem`, in PaddleNLP's own format."""
    is_writer, stored = group is None or group.rank == 0, conversion.by_stored()
    files: list[list[str]] = [[]]
    dtypes, used = {}, 0
    for name, (piece, *_) in stored.items():
        own = dense.tensors[piece.name].dtype
        dtypes[name] = np.dtype(dtype if dtype and own in FLOATS else own)
        size = math.prod(piece.stored_shape) * dtypes[name].itemsize
        if used and used + size > file_size:
            files, used = [*files, []], 0
        files[-1].append(name)
        used += size

    gathered = functools.lru_cache(1)(dense.gather)  # a packed tensor gives several in a row
    # The outer agreement lets no rank return before the folder is whole, or as it was.
    with Agreement(group, "save_pretrained: end"), ExitStack() as held:
        with Agreement(group, "save_pretrained: start") as agreement:
            agreement.same(**{"The checksum of the files' names": checksum(repr(files).encode())})
            for name, pieces in stored.items():
                if sum(size_of(piece.box) for piece in pieces) != math.prod(pieces[0].stored_shape):
                    names = sorted({piece.name for piece in pieces})
                    raise ValueError(f"The model's {names} do not make up one tensor {name}.")
            if is_writer:
                draft = Draft(Path(folder), native_stem or STEM, len(files), bool(native_stem))
                held.enter_context(draft.opened())
        tensors: dict[str, np.ndarray] = {}
        last = {names[-1] for names in files if names}
        for name in progress(stored, "Saving"):
            sources = {n: gathered(n) for n in dict.fromkeys(p.name for p in stored[name])}
            with Agreement(group, "save_pretrained: write"):
                if is_writer:
                    tensors[name] = conversion.assemble(stored[name], sources, dtypes[name])
                    if name in last:
                        draft.write(tensors, "np" if native_stem else "pt")
                        tensors.clear()
        if is_writer:
            draft.commit(config)


def to_tensor(values: np.ndarray) -> Tensor:
    return paddle.to_tensor(values.view(np.uint16) if values.dtype == BFLOAT16 else values)


def progress(items: Iterable[Any] | None, verb: str, total: int | None = None) -> Any:
    """With a bar on the first rank, once it takes more than a second."""
    silent = paddle.distributed.get_rank() != 0
    return tqdm(items, f"{verb} weights", total, unit=" tensors", disable=silent, delay=1)


def _hugging_face(dense: DenseModel, rename: Rename) -> Conversion:
    if library_degree(dense.model) > 1:
        raise ValueError(
            f"The model's config asks for {library_of(dense.model)}'s own tensor parallelism, "
            "whose order of packed weights only that library knows. Use its own methods."
        )
    linears = {name for name, tensor in dense.tensors.items() if tensor.is_linear}
    return _renamed(hugging_face_conversion(dense.model, dense.shapes, linears), dense, rename)


def _renamed(conversion: Conversion, dense: DenseModel, rename: Rename) -> Conversion:
    if not (rename is None or callable(rename) or isinstance(rename, Mapping)):
        raise TypeError(f"rename must be a dict or a function, got {type(rename).__name__}.")
    for name, (piece, *_) in conversion.pieces.items():
        stored = rename(name) if callable(rename) else (rename or {}).get(name, name)
        if not isinstance(stored, str):
            raise TypeError(f"rename must give a string for {name}, got {stored!r}.")
        if stored != name:
            transposed = piece.axes == (1, 0) and name not in conversion.matrices
            whole = Piece.whole(name, dense.tensors[name].shape, stored, transposed)
            conversion.pieces[name] = [whole]
            conversion.matrices.discard(name)
    return conversion


def _choose(dense: DenseModel, files: WeightFiles, rename: Rename) -> Conversion:
    """Hugging Face's conventions or Paddle's, by the files' metadata, names and shapes."""
    native = _renamed(paddle_conversion(dense.model, dense.shapes, files.tensors), dense, rename)
    candidates = _hugging_face(dense, rename), native
    fitting = []
    for conversion in candidates:
        for name, (piece, *others) in conversion.pieces.items():
            if not others and piece.stored not in files.tensors:  # a linear inside an adapter
                bare = _WRAPPED.sub("", piece.stored)
                conversion.pieces[name] = [dataclasses.replace(piece, stored=bare)]
        shapes = {name: pieces[0].stored_shape for name, pieces in conversion.by_stored().items()}
        fitting.append({n for n, stored in files.tensors.items() if shapes.get(n) == stored.shape})
    signs = [
        _signs(files, ["pt"], fitting[0] - fitting[1]),
        _signs(files, ["np", "pd"], fitting[1] - fitting[0]),
    ]
    if all(signs):
        raise ValueError(
            f"{files.folder} mixes two conventions: {signs[0][0]} fits linear weights that are "
            f"stored as [out, in], but {signs[1][0]} fits Paddle's [in, out]."
        )
    if not any(signs) and any(
        candidates[0].pieces[name] != pieces and pieces[0].stored in fitting[1]
        for name, pieces in native.pieces.items()
    ):
        raise ValueError(
            f"Nothing tells whether {files.folder} holds linear weights as [out, in] or [in, out]: "
            'they are all square, and the metadata has no "format" of "pt" or "np".'
        )
    return candidates[bool(signs[1])]


def _signs(files: WeightFiles, formats: list[str], names: set[str]) -> list[str]:
    """What speaks for one convention: a format in the metadata, or tensors that fit only it."""
    stated = [f'the format "{k}" of {path}' for k, path in files.formats.items() if k in formats]
    return stated + [f"{name} of shape {list(files.tensors[name].shape)}" for name in sorted(names)]


def _same(first: np.ndarray, second: np.ndarray) -> bool:
    """Bit for bit."""
    return np.array_equal(first.reshape(-1).view(np.uint8), second.reshape(-1).view(np.uint8))


def _merged_adapters(given: Layer, model: Layer) -> set[int]:
    """The ids of a library's adapters. `transformers` would ignore any that are not merged."""
    layers = [each for each in model.sublayers() if isinstance(vars(each).get("merged"), bool)]
    if len(given.parameters()) > len(model.parameters()) or not all(x.merged for x in layers):
        raise ValueError(
            "The model has adapters that are not merged into its weights. Call model.merge() "
            "first, or save the adapters alone with model.save_pretrained."
        )
    named = (pair for layer in layers for pair in layer.named_parameters())
    return {id(x) for name, x in named if name not in ("weight", "bias")}


def _config_of(dense: DenseModel, dtype: str | None, folder: Path) -> dict[str, Any] | None:
    config: Any = getattr(dense.model, "config", None)
    if hasattr(config, "to_json_string"):
        values = json.loads(config.to_json_string())
    elif isinstance(config, Mapping):
        values = json.loads(json.dumps(dict(config), default=str))
    elif hasattr(config, "__dataclass_fields__"):
        values = json.loads(json.dumps(dataclasses.asdict(config), default=str))
    else:
        return None
    if "model_type" not in values:  # then it must not replace one that `transformers` can read
        is_writer = paddle.distributed.get_rank() == 0
        return None if is_writer and "model_type" in read_config(folder) else values
    largest = max(dense.tensors.values(), key=lambda tensor: math.prod(tensor.shape))
    values["dtype"] = values["torch_dtype"] = dtype or largest.dtype
    if library_of(dense.model):
        # The libraries leave out their own defaults, which are not those of `transformers`.
        values["tie_word_embeddings"] = bool(config.tie_word_embeddings)
        values["architectures"] = [architecture(dense.model)]
        values.pop("quantization_config", None)
    return values
