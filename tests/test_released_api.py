"""What was released keeps its import path, its parameters and their defaults.

`data/released-api.json` lists them. To pin a new release, run this file as a script.
"""

import argparse
import dataclasses
import importlib
import inspect
import json
from pathlib import Path

import pytest

from paddle_tp.cli.main import parser

PINNED = Path(__file__).parent / "data" / "released-api.json"
MODULES = ("", ".comm", ".nn", ".ops", ".ops.grid", ".pipeline", ".plan")
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
RELEASED = json.loads(PINNED.read_text())


def parameters(value):
    """[name, kind, default] for each parameter, or None if `value` is not a function or class."""
    if not callable(value):
        return None
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(
            value.__init__ if inspect.isclass(value) else value
        ).parameters.values()
    ]


def members(cls):
    """The public methods, properties and fields that the package gives a class."""
    names = {name for base in cls.__mro__ if "paddle_tp" in repr(base) for name in vars(base)}
    names |= (
        {field.name for field in dataclasses.fields(cls)}
        if dataclasses.is_dataclass(cls)
        else set()
    )
    return {name: parameters(getattr(cls, name, None)) for name in sorted(names) if name[0] != "_"}


def flags():
    (commands,) = (a for a in parser()._actions if isinstance(a, argparse._SubParsersAction))
    return {
        f"{command} {flag}": repr(action.default)
        for command, each in commands.choices.items()
        for action in each._actions
        for flag in action.option_strings
    }


def current_names():
    names = {}
    for module in (importlib.import_module(f"paddle_tp{name}") for name in MODULES):
        for name in module.__all__:
            path, value = f"{module.__name__}:{name}", getattr(module, name)
            # Only `patch` builds a Patch, from types that are not public.
            names[path] = None if name == "Patch" else parameters(value)
            if inspect.isclass(value):
                names |= {f"{path}.{member}": found for member, found in members(value).items()}
    return names


def test_released_names_take_every_call_that_they_took():
    current = current_names()
    assert not set(RELEASED["names"]) - set(current)
    for name, released in RELEASED["names"].items():
        now = current[name]
        if released is None:
            continue
        positional = [p for p in released if p[1] in POSITIONAL]
        assert now[: len(positional)] == positional, name
        assert all(p in now for p in released), name
        added = [p for p in now if p not in released and not p[1].startswith("VAR_")]
        assert all(default is not None for _, _, default in added), name


@pytest.mark.parametrize("flag", RELEASED["flags"])
def test_a_released_flag_keeps_its_default(flag):
    assert flags()[flag] == RELEASED["flags"][flag]


if __name__ == "__main__":
    sections = {"names": current_names(), "flags": flags()}
    lines = {
        section: ",\n".join(
            f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in rows.items()
        )
        for section, rows in sections.items()
    }
    PINNED.write_text("{\n" + ",\n".join(f'"{k}": {{\n{v}\n}}' for k, v in lines.items()) + "\n}\n")
