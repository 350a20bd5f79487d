"""A model's tensors under their dense names, and how stored values find their way into them."""

import functools
import hashlib
import math
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import IO

import numpy as np
import paddle
from paddle import Tensor

from paddle_tp._paddle.checkpoints import WRAPPER_PREFIX
from paddle_tp._paddle.groups import Group
from paddle_tp._paddle.lazy import is_lazy
from paddle_tp._paddle.modes import dtype_name, has_data, is_eager_parameter
from paddle_tp._paddle.tensors import cast, host_view, on_device, to_host
from paddle_tp._paddle.wrappers import is_pipe, unwrap
from paddle_tp.comm.agreement import share_objects
from paddle_tp.comm.groups import stage_group
from paddle_tp.comm.placement import Placement, placement_of
from paddle_tp.nn.sharded import layer_group, placements_of
from paddle_tp.state.stepping import note_load

BACKUP_BYTES = 64 << 20  # of the values that a load replaces, so many stay in memory
_SPARE_BYTES = 2 << 30  # what the others must leave free on the disk of temporary files


@dataclass(frozen=True)
class Entry:
    tensor: Tensor
    placement: Placement
    # Under sharding with `split_param`, `tensor` is a slice of the flattened, zero-padded shard.
    flat_offset: int | None = None
    is_new: bool = False  # made for this load, and dropped if it fails


def local_entries(model: paddle.nn.Layer, *, lazy: bool = False) -> dict[str, Entry]:
    """This rank's parameters and buffers, under the names that they have on every layout.

    With `lazy`, the parameters may have been made under `LazyGuard`.
    """
    given, model = model, unwrap(model)
    parts = model.named_parts() if hasattr(model, "named_parts") else {"": model}
    if is_pipe(given) and "" in parts and given.get_num_virtual_stages() > 1:
        raise ValueError(
            "An interleaved PipelineLayer names its parameters by layout. Build it as a "
            "paddle_tp.pipeline.PipelineLM, whose names do not change."
        )
    placements: dict[int, Placement] = {}
    groups: dict[int, Group] = {}
    for layer in model.sublayers(include_self=True):
        placements |= {id(getattr(layer, name)): p for name, p in placements_of(layer).items()}
        if isinstance(group := getattr(layer, "model_parallel_group", None), Group):
            groups |= {id(p): group for p in layer.parameters(include_sublayers=False)}
    # After `amp.decorate(save_dtype=...)` a state dict holds casts, named as their originals.
    originals = {x.name: x for x in (*model.parameters(), *model.buffers())}
    held, entries = {id(x) for x in originals.values()}, {}
    for prefix, part in parts.items():
        for name, x in part.state_dict().items():
            x = x if id(x) in held or is_eager_parameter(x) else originals.get(x.name, x)
            if not (lazy and is_lazy(x)):
                _check_plain(prefix + name, x)
            placement = placements.get(id(x)) or placement_of(x)
            entries[prefix + name] = Entry(
                x, placement or _foreign(prefix + name, x, groups.get(id(x)))
            )
    return entries


def stages_of(model: paddle.nn.Layer) -> Group | None:
    """The group over whose ranks the model's layers are spread, if they are."""
    return stage_group() if any(map(is_pipe, model.sublayers(include_self=True))) else None


@dataclass(frozen=True)
class Names:
    """Those of all ranks' tensors."""

    known: set[str]
    # A wrapper's state dict names the tensors by attribute, past a model's own way to name them.
    by_attribute: dict[str, str]

    @classmethod
    def of(
        cls, model: paddle.nn.Layer, entries: Mapping[str, Entry], group: Group | None
    ) -> "Names":
        first = {id(entry.tensor): name for name, entry in reversed(list(entries.items()))}
        own = {
            name: first[id(x)]
            for name, x in paddle.nn.Layer.state_dict(unwrap(model)).items()
            if id(x) in first and not (name in entries and entries[name].tensor is x)
        }
        known: set[str] = set()
        by_attribute: dict[str, str] = {}
        for names, renamed in share_objects([list(entries), own], group):
            known |= set(names)
            by_attribute |= renamed
        return cls(known, by_attribute | own)  # stages may differ in what they call a tied weight

    def stored(self, stored: Collection[str], prefix: str = "") -> dict[str, str]:
        """The stored names, by the model's: they may be those of fleet's wrappers.

        With a `prefix`, they are an optimizer's, as in prefix + tensor + "/" + kind.
        """
        names = {}
        for name in stored:
            own, slash, kind = name[len(prefix) :].rpartition("/") if prefix else (name, "", "")
            inner = own
            while inner.startswith(WRAPPER_PREFIX) and inner not in self.known:
                inner = inner[len(WRAPPER_PREFIX) :]
            own = own if inner == own else self.by_attribute.get(inner, inner)
            names[prefix + own + slash + kind] = name
        return names


