"""Ways to make a worker do something at a known moment."""

import os
import time

import psutil

from tests.support import wait_until
from workers import remote_call, worker_info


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
