"""Files that live in memory and have no name, on Linux."""

import os
import sys

_MEMFD_CREATE = {"x86_64": 319, "aarch64": 279, "ppc64le": 360, "ppc64": 360, "s390x": 350, "riscv64": 279}
_CLOSE_ON_EXEC = 1


def create(label: str) -> int:
    """Returns a descriptor. Raises OSError where there are no such files.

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
