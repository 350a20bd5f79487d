"""The undo log: changes to objects, classes and modules that can be taken back."""

import enum
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import BuiltinMethodType, MethodType, ModuleType, WrapperDescriptorType
from typing import Any


class _Absent(enum.Enum):
    ABSENT = enum.auto()  # unlike a bare object, a copy of it is itself


_ABSENT = _Absent.ABSENT


class UndoLog:
    """Changes, which `undo` takes back from the last to the first.

    A log that a model holds is deep-copied and pickled with it, and the copy undoes the copied
    model. It leaves out what all copies share: changes to classes and modules, and actions that
    are closures. A copy of a log with `copied=False` is empty.
    """

    def __init__(self, *, copied: bool = True) -> None:
        self._copied = copied
        self._actions: list[tuple[Any, ...]] = []  # a function, then its arguments

    def __getstate__(self) -> dict[str, Any]:
        actions = [each for each in self._actions if self._copied and not _is_shared(*each)]
        return vars(self) | {"_actions": actions}

    def on_undo(self, function: Callable[..., object], *arguments: Any) -> None:
        owner = getattr(function, "__self__", None)
        if isinstance(function, BuiltinMethodType) and isinstance(owner, list | dict | set):
            # A deep copy of such a method would stay bound to the original.
            function, arguments = getattr(type(owner), function.__name__), (owner, *arguments)
        self._actions.append((function, *arguments))

    def set(self, owner: Any, name: str, value: Any) -> None:
        """Set an attribute, past `__setattr__`, in which Layers and configs rewrite what they get.

        Undoing keeps a value that someone else has set since, which may well wrap this one.
        """
        before = _attributes(owner).get(name, _ABSENT)
        _write(owner, name, value)
        self.on_undo(_restore, owner, name, value, before)

    def exchange(self, module: ModuleType, old: dict[str, Any], new: dict[str, Any]) -> None:
        """Set each of many names that still has its `old` value, at little cost each."""
        self.on_undo(_exchange, module, new, old)
        _exchange(module, old, new)

    def rebind(self, old: Any, new: Any) -> int:
        """Put `new` wherever a module holds `old`, under any name. Returns how many places.

        Undoing looks again, so it also reaches the modules that import `new` in between.
        """
        self.on_undo(_rebind, new, old)
        return _rebind(old, new)

    def undo(self) -> None:
        while self._actions:
            function, *arguments = self._actions.pop()
            function(*arguments)

    @contextmanager
    def atomic(self) -> Iterator[None]:
        """If the block raises, take back what it has changed."""
        start = len(self._actions)
        try:
            yield
        except BaseException:
            block = UndoLog()
            block._actions, self._actions = self._actions[start:], self._actions[:start]
            block.undo()
            raise


@contextmanager
def swapped(owner: Any, **values: Any) -> Iterator[None]:
    """`owner` has these attributes inside the block."""
    log = UndoLog()
    try:
        for name, value in values.items():
            log.set(owner, name, value)
        yield
    finally:
        log.undo()


def _is_shared(function: Any, *arguments: Any) -> bool:
    if isinstance(function, functools.partial):
        return _is_shared(function.func, *function.args, *arguments)
    if function is _rebind or "<" in getattr(function, "__qualname__", ""):  # <locals>, <lambda>
        return True
    return bool(arguments) and issubclass(type(arguments[0]), type | ModuleType)


def _attributes(owner: Any) -> Any:
    # Any ordinary attribute access would make a lazy module load.
    return vars(owner) if isinstance(owner, type) else object.__getattribute__(owner, "__dict__")


def _write(owner: Any, name: str, value: Any) -> None:
    if not isinstance(owner, type):
        if value is _ABSENT:
            del _attributes(owner)[name]
        else:
            _attributes(owner)[name] = value
        return
    # A metaclass that is written in C, such as pybind11's, cannot be passed over.
    hooks = (vars(meta).get("__setattr__") for meta in inspect.getmro(type(owner)))
    meta: Any = next(x for x in hooks if isinstance(x, WrapperDescriptorType)).__objclass__
    if value is _ABSENT:
        meta.__delattr__(owner, name)
    else:
        meta.__setattr__(owner, name, value)


def _restore(owner: Any, name: str, value: Any, before: Any) -> None:
    now = _attributes(owner).get(name, _ABSENT)
    by_value = type(now) is type(value) and type(now) in (int, float, str, MethodType)
    if now is value or (by_value and now == value):  # pickle does not keep their identity
        _write(owner, name, before)


def _exchange(module: ModuleType, old: dict[str, Any], new: dict[str, Any]) -> None:
    names = vars(module)
    if not old.items() <= names.items():  # which spares the usual case a loop in Python
        new = {name: value for name, value in new.items() if names.get(name) is old[name]}
    names.update(new)


def _rebind(old: Any, new: Any) -> int:
    places = 0
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            names = _attributes(module)
            for name in [name for name, value in list(names.items()) if value is old]:
                names[name] = new
                places += 1
    return places
