"""Where a worker has an input: in its own place if it can see that, and else in one copy for the whole host."""

import atexit
import contextlib
import functools
import os
import stat
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

from workers.errors import WorkersError
from workers.files import routes, sending, trees
from workers.files.sending import Ticket
from workers.files.trees import Tree
from workers.snapshot import cache as private
from workers.worker import file_reads, scratch
from workers.worker.running import current_call

_MOST_BYTES, _MOST_ENTRIES = 2 << 30, 2000
"""The limits on the copies that no call is using."""
_KEPT_SECONDS = 7 * 24 * 3600
_IN_USE, _MAKING, _WHOLE, _TREE = "in-use", "making", "whole", "tree"


class _Held(NamedTuple):
    path: str
    tree: Tree
    release: Callable[[], object]


_outside_calls: dict[object, str] = {}


def path_of(ticket: Ticket) -> str:
    """The input's path on this host.

    It is looked for once in each call or batch, which fails if the contents change while it runs.
    """
    call, key = current_call(), (ticket.id, ticket.name, ticket.origin)
    known = _outside_calls if call is None else call.input_paths
    if key not in known:
        with file_reads.unnoticed(), call.clock_stopped() if call else contextlib.nullcontext():
            held = _seen(ticket) or _copy(ticket)
        known[key] = held.path
        if call is not None:
            call.input_checks.append(functools.partial(_check, ticket, held.tree))
            call.on_leaving.append(held.release)
    return known[key]


def _seen(ticket: Ticket) -> _Held | None:
    with contextlib.suppress(OSError, WorkersError):  # a worker may have no working folder
        for path in dict.fromkeys((ticket.origin, os.path.join(routes.working_folder(), ticket.given))):
            has_its_name = os.path.basename(path := os.path.normpath(path)) == ticket.name
            if has_its_name and (tree := trees.has_id(path, ticket.id, ticket.size)):
                return _Held(path, tree, int)
    return None


def _check(ticket: Ticket, then: Tree) -> None:
    with contextlib.suppress(OSError, ValueError):
        if Tree(then.root, is_input=True).stamp == then.stamp or trees.has_id(then.root, ticket.id, ticket.size):
            return
    raise WorkersError(
        f"File({ticket.given!r}) was changed while a call was using it. A File is for reading: let the call copy it"
        " first, and let the script give each version a name of its own."
    )


def _copy(ticket: Ticket) -> _Held:
    entry = os.path.join(_folder(), ticket.id)
    root = os.path.join(entry, _TREE)
    try:
        with contextlib.ExitStack() as unless_held:
            unless_held.callback(os.close, in_use := _lock(entry, _IN_USE, alone=False))
            making = _lock(entry, _MAKING, alone=True)
            try:
                tree = _whole(entry) or _fetch(ticket, entry)
                path = _under_its_name(entry, root, ticket.name)
            finally:
                os.close(making)
            unless_held.pop_all()
    except OSError as error:
        scratch.remove(root)
        raise OSError(
            error.errno,
            f"File({ticket.given!r}) cannot be copied to {_folder()} on {routes.host()}: {error.strerror or error}. Set"
            " TMPDIR there to a folder that has room, as with the manager's env=.",
        ) from None
    return _Held(path, tree, functools.partial(os.close, in_use))


def _whole(entry: str) -> Tree | None:
    """The entry's copy, if it is still whole. A call may have written to it, or a cleaner of /tmp taken part of it."""
    if (stamp := private.read(os.path.join(entry, _WHOLE))) is None:
        return None
    with contextlib.suppress(OSError, ValueError):
        if (tree := Tree(_root_in(entry), is_input=True)).stamp.encode() == stamp.split()[0]:
            return tree
    scratch.remove(os.path.join(entry, _TREE))
    os.unlink(os.path.join(entry, _WHOLE))
    return None


