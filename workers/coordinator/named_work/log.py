"""A named map's store, on the coordinator's side. Each coordinator appends to a file of its own."""

import contextlib
import os
import re
import shutil
from collections.abc import Collection, Iterator, Sequence

from workers.coordinator.named_work.store import Store
from workers.protocol.bundles import refs_of, unbundle
from workers.protocol.codec import pack, unpack
from workers.protocol.parcel import Parcel, Payload, Ref
from workers.store import results
from workers.store.former import layouts
from workers.store.records import Damaged, Reader
from workers.store.results import Block, Done, Entry, Place, ResultWriter, Scan

Cursor = tuple[int, int]
"""The number of a file, and an offset in it."""
_FILE_NAME = re.compile(r"(\d+)\.v2\.records")
_PARCEL = b"P"
"""Begins a value that has several parts or handles, before the size of its outline. No pickle begins so."""
_BYTES_AT_ONCE = 4 << 20


class Log:
    """Its methods block, and raise OSError."""

    def __init__(self, store: Store, map_id: str) -> None:
        self._store, self.folder = store, os.path.join(store.folder, "results", map_id)
        self._writer: ResultWriter | None = None
        self._refs: set[Ref] = set()
        """The handles in its values, which live as long as it does."""
        self._is_synced = True
        self.end: Cursor = max(((n, os.path.getsize(self._path(n))) for n in self._numbers()), default=(0, 0))

    def scan(
        self, cursor: Cursor = (0, 0), skipped: Collection[str] = results.DETAILS
    ) -> Iterator[tuple[Entry, Cursor]]:
        """Each entry with the cursor after it."""
        for number in [number for number in self._numbers() if number >= cursor[0]]:
            with open(path := self._path(number), "rb") as file:
                scan = Scan(file, path, cursor[1] if number == cursor[0] else 0, skipped=skipped)
                yield from ((entry, (number, scan.end)) for entry in scan)
            if scan.reader.damage and path not in self._store.damaged:
                self._store.damaged.append(path)

    def page(self, cursor: Cursor, *, with_details: bool) -> tuple[Parcel, Cursor]:
        """Some entries for a script, and the cursor after them."""
        found, size, end = list[bytes](), 0, self.end
        skipped = (results.SENT, *(() if with_details else results.DETAILS))
        for entry, after in self.scan(cursor, skipped) if cursor != end else ():
            if size > _BYTES_AT_ONCE:
                end = cursor
                break
            found.append(pack(entry))
            size, cursor = size + len(found[-1]), after
        return Parcel([memoryview(pack(found))]), end

    def hold_handles(self, block: Block) -> None:
        self._refs.update(map(self._store.ref, block.refs))

    def note(self, *entries: Entry) -> None:
        (writer := self._writer or self._begin_file()).note(*entries)
        self.end, self._is_synced = (writer.number, writer.file.size), False

    def add(self, run: bytes, catalogue: bytes, done: Done, values: Sequence[Payload], *others: Entry) -> None:
        places = self._add_values(values)
        refs = {ref for value in values if type(value) is not bytes for ref in refs_of(value)}
        self.note(*others, (results.BLOCK, results.block_of(run, catalogue, done, places, [ref.key for ref in refs])))

    def add_error(self, error: Payload) -> Place:
        return Place(*(next(iter(column)) for column in self._add_values([error])))

    def values(self, places: Sequence[Sequence[int]]) -> list[Payload | None]:
        """`places` has a column for each field of `Place`. None stands for a value that is damaged."""
        found: list[Payload | None] = [None] * len(places[0])
        for number, (ats, columns) in results.by_file(places).items():
            with contextlib.suppress(FileNotFoundError), open(self._path(number), "rb") as file:
                for at, data in zip(ats, results.read_values(file, columns), strict=True):
                    found[at] = self._rebuilt(data) if data and data[:1] == _PARCEL else data
        return found

    def sync(self) -> None:
        if self._writer is not None and not self._is_synced:
            self._writer.file.sync()
            self._is_synced = True

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            with contextlib.suppress(OSError):
                writer.file.close()

    def remove(self) -> None:
        self.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    def migrate(self, run: bytes, catalogue: tuple[bytes, bytes]) -> None:
        """Copy a log of version 1 into file number 0, which appears whole. The old files stay as they are."""
        if self._numbers() or not os.path.isdir(self.folder):
            return
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft := os.path.join(self.folder, ".draft"))
        self._writer = ResultWriter(draft, 0)
        self.note((results.CATALOGUE, catalogue))
        for name in sorted(name for name in os.listdir(self.folder) if name.endswith(".records")):
            with open(path := os.path.join(self.folder, name), "rb") as file:
                self._copy_former(Reader(file, path), run, catalogue[0])
        self.sync()
        self.close()
        os.replace(draft, self._path(0))

    def _copy_former(self, reader: Reader, run: bytes, catalogue: bytes) -> None:
        """A void record there stands for a damaged one, which is passed over here too, or for a failure to retry."""
        for record in reader:
            kind, indices, detail, outline = record.label
            try:
                values = unbundle(self._store.rebuild(outline, reader.body(record)))[1] if record.size else []
            except Damaged:
                reader.damage.append(record.offset)
                continue
            if kind == "done":
                self.add(run, catalogue, layouts.done_by_position(indices), values)
            elif kind == "failed":
                self.note((results.FAILED, (run, indices[0], *detail, self.add_error(values[0]))))
            elif kind == "void":
                self.note((results.VOID, (run, indices, ())))
        if reader.damage:
            self._store.damaged.append(reader.name)

    def _add_values(self, values: Sequence[Payload]) -> list[Sequence[int]]:
        flat = [value if type(value) is bytes else self._flattened(value) for value in values]
        return (self._writer or self._begin_file()).add_values(flat)

    def _flattened(self, value: Payload) -> bytes:
        assert isinstance(value, Parcel)
        outline, body = self._store.flatten(value)
        self._refs.update(value.refs)
        return b"".join([_PARCEL, len(head := pack(outline)).to_bytes(4), head, body])

    def _rebuilt(self, data: bytes) -> Parcel:
        start = 5 + int.from_bytes(data[1:5])
        return self._store.rebuild(unpack(data[5:start]), memoryview(data)[start:])

    def _begin_file(self) -> ResultWriter:
        os.makedirs(self.folder, 0o700, exist_ok=True)
        number = max(self._numbers(), default=0) + 1
        self._writer = ResultWriter(self._path(number), number)
        return self._writer

    def _numbers(self) -> list[int]:
        names = os.listdir(self.folder) if os.path.isdir(self.folder) else []
        return sorted(int(found[1]) for found in map(_FILE_NAME.fullmatch, names) if found)

    def _path(self, number: int) -> str:
        return os.path.join(self.folder, f"{number:06}.v2.records")
