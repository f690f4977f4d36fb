"""A scheduler's commands, run where they are. Knows jobs, and nothing of workers."""

import contextlib
import os
import re
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from shlex import quote
from typing import Protocol, Self, TypeVar

from managers.batch.job import Job, JobInfo
from managers.launch import Ending, ManagerError, QueueFull, State, Status
from managers.script import checked_lines, enter_folder, quote_path, script_command
from managers.shell import Completed, Process, Shell, write_private

IDS_PER_COMMAND = 500
AWAY_PATIENCE = 30.0
"""The seconds for which a submission is tried again while the scheduler is away."""
SUBMISSION_TRIES = 3
"""How often a submission is tried in all, if it gets no answer and leaves no job."""
_LOOKS_FOR_A_LATE_JOB = (0.0, 1.0, 3.0)
_FOUND = "found: "
_ANSWER_LOST = r"(?i)(send|receive|communication) failure|zero bytes|connection reset|end of file"

T = TypeVar("T")


class SchedulerAway(ManagerError):
    """The request did not reach the scheduler, so it can safely be made again."""


class Rejected(ManagerError):
    """The scheduler has answered no, so there is no such job."""


class TooManyJobs(Rejected, QueueFull):
    pass


class Unconfirmed(ManagerError):
    """A submission got no answer. The job may exist all the same, or may yet appear."""


