"""A lock on a file that ends with its process, however that ends."""

import errno
import io
import os
import socket
import sys
import threading
import weakref

_files: weakref.WeakValueDictionary[tuple[int, str], io.FileIO] = weakref.WeakValueDictionary()
"""The system's lock belongs to the process, and closing any descriptor of the file frees it: so threads ask here."""
_guard = threading.Lock()
_NOTE_SIZE = 512


class Busy(Exception):
    """The text names the holder."""


class Lock:
    """Taken at once, or Busy or OSError is raised. On a file system without locks it holds within this process only."""

    def __init__(self, path: str) -> None:
        key = os.getpid(), os.path.realpath(path)
        with _guard:
            if (earlier := _files.get(key)) is not None and not earlier.closed:
                raise Busy("this same process")
            self._file = _files[key] = io.FileIO(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+")
            try:
                if not _take(self._file.fileno()):
                    raise Busy(self._file.read(_NOTE_SIZE).decode(errors="replace").strip() or "another process")
                self._file.write(f"process {os.getpid()} on {socket.gethostname()}".ljust(80).encode())
            except BaseException:
                self.close()
                raise

    def close(self) -> None:
        self._file.close()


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
