"""What a worker's processes use, and a runner's stack without the runner's help."""

import sys

assert sys.platform != "win32"

import contextlib
import faulthandler
import os
import signal
import time

from workers.worker import board
from workers.worker.posix import family
from workers.worker.posix.inside import Descriptors
from workers.worker.posix.process import RunnerProcess, SharedBoard

_DUMP_SIGNAL = signal.SIGURG
"""The signal that asks a runner for its stack. A process that has no handler for it ignores it."""
_DUMP_PAUSE, _DUMP_PAUSES = 0.01, 40
_LONGEST_DUMP = 4 << 20


def usage(runner: RunnerProcess) -> tuple[float, int, int]:
    """The CPU seconds and memory of this process and all below it, and the memory of this one. Zeros if unknown."""
    members = family.with_descendants(os.getpid())
    return sum(one.cpu for one in members), sum(one.memory for one in members), members[0].memory if members else 0


def age() -> float:
    """This process's age in seconds. It counts from the start of the shell that became it."""
    member = family.read(os.getpid())
    return member.age if member else 0.0


def forget_peak_memory() -> None:
    """Reset a runner's peak memory, so that a call is not charged with the peak of an earlier one."""
    with contextlib.suppress(OSError), open("/proc/self/clear_refs", "wb", buffering=0) as file:
        file.write(b"5")


def allow_dumps(descriptors: Descriptors) -> None:
    """Let the supervisor ask this runner for stack dumps. They go into the board's file, behind the board."""
    os.lseek(descriptors.board, board.SIZE, os.SEEK_SET)
    faulthandler.register(_DUMP_SIGNAL, descriptors.board, all_threads=True)


def dump(shared: SharedBoard, runner: int) -> str:
    """faulthandler's text, or nothing. Blocks, most often for two pauses."""
    os.ftruncate(shared.descriptor, board.SIZE)
    os.lseek(shared.descriptor, board.SIZE, os.SEEK_SET)  # the runner shares this position
    text = b""
    with contextlib.suppress(OSError):
        os.kill(_thread_to_signal(runner), _DUMP_SIGNAL)
        for _ in range(_DUMP_PAUSES):
            time.sleep(_DUMP_PAUSE)
            before, text = text, os.pread(shared.descriptor, _LONGEST_DUMP, board.SIZE)
            if text and text == before:
                break
    return text.decode(errors="replace")


def _thread_to_signal(runner: int) -> int:
    """The thread that is to take the dump signal.

    Only a running thread itself can safely read its stack. But a signal would cut a sleep in C code short. So for a
    main thread that sleeps, the next thread takes the signal. It is one of ours.
    """
    if (member := family.read(runner)) is None or member.state == "R":
        return runner
    return next((int(name) for name in os.listdir(f"/proc/{runner}/task") if int(name) != runner), runner)
