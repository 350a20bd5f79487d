"""Checkpoints that no rank has to hold whole, and that are whole or refused.

Each step that can fail on one rank runs inside an `Agreement`, so all ranks leave it together.
"""

import json
import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist

from paddle_tp._paddle.checkpoints import require_distributed_checkpoints, write_metadata
from paddle_tp.comm.agreement import Agreement, share_objects
from paddle_tp.comm.groups import world_group
from paddle_tp.comm.placement import Placement
from paddle_tp.state import shards
from paddle_tp.state.entries import (
    Entry,
    Names,
    assign,
    host_copy,
    local_entries,
    match,
)
from paddle_tp.state.folder import (
    commit,
    current_subfolder,
    drafting,
    naming,
    read_index,
    seal,
    verify,
)
from paddle_tp.state.generators import job_layout, random_states, set_random_states
from paddle_tp.state.optimizer import (
    PREFIX,
    is_power,
    optimizer_entries,
    scheduler_of,
    scheduler_state,
    set_scheduler_state,
)

_READ_ATTEMPTS = 5  # each after a save by another job has replaced what was being read


def save_checkpoint(
    folder: str | os.PathLike[str],
    model: paddle.nn.Layer,
    optimizer: Any = None,
    extra: Mapping[str, Any] | None = None,
) -> None:
    """Write each rank's shards and random states into `folder`. All ranks must call it.

    The checkpoint that is there stays whole until the new one is, and is then removed. No tensor
    travels between ranks, and one that several ranks hold is written once.

    Args:
        folder: one folder that all ranks see. Jobs that save into it at once take turns.
        model: any Layer, also inside fleet's wrappers.
        optimizer: its moments, master weights and learning-rate schedule go along, also under
            fleet's sharding stage 1.
        extra: anything that JSON can hold, such as the step. `load_checkpoint` returns the first
            rank's.

    Raises:
        ValueError: on every rank, if any rank cannot write its part, or if the folder holds a
            `checkpoint.json` that is not paddle_tp's.
    """
    world = world_group()
    with ExitStack() as undo:
        with Agreement(world, "save_checkpoint"):
            require_distributed_checkpoints()
            folder, entries = Path(folder), local_entries(model)
            slots = optimizer_entries(optimizer, entries, undo)
            once = {id(entry.tensor): name for name, entry in reversed(slots.items())}
            entries |= {name: slots[name] for name in reversed(once.values())}
            index = {"extra": dict(extra or {}), "scheduler": None, "layout": job_layout()}
            if (scheduler := scheduler_of(optimizer)) is not None:
                # ReduceOnPlateau keeps its best metric as it came, which may be NumPy's number.
                text = json.dumps(scheduler_state(scheduler), default=lambda x: x.item())
                index["scheduler"] = json.loads(text)
            json.dumps(index)
            listing, states = shards.listing(entries), json.dumps(random_states(model))
        # The outer agreement lets no rank return before a failed save is cleared away.
        with Agreement(world, "save_checkpoint: end"), ExitStack() as held:
            with Agreement(world, "save_checkpoint: lock"):
                name = held.enter_context(drafting(folder)).name if dist.get_rank() == 0 else None
            names, listings = zip(*share_objects([name, listing], world), strict=True)
            draft = folder / names[0]
            with Agreement(world, "save_checkpoint: write"):
                index["tensors"] = tensors = shards.dense_tensors(listings)
                files = shards.plan_files(listings)
                shards.check_whole(files, tensors)
                sealed = _write(draft, entries, files, index, states)
            sealed = {k: v for own in share_objects(sealed, world) for k, v in own.items()}
            if dist.get_rank() == 0:
                commit(draft, index, sealed)


def load_checkpoint(
    folder: str | os.PathLike[str], model: paddle.nn.Layer, optimizer: Any = None
) -> dict[str, Any]:
    """Load what `save_checkpoint` wrote on any layout. All ranks must call it.

    Each rank reads its shards into host memory and verifies their checksums before any changes
    its model. On the layout that saved, the random states and dropout streams are restored too.

    Args:
        folder: the checkpoint's folder, which may be read-only.
        model: any Layer, also inside fleet's wrappers. Values are cast to its dtypes.
        optimizer: one of the kind that was saved, or None to load the model alone.

    Returns:
        The `extra` that was saved.

    Raises:
        ValueError: on every rank, with nothing changed, if any rank finds a file missing or
            damaged, or the checkpoint does not fit the model or the optimizer.
    """
    world = world_group()
    with ExitStack() as undo:
        with Agreement(world, "load_checkpoint"):
            require_distributed_checkpoints()
            folder, entries = Path(folder), local_entries(model)
            entries |= optimizer_entries(optimizer, entries, undo)
        stored = _read_latest(folder, entries, Names.of(model, entries, world))
        with Agreement(world, "load_checkpoint: assign"):
            if (scheduler := scheduler_of(optimizer)) is not None:
                if stored.index["scheduler"] is None:
                    raise ValueError(
                        f"The optimizer has a learning-rate schedule, and {folder} has none."
                    )
                undo.callback(set_scheduler_state, scheduler, scheduler_state(scheduler))
                set_scheduler_state(scheduler, stored.index["scheduler"])
            assign(stored.matches, lambda name: host_copy(*stored.shards.pop(name)), undo)
            if stored.random_states is not None:
                undo.callback(set_random_states, model, random_states(model))
                set_random_states(model, stored.random_states)
        undo.pop_all()
    return stored.index["extra"]


