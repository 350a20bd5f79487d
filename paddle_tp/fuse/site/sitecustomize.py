"""Python imports this as it starts, under `paddle-tp run`."""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path


def _import_own_package() -> None:
    """The command may use another environment, to which only this one package is added."""
    if importlib.util.find_spec("paddle_tp") is None:
        _run("paddle_tp", [str(Path(__file__).parents[3])])


def _run(name: str, paths: "list[str]") -> None:
    spec = importlib.machinery.PathFinder.find_spec(name, paths)
    if spec is not None and spec.loader is not None:
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    _import_own_package()
    importlib.import_module("paddle_tp.fuse.site").start()
    # This file hides the environment's own.
    _run("sitecustomize", [path for path in sys.path if Path(path) != Path(__file__).parent])
