"""What the tests of the programming model share."""

import os
import signal

import pytest

from tests.support import wait_until
from workers import RemoteChannel, WorkerLost, remote_call, remote_call_fetch


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def restart(worker):
    with pytest.raises(WorkerLost):
        remote_call_fetch(die, worker)


def occupy(worker):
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
