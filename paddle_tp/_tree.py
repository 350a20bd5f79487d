"""Finding and replacing leaves in nested tuples, lists, dicts and dataclasses.

`kind` says what a leaf is: an instance of a class, or a value that a predicate accepts.
"""

import copy
import dataclasses
import gc
from collections import OrderedDict
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, TypeAlias

Kind: TypeAlias = type | Callable[[Any], bool]


def leaves(value: Any, kind: Kind, _path: tuple[int, ...] = ()) -> Iterator[Any]:
    """The leaves in order, each as often as it occurs."""
    if _is_leaf(value, kind):
        yield value
    elif id(value) not in _path:
        for child in _children(value).values():
            yield from leaves(child, kind, (*_path, id(value)))


def map_leaves(
    value: Any, kind: Kind, change: Callable[[Any], Any], _path: tuple[int, ...] = ()
) -> Any:
    """`value` with `change(leaf)` for each leaf, called in the order of `leaves`.

    Only the containers in which something has changed are copied. A copy has its original's class
    and attributes, and a dataclass's `__init__` and `__post_init__` do not run again.
    """
    if _is_leaf(value, kind):
        return change(value)
    changed = {}
    for key, child in ({} if id(value) in _path else _children(value)).items():
        if (new := map_leaves(child, kind, change, (*_path, id(value)))) is not child:
            changed[key] = new
    return _rebuilt(value, changed) if changed else value


def reachable(value: Any, is_open: Callable[[Any], bool]) -> Iterator[Any]:
    """Each object that `value` refers to, through objects of any class that are open."""
    seen, stack = {}, [value]
    while stack:
        if id(x := stack.pop()) not in seen:
            seen[id(x)] = x
            if not is_open(x):
                yield x
            elif isinstance(x, FunctionType):  # without its module
                stack += [x.__closure__, x.__defaults__, x.__kwdefaults__]
            else:
                stack += gc.get_referents(x)


def _is_leaf(value: Any, kind: Kind) -> bool:
    # `isinstance` would believe the `__class__` of a lazy tensor.
    return issubclass(type(value), kind) if isinstance(kind, type) else kind(value)


def _children(value: Any) -> dict[Any, Any]:
    if issubclass(type(value), tuple | list):
        return dict(enumerate(value))
    items = dict(value.items()) if issubclass(type(value), dict) else {}
    return items | _fields(value)


def _fields(value: Any) -> dict[str, Any]:
    if not dataclasses.is_dataclass(type(value)):
        return {}
    return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}


def _rebuilt(value: Any, changed: dict[Any, Any]) -> Any:
    cls: Any = type(value)
    fields = _fields(value)
    if isinstance(value, tuple):
        result = tuple.__new__(cls, (changed.get(i, item) for i, item in enumerate(value)))
    elif not fields:
        result = copy.copy(value)
        for key, item in changed.items():
            result[key] = item
        return result
    else:
        result = cls.__new__(cls)
    if hasattr(value, "__dict__"):
        vars(result).update(vars(value))
    for name, item in fields.items():
        object.__setattr__(result, name, changed.get(name, item))
    if isinstance(value, dict):  # a `ModelOutput`, whose keys are its fields that are not None
        base: Any = OrderedDict if isinstance(value, OrderedDict) else dict
        for key, item in value.items():
            if key not in changed or changed[key] is not None:
                base.__setitem__(result, key, changed.get(key, item))
    return result
