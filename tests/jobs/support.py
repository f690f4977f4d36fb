"""Functions for jobs to run, and ways to wait on them."""

import os
import time
from pathlib import Path

from tests.support import wait_until
from workers import Requeue, load_checkpoint, save_checkpoint, should_stop

PATIENCE = 90


def until_file(name):
    """Says that it has begun, then waits for the file."""
    print(f"begun in {os.getpid()} under {os.getppid()}")
    while not Path(name).exists():
        time.sleep(0.02)
    return Path(name).read_text()


def count_runs(name):
    """Goes on from run to run until the file exists. Returns how many runs that took."""
    save_checkpoint(runs := load_checkpoint(0) + 1)
    print(f"run {runs} under {os.getppid()}")
    while not Path(name).exists():
        if should_stop():
            raise Requeue
        time.sleep(0.02)
    return runs


def requeue_twice():
    save_checkpoint(runs := load_checkpoint(0) + 1)
    print("run", runs, "starts")
    if runs < 3:
        raise Requeue
    return runs


def printed(job, start, timeout=PATIENCE):
    """The words of the first line of the log that starts so, once there is one."""
    line = wait_until(lambda: job.search(f"^{start}"), timeout, f"{job} to print {start!r}")
    return next(iter(line.values()))[0].split()
