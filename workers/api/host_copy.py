"""One read-only copy of a large payload per host, on Linux.

The copy is an anonymous file that other workers open through /proc. It has no name to clean up: the kernel frees it
with its last holder, however that ends.
"""

import contextlib
import mmap
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from workers.client.base import Client
from workers.node import anonymous
from workers.protocol import requests
from workers.protocol.calls import DRIVER_ID
from workers.protocol.parcel import Parcel, Ref

_STEP = 8 << 20


class Location(NamedTuple):
    path: str
    name: str
    """Random, so that a path which has come to mean another file is noticed."""
    sizes: tuple[int, ...]
    container: str
    """The holder's namespace of process ids, outside which the path means nothing."""

    @property
    def descriptor(self) -> int:
        """In the holder."""
        return int(os.path.basename(self.path))

    def place_of(self, part: int) -> slice:
        return slice(start := _offsets(self.sizes)[part], start + self.sizes[part])


def fetch(client: Client, ref: Ref, refused: Callable[[OSError], object]) -> tuple[Any, Location | None]:
    """A shared value's payload, and where that is if it is the host's copy. `refused` hears why it cannot be."""

    def offer(location: Location | None) -> None:
        if client.my_id != DRIVER_ID:
            client.tell(requests.NoteCopy(ref, location and tuple(location)))

    @contextlib.contextmanager
    def or_own_copy() -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, ProcessLookupError):  # the holder has just gone, and this worker takes its place
            pass
        except OSError as error:
            refused(error)

    mapped, location, payload = client.ask(requests.Locate(ref), undo=lambda _: offer(None))
    if not mapped:
        return payload, None
    own = None
    try:
        if location is not None:
            with or_own_copy():
                own, parts = _attach(Location(*location))
                return Parcel(parts, payload.refs), own
            payload = client.ask(requests.Fetch(ref))
        with or_own_copy():
            own, parts = _publish(payload)
            return Parcel(parts, payload.refs), own
        return payload, None
    finally:
        offer(own)


def _publish(parcel: Parcel) -> tuple[Location, list[memoryview]]:
    """Move the parcel's parts, which are left empty, into a new copy. Raises OSError, before harming them."""
    if sys.platform != "linux":
        raise OSError("that needs Linux")
    import resource

    name = f"workers-{os.urandom(8).hex()}"
    sizes = tuple(map(len, parcel.parts))
    if 0 <= resource.getrlimit(resource.RLIMIT_FSIZE)[0] < _offsets(sizes)[-1]:
        raise OSError("`ulimit -f` also limits anonymous files")
    descriptor = anonymous.create(name)
    try:
        for part, offset in zip(parcel.parts, _offsets(sizes), strict=False):
            _move(part, descriptor, offset)
        return _map(descriptor, name, sizes)
    except BaseException as error:
        os.close(descriptor)
        if isinstance(error, OSError):  # the parts are already harmed
            raise MemoryError(f"there is no room for the shared value: {error}") from error
        raise


def _move(part: memoryview, descriptor: int, offset: int) -> None:
    for at in range(0, len(part), _STEP):
        piece = part[at : at + _STEP]
        if os.pwrite(descriptor, piece, offset + at) != len(piece):
            raise OSError("a write fell short")
        if isinstance(part.obj, mmap.mmap):  # or this worker would hold the value twice for a moment
            part.obj.madvise(mmap.MADV_DONTNEED, at, len(piece))


def _attach(location: Location) -> tuple[Location, list[memoryview]]:
    """Raises FileNotFoundError or ProcessLookupError if its holder has gone, and another OSError if it is barred."""
    if location.container != _container():
        raise OSError("they are in separate containers")
    descriptor = os.open(location.path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    if location.name not in os.readlink(f"/proc/self/fd/{descriptor}"):
        os.close(descriptor)
        raise FileNotFoundError(location.path)
    return _map(descriptor, location.name, location.sizes)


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


def _map(descriptor: int, name: str, sizes: tuple[int, ...]) -> tuple[Location, list[memoryview]]:
    memory = mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)
    weakref.finalize(memory, _close, descriptor)
    view = memoryview(memory)
    parts = [view[offset : offset + size] for offset, size in zip(_offsets(sizes), sizes, strict=False)]
    return Location(f"/proc/{os.getpid()}/fd/{descriptor}", name, sizes, _container()), parts


def _close(descriptor: int) -> None:
    with contextlib.suppress(OSError):
        os.close(descriptor)
