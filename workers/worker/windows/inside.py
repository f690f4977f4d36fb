"""What a runner does with the handles that it was given."""

import sys

assert sys.platform == "win32"

import _winapi
import mmap
import os
import signal
import socket
import threading
from collections.abc import Callable
from typing import NamedTuple

from workers.worker import board
from workers.worker.windows import family, kernel


class Descriptors(NamedTuple):
    board: int
    """The number in the board's name. The others are handles."""
    calls: int
    service: int
    interrupt: int
    stdout_read: int = 0
    stderr_read: int = 0
    """The read ends of the output pipes. Both are 0 if the runner's output is not captured."""


def inherited(argument: str) -> Descriptors:
    """The runner's handles. Sockets are not reliably inherited, so the supervisor shares them on stdin, a line each."""
    sockets = [socket.fromshare(bytes.fromhex(line)).detach() for line in sys.stdin]
    number, *handles = map(int, argument.split(","))
    return Descriptors(number, *sockets, *handles)


def map_board(number: int) -> board.Cells:
    return board.cells_of(mmap.mmap(-1, board.SIZE, tagname=f"workers-board-{number}"))


def take(descriptors: Descriptors) -> board.Cells:
    """Take over the handles, and return the board.

    No child inherits them. Captured output has gone to the supervisor from the start.
    """
    for handle in filter(None, descriptors[1:]):
        os.set_handle_inheritable(handle, False)
    kernel.crash_without_a_window()
    family.own_job()
    threading.Thread(target=_relay, args=(descriptors.interrupt,), name="workers-interrupt", daemon=True).start()
    return map_board(descriptors.board)


def input_waiter(*descriptors: int) -> Callable[[], object]:
    """A function that returns at once, since here a blocked `recv` is wait enough."""
    return lambda: None


def in_forked_children(action: Callable[[], None]) -> None:
    """Does nothing, since nothing forks here."""


def peak_memory() -> int:
    return kernel.peak_memory_of(_winapi.GetCurrentProcess())


def _relay(interrupt: int) -> None:
    """Raise SIGINT in this runner whenever the supervisor sets the event. One process cannot signal another here."""
    while True:
        _winapi.WaitForSingleObject(interrupt, _winapi.INFINITE)
        signal.raise_signal(signal.SIGINT)  # unlike `interrupt_main`, this also ends a `time.sleep`
