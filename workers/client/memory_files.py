"""Files that live in memory, on Linux, and private writable copies of them."""

import mmap
import os
import sys
import weakref

from workers import cpython

# Files that live in memory and have no name, on Linux.

_MEMFD_CREATE = {"x86_64": 319, "aarch64": 279, "ppc64le": 360, "ppc64": 360, "s390x": 350, "riscv64": 279}
_CLOSE_ON_EXEC = 1
_HUGE = 64 << 20


def create_file(label: str) -> int:
    """Create a file in memory, and return its descriptor. Raises OSError where there are no such files.

    A Python that was built for an old C library, as conda-forge's is, lacks `os.memfd_create` even on a new system.
    """
    if sys.platform != "linux":
        raise OSError("that needs Linux")
    if hasattr(os, "memfd_create"):
        return os.memfd_create(label)
    try:
        import ctypes
    except ImportError:
        raise OSError("this Python has neither os.memfd_create nor ctypes") from None

    libc, machine = ctypes.CDLL(None, use_errno=True), os.uname().machine
    if hasattr(libc, "memfd_create"):
        descriptor: int = libc.memfd_create(label.encode(), _CLOSE_ON_EXEC)
    elif machine in _MEMFD_CREATE and sys.maxsize > 1 << 32:  # glibc before 2.27
        descriptor = libc.syscall(ctypes.c_long(_MEMFD_CREATE[machine]), label.encode(), ctypes.c_long(_CLOSE_ON_EXEC))
    else:
        raise OSError("the C library has no memfd_create")
    if descriptor < 0:
        raise OSError(f"memfd_create failed: {os.strerror(ctypes.get_errno())}")
    return descriptor


def map_file(descriptor: int, *, private: bool = False) -> mmap.mmap:
    """Map a file to read it, or to write to a `private` copy. Raises OSError if that would leave calls few descriptors.

    A map holds a descriptor for as long as it lives, so maps get only the lower half of the limit on open files. Huge
    ones get another quarter, since a copy for each worker in their place would cost the most.
    """
    assert sys.platform == "linux"
    import resource

    os.close(lowest_free := os.dup(descriptor))
    needed = int(lowest_free / (0.75 if os.fstat(descriptor).st_size >= _HUGE else 0.5))
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if needed >= hard:
        raise OSError(f"that would use up too many of their {hard} open files, the limit of `ulimit -Hn`")
    if needed >= soft:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(2 * needed, hard), hard))
    return mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY if private else mmap.ACCESS_READ)


# A writable copy of a host's read-only value that costs only the pages written to it. Linux only.

_MOST_AT_ONCE = 64
"""The most private maps at a time. Each takes a descriptor, which a host's copy of another value can use better."""
_KEPT = 3
_IN_USE, _OF_THE_FILE = 0xC0, 0x20
"""Flags in the top byte of a page's entry in /proc/self/pagemap."""
_alive: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


class PrivateMaps:
    """Private maps of one file. One that a call has only read is reused, as each page of a new map costs a fault."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._kept: list[mmap.mmap] = []

    def take(self) -> memoryview:
        """A writable view of the file that nobody else uses. Raises OSError if it cannot be mapped."""
        kept, self._kept = self._kept, []  # so that two threads never take the same
        unused = [kept.pop(at) for at in reversed(range(len(kept))) if cpython.is_only_in(kept, at)]
        unused = list(filter(_is_unwritten, unused))
        if not unused and len(_alive) >= _MOST_AT_ONCE:
            raise OSError("too many private maps are in use")
        memory = unused.pop() if unused else map_file(self._descriptor, private=True)
        _alive.add(memory)
        view = memoryview(memory)
        self._kept = [*unused, *kept, memory][-_KEPT:]
        return view


def _is_unwritten(memory: mmap.mmap) -> bool:
    """Whether no page of the map was written to, so all are still the file's. False if the kernel does not tell."""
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
