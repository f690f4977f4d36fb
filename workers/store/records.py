"""Record files: appended to by one writer, and readable after any crash. docs/api.md gives the format."""

import contextlib
import functools
import os
import re
import struct
import time
import zlib
from collections.abc import Iterable, Iterator
from typing import IO, Any, NamedTuple

import msgpack

from workers.errors import WorkersError

VERSION = 1
_FIRST_LINE = re.compile(rb"hpc-workers records (\d{1,6}) [0-9a-f]{8}\n")
_MARK = b"\xffREC"
_FIELDS = struct.Struct("<4s4sIQII")
_HEAD = struct.Struct("<4s4sIQIII")
_BLOCK = 1 << 16
_SYNC_EVERY = 1.0


class Record(NamedTuple):
    label: Any
    """A small, plain value that describes the record, and can be read without unpickling anything."""
    offset: int
    """Where the body begins. The size and the checksum are the body's too."""
    size: int
    checksum: int


class Damaged(WorkersError):
    """A record's body is not what was written."""


def first_line(version: int = VERSION) -> bytes:
    text = b"hpc-workers records %d" % version
    return b"%s %08x\n" % (text, zlib.crc32(text))


def encode(tag: bytes, label: object, body: bytes = b"") -> bytes:
    """What precedes `body` in a file whose records all carry `tag`."""
    packed: bytes = msgpack.packb(label, unicode_errors="backslashreplace")
    fields = _FIELDS.pack(_MARK, tag, len(packed), len(body), zlib.crc32(packed), zlib.crc32(body))
    return fields + zlib.crc32(fields).to_bytes(4, "little") + packed


def file_of(records: Iterable[tuple[object, bytes]]) -> bytes:
    """The bytes of a whole record file, for files that are written at once."""
    tag = os.urandom(4)
    return first_line() + b"".join(part for label, body in records for part in (encode(tag, label, body), body))


class Writer:
    """Appends to a file that it creates, and that no other writer ever opens. Raises OSError."""

    def __init__(self, path: str, *, private: bool = True) -> None:
        """Only its owner can read a `private` file. A pickle may hold a function, with the globals that it uses."""
        opener = functools.partial(os.open, mode=0o600 if private else 0o666)
        self._file = open(path, "xb", buffering=0, opener=opener)  # noqa: SIM115
        self._tag = os.urandom(4)
        self._unwritten = [first_line()]
        self._end = 0
        self._synced_at = -_SYNC_EVERY

    @property
    def size(self) -> int:
        return self._end

    def append(self, records: Iterable[tuple[object, bytes]]) -> int:
        """Append records, and return the file's size. They outlive the process. If it raises, the file is as it was."""
        parts = [*self._unwritten]
        for label, body in records:
            parts += encode(self._tag, label, body), body
        size = sum(map(len, parts))
        try:
            for part in parts if size > 16 * _BLOCK else [b"".join(parts)]:
                rest = memoryview(part)
                while rest:
                    rest = rest[self._file.write(rest) :]
            if time.monotonic() - self._synced_at >= _SYNC_EVERY:
                self.sync()
        except BaseException:
            with contextlib.suppress(OSError):
                self._file.seek(self._end)
                self._file.truncate()
            raise
        self._unwritten = []
        self._end += size
        return self._end

    def sync(self) -> None:
        """Flush the file to disk, to outlive the host. On NFS only now do other hosts see it, or a full disk show."""
        os.fsync(self._file.fileno())
        self._synced_at = time.monotonic()

    def close(self) -> None:
        with self._file:
            self.sync()


class Reader:
    """Iterates over the sound records. Bodies are skipped, and checked only when `body` reads them."""

    def __init__(self, file: IO[bytes], name: str, start: int = 0) -> None:
        """`start` is the offset of the first record to read, or 0 to read them all."""
        self.name, self._from = name, start
        self.damage: list[int] = []
        """Where each unreadable stretch begins. An unfinished last record is not damage."""
        self._file = file
        self._tag: bytes | None = None

    def __iter__(self) -> Iterator[Record]:
        """Yield the sound records. Raises WorkersError if the file is of a later version."""
        file = self._file
        end = file.seek(0, os.SEEK_END)
        at = self._from or self._start()
        while at + _HEAD.size <= end:
            file.seek(at)
            if (head := self._checked(file.read(_HEAD.size))) is None:
                at = self._resume_after(at, end)
                continue
            label_size, size, label_checksum, checksum = head
            offset = at + _HEAD.size + label_size
            if offset + size > end:
                return
            packed = file.read(label_size)
            if zlib.crc32(packed) == label_checksum:
                yield Record(msgpack.unpackb(packed, use_list=False), offset, size, checksum)
                at = offset + size
            else:
                at = self._resume_after(at, end)

    def body(self, record: Record) -> bytes:
        """Read a record's body. Raises Damaged if it fails its checksum."""
        self._file.seek(record.offset)
        data = self._file.read(record.size)
        if len(data) != record.size or zlib.crc32(data) != record.checksum:
            raise Damaged(f"{self.name} is damaged at byte {record.offset}")
        return data

    def _start(self) -> int:
        self._file.seek(0)
        begins, expected = self._file.read(64), first_line()
        if expected.startswith(begins[: len(expected)]):
            return len(expected)
        if (found := _FIRST_LINE.match(begins)) and found[0] == first_line(int(found[1])):
            raise WorkersError(
                f"{self.name} is in version {int(found[1])} of the record format, and this release of hpc-workers "
                f"reads version {VERSION}. Upgrade hpc-workers."
            )
        return 0

    def _checked(self, head: bytes) -> tuple[int, int, int, int] | None:
        if len(head) < _HEAD.size:
            return None
        mark, tag, label_size, size, label_checksum, checksum, own = _HEAD.unpack(head)
        if mark != _MARK or own != zlib.crc32(head[: _FIELDS.size]):
            return None
        # The tag tells this file's records from those of another file that a body happens to contain.
        if self._tag is None:
            self._tag = tag
        return (label_size, size, label_checksum, checksum) if tag == self._tag else None

    def _resume_after(self, bad: int, end: int) -> int:
        """Where the next record begins."""
        file = self._file
        only_zeros = True
        for start in range(bad, end, _BLOCK):
            file.seek(start)
            block = file.read(_BLOCK + _HEAD.size)
            only_zeros = only_zeros and not block.strip(b"\0")
            found = 0 if start == bad else -1
            while (found := block.find(_MARK, found + 1)) >= 0:
                if self._checked(block[found : found + _HEAD.size]):
                    self.damage.append(bad)
                    return start + found
        if not only_zeros:  # after a power cut, a file may be longer than what had reached it
            self.damage.append(bad)
        return end
