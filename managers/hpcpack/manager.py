"""Workers on a Microsoft HPC Pack cluster."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn, Unpack, cast

from managers import janitor
from managers.base import PathLike
from managers.batch import BatchManager, BatchOptions, Job, JobInfo, Scheduler
from managers.batch.launches import TAIL_BYTES, JobLaunch
from managers.batch.owned import OwnedJobs
from managers.hpcpack import files, scheduler
from managers.hpcpack.scheduler import HPCPackScheduler
from managers.launch import Ending, Launch, ManagerError, Request, State, Status
from managers.shell import Completed, open_shell

# Workers as the tasks of one job, with a private folder that the nodes can reach.

_REMOVAL_PAUSES = (0, 0.1, 0.2, 0.4, 0.8, 1.5)
"""The seconds before each try to remove a job's folder. A log cannot be removed until its task has gone."""
_CALL_FIX = "In setup, put `call` before each batch file, such as conda or activate, or it ends the task."


def launch_workers(manager: BatchManager, request: Request, shared_dir: str | None) -> Sequence[Launch]:
    count = request.count or manager.n or 1
    folder = os.path.join(os.path.realpath(shared_dir or "."), f".{request.name}")
    files.check_folder(folder)
    scheduler = cast(HPCPackScheduler, manager.connect())
    jobs = OwnedJobs(scheduler, request.name)
    with jobs.submitting():
        jobs.held.callback(_remove, folder, scheduler.guard(janitor.removal_of(folder)))
        launch = files.launch_json(manager, request, request.listen(), scheduler.qualified(""))
        files.write_all(manager, folder, files.job_xml(manager, request.name, count, folder), launch)
        job = scheduler.create(os.path.join(folder, "job.xml"))
        jobs.guard(manager.cancel_command([job]))
        scheduler.queue(job)
        ids = [scheduler.qualified(f"{job}.{task}") for task in range(1, count + 1)]
        scheduler.wanted.update(ids)
        jobs.watch(ids)
        command = subprocess.list2cmdline(scheduler.command("job", "submit", f"/id:{job}"))
        return [_TaskLaunch(jobs, id, command, files.log_path(folder, task)) for task, id in enumerate(ids, 1)]


def _remove(folder: str, call_off_guard: Callable[[], None]) -> None:
    """Remove the folder. If some of it stays, so does the guard, which tries again when this process ends."""
    for pause in _REMOVAL_PAUSES:
        time.sleep(pause)
        shutil.rmtree(folder, ignore_errors=True)
        if not os.path.exists(folder):
            return call_off_guard()


