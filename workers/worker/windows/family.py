"""A runner's processes. They cannot leave its job object, so none has to be adopted or searched for."""

import sys

assert sys.platform == "win32"

import _winapi
import contextlib
import functools
import os
import time

from workers.worker.windows import kernel

_CLOCK_TICK = 0.016


def prepare() -> None:
    """There is nothing to share between workers, since none is forked."""


def adopt_orphans() -> None:
    """Does nothing, since orphans stay in the job object."""


@functools.cache
def own_job() -> kernel.JobObject:
    """The job object of this runner and all that it starts from now on.

    It nests in the supervisor's job, which only the supervisor may hold.
    """
    job = kernel.JobObject()
    job.add(os.getpid())
    return job


def flush_c_streams() -> None:
    """Does nothing, since the C runtime here flushes its streams even after `os._exit`."""


def kill_descendants(supervisor: int, *, since: float) -> None:
    """Kill this runner's descendants that started after the monotonic time `since`."""
    oldest = time.monotonic() - since + _CLOCK_TICK
    with contextlib.ExitStack() as opened:
        members = {}
        for pid in set(own_job().members()) - {os.getpid()}:
            with contextlib.suppress(OSError):
                members[pid] = opened.enter_context(kernel.open_process(pid))
        parents = {pid: kernel.parent_of(process) for pid, process in members.items()}
        # An older one belongs to an earlier call, and its children with it.
        spared = {pid for pid, process in members.items() if kernel.age_of(process) > oldest}
        while children := {pid for pid, parent in parents.items() if parent in spared} - spared:
            spared |= children
        for pid in members.keys() - spared:
            with contextlib.suppress(OSError):
                _winapi.TerminateProcess(members[pid], 1)


def is_stopped(pid: int) -> bool:
    """Always False, since no signal stops a process here."""
    return False


def out_of_memory_kills() -> int:
    """Always 0. Windows kills nothing for lack of memory: the call gets a MemoryError."""
    return 0


def memory_limit() -> int | None:
    return None
