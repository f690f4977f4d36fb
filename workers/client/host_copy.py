"""One read-only copy of a large payload per host, on Linux.

The copy is an anonymous file that other workers open through /proc. It has no name to clean up: the kernel frees it
with its last holder, however that ends.
"""

import contextlib
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import NamedTuple

from workers.client import memory_files
from workers.client.base import Client
from workers.client.state import values_of
from workers.protocol import requests
from workers.protocol.calls import DRIVER_ID
from workers.protocol.parcel import Parcel, Payload, Ref
from workers.protocol.transfers import LARGE, Content


class CopyLocation(NamedTuple):
    path: str
    name: str
    """The file's name. It is random, so that a path which has come to mean another file is noticed."""
    sizes: tuple[int, ...]
    container: str
    """The holder's namespace of process ids, outside which the path means nothing."""

    @property
    def descriptor(self) -> int:
        """The file's descriptor in the process that holds it."""
        return int(os.path.basename(self.path))

    def place_of(self, part: int) -> slice:
        return slice(start := _offsets(self.sizes)[part], start + self.sizes[part])


class HostCopy(NamedTuple):
    content: Content
    location: CopyLocation | None
    """Where other workers find the copy. None if it is private to this worker."""
    refs: Parcel

    @property
    def opened(self) -> tuple[Parcel, CopyLocation | None]:
        return Parcel(self.content.parts, self.refs.refs), self.location


def fetch(
    client: Client, ref: Ref, refused: Callable[[OSError], object] = lambda error: None
) -> tuple[Payload, CopyLocation | None]:
    """A shared value's payload, and where that is if it is the host's copy. Others read it, so it must not be changed.

    `refused` hears why the host cannot have one copy of the value's large buffers.
    """

    def note(location: CopyLocation | None, is_whole: bool) -> None:
        if client.my_id != DRIVER_ID:
            client.tell(requests.NoteCopy(ref, location and tuple(location), is_whole))

    with vars(ref).setdefault("opening", threading.RLock()):
        copy: HostCopy | None = values_of(client).host_copy(ref.key)
        if copy is not None and copy.content.is_whole:
            return copy.opened
        location, sizes, payload = client.ask(requests.Locate(ref), undo=lambda _: note(None, False))
        if sizes is None:
            return payload, None
        from workers.client import transfers  # only large values need it, and it brings in TLS

        copy = None
        try:
            content, own = _make_room(location, sizes, refused if sum(sizes[1:]) >= LARGE else lambda error: None)
            values_of(client).note_host_copy(ref.key, copy := HostCopy(content, own, payload))
            transfers.take_shared(client, ref, content)
            return copy.opened
        finally:
            if copy is not None and not copy.content.is_whole:
                copy.content.abandon()
            # A copy of its own is not kept for other hosts: that would be one more for each worker.
            if copy is None or copy.content.is_abandoned or copy.location is None:
                values_of(client).note_host_copy(ref.key, None)
                note(None, False)
            else:
                note(copy.location, True)


def _make_room(
    location: tuple[str, str, tuple[int, ...], str] | None, sizes: tuple[int, ...], refused: Callable[[OSError], object]
) -> tuple[Content, CopyLocation | None]:
    """The host's copy if there is one. If not, an empty buffer, which becomes the host's copy if it can."""
    if location is not None:
        try:
            own, parts = _attach(CopyLocation(*location))
            return Content(parts), own
        except (FileNotFoundError, ProcessLookupError):  # the holder has just gone, and this worker takes its place
            pass
        except OSError as error:
            refused(error)
    try:
        return _create(sizes)
    except OSError as error:
        refused(error)
        return Content.empty(sizes), None


def _create(sizes: tuple[int, ...]) -> tuple[Content, CopyLocation]:
    if sys.platform != "linux":
        raise OSError("that needs Linux")
    import resource

    name, offsets = f"workers-{os.urandom(8).hex()}", _offsets(sizes)
    if 0 <= resource.getrlimit(resource.RLIMIT_FSIZE)[0] < offsets[-1]:
        raise OSError("`ulimit -f` also limits anonymous files")
    descriptor = memory_files.create_file(name)
    try:
        os.ftruncate(descriptor, offsets[-1])
        location, parts = _map(descriptor, name, sizes)
    except BaseException:
        os.close(descriptor)
        raise

    def store(number: int, span: slice, piece: memoryview) -> None:
        try:
            if os.pwrite(descriptor, piece, offsets[number] + span.start) != len(piece):
                raise OSError("a write fell short")
        except OSError as error:
            raise MemoryError(f"there is no room for the shared value: {error}") from error

    return Content(parts, store), location


def _attach(location: CopyLocation) -> tuple[CopyLocation, list[memoryview]]:
    """Map the copy that another worker holds.

    Raises FileNotFoundError or ProcessLookupError if its holder has gone, and another OSError if it is barred.
    """
    if location.container != _container():
        raise OSError("they are in separate containers")
    descriptor = os.open(location.path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        if location.name not in os.readlink(f"/proc/self/fd/{descriptor}"):
            raise FileNotFoundError(location.path)
        return _map(descriptor, location.name, location.sizes)
    except BaseException:
        os.close(descriptor)
        raise


def _container() -> str:
    try:
        return os.readlink("/proc/self/ns/pid")
    except OSError:
        return ""


def _offsets(sizes: tuple[int, ...]) -> list[int]:
    offsets = [0]
    for size in sizes:
        offsets.append(offsets[-1] + -(-size // 64) * 64)  # aligned, for arrays of any type
    return offsets


def _map(descriptor: int, name: str, sizes: tuple[int, ...]) -> tuple[CopyLocation, list[memoryview]]:
    memory = memory_files.map_file(descriptor)
    weakref.finalize(memory, _close, descriptor)
    view = memoryview(memory)
    parts = [view[offset : offset + size] for offset, size in zip(_offsets(sizes), sizes, strict=False)]
    return CopyLocation(f"/proc/{os.getpid()}/fd/{descriptor}", name, sizes, _container()), parts


def _close(descriptor: int) -> None:
    with contextlib.suppress(OSError):
        os.close(descriptor)
