"""Ctrl-C in an exit handler. Python would print a traceback, and end the program with the status of a success."""

import contextlib
import functools
import os
import signal
import sys
from collections.abc import Iterator


def uncaught_error() -> BaseException | None:
    """In an exit handler. At a prompt, an earlier error is not why the program ends."""
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Ctrl-C ends the block. The other exit handlers run, and then the program ends as any interrupted one does."""
    try:
        yield
    except KeyboardInterrupt:
        _end_as_interrupted()


@functools.cache
def _end_as_interrupted() -> None:
    """Python lets no exit handler set the status. The C library's run later, when files have been flushed."""
    with contextlib.suppress(ImportError, OSError, AttributeError, TypeError):
        import ctypes

        libc = ctypes.CDLL(None)
        if not libc["__cxa_atexit"](libc["raise"], ctypes.c_void_p(signal.SIGINT), None):
            return
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(128 + signal.SIGINT)
