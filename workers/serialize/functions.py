"""Pickles a function once for as long as nothing that it uses has changed.

Pickling by value costs more than all the rest of a call, but a cache by identity would send stale globals. So only
a *stable* function is cached: one that uses nothing but values that cannot change without being rebound, which is cheap
to check at each call.
"""

import math
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from workers.protocol.parcel import Payload
from workers.serialize.by_value import importable, stays_home
from workers.serialize.lookups import global_names, lookups_in, mentioned_names
from workers.serialize.pickling import ATOMS, dumps_any
from workers.serialize.streams import Streams

_CACHE_SIZE = 256
_UNSET = object()
_Function = types.FunctionType
_COMPUTING_BUILTINS = frozenset({
    "abs", "all", "any", "bool", "complex", "dict", "divmod", "enumerate", "float", "int", "len", "list", "max", "min",
    "pow", "range", "reversed", "round", "sorted", "str", "sum", "tuple", "zip",
})  # fmt: skip
_CACHEABLE = (_Function, types.BuiltinFunctionType, type)


class Known(NamedTuple):
    payload: bytes
    self_contained: bool
    """It only computes with its arguments and with constants, so no setting or module's data can change its answer."""
    bindings: list[tuple[dict[str, Any], str, object]]
    shapes: list[tuple[_Function, types.CodeType, tuple[Any, ...] | None]]
    name: str = ""
    code: tuple[Any, ...] = ()
    """As in `Streams`."""


_cache: dict[object, Known] = {}


def known(function: Callable[..., Any]) -> Known | None:
    """For a stable function that has been pickled before."""
    if type(function) in _CACHEABLE and (entry := _cache.get(function)) is not None and _unchanged(entry):
        return entry
    return None


def dumps_function(function: Callable[..., Any], streams: Streams) -> tuple[Payload, bool]:
    """Returns the payload, which points into the buffers that the function uses, and whether it is stable."""
    entry = Known(b"", False, [], [])
    # Surveyed first: a change made in between then shows as a change next time.
    stable = type(function) in _CACHEABLE and _survey(function, entry, ())
    payload = dumps_any(function, snapshot=False, streams=streams)
    if not stable or not isinstance(payload, bytes) or streams.has_any or streams.holds_handles:
        return payload, False
    if streams.f is None or stays_home.get():  # another call of it may need streams, or all its globals
        return payload, True
    if len(_cache) >= _CACHE_SIZE:
        _cache.clear()
    _cache[function] = entry._replace(
        payload=payload,
        self_contained=_is_self_contained(entry),
        name=function.__qualname__,
        code=tuple(streams.code.values()),
    )
    return payload, True


def forget_all() -> None:
    """After a reload, a name may no longer lead to the function that was cached under it."""
    _cache.clear()


def _is_self_contained(entry: Known) -> bool:
    functions = [function for function, _, _ in entry.shapes]

    def is_inert(value: object) -> bool:
        return type(value) in ATOMS or value is math or any(value is function for function in functions)

    return bool(functions) and all(
        all(map(is_inert, defaults or ()))
        and not global_names(code, "IMPORT_NAME")
        and not any(name.startswith("__") for name in mentioned_names(code))
        and all(
            is_inert(function.__globals__[name]) if name in function.__globals__ else name in _COMPUTING_BUILTINS
            for name in global_names(code, "LOAD_GLOBAL")
        )
        for function, code, defaults in entry.shapes
    )


def _unchanged(entry: Known) -> bool:
    for values, name, value in entry.bindings:
        if values.get(name, _UNSET) is not value:
            return False
    for function, code, defaults in entry.shapes:
        if function.__code__ is not code or function.__defaults__ is not defaults:
            return False
        if function.__dict__ or function.__kwdefaults__:
            return False
    return True


def _survey(value: Any, entry: Known, within: tuple[object, ...]) -> bool:
    """Whether `value` is stable. Notes in `entry` what must stay the same."""
    if type(value) in ATOMS:
        return True
    if type(value) is tuple:
        return len(value) < 100 and all(_survey(member, entry, within) for member in value)
    if isinstance(value, types.ModuleType):
        return value.__spec__ is not None and value.__name__ != "__main__"
    if isinstance(value, _Function | types.BuiltinFunctionType | type) and importable(value):
        return True
    if type(value) is not _Function or value in within or value.__closure__ or value.__dict__ or value.__kwdefaults__:
        return False
    entry.shapes.append((value, value.__code__, value.__defaults__))
    for name in mentioned_names(value.__code__) | lookups_in(value.__code__).names:
        used = value.__globals__.get(name, _UNSET)
        entry.bindings.append((value.__globals__, name, used))
        if used is not _UNSET and not _survey(used, entry, (*within, value)):
            return False
    return _survey(value.__defaults__, entry, (*within, value))
