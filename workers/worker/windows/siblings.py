"""Several workers from one command, each in a new Python."""

import sys

assert sys.platform == "win32"

import contextlib
import os
import pickle
import queue
import signal
import subprocess
import threading
from collections.abc import Callable
from typing import NoReturn

from workers.worker.windows import kernel
from workers.worker.windows.process import start_python
from workers.worker.windows.signals import FAREWELLS, WARNINGS


def run(work: Callable[[int], int], count: int, *, fatal: int) -> bool:
    """Give `work(0)`, `work(1)`... a process each, and wait. If one returns `fatal`, kill all and return False."""
    job = kernel.JobObject()
    codes: queue.SimpleQueue[int] = queue.SimpleQueue()

    def follow(child: "subprocess.Popen[bytes]") -> None:
        child.communicate(pickle.dumps(work))  # it holds the cookie, so it is not for a command line
        codes.put(child.returncode)

    try:
        for sibling in range(count):
            child = start_python(__name__, str(sibling), stdin=subprocess.PIPE)
            with contextlib.suppress(PermissionError):  # it has ended already
                job.add(child.pid)
            threading.Thread(target=follow, args=(child,), name="workers-sibling", daemon=True).start()
        for number in (*FAREWELLS, *WARNINGS):  # these reach the whole console, and each supervisor deals with its own
            signal.signal(number, signal.SIG_IGN)
        return all(codes.get() != fatal for _ in range(count))
    finally:
        job.kill()


def spawned(sibling: str) -> NoReturn:
    os._exit(pickle.load(sys.stdin.buffer)(int(sibling)))
