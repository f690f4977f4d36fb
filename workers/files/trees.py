"""A file, or a folder with all that is in it, as one stream of bytes that can be read and written from any position.

The stream is a length, a listing of that length, and the contents of the files in the listing's order.
"""

import bisect
import contextlib
import functools
import hashlib
import itertools
import os
import stat
import struct
import time
from collections.abc import Callable, Iterator
from typing import BinaryIO, NamedTuple

from workers.errors import WorkersError
from workers.protocol.codec import pack, unpack

VERSION = 1
PIECE = 2 << 20
"""How much of a stream is read at once."""
_LENGTH = struct.Struct("!Q")
_MOST_ENTRIES = 1_000_000
HUGE = 64 << 20
"""The size above which a tree takes too long to read.

It is then known by its stamps, and a store leaves it where it is if it can.
"""
_CLOCK_TICK, _COARSE_CLOCK_TICK = 0.02, 2.0
"""Seconds within which a second write may leave a file's times as they are."""

Read = Callable[[int, int], bytes]
"""Gives a stream's bytes from one position to another."""


class TreeEntry(NamedTuple):
    path: str
    """The entry's path within the tree, with `/` between folders. Empty for the root."""
    mode: int
    size: int
    modified: int
    """The time of the last change in nanoseconds, or 0."""
    target: str
    """A link's target, which is relative and within the tree."""


class Changed(WorkersError):
    """A file is no longer what it was when it was listed."""


def walk(root: str, left_out: str = "") -> Iterator[tuple[str, os.stat_result]]:
    """Yield each path in the tree with its status, folders before their contents.

    Of links only the root is followed.
    """
    waiting = [("", os.stat(root))]
    while waiting:
        yield (found := waiting.pop())
        if stat.S_ISDIR(found[1].st_mode):
            with os.scandir(joined(root, found[0])) as members:
                inner = [(one.name, one.stat(follow_symlinks=False)) for one in members if one.name != left_out]
            waiting += [(f"{found[0]}/{name}".lstrip("/"), status) for name, status in sorted(inner, reverse=True)]


def joined(root: str, path: str) -> str:
    return os.path.join(root, path) if path else root


def is_within(path: str, folder: str) -> bool:
    """Whether `path` is `folder` or lies in it, going by their text. Both are absolute and normal."""
    return path == folder or path.startswith(folder.rstrip(os.sep) + os.sep)


