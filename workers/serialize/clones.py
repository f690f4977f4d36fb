"""Items as they are when they are drawn: an iterator may yield one buffer again and again, refilled."""

import io
import itertools
import pickle
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from workers.serialize import buffers, generators, sentinels, streams, travelling
from workers.serialize.caches import CachedFunction
from workers.serialize.homes import cached_by_type, is_a_library
from workers.serialize.pickling import ATOMS, PROTOCOL
from workers.signal_handlers import reraise_if_from_handler

_HOLD_THEIR_ITEMS: tuple[type, ...] = (
    *(list, tuple, range, str, bytes, dict, set, frozenset, itertools.repeat, itertools.count, itertools.product),
    *(type({}.keys()), type({}.values()), type({}.items())),
)
_SHARED = (type, types.FunctionType, types.ModuleType, types.CodeType, CachedFunction)


def holds_its_items(iterable: object) -> bool:
    array = getattr(sys.modules.get("numpy"), "ndarray", None)
    return isinstance(iterable, _HOLD_THEIR_ITEMS) or type(iterable) is array


def is_at_hand(iterable: object) -> bool:
    return holds_its_items(iterable) and hasattr(iterable, "__len__")


def with_items_as_they_are(iterable: Any) -> Any:
    """An iterable with its items copied now, if it is at hand. Those of any other are copied as they are drawn."""
    return list(copied(iterable)) if is_at_hand(iterable) and type(iterable) is not range else iterable


def copied_whole(iterable: Any) -> Any:
    """An iterable at hand, copied in one piece so that its items go on sharing what they share, which may be large."""
    return _clone(list(iterable), None).value if is_at_hand(iterable) and type(iterable) is not range else iterable


@cached_by_type
def is_users_class(kind: type) -> bool:
    return str(kind.__module__).partition(".")[0] not in ("workers", "managers") and not is_a_library(kind.__module__)


def as_drawn(iterable: Iterable[Any]) -> Iterator[Any]:
    return iter(iterable) if holds_its_items(iterable) else copied(iterable)


def copied(iterable: Iterable[Any]) -> Iterator[Any]:
    copier = _Copier()
    return (item if type(item) in ATOMS else copier.copy(item) for item in iterable)


class _Copy(NamedTuple):
    original: Any
    frozen: "Frozen | None"
    value: Any


class _Copier:
    """Copies items, and remembers the last one.

    In `((mesh, n) for n in ...)`, one copy of the mesh serves all while it is unchanged.
    """

    def __init__(self) -> None:
        self._last: dict[int, _Copy] = {}

    def copy(self, item: Any) -> Any:
        if type(item) is tuple and ATOMS.issuperset(map(type, item)):
            return item
        members = item if type(item) is tuple else (item,)
        self._last = copies = {
            id(one): _clone(one, self._last.get(id(one))) for one in members if type(one) not in ATOMS
        }
        copied = tuple(copies[id(one)].value if id(one) in copies else one for one in members)
        return copied if type(item) is tuple else copied[0]


class Frozen:
    """A value as it is now, to make copies from and to compare with later."""

    def __init__(self, value: Any, *, keeps_generators: bool = False, is_shallow: bool = False) -> None:
        """If it `is_shallow`, the other objects of the user's classes are shared."""
        self._options = keeps_generators, id(value) if is_shallow else None
        self._cloner = _Cloner(file := io.BytesIO(), *self._options)
        self._cloner.dump((value, self._cloner.generators))
        self._data, self._buffers = file.getvalue(), list(map(bytes, self._cloner.buffers))
        self._cloner.buffers.clear()  # they would keep an array from being resized
        self.size = len(self._data) + sum(map(len, self._buffers))

    def is_still(self, value: Any) -> bool:
        now = _Cloner(file := io.BytesIO(), *self._options)
        now.dump((value, now.generators))
        sizes, others = list(map(len, now.buffers)), list(map(id, now.shared))
        alike = (file.getvalue(), sizes, others) == (
            self._data,
            list(map(len, self._buffers)),
            list(map(id, self._cloner.shared)),
        )
        return alike and all(map(bytes.startswith, self._buffers, now.buffers))  # as fast as memory allows

    def fingerprint(self) -> int:
        """A number that differs once the value has changed."""
        return hash((self._data, *self._buffers, *map(id, self.shared)))

    @property
    def shared(self) -> list[Any]:
        """The objects that a copy shares with the value."""
        return self._cloner.shared

    @property
    def has_files(self) -> bool:
        return any(isinstance(one, travelling.Travels) for one in self._cloner.shared)

    def copy(self, *, pins_files: bool = False) -> Any:
        """A deep copy that shares whatever travels by identity."""
        reader = _Reader(io.BytesIO(self._data), buffers=map(bytearray, self._buffers))
        reader.shared = self._cloner.shared
        if pins_files and self.has_files:
            reader.shared = [one.pinned() if isinstance(one, travelling.Travels) else one for one in reader.shared]
        copy, copied_generators = reader.load()
        for pair in zip(self._cloner.generators, copied_generators, strict=True):
            streams.note_copy(*pair)
        return copy


def _clone(value: Any, last: _Copy | None) -> _Copy:
    """A copy of a value: `last` if the value is unchanged, and the value itself if it cannot be copied."""
    try:
        if last is not None and last.frozen is not None and last.frozen.is_still(value):
            return last
        frozen = Frozen(value)
        return _Copy(value, None if frozen.has_files else frozen, frozen.copy(pins_files=True))
    except Exception as error:  # sending it will say what is wrong
        reraise_if_from_handler(error)
        return _Copy(value, None, value)


class _Cloner(pickle.Pickler):
    def __init__(self, file: io.BytesIO, keeps_generators: bool, only: int | None) -> None:
        self._keeps_generators, self._only = keeps_generators, only
        self.buffers: list[memoryview] = []
        self.shared: list[Any] = []
        self.generators: list[Any] = []
        self._sentinels = sentinels.Reducer()
        keep = self.buffers.append
        super().__init__(file, PROTOCOL, buffer_callback=lambda buffer: keep(buffer.raw()))

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if obj is _shared:
            return NotImplemented
        if generators.kind_of(kind) is not None:
            is_shared = self._keeps_generators or generators.global_home(obj) is not None
            self.generators += [] if is_shared else [obj]
        else:
            is_shared = (
                issubclass(kind, _SHARED)
                or kind.__module__.partition(".")[0] == "workers"
                or buffers.window_of(obj) is not None
                or (self._only not in (None, id(obj)) and is_users_class(kind))
            )
            is_shared = is_shared or self._sentinels.reduce(obj) is not NotImplemented
        if not is_shared:
            return buffers.reduce_view(obj)
        self.shared.append(obj)
        return _shared, (len(self.shared) - 1,)


def _shared(index: int) -> None:
    """A placeholder for a shared object. Only its name is used: the reader puts a lookup in its place."""


class _Reader(pickle.Unpickler):
    shared: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        return self.shared.__getitem__ if (module, name) == (__name__, "_shared") else super().find_class(module, name)
