"""Pickles a function or a class once for as long as nothing that it uses has changed.

Pickling by value costs more than all the rest of a call, but a cache by identity would send stale globals. So only
*stable* code is cached: what can be surveyed, and so is cheap to check at each call. Its pickle is sent as a call's
function, or set into a larger one, such as that of an argument of its class. A worker keeps what it has loaded by the
same test, since a call may change its copy. Stored results name `load_known` and `bound_method`: keep them.
"""

import itertools
import pickle
import types
import weakref
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import cloudpickle

from workers import cpython
from workers.protocol.parcel import Payload
from workers.serialize import by_value, classes, pickling
from workers.serialize.by_value import stays_home
from workers.serialize.homes import is_a_library
from workers.serialize.lookups import global_names, mentioned_names
from workers.serialize.pickling import ATOMS, dumps_any
from workers.serialize.streams import Streams
from workers.serialize.survey import PLAIN_METACLASSES, Survey

_CACHE_SIZE, _MOST_SET_IN = 256, 32
_COMPUTING_BUILTINS = frozenset({
    "abs", "all", "any", "bool", "complex", "dict", "divmod", "enumerate", "float", "int", "len", "list", "max", "min",
    "pow", "range", "reversed", "round", "sorted", "str", "sum", "tuple", "zip",
})  # fmt: skip
_CACHEABLE = frozenset({types.FunctionType, types.BuiltinFunctionType, *PLAIN_METACLASSES})


class Known(NamedTuple):
    payload: Payload
    self_contained: bool
    """Whether it computes only with arguments and constants, so no setting or module's data can change its answer."""
    survey: Survey
    name: str
    noted: Streams
    """A `Streams` that has noted the code that the payload holds."""
    inner: dict[Any, "Known"]
    """The code whose own pickles are set into this one, however deep."""
    own: dict[int, Any]
    """The objects of `survey.distinct` that are in none of the inner pickles."""
    may_be_set_in: bool


_cache: dict[object, Known] = {}
_pickled_in_place: weakref.WeakSet[Any] = weakref.WeakSet()
"""Code that is not stable, or that has shared an object with what stood around it."""
_misses: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def known(function: Callable[..., Any], *, if_self_contained: bool = False) -> Known | None:
    """The cached pickle of a stable function that has been pickled before and is unchanged. Otherwise None."""
    if type(function) not in _CACHEABLE or (entry := _cache.get(function)) is None:
        return None
    return entry if (entry.self_contained or not if_self_contained) and entry.survey.holds() else None


def ids_in(value: Any) -> Collection[int]:
    """A collection with the ids of the changeable objects that a value's pickle holds."""
    survey = entry.survey if (entry := known(value)) else Survey.of(value, may_be_large=True)
    return pickling.ids_in(value) if survey is None else survey.distinct


def dumps_function(
    function: Callable[..., Any], streams: Streams, *, may_be_large: bool, within: tuple[Any, ...] = ()
) -> tuple[Payload, bool]:
    """Returns the payload, which points into the buffers that the function uses, and whether it is stable.

    Whoever says that it `may_be_large` calls `forget_large` from time to time. `within` is the code whose pickles wait
    for this one.
    """
    may_be_large &= streams.f is not None
    # Surveyed first: a change made in between then shows as a change next time.
    survey = Survey.of(function, may_be_large=may_be_large) if type(function) in _CACHEABLE else None
    inner: dict[Any, Known] = {}
    roots = (*within, function) if type(function) in _CACHEABLE else ()
    payload = dumps_any(function, snapshot=False, streams=streams, kind=pickler_for(streams, roots, inner))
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
    elsewhere = {number for one in inner.values() for number in one.own}
    own = {key: one for key, one in survey.distinct.items() if key not in elsewhere} if inner else survey.distinct
    fits = type(payload) is bytes and all(map(_may_stand_apart, survey.functions))
    _cache[function] = Known(payload, is_self_contained, survey, function.__qualname__, noted, inner, own, fits)
    return payload, True


def pickler_for(
    streams: Streams | None = None, roots: tuple[Any, ...] = (), inner: dict[Any, Known] | None = None
) -> Callable[..., pickling.Pickler]:
    """The pickler for the payloads of a call or a map with these `streams`, or with none for a result."""
    if stays_home.get() or (streams is not None and streams.f is None):
        return pickling.Pickler
    # A function's helpers are part of its own pickle. A result's functions share their globals only within one.
    takes_functions = streams is not None and not roots
    return lambda **options: _SettingIn(roots, takes_functions, {} if inner is None else inner, **options)


