"""Knowing an object again: by where a module keeps it, or by its identity in this process."""

import contextlib
import contextvars
import functools
import importlib
import os
import sys
import threading
import types
from collections.abc import Callable, Hashable, Mapping
from typing import Any, ClassVar, Generic, TypeVar

# Naming an object by where a module keeps it, so that another process can use its own in its place.

Path = tuple[Hashable, ...]
"""The way from a module to a value in it: a name, and then attributes or keys."""
Home = tuple[str, Path]


class Absent:
    """Stands for the value at a path that has none. It is a class so that it stays itself when pickled."""


class FunctionParts(dict[str, Any]):
    """Where a function keeps data: its attributes, its defaults, and the variables of its closure."""

    def __init__(self, f: types.FunctionType) -> None:
        super().__init__(vars(f))
        self._function: Any = f
        self._cells = {
            f"<{name}>": cell for name, cell in zip(f.__code__.co_freevars, f.__closure__ or (), strict=True)
        }
        # Counted from the end, as Python matches them to the parameters.
        self.update((f"<default {at}>", value) for at, value in enumerate(reversed(f.__defaults__ or ())))
        self.update((f"<keyword {name}>", value) for name, value in (f.__kwdefaults__ or {}).items())
        for name, cell in self._cells.items():
            with contextlib.suppress(ValueError):  # it has no value yet
                dict.__setitem__(self, name, cell.cell_contents)

    def __setitem__(self, name: str, value: Any) -> None:
        f, (kind, _, key) = self._function, name.removesuffix(">").partition(" ")
        if name in self._cells:
            self._cells[name].cell_contents = value
        elif kind == "<default":
            last_first = [*reversed(f.__defaults__ or ())]
            last_first[int(key) : int(key) + 1] = [value]
            f.__defaults__ = tuple(reversed(last_first))
        elif kind == "<keyword":
            f.__kwdefaults__ = (f.__kwdefaults__ or {}) | {key: value}
        else:
            vars(f)[name] = value

    def __delitem__(self, name: str) -> None:
        f, (kind, _, key) = self._function, name.removesuffix(">").partition(" ")
        if name in self._cells:
            del self._cells[name].cell_contents
        elif kind == "<default":
            f.__defaults__ = f.__defaults__[len(f.__defaults__) - int(key) :] or None
        else:
            (f.__kwdefaults__ if kind == "<keyword" else vars(f)).pop(key or name)


class ContextParts(dict[str, Any]):
    """The value that a ContextVar has been given in this context, if any."""

    _NAME = "<current>"
    _first_tokens: ClassVar[dict[Any, Any]] = {}

    def __init__(self, variable: contextvars.ContextVar[Any]) -> None:
        super().__init__({} if (value := variable.get(Absent)) is Absent else {self._NAME: value})
        self._variable = variable

    def __setitem__(self, name: str, value: Any) -> None:
        self._first_tokens.setdefault(self._variable, self._variable.set(value))

    def __delitem__(self, name: str) -> None:
        if (token := self._first_tokens.pop(self._variable, None)) is not None:  # there is no other way to unset one
            self._variable.reset(token)


def is_per_thread(value: object) -> bool:
    return issubclass(type(value), contextvars.ContextVar | threading.local)


def members(value: Any) -> Mapping[Any, Any]:
    """What the next step of a path chooses among. Runs none of the object's own code."""
    if issubclass(type(value), dict):
        return value  # type: ignore[no-any-return]
    if type(value) is types.FunctionType:
        return FunctionParts(value)
    if type(value) is contextvars.ContextVar:
        return ContextParts(value)
    base = threading.local if issubclass(type(value), threading.local) else object
    try:
        found = vars(value) if issubclass(type(value), type) else base.__getattribute__(value, "__dict__")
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


def is_installed(file: str) -> bool:
    return f"{os.sep}site-packages{os.sep}" in file or f"{os.sep}dist-packages{os.sep}" in file


def is_a_library(module: object) -> bool:
    """Whether the module of this name is in the standard library or is installed."""
    file = members(sys.modules.get(str(module))).get("__file__")
    return str(module).partition(".")[0] in sys.stdlib_module_names or is_installed(str(file))


def describe(module: types.ModuleType, path: Path) -> str:
    """A path as the user would write it: `settings.OPTIONS['rate']`."""
    text = "" if module.__name__ == "__main__" else module.__name__
    for depth, step in enumerate(path):
        text += f"[{step!r}]" if issubclass(type(at(module, path[:depth])), dict) else f".{step}"
    return text.removeprefix(".")


# Remembering things about objects that cannot be referred to weakly, and about types.

T = TypeVar("T")
_FIRST_PRUNING = 64
_HELD_BY_THE_TABLE = 2
"""The references that `sys.getrefcount` sees to an object that nothing else holds: its entry's, and its argument."""


def cached_by_type(function: Callable[[type], T]) -> Callable[[type], T]:
    return functools.lru_cache(1024)(function)


class Identities(Generic[T]):
    """A table keyed by objects' identity.

    It holds each object, so that its id is not reused, and lets go some time after everything else has.
    """

    def __init__(self) -> None:
        self.entries: dict[int, tuple[Any, T]] = {}
        self._prune_at = _FIRST_PRUNING

    def get(self, key: object) -> T | None:
        entry = self.entries.get(id(key))
        return None if entry is None else entry[1]

    def put(self, key: object, value: T) -> T:
        if len(self.entries) >= self._prune_at:
            self.prune()
        self.entries[id(key)] = key, value
        return value

    def discard(self, key: object) -> None:
        self.entries.pop(id(key), None)

    def prune(self) -> None:
        for number, entry in self.entries.copy().items():
            if sys.getrefcount(entry[0]) <= _HELD_BY_THE_TABLE:
                self.entries.pop(number, None)
        self._prune_at = max(_FIRST_PRUNING, 2 * len(self.entries))
