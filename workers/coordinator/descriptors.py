"""The driver's limit on open files. Each worker needs a descriptor there, and the usual limit is low."""

import contextlib
import os
import sys

_SPARE = 32
WINDOWS_LINKS = 500
"""The most links that a driver on Windows can have. Python's `select` takes at most 512 sockets there."""
TOO_MANY_FOR_WINDOWS = f"a driver on Windows can have at most {WINDOWS_LINKS} workers. Run the driver on Linux."


def make_room(wanted: int) -> str | None:
    """Raise the soft limit if `wanted` more descriptors need it. If that fails, returns what to tell the user."""
    if sys.platform == "win32":
        return TOO_MANY_FOR_WINDOWS if wanted > WINDOWS_LINKS else None
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        in_use = len(os.listdir("/dev/fd"))
    except OSError:  # not even one is free
        in_use = soft
    needed = in_use + wanted + _SPARE
    if soft == resource.RLIM_INFINITY or 2 * needed <= soft:
        return None
    raised = 4 * needed if hard == resource.RLIM_INFINITY else min(4 * needed, hard)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
        soft = raised
    if needed <= soft:
        return None
    return (
        f"the driver needs about {needed} open files, and its limit is {soft}."
        " Raise the hard limit (ulimit -Hn), or use fewer workers."
    )


def can_spare(descriptor: int) -> bool:
    """Whether this new descriptor may be kept for mere speed. Numbers are given lowest first, so it is a count."""
    assert sys.platform != "win32"
    import resource

    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return soft == resource.RLIM_INFINITY or descriptor < soft // 4


def disown(descriptors: list[int]) -> None:
    """In a forked child: let go of the parent's sockets, but keep their numbers taken for the objects that own them."""
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in descriptors:
        os.dup2(nothing, descriptor, inheritable=False)
    os.close(nothing)
