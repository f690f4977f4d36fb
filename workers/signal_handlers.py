"""Steps that a signal handler must not cut in half. Any handler may raise: Ctrl-C's, a timeout's, or a `sys.exit`."""

import contextlib
import functools
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from itertools import compress, pairwise
from types import FrameType
from typing import Any, TypeVar

from workers.cpython import get_signal_handler, set_signal_handler

T = TypeVar("T")

_NUMBERS = sorted(map(int, signal.valid_signals()))


def undisturbed(step: Callable[..., T], *arguments: Any) -> T:
    """Run `step`, and only then the handlers of the signals that came meanwhile. So it should be brief."""
    if threading.current_thread() is not threading.main_thread():  # no other runs handlers
        return step(*arguments)
    stand_in = _StandIn()
    try:
        handlers = list(map(get_signal_handler, _NUMBERS))
        for number, handler in compress(zip(_NUMBERS, handlers, strict=True), map(callable, handlers)):
            stand_in.handlers[number] = handler
            set_signal_handler(number, stand_in)
        stand_in.defers = True
        return step(*arguments)
    finally:
        stand_in.defers = False
        stand_in.make_way()


class _StandIn:
    """Takes the handlers' place. They are swapped one by one, so one may raise and leave this installed for another.

    Then the next signal puts that right.
    """

    def __init__(self) -> None:
        self.defers = False
        self.handlers: dict[int, Any] = {}
        self._due: dict[int, FrameType | None] = {}

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self._due[number] = frame
        if not self.defers:
            self.make_way()

    def make_way(self) -> None:
        for number, handler in self.handlers.items():
            if get_signal_handler(number) is self:
                set_signal_handler(number, handler)
        if self._due:
            self._run_due()

    def _run_due(self) -> None:
        for number in list(self._due):
            if (frame := self._due.pop(number, self)) is not self:
                try:
                    self.handlers[number](number, frame)
                finally:
                    self._run_due()


def reraise_if_from_handler(error: BaseException) -> None:
    """Raise the error again if a signal handler raised it.

    This is for code that catches any Exception, since such an error is no fault of the code that it stopped.

    Python calls a handler with the signal's number and the frame that it interrupts, which is also its caller.
    """
    # Not the frame that has caught it: a look at its variables would tie it to the error, and keep both alive.
    for frame, _ in traceback.walk_tb(error.__traceback__ and error.__traceback__.tb_next):
        if frame.f_back is None:
            continue
        arguments = [one for value in frame.f_locals.values() for one in (value if type(value) is tuple else (value,))]
        if any(isinstance(number, int) and given is frame.f_back for number, given in pairwise(arguments)):
            raise error


def uncaught_error() -> BaseException | None:
    """The error that ends the program, for an exit handler. None at a prompt, where an earlier error is no cause."""
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """A block in an exit handler that Ctrl-C ends. The other handlers run, and the program ends as any interrupted one.

    Python would print a traceback, and end the program with the status of a success.
    """
    try:
        yield
    except KeyboardInterrupt:
        _end_as_interrupted()
        sys.last_value = KeyboardInterrupt()  # so that later handlers skip their waits too


@functools.cache
def _end_as_interrupted() -> None:
    """Have the process end by SIGINT.

    Python lets no exit handler set the status. The C library's handlers run later, when files have been flushed.
    """
    with contextlib.suppress(ImportError, OSError, AttributeError, TypeError):
        import ctypes

        libc = ctypes.CDLL(None)
        if not libc["__cxa_atexit"](libc["raise"], ctypes.c_void_p(signal.SIGINT), None):
            return
    flush_output()
    os._exit(128 + signal.SIGINT)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
