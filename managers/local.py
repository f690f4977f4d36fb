"""Workers on this machine."""

import itertools
import math
import os
import shlex
import socket
import sys
import time
from collections.abc import Sequence
from typing import Any, Unpack, cast

from managers.base import ClusterManager, Options
from managers.launch import Ending, Launch, ManagerError, Request, State, Status
from managers.local_shell import LocalShell, group_exists
from managers.script import NO_FOLDER, NO_INTERPRETER, explain_exit, script_command, worker_script
from managers.shell import Process
from managers.units import Duration, parse_limit, warning_time

_job_numbers = itertools.count(1)


class LocalOptions(Options, total=False):
    replace: bool
    time: Duration | None
    warn_before: Duration | None


class LocalManager(ClusterManager):
    """Starts workers on this machine: by default as many as fit the CPUs that this process may use.

    Takes the options of `ClusterManager`, and these, with which a job's time limit can be rehearsed on a laptop:

    Args:
        time: how long each worker lives, such as `"30s"`.
        warn_before: how long before that it stops taking work. Default: a tenth of `time`, at most two minutes.
        replace: start successors for workers that are lost or about to be.

    Raises:
        TypeError: an unknown option.
        ValueError: a value that cannot work.
    """

    option_types = LocalOptions
    loopback = True

    def __init__(self, n: int | None = None, **options: Unpack[LocalOptions]) -> None:
        super().__init__(n, **cast(Options, options))
        self.n = self.n or max(1, _usable_cpus() // (self.cpus or 1))
        self.replace = bool(options.get("replace"))
        self.time, self.warn_before = parse_limit(options.get("time"), options.get("warn_before"))
        if self.setup and sys.platform == "win32":
            raise ValueError(
                "setup takes POSIX shell lines, which Windows cannot run. Use env, cwd and python instead."
            )
        # These are meant from where the user stands, not from the workers' folder.
        self.cwd = self.cwd and os.path.abspath(os.path.expanduser(self.cwd))
        self.python = self.python or sys.executable
        if os.path.dirname(self.python):
            self.python = os.path.abspath(os.path.expanduser(self.python))
        self._rank_holders: dict[int, str] = {}

    def launch(self, request: Request) -> Sequence[Launch]:
        count = request.count or self.n or 1
        launches: list[Launch] = []
        try:
            # A worker in a process of its own can be given back, or have its GPUs handed on, without the others.
            for size in [1] * count if request.elastic or self.gpus else [count]:
                launches.append(self._start(request, size))
        except BaseException:
            for launch in launches:
                launch.cancel()
            raise
        return launches

    def rejoin(self, request: Request, memos: Sequence[Any]) -> Sequence[Launch]:
        launches = []
        for host, pid, job_id, count, command, deadline, rank in memos:
            if host != socket.gethostname():
                raise ManagerError(f"its workers are on {host}.")
            self._rank_holders[rank] = job_id
            launches.append(_LocalLaunch(self, _Inherited(pid), job_id, count, command, deadline, rank))
        return launches

    def _start(self, request: Request, count: int) -> Launch:
        while (job_id := f"local-{next(_job_numbers)}") in list(self._rank_holders.values()):  # by `rejoin`
            pass
        # Taken in one step, since launches may overlap.
        rank = next(rank for rank in itertools.count() if self._rank_holders.setdefault(rank, job_id) == job_id)
        env = {"WORKERS_COUNT": str(count), "WORKERS_JOB": job_id, "WORKERS_CPUS": "1", "WORKERS_LOCAL_RANK": str(rank)}
        deadline = math.inf
        if self.time:
            deadline = time.time() + self.time
            env["WORKERS_DEADLINE"] = str(deadline)
            env["WORKERS_WARN_BEFORE"] = str(warning_time(self.time, self.warn_before))
        try:
            argv = [self.python or sys.executable, *self.python_arguments, *request.args, request.listen()]
            process = self._run(argv, env, request.secret)
        except BaseException:
            del self._rank_holders[rank]
            raise
        return _LocalLaunch(self, process, job_id, count, shlex.join(argv), deadline, rank)

    def _run(self, argv: list[str], env: dict[str, str], secret: str) -> Process:
        if self.setup or self.packages or (self.python_arguments and sys.platform != "win32"):
            command, script = script_command(worker_script(self, argv[1 + len(self.python_arguments) :], env=env))
            return LocalShell().start(command, stdin=secret, env=script)
        try:
            return LocalShell().start(argv, stdin=secret, env=env | self.worker_environment(), cwd=self.cwd)
        except ManagerError as error:
            if self.cwd and not os.path.isdir(self.cwd):
                reason, fix = explain_exit(self, NO_FOLDER)
            elif isinstance(error.__cause__, FileNotFoundError | PermissionError):
                reason, fix = explain_exit(self, NO_INTERPRETER)
            else:
                raise
            raise ManagerError(f"Could not start local workers: {reason.partition(': ')[2]}. {fix}") from None


class _Inherited(Process):
    """A process that an earlier coordinator started.

    Its pid may be another's by now, so it is never signalled. Its workers leave when they are let go.
    """

    def __init__(self, pid: int) -> None:
        self.pid = pid

    def poll(self) -> int | None:
        return None if group_exists(self.pid) else 0

    def output(self) -> str:
        return ""

    def stop(self, grace: float = 2.0) -> None:
        pass


class _LocalLaunch(Launch):
    def __init__(
        self, manager: LocalManager, process: Process, job_id: str, count: int, argv: str, deadline: float, rank: int
    ) -> None:
        self.job_id, self.count, self.command = job_id, count, argv
        self._manager, self._process, self._deadline, self._rank = manager, process, deadline, rank
        self.memo = socket.gethostname(), process.pid, job_id, count, argv, deadline, rank
        self._ending: Ending | None = None
        self._released = False

    def status(self) -> Status:
        code = self._process.poll()
        if self._ending is None and time.time() >= self._deadline:
            self._ending = Ending.TIME_LIMIT
        if code is None:
            return Status(State.RUNNING, ending=self._ending)
        self._end(Ending.EXITED)
        reason, fix = explain_exit(self._manager, code)
        return Status(State.ENDED, reason, self._ending, fix)

    def output(self) -> str:
        return self._process.output()

    def cancel(self) -> None:
        self.status()
        self._end(Ending.CANCELLED)
        self._process.stop()

    def _end(self, ending: Ending) -> None:
        self._ending = self._ending or ending
        if not self._released:
            self._released = True
            self._manager._rank_holders.pop(self._rank, None)


def _usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
