"""A named map's results on the coordinator's disk, and the tally of its present run."""

import contextlib
import functools
import os
import re
import shutil
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from workers.named.work.disk import BundleFiles
from workers.protocol.bundles import refs_of, unbundle
from workers.protocol.codec import pack, unpack
from workers.protocol.parcel import Parcel, Payload, Ref
from workers.snapshot import cache
from workers.store import results
from workers.store.former import layouts
from workers.store.index import Failure, Index, RunOutcomes
from workers.store.records import Damaged, Reader
from workers.store.results import Block, Done, Entry, Place, ResultWriter, Scan

# A named map's store, on the coordinator's side. Each coordinator appends to a file of its own.

Cursor = tuple[int, int]
"""The number of a file, and an offset in it."""
_FILE_NAME = re.compile(r"(\d+)\.v2\.records")
_PARCEL = b"P"
"""The first byte of a value with several parts or handles, before the size of its outline. No pickle begins so."""
_BYTES_AT_ONCE = 4 << 20


class Log:
    """The record files of one named map. Its methods block, and raise OSError."""

    def __init__(self, store: BundleFiles, map_id: str) -> None:
        self._store, self.folder = store, os.path.join(store.folder, "results", map_id)
        self._writer: ResultWriter | None = None
        self._refs: set[Ref] = set()
        """The handles in the log's values, which live as long as the log does."""
        self._is_synced = True
        self.end: Cursor = max(((n, os.path.getsize(self._path(n))) for n in self._numbers()), default=(0, 0))

    def scan(
        self, cursor: Cursor = (0, 0), skipped: Collection[str] = results.DETAILS
    ) -> Iterator[tuple[Entry, Cursor]]:
        """The entries from this cursor on, each with the cursor after it."""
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
        """The stored values, with None for a damaged one. `places` has a column for each field of `Place`."""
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
        with cache.drafted(self._path(0)) as draft:
            self._writer = ResultWriter(draft, 0)
            self.note((results.CATALOGUE, catalogue))
            for name in sorted(name for name in os.listdir(self.folder) if name.endswith(".records")):
                with open(path := os.path.join(self.folder, name), "rb") as file:
                    self._copy_former(Reader(file, path), run, catalogue[0])
            self.sync()
            self.close()

    def _copy_former(self, reader: Reader, run: bytes, catalogue: bytes) -> None:
        """Copy a file of version 1. A void record there marks a damaged one, skipped here too, or a retry."""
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


# What has become of the items of a named map's present run. Their results are on disk, and not in memory.


class Sent(NamedTuple):
    worker: int
    ticket: int
    indices: Sequence[int]


class Tally:
    def __init__(self, log: Log, run: bytes, total: int, cannot_write: Callable[[OSError], None]) -> None:
        self.log, self._run, self._total, self._cannot_write = log, run, total, cannot_write
        self.has_ended = bytearray(max(total, 0))
        """For each item, whether it is done or has failed for good."""
        self.done = 0
        self.failed: dict[int, Failure] = {}
        self._unwritten: deque[Callable[[], None]] = deque()

    @property
    def is_complete(self) -> bool:
        return self.done + len(self.failed) == self._total

    @property
    def waits_for_room(self) -> bool:
        return bool(self._unwritten)

    def index(self) -> Index:
        """An index of all of the map's store, following this run."""
        index = Index()
        index.run = RunOutcomes(self._run, len(self.has_ended))
        index.add(entry for entry, _ in self.log.scan())
        return index

    def recover(self) -> list[Sent]:
        """Read the log. Returns the batches that may still be running, each cut to the items that are its own."""
        sent: list[Sent] = []
        last_sent_in: dict[int, int] = {}
        for (kind, body), _ in self.log.scan():
            if kind == results.BLOCK:
                self.log.hold_handles(Block(*body))
            if kind == results.SENT and body[0] == self._run:
                last_sent_in.update(dict.fromkeys(body[3], len(sent)))
                sent.append(Sent(*body[1:]))
            for index in self.count((kind, body)):
                last_sent_in.pop(index, None)
        running = []
        for number in sorted(set(last_sent_in.values())):
            indices = sent[number].indices
            own = next((at for at, index in enumerate(indices) if last_sent_in.get(index) != number), len(indices))
            running += [sent[number]._replace(indices=indices[:own])] if own else []
        return running

    def count(self, entry: Entry) -> Sequence[int]:
        """Take note of an entry that is in the log. Returns the items that it is about."""
        kind, body = entry
        if kind not in (results.BLOCK, results.FAILED, results.VOID) or body[0] != self._run:
            return ()
        indices: Sequence[int] = [body[1]] if kind == results.FAILED else body[1]
        indices = results.column(Block(*body), "indices") if kind == results.BLOCK else indices
        for index in indices:
            self.done -= self.has_ended[index] and self.failed.pop(index, None) is None
            self.has_ended[index] = kind != results.VOID
        if kind == results.FAILED:
            self.failed[body[1]] = Failure(*body[1:])
        self.done += len(indices) * (kind == results.BLOCK)
        return indices

    def note(self, *entries: Entry) -> None:
        """Write entries to the log, and count them. Raises OSError."""
        self.log.note(*entries)
        for entry in entries:
            self.count(entry)

    def note_sent(self, sent: Sent) -> None:
        with contextlib.suppress(OSError):  # it costs no more than a second run after a coordinator's death
            self.log.note((results.SENT, (self._run, *sent)))

    def add(self, catalogue: bytes, done: Done, values: Sequence[Payload], others: Sequence[Entry]) -> None:
        def write() -> None:
            self.log.add(self._run, catalogue, done, values, *others)
            self.done += len(values)

        for index in done.indices:
            self.has_ended[index] = True
        self._put(write if values else functools.partial(self.log.note, *others))

    def add_failure(self, index: int, detail: Sequence[object], error: Payload) -> None:
        self._put(lambda: self.note((results.FAILED, (self._run, index, *detail, self.log.add_error(error)))))

    def write(self, *, sync: bool = False) -> None:
        """Write the entries that have been waiting for room."""
        try:
            while self._unwritten:
                self._unwritten[0]()
                self._unwritten.popleft()
            if sync:
                self.log.sync()
        except OSError as error:
            self._cannot_write(error)

    def _put(self, write: Callable[[], None]) -> None:
        self._unwritten.append(write)
        self.write()
