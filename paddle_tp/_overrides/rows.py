"""A row of the overrides table, and the ways to apply one."""

import functools
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeAlias

from paddle_tp._paddle.names import MissingNameError, lookup
from paddle_tp._undo import UndoLog

Wrap: TypeAlias = Callable[[Any], Any]  # from what a target holds to its replacement
Stock: TypeAlias = Callable[..., Any]  # what a target held, as `around` gives it to a guard
Install: TypeAlias = Callable[[UndoLog], object]

# This state is the process's, as are the modules whose changes it records.
_lock = threading.RLock()
_lasting: dict["Row", UndoLog] = {}
_held: dict["Row", tuple[int, UndoLog]] = {}


@dataclass(frozen=True, eq=False)
class Row:
    """One change to another library. The feature that needs it supplies the replacement.

    A method with a `log` records the change there, for its caller to undo. Without one, the change
    lasts until `revert`, and applying the row again does nothing. A row is applied whole or not at
    all, and a missing target raises `MissingNameError`.

    Attributes:
        feature: what needs the row, as a noun phrase for errors and for the manual.
        targets: each "module:Owner.attribute", looked up when the row is applied. With a final "?"
            the attribute may be absent, and then counts as None. A final "*" stands for several
            attributes, which the feature chooses in `change` or `during`.
        trigger: what applies the row.
        reason: why the library cannot be left as it is.
        undo: what takes the change back.
        changes: what changes, for the manual, where the targets do not say it.
    """

    feature: str
    targets: tuple[str, ...]
    trigger: str
    reason: str
    undo: str = "It lasts for the process."
    changes: str = ""

    def sites(self, module: str | None = None) -> list[tuple[Any, str]]:
        """The owner and attribute name of each target, or of those in one module."""
        found = []
        for target in self.targets:
            home, _, path = target.partition(":")
            if module in (None, home):
                parent, _, name = path.rpartition(".")
                try:
                    owner = lookup(f"{home}:{parent}", self.feature)
                except MissingNameError as error:
                    raise MissingNameError(target.rstrip("?*"), self.feature) from error.__cause__
                if not name.endswith(("?", "*")) and not hasattr(owner, name):
                    raise MissingNameError(target, self.feature)
                found.append((owner, name.rstrip("?")))
        return found

    def replace(self, *wraps: Wrap, log: UndoLog | None = None, module: str | None = None) -> None:
        """Set each target to `wrap(stock)`. Give one wrap for all targets, or one for each."""

        def install(log: UndoLog) -> None:
            sites = self.sites(module)
            each = wraps * len(sites) if len(wraps) == 1 else wraps
            for (owner, name), wrap in zip(sites, each, strict=True):
                log.set(owner, name, wrap(getattr(owner, name, None)))

        self.change(install, log)

    def change(self, install: Install, log: UndoLog | None = None) -> None:
        """Run `install(log)`, for a change that is more than replacing the targets."""
        with _lock:
            if log is not None:
                with log.atomic():
                    install(log)
            elif self not in _lasting:
                self.change(install, own := UndoLog())
                _lasting[self] = own

    @contextmanager
    def during(self, install: Install) -> Iterator[None]:
        """The changes of `install(log)` hold from the first thread's entry to the last one's exit.

        All threads see them, so a replacement must ask a context variable whether it is meant.
        """
        with _lock:
            users, log = _held.get(self) or (0, UndoLog())
            if not users:
                self.change(install, log)
            _held[self] = users + 1, log
        try:
            yield
        finally:
            with _lock:
                if users := _held.pop(self)[0] - 1:
                    _held[self] = users, log
                else:
                    log.undo()

    @contextmanager
    def temporarily(self, wrap: Wrap) -> Iterator[None]:
        """The one target, a setting, is `wrap(its value)` in the block, and as before after it."""
        ((owner, name),) = self.sites()
        before = getattr(owner, name)
        setattr(owner, name, wrap(before))
        try:
            yield
        finally:
            setattr(owner, name, before)

    def on_import(self, action: Callable[[ModuleType], object], log: UndoLog | None = None) -> None:
        """Run `action(module)` on each module of the targets: now, or when it is imported.

        Undoing `log` stops the waiting. An action is typically
        `lambda module: row.replace(wrap, log=log, module=module.__name__)`.
        """
        finder = _Finder({target.partition(":")[0] for target in self.targets}, action)
        for name in sorted(finder.modules & sys.modules.keys()):
            action(sys.modules[name])
        sys.meta_path.insert(0, finder)
        if log is not None:
            log.on_undo(finder.remove)

    @property
    def is_applied(self) -> bool:
        """Whether it is in force without a log of the caller's."""
        return self in _lasting or self in _held

    def revert(self) -> None:
        """Take back a change that was made without a log."""
        with _lock:
            _lasting.pop(self, UndoLog()).undo()


def around(guard: Callable[..., Any]) -> Wrap:
    """The wrap under which `guard(stock, *arguments)` runs in place of a function or method."""

    def wrap(stock: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(stock)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            return guard(stock, *args, **kwargs)

        return guarded

    return wrap


def apply_or_warn(*actions: Callable[[], object]) -> None:
    """Run each action, which applies a row. One whose target is missing warns, and the rest run."""
    for action in actions:
        try:
            action()
        except MissingNameError as error:
            warnings.warn(str(error), RuntimeWarning, stacklevel=2)


class _Finder:
    def __init__(self, modules: set[str], action: Callable[[ModuleType], object]) -> None:
        self.modules, self.action = modules, action

    def remove(self) -> None:
        if self in (sys.meta_path or ()):  # which is None while Python exits
            sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.modules:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if (spec := finder.find_spec(name, path, target)) is not None:
                spec.loader = _Loader(spec.loader, self.action)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    def __init__(self, loader: Any, action: Callable[[ModuleType], object]) -> None:
        self.loader, self.action = loader, action

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self.loader.exec_module(module)
        self.action(module)
