"""The records in which results are stored, and writing them. docs/api.md gives the format.

A value is written once, and its checksum is in its block. All else that results need is small, and written twice.
So whichever bytes are damaged, only the items whose values they hold are lost.
"""

import array
import itertools
import operator
import re
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import IO, Any, NamedTuple

from workers.protocol.codec import pack, unpack
from workers.store.records import Damaged, Reader, Writer

VALUES, CATALOGUE, TRACES, BLOCK, ACCEPTED = "values", "catalogue", "traces", "block", "accepted"
INPUTS, LOGS, FAILED, VOID, SENT = "inputs", "logs", "failed", "void", "sent"
"""The kinds of record. Those on the second line are about one run, whose id comes first in them."""
DETAILS = INPUTS, LOGS
"""The kinds of record that can be large, and that are needed only when a user asks for them."""
KEY_SIZE = 16
NO_TRACE = b""
_ONE_KEY = re.compile(b".{%d}" % KEY_SIZE, re.DOTALL)

Entry = tuple[str, Any]
"""A record's kind, and its body unpacked."""


class Place(NamedTuple):
    """Where a value is."""

    file: int
    offset: int
    size: int
    checksum: int


class Block(NamedTuple):
    """A batch of stored results. From `keys` on, each field has a member per result; numbers are in packed arrays."""

    run: bytes
    catalogue: bytes
    """The catalogue's id.

    Empty if no other run may use these results: they are copies of earlier rows, or were given by `on_error`.
    """
    traces: Sequence[bytes]
    """The ids of the traces that its results have."""
    refs: Sequence[int]
    """The keys of the handles in its values."""
    keys: bytes
    trace_numbers: bytes
    indices: bytes
    seconds: bytes
    files: bytes
    offsets: bytes
    sizes: bytes
    checksums: bytes


COLUMNS = {"trace_numbers": "I", "indices": "Q", "seconds": "f", "files": "I", "offsets": "Q", "sizes": "Q"}
COLUMNS["checksums"] = "I"


class Done(NamedTuple):
    """Some results, apart from their values."""

    keys: Sequence[bytes]
    """The results' keys, one by one or already joined."""
    indices: Sequence[int]
    seconds: Sequence[float]
    traces: Sequence[bytes]


def block_of(
    run: bytes, catalogue: bytes, done: Done, places: Sequence[Iterable[int]], refs: Sequence[int] = ()
) -> Block:
    """Pack results into a block. `places` has a column for each field of `Place`."""
    traces = {trace: number for number, trace in enumerate(dict.fromkeys(done.traces))}
    columns = map(traces.__getitem__, done.traces), done.indices, done.seconds, *places
    packed = (array.array(code, column).tobytes() for code, column in zip(COLUMNS.values(), columns, strict=True))
    return Block(run, catalogue, list(traces), refs, b"".join(done.keys), *packed)


def column(block: Block, name: str) -> "array.array[Any]":
    return array.array(COLUMNS[name], getattr(block, name))


class ResultWriter:
    """Appends to one new file of a store. Its methods raise OSError, and then have added no result."""

    def __init__(self, path: str, number: int) -> None:
        self.file, self.number = Writer(path), number

    def note(self, *entries: Entry) -> None:
        records = [((kind,), pack(body)) for kind, body in entries]
        self.file.append(one for one in records for _ in range(1 if one[0][0] in (*DETAILS, SENT) else 2))

    def add_values(self, values: Sequence[bytes]) -> list[Sequence[int]]:
        """Write pickled values, and return their places as columns."""
        sizes = list(map(len, values))
        start = self.file.append([((VALUES,), b"".join(values))]) - sum(sizes)
        offsets = list(itertools.accumulate(sizes[:-1], initial=start))
        return [[self.number] * len(sizes), offsets, sizes, list(map(zlib.crc32, values))]


class Scan:
    """The entries of one file, from an offset on."""

    def __init__(
        self, file: IO[bytes], path: str, start: int = 0, *, skipped: Collection[str] = (*DETAILS, SENT)
    ) -> None:
        self.reader, self._skipped = Reader(file, path, start), {VALUES, *skipped}
        self.end = start
        """Where the last record that has been looked at ends."""

    def __iter__(self) -> Iterator[Entry]:
        last = None
        for record in self.reader:
            label, identity = record.label, (record.label, record.size, record.checksum)
            self.end = record.offset + record.size
            if type(label) is tuple and len(label) == 1 and label[0] not in self._skipped and identity != last:
                try:
                    body = unpack(self.reader.body(record))
                except Damaged:
                    self.reader.damage.append(record.offset)
                    continue
                last = identity
                yield label[0], body


def split_keys(joined: bytes) -> list[bytes]:
    return _ONE_KEY.findall(joined)


def as_slice(indices: Sequence[int]) -> slice | None:
    """The indices as a slice if they are consecutive, as those of a batch mostly are. Otherwise None."""
    whole = range(indices[0], indices[0] + len(indices)) if indices else range(0)
    return slice(whole.start, whole.stop) if indices == whole or list(indices) == list(whole) else None


def keys_at(joined: bytes | bytearray, indices: Sequence[int]) -> bytes:
    if (part := as_slice(indices)) is not None:
        return bytes(joined[part.start * KEY_SIZE : part.stop * KEY_SIZE])
    return b"".join([joined[index * KEY_SIZE : (index + 1) * KEY_SIZE] for index in indices])


def by_file(places: Sequence[Sequence[int]]) -> dict[int, tuple[Sequence[int], list[Sequence[int]]]]:
    """Group the columns of `Place` by file: for each file, which places are in it, and their other columns."""
    files, *columns = places
    if len(set(files)) == 1:
        return {files[0]: (range(len(files)), columns)}
    found: dict[int, list[int]] = {}
    for at, file in enumerate(files):
        found.setdefault(file, []).append(at)
    return {file: (ats, [[column[at] for at in ats] for column in columns]) for file, ats in found.items()}


def read_values(file: IO[bytes], places: Sequence[Sequence[int]]) -> list[bytes | None]:
    """Read values by the columns of their offsets, sizes and checksums. None stands for a damaged value."""
    offsets, sizes, checksums = places
    start, ends = min(offsets), list(map(operator.add, offsets, sizes))
    found: list[Any]
    if max(ends) - start <= 4 * sum(sizes) + 256 * len(sizes) and len(sizes) > 1:
        file.seek(start)
        data = file.read(max(ends) - start)
        found = [data[offset - start : end - start] for offset, end in zip(offsets, ends, strict=True)]
    else:
        found = [file.read(size) for size, _ in zip(sizes, map(file.seek, offsets), strict=True)]
    if list(map(zlib.crc32, found)) == list(checksums):
        return found
    return [value if zlib.crc32(value) == checksum else None for value, checksum in zip(found, checksums, strict=True)]
