"""Workers under an srun of our own: as a new job, or as a step of the job in which the driver runs."""

import contextlib
import os
import re
import shlex
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from managers.batch import BatchManager, Scheduler
from managers.batch.launches import JobLaunch
from managers.batch.owned import OwnedJobs
from managers.launch import Ending, Launch, ManagerError, Request, State, Status
from managers.script import script_command
from managers.shell import Completed
from managers.slurm.reports import SlurmJobInfo, with_messages, with_task_exits

STEP_FLAGS = ("--no-kill", "--kill-on-bad-exit=0", "--wait=0", "--export=ALL")
"""The flags by which the end of one task or node leaves the others alone, whatever the site's defaults."""
SUBMISSION_TIMEOUT = 60
_ANSWER_WAIT = 12.0
"""The seconds in which srun should have its answer: a little over Slurm's usual MessageTimeout."""
STOP_GRACE = 10
AGREEMENT_WAIT = 2.0
"""How long srun and the queue may disagree on whether the job has ended."""


def size_step(manager: BatchManager, request: Request, allocation: SlurmJobInfo) -> tuple[int, int]:
    """How many workers a step gets, and how many CPUs for each."""
    # If the driver runs under srun, the environment describes only its own step.
    tasks, cpus_per_task = max(int(os.environ.get("SLURM_NTASKS") or 1), allocation.tasks), allocation.cpus_per_task
    each = manager.cpus or cpus_per_task
    fitting = tasks * cpus_per_task // each
    # As with --exclusive. Where only some threads of a core may be used, Slurm's count of CPUs is too high.
    is_unshaped = not {"SLURM_NTASKS", "SLURM_CPUS_PER_TASK"} & os.environ.keys()
    if (is_unshaped or manager.cpus) and not {"SLURM_THREADS_PER_CORE", "SLURM_HINT"} & os.environ.keys():
        fitting = max(fitting, sum(cpus // each for cpus in _cpus_of_nodes()))
    count = request.count or manager.n or max(1, fitting)
    return count, manager.cpus or (cpus_per_task if max(count, manager.n or 0) <= tasks else 1)


def why_no_more(manager: BatchManager, count: int, cpus: int) -> str:
    """Why a manager that was left to size its step puts no worker on some of the job's CPUs. Otherwise empty."""
    if int(os.environ.get("SLURM_HET_SIZE") or 1) > 1:
        return (
            f"this job is heterogeneous, and {manager!r} uses its first part. For another, add"
            " SlurmManager(n, options='--het-group=1')."
        )
    if count == 1 < cpus:
        return (
            f"this job has one task of {cpus} CPUs, so {manager!r} starts one worker. For a worker on each CPU,"
            f" use SlurmManager(cpus=1), or sbatch -n {cpus} in place of -c {cpus}."
        )
    if (total := sum(_cpus_of_nodes())) > count * cpus:
        return (
            f"this job has {total} CPUs, but its tasks use {count * cpus}, and {manager!r} starts a worker for each"
            " task. For a worker on each CPU, use SlurmManager(cpus=1)."
        )
    return ""


def _cpus_of_nodes() -> list[int]:
    """The job's CPUs on each node. Slurm writes them as in `8(x2),4`."""
    found = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_JOB_CPUS_PER_NODE", ""))
    return [int(cpus) for cpus, times in found for _ in range(int(times or 1))]


def await_id(scheduler: Scheduler, squeue: Sequence[str], steps: Sequence[str], srun: "Srun") -> str:
    """Run `squeue` until it lists the job. srun itself prints the id only if the job has to wait.

    Args:
        steps: the command that lists the ids of job steps.
    """

    def has_started_tasks(job_id: str) -> bool:
        return f"{job_id}.0" in scheduler.run([*steps, f"--jobs={job_id}"]).stdout.split()

    began, pause = time.monotonic(), 0.03
    while True:
        time.sleep(pause)
        earlier = srun.process.poll()  # only a list made after its end can show that it had no job
        listed = scheduler.manager.parse_status(scheduler.run(squeue)) or ()
        code, printed = srun.process.poll(), srun.process.output()
        # A job whose srun never heard of it is of no use. An srun that has to wait says so, unless it is --quiet.
        has_heard = "queued and waiting" in printed or time.monotonic() > began + _ANSWER_WAIT
        for info in listed if code is None or "timed out on send" not in printed else ():
            # A refused request can leave a record too, of a job that never had a node.
            is_real = bool(info.node) or (has_heard and info.status.state is not State.ENDED)
            # A job may even run while its srun waits in vain for the answer.
            if is_real and (has_heard or code is not None or has_started_tasks(info.id)):
                return scheduler.qualified(info.id)
        if earlier is not None or time.monotonic() > began + SUBMISSION_TIMEOUT:
            raise scheduler.refusal(Completed(tuple(srun.argv), code, printed, ""))
        pause = min(pause * 2, 2)


class Srun:
    """A running srun, which does not outlive the driver."""

    def __init__(
        self, scheduler: Scheduler, request: Request, flags: Sequence[str], script: str, python: str | None
    ) -> None:
        command, env = script_command(script)
        self.argv = ["srun", *flags]
        self.description = f"{shlex.join(self.argv)} {python or 'python'} ...{scheduler.place}"
        self.process = scheduler.start([*self.argv, *command], stdin=request.secret, env=env)
        # A step has no name that scancel takes, but it ends with its srun. The name proves that the pid is still ours.
        end = 'grep -qs -e "$2" "/proc/$1/cmdline" && kill "$1"'
        self._release_guard = scheduler.shell.guard(["sh", "-c", end, "sh", str(self.process.pid), request.name])

    def stop(self) -> None:
        self.process.stop(STOP_GRACE)
        with contextlib.suppress(ManagerError):
            self._release_guard()


class SrunJob(JobLaunch):
    def __init__(self, jobs: OwnedJobs, job_id: str, count: int, srun: Srun) -> None:
        super().__init__(jobs, job_id, count, srun.description)
        self._srun = srun
        self._seen: tuple[int, int | None] = (0, None)
        self._seen_at = time.monotonic()

    def status(self) -> Status:
        try:
            code = self._srun.process.poll()
        except ManagerError as error:
            return self._final or Status(State.ENDED, str(error), Ending.LOGIN_LOST)
        # srun speaks up when anything happens to its job, so there is no need to wait for the next query.
        if (seen := (self.output().count("srun: "), code)) != self._seen:
            self._seen, self._seen_at = seen, time.monotonic()
            self._jobs.expect_change(within=0)
        status = super().status()
        if code is None or status.state is State.ENDED or time.monotonic() < self._seen_at + AGREEMENT_WAIT:
            return status
        # Without its srun the job is of no use, whatever the queue says.
        meaning, fix = self._manager.explain_exit(code)
        ended = Status(State.ENDED, f"srun ended, {meaning}", status.ending or Ending.EXITED, fix)
        return with_messages(ended, self.output())

    def output(self) -> str:
        return self._srun.process.output()

    def cancel(self) -> None:
        self._mark_cancelled()
        self._srun.stop()
        super().cancel()

    def _stage_changed(self) -> None:
        """Does nothing, since srun delivers the output and there is no log to read."""

    def _conclude(self, status: Status, earlier: Ending | None) -> Status:
        if status.ending is Ending.EXITED:
            deadline = time.monotonic() + AGREEMENT_WAIT
            with contextlib.suppress(ManagerError):
                while self._srun.process.poll() is None and time.monotonic() < deadline:
                    time.sleep(0.02)
        return super()._conclude(status, earlier)


class SrunStep(Launch):
    """Workers in a step of the driver's own job, which is neither polled nor ever cancelled."""

    def __init__(
        self, manager: BatchManager, scheduler: Scheduler, job_id: str, count: int, srun: Srun, end: Callable[[], None]
    ) -> None:
        self.job_id, self.count, self.command = job_id, count, srun.description
        self._manager, self._scheduler, self._srun, self._end = manager, scheduler, srun, end

    def status(self) -> Status:
        code, output = self._srun.process.poll(), self.output()
        if code is None:
            return with_task_exits(with_messages(Status(State.RUNNING, "RUNNING"), output), output, self._manager)
        meaning, fix = self._manager.explain_exit(code)
        status = with_messages(Status(State.ENDED, f"the step ended, {meaning}", Ending.EXITED), output)
        return replace(status, fix=status.fix or fix or self._scheduler.fix_for(output))

    def output(self) -> str:
        return self._srun.process.output()

    def cancel(self) -> None:
        self._end()

    def is_cut_off(self) -> bool:
        return self._scheduler.shell.is_cut_off()

    def dial(self, host: str, port: int, timeout: float) -> socket.socket:
        return self._scheduler.shell.dial(host, port, timeout)
