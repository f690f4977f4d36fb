"""A named map's log: its results, and which worker was sent what. Each coordinator appends to a file of its own."""

import contextlib
import os
import shutil
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from workers.coordinator.named_work.store import Store
from workers.journal import records
from workers.protocol.parcel import Parcel, Ref

_NO_BODY = Parcel([])


class Entry(NamedTuple):
    kind: str
    indices: Sequence[int]
    detail: Any
    refs: Sequence[Ref]
    path: str
    record: records.Record


class Log:
    """Its methods block, and raise OSError."""

    def __init__(self, store: Store, map_id: str) -> None:
        self._store, self.folder = store, os.path.join(store.folder, "results", map_id)
        self._writer: records.Writer | None = None
        self._path = ""
        self._is_synced = True

    def scan(self) -> Iterator[Entry]:
        """What earlier coordinators wrote. A record that is damaged is left out, so its items run again."""
        for path in self._paths():
            with open(path, "rb") as file:
                reader = records.Reader(file, path)
                for record in reader:
                    kind, indices, detail, (_, keys) = record.label
                    yield Entry(kind, _compact(indices), detail, list(map(self._store.ref, keys)), path, _lean(record))
            if reader.damage:
                self._store.damaged.append(path)

    def append(self, kind: str, indices: Sequence[int], detail: object = None, parcel: Parcel = _NO_BODY) -> Entry:
        if self._writer is None:
            os.makedirs(self.folder, 0o700, exist_ok=True)
            self._path = os.path.join(self.folder, f"{len(self._paths()) + 1:06}.records")
            self._writer = records.Writer(self._path)
        outline, body = self._store.flatten(parcel)
        record = self._writer.append_one((kind, list(indices), detail, outline), body)
        self._is_synced = False
        return Entry(kind, _compact(indices), detail, parcel.refs, self._path, _lean(record))

    def read(self, entry: Entry) -> Parcel:
        """Raises Damaged."""
        with open(entry.path, "rb") as file:
            return self._store.rebuild(entry.record.label, records.Reader(file, entry.path).body(entry.record))

    def sync(self) -> None:
        if self._writer is not None and not self._is_synced:
            self._writer.sync()
            self._is_synced = True

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            with contextlib.suppress(OSError):
                writer.close()

    def remove(self) -> None:
        self.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _paths(self) -> list[str]:
        names = sorted(os.listdir(self.folder)) if os.path.isdir(self.folder) else []
        return [os.path.join(self.folder, name) for name in names if name.endswith(".records")]


def _compact(indices: Sequence[int]) -> Sequence[int]:
    return run if list(run := range(indices[0], indices[0] + len(indices))) == list(indices) else indices


def _lean(record: records.Record) -> records.Record:
    """With only the outline of its body for a label."""
    return record._replace(label=record.label[-1])
