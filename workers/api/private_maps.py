"""A writable copy of a host's read-only value that costs only the pages written to it. Linux only."""

import mmap
import os
import weakref

from workers import cpython
from workers.node import anonymous

_MOST_AT_ONCE = 64
"""Each takes a descriptor, which a host's copy of another value can put to better use."""
_KEPT = 3
_IN_USE, _OF_THE_FILE = 0xC0, 0x20
"""In the top byte of a page's entry in /proc/self/pagemap."""
_alive: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


class PrivateMaps:
    """The first read of each page of a new map costs a fault. So a map that a call has only read is used again."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._kept: list[mmap.mmap] = []

    def take(self) -> memoryview:
        """Raises OSError."""
        kept, self._kept = self._kept, []  # so that two threads never take the same
        unused = [kept.pop(at) for at in reversed(range(len(kept))) if cpython.is_only_in(kept, at)]
        unused = list(filter(_is_unwritten, unused))
        if not unused and len(_alive) >= _MOST_AT_ONCE:
            raise OSError("too many private maps are in use")
        memory = unused.pop() if unused else anonymous.map_file(self._descriptor, private=True)
        _alive.add(memory)
        view = memoryview(memory)
        self._kept = [*unused, *kept, memory][-_KEPT:]
        return view


def _is_unwritten(memory: mmap.mmap) -> bool:
    """A page that was written to is no longer the file's. False where the kernel does not tell."""
    try:
        import ctypes

        first = ctypes.addressof(ctypes.c_char.from_buffer(memory)) // mmap.PAGESIZE
        size = 8 * -(-len(memory) // mmap.PAGESIZE)
        with open("/proc/self/pagemap", "rb", buffering=0) as table:
            entries = os.pread(table.fileno(), size, 8 * first)
    except (ImportError, OSError):
        return False
    kinds = {kind for kind in set(entries[7::8]) if kind & _IN_USE}
    return len(entries) == size and bool(kinds) and all(kind & _OF_THE_FILE for kind in kinds)