@dataclass(frozen=True)
class _Stored:
    """This rank's part of a checkpoint, verified and in host memory."""

    index: dict[str, Any]
    matches: list[tuple[Entry, list[str]]]
    shards: dict[str, tuple[np.ndarray, str]]  # with the stored dtype
    random_states: dict[str, Any] | None


def _write(
    draft: Path,
    entries: Mapping[str, Entry],
    files: Mapping[str, shards.ShardFile],
    index: Mapping[str, Any],
    states: str,
) -> dict[str, Any]:
    """Write this rank's files, and return their sizes and checksums."""
    rank = dist.get_rank()
    if not draft.is_dir():
        raise ValueError(
            f"All ranks must save into one shared folder, but rank {rank} does not find in "
            f"{draft.parent} the subfolder that rank 0 has just created."
        )
    sealed = {
        name: shards.write_file(draft / name, file.blocks, entries)
        for name, file in files.items()
        if file.writer == rank
    }
    with naming("write", path := draft / _random_file()):
        path.write_text(states, "utf-8")
        sealed[path.name] = seal(path)
    if rank == 0:
        with naming("write", path := draft / shards.METADATA):
            write_metadata(path, {name: f.blocks for name, f in files.items()}, index["tensors"])
            sealed[path.name] = seal(path)
    return sealed


def _read_latest(folder: Path, entries: Mapping[str, Entry], ours: Names) -> _Stored:
    """A reader takes no lock, so it starts again if a save removes the files under it."""
    for _ in range(_READ_ATTEMPTS - 1):
        before = current_subfolder(folder)
        try:
            return _read(folder, entries, ours)
        except ValueError:
            if not any(share_objects(current_subfolder(folder) != before, world_group())):
                raise
    return _read(folder, entries, ours)


def _read(folder: Path, entries: Mapping[str, Entry], ours: Names) -> _Stored:
    world = world_group()
    with Agreement(world, "load_checkpoint: read") as agreement, naming("load", folder):
        index = read_index(folder)
        agreement.same(**{"The checkpoint": index["folder"]})
        subfolder, tensors = folder / index["folder"], index["tensors"]
        names = ours.stored([name for name in tensors if not name.startswith(PREFIX)])
        slots = ours.stored([name for name in tensors if name.startswith(PREFIX)], PREFIX)
        names |= {name: stored for name, stored in slots.items() if name in ours.known}
        shapes = {name: tensors[stored][0] for name, stored in names.items()}
        own = {name: stored for name, stored in names.items() if name in entries}
        wanted = {stored: entries[name] for name, stored in own.items()}
        # Format 1 holds just one shard of NAdam's and RAdam's powers, of which one entry is read.
        powers = [name for name in own if index["format"] == 1 and is_power(name)]
        for name in powers:
            corner = Placement((1,) * len(shapes[name]), ())
            wanted[own[name]] = Entry(entries[name].tensor, corner)
            shapes[name] = entries[name].placement.dense_shape
        matches = match(entries, ours.known, shapes)
        values, verified = shards.read_shards(subfolder, index, wanted)
        for name in powers:
            values[own[name]] = np.full(entries[name].tensor.shape, values[own[name]].flat[0])
        states = None
        if index["layout"] == job_layout():
            verify(path := subfolder / _random_file(), index)
            with naming("read", path):
                states = json.loads(path.read_bytes())
            verified.add(path.name)
    # The ranks share out the files that none of them needs, so that any damage is reported.
    done = {name for own_names in share_objects(sorted(verified), world) for name in own_names}
    with Agreement(world, "load_checkpoint: verify"):
        for name in sorted(set(index["files"]) - done)[dist.get_rank() :: dist.get_world_size()]:
            verify(subfolder / name, index)
    found = {name: (values[s], tensors[s][1]) for name, s in own.items() if s in values}
    filled = [(entry, names) for entry, names in matches if names[0] in found]  # not mere padding
    return _Stored(index, filled, found, states)


def _random_file() -> str:
    return f"random-{dist.get_rank()}.json"
