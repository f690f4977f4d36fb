"""Which files the library has put in place, so that it never overwrites another. They are noted in the user's cache.

Each folder that has received something has a log there. Losing one loses no output: its files then count as the user's.
"""

import contextlib
import functools
import hashlib
import os
import stat
import time
from typing import NamedTuple

import msgpack

from workers.files import trees
from workers.protocol.codec import pack, unpack
from workers.snapshot import cache

_VERSION = 1
_LOGS_IN_MEMORY = 64
_SWEPT_EVERY = 24 * 3600

Marks = dict[str, tuple[int, int]]
"""The size and time of each file and link, by its path within a tree."""


class Receipt(NamedTuple):
    token: str
    run: str
    item: int
    marks: Marks


NONE = Receipt("", "", 0, {})


def marks_of(root: str) -> Marks:
    return {
        path: (status.st_size, status.st_mtime_ns)
        for path, status in trees.walk(root)
        if not stat.S_ISDIR(status.st_mode)
    }


def find(path: str) -> Receipt | None:
    """The receipt of what was last delivered to this absolute path."""
    folder, name = os.path.split(path)
    packed = _log_of(folder).latest().get(name)
    return None if packed is None else Receipt(*unpack(packed))


def note(path: str, receipt: Receipt) -> None:
    folder, name = os.path.split(path)
    with contextlib.suppress(OSError):
        _log_of(folder).add(name, pack(receipt))


def foreign_files(root: str) -> set[str]:
    """The paths within `root` of the files that the library has not written, or that have been changed since."""
    left = marks_of(root)
    above, within = root, ""
    while left:
        marks = (find(above) or NONE).marks
        left = {path: mark for path, mark in left.items() if marks.get(f"{within}{path}".rstrip("/")) != mark}
        above, name = os.path.split(above)
        if not name:
            break
        within = f"{name}/{within}"
    return {path for path, mark in left.items() if not _came_alone(trees.joined(root, path), mark)}


def _came_alone(path: str, mark: tuple[int, int]) -> bool:
    return (receipt := find(os.path.normpath(path))) is not None and receipt.marks.get("") == mark


class _Log:
    """The log of one folder's receipts. Its first record names the folder. Any number of processes append to it."""

    def __init__(self, folder: str) -> None:
        self._first = pack((_VERSION, os.fsencode(folder)))
        self._path = os.path.join(_home(), hashlib.sha256(self._first).hexdigest()[:32])
        self._receipts: dict[str, bytes] = {}
        self._inode = self._read_up_to = self._count = 0
        names = len(self.latest())
        if self._count > 2 * names + 100 or self._read_up_to < _size_of(self._path):
            records = (pack((os.fsencode(name), one)) for name, one in self._receipts.items())
            with contextlib.suppress(OSError):
                cache.write(self._path, b"".join([self._first, *records]))

    def latest(self) -> dict[str, bytes]:
        with contextlib.suppress(OSError, ValueError, TypeError):  # what follows a torn record is lost
            status = os.stat(self._path)
            if status.st_ino != self._inode or status.st_size < self._read_up_to:
                self._inode, self._read_up_to = status.st_ino, 0
            if status.st_size > self._read_up_to:
                with open(self._path, "rb") as file:
                    began = file.seek(self._read_up_to)
                    for name, one in (records := msgpack.Unpacker(file, max_buffer_size=0)):
                        self._receipts.update({os.fsdecode(name): one} if type(name) is bytes else {})
                        self._read_up_to, self._count = began + records.tell(), self._count + 1
        return self._receipts

    def add(self, name: str, receipt: bytes) -> None:
        self._receipts[name] = receipt
        with open(self._path, "ab", buffering=0) as file:
            start = file.tell()
            size = file.write(self._first * (not start) + pack((os.fsencode(name), receipt)))
            if start == self._read_up_to and file.tell() == start + size:
                self._read_up_to += size


def _size_of(path: str) -> int:
    with contextlib.suppress(OSError):
        return os.stat(path).st_size
    return 0


@functools.lru_cache(_LOGS_IN_MEMORY)
def _log_of(folder: str) -> _Log:
    return _Log(os.path.realpath(folder))


@functools.cache
def _home() -> str:
    os.makedirs(home := os.path.join(next(cache.private_folders()), "receipts"), exist_ok=True)
    with contextlib.suppress(OSError):
        if (
            not os.path.exists(swept := os.path.join(home, ".swept"))
            or os.stat(swept).st_mtime < time.time() - _SWEPT_EVERY
        ):
            cache.write(swept, b"")
            _sweep(home)
    return home


def _sweep(home: str) -> None:
    """Remove the logs of folders that are gone, a month after their last use."""
    for log in [os.path.join(home, name) for name in os.listdir(home) if not name.startswith(".")]:
        with contextlib.suppress(OSError, ValueError, TypeError, StopIteration), open(log, "rb") as file:
            folder = next(msgpack.Unpacker(file))[1]
            if not os.path.exists(folder) and os.stat(log).st_mtime < time.time() - 30 * _SWEPT_EVERY:
                os.unlink(log)
