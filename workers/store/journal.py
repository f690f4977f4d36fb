"""A journal: a store in a folder of the user's choice, with one file for each run that added to it.

Its folder also has a lock, and a summary that makes it quick to open.
"""

import contextlib
import errno
import io
import itertools
import os
import pickle
import re
import socket
import sys
import threading
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from workers.errors import WorkersError
from workers.protocol.codec import pack, unpack
from workers.serialize.failures import payload_error
from workers.serialize.pickling import dumps_atoms
from workers.signal_handlers import reraise_if_from_handler, undisturbed
from workers.snapshot import cache
from workers.store import results, values
from workers.store.former import layouts
from workers.store.index import Index
from workers.store.records import Reader, file_of
from workers.store.results import Done, Entry, ResultWriter, Scan

# A lock on a file that ends with its process, however that ends.

_files: weakref.WeakValueDictionary[tuple[int, str], io.FileIO] = weakref.WeakValueDictionary()
"""The lock files that this process has open, by pid and path.

The system's lock belongs to the process, and closing any descriptor of the file frees it: so threads ask here.
"""
_guard = threading.Lock()
_NOTE_SIZE = 512


class Busy(Exception):
    """The lock is taken. The exception's text names the holder."""


class Lock:
    """A lock on a file, taken at once or else Busy or OSError is raised.

    On a file system without locks it holds within this process only.
    """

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


# A journal's index in one file, so that opening it does not cost more with every run. It holds nothing of its own.

_SUMMARY = "summary"


def _read_summary(folder: str, files: Mapping[int, str], index: Index) -> int:
    """Read the summary into an empty index. Returns how many of the journal's files, from the first, it covers."""
    path = os.path.join(folder, _SUMMARY)
    with contextlib.suppress(OSError, WorkersError), open(path, "rb") as file:
        for record in (reader := Reader(file, path)):
            if record.label == tuple(itertools.islice(files.values(), len(record.label))):
                index.add(unpack(reader.body(record)))
                return len(record.label)
            file.close()
            os.unlink(path)  # some were deleted, and later runs may take their names
            break
    return 0


def _write_summary(folder: str, files: Mapping[int, str], index: Index) -> None:
    with contextlib.suppress(OSError):
        cache.write(os.path.join(folder, _SUMMARY), file_of([(list(files.values()), pack(list(index.as_entries())))]))


# The journal

_FILE_NAMES = re.compile(r"^((\d+)(?:\.v(\d+))?\.records)$", re.MULTILINE)
_WORTH_A_SUMMARY = 8
UNREADABLE: Any = object()
"""The placeholder for a value that is damaged or cannot be loaded."""


