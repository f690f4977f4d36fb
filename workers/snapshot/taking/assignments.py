"""Noticing `counter.N = 0` when `N` is 0 already, as calls may have assigned it on workers.

Only a module's class can see that. Other libraries may test for the exact class, and Python reads attributes more
slowly through any other. So a module gets one only if calls can assign a global of it that other code assigns too.
"""

import types
from collections.abc import Collection, Iterable
from typing import Any

import cloudpickle

from workers.serialize.homes import Home
from workers.snapshot import guesses

counts: dict[Home, int] = {}
"""How often each such global has been assigned."""


class _Module(types.ModuleType):
    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if (home := (self.__name__, (name,))) in counts:
            counts[home] += 1

    def __reduce__(self) -> Any:
        return cloudpickle.Pickler.dispatch_table[types.ModuleType](self)


def watch(modules: Iterable[types.ModuleType], stored: Collection[str]) -> None:
    """Count assignments to the modules' globals in `stored`, the globals and attributes that a call may assign."""
    for module in modules if stored else ():
        for name in stored if type(module) in (types.ModuleType, _Module) else ():
            if name in vars(module) and guesses.may_be_assigned_from_outside(name):
                counts.setdefault((module.__name__, (name,)), 0)
                module.__class__ = _Module