class Tree:
    """A file or folder as it was when listed here. Raises OSError, or ValueError if it is too large to list."""

    def __init__(self, root: str, *, is_input: bool) -> None:
        """List the tree. An input's stream has no times, so that equal contents give equal bytes."""
        self.root, self.entries = root, list[TreeEntry]()
        self.strays: list[str] = []
        """The links that point outside it, which are left out."""
        self._stamps: list[tuple[int, ...]] = []
        for path, status in walk(root, "__pycache__" * is_input):
            self._add(path, status, 0 if is_input else status.st_mtime_ns)
        if not self.entries:
            raise ValueError(f"{root} is neither a file nor a folder.")

    @functools.cached_property
    def head(self) -> bytes:
        listing = pack((VERSION, self.entries))
        return _LENGTH.pack(len(listing)) + listing

    @functools.cached_property
    def size(self) -> int:
        return self._starts[-1]

    @functools.cached_property
    def stamp(self) -> str:
        """A digest that differs once anything in the tree has been written."""
        return hashlib.sha256(self.head + pack(self._stamps)).hexdigest()[:32]

    @property
    def is_settled(self) -> bool:
        """Whether the next write is sure to change the stamp."""
        newest = max((stamp[0] for stamp in self._stamps if stamp), default=0)
        return abs(time.time() - newest / 1e9) > (_CLOCK_TICK if newest % 10**9 else _COARSE_CLOCK_TICK)

    def id(self) -> str:
        """A digest that is the same for equal contents and modes, whatever the root's name. Raises Changed."""
        if self.size > HUGE:
            return self.stamp
        if (known := _ids.get(self.stamp)) is not None:
            return known
        is_settled, total = self.is_settled, hashlib.sha256()
        for start in range(0, self.size, PIECE):
            total.update(self.read(start, start + PIECE))
        if len(_ids) > 1 << 16:
            _ids.clear()
        _ids.update({self.stamp: total.hexdigest()[:32]} if is_settled else {})
        return total.hexdigest()[:32]

    def read(self, start: int, end: int) -> bytes:
        """The stream's bytes from `start` to `end`. Raises Changed."""
        try:
            return read_from(self.root, self.head, self.entries, self._starts, start, end, self._verify)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError) as error:
            raise Changed(f"{error.filename} was removed before it had been sent.") from None

    @functools.cached_property
    def _starts(self) -> list[int]:
        return starts_of(self.head, self.entries)

    def _add(self, path: str, status: os.stat_result, modified: int) -> None:
        mode, target = status.st_mode, ""
        if len(self.entries) >= _MOST_ENTRIES:
            raise ValueError(f"{self.root} holds over {_MOST_ENTRIES:,} files. Pack them into an archive.")
        if stat.S_ISLNK(mode):
            link, root = joined(self.root, path), os.path.realpath(self.root)
            if not is_within(real := os.path.realpath(link), root):
                self.strays.append(path)
                return
            target = os.path.relpath(real, os.path.dirname(joined(root, path))).replace(os.sep, "/")
        elif not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):  # a socket or a pipe holds nothing
            return
        is_file = stat.S_ISREG(mode)
        self.entries.append(TreeEntry(path, mode, status.st_size * is_file, modified, target))
        self._stamps.append(_stamp_of(status) if is_file else ())

    def _verify(self, number: int, file: BinaryIO) -> None:
        status = os.fstat(file.fileno())
        if (status.st_size, status.st_mtime_ns) != (self.entries[number].size, self._stamps[number][0]):
            raise Changed(f"{file.name} was changed before it had been sent.")


_ids: dict[str, str] = {}
"""The ids of the trees that have been read, by stamp."""


def _stamp_of(status: os.stat_result) -> tuple[int, ...]:
    return status.st_mtime_ns, status.st_ctime_ns, status.st_ino % (1 << 64)


def has_id(path: str, id: str, size: int) -> Tree | None:
    """The input at this path, if it has this id and size."""
    with contextlib.suppress(OSError, ValueError, WorkersError):
        if (tree := Tree(path, is_input=True)).size == size and not tree.strays and tree.id() == id:
            return tree
    return None


def starts_of(head: bytes, entries: list[TreeEntry]) -> list[int]:
    """Where each entry's contents begin, and where the stream ends."""
    return list(itertools.accumulate((entry.size for entry in entries), initial=len(head)))


def read_from(
    root: str,
    head: bytes,
    entries: list[TreeEntry],
    starts: list[int],
    start: int,
    end: int,
    verify: Callable[[int, BinaryIO], None] = lambda number, file: None,
) -> bytes:
    parts = [head[start:end]] if start < len(head) else []
    for number in range(max(bisect.bisect_right(starts, start) - 1, 0), len(entries)):
        if starts[number] >= end:
            break
        if entries[number].size:
            with open(joined(root, entries[number].path), "rb") as file:
                at = file.seek(max(start - starts[number], 0))
                parts.append(file.read(min(end, starts[number + 1]) - starts[number] - at))
                verify(number, file)
    return b"".join(parts)


