"""One peer on one case: what it needs around it, and its figures."""

import contextlib
import importlib.util
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from benchmarks import between_hosts
from benchmarks.network import loopback_only
from benchmarks.processes import ROOT, Failed, fresh_process, percent_of_a_core, proportional_mib
from benchmarks.rows import OURS
from tests.fixtures.sshd import Sshd
from tests.support.slurm_lab import slurm_lab

TIME_LIMIT = 90
IDLE_SECONDS = 1.5
_SETTLE_SECONDS = 0.3
_MODULES = {"loky": "loky", "dask": "distributed", "ray": "ray", "hyperqueue": "hyperqueue"}


class Unavailable(Exception):
    """This machine cannot run it."""


class Bench(contextlib.ExitStack):
    """Servers start when they are first needed, and end with the `with` block."""

    def __init__(self, julia, quick):
        super().__init__()
        self._julia, self._quick = julia, quick
        self._sshd = self._lab = None

    def measure(self, case, peer):
        """Figures by the name of their row. Raises Unavailable or Failed."""
        try:
            if case.name in between_hosts.CASES:
                return between_hosts.measure(case.name, case.size_for(peer, self._quick), TIME_LIMIT)
            argv, env = self._command(case, peer)
        except pytest.skip.Exception as skip:
            raise Unavailable(skip.msg) from None
        except (AssertionError, subprocess.SubprocessError) as error:
            raise Failed(str(error)) from None
        figures = {}
        with fresh_process(argv, TIME_LIMIT, env) as process:
            if case.name == "script":
                process.wait()
                figures[f"script-{case.workers}"] = time.monotonic() - process.started
            for line in process.stdout if not figures else ():
                match line.split():
                    case ["figure", name, value]:
                        figures[name] = float(value)
                    case ["idle", *pids]:
                        figures = self._look_at_idle(peer, process.pid, [psutil.Process(int(pid)) for pid in pids])
                        process.stdin.close()
            if case.name == "slurm":  # now, while Slurm's own helpers are still there to end the jobs
                self._lab.reset()
        if not figures:
            raise Failed("it printed no figure")
        return figures

    def _command(self, case, peer):
        arguments = [case.name, str(case.workers), str(case.size_for(peer, self._quick))]
        if peer == "julia":
            if not (julia := shutil.which(self._julia)):
                raise Unavailable("there is no julia on PATH, and JULIA names none")
            return [julia, "--startup-file=no", ROOT / "benchmarks" / "measure.jl", *arguments], {}
        if peer in _MODULES and not importlib.util.find_spec(_MODULES[peer]):
            raise Unavailable("it is not installed; `make bench` installs it")
        if peer in ("dask", "ray", "hyperqueue") and not loopback_only():
            raise Unavailable("it runs only in a loopback-only network namespace, and this user may not make one")
        if case.name == "imports":
            return [sys.executable, "-m", "benchmarks.distant", arguments[-1]], {}
        argv = [sys.executable, "-m", "benchmarks.measure", peer, *arguments]
        if case.name in ("ordinary", "globals"):
            argv[2] = "benchmarks.ordinary"
        if peer == "parallel" and not shutil.which("parallel"):
            raise Unavailable("it is not installed: apt-get install parallel")
        if case.name in ("commands", "file"):
            argv = [sys.executable, "-m", "benchmarks.programs", peer, case.name, arguments[-1]]
        if case.name == "slurm":
            self._lab = self._lab or self.enter_context(slurm_lab())
            return [*self._lab.prefix, *argv], {}
        return argv, {"BENCH_SSH_CONFIG": str(self._server().config)} if peer in ("ssh", "cat", "scp") else {}

    def _server(self):
        if self._sshd is None:
            self._sshd = Sshd(Path(self.enter_context(tempfile.TemporaryDirectory(prefix="bench-"))))
            self.callback(self._sshd.stop)
        return self._sshd

    def _look_at_idle(self, peer, driver, runners):
        time.sleep(_SETTLE_SECONDS)
        own = runners + [runner.parent() for runner in runners if peer in OURS]
        everything = psutil.Process(driver).children(recursive=True) + (
            self._sshd.descendants() if peer == "ssh" else []
        )
        in_driver, in_workers = percent_of_a_core([[driver], [process.pid for process in own]], IDLE_SECONDS)
        return {
            "memory": proportional_mib(own) / len(runners),
            "memory-all": proportional_mib(filter(psutil.Process.is_running, {*everything, *own})) / len(runners),
            "idle-driver": in_driver,
            "idle-worker": in_workers / len(runners),
        }
