"""Values to payloads and back."""

import copyreg
import hashlib
import importlib
import io
import itertools
import pickle
import sys
import threading
import types
import weakref
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from workers.cpython import IMMUTABLE_TYPE
from workers.errors import PayloadError
from workers.protocol.parcel import INLINE_LIMIT, Parcel, Payload, Ref, copy_of
from workers.serialize import annotations, buffers, by_value, caches, classes, generators, sentinels, travelling
from workers.serialize.by_value import Loaded, Namespace
from workers.serialize.lookups import mentioned_names
from workers.serialize.streams import Streams
from workers.signal_handlers import reraise_if_from_handler

# Objects of libraries whose plain copy would silently do something else on a worker.

_LOST = (
    "This Optuna trial came with a copy of its study, so what it suggests or reports here would never reach yours."
    " Call `trial.suggest_...` in the script and send the values, or give the study a `storage` that all share."
)


def _reduce_for_library(value: Any) -> Any:
    kind = type(value)
    if kind.__name__ == "Trial" and type(getattr(value, "storage", None)).__name__ == "InMemoryStorage":
        return _read_only_trial, (kind, vars(value))
    if kind.__name__ == "Core" and kind.__module__ == "loguru._logger" and value is sys.modules["loguru"].logger._core:
        return _own_sinks, ()
    if kind in (weakref.WeakSet, weakref.WeakValueDictionary, weakref.WeakKeyDictionary):
        return kind, (), list(value if kind is weakref.WeakSet else value.items()), None, None, _fill_weakly
    return NotImplemented


def _fill_weakly(container: Any, members: list[Any]) -> None:
    """Fill a weak container and keep its members alive, since what does so in the script is not here."""
    container.update(members)
    container._kept_alive = members


def _read_only_trial(kind: Any, attributes: dict[str, Any]) -> Any:
    trial = kind.__new__(kind)
    vars(trial).update(attributes, storage=_ReadOnly(attributes["storage"]))
    return trial


class _ReadOnly:
    def __init__(self, storage: Any) -> None:
        self._storage = storage

    def __getattr__(self, name: str) -> Any:
        if name.startswith("set_"):
            raise PayloadError(_LOST)
        return getattr(object.__getattribute__(self, "_storage"), name)


def _own_sinks() -> Any:
    """The core of the worker's own loguru, which passes its records on to the script's."""
    import loguru  # type: ignore[import-not-found, unused-ignore]

    return vars(loguru.logger)["_core"]


# Pickling and loading

PROTOCOL = 5
SCALARS = frozenset({type(None), bool, int, float})
ATOMS = SCALARS | {str, bytes}

_DEPEND_ON_THE_OBJECT = frozenset({"builtins", "loguru", "torch", "typing", "memmap", "Trial"})
"""The packages and types for which it depends on the object whether pickle's own way will do."""
_HOOKS = frozenset({
    "__reduce_ex__", "__reduce__", "__getstate__", "__setstate__", "__getnewargs__", "__getnewargs_ex__", "__getattr__",
})  # fmt: skip

_always_ordinary: dict[type, Callable[[Any], object] | None] = dict.fromkeys([slice, range, complex])

namespace: Namespace | None = None
"""Where loaded functions of `__main__` get their globals. Set in a runner; elsewhere each gets a frozen copy."""


class _NotPlain(Exception):
    pass


class _PlainPickler(pickle.Pickler):
    def reducer_override(self, obj: object) -> Any:  # not called for the built-in scalars and containers
        raise _NotPlain