def numeric_order(id: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", id)]


def retry_while_away(attempt: Callable[[], T]) -> T:
    deadline = time.monotonic() + AWAY_PATIENCE
    while True:
        try:
            return attempt()
        except SchedulerAway:
            if time.monotonic() > deadline:
                raise
            time.sleep(2)


def retry_unconfirmed(attempt: Callable[[int], T]) -> T:
    """Call `attempt` again when a submission gets no answer.

    It takes the number of earlier tries. It must use a new name, and see that a late job does no harm.
    """
    for number in range(SUBMISSION_TRIES - 1):
        with contextlib.suppress(Unconfirmed):
            return attempt(number)
    return attempt(SUBMISSION_TRIES - 1)


class Description(Protocol):
    """The part of `BatchManager` that a connected scheduler and its jobs use. Each member is documented there."""

    system: str
    program: str
    usual_folders: Sequence[str]
    fixes: Mapping[str, str]
    away_pattern: str
    full_pattern: str
    listing_delay: float
    prefix: tuple[str, ...]
    bin_dir: str | None

    def command_environment(self, inherited: Mapping[str, str]) -> dict[str, str | None]: ...
    def cluster_name(self, scheduler: "Scheduler") -> str: ...
    def time_limit(self, scheduler: "Scheduler") -> float | None: ...
    def compose(self, job: Job, time_limit: float | None, cluster: str) -> str: ...
    def send(self, scheduler: "Scheduler", job: Job, script: str) -> Completed: ...
    def parse_submission(self, done: Completed, job: Job) -> list[str]: ...
    def explain_refusal(self, scheduler: "Scheduler", done: Completed) -> str: ...
    def status_command(self, ids: Sequence[str]) -> list[str]: ...
    def parse_status(self, done: Completed) -> Iterable[JobInfo] | None: ...
    def look_closer(self, scheduler: "Scheduler", jobs: Sequence[JobInfo]) -> Iterable[JobInfo]: ...
    def cancel_command(self, ids: Sequence[str]) -> list[str]: ...
    def cancel_named_command(self, name: str) -> list[str]: ...
    def cancel_failed(self, done: Completed) -> bool: ...
    def requeue_command(self) -> list[str] | None: ...
    def warning_command(self) -> list[str] | None: ...
    def read_on_node(self, scheduler: "Scheduler", info: JobInfo, command: str) -> str | None: ...
    def explain_exit(self, code: int) -> tuple[str, str]: ...
    def interpret(
        self, scheduler: "Scheduler", info: JobInfo, before: JobInfo, output: Callable[[], str]
    ) -> Status: ...


class Scheduler:
    """One cluster's queue. Get it from `BatchManager.connect()`. Safe to use from many threads.

    Every method raises ManagerError when the login to `via` is lost.
    """

    def __init__(self, manager: Description, shell: Shell) -> None:
        self.manager, self.shell = manager, shell
        inherited = shell.environment()
        self._env = manager.command_environment(inherited)
        self._enter = "" if shell.host else enter_folder(None)
        self._windows = sys.platform == "win32" and shell.host is None
        self.bin_dir = self._locate_on_windows() if self._windows else self._locate()
        """The folder in which the commands were found."""
        path, separator = inherited.get("PATH", ""), os.pathsep if self._windows else ":"
        # Jobs inherit this PATH, so a folder that was only guessed must not come before the user's own.
        if manager.bin_dir:
            self._env["PATH"] = separator.join([self.bin_dir, path])
        elif self.bin_dir not in path.split(separator) and not manager.prefix:
            self._env["PATH"] = separator.join([path, self.bin_dir])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.shell.close()

    @cached_property
    def cluster(self) -> str:
        """What follows `@` in job ids; empty for the default cluster."""
        return self.manager.cluster_name(self)

    @cached_property
    def environment(self) -> Mapping[str, str]:
        """The environment variables that the scheduler's commands get."""
        if self.manager.prefix:
            return dict(entry.partition("=")[::2] for entry in self.run(["env", "-0"]).stdout.split("\0"))
        return {name: value for name, value in {**self.shell.environment(), **self._env}.items() if value is not None}

    @property
    def place(self) -> str:
        """Words for messages that say where the commands run, when that is not simply here."""
        after = f" after `{'; '.join(self.manager.prefix)}`" if self.manager.prefix else ""
        return (f" on {self.shell.host}" if self.shell.host else "") + after

    def submit(self, job: Job) -> list[str]:
        """Queue a job, and return the id of each element. Nothing cancels it when this process ends.

        Raises:
            ManagerError: it was refused.
            Unconfirmed: there was no answer, and no job of its name has appeared so far.
        """
        job = replace(job, after=self._bare(job.after), after_any=self._bare(job.after_any))
        try:
            return retry_while_away(lambda: self._submit(job))
        except Unconfirmed:
            if ids := self._accepted_after_all(job):
                return ids
            raise

    def _accepted_after_all(self, job: Job) -> list[str]:
        give_up, pauses = time.monotonic() + AWAY_PATIENCE, list(_LOOKS_FOR_A_LATE_JOB)
        while pauses and time.monotonic() < give_up:
            time.sleep(pauses[0])
            if (listed := self._list(())[1]) is None:
                pauses[0] = max(pauses[0], 1.0)
                continue
            # A refused request can leave a record too, of a job that never had a node.
            ids = {
                one.id for one in listed if one.name == job.name and (one.status.state is not State.ENDED or one.node)
            }
            if len(ids) == (job.array or 1):
                return sorted(ids, key=numeric_order)
            del pauses[0]
        return []

    def _submit(self, job: Job) -> list[str]:
        if job.private is not None:
            write_private(self.shell, job.private_path, job.private)
        done = self.manager.send(self, job, self.manager.compose(job, self.manager.time_limit(self), self.cluster))
        ids = self.manager.parse_submission(done, job) if done.code == 0 else []
        if not ids:
            raise self.refusal(done)
        return [self.qualified(id) for id in ids]

    def refusal(self, done: Completed) -> ManagerError:
        """The error for a submission that gave no job."""
        text = f"{self.manager.system} did not accept the job{self.place}: {done.describe()}"
        printed, away = done.stdout + done.stderr, self.manager.away_pattern
        if done.code is None or done.code < 0 or "timed out" in printed:
            kind: type[ManagerError] = Unconfirmed
        elif away and re.search(away, printed):
            kind = SchedulerAway
        elif re.search(_ANSWER_LOST, printed):
            kind = Unconfirmed
        elif self.manager.full_pattern and (limit := re.search(self.manager.full_pattern, printed)):
            return TooManyJobs(f"{text}\n{self.fix_for(printed)}".strip(), limit[0])
        elif done.code:
            kind, text = Rejected, f"{text}\n{self.manager.explain_refusal(self, done)}".strip()
        else:
            kind = ManagerError  # after a success, there may be a job whose id we missed
        return kind(f"{text}\n{self.fix_for(printed)}".strip())

    def fix_for(self, printed: str) -> str:
        return next((fix for pattern, fix in self.manager.fixes.items() if re.search(pattern, printed)), "")

    def status(self, ids: Sequence[str]) -> dict[str, JobInfo]:
        """An entry for every id, from one query. If the scheduler does not answer, all are UNKNOWN."""
        if not ids:
            return {}
        done, jobs = self._list(self._bare(ids))
        if jobs is None:
            last_words = (done.stderr.strip() or done.describe()).splitlines()[-1]
            silent = Status(State.UNKNOWN, f"{self.manager.system} did not answer: {last_words}")
            return {id: JobInfo(id, silent) for id in ids}
        gone = Status(State.ENDED, f"{self.manager.system} no longer lists it", Ending.EXITED)
        listed = {info.id: info for info in jobs}
        answers = {id: listed.get(id) or JobInfo(id, gone, listed=False) for id in ids}
        bare = [replace(info, id=id) for id, info in zip(self._bare(list(answers)), answers.values(), strict=True)]
        for info in self.manager.look_closer(self, bare):
            if (id := self.qualified(info.id)) in answers:
                answers[id] = replace(info, id=id)
        return answers

    def find(self, name: str | None = None) -> list[JobInfo]:
        """The user's jobs of that name, or all of them. Finished ones count for as long as the scheduler lists them.

        Raises:
            ManagerError: the scheduler did not answer.
        """
        done, jobs = self._list(())
        if jobs is None:
            raise ManagerError(f"{self.manager.system} did not answer{self.place}: {done.describe()}")
        return [info for info in jobs if name is None or info.name == name]

    def cancel(self, ids: Sequence[str]) -> None:
        """Cancel these jobs. One that is already gone is no error. Raises ManagerError if there is no answer."""
        for start in range(0, len(ids), IDS_PER_COMMAND):
            self._cancel(self.manager.cancel_command(self._bare(ids[start : start + IDS_PER_COMMAND])))

    def cancel_named(self, name: str) -> None:
        """Like `cancel`, for the user's jobs of that name."""
        self._cancel(self.manager.cancel_named_command(name))

    def requeue_command(self) -> list[str] | None:
        """What a job runs on its node to be requeued, with `${WORKERS_JOB%@*}` added. It needs no PATH there."""
        return self._by_full_path(self.manager.requeue_command())

    def warning_command(self) -> list[str] | None:
        return self._by_full_path(self.manager.warning_command())

    def _by_full_path(self, argv: list[str] | None) -> list[str] | None:
        return argv and [f"{self.bin_dir}/{argv[0]}", *argv[1:]]

    def qualified(self, id: str) -> str:
        return f"{id}@{self.cluster}" if self.cluster else id

    def run(self, argv: Sequence[str], *, stdin: str = "", timeout: float = 60) -> Completed:
        """Run one of the scheduler's commands: after `prefix`, with its folder on PATH."""
        command, env = self._prepared(argv, {})
        return replace(self.shell.run(command, stdin=stdin, env=env, timeout=timeout), argv=tuple(argv))

    def start(self, argv: Sequence[str], *, stdin: str, env: dict[str, str]) -> Process:
        """Like `run`, but returns the process without waiting for its end."""
        command, overlay = self._prepared(argv, env)
        return self.shell.start(command, stdin=stdin, env=overlay)

    def guard(self, argv: Sequence[str]) -> Callable[[], None]:
        """Have a scheduler's command run if this process dies. Returns the function that calls it off."""
        command, env = self._prepared(argv, {})
        return self.shell.guard(command, env=env)

    def _bare(self, ids: Sequence[str]) -> tuple[str, ...]:
        suffix = f"@{self.cluster}" if self.cluster else ""
        for id in ids:
            # Equal numbers on two clusters are different jobs.
            if not id.endswith(suffix):
                raise ManagerError(f"Job {id} is not on cluster {self.cluster}")
        return tuple(id.removesuffix(suffix) for id in ids)

    def _list(self, ids: Sequence[str]) -> tuple[Completed, list[JobInfo] | None]:
        done = self.run(self.manager.status_command(ids))
        jobs = None if done.code is None else self.manager.parse_status(done)
        return done, None if jobs is None else [replace(info, id=self.qualified(info.id)) for info in jobs]

    def _cancel(self, argv: Sequence[str]) -> None:
        done = self.run(argv)
        if self.manager.cancel_failed(done):
            raise ManagerError(f"{self.manager.system} did not cancel the job{self.place}: {done.describe()}")

    def _prepared(self, argv: Sequence[str], env: dict[str, str]) -> tuple[list[str], dict[str, str | None]]:
        if not self.manager.prefix:
            return list(argv), {**self._env, **env}
        # The command may itself need WORKERS_SCRIPT, so its variables are set only once ours has been used.
        exports = "".join(f"export {name}={quote(value)}\n" for name, value in env.items())
        words = " ".join(map(quote, argv))
        command, script = script_command(f'{self._prefix()}PATH="$PATH":{quote(self.bin_dir)}\n{exports}exec {words}')
        return command, {**self._env, **script}

    def _prefix(self) -> str:
        """Shell lines that run `prefix`.

        They always start in the same folder, so that a relative path also works for the janitor, and after a chdir.
        """
        lines = checked_lines(self.manager.prefix, "prefix")
        return f"{{\n{self._enter}\n{lines}\n}} >&2\n" if lines else ""

    def _locate(self) -> str:
        program, given = self.manager.program, self.manager.bin_dir
        usual = " ".join(f"{folder}/{program}" for folder in self.manager.usual_folders)
        searches = [f"{quote_path(given)}/{program}"] if given else [f'"$(command -v {program})"', usual]
        if self.shell.host and not given:
            # sshd's PATH lacks what a profile adds.
            searches.insert(1, f'"$(bash -lc "command -v {program}" </dev/null 2>/dev/null | tail -n 1)"')
        report = f'[ -x "$file" ] && echo "{_FOUND}$(cd "${{file%/*}}" && pwd)" && exit'
        loops = "".join(f"for file in {files}; do {report}; done\n" for files in searches)
        command, script = script_command(f"{self._prefix()}{loops}exit 0")
        done = self.shell.run(command, env={**self._env, **script})
        if done.code != 0:
            raise ManagerError(f"Could not reach {self.manager.system}{self.place}:\n{done.stderr.strip()}")
        if found := re.search(f"^{_FOUND}(.+)", done.stdout, re.MULTILINE):
            return found[1]
        raise self._not_found()

    def _locate_on_windows(self) -> str:
        manager = self.manager
        if manager.prefix:
            raise ManagerError("prefix takes POSIX shell lines, which Windows cannot run")
        folders = [manager.bin_dir] if manager.bin_dir else [os.environ.get("PATH", ""), *manager.usual_folders]
        if found := shutil.which(manager.program, path=os.pathsep.join(map(os.path.expandvars, folders))):
            return os.path.dirname(os.path.abspath(found))
        raise self._not_found()

    def _not_found(self) -> ManagerError:
        manager = self.manager
        looked = manager.bin_dir or ", ".join(
            [f"PATH ({self.shell.environment().get('PATH')})", *manager.usual_folders]
        )
        return ManagerError(
            f"{manager.system}'s `{manager.program}` was not found{self.place}. Looked in {looked}.\n"
            "Pass bin_dir= its folder, prefix= a line that loads it, or via= a login node that has it."
        )
