"""File: a path whose contents go where it goes."""

import contextlib
import os
import pathlib
import threading
from collections.abc import Iterator
from typing import IO, Any

from workers.files import cache, returning, routes, sending
from workers.files.sending import Offer, Ticket
from workers.protocol.calls import DRIVER_ID
from workers.serialize import travelling
from workers.worker.running import current_call


class _Naming(threading.local):
    as_in_the_script = False


_naming = _Naming()


class File(travelling.Travels, os.PathLike[str]):
    """A file or a folder that travels. Use it wherever a path is taken.

    As an argument or a global it is a path on the worker, with the same last part and the contents that it had when the
    call was made. It is for reading. Returned from a call, it arrives under the same relative path at the caller's.

    Raises:
        FileNotFoundError: from a call or a map, if nothing is there.
        ValueError: likewise, if it holds a link that points outside it.
        FileExistsError: from a call that returns it, if it would overwrite a file that the library did not write.
    """

    __module__ = "workers"
    _ticket: Ticket | None = None
    """The ticket of a File that has come from another process."""
    _offer: Offer | None = None
    _made: returning.Birth | None = None
    """Where the File was made, if a call made it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if isinstance(path, File):
            vars(self).update(vars(path))
            return
        if not isinstance(text := os.fspath(path), str) or not text or "\0" in text:
            raise ValueError(f"File takes the path of a file or a folder, not {path!r}")
        self._path = os.path.normpath(os.path.expanduser(text))
        if current_call() is not None:
            self._made = returning.Birth.now(self._path)

    def __fspath__(self) -> str:
        if _naming.as_in_the_script:
            return self._path
        if self._ticket is not None:
            return cache.path_of(self._ticket)
        # An item that runs in the script's own process has left the script's folder for its own.
        is_elsewhere = routes.outer_folders and self._made is None
        return os.path.join(routes.working_folder(), self._path) if is_elsewhere else self._path

    def __str__(self) -> str:
        return os.fspath(self)

    def __format__(self, spec: str) -> str:
        return format(os.fspath(self), spec)

    def __repr__(self) -> str:
        return f"File({self._path!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, File) and self._path == other._path

    def __hash__(self) -> int:
        return hash(self._path)

    def __lt__(self, other: "File") -> bool:
        return self._path < other._path

    def __truediv__(self, inner: str | os.PathLike[str]) -> pathlib.Path:
        return self.path / inner

    def __reduce__(self) -> tuple[Any, ...]:
        if self._ticket is not None:
            return _arrived, tuple(self._ticket)
        is_returned = travelling.now.is_returning
        return File, ((self._made or returning.Birth.now(self._path)).send_back() if is_returned else self._path,)

    @property
    def path(self) -> pathlib.Path:
        """Where this process has it."""
        return pathlib.Path(self)

    @property
    def name(self) -> str:
        return os.path.basename(os.path.abspath(self._path)) if self._ticket is None else self._ticket.name

    @property
    def stem(self) -> str:
        return pathlib.PurePath(self.name).stem

    @property
    def suffix(self) -> str:
        return pathlib.PurePath(self.name).suffix

    def open(self, mode: str = "r", **options: Any) -> IO[Any]:
        return open(self, mode, **options)

    def read_text(self, encoding: str | None = None, errors: str | None = None) -> str:
        return self.path.read_text(encoding, errors)

    def read_bytes(self) -> bytes:
        return self.path.read_bytes()

    def pinned(self) -> "File":
        if self._ticket is not None or self._offer is not None:
            return self
        (copy := File(self))._offer = sending.offer(self._path)
        return copy

    def for_sending(self) -> tuple[Any, Ticket | None]:
        if self._ticket is not None or travelling.now.is_returning:
            return self.__reduce__(), None
        ticket = sending.hold(self._offer or sending.offer(self._path))
        return (_arrived, tuple(ticket)), None if ticket.stream else ticket

    def identity(self) -> tuple[str, str]:
        known = self._ticket or (self._offer and self._offer.ticket)
        return self._path.replace(os.sep, "/"), known.id if known else sending.listed_input(self._path).id()


def given_path(file: File) -> str:
    """The File's path as the script wrote it."""
    return file._path


@contextlib.contextmanager
def as_in_the_script() -> Iterator[None]:
    """Have Files give the script's paths inside the block, for a name that must come out the same on every host."""
    outer, _naming.as_in_the_script = _naming.as_in_the_script, True
    try:
        yield
    finally:
        _naming.as_in_the_script = outer


def _arrived(*fields: Any) -> File:
    """Rebuild a File from its ticket. Stored jobs name this function: keep it."""
    ticket, file = Ticket(*fields), File.__new__(File)
    file._path = ticket.given
    if current_call() is not None or ticket.holder != DRIVER_ID:  # else the script has its own File back
        file._ticket = ticket
    return file
