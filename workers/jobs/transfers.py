"""A job's files: inputs go into the registry when it is submitted, and outputs wait there for whoever asks."""

import contextlib
import functools
import os
from collections.abc import Iterable
from typing import Any

from workers.errors import WorkersError
from workers.jobs import files, layout
from workers.jobs.folder import RegistryFolder, RemoteRegistryFolder
from workers.worker import running

_PIECE = 8 << 20
"""How many bytes are copied at once. Behind SSH each piece takes a command of its own."""
_AT_ONCE, _READ_AHEAD = 64, 128 << 10


def deposit(folder: RegistryFolder, name: str, tickets: Iterable[Any]) -> None:
    """Copy a job's input files into the registry. A huge one on the registry's own disk is left where it is."""
    from workers.files import sending, trees

    present = set(folder.names(place := layout.inputs_folder(name)))
    disk = None if isinstance(folder, RemoteRegistryFolder) else os.stat(folder.root).st_dev
    small: dict[str, bytes] = {}
    for ticket in [one for one in tickets if one.id not in present]:
        path = f"{place}/{ticket.id}"
        if ticket.size <= sending.KEPT_IN_MEMORY:
            small[path] = sending.read(ticket.id, 0, ticket.size)
            if sum(map(len, small.values())) > _PIECE:
                folder.extend([(path, 0, data, path) for path, data in small.items()])
                small.clear()
        elif ticket.size <= trees.HUGE or os.stat(ticket.origin).st_dev != disk:
            draft = files.draft_path(path).replace(os.sep, "/")
            try:
                for start in range(0, ticket.size, _PIECE):
                    is_last = start + _PIECE >= ticket.size
                    folder.extend([(draft, start, sending.read(ticket.id, start, start + _PIECE), path * is_last)])
            finally:
                with contextlib.suppress(WorkersError):
                    folder.unlink([draft])
    folder.extend([(path, 0, data, path) for path, data in small.items()])


def collect(folder: RegistryFolder, name: str, *, anywhere: bool = True) -> None:
    """Put the job's outputs in place. Unless `anywhere`, only if this is the folder that it was submitted from."""
    if not (waiting := folder.names(place := layout.outbox_folder(name))):
        return
    from workers.files import inbox, outbox, trees

    for at in range(0, len(waiting), _AT_ONCE):
        paths, taken = [f"{place}/{one}" for one in waiting[at : at + _AT_ONCE]], []
        try:
            for path, begins in zip(paths, folder.read_all([(path, 0, _READ_AHEAD) for path in paths]), strict=True):
                if begins is None:  # another process has taken it
                    continue
                delivery, start = outbox.opened(begins)
                if anywhere or delivery.anchor == os.getcwd():
                    read = functools.partial(_read, folder, path, begins, start)
                    inbox.accept(delivery, functools.partial(trees.unpack_from, read, delivery.size, piece=_PIECE))
                    taken.append(path)
        finally:
            # Another job or another user takes a copy, and the script that submitted it is still to come.
            with contextlib.suppress(WorkersError):
                folder.unlink(taken if running.process_call is None else [])


def _read(folder: RegistryFolder, path: str, begins: bytes, offset: int, start: int, end: int) -> bytes:
    return begins[offset + start : offset + end] or folder.read(path, offset + start, end - start) or b""
