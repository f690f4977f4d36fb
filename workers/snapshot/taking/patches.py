"""What the script has put in place of a library's attributes, told by a copy of what the library's import left."""

import itertools
import operator
import sys
import types
from collections.abc import Collection, Iterable
from typing import Any

from workers.serialize import homes
from workers.serialize.homes import Absent, Home, Identities
from workers.serialize.pickling import ATOMS, Pickler
from workers.serialize.places import plain_holders
from workers.snapshot import contents, guesses, project

_EXTENDED_CLASSES = {"pandas": ("DataFrame", "Series", "Index"), "xarray": ("Dataset", "DataArray")}
"""The libraries' classes with which scripts register accessors."""
_as_imported: Identities[dict[str, Any]] = Identities()
"""The members of each module and class, as its import left them."""
_constants: dict[Home, Any] = {}
"""The plain values that calls have found patched."""


def note_import(name: str) -> None:
    if issubclass(type(module := sys.modules.get(name)), types.ModuleType) and name != "__main__":
        found = list(_as_imported.put(module, dict(homes.members(module))).values())
        for cls in itertools.compress(found, map(issubclass, map(type, found), itertools.repeat(type))):
            if id(cls) not in _as_imported.entries:
                _as_imported.put(cls, dict(vars(cls)))


def note_earlier_imports() -> None:
    for name in sys.modules.keys() - {one.name for one in project.loaded_project()}:
        note_import(name)
    for *owner, key in guesses.assigned_before_this_library():
        (_as_imported.get(homes.at(sys.modules.get("__main__"), tuple(owner))) or {}).pop(key, None)


def with_constants_in_force(named: dict[Home, Any]) -> dict[Home, Any]:
    """These patches, and all patched constants. A library's own code may read one that a call does not name."""
    if not _constants:
        return named
    return {home: value for home, value in _constants.copy().items() if homes.holds(home, value)} | named


class Patches:
    """The patches of attributes that some code may use: those that it names, and its classes' special methods."""

    latest: "Patches | None" = None

    def __init__(self, modules: Iterable[Any], kinds: list[type], names: Collection[str]) -> None:
        self._holders, self._names = _holders(modules, kinds, names), names
        self._members = [vars(holder) for _, holder, _ in self._holders]
        self._sizes: list[int] = []
        self._seen: list[Any] = []
        self._found: dict[Home, Any] = {}

    def find(self) -> dict[Home, Any]:
        Patches.latest = self
        if not self._members:
            return {}
        if (sizes := list(map(len, self._members))) != self._sizes:
            places = [
                (home, holder, key)
                for home, holder, is_used in self._holders
                for key in sorted({*self._names, *(filter(_is_special, list(vars(holder))) if is_used else ())})
            ]
            self._places = places, [vars(holder).get for _, holder, _ in places], [key for *_, key in places]
            self._sizes, self._seen = sizes, []
        places, now = self._read()
        if len(now) != len(self._seen) or not all(map(operator.is_, now, self._seen)):
            self._found = {
                (home[0], (*home[1], key)): value
                for (home, holder, key), value in zip(places, now, strict=True)
                if key in vars(holder) and _is_a_patch(home, holder, key, value, key in self._names)
            }
            self._seen = now
            _constants.update((home, value) for home, value in self._found.items() if _is_plain(value))
        return self._found

    def excuse(self) -> None:
        """Do not count as patches the changes that `everywhere` made in the script: each worker makes its own."""
        for (_, holder, key), value, before in zip(*self._read(), self._seen, strict=False) if self._seen else ():
            if value is not before and (members := _as_imported.get(holder)) is not None:
                members[key] = value

    def _read(self) -> tuple[list[tuple[Home, Any, str]], list[Any]]:
        places, getters, keys = self._places
        return places, list(map(operator.call, getters, keys))


class PatchPickler(Pickler):
    """A patch may wrap what it has replaced, which can no longer be pickled by name. A worker still has it there."""

    def __init__(self, patched: Iterable[Home]) -> None:
        super().__init__()
        earlier = ((home, _as_imported.get(homes.at(sys.modules.get(home[0]), home[1][:-1])) or {}) for home in patched)
        self._replaced = {id(members[home[1][-1]]): home for home, members in earlier if home[1][-1] in members}

    def reducer_override(self, obj: Any) -> Any:
        home = self._replaced.get(id(obj)) if callable(obj) else None
        return super().reducer_override(obj) if home is None else (homes.find, (home,))


def _holders(modules: Iterable[Any], kinds: list[type], names: Collection[str]) -> list[tuple[Home, Any, bool]]:
    """The libraries' modules and classes, each with whether it is a class that the code uses."""
    found = [one for one in modules if not project.is_users(one.__name__) and not project.is_of_library(one.__name__)]
    for module in found:
        found += [one for name in names if type(one := vars(module).get(name)) is types.ModuleType and one not in found]
    found = [one for one in found if one is not sys]
    extended = [
        vars(sys.modules[module]).get(name)
        for module in _EXTENDED_CLASSES.keys() & sys.modules.keys()
        for name in _EXTENDED_CLASSES[module]
    ]
    used = _bases([*kinds, *(vars(one).get(name) for one in found for name in names)])
    bases = used | {
        number: base
        for number, base in _bases(extended).items()
        if base in extended or not vars(base).keys().isdisjoint(names)
    }
    classes = [(home, base, id(base) in used) for base in bases.values() if (home := contents.home_in_a_library(base))]
    classes = [one for one in classes if one[0][0] != "builtins" and not project.is_of_library(one[0][0])]
    return [((one.__name__, ()), one, False) for one in found] + sorted(classes, key=operator.itemgetter(0))


def _bases(values: Iterable[Any]) -> dict[int, type]:
    return {id(base): base for one in values if issubclass(type(one), type) for base in one.__mro__}


def _is_special(name: object) -> bool:
    return type(name) is str and name[:2] == name[-2:] == "__"


def _is_plain(value: object) -> bool:
    return type(value) in ATOMS or plain_holders(value) is not None


def _is_a_patch(home: Home, holder: Any, key: str, value: Any, is_named: bool) -> bool:
    maker = _maker(value)
    is_the_users = maker in ("__main__", "unittest.mock") or (
        project.is_users(maker) and (maker in sys.modules or (is_named and type(value) is types.FunctionType))
    )
    if is_the_users and (is_named or maker == "__main__"):
        return True
    if (members := _as_imported.get(holder)) is None or contents.is_same(before := members.get(key, Absent), value):
        return False
    owners = [name for name, one in list(vars(sys.modules["__main__"]).items()) if one is holder]
    if guesses.script_patches([*owners, str(home[1][-1]) if home[1] else home[0]], key):
        return True
    # Libraries change themselves and each other too, but hardly each other's public constants.
    is_constant = key[0] != "_" and _is_plain(before) and _is_plain(value)
    return (is_the_users or is_constant) and not guesses.is_assigned_in_each_process(home[0], key)


def _maker(value: Any) -> object:
    """The module in which a function, or the class of a mock or an accessor, was written."""
    kind = type(value)
    if kind in (staticmethod, classmethod, property):
        return _maker(contents.wrapped_by(value))
    if kind is types.FunctionType:
        return value.__globals__.get("__name__", "builtins")
    return (homes.members(value).get("_accessor", kind) if kind.__name__.endswith("Accessor") else kind).__module__
