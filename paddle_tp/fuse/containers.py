"""Finding and replacing values of one type in nested tuples, lists, dicts and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any


def find(value: Any, kind: type) -> Iterator[Any]:
    if type(value) is kind:
        yield value
    else:
        for item in _items(value):
            yield from find(item, kind)


def substitute(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """`value` with each of that type changed. Only the containers that hold one are copied."""
    if type(value) is kind:
        return change(value)
    if next(find(value, kind), None) is None:
        return value
    if fields := _fields(value):
        return dataclasses.replace(value, **substitute(fields, kind, change))
    if isinstance(value, dict):
        result = copy.copy(value)
        for key, item in value.items():
            result[key] = substitute(item, kind, change)
        return result
    items = [substitute(item, kind, change) for item in value]
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)


def _items(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return value
    return (value if isinstance(value, dict) else _fields(value)).values()


def _fields(value: Any) -> dict[str, Any]:
    if not dataclasses.is_dataclass(type(value)):
        return {}
    return {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.init}
