"""The setting of `paddle_tp.unchecked()`, and how it follows a forward pass into backward."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from paddle_tp._overrides import table

_unchecked = ContextVar("unchecked", default=False)
# `parallelize` keeps its record of the running call here, which a recomputed block needs too.
forward_pass: ContextVar[Any] = ContextVar("forward_pass", default=None)


def is_unchecked() -> bool:
    """True inside `paddle_tp.unchecked()`, and in the backward pass of what ran inside it."""
    return _unchecked.get()


@contextmanager
def set_unchecked(value: bool) -> Iterator[None]:
    token = _unchecked.set(value)
    try:
        yield
    finally:
        _unchecked.reset(token)


def with_current_setting(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, for a backward pass to call with the setting that holds now."""
    return _with_setting(function, True) if is_unchecked() else function


def carry_into_backward() -> None:
    """Make fleet's recompute run a function again with the settings that it first ran with.

    Recompute has no hook for this: it restores custom state only along with the random state,
    and for one client. So its three entries are wrapped. A backward pass starts with the checks
    on, which is right for any forward pass that left no record of its setting.
    """

    def of_pylayer(forward: Callable[..., Any]) -> Any:
        return staticmethod(_binding(forward, 1))

    table.RECOMPUTE.replace(of_pylayer, of_pylayer, lambda entry: _binding(entry, 0))
    table.BACKWARD.replace(lambda run: _with_setting(run, False))


def _with_setting(function: Callable[..., Any], value: bool) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        with set_unchecked(value):
            return function(*args, **kwargs)

    return call


def _binding(entry: Callable[..., Any], position: int) -> Callable[..., Any]:
    """`entry`, whose argument at `position` is the function to be recomputed."""

    @functools.wraps(entry)
    def call(*args: Any, **kwargs: Any) -> Any:
        function, record = with_current_setting(args[position]), forward_pass.get()

        def again(*inputs: Any, **keywords: Any) -> Any:
            token = forward_pass.set(record)
            try:
                return function(*inputs, **keywords)
            finally:
                forward_pass.reset(token)

        return entry(*args[:position], again, *args[position + 1 :], **kwargs)

    return call
