"""Running a measurement in a process of its own, and reading a process's use of the machine. Linux only."""

import compileall
import contextlib
import os
import signal
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import psutil

from workers.worker.system import family

ROOT = Path(__file__).parents[1]
# Some machines set these. The first two slow a current OpenBLAS; the last has a checkout compiled at every start.
_UNSET = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "PYTHONDONTWRITEBYTECODE")


class Failed(Exception):
    """A measurement gave no figure."""


def prepare():
    """Compile the checkout, as installing it would, and have SIGTERM clean up as Ctrl-C does."""
    for package in ("workers", "managers", "benchmarks"):
        compileall.compile_dir(ROOT / package, quiet=1)
    signal.signal(signal.SIGTERM, signal.default_int_handler)


@contextlib.contextmanager
def fresh_process(argv, seconds, env=None):
    """A process in an empty folder, killed after `seconds`. Afterwards all that it started is gone. Raises Failed."""
    family.prepare()
    family.adopt_orphans()
    earlier = set(psutil.Process().children())
    with tempfile.TemporaryDirectory(prefix="bench-") as folder, tempfile.TemporaryFile("w+") as errors:
        inherited = {name: value for name, value in os.environ.items() if name not in _UNSET}
        env = inherited | {"PYTHONPATH": str(ROOT), "TMPDIR": folder, **(env or {})}
        started = time.monotonic()
        env["BENCH_STARTED"] = str(started)
        pipe = subprocess.PIPE
        process = subprocess.Popen(argv, cwd=folder, env=env, stdin=pipe, stdout=pipe, stderr=errors, text=True)
        process.started = started
        limit = threading.Timer(seconds, _kill_all_but, [earlier])
        limit.start()
        try:
            yield process
            process.stdin.close()
            process.wait()
        finally:
            limit.cancel()
            _kill_all_but(earlier)
            process.stdout.close()
        if time.monotonic() - started > seconds:
            raise Failed(f"it took more than {seconds} s")
        if process.returncode:
            errors.seek(0)
            raise Failed(f"exit code {process.returncode}\n{errors.read()[-3000:]}")


def _kill_all_but(earlier):
    """Orphans become this process's children, so none is out of reach."""
    while children := set(psutil.Process().children()) - earlier:
        for child in children:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
        psutil.wait_procs(children, timeout=5)


def cpu_seconds(pid):
    """Of all its threads, to the nanosecond: /proc counts in hundredths of a second."""
    return time.clock_gettime(~pid << 3 | 2)  # what clock_getcpuclockid(3) gives


def percent_of_a_core(groups, seconds):
    """What each group of process ids uses during the next `seconds`."""
    before = [sum(map(cpu_seconds, pids)) for pids in groups]
    time.sleep(seconds)
    return [100 * (sum(map(cpu_seconds, pids)) - used) / seconds for pids, used in zip(groups, before, strict=True)]


def proportional_mib(processes):
    """PSS: a page that several processes share counts for each in part."""
    return sum(process.memory_full_info().pss for process in processes) / 2**20
