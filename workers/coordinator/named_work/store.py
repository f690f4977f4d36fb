"""Bundles on disk, each in a record file of its own. docs/attach.md gives the format."""

import contextlib
import hashlib
import itertools
import os
import shutil
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from managers import janitor
from workers.coordinator.values import Shared, Value
from workers.journal import records
from workers.net.writer import nothing
from workers.protocol.bundles import bundle, unbundle
from workers.protocol.parcel import Parcel, Ref, copy_of
from workers.threads import when_collected

Outline = tuple[list[int], list[int]]
"""Of a parcel: the sizes of its parts, and the keys of its refs."""
_VALUES = "values"
_REMOVE = "import shutil, sys; shutil.rmtree(sys.argv[1], True)"


class Store:
    """Its methods block, and raise OSError. The shared values that a bundle mentions are stored with it."""

    def __init__(self, folder: str, revive: Callable[[int, Any], Shared]) -> None:
        """`revive` makes a shared value from its key and payload. With no `folder`, it has one until `close`."""
        self._call_off_removal: Callable[[], None] | None = None
        if not folder:
            folder = tempfile.mkdtemp(prefix="hpc-workers-")
            self._call_off_removal = janitor.guard([sys.executable, "-I", "-S", "-c", _REMOVE, folder], os.environ)
        self.folder, self._revive = folder, revive
        self._unwritten: dict[str, tuple[str, object, Parcel, Callable[[], None]]] = {}
        self._values: weakref.WeakSet[Ref] = weakref.WeakSet()
        self.damaged: list[str] = []

    def put(self, kind: str, key: object, parcel: Parcel, *, sync: bool = True) -> None:
        """Readers see the old entry or the new one, whenever this process ends."""
        path, (outline, body) = self._path(kind, key), self.flatten(parcel)
        os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
        draft = f"{path}.{os.urandom(4).hex()}.draft"
        try:
            with open(draft, "xb") as file:
                file.writelines([records.first_line(), records.encode(os.urandom(4), outline, body), body])
                file.flush()
                if sync:
                    os.fsync(file.fileno())
            os.replace(draft, path)
        except OSError:
            _remove(draft)
            raise

    def put_when_possible(self, kind: str, key: object, parcel: Parcel, then: Callable[[], None] = nothing) -> None:
        """For what is also in memory, and needed on disk only once this process has ended. Never raises."""
        self._unwritten[self._path(kind, key)] = kind, key, parcel, then
        self.catch_up()

    def catch_up(self) -> None:
        with contextlib.suppress(OSError):
            for path, (kind, key, parcel, then) in list(self._unwritten.items()):
                self.put(kind, key, parcel, sync=then is not nothing)
                del self._unwritten[path]
                then()

    def close(self) -> None:
        if self._call_off_removal is not None:
            shutil.rmtree(self.folder, ignore_errors=True)
            self._call_off_removal()

    def remove(self, kind: str, key: object) -> None:
        self._unwritten.pop(self._path(kind, key), None)
        _remove(self._path(kind, key))

    def load(self, kind: str) -> Iterator[Parcel]:
        """Entries that cannot be read are left out, and listed in `damaged`."""
        for path in self._paths(kind):
            if path.endswith(".draft"):
                _remove(path)
            elif (parcel := self._read(path)) is not None:
                yield parcel

    def clear(self, kind: str) -> None:
        for path in self._paths(kind):
            _remove(path)

    def drop_unused_values(self) -> None:
        """Once all has been loaded."""
        for path in set(self._paths(_VALUES)) - {self._path(_VALUES, ref.key) for ref in self._values}:
            _remove(path)

    def flatten(self, parcel: Parcel) -> tuple[Outline, bytes]:
        for ref in parcel.refs:
            if isinstance(ref, Shared) and ref not in self._values:
                self.put(_VALUES, ref.key, bundle(None, [ref.payload]))
                self._keep_while_it_lives(ref)
        return (list(map(len, parcel.parts)), [ref.key for ref in parcel.refs]), b"".join(parcel.parts)

    def rebuild(self, outline: Outline, body: bytes) -> Parcel:
        sizes, keys = outline
        ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        return Parcel([copy_of(memoryview(body)[start:end]) for start, end in ends], list(map(self.ref, keys)))

    def ref(self, key: int) -> Ref:
        """Channels and kept values are not stored. After their coordinator, a ref to one stands for nothing."""
        path = self._path(_VALUES, key)
        if (ref := Value.with_key(key)) is None and os.path.exists(path) and (parcel := self._read(path)) is not None:
            self._keep_while_it_lives(ref := self._revive(key, unbundle(parcel)[1][0]))
        return ref or Ref(key, None)

    def _keep_while_it_lives(self, ref: Ref) -> None:
        self._values.add(ref)
        when_collected(ref, _remove, self._path(_VALUES, ref.key))

    def _read(self, path: str) -> Parcel | None:
        with contextlib.suppress(records.Damaged), open(path, "rb") as file:
            reader = records.Reader(file, path)
            for record in reader:
                return self.rebuild(record.label, reader.body(record))
        self.damaged.append(path)
        return None

    def _paths(self, kind: str) -> list[str]:
        folder = os.path.join(self.folder, kind)
        return [os.path.join(folder, name) for name in sorted(os.listdir(folder))] if os.path.isdir(folder) else []

    def _path(self, kind: str, key: object) -> str:
        return os.path.join(self.folder, kind, hashlib.sha256(ascii(key).encode()).hexdigest()[:32])


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)
