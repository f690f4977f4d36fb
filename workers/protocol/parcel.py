"""Payloads: pickled values, which nothing between sender and receiver opens."""

import contextlib
import mmap
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import NoReturn

from workers.cpython import is_only_in

INLINE_LIMIT = 16 << 10
"""The size up to which a payload travels inside its envelope."""
_MAPPED_FROM = 1 << 20
_COPY_STEP = 4 << 20


class Ref:
    """Keeps one of the driver's objects (a shared value, a channel) alive for as long as this process holds it."""

    code: Sequence[object] = ()
    """The functions, classes and modules in the value. Only the script that made the value has these."""
    generators: Sequence[tuple[str, object]] = ()
    """The random generators in the value, by name. Only the script that made the value has these."""

    def __init__(self, key: int, client: object) -> None:
        self.key = key
        self.client = client

    def __reduce__(self) -> NoReturn:
        raise TypeError("a handle or channel lives only as long as its cluster: pass it in calls, but do not store it")


class Parcel:
    """A payload that is large, has out-of-band buffers, or mentions refs."""

    __slots__ = ("parts", "refs")

    def __init__(self, parts: Sequence[memoryview], refs: Sequence[Ref] = ()) -> None:
        self.parts = parts
        """The pickle, then its buffers."""
        self.refs = refs

    def __len__(self) -> int:
        return sum(map(len, self.parts))


Payload = bytes | Parcel


def allocate(size: int) -> memoryview:
    """Writable memory. Large blocks are mapped: nothing fills them under the GIL, and freeing returns them at once."""
    if size < _MAPPED_FROM:
        return memoryview(bytearray(size))
    block = _mapped(size)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            block.madvise(mmap.MADV_HUGEPAGE)  # page faults cost more than the copy itself
    return memoryview(block)


class ReadBuffer:
    """Memory for one read after another. A block is used again only when no view of it is left.

    So whoever gets the bytes may keep them, or cause another read before it has finished with them.
    """

    def __init__(self, size: int) -> None:
        self._size, self._block = size, [_mapped(size)]

    def unused(self) -> memoryview:
        if not is_only_in(self._block, 0):
            self._block[0] = _mapped(self._size)  # only the pages that a read reaches cost time and memory
        return memoryview(self._block[0])

    def read(self, read_into: Callable[[memoryview], int]) -> memoryview:
        room = self.unused()
        return room[: read_into(room)]


def _mapped(size: int) -> mmap.mmap:
    if sys.platform == "win32":
        return mmap.mmap(-1, size)
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)


def copy_of(source: memoryview) -> memoryview:
    copy = allocate(len(source))
    for at in range(0, len(source), _COPY_STEP):  # in steps, so that other threads get the GIL
        copy[at : at + _COPY_STEP] = source[at : at + _COPY_STEP]
    return copy


def private_copy(payload: Payload) -> Payload:
    """A copy with its own buffers, for a payload that is opened more than once. Arrays would otherwise share them."""
    if isinstance(payload, bytes):
        return payload
    return Parcel([payload.parts[0], *map(copy_of, payload.parts[1:])], payload.refs)


def first_few(payloads: Iterable[Payload | None]) -> list[Payload | None]:
    """The first payload, and those of the others that fit into one quick message. None stands for the rest."""
    found: list[Payload | None] = []
    room = _COPY_STEP
    for payload in payloads:
        found.append(payload if not found or len(payload or b"") <= room else None)
        room -= len(found[-1] or b"")
    return found


def function_named(module: str, name: str) -> bytes:
    """The pickle of one of the library's functions, for a process that has no reason to import it."""
    return f"c{module}\n{name}\n.".encode()


def with_traceback(payload: Payload, text: str) -> Parcel:
    """An error's payload with its traceback as a last part, which can be read without opening the rest."""
    parts, refs = ([memoryview(payload)], ()) if isinstance(payload, bytes) else (payload.parts, payload.refs)
    return Parcel([*parts, memoryview(text.encode(errors="backslashreplace"))], refs)


def traceback_in(error: Payload) -> str:
    assert isinstance(error, Parcel)
    return str(error.parts[-1], "utf-8")


def headline_of(error: Payload) -> str:
    """An error's headline: the first line that is not indented, in the last of the chained tracebacks."""
    lines = traceback_in(error).rpartition("Traceback (most recent call last):")[2].splitlines()
    unframed = (line.lstrip()[2:] if line.lstrip().startswith("| ") else line for line in lines)  # as in a group
    return next((line for line in unframed if line[:1].strip()), "")
