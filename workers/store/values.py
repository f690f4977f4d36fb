"""Pickles that another process reads, perhaps years later. Stored pickles name this module's functions: keep them."""

import functools
import io
import marshal
import pickle
import sys
import types
import weakref
from typing import Any

from workers.serialize import annotations, buffers, classes, sentinels
from workers.serialize.by_value import importable, is_by_value, repair
from workers.serialize.by_value import load_cached as load_cached
from workers.serialize.caches import CachedFunction
from workers.serialize.pickling import ATOMS, PROTOCOL

PYTHON = "{}.{}".format(*sys.version_info)
_complete: weakref.WeakSet[type] = weakref.WeakSet()
"""Classes whose methods a stored copy must not replace."""


def dumps(value: object) -> bytes:
    """Pickle for `pickle.loads`. A class of `__main__` is stored whole, but the reader's own of that name wins."""
    if type(value) in ATOMS:
        return pickle.dumps(value, PROTOCOL)
    file = io.BytesIO()
    _Pickler(file, PROTOCOL).dump(value)
    return file.getvalue()


def dumps_by_name(value: object) -> bytes:
    """Pickle with classes and functions by name, as `pickle.dumps` does. It raises as that does."""
    if type(value) in ATOMS:
        return pickle.dumps(value, PROTOCOL)
    file = io.BytesIO()
    _ByName(file, PROTOCOL).dump(value)
    return file.getvalue()


class _ByName(pickle.Pickler):
    @functools.cached_property
    def _sentinels(self) -> sentinels.Reducer:
        return sentinels.Reducer()

    def reducer_override(self, obj: object) -> Any:
        reduced = self._sentinels.reduce(obj)
        return buffers.reduce_view(obj) if reduced is NotImplemented else reduced


class _Pickler(annotations.Pickler, _ByName):  # type: ignore[misc]
    def reducer_override(self, obj: object) -> Any:
        if isinstance(obj, types.CodeType):
            return load_code, (PYTHON, marshal.dumps(obj))
        if isinstance(obj, CachedFunction) and not importable(obj):  # pickle would store only its name
            return load_cached, (obj.__wrapped__, obj.cache_parameters())
        if (reduced := _ByName.reducer_override(self, obj)) is not NotImplemented:
            return reduced
        reduced = super().reducer_override(obj)
        if not isinstance(obj, type) or not is_by_value(reduced):
            return repair(obj, reduced) or reduced
        _complete.add(obj)
        make, arguments, state, _, _, set_state = classes.faithful(obj, reduced)
        name = obj.__qualname__ if obj.__module__ == "__main__" else ""
        return find_class, (name, make, arguments), (set_state, state), None, None, fill_class


def load_code(python: str, data: bytes) -> Any:
    if python != PYTHON:  # running it could crash the interpreter
        raise pickle.UnpicklingError(
            f"it holds a function or class that was defined in a script under Python {python}, and this is {PYTHON}"
        )
    return marshal.loads(data)


def find_class(name: str, make: Any, arguments: tuple[Any, ...]) -> Any:
    own = getattr(sys.modules["__main__"], name, None)
    if isinstance(own, type) and own.__module__ == "__main__":
        _complete.add(own)
        return own
    return make(*arguments)


def fill_class(cls: type, setter_and_state: tuple[Any, Any]) -> None:
    if cls not in _complete:
        set_state, state = setter_and_state
        set_state(cls, state)
        _complete.add(cls)
