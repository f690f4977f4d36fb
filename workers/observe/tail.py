"""Output in bounded memory: only its end, or all of it with a temporary file."""

import errno
import io
import marshal
import os
import shutil
import threading
from collections import deque
from collections.abc import Iterator
from typing import IO, Any

# The end of some output, in bounded memory.

LIMIT = 1 << 20
_OWN_FRAME = f'  File "{os.path.dirname(os.path.dirname(__file__))}{os.sep}'


class Tail:
    def __init__(self) -> None:
        self._data = bytearray()
        self._total = 0
        self._limit = LIMIT

    def append(self, data: bytes) -> None:
        self._total += len(data)
        self._data += data
        if len(self._data) > self._limit:
            del self._data[: -self._limit]

    def shrink(self, limit: int) -> None:
        self._limit = limit
        self._data = self._data[-limit:]

    def __len__(self) -> int:
        return len(self._data)

    def text(self) -> str:
        data = bytes(self._data)
        dropped = self._total - len(data)
        return (f"[{dropped} earlier bytes were dropped]\n" if dropped > 0 else "") + data.decode(errors="replace")


def quote(heading: str, output: str, *, lines: int = 30) -> str:
    """The last lines of `output` for an error message, or nothing if there are none."""
    # The library's own frames in a crash's trace would push out what the call printed.
    last = [line for line in output[-8000:].splitlines() if line.strip() and not line.startswith(_OWN_FRAME)][-lines:]
    return "".join([f"\n{heading}:", *(f"\n    {line}" for line in last)]) if last else ""


# Output that waits for a slow reader: a few MiB in memory, and the rest in a temporary file.

IN_MEMORY = 2 << 20
_OVERHEAD = 50
"""About what Python needs for each record in memory, besides its bytes."""


class Overflow:
    """A buffer of records of built-in values, which overflows into a temporary file.

    One thread adds them, until another begins to read. They are read once, in order.
    """

    def __init__(self) -> None:
        self._first: deque[bytes] = deque()
        self._memory = 0
        self._file: IO[bytes] | None = None
        self._stored = self._file_size = self._checked_up_to = 0
        self._is_being_read = False
        self._lock = threading.Lock()

    def add(self, record: Any) -> bool:
        """Add a record, or return False once the reading has begun.

        Raises OSError if the disk has no room, and then nothing is added.
        """
        data = marshal.dumps(record)
        with self._lock:
            if self._is_being_read:
                return False
            if self._memory < IN_MEMORY:
                self._first.append(data)
                self._memory += len(data) + _OVERHEAD
            else:
                self._store(data)
            return True

    def __iter__(self) -> Iterator[Any]:
        with self._lock:
            self._is_being_read = True
        while self._first:
            yield marshal.loads(self._first.popleft())
        if self._file is not None:
            self._file.seek(0)
            with io.BufferedReader(self._file) as file:  # type: ignore[type-var]
                for _ in range(self._stored):
                    yield marshal.load(file)

    def _store(self, data: bytes) -> None:
        import tempfile  # most scripts never come here

        if self._file_size >= self._checked_up_to:  # a call that prints without end must not fill the disk
            if shutil.disk_usage(tempfile.gettempdir()).free < self._file_size:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            self._checked_up_to = self._file_size + IN_MEMORY
        self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._file.seek(self._file_size)
        if self._file.write(data) != len(data):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        self._stored, self._file_size = self._stored + 1, self._file_size + len(data)