def match(
    entries: Mapping[str, Entry], known: set[str], stored: Mapping[str, Sequence[int]]
) -> list[tuple[Entry, list[str]]]:
    """Each of this rank's tensors, with the names under which it is stored.

    `known` holds the names of all ranks, and `stored` the dense shapes. A tied tensor has several
    names, and one of them is enough.
    """
    aliases: dict[int, list[str]] = {}
    for name, entry in entries.items():
        aliases.setdefault(id(entry.tensor), []).append(name)
    if missing := sorted(names[0] for names in aliases.values() if not stored.keys() & names):
        raise ValueError(f"The stored state lacks {len(missing)} tensors, such as {missing[:3]}.")
    if extra := sorted(set(stored) - known):
        raise ValueError(f"The model has no place for {len(extra)} tensors, such as {extra[:3]}.")
    for name, entry in entries.items():
        if name in stored and list(stored[name]) != list(entry.placement.dense_shape):
            raise ValueError(
                f"{name} is stored with shape {list(stored[name])}, but the dense model's is "
                f"{list(entry.placement.dense_shape)}."
            )
    return [(entries[names[0]], [n for n in names if n in stored]) for names in aliases.values()]


def assign(
    matches: Sequence[tuple[Entry, list[str]]], shard: Callable[[str], Tensor], undo: ExitStack
) -> None:
    """Set each tensor to `shard(name)`, one at a time. Closing `undo` puts the old values back.

    An optimizer's master weights follow at its next step. `set_value` copies a Tensor to where its
    target lies, which for Adam's powers of beta is the host even on a GPU; an array would move it.
    """
    backup = _Backup()
    for entry, names in matches:
        if 0 in entry.tensor.shape:
            continue
        if not entry.is_new and has_data(entry.tensor):
            undo.callback(backup.restore, entry.tensor, backup.keep(entry.tensor))
        digests = set()
        for name in names:
            value = cast(shard(name), dtype_name(entry.tensor))
            if len(names) > 1:
                digests.add(hashlib.sha256(host_values(value).data).digest())
            if len(digests) > 1:
                raise ValueError(
                    f"{names[0]} and {name} are one tied tensor in the model, but are stored "
                    "with different values."
                )
            if name == names[-1]:
                entry.tensor.set_value(value)
            del value  # before the next is read
        note_load(entry.tensor, undo)


def host_copy(x: Tensor | np.ndarray) -> Tensor:
    if isinstance(x, np.ndarray):
        return paddle.to_tensor(x, place=paddle.CPUPlace())
    host_view(result := host_empty(x.shape, dtype_name(x)))[...] = host_values(x)
    return result


def host_empty(shape: Sequence[int], dtype: str) -> Tensor:
    with on_device("cpu"):
        return paddle.empty(list(shape), dtype)


def host_values(x: Tensor) -> np.ndarray:
    """For reading, in C order. A tensor that lies so on the host is not copied."""
    return host_view(x) if x.place.is_cpu_place() and x.is_contiguous() else to_host(x)


class _Backup:
    """Old values. Beyond the first few they wait in a temporary file, if its disk has room."""

    def __init__(self) -> None:
        self._room = BACKUP_BYTES

    @functools.cached_property
    def _file(self) -> IO[bytes]:
        weakref.finalize(self, (file := tempfile.TemporaryFile()).close)  # noqa: SIM115
        return file

    def keep(self, x: Tensor) -> Tensor | int:
        """A copy, or where the values start in the file."""
        size = math.prod(x.shape) * x.element_size()
        if (
            size <= self._room
            or shutil.disk_usage(tempfile.gettempdir()).free < size + _SPARE_BYTES
        ):
            self._room -= size
            return host_copy(x)
        start = self._file.seek(0, os.SEEK_END)
        host_values(x).tofile(self._file)
        return start

    def restore(self, x: Tensor, kept: Tensor | int) -> None:
        if isinstance(kept, int):
            self._file.seek(kept)
            kept = host_empty(x.shape, dtype_name(x))
            self._file.readinto(host_view(kept).reshape(-1).view(np.uint8))  # type: ignore[attr-defined]
        x.set_value(kept)


def _check_plain(name: str, x: Tensor) -> None:
    if x.is_dist() or not x.is_dense() or (0 not in x.shape and not has_data(x)):
        raise ValueError(
            f"{name} is not a plain tensor with data: it is sparse, auto-parallel, lazily "
            "initialised, or was released by sharding stage 3."
        )
    if getattr(x, "no_sync", False) and paddle.distributed.get_world_size() > 1:
        raise ValueError(
            f"{name} is marked no_sync, so ranks hold different experts under this one name. "
            "Save each rank's own state_dict() instead."
        )


def _foreign(name: str, x: Tensor, group: Group | None) -> Placement:
    """A tensor of some other layer: whole, or split evenly as fleet's own layers mark theirs."""
    shape, group = list(x.shape), layer_group(group)
    if group is None or not getattr(x, "is_distributed", False):
        return Placement(tuple(shape), ())
    if (axis := getattr(x, "split_axis", None)) is None:
        raise ValueError(f"{name} is_distributed, but has no split_axis to say how.")
    shape[axis] *= group.nranks
    return Placement.even(shape, [(axis % len(shape), group)])
