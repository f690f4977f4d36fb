"""Workers as the tasks of one job, with a private folder that the nodes can reach."""

import contextlib
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import cast

from managers.batch import BatchManager
from managers.batch.launches import JobLaunch
from managers.batch.logs import TAIL_BYTES
from managers.batch.owned import OwnedJobs
from managers.hpcpack import files
from managers.hpcpack.scheduler import HPCPackScheduler
from managers.launch import Ending, Launch, Request, State, Status

_REMOVE = "import shutil, sys; shutil.rmtree(sys.argv[1], ignore_errors=True)"
_REMOVAL_PAUSES = (0, 0.1, 0.2, 0.4, 0.8, 1.5)
"""A log cannot be removed until its task has gone."""
_CALL_FIX = "In setup, put `call` before each batch file, such as conda or activate, or it ends the task."


def launch_workers(manager: BatchManager, request: Request, shared_dir: str | None) -> Sequence[Launch]:
    count = request.count or manager.n or 1
    folder = os.path.join(os.path.realpath(shared_dir or "."), f".{request.name}")
    files.check_folder(folder)
    scheduler = cast(HPCPackScheduler, manager.connect())
    jobs = OwnedJobs(scheduler, request.name)
    with jobs.submitting():
        jobs.held.callback(_remove, folder, scheduler.guard([sys.executable, "-I", "-S", "-c", _REMOVE, folder]))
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
    """If some of it stays, so does the guard, which tries again when this process ends."""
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
