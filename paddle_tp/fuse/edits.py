"""Changes to other libraries' objects that can be taken back."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

_ABSENT = object()


class Edits:
    """A list of changes, and the lines that describe them."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._reversals: list[Callable[[], object]] = []

    def __deepcopy__(self, memo: Any) -> "Edits":
        """A copy of a patched model must neither undo the original nor keep it alive."""
        return Edits()

    def set(self, owner: Any, name: str, value: Any) -> None:
        before = vars(owner).get(name, _ABSENT)
        _write(owner, name, value)

        def reverse() -> None:
            if vars(owner).get(name) is value:  # what someone has set since then stays
                _write(owner, name, before)

        self._reversals.append(reverse)

    def set_all(self, owner: Any, values: dict[str, Any]) -> None:
        """Replace many attributes that a module or instance has, at little cost each."""
        names = vars(owner)
        before = {name: names[name] for name in values}
        names.update(values)
        self._reversals.append(
            lambda: names.update({k: v for k, v in before.items() if names.get(k) is values[k]})
        )

    def on_undo(self, action: Callable[[], object]) -> None:
        self._reversals.append(action)

    def rebind(self, old: Any, new: Any) -> int:
        """Put `new` wherever a module holds `old`, under any name. Returns how many places.

        Undoing looks again, so it also reaches the modules that import `new` in between.
        """
        self._reversals.append(lambda: _rebind(new, old))
        return _rebind(old, new)

    def undo(self) -> None:
        while self._reversals:
            self._reversals.pop()()


@contextmanager
def swapped(owner: Any, **values: Any) -> Iterator[None]:
    """`owner` has these attributes inside the block."""
    edits = Edits()
    try:
        for name, value in values.items():
            edits.set(owner, name, value)
        yield
    finally:
        edits.undo()


def _write(owner: Any, name: str, value: Any) -> None:
    """Go past `__setattr__`, in which Layers, models and configs each rewrite what they get."""
    if not isinstance(owner, type):
        if value is _ABSENT:
            vars(owner).pop(name, None)
        else:
            vars(owner)[name] = value
    elif value is _ABSENT:
        type.__delattr__(owner, name)
    else:
        type.__setattr__(owner, name, value)


def _rebind(old: Any, new: Any) -> int:
    places = 0
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            # Any ordinary attribute access would make a lazy module load.
            names = object.__getattribute__(module, "__dict__")
            for name in [name for name, value in list(names.items()) if value is old]:
                names[name] = new
                places += 1
    return places
