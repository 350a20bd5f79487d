"""A Hugging Face folder of safetensors files: one file, or several with an index.

All values are NumPy arrays on the host. Nothing here communicates.
"""

import json
import shutil
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

import ml_dtypes
import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from paddle_tp.state.folder import naming, sync

STEM, CONFIG = "model", "config.json"
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)  # NumPy, and so safetensors, knows the name from here on
FLOAT_CODES = ("F64", "F32", "F16", "BF16", "U16")  # Paddle's arrays hold bfloat16 as uint16
_DRAFT = ".paddle_tp-draft-"


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    shape: tuple[int, ...]
    code: str  # safetensors' name of the dtype


class WeightFiles:
    """The tensors of a folder whose files are all there and whole. Only their headers are read.

    Attributes:
        formats: each "format" that a file's metadata states, with one such file.
    """

    def __init__(self, folder: Path, stem: str = STEM) -> None:
        self.folder = folder
        self.tensors: dict[str, StoredTensor] = {}
        self.formats: dict[str, Path] = {}
        single, index = (folder / name for name in _entry_files(stem))
        # As in transformers, a single file goes before an index.
        if single.exists() or single.is_symlink():
            self._add(single, None)
        elif index.exists() or index.is_symlink():
            for path, names in _read_index(index).items():
                self._add(path, names)
        elif folder.is_dir():
            raise ValueError(f"{folder} holds neither {single.name} nor {index.name}.")
        else:
            raise ValueError(
                f"{folder} is not a folder. For a model on the hub, pass what "
                "huggingface_hub.snapshot_download returns."
            )
        quantisation = read_config(folder).get("quantization_config")
        if isinstance(quantisation, dict) and (method := quantisation.get("quant_method")):
            raise ValueError(
                f"{folder / CONFIG} says that the weights are quantised, by {method}. Only plain "
                "floating-point weights can be loaded."
            )

    def _add(self, path: Path, names: Sequence[str] | None) -> None:
        with naming("read", path), safe_open(path, "numpy") as file:
            present = file.keys()
            if absent := sorted(set(names or ()) - set(present)):
                raise ValueError(f"it lacks {absent[0]}, which the index places there.")
            for name in names or present:
                tensor = file.get_slice(name)
                shape = tuple(tensor.get_shape())
                self.tensors[name] = StoredTensor(path, shape, tensor.get_dtype())
            self.formats.setdefault((file.metadata() or {}).get("format", ""), path)

    def read(self, name: str, boxes: Sequence[tuple[slice, ...]]) -> Iterator[np.ndarray]:
        """These boxes of a tensor. Its file is mapped only meanwhile, so its pages do not stay."""
        path = self.tensors[name].path
        with naming(f"read {name} from", path), safe_open(path, "numpy") as file:
            for box in boxes:
                values = file.get_slice(name)[box] if box else file.get_tensor(name)
                yield values.view(BFLOAT16) if values.dtype == np.uint16 else values


class Draft:
    """New files for a folder, which shows its old weights or its new ones at every moment.

    They are written into a hidden subfolder, and moved out under names that no old file has. The
    change is then one rename: of the single file, or of the index.
    """

    def __init__(self, folder: Path, stem: str, count: int, indexed: bool) -> None:
        self._folder, self._path = folder, folder / f"{_DRAFT}{uuid.uuid4().hex}"
        self._single, self._index = _entry_files(stem)
        self._weight_map: dict[str, str] = {}
        self._size, self._written = 0, 0
        parts = [f"{stem}-{n + 1:05d}-of-{count:05d}" for n in range(count)]
        taken = any((folder / f"{part}.safetensors").exists() for part in parts)
        suffix = f"-{self._path.name[-8:]}" if taken else ""
        self._parts = [f"{part}{suffix}.safetensors" for part in parts if indexed or count > 1]

    @contextmanager
    def opened(self) -> Iterator["Draft"]:
        is_new = not self._folder.exists()
        with naming("save into", self._folder):
            for killed in self._folder.glob(f"{_DRAFT}*"):
                shutil.rmtree(killed, ignore_errors=True)
            self._path.mkdir(parents=True)
        try:
            yield self
        finally:
            shutil.rmtree(self._path, ignore_errors=True)
            with suppress(OSError):
                if is_new:
                    self._folder.rmdir()  # only if it has stayed empty

    def write(self, tensors: dict[str, np.ndarray], file_format: str) -> None:
        """The next file."""
        name = self._parts[self._written] if self._parts else self._single
        with naming("write", self._folder / name):
            (path := self._path / name).touch()
            mode = path.stat().st_mode  # safetensors makes its files private
            save_file(tensors, path, {"format": file_format})
            path.chmod(mode)
            sync(path)
        self._written += 1
        self._weight_map |= dict.fromkeys(tensors, name)
        self._size += sum(x.nbytes for x in tensors.values())

    def commit(self, config: Mapping[str, Any] | None) -> None:
        """Other files in the folder, such as a tokenizer's, stay."""
        old: list[Path] = []
        with suppress(ValueError):
            old = [p for p in _read_index(self._folder / self._index) if p.suffix == ".safetensors"]
        index = {"metadata": {"total_size": self._size}, "weight_map": self._weight_map}
        texts = {CONFIG: config, self._index: index if self._parts else None}
        entry, other = (self._index, self._single) if self._parts else (self._single, self._index)
        with naming("save into", self._folder):
            for name, content in texts.items():
                if content is not None:
                    (self._path / name).write_text(json.dumps(content, indent=2) + "\n", "utf-8")
                    sync(self._path / name)
            for name in (*self._parts, entry, *([] if config is None else [CONFIG])):
                (self._path / name).replace(self._folder / name)
            (self._folder / other).unlink(missing_ok=True)
            sync(self._folder)
        for path in old:
            with suppress(OSError):
                if path.name not in (*self._parts, entry):
                    path.unlink()


def read_config(folder: Path) -> dict[str, Any]:
    """The folder's config, or nothing if it has none."""
    if not (path := folder / CONFIG).exists():
        return {}
    with naming("read", path):
        return dict(json.loads(path.read_bytes()))


def _entry_files(stem: str) -> tuple[str, str]:
    return f"{stem}.safetensors", f"{stem}.safetensors.index.json"


def _read_index(index: Path) -> dict[Path, list[str]]:
    """The tensors of each file. The names must stay in the folder, but may be a cache's links."""
    files: dict[Path, list[str]] = {}
    with naming("read", index):
        for name, file in json.loads(index.read_bytes())["weight_map"].items():
            if PurePath(file).is_absolute() or ".." in PurePath(file).parts:
                raise ValueError(f"it places {name} in {file}, outside the folder.")
            files.setdefault(index.parent / file, []).append(name)
    return files
