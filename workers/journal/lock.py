"""A lock on a file that ends with its process, however that ends."""

import errno
import os
import socket
import sys
import threading

_held: set[tuple[int, str]] = set()
"""The system's lock belongs to the process, and closing any descriptor of the file frees it: so threads ask here."""
_guard = threading.Lock()
_NOTE_SIZE = 512


class Busy(Exception):
    """The text names the holder."""


class Lock:
    """Taken at once, or Busy or OSError is raised. On a file system without locks it holds within this process only."""

    def __init__(self, path: str) -> None:
        self._key = os.getpid(), os.path.realpath(path)
        with _guard:
            if self._key in _held:
                raise Busy("this same process")
            self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
            try:
                if not _take(self._descriptor):
                    holder = os.read(self._descriptor, _NOTE_SIZE).decode(errors="replace").strip()
                    raise Busy(holder or "another process")
                os.write(self._descriptor, f"process {os.getpid()} on {socket.gethostname()}".ljust(80).encode())
            except BaseException:
                os.close(self._descriptor)
                raise
            _held.add(self._key)

    def close(self) -> None:
        try:
            os.close(self._descriptor)
        finally:
            _held.discard(self._key)


def _take(descriptor: int) -> bool:
    try:
        if sys.platform == "win32":
            import msvcrt

            os.lseek(descriptor, _NOTE_SIZE, os.SEEK_SET)  # a locked byte cannot be read
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            # Not flock: a forked child would keep that after its parent is killed.
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno not in (errno.EACCES, errno.EAGAIN)
    finally:
        os.lseek(descriptor, 0, os.SEEK_SET)
    return True
