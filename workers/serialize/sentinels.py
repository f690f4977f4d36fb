"""Objects whose only meaning is their identity, such as `MISSING = object()`, stay themselves in every process.

One is known by its home in a module, or else by a random token that it keeps wherever it goes. Stored pickles name
`find`: keep it.
"""

import builtins
import contextlib
import copyreg
import functools
import os
import sys
from typing import Any

from workers.serialize import by_value, homes
from workers.serialize.homes import Home, Identities

_BUILT_IN: Any = getattr(builtins, "sentinel", None)
"""The built-in `sentinel` type, from Python 3.15."""
in_project: Identities[Home] = Identities()
"""The objects in the project's modules that may be sentinels."""
_tokens: Identities[bytes] = Identities()
_ids: dict[bytes, int] = {}


def compares_by_identity(kind: Any) -> bool:
    return kind.__eq__ is object.__eq__ and kind.__reduce_ex__ is object.__reduce_ex__


class Reducer:
    """Reduces the sentinels of one pickle, during which no global is rebound."""

    def __init__(self) -> None:
        self._names: dict[str, dict[int, str]] = {}

    def reduce(self, value: object) -> Any:
        """Reduce a bare object, or a global whose attributes are at most some text. NotImplemented for any other."""
        kind = type(value)
        if kind is _BUILT_IN and value.__module__ == "__main__":  # pickle would look for it in a worker's `__main__`
            return find, (kind, _attributes(value), token_of(value), self._home(value))
        if not compares_by_identity(kind) or holds_more_than_text(value):
            return NotImplemented
        home, token = self._home(value), _tokens.get(value)
        if (kind is not object and not home and not token) or (attributes := _attributes(value)) is None:
            return NotImplemented
        return find, (kind, attributes, token_of(value), home)

    def _home(self, value: object) -> Home | None:
        """The most lasting home of `value`. The script's names come last, since they mean nothing to a worker."""
        home = in_project.get(value) or (type(value) is object and _bare_objects(len(sys.modules)).get(id(value)))
        if home and homes.holds(home, value):
            return home
        for module in (type(value).__module__, "__main__"):
            if module not in self._names:
                values = dict(homes.members(sys.modules.get(module)))
                self._names[module] = dict(zip(map(id, values.values()), values, strict=True))
            if name := self._names[module].get(id(value)):
                return module, (name,)
        return None


def find(kind: type, attributes: dict[str, str], token: bytes, home: Home | None) -> object:
    known, known_token = _tokens.entries.get(_ids.get(token, 0), (None, None))
    if known_token == token and type(known) is kind and _attributes(known) == attributes:
        return known
    # On a worker, a name of the script may still be bound to an earlier call's object.
    if home and (home[0] != "__main__" or by_value.loading.namespace is None):
        with contextlib.suppress(ImportError):
            if type(own := homes.find(home)) is kind and _attributes(own) == attributes:
                _note(own, token)
                return own
    if kind is _BUILT_IN:
        made: Any = _BUILT_IN(attributes["name"], repr=attributes["repr"])
        made.__module__ = "__main__"
    else:
        made = object.__new__(kind)
        if attributes:
            vars(made).update(attributes)
    if known_token != token or by_value.loading.namespace is not None:  # a call changed the worker's earlier one
        _note(made, token)
    return made


def token_of(value: object) -> bytes:
    return _tokens.get(value) or _note(value, os.urandom(12))


def holds_more_than_text(value: Any) -> bool:
    """Whether an object holds more than text. This quick test spares most objects the search for their home."""
    kind: Any = type(value)
    if kind.__reduce__ is not object.__reduce__ or hasattr(kind, "__setstate__"):
        return True
    is_plain = kind.__dictoffset__ and kind.__getstate__ is object.__getstate__
    return bool(is_plain) and not {str}.issuperset(map(type, homes.members(value).values()))


def _attributes(value: Any) -> dict[str, str] | None:
    if type(value) is _BUILT_IN:
        return {"name": value.__name__, "repr": repr(value)}
    with contextlib.suppress(Exception):
        make, arguments, state, *rest = value.__reduce_ex__(2)
        plain = make is vars(copyreg)["__newobj__"] and len(arguments) == 1 and not any(rest)
        if plain and not hasattr(value, "__setstate__") and all(type(text) is str for text in (state or {}).values()):
            return dict(state or {})
    return None


def _note(value: object, token: bytes) -> bytes:
    if len(_ids) > 2 * len(_tokens.entries) + 64:
        for old in [old for old, number in _ids.copy().items() if number not in _tokens.entries]:
            _ids.pop(old, None)
    _ids[token] = id(value)
    return _tokens.put(value, token)


@functools.lru_cache(1)
def _bare_objects(modules_loaded: int) -> dict[int, Home]:
    """The homes of libraries' bare objects, by id. A module that took one from another comes later, and is ignored."""
    found: dict[int, Home] = {}
    for name, module in sys.modules.copy().items():
        for key, value in dict(homes.members(module)).items() if name != "__main__" else ():
            if type(value) is object:
                found.setdefault(id(value), (name, (key,)))
    return found
