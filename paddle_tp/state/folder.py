"""A checkpoint's folder: its index, its checksums, and the atomic change to a new checkpoint.

`checkpoint.json` names the subfolder that holds the files. A save fills a new subfolder and then
replaces the index, so a save that dies leaves the last checkpoint.

Savers take turns by a lock, but nothing is lost without one. A save begins by creating the file
that will become its index, and whoever removes a subfolder deletes that file first. From then on
the subfolder either is named by the index already, or can never be.
"""

import errno
import fcntl
import hashlib
import json
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

FORMAT = 2
INDEX = "checkpoint.json"
LOCK = "checkpoint.lock"
LOCK_SECONDS = 600  # the other ranks wait meanwhile, and their collective gives up after 1800
_SUBFOLDER = re.compile(r"state-[0-9a-f]{32}")
_UNSUPPORTED = {errno.EINVAL, errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}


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
    sync(path)
    return path.stat().st_size, _sha256(path)


def sync(path: Path) -> None:
    """Flush a file or a folder to the disk, where the file system can."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)


@contextmanager
def drafting(folder: Path) -> Iterator[Path]:
    """Hold the folder's lock, and a new subfolder that is removed unless it was committed."""
    _own_index(folder)  # before anything is created beside a stranger's file
    draft = folder / f"state-{uuid.uuid4().hex}"
    with ExitStack() as stack:
        with naming("save into", folder):
            folder.mkdir(parents=True, exist_ok=True)
            _lock(stack.enter_context((folder / LOCK).open("ab")))
            sync(folder)  # an older checkpoint may go only once the index is on the disk
            for remains in _subfolders(folder):
                _discard(remains)
            stack.callback(_discard, draft)
            _next_index(draft).touch()
            draft.mkdir()
        yield draft


def commit(draft: Path, index: Mapping[str, Any], sealed: Mapping[str, Any]) -> None:
    """Make `draft` the checkpoint, and remove older ones. `sealed` holds each file's `seal`."""
    folder, sizes = draft.parent, {name: size for name, (size, _) in sealed.items()}
    digests = {name: digest for name, (_, digest) in sealed.items()}
    index = {"format": FORMAT, **index, "folder": draft.name, "files": sizes, "sha256": digests}
    with naming("write", folder / INDEX):
        index = json.loads(json.dumps(index))  # as a reader will see it
        try:
            with _next_index(draft).open("r+", encoding="utf-8") as file:
                json.dump(index | {"checksum": _checksum(index)}, file)
            _check_sizes(draft, sizes)
            for path in (_next_index(draft), draft, folder):
                sync(path)
            _next_index(draft).replace(folder / INDEX)
        except FileNotFoundError:
            raise StorageError(
                f"Another save into {folder} has begun since this one did, and has cancelled it."
            ) from None
        sync(folder)
    with suppress(OSError):  # the next save removes what is left
        for old in _subfolders(folder):
            if not _next_index(old).exists():
                _discard(old)


def _lock(file: IO[bytes]) -> None:
    """The lock ends when the file is closed, or its process dies."""
    deadline = time.monotonic() + LOCK_SECONDS
    while time.monotonic() < deadline:
        try:
            return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            time.sleep(0.05)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
            return None
    raise StorageError(f"Another save has held {file.name} for {LOCK_SECONDS} seconds.")


def _next_index(subfolder: Path) -> Path:
    return subfolder.with_name(f".{subfolder.name}.json")


def _subfolders(folder: Path) -> set[Path]:
    """Also those of which only the next index was made."""
    names = (path.name.removeprefix(".").removesuffix(".json") for path in folder.iterdir())
    return {folder / name for name in names if _SUBFOLDER.fullmatch(name)}


def _discard(subfolder: Path) -> None:
    """Remove it, unless it is the checkpoint. An index that cannot be read might name it."""
    with suppress(OSError):
        _next_index(subfolder).unlink(missing_ok=True)
        if (_own_index(subfolder.parent) or {}).get("folder") != subfolder.name:
            shutil.rmtree(subfolder, ignore_errors=True)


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