class Pickler(annotations.Pickler):  # type: ignore[misc]
    def __init__(self, *, self_contained: bool = False, copies_maps: bool = False, file: Any = None) -> None:
        large: list[memoryview] = []

        def stays_in_band(buffer: pickle.PickleBuffer) -> bool:
            view = buffer.raw()
            if len(view) > INLINE_LIMIT:
                large.append(view)
            return len(view) <= INLINE_LIMIT

        self.file = io.BytesIO() if file is None else file
        # cloudpickle's is a ChainMap, which runs Python code for every object.
        self.dispatch_table = copyreg.dispatch_table | annotations.Pickler.dispatch_table.maps[0]
        super().__init__(self.file, PROTOCOL, stays_in_band)
        self.buffers = large
        self.refs: list[Ref] = []
        self.code: list[Any] = []
        """The functions, classes and modules that it has met."""
        self.noted_before: list[Streams] = []
        """For each earlier pickle that is part of this one, the `Streams` that has its code."""
        self.generators: list[Any] = []
        self.files: list[tuple[Any, Any]] = []
        """The files that it has met, each with its ticket if it has one that this process answers for."""
        self._self_contained, self._copies_maps = self_contained, copies_maps
        self._sentinels = sentinels.Reducer()
        self._ordinary: dict[type, Callable[[Any], object] | None] = _always_ordinary.copy()
        """For types that it has met, the test of whether pickle's own way will do. None if it always will."""

    def reducer_override(self, obj: Any) -> Any:
        # A map's items are mostly of a few types, and the search below costs more than pickling one of them.
        if (kind := type(obj)) in self._ordinary and ((test := self._ordinary[kind]) is None or test(obj)):
            return NotImplemented
        if kind is types.FunctionType or kind is types.ModuleType or issubclass(kind, type):
            self._note_code(obj)
        elif issubclass(kind, types.ModuleType) and sys.modules.get(name := vars(obj).get("__name__", "")) is obj:
            self.code.append(obj)  # cloudpickle knows only plain modules, and mpmath's is not one
            return importlib.import_module, (name,)
        elif issubclass(kind, Ref):
            self.refs.append(obj)
            self.code += obj.code
            return ref_at, (len(self.refs) - 1,)
        elif issubclass(kind, travelling.Travels):
            travelling.was_met = True
            return self._reduce_file(obj)
        elif kind is caches.CachedFunction:
            self.code.append(obj.__wrapped__)
            if not by_value.importable(obj):
                name = f"{obj.__module__}.{getattr(obj, '__qualname__', '')}"
                return caches.cached, (obj.__wrapped__, obj.cache_parameters(), name, self._version(obj))
        elif generators.kind_of(kind) is not None:
            if not generators.global_home(obj):
                self.generators.append(obj)
        elif (reduced := _reduce_for_library(obj)) is not NotImplemented:
            return reduced
        elif (window := buffers.window_of(obj)) is not None:
            with_copy = self._self_contained or namespace is not None
            return buffers.reduce_map(obj, window, with_copy=with_copy, as_it_is_now=self._copies_maps)
        elif (reduced := self._sentinels.reduce(obj)) is not NotImplemented or (
            reduced := buffers.reduce_view(obj)
        ) is not NotImplemented:
            return reduced
        elif (reduced := by_value.mend(obj, super().reducer_override(obj))) is NotImplemented:
            self._note_as_ordinary(kind)
            return reduced
        else:
            return reduced
        return by_value.mend(obj, super().reducer_override(obj))

    def is_faithful(self) -> bool:
        """Whether the last dump will load as it should. If not, another pickler of this kind will do better."""
        return True

    def _note_code(self, code: Any) -> None:
        self.code.append(code)
        travelling.was_met |= isinstance(code, type) and code.__name__ in travelling.MADE_BY
        if type(code) is types.FunctionType and not str(code.__module__).startswith("workers."):
            travelling.note_code(code.__code__)

    def _note_as_ordinary(self, kind: Any) -> None:
        """Remember that pickle's own way may do for this type, as no special rule applied to one of its objects."""
        if kind.__name__ == "ndarray":
            self._ordinary[kind] = buffers.is_in_plain_memory
        elif hasattr(kind, "get_total_buffer_size"):  # it may be a view: see `buffers.reduce_view`
            return
        elif _DEPEND_ON_THE_OBJECT.isdisjoint((str(kind.__module__).partition(".")[0], kind.__name__)):
            self._ordinary[kind] = sentinels.holds_more_than_text if sentinels.compares_by_identity(kind) else None
        if kind in self._ordinary and kind.__flags__ & IMMUTABLE_TYPE:
            _always_ordinary[kind] = self._ordinary[kind]

    def _reduce_file(self, file: Any) -> Any:
        reduced, ticket = file.for_sending()
        self.files.append((file, ticket))
        return reduced

    def _version(self, cached: Any) -> caches.Version | None:
        pickler = _ForDigest()
        pickler.dump(cached.__wrapped__)
        digest = hashlib.blake2b(pickler.file.getbuffer(), digest_size=16)
        digest.update(repr((list(map(zlib.crc32, pickler.buffers)), [ref.key for ref in pickler.refs])).encode())
        functions = [f for f in pickler.code if type(f) is types.FunctionType and not by_value.importable(f)]
        names = {one.__name__ if issubclass(type(one), types.ModuleType) else one.__module__ for one in pickler.code}
        names.update(*(mentioned_names(f.__code__) for f in functions))
        return caches.Version(id(cached), digest.digest(), frozenset(names), caches.clearings_of(cached).count)


