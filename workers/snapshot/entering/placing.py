"""The worker's side of `include=`: packages go in the cache, and data files in the working folder."""

import contextlib
import errno
import os
import pathlib
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Mapping

from workers.snapshot import cache, project
from workers.snapshot.cache import Files

_COARSEST_CLOCK = 2.0
"""The coarsest timestamps of any file system, in seconds."""
_ANY_CONTENT = b"\0any content"
"""The content named in a receipt that tells, without reading a file, whether any was ever placed under its name."""


def is_in_place(digests: Mapping[str, str]) -> bool:
    """Whether the working folder already has each of these files, going by `cache.digest` of that file alone."""
    contents = ((path, cache.read(path)) for path in digests)
    return all(content is not None and cache.digest({path: content}) == digests[path] for path, content in contents)


def place(
    files: Files, *, executable: Collection[str] = (), optional: Collection[str] = (), is_locked: bool = False
) -> None:
    """Put files in the working folder. Only one that was placed here earlier, and is unchanged, is ever replaced.

    Args:
        optional: files that are left out, rather than refused, when the user has one of that name.
        is_locked: no call is using the folder's files. Otherwise none is replaced here, but by `IncludedFiles`.

    Raises:
        FileExistsError: the user has a different file of that name. Nothing has been written.
        OSError: the folder cannot be written.
    """
    receipts = _receipts()
    wanted = []
    for path, content in files.items():
        target = os.path.abspath(path)
        taken = os.path.lexists(target)  # before reading, as another worker may be placing it
        if (present := cache.read(target) if taken else None) == content:
            continue
        if not taken or (present is not None and os.path.exists(_receipt(receipts, target, present))):
            wanted += [(path, target)] * (is_locked or not taken)
        elif path not in optional:
            raise FileExistsError(
                f"include= does not overwrite {target}, which differs from the driver's {path}. Remove it, or give the"
                " workers another folder with cwd=."
            )
    for path, target in wanted:
        with contextlib.suppress(OSError):  # without one, the file is merely never replaced
            cache.write(_receipt(receipts, target, files[path]), b"")
            cache.write(_receipt(receipts, target, _ANY_CONTENT), b"")
        try:
            cache.write(target, files[path], 0o700 if path in executable else 0o600)
        except OSError as error:
            raise OSError(
                f"include= cannot write {target}: {error.strerror}. Give the workers a writable folder with cwd=."
            ) from None


def was_placed(path: str) -> bool:
    """Whether this file is one that `place` has written, and is unchanged."""
    with contextlib.suppress(OSError):
        if os.path.exists(_receipt(receipts := _receipts(), target := os.path.abspath(path), _ANY_CONTENT)):
            return (content := cache.read(target)) is not None and os.path.exists(_receipt(receipts, target, content))
    return False


def _receipts() -> str:
    return os.path.join(next(cache.private_folders()), "placed")


def _receipt(receipts: str, target: str, content: bytes) -> str:
    return os.path.join(receipts, cache.digest({target: content}))


