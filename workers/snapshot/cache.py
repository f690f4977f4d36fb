"""Received files, kept under the hash of their content in a folder that only their owner can enter.

A worker runs this file's text before it has the library, so it imports only the standard library.
"""

import contextlib
import hashlib
import importlib.util
import os
import stat
import sys
import time
from collections.abc import Iterator, Mapping

Files = Mapping[str, bytes]
"""Contents by relative path, with `/` between folders."""

_OLDEST_MSGPACK = (1, 0, 5)
_STAMP = ".in-use"
"""A file in each entry. Whoever starts to use the entry renews its date, and holds a shared lock on it for life."""
_KEPT_SECONDS = 30 * 24 * 3600


def provide(packages: Mapping[str, Files]) -> None:
    """Make these packages importable as they are here, from this Python's own copies where those will do."""
    for name, files in packages.items():
        spec = importlib.util.find_spec(name)
        if spec is not None and spec.origin is not None:
            if name == "msgpack" and _has_usable_msgpack():  # its compiled form is several times quicker
                continue
            if not differing(os.path.dirname(os.path.dirname(spec.origin)), files):
                continue
        sys.path.insert(0, unpack(f"{name}-{digest(files)}", files))


def digest(files: Files) -> str:
    total = hashlib.sha256()
    for path in sorted(files):
        total.update(os.fsencode(path) + b"\0" + hashlib.sha256(files[path]).digest())
    return total.hexdigest()[:32]


def unpack(name: str, files: Files) -> str:
    """Returns a private folder that holds `files`. Any number of processes and hosts may do this at once."""
    failures = []
    for cache in private_folders():
        folder = os.path.join(cache, name)
        try:
            if not _hold(folder):
                _clean(cache)  # only here does the cache grow
                _create(folder, files)
                _hold(folder)
            for path in differing(folder, files):  # cleaners of temporary folders take old files one by one
                write(os.path.join(folder, path), files[path])
            return folder
        except OSError as error:
            failures.append(str(error))
    raise OSError(
        "there is no folder in which to keep the code that the driver sent. Set XDG_CACHE_HOME or TMPDIR to one"
        " that can be written. " + "; ".join(failures)
    )


def is_entry(folder: str) -> bool:
    return os.path.exists(os.path.join(folder, _STAMP))


def differing(folder: str, files: Files) -> list[str]:
    return [path for path, content in files.items() if read(os.path.join(folder, path)) != content]


def read(path: str) -> bytes | None:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return None


@contextlib.contextmanager
def drafted(path: str) -> Iterator[str]:
    """Gives a name to write to, which becomes `path` if all goes well. Readers see all of the file or none."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    draft = os.path.join(os.path.dirname(path), f".draft-{os.urandom(8).hex()}")
    try:
        yield draft
        os.replace(draft, path)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)


def write(path: str, content: bytes, mode: int = 0o600) -> None:
    with drafted(path) as draft, open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        file.write(content)


def private_folders() -> Iterator[str]:
    """The caches that can be trusted, best first. Each is made only when it is asked for."""
    home = os.path.expanduser("~")
    parent = os.environ.get("XDG_CACHE_HOME") or (os.path.join(home, ".cache") if os.path.isdir(home) else "")
    if os.path.isabs(parent) and _claim(folder := os.path.join(parent, "hpc-workers", "code")):
        yield folder
    with contextlib.suppress(OSError):
        yield from temporary_folders(None)


def temporary_folders(parent: str | None) -> Iterator[str]:
    """The trusted caches that are on this host alone."""
    import tempfile

    if _claim(folder := temporary_name(parent or tempfile.gettempdir())):
        yield folder
    yield tempfile.mkdtemp(prefix="hpc-workers-", dir=parent)  # someone else has taken that name


def temporary_name(parent: str) -> str:
    return os.path.join(parent, "hpc-workers" if sys.platform == "win32" else f"hpc-workers-{os.geteuid()}")


def _claim(folder: str) -> bool:
    try:
        os.makedirs(os.path.dirname(folder), 0o700, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            os.mkdir(folder, 0o700)
        own, parent = os.lstat(folder), os.stat(os.path.dirname(folder))
    except OSError:
        return False
    if sys.platform == "win32":  # both places lie in the user's profile
        return True
    swappable = parent.st_mode & stat.S_IWOTH and not parent.st_mode & stat.S_ISVTX
    return stat.S_ISDIR(own.st_mode) and own.st_uid == os.geteuid() and not own.st_mode & 0o077 and not swappable


def _create(folder: str, files: Files) -> None:
    """Create an entry. The first to finish wins, so no file is replaced under a reader, which NFS would not forgive."""
    import shutil
    import tempfile

    draft = tempfile.mkdtemp(prefix=".draft-", dir=os.path.dirname(folder))
    try:
        for path, content in files.items():
            write(os.path.join(draft, path), content)
        with contextlib.suppress(OSError):
            os.rename(draft, folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _hold(folder: str) -> bool:
    """Keep the entry from being cleaned for as long as this process, or a fork of it, lives. False if there is none."""
    stamp = os.path.join(folder, _STAMP)
    try:
        descriptor = os.open(stamp, os.O_RDWR | os.O_CREAT, 0o600)
    except FileNotFoundError:
        return False
    except OSError:  # a cache that is full or read-only still serves what it has
        return os.path.isdir(folder)
    with contextlib.suppress(OSError):
        os.utime(stamp)
    with contextlib.suppress(OSError):
        for _ in range(100):  # a cleaner has the lock only for a moment
            if lock(descriptor, alone=False):
                break
            time.sleep(0.05)
    with contextlib.suppress(OSError):
        if os.path.samestat(os.fstat(descriptor), os.stat(stamp)):
            return True
    os.close(descriptor)
    return False


def lock(descriptor: int, *, alone: bool) -> bool:
    """Try to lock a file. False if another process is in the way. Raises OSError where the file system has no locks."""
    if sys.platform == "win32":  # a folder with an open file in it cannot be renamed, which serves as well
        return True
    import fcntl

    try:
        fcntl.flock(descriptor, (fcntl.LOCK_EX if alone else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _clean(cache: str) -> None:
    """Remove the entries that nobody holds or has taken for a month. One with no stamp may be an older release's."""
    import shutil

    def is_old(path: str) -> bool:
        return os.stat(path).st_mtime < time.time() - _KEPT_SECONDS

    for name in os.listdir(cache):
        folder = os.path.join(cache, name)
        with contextlib.suppress(OSError):
            if name.startswith(".draft-") and is_old(folder):  # of a process that was killed
                shutil.rmtree(folder)
            elif is_old(stamp := os.path.join(folder, _STAMP)):
                with open(stamp, "r+b") as file:
                    if not lock(file.fileno(), alone=True) or not is_old(stamp):
                        continue
                    if sys.platform == "win32":
                        file.close()
                    os.rename(folder, doomed := os.path.join(cache, f".draft-{os.urandom(8).hex()}"))
                shutil.rmtree(doomed)


def _has_usable_msgpack() -> bool:
    with contextlib.suppress(Exception):
        if importlib.import_module("msgpack").version >= _OLDEST_MSGPACK:
            return True
    for name in [name for name in sys.modules if name.partition(".")[0] == "msgpack"]:
        del sys.modules[name]
    return False