def leaves_it_to_pickle(kind: Any, *but_for: str) -> bool:
    """Whether neither this class nor this library has a say in how its objects are pickled or loaded."""
    is_plain = all(getattr(kind, name, None) is getattr(object, name, None) for name in _HOOKS.difference(but_for))
    return is_plain and kind not in copyreg.dispatch_table and not issubclass(kind, Ref | travelling.Travels)


def is_named_tuple(kind: Any) -> bool:
    """Whether a class is a named tuple, and not a subclass of one, which may have a `__new__` of its own."""
    maker = getattr(vars(kind).get("__getnewargs__"), "__code__", None)
    return (
        kind.__bases__ == (tuple,)
        and getattr(maker, "co_qualname", "").startswith("namedtuple.")
        and leaves_it_to_pickle(kind, "__getnewargs__")
    )


class _ForDigest(Pickler):
    def reducer_override(self, obj: Any) -> Any:
        return by_value.without_slot_names(obj, super().reducer_override(obj))

    def _version(self, cached: Any) -> None:
        return None


class _Looking(Pickler):
    def _reduce_file(self, file: Any) -> Any:
        self.files.append((file, None))
        return int, ()


class _Opening(threading.local):
    parcel: Parcel | None = None


_opening = _Opening()


def ref_at(index: int) -> Ref:
    assert _opening.parcel is not None
    return _opening.parcel.refs[index]


def dumps_plain(value: object) -> Payload | None:
    """Pickle a value of built-in scalars and containers alone, or give None. Several times quicker than `dumps_any`."""
    if type(value) in ATOMS:
        data = pickle.dumps(value, PROTOCOL)
    else:
        file = io.BytesIO()
        try:
            _PlainPickler(file, PROTOCOL).dump(value)
        except _NotPlain:
            return None
        data = file.getvalue()
    return data if len(data) <= INLINE_LIMIT else Parcel([memoryview(data)])


def dumps_any(
    value: object,
    *,
    snapshot: bool = True,
    streams: Streams | None = None,
    self_contained: bool = False,
    kind: Callable[..., Pickler] = Pickler,
) -> Payload:
    """Pickle anything.

    Args:
        snapshot: if false, the payload points into the value's own large buffers, so send it before they change.
        streams: for the function or arguments of a call or map, whose random generators must not be plain copies.
        self_contained: it will be loaded where there is no driver to ask.
    """

    def dumped(whole: object) -> Pickler:
        while True:
            pickler = kind(self_contained=self_contained, copies_maps=streams is not None and streams.copies_maps)
            pickler.dump(whole)
            if pickler.is_faithful():
                return pickler

    pickler = dumped(value)
    if pickler.files:
        sent = [pair for pair in pickler.files if pair[1] is not None]
        travelling.outside_calls.update(sent if streams is None or streams.f is None else ())
        if streams is not None:
            streams.files.update((ticket.id, ticket) for _, ticket in sent)
    if streams is not None:
        streams.note(pickler.code, pickler.refs)
        for earlier in pickler.noted_before:
            streams.note_as(earlier)
        if (arranged := streams.arrange(value, pickler.generators, generators_in)) is not None:
            pickler = dumped(arranged)
    data = pickler.file.getvalue()
    if len(data) <= INLINE_LIMIT and not pickler.buffers and not pickler.refs:
        return data
    return Parcel([memoryview(data), *(map(copy_of, pickler.buffers) if snapshot else pickler.buffers)], pickler.refs)


