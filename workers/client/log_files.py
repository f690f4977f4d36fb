"""A worker's file in `log_dir`. Its methods block."""

import contextlib
import os
from collections import deque

from workers.observe.notices import notify

_LONGEST_MARK = 200


def _gap(size: int, why: str) -> bytes:
    return f"\n[{size} bytes were dropped here: {why}]\n".encode() if size else b""


class LogFile:
    def __init__(self, path: str) -> None:
        self._path = path
        self._lost = 0
        self._ending: deque[tuple[int, int | None]] = deque(maxlen=_LONGEST_MARK)
        """The last pieces written: the size of each, and for a mark, that of its gap."""
        self._why = ""

    def append(self, data: bytes) -> None:
        """All of it or none, so that the size of a gap is known."""
        mark, size = _gap(self._lost, self._why), None
        try:
            with open(self._path, "ab") as file:  # opened each time, so that a thousand workers hold no descriptors
                size = file.tell()
                file.write(mark + data)
        except OSError as error:
            if size is not None:
                with contextlib.suppress(OSError):
                    os.truncate(self._path, size)
            if not self._why:
                notify(f"cannot write {self._path}: {error.strerror}. The work goes on.")
            self._lost, self._why = self._lost + len(data), error.strerror or "the file could not be written"
        else:
            self._ending += [piece for piece in ((len(mark), self._lost), (len(data), None)) if piece[0]]
            self._lost = 0

    def finish(self) -> None:
        """Mark a gap at the end. If there is still no room, the mark takes the place of the last bytes before it."""
        if self._lost:
            self.append(b"")
        lost, room, needed = self._lost, 0, len(_gap(1 << 50, self._why))
        while lost and room < needed and self._ending:
            size, marked = self._ending.pop()
            size = size if marked else min(size, needed - room)  # an earlier mark goes whole, and its gap joins this
            lost, room = lost + (marked or size), room + size
        if room >= needed:
            with contextlib.suppress(OSError), open(self._path, "r+b") as file:
                file.seek(-room, os.SEEK_END)
                file.write(_gap(lost, self._why).rjust(room))
