"""Looking up another library's name when it is needed. This module does not import Paddle."""

import functools
import importlib
from typing import Any


class MissingNameError(RuntimeError):
    """The installed release of a library lacks a name that a feature needs."""

    def __init__(self, target: str, feature: str) -> None:
        super().__init__(target, feature)
        self.target, self.feature = target, feature

    def __str__(self) -> str:
        name = self.target.replace(":", ".").rstrip(".")
        return (
            f"paddle_tp needs {name} for {self.feature}, and the installed "
            f"{name.partition('.')[0]} has no such name. Install a release that paddle_tp supports."
        )


def defining_class(value: Any, method: str) -> type:
    return next(kind for kind in type(value).__mro__ if method in vars(kind))


def lookup(target: str, feature: str) -> Any:
    """The object "module:Owner.attribute" as it is now. An error names the `feature`."""
    module, _, path = target.partition(":")
    try:
        start = importlib.import_module(module)
        return functools.reduce(getattr, filter(None, path.split(".")), start)
    except (ImportError, AttributeError) as error:
        raise MissingNameError(target, feature) from error
