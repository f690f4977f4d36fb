"""Items as they are when they are drawn: an iterator may yield one buffer again and again, refilled."""

import io
import itertools
import pickle
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from workers.wire import buffers, generators, sentinels, streams
from workers.wire.caches import CachedFunction
from workers.wire.pickling import ATOMS, PROTOCOL

_HOLD_THEIR_ITEMS: tuple[type, ...] = (
    *(list, tuple, range, str, bytes, dict, set, frozenset, itertools.repeat, itertools.count, itertools.product),
    *(type({}.keys()), type({}.values()), type({}.items())),
)
_SHARED = (type, types.FunctionType, types.ModuleType, types.CodeType, CachedFunction)


def as_drawn(iterable: Iterable[Any]) -> Iterator[Any]:
    if isinstance(iterable, _HOLD_THEIR_ITEMS) or type(iterable) is getattr(sys.modules.get("numpy"), "ndarray", None):
        return iter(iterable)
    return (item if type(item) in ATOMS else clone(item) for item in iterable)


def clone(value: Any) -> Any:
    """A deep copy that shares whatever travels by identity. The value itself if it cannot be copied."""
    if type(value) is tuple and ATOMS.issuperset(map(type, value)):
        return value
    cloner = _Cloner(file := io.BytesIO())
    try:
        cloner.dump((value, cloner.generators))
        file.seek(0)
        reader = _Reader(file, buffers=cloner.buffers)
        reader.shared = cloner.shared
        copy, copied_generators = reader.load()
    except Exception:  # sending it will say what is wrong
        return value
    for pair in zip(cloner.generators, copied_generators, strict=True):
        streams.note_copy(*pair)
    return copy


class _Cloner(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        self.buffers: list[bytearray] = []
        self.shared: list[Any] = []
        self.generators: list[Any] = []
        self._sentinels = sentinels.Reducer()
        keep = self.buffers.append
        super().__init__(file, PROTOCOL, buffer_callback=lambda buffer: keep(bytearray(buffer.raw())))

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if obj is _shared:
            return NotImplemented
        if generators.kind_of(kind) is not None:
            is_shared = generators.global_home(obj) is not None
            self.generators += [] if is_shared else [obj]
        else:
            is_shared = (
                issubclass(kind, _SHARED)
                or kind.__module__.startswith("workers.")
                or buffers.window_of(obj) is not None
            )
            is_shared = is_shared or self._sentinels.reduce(obj) is not NotImplemented
        if not is_shared:
            return buffers.reduce_tensor(obj)
        self.shared.append(obj)
        return _shared, (len(self.shared) - 1,)


def _shared(index: int) -> None:
    """Only its name is used: the reader puts a lookup in its place."""


class _Reader(pickle.Unpickler):
    shared: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        return self.shared.__getitem__ if (module, name) == (__name__, "_shared") else super().find_class(module, name)
