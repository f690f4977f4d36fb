"""Functions for workers to run, and checks that the tests of the API share."""

import os
import signal
import time

import psutil
import pytest

from tests.support import wait_until
from workers import RemoteChannel, WorkerLost, remote_call, remote_call_fetch, worker_info

# Ways to make a worker do something at a known moment.


def until_exists(path):
    while not os.path.exists(path):
        time.sleep(0.01)


def announce_and_hold(started, release):
    started.touch()
    until_exists(release)
    return "released"


def occupy(where, folder, name="busy"):
    """Start a call that runs until the returned path is made. Returns (future, path) once it runs."""
    started, release = folder / f"{name}.started", folder / f"{name}.release"
    future = remote_call(announce_and_hold, where, started, release)
    wait_until(started.exists)
    return future, release


def count_run(folder, name):
    """Note one more run of `name`, and return how many there have been."""
    with open(folder / f"runs-{name}", "ab") as file:
        file.write(b".")
        file.flush()
        return file.tell()


def runs(folder, name):
    path = folder / f"runs-{name}"
    return path.stat().st_size if path.exists() else 0


def supervisor_of(worker):
    return psutil.Process(worker_info(worker).pid).parent()


def hold_the_gil():
    """C code that neither releases the GIL nor looks at signals."""
    import ctypes

    libc = ctypes.PyDLL(None)
    while True:
        libc.signal(2, 1)  # SIGINT, SIG_IGN
        libc.sleep(1000)


# What the tests of the programming model share.


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def restart(worker):
    with pytest.raises(WorkerLost):
        remote_call_fetch(die, worker)


def keep_busy(worker):
    """Keep a worker busy until the returned function is called."""
    started, gate = RemoteChannel(), RemoteChannel()
    future = remote_call(lambda: (started.put(None), gate.take()), worker)
    started.take(timeout=30)
    return lambda: (gate.put(None), future.result(30))


class Tracked:
    """Notes in a folder each process in which a copy of it is loaded, and each in which one is freed."""

    def __init__(self, folder):
        self.folder = folder

    def __setstate__(self, state):
        vars(self).update(state)
        self._note("loaded")

    def __del__(self):
        self._note("freed")

    def _note(self, event):
        with open(self.folder / event, "a") as file:
            print(os.getpid(), file=file)


def noted(folder, event):
    return [int(pid) for pid in (folder / event).read_text().split()] if (folder / event).exists() else []


def await_freed(folder, pid):
    wait_until(lambda: pid in noted(folder, "freed"), what="the value to be freed")
