"""What a worker's processes use. Windows has no signal that could ask a runner for its stack."""

import sys

assert sys.platform == "win32"

import _winapi
import contextlib
import os

from workers.worker.windows import kernel
from workers.worker.windows.inside import Descriptors
from workers.worker.windows.process import RunnerProcess, SharedBoard


def usage(runner: RunnerProcess) -> tuple[float, int, int]:
    """The CPU seconds and memory of this process, its runner and all below that, and the memory of this one."""
    own = kernel.memory_of(_winapi.GetCurrentProcess())
    cpu, memory = sum(os.times()[:2]), own
    with contextlib.suppress(OSError):
        cpu += runner.job.cpu_seconds()
        for pid in runner.job.members():
            with kernel.open_process(pid) as process:
                memory += kernel.memory_of(process)
    return cpu, memory, own


def age() -> float:
    """This process's age in seconds."""
    return kernel.age_of(_winapi.GetCurrentProcess())


def forget_peak_memory() -> None:
    """Does nothing, since Windows cannot reset a process's peak memory."""


def allow_dumps(descriptors: Descriptors) -> None:
    """Does nothing, since there are no stack dumps on Windows."""


def dump(shared: SharedBoard, runner: int) -> str:
    return ""