class Unpacker:
    """Writes a stream out under `root`. What an earlier one has left there is kept, and `filled` leaps over it."""

    def __init__(self, root: str) -> None:
        self.root, self.filled = root, 0
        self._head = b""
        self._entries: list[TreeEntry] | None = None
        self._starts: list[int] = []
        self._number = 0
        self._file: BinaryIO | None = None

    @property
    def has_listing(self) -> bool:
        return self._entries is not None

    def write(self, start: int, data: bytes | memoryview) -> None:
        """Write these bytes of the stream. `start` is at most `filled`. Raises OSError."""
        data = memoryview(data)
        while (at := self.filled - start) < len(data):
            if self._entries is None:
                self._take_head(data[at:])
            elif self._file is None:
                raise WorkersError(f"More has come for {self.root} than it holds.")
            else:
                self.filled += self._file.write(data[at : at + self._starts[self._number + 1] - self.filled])
                self._move_on()

    def read(self, start: int, end: int) -> bytes:
        """Read back a part of the stream that has been written."""
        return read_from(self.root, self._head, self._entries or [], self._starts, start, end)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def _take_head(self, data: memoryview) -> None:
        has_length = len(self._head) >= _LENGTH.size
        wanted = _LENGTH.size + (_LENGTH.unpack_from(self._head)[0] if has_length else 0)
        self._head += data[: wanted - len(self._head)]
        self.filled = len(self._head)
        if has_length and self.filled == wanted:
            entries = _entries_in(self._head)
            self._starts, self._entries = starts_of(self._head, entries), entries
            self._move_on()

    def _move_on(self) -> None:
        """Move on to the next file that lacks something."""
        assert self._entries is not None
        while self._number < len(self._entries):
            path = joined(self.root, (entry := self._entries[self._number]).path)
            if stat.S_ISDIR(entry.mode):
                os.makedirs(path, exist_ok=True)
            elif stat.S_ISREG(entry.mode):
                if self._file is None:
                    with contextlib.suppress(FileNotFoundError):
                        os.chmod(path, 0o600)
                    self._file = open(path, "ab", buffering=0)  # noqa: SIM115 - it stays open from piece to piece
                    self.filled += min(self._file.tell(), entry.size)
                if self.filled < self._starts[self._number + 1]:
                    return
                self._file.close()
                self._file = None
                _finish(path, entry)
            self._number += 1
        # Links come last, so that nothing is written through one.
        for entry in reversed(self._entries):
            if stat.S_ISLNK(entry.mode) and not os.path.lexists(path := joined(self.root, entry.path)):
                os.symlink(entry.target, path)
            elif stat.S_ISDIR(entry.mode):
                _finish(joined(self.root, entry.path), entry)


def _finish(path: str, entry: TreeEntry) -> None:
    """Set the entry's mode and time. Its owner may always enter and empty a folder."""
    os.chmod(path, entry.mode & 0o777 | (0o700 if stat.S_ISDIR(entry.mode) else 0))
    if entry.modified:
        os.utime(path, ns=(entry.modified, entry.modified))


def _entries_in(head: bytes) -> list[TreeEntry]:
    version, listed = unpack(head[_LENGTH.size :])
    if version > VERSION:
        raise WorkersError("These files were packed by a later release. Upgrade hpc-workers.")
    entries = [TreeEntry(*one) for one in listed]
    root = os.path.abspath("root")
    for entry in entries:
        place = os.path.normpath(joined(root, entry.path))
        leads_to = os.path.normpath(os.path.join(os.path.dirname(place), entry.target)) if entry.target else place
        if not (is_within(place, root) and is_within(leads_to, root)):
            raise WorkersError(f"{entry.path!r} cannot be written here, as it would lie outside its folder.")
    return entries


def unpack_from(read: Read, size: int, root: str, piece: int = PIECE) -> None:
    with contextlib.closing(Unpacker(root)) as unpacker:
        while (start := unpacker.filled) < size:
            if not (data := read(start, min(start + piece, size))):
                raise WorkersError(f"The stored copy of {root} is cut short.")
            unpacker.write(start, data)


def read_in_file(path: str, offset: int = 0) -> Read:
    """A `Read` for a stream that is stored in one file, from `offset` on."""

    def read(start: int, end: int) -> bytes:
        with open(path, "rb") as file:
            file.seek(offset + start)
            return file.read(end - start)

    return read