def _fetch(ticket: Ticket, entry: str) -> Tree:
    _make_room(ticket.size)
    os.makedirs(folder := os.path.join(entry, _TREE), exist_ok=True)
    root = _root_in(entry) if os.listdir(folder) else os.path.join(folder, ticket.name)
    if ticket.stream or sending.has(ticket.id):
        own = functools.partial(sending.read, ticket.id)
        trees.unpack_from((lambda start, end: ticket.stream[start:end]) if ticket.stream else own, ticket.size, root)
    else:
        routes.route().fetch(ticket, root)
    for path, status in trees.walk(root):
        if stat.S_ISREG(status.st_mode):  # so that a write in the same tick of the clock still shows
            os.utime(trees.joined(root, path), (status.st_atime, status.st_mtime - 3))
    tree = Tree(root, is_input=True)
    private.write(os.path.join(entry, _WHOLE), f"{tree.stamp} {tree.size}".encode())
    return tree


def _root_in(entry: str) -> str:
    """The path of the entry's copy, which has the name under which it first came."""
    return os.path.join(entry, _TREE, "".join(os.listdir(os.path.join(entry, _TREE))[:1]) or "gone")


def _under_its_name(entry: str, folder: str, name: str) -> str:
    if os.path.exists(path := os.path.join(folder, name)):
        return path
    os.makedirs(os.path.dirname(path := os.path.join(entry, "names", name)), exist_ok=True)
    if not os.path.exists(path):
        scratch.remove(path)
        os.symlink(_root_in(entry), path)
    return path


def _lock(entry: str, name: str, *, alone: bool) -> int:
    """Wait for one of the entry's locks, and return its descriptor. A cleaner may remove the entry meanwhile."""
    while True:
        os.makedirs(entry, exist_ok=True)
        with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as unless_held:
            unless_held.callback(
                os.close, descriptor := os.open(path := os.path.join(entry, name), os.O_RDWR | os.O_CREAT)
            )
            if sys.platform != "win32":
                import fcntl

                fcntl.flock(descriptor, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
            if os.path.samestat(os.fstat(descriptor), os.stat(path)):
                os.utime(path)
                unless_held.pop_all()
                return descriptor


@functools.cache
def _folder() -> str:
    # Windows has no such locks, so there each worker has its own copies.
    parent = scratch.of(os.getpid()).ready() if sys.platform == "win32" else scratch.on_this_host()
    file_reads.own_folders.add(folder := os.path.join(parent, "files"))
    atexit.register(_clean, folder, 0)
    return folder


class _Growth:
    """What was added since the last cleaning. Looking at every entry for each small file would outlast fetching it."""

    size, count = _MOST_BYTES, 0


def _make_room(size: int) -> None:
    _Growth.size, _Growth.count = _Growth.size + size, _Growth.count + 1
    if _Growth.size > _MOST_BYTES // 16 or _Growth.count > _MOST_ENTRIES // 16:
        _Growth.size = _Growth.count = 0
        _clean(_folder(), size)


def _clean(folder: str, coming: int) -> None:
    """Keep the copies that were used last, and those that are in use."""
    found = []
    for entry in [os.path.join(folder, name) for name in os.listdir(folder)] if os.path.isdir(folder) else ():
        with contextlib.suppress(OSError):
            about = private.read(os.path.join(entry, _WHOLE))
            size = int(about.split()[1]) if about else sum(status.st_size for _, status in trees.walk(entry))
            found.append((os.stat(os.path.join(entry, _IN_USE)).st_mtime, size, entry))
    room, kept = _MOST_BYTES - coming, 0
    for used, size, entry in sorted(found, reverse=True):
        if size <= room and kept < _MOST_ENTRIES and used > time.time() - _KEPT_SECONDS:
            room, kept = room - size, kept + 1
            continue
        with contextlib.suppress(OSError), open(os.path.join(entry, _IN_USE), "r+b") as file:
            if sys.platform != "win32" and private.lock(file.fileno(), alone=True):
                for name in (_WHOLE, _TREE, "names", _MAKING, _IN_USE):  # the lock last, or another would begin
                    scratch.remove(os.path.join(entry, name))
                os.rmdir(entry)
