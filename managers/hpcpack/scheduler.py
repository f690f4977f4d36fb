"""HPC Pack's commands. Each worker is a task, `JOB.NUMBER`, and the commands take one job or task at a time."""

import os
import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from managers.batch import BatchManager, Job, JobInfo, Scheduler
from managers.hpcpack import files
from managers.launch import Ending, ManagerError, State, Status
from managers.shell import Completed, Shell

# What job.exe prints: blocks of `Label : value` lines.

Record = Mapping[str, str]
"""One block's values by label. Labels are in lower case, without spaces. `Job Id` and `Task Id` are both `id`."""

_RUNNING = {"running", "finishing", "canceling"}
_ENDED = {"finished", "failed", "canceled"}
_CAUSES = {
    r"run ?time": Ending.TIME_LIMIT,
    r"preempt|pre-empt": Ending.PREEMPTED,
    r"unreachable|node (?:failure|became)": Ending.NODE_FAILURE,
    r"cancel": Ending.CANCELLED,
}


def records(printed: str) -> list[Record]:
    """The blocks of job.exe's output that have an id and a state."""
    found: list[dict[str, str]] = []
    for label, value in re.findall(r"^([A-Za-z][A-Za-z ]*?)[ \t]*:[ \t]*(.*)", printed, re.MULTILINE):
        key = re.sub(r"^(?:job|task)(?=id$|name$)", "", label.replace(" ", "").lower())
        if key == "id":
            found.append({})
        if found:
            found[-1].setdefault(key, value.strip())
    return [record for record in found if record.get("state")]


def job_info(job: Record) -> JobInfo:
    return JobInfo(job["id"], _status("job", job), job.get("name", ""))


def task_info(id: str, job: Record, task: Record | None) -> JobInfo:
    """A task's entry. One that never ran keeps its state when its job ends, so the job's state counts too."""
    whole = _status("job", job)
    if task is None:
        return JobInfo(id, Status(State.QUEUED, whole.reason) if whole.state is State.RUNNING else whole)
    status, code = _status("task", task), task.get("exitcode", "")
    if status.state is not State.ENDED and whole.state is not State.RUNNING:
        status = whole
    elif status.ending in (Ending.EXITED, Ending.CANCELLED) and whole.ending not in (None, Ending.EXITED):
        status = whole  # it was stopped with its job, which knows why
    exit_code = int(code) if status.state is State.ENDED and re.fullmatch(r"-?\d+", code) else None
    # Windows' crash codes are printed with a sign, which elsewhere would mean a signal.
    return JobInfo(id, status, job.get("name", ""), task.get("allocatednodes", ""), exit_code and exit_code % (1 << 32))


def _status(what: str, record: Record) -> Status:
    state = record["state"].lower()
    message = record.get("errormessage") or record.get("pendingreason") or ""
    reason = f"the {what} is {record['state']}" + (f" ({message})" if message else "")
    if state not in _ENDED and state != "canceling":
        return Status(State.RUNNING if state in _RUNNING else State.QUEUED, reason)
    usual = Ending.CANCELLED if state.startswith("cancel") else Ending.EXITED
    ending = next((cause for pattern, cause in _CAUSES.items() if re.search(pattern, message, re.IGNORECASE)), usual)
    return Status(State.ENDED if state in _ENDED else State.RUNNING, reason, ending)


# The scheduler

SUBMIT_TIMEOUT = 60.0
_PROMPT = re.compile(r"enter (?:the |your )?password|password[^\n]*:[ \t]*\Z|\(y/n\)", re.IGNORECASE)
_UNKNOWN_JOB = re.compile(r"job id is not valid", re.IGNORECASE)