class _TaskLaunch(JobLaunch):
    _scheduler: HPCPackScheduler

    def __init__(self, jobs: OwnedJobs, job_id: str, command: str, log: str) -> None:
        super().__init__(jobs, job_id, 1, command)
        self._log = log
        self._text: str | None = None

    def output(self) -> str:
        with contextlib.suppress(OSError), open(self._log, "rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - TAIL_BYTES))
            self._text = file.read().decode(errors="replace").replace("\r\n", "\n")
        return self._text or ""

    def cancel(self) -> None:
        self._scheduler.wanted.discard(self.job_id)
        super().cancel()

    def _stage_changed(self) -> None:
        if self._info.status.state is State.QUEUED:
            self._text = None  # the next run starts its log afresh

    def _conclude(self, status: Status, earlier: Ending | None) -> Status:
        status = super()._conclude(status, earlier)
        self.output()
        if status.ending is not Ending.EXITED or status.fix:
            return status
        if self._text is None and self._info.node:
            return replace(status, reason=f"{status.reason}. It wrote no log in {self._log}", fix=files.SHARE_FIX)
        ended_in_setup = self._info.exit_code == 0 and self._scheduler.manager.setup
        return replace(status, fix=_CALL_FIX) if ended_in_setup else status


# The manager

_UNREACHABLE = r"(?i)could not connect|no connection could be made|no such host"
_NOT_HERE = {
    "via": "run the driver on a machine that has HPC Pack's client utilities",
    "prefix": "choose the cluster with scheduler=",
    "template": 'name a job template with options="/jobtemplate:NAME"',
    "packages": "make an environment that the nodes can reach, and pass python=",
    "max_memory": "HPC Pack does not say when a task has run out of memory",
    "gpus": "choose a node group that has them with partition=",
}
_OUR_FLAGS = {
    "password": "other users could read it. Store it once with `hpccred setcreds`",
    "scheduler": "pass scheduler= instead",
    "jobname": "clean-up finds the job by its name",
    "jobfile": "the job file is written for you",
}


class HPCPackOptions(BatchOptions, total=False):
    scheduler: str | None
    shared_dir: PathLike | None


class HPCPackManager(BatchManager):
    """Starts workers as the tasks of one HPC Pack job. The driver runs on Windows, with the client utilities.

    Takes the options of `BatchManager` except `via`, `prefix`, `template`, `gpus`, `packages` and `max_memory`.
    `partition` is a node group, `account` a project, `options` are flags of `job new`, and `setup` lines are for
    cmd.exe. Also:

    Args:
        scheduler: the head node. Default: the one that CCP_SCHEDULER names.
        shared_dir: a folder that the nodes can reach, for the job's files. Default: the current one.

    Raises:
        TypeError: an unknown option.
        ValueError: a value that cannot work.

    Options:
        - `shared_dir` may be on a mapped drive, and must not hold `%` or `^`.
        - `python` and `cwd` are by default the driver's where the node has them. Otherwise `python` comes from the
          node's PATH.
        - `cpus` and `time` are for each task, and `"1:30"` is an hour and a half. `memory` is an estimate by which
          nodes are chosen, and no limit.
        - `options` has one flag in each item, as in `["/priority:Highest"]`. `/password` is refused.
        - `setup` has one command in each line, and runs before `cwd` and `env` apply. A batch file needs `call`, as in
          `call conda activate lab`.
        - `bin_dir` is the folder of job.exe, if that is neither on PATH nor in the Bin folder of CCP_HOME.

    The job's files go in a new folder `.workers-NAME` under `shared_dir`, which is removed when the workers go. It
    holds the cookie and `env`. Only your account can open it, provided that the share keeps access lists.

    job.exe is stopped at once if it asks a question, and after 60 s if it hangs. The manager parses its English
    output. If a status cannot be read, workers still join and jobs are still cancelled.

    A `Registry` must lie on a share, named by its UNC path. A job stays queued if one that it waits for is cancelled
    or killed.
    """

    option_types = HPCPackOptions
    system = "HPC Pack"
    program = "job.exe"
    pair_unit = 60
    usual_folders = (r"%CCP_HOME%\Bin", r"%ProgramFiles%\Microsoft HPC Pack 2019\Bin")
    fixes: Mapping[str, str] = {
        r"(?i)password|credential": "Store your password once, in a terminal: hpccred setcreds /scheduler:HEAD_NODE",
        r"(?i)\(y/n\)": "Answer that once, in a terminal: job list /scheduler:HEAD_NODE",
        _UNREACHABLE: "Pass scheduler= the name of the head node, or set CCP_SCHEDULER.",
    }

    def __init__(self, n: int | None = None, **options: Unpack[HPCPackOptions]) -> None:
        super().__init__(n, **cast(BatchOptions, options))
        for name, instead in _NOT_HERE.items():
            if getattr(self, name):
                raise ValueError(f"HPCPackManager cannot apply {name}: {instead}.")
        for flag in self.options:
            if not (found := re.match(r"/(\w+)(?::|\Z)", flag)):
                raise ValueError(f'options takes one flag of `job new` per item, as in "/priority:Highest": {flag!r}')
            if why := _OUR_FLAGS.get(found[1].lower()):
                raise ValueError(f"options cannot hold /{found[1]}: {why}.")
        if self.python_arguments:
            raise ValueError("HPCPackManager takes python as one path, not as a command's words.")
        if self.python and re.search(r'["\0\r\n]', self.python):
            raise ValueError(f"python is a path, without quotes or line breaks: {self.python!r}")
        self.scheduler = (options.get("scheduler") or "").strip() or None
        if self.scheduler and not re.fullmatch(r"[\w.:,-]+", self.scheduler):
            raise ValueError(f"scheduler is the head node's name or address, not {self.scheduler!r}")
        self.shared_dir = os.fspath(folder) if (folder := options.get("shared_dir")) else None

    def connect(self) -> Scheduler:
        """Raises ManagerError off Windows, or if job.exe is not found."""
        if sys.platform != "win32":
            raise ManagerError("HPCPackManager needs a driver on Windows, with HPC Pack's client utilities.")
        return HPCPackScheduler(self, open_shell(), self.command)

    def launch(self, request: Request) -> Sequence[Launch]:
        return launch_workers(self, request, self.shared_dir)

    def script(self) -> str:
        """The job file that would be submitted, and then the batch file that its tasks run. Runs nothing."""
        return files.job_xml(self, "workers-NAME", self.n or 1, "JOB_FOLDER") + files.worker_cmd(self)

    def command(self, program: str, *arguments: str) -> list[str]:
        return [f"{program}.exe", *arguments, *self._head_node()]

    def status_command(self, ids: Sequence[str]) -> list[str]:
        return self.command("job", "list", "/format:list")

    def parse_status(self, done: Completed) -> Iterable[JobInfo] | None:
        return map(scheduler.job_info, scheduler.records(done.stdout)) if done.code == 0 else None

    def cancel_command(self, ids: Sequence[str]) -> list[str]:
        """The command that cancels one job or task. Without /force, a task keeps its cores for the grace period."""
        (id,) = ids
        return self.command("task" if "." in id else "job", "cancel", id, "/force")

    def cancel_named_command(self, name: str) -> list[str]:
        sweep = os.path.join(os.path.dirname(__file__), "sweep.py")
        return [sys.executable, "-I", "-S", sweep, name, *self._head_node()]

    def cancel_failed(self, done: Completed) -> bool:
        return done.code is None or bool(done.code and re.search(_UNREACHABLE, done.stdout + done.stderr))

    def cluster_name(self, scheduler: Scheduler) -> str:
        return self.scheduler or ""

    def _head_node(self) -> list[str]:
        return [f"/scheduler:{self.scheduler}"] if self.scheduler else []

    def worker_job(self, request: Request, address: str, log_stem: str) -> Job:
        """The job for `HPCPackScheduler.submit`. Its body is no script but the text of launch.json."""
        suffix = f"@{self.scheduler}" if self.scheduler else ""
        return Job(request.name, files.launch_json(self, request, address, suffix, log_stem), log_stem)

    def _no_scripts(self, *_: Any, **__: Any) -> NoReturn:
        raise ManagerError("HPC Pack takes a job file, not a POSIX script.")

    compose = directives = identity = submit_command = parse_submission = _no_scripts
