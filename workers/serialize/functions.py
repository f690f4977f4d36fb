"""Pickles a function once for as long as nothing that it uses has changed.

Pickling by value costs more than all the rest of a call, but a cache by identity would send stale globals. So only
a *stable* function is cached: one that can be surveyed, and so is cheap to check at each call. A worker keeps what it
has loaded by the same test, since a call may change its copy.
"""

import math
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from workers.protocol.parcel import Payload
from workers.serialize.by_value import stays_home
from workers.serialize.lookups import global_names, mentioned_names
from workers.serialize.pickling import ATOMS, dumps_any
from workers.serialize.streams import Streams
from workers.serialize.survey import Survey

_CACHE_SIZE = 256
_COMPUTING_BUILTINS = frozenset({
    "abs", "all", "any", "bool", "complex", "dict", "divmod", "enumerate", "float", "int", "len", "list", "max", "min",
    "pow", "range", "reversed", "round", "sorted", "str", "sum", "tuple", "zip",
})  # fmt: skip
_CACHEABLE = (types.FunctionType, types.BuiltinFunctionType, type)


class Known(NamedTuple):
    payload: Payload
    self_contained: bool
    """It only computes with its arguments and with constants, so no setting or module's data can change its answer."""
    survey: Survey
    name: str
    noted: Streams
    """Has the code that its payload holds."""


_cache: dict[object, Known] = {}


def known(function: Callable[..., Any], *, if_self_contained: bool = False) -> Known | None:
    """For a stable function that has been pickled before."""
    if type(function) not in _CACHEABLE or (entry := _cache.get(function)) is None:
        return None
    return entry if (entry.self_contained or not if_self_contained) and entry.survey.holds() else None


def dumps_function(function: Callable[..., Any], streams: Streams, *, may_be_large: bool) -> tuple[Payload, bool]:
    """Returns the payload, which points into the buffers that the function uses, and whether it is stable.

    Whoever says that it `may_be_large` calls `forget_large` from time to time.
    """
    may_be_large &= streams.f is not None
    # Surveyed first: a change made in between then shows as a change next time.
    survey = Survey.of(function, may_be_large=may_be_large) if type(function) in _CACHEABLE else None
    payload = dumps_any(function, snapshot=False, streams=streams)
    is_whole = isinstance(payload, bytes) or (may_be_large and len(payload.parts) == 1)
    if survey is None or not is_whole or streams.has_any or streams.holds_handles:
        return payload, False
    if streams.f is None or stays_home.get():  # another call of it may need streams, or all its globals
        return payload, True
    if len(_cache) >= _CACHE_SIZE:
        _cache.clear()
    is_self_contained = type(payload) is bytes and function in survey.functions and _is_self_contained(survey.functions)
    (noted := Streams(None)).may_draw = False
    noted.note(streams.code.values())
    _cache[function] = Known(payload, is_self_contained, survey, function.__qualname__, noted)
    return payload, True


def forget_large() -> None:
    """Their surveys keep alive what the script may have let go of."""
    for function, entry in _cache.copy().items():
        if type(entry.payload) is not bytes:
            _cache.pop(function, None)


def forget_all() -> None:
    """After a reload, a name may no longer lead to the function that was cached under it."""
    _cache.clear()


def _is_self_contained(functions: list[types.FunctionType]) -> bool:
    def is_inert(value: object) -> bool:
        return type(value) in ATOMS or value is math or any(value is function for function in functions)

    return all(
        not (f.__closure__ or f.__dict__ or f.__kwdefaults__)
        and all(map(is_inert, f.__defaults__ or ()))
        and not global_names(f.__code__, "IMPORT_NAME")
        and not any(name.startswith("__") for name in mentioned_names(f.__code__))
        and all(
            is_inert(f.__globals__[name]) if name in f.__globals__ else name in _COMPUTING_BUILTINS
            for name in global_names(f.__code__, "LOAD_GLOBAL")
        )
        for f in functions
    )
