"""Facts about the files that items read, and whether those still hold. A fact is a tuple, as `evidence.Fact` has it.

For a registry behind SSH this source runs on the login node, so: Python 3.6, no imports from the library.
"""

import contextlib
import functools
import glob
import hashlib
import os
import stat
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence
    from typing import Any

    Stamp = tuple[int, int, int, int]

LISTED, MATCHED, PROBED = 4, 5, 6
"""The kinds of fact that are about names, and not about contents."""
_MOST_HASHED = 64 << 20
"""The size of the largest file that is hashed.

Each worker would read all of a larger file, however little of it the items need. So there only the stamp counts.
"""
_COARSEST_CLOCK = 2.0
"""The coarsest timestamps of any file system, in seconds. A second write within that may leave them unchanged."""
_LONGEST_PATH = 1024
OF_THE_SYSTEM = ("/bin/", "/dev/", "/etc/", "/lib", "/proc/", "/run/", "/sbin/", "/sys/", "/usr/")


def may_be_a_path(text: str) -> bool:
    return 0 < len(text) < _LONGEST_PATH and text.isprintable() and not text.startswith(OF_THE_SYSTEM)


def stamp_of(path: str) -> "Stamp | None":
    """A file's size, times and inode. None unless it is a regular file."""
    try:
        status = os.stat(path)
    except Exception:  # also from a worker that refuses relative paths
        return None
    is_file = stat.S_ISREG(status.st_mode)
    return (status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino) if is_file else None


def type_of(path: str) -> int:
    """The file type bits of what is at `path`, or 0 if nothing is there."""
    try:
        return stat.S_IFMT(os.stat(path).st_mode) >> 12
    except Exception:
        return 0


def fact_of(kind: int, name: str, then: "Stamp | None") -> "tuple[Any, ...]":
    """The fact for a file that had the stamp `then` when it was read, or of a listing as it is now."""
    if kind == PROBED:
        return kind, name, bytes([type_of(name)]), None, folder_of(name)
    if kind in (LISTED, MATCHED):
        return kind, name, _digest_of_names(kind, name), None, folder_of(name)
    if then is None:
        return kind, name, None, None, folder_of(name)
    is_recent = abs(time.time() - then[1] / 1e9) < _COARSEST_CLOCK
    read = _digest_of_file.__wrapped__ if is_recent else _digest_of_file
    digest = read(name, then) if then[0] <= _MOST_HASHED and stamp_of(name) == then else b""
    return kind, name, digest, None if digest and is_recent else then, folder_of(name)


def changes(facts: "Iterable[Sequence[Any]]", folder: str = "") -> "list[bytes | None]":
    """For each fact, None if it holds here, and else something that tells how things are now.

    Relative names are taken from `folder`.
    """
    found = []
    for kind, given, digest, then, _ in facts:
        name = os.path.join(os.path.expanduser(folder), given)
        stamp = stamp_of(name)
        is_untouched = then is not None and stamp == tuple(then)
        now = digest if is_untouched else fact_of(kind, name, stamp)[2]
        found.append(None if is_untouched or now == digest != b"" else now or ascii(stamp).encode())
    return found


def changes_where_seen(facts: "Sequence[Sequence[Any]]") -> "list[bytes | bool | None]":
    """Check facts as `changes` does, but give False for a fact whose folder is another one here."""
    return [changes([fact])[0] if fact[4] == folder_of(fact[1]) != 0 else False for fact in facts]


def folder_of(name: str) -> int:
    """The inode of the folder around `name`. For a pattern or a missing file, of the nearest that is there."""
    while name:
        name, rest = os.path.split(name)
        with contextlib.suppress(Exception):
            return os.stat(name or os.curdir).st_ino
        if not rest:
            break
    return 0


@functools.lru_cache(4096)
def _digest_of_file(name: str, stamp: "Stamp") -> bytes:
    total = hashlib.sha256()
    with contextlib.suppress(OSError), open(name, "rb", buffering=0) as file:
        for piece in iter(lambda: file.read(1 << 18), b""):
            total.update(piece)
        return total.digest()[:16]
    return b""


def _digest_of_names(kind: int, name: str) -> "bytes | None":
    try:
        found = os.listdir(name) if kind == LISTED else glob.glob(name, recursive=True)
    except Exception:
        return None
    names = sorted(one for one in map(os.path.basename, found) if one != "__pycache__")
    return hashlib.sha256(ascii(names).encode()).digest()[:16]
