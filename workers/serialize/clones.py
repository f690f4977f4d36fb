"""Items as they are when they are drawn: an iterator may yield one buffer again and again, refilled."""

import io
import itertools
import pickle
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from workers.observe.notices import notify_once
from workers.serialize import buffers, generators, sentinels, streams
from workers.serialize.caches import CachedFunction
from workers.serialize.pickling import ATOMS, PROTOCOL
from workers.serialize.ration import Ration

_HOLD_THEIR_ITEMS: tuple[type, ...] = (
    *(list, tuple, range, str, bytes, dict, set, frozenset, itertools.repeat, itertools.count, itertools.product),
    *(type({}.keys()), type({}.values()), type({}.items())),
)
_SHARED = (type, types.FunctionType, types.ModuleType, types.CodeType, CachedFunction)


def as_drawn(iterable: Iterable[Any]) -> Iterator[Any]:
    if isinstance(iterable, _HOLD_THEIR_ITEMS) or type(iterable) is getattr(sys.modules.get("numpy"), "ndarray", None):
        return iter(iterable)
    return copied(iterable)


def copied(iterable: Iterable[Any]) -> Iterator[Any]:
    copier = _Copier()
    return (item if type(item) in ATOMS else copier.copy(item) for item in iterable)


class _Copy(NamedTuple):
    original: Any
    contents: object
    value: Any
    is_constant: bool = False


class _Copier:
    """Remembers the last item: in `((mesh, n) for n in ...)`, one copy of the mesh serves all."""

    def __init__(self) -> None:
        self._last: dict[int, _Copy] = {}
        self._ration = Ration()
        self._unchecked = False

    def copy(self, item: Any) -> Any:
        if type(item) is tuple and ATOMS.issuperset(map(type, item)):
            return item
        members = item if type(item) is tuple else (item,)
        self._last = copies = {id(one): self._member(one) for one in members if type(one) not in ATOMS}
        copied = tuple(copies[id(one)].value if id(one) in copies else one for one in members)
        return copied if type(item) is tuple else copied[0]

    def _member(self, value: Any) -> _Copy:
        if (last := self._last.get(id(value))) is None or not last.is_constant:
            return _clone(value, last)
        if not self._ration.is_due:
            self._unchecked = True
            return last
        with self._ration.spending():
            copy = _clone(value, last)
        if self._unchecked and not copy.is_constant:
            notify_once(
                f"refilled {type(value)}",
                f"a map's iterator changed a {type(value).__name__} that it had long yielded unchanged, and that is too"
                " large to compare each time, so the last items may have had its earlier contents. Yield a copy.",
            )
        self._unchecked = False
        return copy


def _clone(value: Any, last: _Copy | None) -> _Copy:
    """A deep copy that shares whatever travels by identity. The value itself if it cannot be copied."""
    cloner = _Cloner(file := io.BytesIO())
    try:
        cloner.dump((value, cloner.generators))
        contents = file.getvalue(), cloner.buffers, list(map(id, cloner.shared))
        if last is not None and last.contents == contents:
            return last._replace(is_constant=True)
        file.seek(0)
        reader = _Reader(file, buffers=cloner.buffers)
        reader.shared = cloner.shared
        copy, copied_generators = reader.load()
    except Exception:  # sending it will say what is wrong
        return _Copy(value, None, value)
    for pair in zip(cloner.generators, copied_generators, strict=True):
        streams.note_copy(*pair)
    return _Copy(value, contents, copy)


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
