"""Every operation on a registry's files. Behind SSH this source runs on the login node, so: Python 3.6, no imports
from the library."""

import contextlib
import os
import shutil


def resolve(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def names(folder: str) -> "list[str]":
    try:
        return sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except FileNotFoundError:
        return []


def jobs(folder: str, only: "str | None") -> "dict[str, str]":
    """For each entry, or only that one, whether it is a "job", "closed" to this user, or the user's "own"."""
    kinds = {name: _kind(f"{folder}/{name}") for name in names(folder) if only in (None, name)}
    # A job that was removed meanwhile is nobody's own folder.
    return {name: kind for name, kind in kinds.items() if kind != "own" or os.path.lexists(f"{folder}/{name}")}


def _kind(folder: str) -> str:
    # Either file will do, so that a job is still listed when the other one is damaged.
    for name, mark in (("job.json", b'"arguments_digest"'), ("work.records", b"hpc-workers records ")):
        try:
            with open(f"{folder}/{name}", "rb") as file:
                if mark in file.read(1 << 18):
                    return "job"
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            pass
        except PermissionError:
            return "closed"
    return "own"


def user() -> int:
    return getattr(os, "getuid", int)()


def read(pieces: "list[tuple[str, int, int]]") -> "list[bytes | None]":
    """Read pieces of files. Each is a path, an offset (from the end if negative) and a size, which may be -1."""
    found: list[bytes | None] = []
    for path, offset, size in pieces:
        try:
            with open(path, "rb") as file:
                file.seek(offset if offset >= 0 else max(0, file.seek(0, os.SEEK_END) + offset))
                found.append(file.read(size))
        except FileNotFoundError:
            found.append(None)
    return found


def gather(
    root: str, folders: "list[str]", endings: "tuple[str, ...]", known: "dict[str, bytes]"
) -> "dict[str, bytes | None]":
    """The files below these folders, by their path from `root`. None for one whose `stamp` is as `known` has it."""
    found: dict[str, bytes | None] = {}
    waiting = list(folders)
    while waiting:
        folder = waiting.pop()
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            for entry in list(os.scandir(f"{root}/{folder}")):
                path = f"{folder}/{entry.name}"
                if entry.name.startswith("."):
                    continue
                if entry.is_dir():
                    waiting.append(path)
                elif path.endswith(endings):
                    with open(entry.path, "rb") as file:  # on NFS only opening gives the true size
                        begins, size = file.read(_STAMPED), file.seek(0, os.SEEK_END)
                        file.seek(0)
                        found[path] = None if known.get(path) == stamp(begins, size) else file.read()
    return found


_STAMPED = 64


def stamp(begins: bytes, size: int) -> bytes:
    """A stamp that shows whether a record file has grown or been replaced: its first bytes hold its random tag."""
    return b"%d %s" % (size, begins[:_STAMPED])


def write(path: str, data: bytes) -> None:
    """Write a file atomically."""
    draft = draft_path(path)
    try:
        _write(draft, data)
        os.replace(draft, path)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)


def publish(folder: str, contents: "dict[str, bytes]", private: bool) -> bool:
    """Make a folder appear with these files in it. False if it exists: of several who try, only one succeeds."""
    draft = draft_path(folder)
    try:
        os.makedirs(draft, 0o700 if private else 0o777)
        for name, data in contents.items():
            os.makedirs(os.path.dirname(f"{draft}/{name}"), exist_ok=True)
            _write(f"{draft}/{name}", data)
        try:
            os.rename(draft, folder)
        except OSError:
            if not os.path.isdir(folder):
                raise
            return not os.path.exists(draft)  # NFS may report a failure for a rename that it had to send twice
        return True
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def extend(pieces: "list[tuple[str, int, bytes, str]]") -> None:
    """Write pieces of files. Each is a path, an offset, the bytes, and the final name if the file is then whole."""
    for path, offset, data, final in pieces:
        os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
        draft = draft_path(path) if path == final else path
        with open(draft, "r+b" if offset else "wb") as file:
            file.seek(offset)
            file.write(data)
        if final:
            os.replace(draft, final)


def unlink(paths: "list[str]") -> None:
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)


def create(folder: str) -> None:
    os.makedirs(folder, exist_ok=True)


def remove(folder: str) -> None:
    renamed = draft_path(folder)
    os.rename(folder, renamed)
    shutil.rmtree(renamed, ignore_errors=True)


def draft_path(path: str) -> str:
    """A name for a draft, which readers pass over."""
    return os.path.join(os.path.dirname(path), f".draft-{os.urandom(8).hex()}")


def _write(path: str, data: bytes) -> None:
    # Code, state and variables stay closed when the owner opens a job's folder to share its results.
    mode = 0o600 if path.endswith((".records", ".private")) else 0o666
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
