"""What a runner does with the descriptors that it was given."""

import sys

assert sys.platform != "win32"

import mmap
import os
import resource
import select
import signal
import threading
from collections.abc import Callable
from typing import NamedTuple

from workers.worker import board

_ABSENT = -1
_largest_child = 0


class Descriptors(NamedTuple):
    calls: int
    service: int
    board: int
    lifeline: int
    stdout_read: int = _ABSENT
    stderr_read: int = _ABSENT
    stdout: int = _ABSENT
    stderr: int = _ABSENT

    @property
    def present(self) -> list[int]:
        """The descriptors that were given. The last four are absent if the runner's output is not captured."""
        return [descriptor for descriptor in self if descriptor != _ABSENT]


def inherited(argument: str) -> Descriptors:
    return Descriptors(*map(int, argument.split(",")))


def take(descriptors: Descriptors) -> board.Cells:
    """Take over the descriptors, and return the board.

    Captured output goes to the supervisor from here on, and no child inherits the rest.
    """
    if descriptors.stdout != _ABSENT:
        os.dup2(descriptors.stdout, 1)
        os.dup2(descriptors.stderr, 2)
    for descriptor in descriptors.present:
        os.set_inheritable(descriptor, False)
    if sys.platform != "linux":
        threading.Thread(target=_end_with, args=(descriptors.lifeline,), name="workers-lifeline", daemon=True).start()
    return board.cells_of(mmap.mmap(descriptors.board, board.SIZE))


def _end_with(lifeline: int) -> None:
    """Kill this runner when the lifeline closes. Only the supervisor has the pipe's other end, and it never writes."""
    is_our_group = os.getpgrp() in (os.getpid(), os.getppid())
    os.read(lifeline, 1)
    os.kill(0 if is_our_group else os.getpid(), signal.SIGKILL)


def input_waiter(*descriptors: int) -> Callable[[], object]:
    """A function to wait in before `recv`. A blocked `recv` on a Unix socket is also woken whenever the peer reads."""
    readable = select.poll()
    for descriptor in descriptors:
        readable.register(descriptor, select.POLLIN)
    return readable.poll


def in_forked_children(action: Callable[[], None]) -> None:
    os.register_at_fork(after_in_child=action)


def peak_memory() -> int:
    """This process's peak memory, plus that of a program run since the last asking if that was the largest so far."""
    global _largest_child
    own = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    before, _largest_child = _largest_child, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    # A child's figure starts at its parent's, so only a greater one says anything about the child.
    return peak_bytes(own + _largest_child if _largest_child > max(before, own) else own)


def peak_bytes(maxrss: int) -> int:
    return maxrss if sys.platform == "darwin" else maxrss << 10
