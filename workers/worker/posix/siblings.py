"""Several workers from one command, by forking."""

import sys

assert sys.platform != "win32"

import os
import signal
from collections.abc import Callable

from workers.worker.posix.signals import WARNINGS


def run(work: Callable[[int], int], count: int, *, fatal: int) -> bool:
    """Give `work(0)`, `work(1)`... a process each, and wait. If one returns `fatal`, kill all and return False."""
    sys.stdout.flush()
    children = set()
    for sibling in range(count):
        if pid := os.fork():
            children.add(pid)
            continue
        code = 1
        try:
            code = work(sibling)
        finally:
            os._exit(code)

    for number in (signal.SIGINT, *WARNINGS):  # these reach the whole group, and each supervisor deals with its own
        signal.signal(number, signal.SIG_IGN)
    while children:
        pid, status = os.wait()
        if pid in children and os.waitstatus_to_exitcode(status) == fatal:
            for other in children - {pid}:
                os.kill(other, signal.SIGKILL)
            return False
        children.discard(pid)
    return True
