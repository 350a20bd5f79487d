"""A checkpoint's folder: its index, its checksums, and the atomic change to a new checkpoint.

`checkpoint.json` names the subfolder that holds the files. A save fills a new subfolder and then
replaces the index, so a save that dies leaves the last checkpoint. Savers take turns by a lock.
"""

import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

FORMAT = 2
INDEX = "checkpoint.json"
LOCK = "checkpoint.lock"
LOCK_SECONDS = 600  # the other ranks wait meanwhile, and their collective gives up after 1800
_SUBFOLDER = re.compile(r"state-[0-9a-f]{32}")


class StorageError(ValueError, OSError):
    """A ValueError like every refusal, and like what the other ranks raise, and an OSError too."""


@contextmanager
def naming(verb: str, path: Path) -> Iterator[None]:
    """Name the file in any error. Unpickling a damaged one can raise almost anything."""
    try:
        yield
    except StorageError:
        raise
    except Exception as error:
        cause = error if isinstance(error, ValueError | OSError) else repr(error)
        raise StorageError(f"Cannot {verb} {path}: {cause}") from error


def read_index(folder: Path) -> dict[str, Any]:
    """The index of a checkpoint whose files are all there. Their contents are not read."""
    if (index := _own_index(folder)) is None:
        raise StorageError(f"{folder} holds no checkpoint: there is no {INDEX}.")
    with naming("read", folder / INDEX):
        if index["format"] > 1 or "checksum" in index:
            if index.pop("checksum") != _checksum(index):
                raise StorageError(f"{folder / INDEX} is damaged: its checksum does not match.")
        else:
            index |= {"sha256": None, "layout": None}
        if missing := sorted({"extra", "scheduler", "tensors", "files"} - set(index)):
            raise StorageError(f"{folder / INDEX} is damaged: it lacks {missing}.")
        _check_sizes(folder / index["folder"], index["files"])
    return index


def current_subfolder(folder: Path) -> str | None:
    """What the index names now, or None if that cannot be told."""
    with suppress(ValueError):
        return (_own_index(folder) or {}).get("folder")
    return None


def verify(path: Path, index: Mapping[str, Any]) -> None:
    with naming("read", path):
        if index["sha256"] is not None and _sha256(path) != index["sha256"][path.name]:
            raise StorageError(f"{path} is damaged: its checksum does not match.")


def seal(path: Path) -> tuple[int, str]:
    """Flush a file that was just written to the disk, and return its size and checksum."""
    _sync(path)
    return path.stat().st_size, _sha256(path)


@contextmanager
def drafting(folder: Path) -> Iterator[Path]:
    """Hold the folder's lock, and a new subfolder that is removed unless it was committed."""
    _own_index(folder)  # before anything is created beside a stranger's file
    lock, draft = filelock.FileLock(folder / LOCK), folder / f"state-{uuid.uuid4().hex}"
    with naming("save into", folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=LOCK_SECONDS)
        except filelock.Timeout:
            raise StorageError(
                f"Another save has held {folder / LOCK} for {LOCK_SECONDS} seconds."
            ) from None
    try:
        with naming("create", draft):
            draft.mkdir()
        yield draft
    finally:
        with suppress(ValueError):  # an index that cannot be read might name the draft
            if (_own_index(folder) or {}).get("folder") != draft.name:
                shutil.rmtree(draft, ignore_errors=True)
        lock.release()


def commit(draft: Path, index: Mapping[str, Any], sealed: Mapping[str, Any]) -> None:
    """Make `draft` the checkpoint, and remove older ones. `sealed` holds each file's `seal`."""
    folder, sizes = draft.parent, {name: size for name, (size, _) in sealed.items()}
    digests = {name: digest for name, (_, digest) in sealed.items()}
    index = {"format": FORMAT, **index, "folder": draft.name, "files": sizes, "sha256": digests}
    with naming("write", folder / INDEX):
        _check_sizes(draft, sizes)
        index = json.loads(json.dumps(index))  # as a reader will see it
        (draft / INDEX).write_text(json.dumps(index | {"checksum": _checksum(index)}), "utf-8")
        for path in (draft / INDEX, draft, folder):
            _sync(path)
        (draft / INDEX).replace(folder / INDEX)
        _sync(folder)
    with suppress(OSError):  # the next save removes what is left
        for old in folder.iterdir():
            if old != draft and _SUBFOLDER.fullmatch(old.name):
                shutil.rmtree(old, ignore_errors=True)


def _own_index(folder: Path) -> dict[str, Any] | None:
    """None if there is no index. A stranger's, or one of a later format, is refused."""
    path = folder / INDEX
    with naming("read", path):
        if not path.exists():
            return None
        text = path.read_bytes()
    try:
        index = json.loads(text)
        ours = type(index["format"]) is int and _SUBFOLDER.fullmatch(index["folder"])
    except (ValueError, KeyError, TypeError):
        ours = False
    if not ours:
        raise StorageError(f"{path} is damaged, or is not paddle_tp's. It was left as it is.")
    if not 1 <= index["format"] <= FORMAT:
        raise StorageError(f"{path} has format {index['format']}, not {FORMAT}. Upgrade paddle_tp.")
    return index


def _check_sizes(subfolder: Path, sizes: Mapping[str, int]) -> None:
    for name, size in sizes.items():
        path = subfolder / name
        if not path.is_file() or path.stat().st_size != size:
            raise StorageError(f"The checkpoint is incomplete: {path} should have {size} bytes.")


def _checksum(index: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(index, sort_keys=True).encode()).hexdigest()


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
