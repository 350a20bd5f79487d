"""Checkpoints that no rank has to hold whole, and that are whole or refused.

Each step that can fail on one rank runs inside an `Agreement`, so all ranks leave it together.
"""

import json
import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import paddle
import paddle.distributed as dist
from paddle import Tensor

from paddle_tp._paddle.checkpoints import write_metadata
from paddle_tp._paddle.groups import hybrid_group
from paddle_tp._paddle.modes import device_type, is_eager_parameter
from paddle_tp._paddle.optimizers import check_storable, innermost
from paddle_tp._paddle.tensors import to_host
from paddle_tp.comm.agreement import Agreement, share_objects
from paddle_tp.comm.groups import world_group
from paddle_tp.comm.placement import Placement
from paddle_tp.comm.random_streams import random_states, set_random_states
from paddle_tp.state import shards
from paddle_tp.state.entries import Entry, Names, assign, local_entries, match
from paddle_tp.state.folder import (
    commit,
    current_subfolder,
    drafting,
    naming,
    read_index,
    seal,
    verify,
)
from paddle_tp.state.optimizer import (
    PREFIX,
    is_power,
    optimizer_entries,
    scheduler_of,
    scheduler_state,
    set_scheduler_state,
)
from paddle_tp.state.spread import catch_up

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
            folder, entries = Path(folder), _entries(model, optimizer)
            parameters = {k: x.tensor for k, x in entries.items() if is_eager_parameter(x.tensor)}
            frozen = [name for name, p in parameters.items() if p.stop_gradient]
            slots = optimizer_entries(optimizer, entries, undo)
            once = {id(entry.tensor): name for name, entry in reversed(slots.items())}
            entries |= {name: slots[name] for name in reversed(once.values())}
            index: dict[str, Any] = {
                "extra": dict(extra or {}),
                "scheduler": None,
                "layout": _job_layout(),
            }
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
            names, listings, frozens = zip(
                *share_objects([name, listing, frozen], world), strict=True
            )
            if optimizer is not None:
                index["frozen"] = sorted({name for own in frozens for name in own})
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

    All files are verified before any rank changes its model, which then happens one tensor at a
    time. On the layout that saved, the random states and dropout streams are restored too.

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
    with Agreement(world, "load_checkpoint"):
        folder, entries = Path(folder), _entries(model, optimizer)
    ours = Names.of(model, entries, world)
    # A reader takes no lock, so it starts again if a save removes the files under it.
    for _ in range(_READ_ATTEMPTS - 1):
        before = current_subfolder(folder)
        try:
            return _load(folder, model, optimizer, entries, ours)
        except ValueError:
            if not any(share_objects(current_subfolder(folder) != before, world)):
                raise
    return _load(folder, model, optimizer, entries, ours)


def _entries(model: paddle.nn.Layer, optimizer: Any) -> dict[str, Entry]:
    entries = local_entries(model)
    if optimizer is not None:
        check_storable(optimizer)
    return entries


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


def _load(
    folder: Path, model: paddle.nn.Layer, optimizer: Any, entries: Mapping[str, Entry], ours: Names
) -> dict[str, Any]:
    world = world_group()
    with ExitStack() as undo:
        with Agreement(world, "load_checkpoint: read") as agreement, naming("load", folder):
            index = read_index(folder)
            agreement.same(**{"The checkpoint": index["folder"]})
            subfolder, tensors = folder / index["folder"], index["tensors"]
            names = ours.stored([name for name in tensors if not name.startswith(PREFIX)])
            slots = ours.stored([name for name in tensors if name.startswith(PREFIX)], PREFIX)
            stateful = {name[len(PREFIX) :].rpartition("/")[0] for name in slots}
            frozen = set(index.get("frozen", ()))
            entries = {**entries, **optimizer_entries(optimizer, entries, undo, stateful, frozen)}
            names |= {name: stored for name, stored in slots.items() if name in entries}
            shapes = {name: tensors[stored][0] for name, stored in names.items()}
            wanted = {stored: entries[name] for name, stored in names.items() if name in entries}
            # Format 1 holds just one shard of NAdam's and RAdam's powers, and one entry is read.
            powers = {name for name in names if index["format"] == 1 and is_power(name)}
            for name in powers:
                corner = Placement((1,) * len(shapes[name]), ())
                wanted[names[name]] = Entry(entries[name].tensor, corner)
                shapes[name] = entries[name].placement.dense_shape
            matches = match(entries, ours.known | set(entries), shapes)
            reader = shards.Reader(subfolder, index, wanted)
            states = None
            if index["layout"] == _job_layout():
                verify(path := subfolder / _random_file(), index)
                with naming("read", path):
                    states = json.loads(path.read_bytes())
                reader.verified.add(path.name)
        # The ranks share out the files that none of them needs, so that any damage is reported.
        done = {name for own in share_objects(sorted(reader.verified), world) for name in own}
        with Agreement(world, "load_checkpoint: verify"), naming("load", folder):
            for name in sorted(set(index["files"]) - done)[
                dist.get_rank() :: dist.get_world_size()
            ]:
                verify(subfolder / name, index)
            _load_schedule(optimizer, index["scheduler"], folder, undo)

        def shard(name: str) -> Tensor:
            values = reader.read(names[name])
            if name in powers:
                return paddle.full(entries[name].tensor.shape, to_host(values).item(), values.dtype)
            return values

        with Agreement(world, "load_checkpoint: assign"), naming("load", folder):
            assign(matches, shard, undo)
            if states is not None:
                undo.callback(set_random_states, model, random_states(model))
                set_random_states(model, states)
        undo.pop_all()
    if optimizer is not None:
        catch_up(innermost(optimizer), masters=False)
    return index["extra"]


def _load_schedule(optimizer: Any, state: Any, folder: Path, undo: ExitStack) -> None:
    if (scheduler := scheduler_of(optimizer)) is not None:
        if state is None:
            raise ValueError(f"The optimizer has a learning-rate schedule, and {folder} has none.")
        undo.callback(set_scheduler_state, scheduler, scheduler_state(scheduler))
        set_scheduler_state(scheduler, state)


def _job_layout() -> dict[str, Any]:
    """What must be unchanged for a rank's random states to mean the same in another job."""
    degrees = {}
    if (hybrid := hybrid_group()) is not None:
        topology = hybrid.topology()
        degrees = {axis: topology.get_dim(axis) for axis in topology.get_hybrid_group_names()}
    return {
        "device": device_type(),
        "ranks": dist.get_world_size(),
        "degrees": [[axis, degree] for axis, degree in degrees.items() if degree > 1],
    }


def _random_file() -> str:
    return f"random-{dist.get_rank()}.json"
