"""The console events that warn or end a worker, in its runner and in its supervisor."""

import sys

assert sys.platform == "win32"

import asyncio
import signal
import socket
from collections.abc import Callable
from typing import Any, TypeVarTuple

from workers.worker import interrupts
from workers.worker.running import Running

Arguments = TypeVarTuple("Arguments")

WARNINGS = (signal.SIGBREAK,)
"""The signal that warns a worker. Ctrl-Break is how HPC Pack says that a task will be stopped soon."""
FAREWELLS = (signal.SIGINT,)
"""The signals that end a worker at once."""


class EventLoop(asyncio.SelectorEventLoop):
    """A supervisor's event loop. It adds `add_signal_handler`, which asyncio lacks on Windows."""

    def __init__(self) -> None:
        super().__init__()
        self._earlier_handlers: dict[int, Any] = {}
        # A signal does not end a `select` here, so Python is told to write a byte for each.
        self._wake, self._woken = socket.socketpair()
        self._wake.setblocking(False)
        self.add_reader(self._woken, self._woken.recv, 64)

    def add_signal_handler(self, sig: int, callback: Callable[[*Arguments], object], *args: *Arguments) -> None:
        signal.set_wakeup_fd(self._wake.fileno())
        earlier = signal.signal(sig, lambda *_: self.call_soon_threadsafe(callback, *args))
        # asyncio.Runner has put its own handler in place of the default one, and it lasts only as long as the loop.
        self._earlier_handlers.setdefault(sig, signal.default_int_handler if sig == signal.SIGINT else earlier)

    def close(self) -> None:
        while self._earlier_handlers:
            signal.set_wakeup_fd(-1)
            signal.signal(*self._earlier_handlers.popitem())
        super().close()
        self._wake.close()
        self._woken.close()


def install(call: Running) -> Callable[[], object]:
    """Install a runner's signal handlers. Returns a function that puts back the interrupt's, if a call replaced it."""
    signal.signal(signal.SIGBREAK, signal.SIG_IGN)  # it reaches the whole console, and the supervisor speaks for all
    return interrupts.install_handler(call)


def uninstall() -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGBREAK, signal.SIG_DFL)
