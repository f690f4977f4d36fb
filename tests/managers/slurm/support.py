"""What the Slurm tests share."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys

import pytest

from tests.support import wait_until, write_script

MODES = ["srun", "sbatch", "array"]
every_mode = pytest.mark.parametrize("mode", MODES)


def modes(quick, *slow):
    """Where the modes share most of their code, one of them is enough for the quick group."""
    return pytest.mark.parametrize("mode", [quick, *(pytest.param(mode, marks=pytest.mark.long) for mode in slow)])


def wrap_commands(folder, **before):
    """A folder for `bin_dir`, in which each named command runs some shell lines before the real one."""
    folder = folder / "site bin"
    folder.mkdir()
    for name in ("sbatch", "srun", "squeue", "scancel", "sinfo", "scontrol"):
        (folder / name).write_text(f'#!/bin/sh\n{before.get(name, "")}\nexec {shutil.which(name)} "$@"\n')
        (folder / name).chmod(0o755)
    return folder


@contextlib.contextmanager
def driver(folder, source):
    """A user's script in a process group of its own. `.printed()` is its output so far."""
    log = folder / "driver.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-u", write_script(folder, source)],
            cwd=folder,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
    process.printed = log.read_text
    process.await_text = lambda text: wait_until(lambda: text in log.read_text(), 40, f"{text!r} in {log}")
    try:
        yield process
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        print(log.read_text())
