"""The file through which an item's child processes tell it what they read."""

import contextlib
import marshal
import mmap
import os
import sys
from collections.abc import Callable, Collection
from typing import IO, Any

from workers.evidence.catalogue import FactKind

Read = tuple[int, str, Any, Collection[str]]
"""A read on its way to another process: the kind, the name, the stamp, and the user's functions that were running."""


def unknown(reader: str) -> Read:
    """A read that stands for whatever `reader` read. Its fact never holds, as it has neither contents nor a stamp."""
    return FactKind.FINISHED.value, reader, (FactKind.READ.value, f"whatever {reader} read", b"", None, 0), ()


class ChildLog:
    """A file without a name, to which children append what they read while this process runs a stored map."""

    def __init__(self, quietly: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
        self._quietly = quietly
        self.log: IO[bytes] | None = None
        self._flag: bytearray | mmap.mmap = bytearray(1)
        """Whether the parent listens. Once there is a log, it is the first byte of that."""
        self._parent, self._offset = 0, 1

    @property
    def is_listening(self) -> bool:
        return bool(self._flag[0])

    @property
    def is_parent(self) -> bool:
        return self.log is not None and os.getpid() == self._parent

    def prepare(self) -> None:
        if self.log is None and sys.platform != "win32":
            import fcntl  # most calls have no children
            import tempfile

            with contextlib.suppress(OSError), self._quietly():
                (log := tempfile.TemporaryFile(buffering=0)).write(self._flag)  # noqa: SIM115
                fcntl.fcntl(log, fcntl.F_SETFL, os.O_APPEND)
                self.use(log)
                self._parent = os.getpid()

    def use(self, log: IO[bytes]) -> None:
        self._flag, self.log = mmap.mmap(log.fileno(), 1), log

    def listen(self, is_listening: bool) -> None:
        if self.log is not None and not self.is_parent:  # a child that runs a stored map of its own
            if self.is_listening:
                return
            self.log, self._flag, self._offset = None, bytearray(1), 1
        if self.log is not None and not self.is_listening:
            self._offset = self.log.truncate(1)
        self._flag[0] = is_listening

    def tell_parent(self, read: Read) -> None:
        if self.log is not None and self.is_listening and not self.is_parent:
            self.log.write(as_line(read))

    def news(self) -> list[Read]:
        assert self.log is not None
        written = os.pread(self.log.fileno(), os.fstat(self.log.fileno()).st_size - self._offset, self._offset)
        *lines, unfinished = written.split(b"\n")
        self._offset += len(written) - len(unfinished)
        return [marshal.loads(bytes.fromhex(line.decode())) for line in lines]


def as_line(read: Read) -> bytes:
    return marshal.dumps((int(read[0]), read[1], read[2], list(read[3]))).hex().encode() + b"\n"