class _SettingIn(pickling.Pickler):
    """Writes the known pickle of stable code in place of that code."""

    def __init__(self, roots: tuple[Any, ...], takes_functions: bool, inner: dict[Any, Known], **options: Any) -> None:
        super().__init__(**options)
        self._roots, self._takes_functions, self._inner = roots, takes_functions, inner
        self._set_in: dict[Any, Known] = {}

    def reducer_override(self, obj: Any) -> Any:
        if self._ordinary.get(kind := type(obj), True) is None:
            return NotImplemented
        if kind in _CACHEABLE or issubclass(kind, type):
            if by_value.importable(obj) and not cloudpickle.list_registry_pickle_by_value():
                if kind is not types.BuiltinFunctionType:
                    self._note_code(obj)
                return NotImplemented
            if (entry := self._known(obj)) is not None:
                self._set_in[obj] = entry
                self.noted_before.append(entry.noted)
                return load_known, (entry.payload, classes.token_of(obj))
        elif kind is types.MethodType and (name := _name_in_its_class(obj)) and self._known(type(obj.__self__)):
            return bound_method, (obj.__self__, name)  # its function would be in both pickles
        return super().reducer_override(obj)

    def is_faithful(self) -> bool:
        """Whether no object is in two of the pickles, from which it would arrive as two."""
        self._inner.clear()
        if not self._set_in:
            return True
        entries = {code: one for entry in self._set_in.values() for code, one in entry.inner.items()} | self._set_in
        named = set(map(id, self._set_in))
        held = [one for entry in entries.values() for number, one in entry.own.items() if number not in named]
        taken, torn = set(map(id, itertools.compress(held, cpython.has_pickled(self, held)))), []
        by_pickle = {entry.payload: code for code, entry in entries.items()}  # equal ones would arrive as one
        for code, entry in entries.items():
            torn += [] if taken.isdisjoint(entry.own) and by_pickle[entry.payload] is code else [code]
            taken.update(entry.own)
        if torn:
            _pickled_in_place.update(torn)
            _cache.clear()
        else:
            self._inner.update(entries)
        return not torn

    def _known(self, code: Any) -> Known | None:
        # Of a lambda or an inner function there may be many, each used once.
        is_lasting = self._takes_functions and type(code) is types.FunctionType and code.__module__ == "__main__"
        is_lasting = is_lasting and code.__qualname__.isidentifier()
        if not (is_lasting or type(code) in PLAIN_METACLASSES) or by_value.importable(code):
            return None
        if code in _pickled_in_place or code in self._roots or len(self._set_in) >= _MOST_SET_IN:
            return None
        if (entry := known(code)) is None:
            _cache.pop(code, None)
            _misses[code] = misses = _misses.get(code, 0) + 1
            if misses > 2 and misses.bit_count() > 1:  # ever more seldom for one that keeps changing
                return None
            if Survey.of(code) is not None:
                dumps_function(code, Streams(code), may_be_large=False, within=self._roots)
            entry = _cache.get(code)
        elif _misses:
            _misses.pop(code, None)
        if entry is not None and entry.may_be_set_in:
            return entry
        _pickled_in_place.add(code)
        return None


def _may_stand_apart(f: types.FunctionType) -> bool:
    """Whether a function may have a pickle of its own.

    Functions of the user's other modules get a copy of their globals with each pickle, and must share it.
    """
    module = str(f.__globals__.get("__name__"))
    return module == "__main__" or module.startswith("namedtuple_") or is_a_library(module)


def _name_in_its_class(method: types.MethodType) -> str | None:
    name, kind = getattr(method.__func__, "__name__", ""), type(method.__self__)
    return name if type(kind) in PLAIN_METACLASSES and getattr(kind, name, None) is method.__func__ else None


def bound_method(owner: object, name: str) -> types.MethodType:
    return types.MethodType(getattr(type(owner), name), owner)


def load_known(data: bytes, token: str) -> Any:
    loading = by_value.loading
    if loading.namespace is None and (own := by_value.own_class(token)) is not None:
        return own
    if loading.keep is None:
        return pickle.loads(data)
    outer, kept = loading.loaded, loading.keep(data)
    outer.globals |= kept.globals
    outer.classes += kept.classes
    outer.looks_up_names |= kept.looks_up_names
    return kept.value


def forget_large() -> None:
    """Drop the large pickles from the cache. Their surveys keep alive what the script may have let go of."""
    for function, entry in _cache.copy().items():
        if type(entry.payload) is not bytes:
            _cache.pop(function, None)


def forget_all() -> None:
    """Empty the cache. After a reload, a name may no longer lead to the function that was cached under it."""
    _cache.clear()


def _is_self_contained(functions: list[types.FunctionType]) -> bool:
    def is_inert(value: object) -> bool:
        return type(value) in ATOMS or any(value is function for function in functions)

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