class HPCPackScheduler(Scheduler):
    manager: BatchManager

    def __init__(self, manager: BatchManager, shell: Shell, command: Callable[..., list[str]]) -> None:
        super().__init__(manager, shell)
        self.command = command
        """Makes the command line for one of HPC Pack's programs and its arguments."""
        self.wanted: set[str] = set()
        """Tasks that must go on. A job that has none is cancelled as a whole, with one command."""

    def submit(self, job: Job) -> list[str]:
        """Submit a job from `worker_job`. Its files stay beside its logs."""
        folder, count = os.path.realpath(f"{job.log_stem}.{job.name}"), job.array or 1
        files.check_folder(folder)
        xml = files.job_xml(self.manager, job.name, count, folder, job.max_running)
        files.write_all(self.manager, folder, xml, job.body)
        parents = ",".join(sorted({id.partition(".")[0] for id in self._bare([*job.after, *job.after_any])}))
        id = self.create(os.path.join(folder, "job.xml"), *([f"/parentjobids:{parents}"] if parents else []))
        self.queue(id)
        return [self.qualified(f"{id}.{task}") for task in range(1, count + 1)]

    def create(self, job_file: str, *flags: str) -> str:
        """Returns the id of the new job, which holds nothing until it is submitted."""
        flags = (f"/jobfile:{job_file}", *self.manager.options, *flags)
        done = self._run_unattended(self.command("job", "new", *flags))
        if done.code != 0 or not (found := re.search(r"\bID:\s*(\d+)", done.stdout, re.IGNORECASE)):
            raise self.refusal(done)
        return found[1]

    def queue(self, job: str) -> None:
        done = self._run_unattended(self.command("job", "submit", f"/id:{job}"))
        if done.code != 0:
            raise self.refusal(done)

    def status(self, ids: Sequence[str]) -> dict[str, JobInfo]:
        by_job: dict[str, list[str]] = {}
        for id in self._bare(ids):
            by_job.setdefault(id.partition(".")[0], []).append(id)
        infos = [info for job, members in by_job.items() for info in self._look_at(job, members)]
        return {self.qualified(info.id): replace(info, id=self.qualified(info.id)) for info in infos}

    def cancel(self, ids: Sequence[str]) -> None:
        cancelled = set()
        for id in self._bare(ids):
            job = id.partition(".")[0]
            target = id if any(task.startswith(f"{job}.") for task in self.wanted.copy()) else job
            if target not in cancelled:
                self._cancel(self.manager.cancel_command([target]))
                cancelled.add(target)

    def _look_at(self, job: str, ids: Sequence[str]) -> list[JobInfo]:
        done = self.run(self.command("job", "view", job))
        if _UNKNOWN_JOB.search(done.stdout + done.stderr):
            gone = Status(State.ENDED, "HPC Pack no longer lists it", Ending.EXITED)
            return [JobInfo(id, gone, listed=False) for id in ids]
        whole, tasks = records(done.stdout), []
        if whole and job_info(whole[0]).status.state is not State.QUEUED:
            done = self.run(self.command("job", "listtasks", job, "/format:list"))
            tasks = records(done.stdout)
        if not whole or done.code != 0:
            return [JobInfo(id, Status(State.UNKNOWN, f"HPC Pack did not answer: {done.describe()}")) for id in ids]
        by_id = {f"{job}.{task['id'].rpartition('.')[2]}": task for task in tasks}
        return [job_info(whole[0]) if id == job else task_info(id, whole[0], by_id.get(id)) for id in ids]

    def _run_unattended(self, argv: Sequence[str]) -> Completed:
        """Run a command, and stop it if it asks a question.

        HPC Pack's job.exe asks on its console, so closing its input is not enough.
        """
        process, deadline = self.start(argv, stdin="", env={}), time.monotonic() + SUBMIT_TIMEOUT
        try:
            while (code := process.poll()) is None and time.monotonic() < deadline:
                if _PROMPT.search(printed := process.output()):
                    raise ManagerError(
                        f"HPC Pack did not accept the job: `{' '.join(argv)}` stopped to ask a question:\n"
                        f"{printed.strip()}\n{self.fix_for(printed)}"
                    )
                time.sleep(0.02)
        finally:
            process.stop()
        return Completed(tuple(argv), code, process.output(), "")

    def _not_found(self) -> ManagerError:
        looked = self.manager.bin_dir or ", ".join(["PATH", *self.manager.usual_folders])
        return ManagerError(
            f"HPC Pack's `job.exe` was not found. Looked in {looked}.\n"
            "Install HPC Pack's client utilities on this machine, or pass bin_dir= their folder."
        )