class Journal:
    """A journal's folder, and the index of its results. Its methods raise WorkersError."""

    def __init__(self, folder: object, *, with_details: bool = False) -> None:
        self._skipped = () if with_details else results.DETAILS
        if not isinstance(folder, str | os.PathLike):
            raise TypeError(f"journal takes the path of a folder, not {folder!r}")
        self.folder: str = os.path.abspath(os.path.expanduser(folder))
        self.index = Index()
        self.has_former = False
        """Whether an earlier release wrote some of it."""
        self._names: dict[int, str] = {}
        self._warned: set[str] = set()
        self._writer: ResultWriter | None = None
        self._resources = contextlib.ExitStack()

    @staticmethod
    def is_at(folder: str) -> bool:
        return os.path.isdir(folder) and any(map(_FILE_NAMES.fullmatch, os.listdir(folder)))

    def open(self) -> None:
        """Lock and read the journal for a run. The caller must `close` it, also if this raises."""
        with self._explained("opened"):
            os.makedirs(self.folder, exist_ok=True)
            undisturbed(lambda: self._resources.callback(Lock(os.path.join(self.folder, "lock")).close))
        if self.read() >= _WORTH_A_SUMMARY:
            _write_summary(self.folder, self._names, self.index)

    def read(self) -> int:
        """Fill the index. Call it only once. Returns how many files it had to read one by one."""
        with self._explained("opened"):
            names = _FILE_NAMES.findall("\n".join(sorted(os.listdir(self.folder))))
            self._names = files = {int(number): name for name, number, _ in names}
            if later := {version for *_, version in names} - {"", "2"}:
                raise WorkersError(
                    f"The journal {self.folder} is of a later version, {max(later)}. Upgrade hpc-workers."
                )
            self.has_former = not all(version for *_, version in names)
            unread = list(files)[_read_summary(self.folder, files, self.index) if self._skipped else 0 :]
            for number in unread:
                self._read_file(number)
        return len(unread)

    def values(self, rows: Sequence[int]) -> list[Any]:
        """The values of these rows, with UNREADABLE for each that is damaged or cannot be loaded."""
        found = [UNREADABLE] * len(rows)
        for number, (places, columns) in results.by_file(self.index.places(rows)).items():
            with self._explained("read"), open(path := os.path.join(self.folder, self._names[number]), "rb") as file:
                pickles = results.read_values(file, columns)
            try:
                loaded = list(map(pickle.loads, pickles))  # type: ignore[arg-type]
            except Exception as error:
                reraise_if_from_handler(error)
                loaded = [self._load(path, *pair) for pair in zip(columns[0], pickles, strict=True)]
            if len(places) == len(rows):
                return loaded
            for at, value in zip(places, loaded, strict=True):
                found[at] = value
        return found

    def note(self, *entries: Entry) -> None:
        with self._explained("written"):
            (self._writer or self._begin_file()).note(*entries)

    def record(self, run: bytes, catalogue: bytes, done: Done, found: Sequence[Any], *others: Entry) -> None:
        pickles = dumps_atoms(found) or list(map(_dumps, done.indices, found))
        with self._explained("written"):
            places = (self._writer or self._begin_file()).add_values(pickles)
        self.note(*others, (results.BLOCK, results.block_of(run, catalogue, done, places)))

    def close(self) -> None:
        self._writer = None
        with self._explained("written"):
            undisturbed(self._resources.close)

    def _begin_file(self) -> ResultWriter:
        number = max(self._names, default=0)
        while self._writer is None:
            number += 1
            with contextlib.suppress(FileExistsError):  # a second writer, where the file system has no locks
                self._writer = ResultWriter(os.path.join(self.folder, f"{number:06}.v2.records"), number)
        self._resources.callback(self._writer.file.close)
        return self._writer

    def _read_file(self, number: int) -> None:
        path, is_former = os.path.join(self.folder, self._names[number]), ".v2." not in self._names[number]
        with open(path, "rb") as file:
            reader = Reader(file, path) if is_former else (scan := Scan(file, path, skipped=self._skipped)).reader
            self.index.add(layouts.of_journal(reader, number) if is_former else scan)
        if reader.damage:
            self._warn_of_damage(path, reader.damage[0])

    def _load(self, path: str, offset: int, data: bytes | None) -> Any:
        if data is None:
            self._warn_of_damage(path, offset)
            return UNREADABLE
        try:
            return pickle.loads(data)
        except Exception as error:
            reraise_if_from_handler(error)
            why = f"{type(error).__name__}: {error}"
        self._warn_once("unloadable", f"Results in {path} cannot be loaded, so their items run again: {why}")
        return UNREADABLE

    def _warn_of_damage(self, path: str, offset: int) -> None:
        self._warn_once(
            path, f"{path} is damaged at byte {offset}. Its other results are kept, and any missing items run again."
        )

    def _warn_once(self, topic: str, text: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(text, RuntimeWarning, stacklevel=2)

    @contextlib.contextmanager
    def _explained(self, verb: str) -> Iterator[None]:
        try:
            yield
        except Busy as holder:
            raise WorkersError(
                f"The journal {self.folder} is in use by another map, in {holder}. Give each map its own folder."
            ) from None
        except OSError as error:
            why = "it is a file, not a folder" if isinstance(error, FileExistsError) else error.strerror or error
            kept = " What it had recorded is kept: the same map will go on from there." if verb == "written" else ""
            raise WorkersError(f"The journal {self.folder} cannot be {verb}: {why}.{kept}") from error


def _dumps(index: int, value: object) -> bytes:
    with contextlib.suppress(Exception):  # classes by name where that works: the same script will read them
        return values.dumps_by_name(value)
    try:
        return values.dumps(value)
    except Exception as error:
        raise payload_error(f"The result of item {index}", "stored in the journal", error) from error
