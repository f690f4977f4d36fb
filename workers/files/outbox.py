"""Outputs that wait for their script, each in one file: a length, a `Delivery` that long, and its stream."""

import contextlib
import os
import struct
import time
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from workers.errors import WorkersError
from workers.protocol.codec import pack, unpack
from workers.snapshot import cache

VERSION = 1
_LENGTH = struct.Struct("!I")


class Delivery(NamedTuple):
    """An item's folder, or a File that a call has returned, on its way to the caller."""

    token: str
    path: str
    """The output's path at the caller's. It is mostly relative."""
    size: int
    """The size of the output's stream."""
    anchor: str = ""
    """The working folder in which its map was made."""
    run: str = ""
    """The id of the map's run. Empty for a File."""
    item: int = 0
    place: str = ""
    """Where its sender has it. A folder may be taken from there."""
    inodes: tuple[int, ...] = ()
    """A File's inode, its time, and the inode of the folder around it. They show whether the caller has it already."""
    drafts: str = ""
    """The map's folder for unfinished outputs."""
    is_leftover: bool = False
    """Whether this is the folder that a runner left when it died."""
    is_stored: bool = False
    """Whether it comes from an outbox, which keeps it until it is in place."""


@contextlib.contextmanager
def storing(folder: str, delivery: Delivery) -> Iterator[BinaryIO]:
    """Yield a file for the stream. It appears whole or not at all, under a name that sorts by time. Raises OSError."""
    head = pack((VERSION, delivery._replace(is_stored=True)))
    path = os.path.join(folder, f"{time.time_ns():020}-{delivery.token}")
    with cache.drafted(path) as draft, open(draft, "xb") as file:
        file.write(_LENGTH.pack(len(head)) + head)
        yield file


def opened(begins: bytes) -> tuple[Delivery, int]:
    """A stored output's delivery and where its stream starts, from the first bytes of its file."""
    end = _LENGTH.size + _LENGTH.unpack_from(begins)[0]
    version, fields = unpack(begins[_LENGTH.size : end])
    if version > VERSION:
        raise WorkersError("These outputs were stored by a later release. Upgrade hpc-workers.")
    return Delivery(*fields), end