class IncludedFiles:
    """Gives each call the files of its own snapshot.

    They are in the working folder, under a shared lock. If other work is using other versions there, or they are the
    user's own and have been edited since, the call runs in a mirror of that folder, and what it leaves is moved over.
    """

    def __init__(self, folder: str, read: Callable[[str, int], bytes], digest_of: Callable[[bytes], int]) -> None:
        """`read` takes a file's path and digest."""
        self._folder, self._read, self._digest_of = folder, read, digest_of
        self._digests: dict[str, tuple[object, int]] = {}
        self._lock = _lock_of(folder)
        self._mirror: tuple[str, set[str], Collection[str]] | None = None

    def enter(self, files: Mapping[str, tuple[int, bool]]) -> None:
        if not files or not _is_current_folder(self._folder):
            return
        _lock(self._lock, "LOCK_SH")
        if not (differing := [path for path, (digest, _) in files.items() if self._digest(path) != digest]):
            return
        contents = {path: self._read(path, files[path][0]) for path in differing}
        executable = [path for path in differing if files[path][1]]
        try:
            if _lock(self._lock, "LOCK_EX", at_once=True):
                place(contents, executable=executable, is_locked=True)
        except OSError:  # one is the user's own
            pass
        _lock(self._lock, "LOCK_SH")
        if contents := {path: contents[path] for path in differing if self._digest(path) != files[path][0]}:
            self._enter_mirror(contents, executable)

    def leave(self) -> None:
        if self._mirror is not None:
            (mirror, links, own), self._mirror = self._mirror, None
            os.chdir(self._folder)
            for path in [path for path in links if not os.path.lexists(os.path.join(mirror, path))]:
                shutil.rmtree(path) if os.path.isdir(path) and not os.path.islink(path) else os.unlink(path)
            for above, folders, names in os.walk(mirror):
                os.makedirs(os.path.relpath(above, mirror), exist_ok=True)
                for file in (os.path.join(above, name) for name in (*names, *folders)):
                    path = os.path.relpath(file, mirror)
                    is_link, is_folder = os.path.islink(file), os.path.isdir(file)
                    if (path not in links if is_link else not is_folder) and path not in own:
                        shutil.move(file, path)
            shutil.rmtree(mirror)
        _lock(self._lock, "LOCK_UN")

    def _enter_mirror(self, contents: Files, executable: Collection[str]) -> None:
        places = os.path.dirname(self._folder), self._folder  # beside it, `..` keeps its meaning
        mirror = tempfile.mkdtemp(
            prefix=".hpc-workers-", dir=next((one for one in places if os.access(one, os.W_OK)), None)
        )
        own = {os.path.normpath(path): content for path, content in contents.items()}
        folders, links = {str(above) for path in own for above in pathlib.PurePath(path).parents}, set()
        for path, content in own.items():
            cache.write(
                os.path.join(mirror, path), content, 0o700 if path.replace(os.sep, "/") in executable else 0o600
            )
        for path in (os.path.normpath(os.path.join(one, name)) for one in folders for name in project.listing(one)):
            if path not in own and path not in folders and os.path.abspath(path) != mirror:
                os.symlink(os.path.abspath(path), os.path.join(mirror, path))
                links.add(path)
        self._mirror = mirror, links, own.keys()
        os.chdir(mirror)

    def _digest(self, path: str) -> int:
        if (stamp := stamp_of(path)) is None or self._digests.get(path, (None,))[0] != stamp:
            self._digests[path] = stamp, 0 if (content := cache.read(path)) is None else self._digest_of(content)
        return self._digests[path][1]


def stamp_of(path: str) -> object:
    """A stamp that differs after the file has changed. None if it is unreliable: a quick second write may not show."""
    with contextlib.suppress(OSError):
        status = os.stat(path)
        if abs(time.time() - status.st_mtime) > _COARSEST_CLOCK:
            return status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino
    return None


def _is_current_folder(folder: str) -> bool:
    with contextlib.suppress(OSError):
        return os.path.samestat(os.lstat(os.curdir), os.stat(folder))
    return False


def _lock_of(folder: str) -> int | None:
    with contextlib.suppress(OSError):
        os.makedirs(locks := _receipts(), exist_ok=True)
        return os.open(os.path.join(locks, cache.digest({folder: b"lock"})), os.O_RDWR | os.O_CREAT, 0o600)
    return None


def _lock(descriptor: int | None, how: str, *, at_once: bool = False) -> bool:
    """Take or release a lock. False if others hold it. Where there are no locks, nobody does."""
    if descriptor is not None and sys.platform != "win32":
        import fcntl

        try:
            fcntl.lockf(descriptor, getattr(fcntl, how) | (fcntl.LOCK_NB if at_once else 0))
        except OSError as error:
            return error.errno not in (errno.EACCES, errno.EAGAIN)
    return True
