"""Pickles a function once for as long as nothing that it uses has changed.

Pickling by value costs more than all the rest of a call, but a cache by identity would send stale globals. So only
a *stable* function is cached: one that uses nothing but values that cannot change without being rebound, which is cheap
to check at each call.
"""

import dis
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from workers.wire.by_value import importable
from workers.wire.parcel import Payload
from workers.wire.pickling import ATOMS, dumps_any

_CACHE_SIZE = 256
_UNSET = object()
_Function = types.FunctionType
_CACHEABLE = (_Function, types.BuiltinFunctionType, type)


class _Entry(NamedTuple):
    payload: bytes
    bindings: list[tuple[dict[str, Any], str, object]]
    shapes: list[tuple[_Function, types.CodeType, object]]


_cache: dict[object, _Entry] = {}


def dumps_function(function: Callable[..., Any]) -> tuple[Payload, bool]:
    """Returns the payload, and whether the function is stable."""
    cacheable = type(function) in _CACHEABLE
    if cacheable and (entry := _cache.get(function)) is not None and _unchanged(entry):
        return entry.payload, True
    entry = _Entry(b"", [], [])
    # Surveyed first: a change made in between then shows as a change next time.
    stable = cacheable and _survey(function, entry, ())
    payload = dumps_any(function)
    if not stable or not isinstance(payload, bytes):
        return payload, False
    if len(_cache) >= _CACHE_SIZE:
        _cache.clear()
    _cache[function] = entry._replace(payload=payload)
    return payload, True


def forget_all() -> None:
    """After a reload, a name may no longer lead to the function that was cached under it."""
    _cache.clear()


def global_names(code: types.CodeType, *operations: str) -> Iterator[str]:
    """The names that `code`, and the code nested in it, uses with these bytecode operations."""
    yield from (step.argval for step in dis.get_instructions(code) if step.opname in operations)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from global_names(constant, *operations)


def _unchanged(entry: _Entry) -> bool:
    for values, name, value in entry.bindings:
        if values.get(name, _UNSET) is not value:
            return False
    for function, code, defaults in entry.shapes:
        if function.__code__ is not code or function.__defaults__ is not defaults:
            return False
        if function.__dict__ or function.__kwdefaults__:
            return False
    return True


def _survey(value: Any, entry: _Entry, within: tuple[object, ...]) -> bool:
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
    for name in _mentioned_names(value.__code__):
        used = value.__globals__.get(name, _UNSET)
        entry.bindings.append((value.__globals__, name, used))
        if used is not _UNSET and not _survey(used, entry, (*within, value)):
            return False
    return _survey(value.__defaults__, entry, (*within, value))


def _mentioned_names(code: types.CodeType) -> set[str]:
    """Attribute names too: that errs on the safe side, and is far quicker than reading the bytecode."""
    nested = (_mentioned_names(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return set(code.co_names).union(*nested)
