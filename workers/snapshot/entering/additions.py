"""Attributes that calls add to the script's classes. They stay only while what they were made from is unchanged."""

import types
import weakref
from typing import Any, NamedTuple

from workers.serialize import by_value
from workers.serialize.by_value import Namespace
from workers.serialize.lookups import mentioned_names, strings_in
from workers.snapshot import contents, values


class _Origin(NamedTuple):
    names: list[str]
    """The globals that the attribute may be made from, besides its class."""
    came_along: list[str]
    """The globals of the call that made it. A later call may bring other values of any of them."""
    digest: int
    loads: list[Any]
    """The latest loads of the class and those globals. While these are the same objects, none was sent again."""


class Additions:
    def __init__(self, namespace: Namespace) -> None:
        self._namespace = namespace
        self._origins: weakref.WeakKeyDictionary[type, dict[str, _Origin]] = weakref.WeakKeyDictionary()
        self._bare: dict[type, Any] = {}
        """The attributes' names of those of the last call's classes that had none added. This is a quicker test."""

    def note(self) -> None:
        """After a call, record the attributes that it added to classes, and what they may be made from."""
        bare, self._bare = self._bare, {}
        for cls in self._namespace.classes_of_call:
            if (names := bare.get(cls)) == vars(cls).keys():
                self._bare[cls] = names
            elif added := by_value.added_to(cls):
                if self._namespace.call_lasts:
                    by_value.keep_for_good(cls, added)
                    continue
                origins = self._origins.setdefault(cls, {})
                for key in added - origins.keys():
                    makers = self._makers(cls, key)
                    origins[key] = self._origin(cls, makers, sorted(self._namespace.of_call) if makers else [])
            else:
                self._bare[cls] = set(vars(cls))
        self._namespace.call_lasts = False

    def check(self) -> None:
        """Once a call has been loaded, remove the added attributes that may be out of date."""
        for cls in self._namespace.classes_of_call if self._origins else ():
            for key, earlier in list(self._origins.get(cls, {}).items()):
                if list(map(id, self._loads(cls, earlier.came_along))) != list(map(id, earlier.loads)):
                    self._origins[cls][key] = now = self._origin(cls, earlier.names, earlier.came_along)
                    if not now.digest or now.digest != earlier.digest:
                        _remove(cls, key)

    def forget(self) -> None:
        """Remove all added attributes, because something has changed that any code of the script may use."""
        for cls, origins in list(self._origins.items()):
            for key in origins:
                _remove(cls, key)
        self._origins.clear()

    def _makers(self, cls: type, key: str) -> list[str]:
        """The globals whose code names the attribute. If no code at hand does, it may come from any."""
        sent = {name: self._namespace.values.get(name) for name in sorted(self._namespace.of_call)}
        names = [name for name, value in sent.items() if value is not cls and _mentions(value, key)]
        return [] if _mentions(cls, key) else names or list(sent)

    def _loads(self, cls: type, names: list[str]) -> list[Any]:
        return [by_value.latest_load(one) for one in (cls, *map(self._namespace.values.get, names))]

    def _origin(self, cls: type, names: list[str], came_along: list[str]) -> _Origin:
        try:
            with values.quietly():
                digest = values.digest_of([cls, *map(self._namespace.values.get, names)], {})[0]
        except Exception:
            digest = 0
        return _Origin(names, came_along, digest, self._loads(cls, came_along))


def _remove(cls: type, key: str) -> None:
    if key in by_value.added_to(cls):  # the script may have given its own class one since
        type.__delattr__(cls, key)


def _mentions(value: Any, key: str) -> bool:
    members = (
        [one for base in value.__mro__ for one in vars(base).values()] if issubclass(type(value), type) else [value]
    )
    found = (f.__code__ for one in members for f in contents.code_within(one) if type(f) is types.FunctionType)
    return any(key in mentioned_names(code) or key in strings_in(code) for code in found)