def dumps(value: object, *, streams: Streams | None = None, **options: Any) -> Payload:
    """Pickle a value, by `dumps_plain` if that will do. Takes the options of `dumps_any`."""
    plain = None if streams is not None and streams.residents() else dumps_plain(value)
    return dumps_any(value, streams=streams, **options) if plain is None else plain


def dumps_whole(value: object, kind: Callable[[], Pickler] = Pickler) -> bytes:
    """Pickle something small in one piece."""
    pickler = kind()
    pickler.dump(value)
    if pickler.buffers or pickler.refs:
        raise pickle.PicklingError("it holds a large array, a handle or a channel")
    return pickler.file.getvalue()


def generators_in(value: object) -> list[Any]:
    return generators.outermost(_looked_through(value).generators)


def code_in(value: object) -> list[Any]:
    return _looked_through(value).code


def ids_in(value: object) -> set[int]:
    return set(_looked_through(value).memo.copy())


def objects_in(value: object) -> list[Any]:
    return [one for _, one in _looked_through(value).memo.copy().values()]


def files_in(value: object) -> list[Any]:
    return [file for file, _ in _looked_through(value).files] if travelling.is_in_use() else []


def _looked_through(value: object) -> Pickler:
    """A pickler that has gone through `value`, as far as that can be pickled."""
    pickler = _Looking(file=types.SimpleNamespace(write=len))
    try:
        pickler.dump(value)
    except Exception as error:
        reraise_if_from_handler(error)
    return pickler


def loads(payload: Payload, unpickle: Callable[..., Any] = pickle.loads) -> Any:
    return loads_into(payload, namespace and by_value.HandleNamespace(namespace), unpickle).value


def dumps_atoms(values: Sequence[Any]) -> list[bytes] | None:
    """A payload for each, if all are None, numbers or short texts. Several times quicker than one by one."""
    if not ATOMS.issuperset(map(type, values)):
        return None
    found = list(map(pickle.dumps, values, itertools.repeat(PROTOCOL)))
    return found if max(map(len, found), default=0) <= INLINE_LIMIT else None


def loads_each(payloads: Iterable[Any], load: Callable[[Any], Any]) -> list[Any]:
    """Load each payload. `load` gets those that may name a class or a function; the others need nothing set up."""
    plain, names_one = pickle.loads, pickle.STACK_GLOBAL[0]
    return [plain(one) if type(one) is bytes and names_one not in one else load(one) for one in payloads]


def loads_into(
    payload: Payload,
    into: Namespace | None,
    unpickle: Callable[..., Any] = pickle.loads,
    keep: Callable[[bytes], Loaded] | None = None,
) -> Loaded:
    loading = by_value.loading
    outer = loading.namespace, loading.keep, loading.loaded, _opening.parcel
    loading.namespace, loading.keep = into, keep
    loading.loaded = loaded = Loaded()
    hooks_run = classes.hooks_run
    try:
        if isinstance(payload, bytes):
            loaded.value = unpickle(payload)
        else:
            _opening.parcel = payload
            loaded.value = unpickle(payload.parts[0], buffers=payload.parts[1:])
        # Now that its classes exist, a second load undoes what making them has done to the values that came along.
        return loaded if into is None or classes.hooks_run == hooks_run else loads_into(payload, into, unpickle, keep)
    finally:
        loading.namespace, loading.keep, loading.loaded, _opening.parcel = outer
