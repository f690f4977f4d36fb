"""What a call may use: its code names values, and those hold code that names others.

Only cost depends on this. A large value that it misses is a stand-in on the worker, which gets it or raises.
"""

import functools
import sys
import types
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

from workers.serialize import homes
from workers.serialize.homes import Home
from workers.serialize.lookups import lookups_in, mentioned_names, strings_in
from workers.shipping import project

_LOOK_ANYWHERE = frozenset({"getattr", "globals", "vars", "eval", "exec", "__dict__"})
_EXTENDED_CLASSES = {"pandas": ("DataFrame", "Series", "Index"), "xarray": ("Dataset", "DataArray")}
"""Scripts register accessors with these."""

Index = Mapping[Any, list[Any]]
"""For each name of a module's global, what using it may lead to. A module is listed with its own names."""


class Reach(NamedTuple):
    names: frozenset[str]
    strings: frozenset[str]
    libraries: frozenset[str]
    """The modules outside the project that it names, or whose functions and classes it holds."""
    holders: list[tuple[Home, Mapping[str, Any]]]
    """The modules and classes of those, in which the script may have replaced something."""
    looks_up_names: bool


def key_of(code: Iterable[Any]) -> frozenset[Hashable]:
    """Alike for all functions that one line makes."""
    return frozenset([one.__code__ if type(one) is types.FunctionType else one for one in code])


def reach(code: Iterable[Any], index: Index) -> Reach:
    """`code` is what pickling the call has met: functions, classes and modules."""
    names, strings, libraries, modules = set[str](), set[str](), set[str](), dict[str, Any]()
    waiting, seen, looks_up = list(code), set[int](), False
    for one in waiting:
        if id(one) in seen:
            continue
        seen.add(id(one))
        found: set[str] = set()
        if type(one) is str:
            found = {one}
            strings.add(one)
        elif issubclass(type(one), types.ModuleType):
            modules[one.__name__] = one
        elif type(one) is types.FunctionType and project.is_users(module := one.__globals__.get("__name__")):
            used, texts = _names_in(one.__code__)
            found = {*used, *texts, one.__qualname__.partition(".")[0]}
            strings |= texts
            looks_up |= lookups_in(one.__code__).possible
            held = [value for name in used if issubclass(type(value := one.__globals__.get(name)), types.ModuleType)]
            waiting += held
            if not _LOOK_ANYWHERE.isdisjoint(used):
                waiting += [name for place in (sys.modules.get(module or ""), *held) for name in index.get(place, ())]
            waiting += [sys.modules[name] for name in used if name in sys.modules and name not in one.__globals__]
        elif issubclass(type(one), type):
            found = {base.__name__ for base in one.__mro__ if project.is_users(base.__module__)}
        if callable(one) and type(module := getattr(one, "__module__", None)) is str and not project.is_users(module):
            libraries.add(module.partition(".")[0])
        for name in found - names:
            waiting += index.get(name, ())
        names |= found
    libraries |= {name.partition(".")[0] for name in modules if not project.is_users(name)}
    return Reach(frozenset(names), frozenset(strings), frozenset(libraries), _holders(modules, names), looks_up)


def _holders(modules: dict[str, Any], names: set[str]) -> list[tuple[Home, Mapping[str, Any]]]:
    found = [
        module for name, module in modules.items() if not project.is_users(name) and not project.is_of_library(name)
    ]
    for module in found:
        inside = vars(module)
        found += [
            one for name in names & inside.keys() if type(one := inside[name]) is types.ModuleType and one not in found
        ]
    holders: list[tuple[Home, Mapping[str, Any]]] = [((one.__name__, ()), vars(one)) for one in found if one is not sys]
    classes = [(module, (name,)) for module, listed in _EXTENDED_CLASSES.items() for name in listed]
    return holders + [
        (home, homes.members(homes.at(sys.modules[home[0]], home[1]))) for home in classes if home[0] in sys.modules
    ]


def is_a_patch(value: object) -> bool:
    """Whether this member of a library was made by the user: a function, a mock or an accessor."""
    kind = type(value)
    if kind is types.FunctionType:
        return project.is_users(value.__globals__.get("__name__", "builtins"))  # type: ignore[attr-defined]
    if kind.__name__.endswith("Accessor"):
        kind = homes.members(value).get("_accessor", kind)
    return kind.__module__ in ("__main__", "unittest.mock") or (
        kind.__module__ in sys.modules and project.is_users(kind.__module__)
    )


@functools.lru_cache(4096)
def _names_in(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    return frozenset(mentioned_names(code)), frozenset(filter(str.isidentifier, strings_in(code))) | lookups_in(
        code
    ).names
