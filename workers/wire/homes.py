"""Naming an object by where a module keeps it, so that another process can use its own in its place."""

import importlib
import sys
import types
from collections.abc import Hashable, Mapping
from typing import Any

Path = tuple[Hashable, ...]
"""From a module to a value in it: a name, and then attributes or keys."""
Home = tuple[str, Path]


class Absent:
    """Stands for the value at a path that has none. It is a class so that it stays itself when pickled."""


def members(value: Any) -> Mapping[Any, Any]:
    """What the next step of a path chooses among. Runs none of the object's own code."""
    if issubclass(type(value), dict):
        return value  # type: ignore[no-any-return]
    try:
        found = vars(value) if issubclass(type(value), type) else object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return found  # type: ignore[no-any-return]


def at(start: object, path: Path) -> Any:
    for step in path:
        start = members(start).get(step, Absent) if start is not Absent else Absent
    return start


def find(home: Home) -> Any:
    return at(importlib.import_module(home[0]), home[1])


def holds(home: Home, value: object) -> bool:
    return at(sys.modules.get(home[0]), home[1]) is value


def describe(module: types.ModuleType, path: Path) -> str:
    """As the user would write it: `settings.OPTIONS['rate']`."""
    text = "" if module.__name__ == "__main__" else module.__name__
    for depth, step in enumerate(path):
        text += f"[{step!r}]" if issubclass(type(at(module, path[:depth])), dict) else f".{step}"
    return text.removeprefix(".")
