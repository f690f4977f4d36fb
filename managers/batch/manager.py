"""`BatchManager`, the base class by which each scheduler is described."""

import contextlib
import copy
import itertools
import os
import re
import shlex
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self, TypeVar, Unpack, cast

from managers.base import ClusterManager, Options, PathLike
from managers.batch.commands import Rejected, Scheduler, retry_unconfirmed
from managers.batch.job import Identity, Job, JobInfo, Room
from managers.batch.launches import LogFolder, LogTails, ScriptLaunch, count_runs, redirect_output
from managers.batch.owned import OwnedJobs
from managers.launch import Launch, ManagerError, QueueFull, Request, Status
from managers.script import explain_exit, run_from, surely_missing, with_input, worker_script
from managers.shell import Completed, Shell, shell_for
from managers.units import Duration, parse_limit, parse_size, warning_time

_BODY_MARK = "WORKERS_SCRIPT_BODY"

T = TypeVar("T")


class BatchOptions(Options, total=False):
    memory: str | None
    max_memory: str | None
    time: Duration | None
    partition: str | None
    account: str | None
    options: str | Sequence[str] | None
    replace: bool
    warn_before: Duration | None
    via: str | None
    ssh_config: PathLike | None
    ssh_command: str | Sequence[str] | None
    prefix: str | Sequence[str] | None
    bin_dir: PathLike | None
    template: Callable[[Job, str], str] | None


class BatchManager(ClusterManager):
    """Starts workers through a batch scheduler. A subclass describes its directives, commands and their output.

    Ids that pass through a subclass are in the scheduler's own spelling; elsewhere they may end in `@cluster`.
    Takes the options of `ClusterManager`, and:

    Args:
        memory: for each worker, such as `"2G"`.
        max_memory: a map item that runs out of `memory` runs again on a worker with twice as much, up to this.
        time: the job's time limit, such as `"30m"`, `"01:30:00"` or a timedelta.
        partition: the partition or queue.
        account: the account or project to charge.
        options: more of the scheduler's own flags, one for each item.
        replace: submit successors for workers that are lost or near their time limit.
        warn_before: how long before the limit workers stop taking work. Default: a tenth of it, at most two minutes.
        via: the SSH host on which the scheduler's commands run.
        ssh_config: the ssh_config file for `via`.
        ssh_command: the ssh program to use for `via`.
        prefix: shell lines to run before each of the scheduler's commands, such as `"module swap cluster/x"`.
        bin_dir: the folder that holds those commands.
        template: a site's own script. Given the job and a word that stands for our commands, it returns the text.

    Raises:
        TypeError: an unknown option.
        ValueError: a value that cannot work.

    The driver's environment is passed on to the workers; with `via`, the login's is instead. Where the node lacks the
    driver's interpreter, one of the same minor version is taken from PATH. Where it lacks the driver's folder, workers
    start where the scheduler starts the job. The scheduler's commands are also looked for on a login shell's PATH, and
    in usual places such as /opt/slurm/bin.

    Flags in `options` are split as a shell would split them, with nothing expanded. Line breaks are refused.

    `template` is a function `(job, command)`. Its text must have `command` once, on a line of its own. `set -v` and
    `set -x` are turned off for that command, which holds the secret.

    With `replace`, a failed launch is tried again after 0.5, 1, 2 and 4 s.

    The larger workers of `max_memory` take only items that ran out of memory, and are released after five idle
    seconds. For each size there are at most as many as the group has workers. They get the same `everywhere` calls,
    and are not among `worker_ids()`. `max_memory` needs `memory`, and may be neither less than that nor more than a
    queue file allows.
    """

    option_types: type = BatchOptions
    shares_gpus = False
    system: str
    """The scheduler's name, for messages."""
    program: str
    """One of the scheduler's commands. The others are taken to be in the same folder."""
    marker: str
    """What starts a directive, such as `#SBATCH`."""
    usual_folders: Sequence[str] = ()
    """Where to look for `program` when it is not on PATH. `*` is a wildcard."""
    fixes: Mapping[str, str] = {}
    """The likely fix for each pattern in a refused submission's output."""
    away_pattern = ""
    """A pattern for what the commands print when they could not reach the scheduler at all."""
    full_pattern = ""
    """A pattern for the name of a limit on a user's queued jobs, as a refusal gives it."""
    pair_unit = 1
    """The seconds in the last field of a time such as `10:30`."""
    listing_delay = 0.0
    """How long a new job may be missing from the scheduler's list."""
    public_scripts = False
    """Whether others can read a job's script. The secret, `env` and `setup` then go in `Job.private` instead."""
    writes_private = False
    """Whether `send` leaves a file at `Job.private_path`, to be removed when the workers go."""

    def __init__(self, n: int | None = None, **options: Unpack[BatchOptions]) -> None:
        super().__init__(n, **cast(Options, options))
        memory, bin_dir, ssh_config = options.get("memory"), options.get("bin_dir"), options.get("ssh_config")
        self.memory = None if memory is None else parse_size("memory", memory)
        if (most := options.get("max_memory")) is not None:
            self.max_memory = parse_size("max_memory", most)
            if self.memory is None:
                raise ValueError("max_memory is how far memory may grow, so pass memory= too.")
            if self.max_memory < self.memory:
                raise ValueError(f"max_memory ({most}) cannot be less than memory ({memory})")
        self.time, self.warn_before = parse_limit(
            options.get("time"), options.get("warn_before"), pair_unit=self.pair_unit
        )
        self.partition = one_line("partition", options.get("partition"))
        self.account = one_line("account", options.get("account"))
        self.options = tuple(filter(None, (one_line("options", item) for item in _items(options.get("options")))))
        self.replace = bool(options.get("replace"))
        self.via = one_line("via", options.get("via"))
        self.ssh_config = None if ssh_config is None else os.fspath(ssh_config)
        self.ssh_command = options.get("ssh_command")
        self.prefix = _items(options.get("prefix"))
        self.bin_dir = None if bin_dir is None else os.fspath(bin_dir)
        self.template = options.get("template")

    def __copy__(self) -> Self:
        """Copy the manager and its queue's template, since that template reads its own manager's resources."""
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        if getattr(self.template, "manager", None) is self:
            other.template = copy.copy(self.template)
            vars(other.template)["manager"] = other
        return other

    def connect(self) -> Scheduler:
        """Reach the scheduler's commands. Close the result, or use it in `with`.

        Raises:
            ManagerError: the login failed, `prefix` failed, or the commands were not found.
        """
        return self._connect(shell_for(self))

    def connect_for(self, request: Request) -> Scheduler:
        """Like `connect`, with a login that holds on for the request's lease."""
        if self.via is None:
            return self.connect()
        return self._connect(shell_for(self, lease=request.lease, notify=request.notify, is_wanted=request.is_wanted))

    def _connect(self, shell: Shell) -> Scheduler:
        try:
            scheduler = Scheduler(self, shell)
            self.recognize(scheduler)
            return scheduler
        except BaseException:
            shell.close()
            raise

    def launch(self, request: Request) -> Sequence[Launch]:
        try:
            return self.persistently(request, self._launch_script)
        except Rejected as refusal:
            job = self.worker_job(request, "", "")
            with self.connect_for(request) as scheduler:
                room = self.room(scheduler, job) if job.array else None
            if room is None:
                raise
            if not room.per_array:
                text = f"{refusal}\nThere is room for {room.most} more jobs, and each of these workers needs one."
                raise QueueFull(text, room.limit, room.most) from None
        return self._launch_in_parts(request, job.array or 1, room.most)

    def persistently(self, request: Request, submit: Callable[[Request], T]) -> T:
        """Submit, and submit again if there is no answer. Should the first try's job appear, it is cancelled."""

        def attempt(earlier: int) -> T:
            named = replace(request, name=f"{request.name}-try{earlier + 1}") if earlier else request
            return self.in_a_form_accepted(lambda: submit(named))

        return retry_unconfirmed(attempt)

    def refuse_missing_folder(self, scheduler: Scheduler) -> None:
        """Raises ManagerError if no node can have `cwd`, so that this does not show only after hours in the queue."""
        if self.cwd and scheduler.shell.run(["sh", "-c", surely_missing(self.cwd)]).code == 0:
            raise ManagerError(
                f"The working folder {self.cwd} does not exist{scheduler.place}. Create it, or correct cwd=."
            )

    def _launch_in_parts(self, request: Request, count: int, most: int) -> Sequence[Launch]:
        launches: list[Launch] = []
        try:
            for first in range(0, count, most):
                part = replace(request, name=f"{request.name}-{first}", count=min(most, count - first))
                launches += self.persistently(part, partial(self._launch_script, as_array=most > 1))
        except BaseException as error:
            for launch in launches:
                launch.cancel()
            if isinstance(error, QueueFull):
                error.room = len(launches)
            raise
        return launches

    def _launch_script(self, request: Request, *, as_array: bool = True) -> Sequence[Launch]:
        jobs = OwnedJobs(scheduler := self.connect_for(request), request.name)
        with jobs.submitting():
            self.refuse_missing_folder(scheduler)
            logs = LogFolder(scheduler.shell, request)
            jobs.held.callback(logs.close)
            job = self._warned_job(request, scheduler.shell.address(request), logs.stem)
            job = job if as_array else replace(job, array=None)
            if job.private or self.writes_private:
                _remove_in_the_end(jobs, job.private_path)
            ids = scheduler.submit(job)
            jobs.watch(ids)
            command, tails = shlex.join(self.submit_command(job)) + scheduler.place, LogTails(logs)
            return [ScriptLaunch(jobs, id, command, job, index, tails) for index, id in enumerate(ids)]

    def rejoin(self, request: Request, memos: Sequence[Any]) -> Sequence[Launch]:
        launches: list[Launch] = []
        for name, alike in itertools.groupby(memos, lambda memo: memo[0]):
            jobs = OwnedJobs(scheduler := self.connect_for(request), name)
            jobs.guard(self.cancel_named_command(name))
            logs = LogFolder(scheduler.shell, replace(request, name=name))
            jobs.held.callback(logs.close)
            job, tails = Job(name, "", logs.stem, append=False), LogTails(logs)
            _remove_in_the_end(jobs, job.private_path)
            for _, id, command, tasks, index in alike:
                jobs.watch([id])
                launches.append(ScriptLaunch(jobs, id, command, replace(job, tasks=tasks), index, tails))
        return launches

    def script(self) -> str:
        """What would be submitted, with stand-ins for the driver's address and the secret. Runs nothing."""
        job = self._warned_job(self.sample_request(), "DRIVER_ADDRESS", "LOG_FOLDER/workers-NAME")
        return self.compose(job, self.time, "")

    @staticmethod
    def sample_request() -> Request:
        return Request("workers-NAME", ("WORKER_ARGUMENTS",), "SECRET", listen=str, accept=lambda _: None)

    # What every scheduler describes.

    @abstractmethod
    def directives(self, job: Job) -> list[str]:
        """The job's flags, without `marker`. Its own output goes to /dev/null: the script opens the log by itself."""

    @abstractmethod
    def identity(self, job: Job) -> Identity: ...

    @abstractmethod
    def submit_command(self, job: Job) -> list[str]:
        """The command that submits the job. It gets the script on its standard input."""

    @abstractmethod
    def status_command(self, ids: Sequence[str]) -> list[str]:
        """The command that lists at least these jobs; given none, all of the user's."""

    @abstractmethod
    def cancel_command(self, ids: Sequence[str]) -> list[str]: ...

    @abstractmethod
    def cancel_named_command(self, name: str) -> list[str]:
        """The command that cancels jobs by name. It also runs after the driver's death, so it must work alone."""

    @abstractmethod
    def parse_submission(self, done: Completed, job: Job) -> list[str]:
        """The id of each element, in order; none if the output names no job."""

    @abstractmethod
    def parse_status(self, done: Completed) -> Iterable[JobInfo] | None:
        """One entry for each job or element. None if the scheduler gave no answer, which is not an empty list."""

    # What a scheduler or a site may change.

    def recognize(self, scheduler: Scheduler) -> None:
        """Called on each connection, to tell variants of a scheduler apart. May raise ManagerError."""

    def look_closer(self, scheduler: Scheduler, jobs: Sequence[JobInfo]) -> Iterable[JobInfo]:
        """Better entries for some of these jobs, where a second command knows why one waits or how it ended."""
        return ()

    def open_log(self, job: Job) -> str:
        """Shell lines that send the script's output to its log."""
        return redirect_output(job)

    def requeue_command(self) -> list[str] | None:
        """The command that requeues a job from its node, given its id without `@cluster`. None if there is none."""
        return None

    def warning_command(self) -> list[str] | None:
        """A command that a job's script runs beside its work, where the scheduler warns the script late or never.

        It prints the name of each warning signal, such as SIGTERM, and ends when its input does.
        """
        return None

    def room(self, scheduler: Scheduler, job: Job) -> Room | None:
        """How many elements the site would take, if it would refuse this array for its size."""
        return None

    def in_a_form_accepted(self, submit: Callable[[], T]) -> T:
        """Call `submit`. A scheduler whose requests can be worded in several ways may call it again after a refusal."""
        return submit()

    def explain_refusal(self, scheduler: Scheduler, done: Completed) -> str:
        """What a closer look shows of why a submission was refused."""
        return ""

    def cancel_failed(self, done: Completed) -> bool:
        """Whether cancelling must be tried again. Most schedulers exit with an error for a job that is merely gone."""
        return done.code is None

    def command_environment(self, inherited: Mapping[str, str]) -> dict[str, str | None]:
        """Variables to set for the scheduler's commands, or with None to remove."""
        return {}

    def cluster_name(self, scheduler: Scheduler) -> str:
        """What tells this manager's job ids from another cluster's; empty for the default cluster."""
        return re.sub(r"[^\w./-]", "_", "".join(" ".join(self.prefix).split()[-1:]))

    def time_limit(self, scheduler: Scheduler) -> float | None:
        """The seconds that a job will get, if known."""
        return self.time

    def send(self, scheduler: Scheduler, job: Job, script: str) -> Completed:
        """Hand the script to the scheduler."""
        return scheduler.run(self.submit_command(job), stdin=script)

    def read_on_node(self, scheduler: Scheduler, info: JobInfo, command: str) -> str | None:
        """What a shell command prints on a running job's node. None if there is no way to run it."""
        return None

    def interpret(self, scheduler: Scheduler, info: JobInfo, before: JobInfo, output: Callable[[], str]) -> Status:
        """The status of a job of workers, given the previous look at it and a way to read its log. Called often."""
        return info.status

    def explain_exit(self, code: int) -> tuple[str, str]:
        """What the exit code of a job of workers means, and the likely fix."""
        return explain_exit(self, code)

    def worker_job(self, request: Request, address: str, log_stem: str) -> Job:
        """The job that starts the workers: an array with a worker in each element."""
        count = request.count or self.n or 1
        job = Job(request.name, "", log_stem, array=count if count > 1 else None, append=False)
        # With a slot, the worker of a requeued job gets its place back even before the requeue has been noticed.
        script = worker_script(
            self, [*request.args, address], env={"WORKERS_SLOT": "0"}, secret=request.secret, remote=bool(self.via)
        )
        if self.public_scripts:
            return replace(job, body=run_from(job.private_path), private=f"{script}\n")
        return replace(job, body=script)

    def worker_environment(self) -> dict[str, str]:
        # The scheduler does the killing. A job that ended by itself after a warning would not be requeued.
        granted = {"WORKERS_GRACE": "inf", "WORKERS_CPUS": "1"}
        return granted | ({"WORKERS_MEMORY": str(self.memory)} if self.memory else {}) | super().worker_environment()

    def compose(self, job: Job, time_limit: float | None, cluster: str) -> str:
        """The whole script. Our directives follow a template's, and its commands already print to our log."""
        site = (
            self.template(job, _BODY_MARK).lstrip("\ufeff \t\r\n").replace("\r\n", "\n")
            if self.template
            else _BODY_MARK
        )
        header, rest = split_header(site)
        if site.count(_BODY_MARK) != 1 or _BODY_MARK not in rest:
            raise ValueError("the template must contain the command exactly once, and not in a comment")
        before, _, after = rest.partition(_BODY_MARK)
        if re.search(r"\bset\s.*(-\w*v|verbose)", before):
            # `set -v` prints a whole `if` before any of it runs. In one block, all is read before `set -v` runs.
            before, after = f"{{\n{before}", f"{after}\n}}\n"
        lines = [
            *([] if site.startswith("#!") else ["#!/bin/bash"]),
            *header.splitlines(),
            *(f"{self.marker} {directive}" for directive in self.directives(job)),
            "set +v",
            self.preamble(job, time_limit, cluster),
            self._shielded(self.open_log(job)),
            # Tracing would print the secret. The last line break keeps what follows off a here-document's last line.
            f"{before}set +xv\n{self._shielded(job.body)}\n{after}",
        ]
        return "\n".join(lines)

    def preamble(self, job: Job, time_limit: float | None, cluster: str) -> str:
        """Shell lines that set the variables which `Job` promises."""
        who = self.identity(job)
        suffix = shlex.quote(f"@{cluster}") if cluster else ""
        identity = f'WORKERS_JOB="{who.id}"{suffix} WORKERS_ARRAY_INDEX="{who.index}"'
        identity += f'\nWORKERS_RESTARTS="{who.restarts or count_runs(job)}"; export WORKERS_RESTARTS'
        if time_limit is None:
            return f"export {identity}\nunset WORKERS_DEADLINE WORKERS_WARN_BEFORE"
        warning = warning_time(time_limit, self.warn_before)
        deadline = f'WORKERS_DEADLINE="$(($(date +%s) + {round(time_limit)}))" WORKERS_WARN_BEFORE={warning:g}'
        return f"export {identity}\nexport {deadline}"

    def _warned_job(self, request: Request, address: str, log_stem: str) -> Job:
        """The workers' job, with `warning_command` passing warning signals on to a lone worker.

        Such a worker takes the script's place, and the script would not hear them.
        """
        job = self.worker_job(request, address, log_stem)
        if job.tasks > 1 or (command := self.warning_command()) is None:
            return job
        # In the background of a subshell, so that these are not the worker's children.
        relay = f"while kill -0 $$ 2>/dev/null; do sleep 1; done | {shlex.join(command)}"
        relay += ' | while read _w_name; do kill -s "${_w_name#SIG}" $$; done'
        start = f"! command -v {shlex.quote(command[0])} >/dev/null || ({{ {relay}; }} </dev/null &)"
        return replace(job, body=f"{start}\n{job.body}")

    def _shielded(self, body: str) -> str:
        """The shell lines, in a form in which none looks like a directive.

        Some schedulers take a line for a directive wherever it stands, even inside a quoted value.
        """
        if self.marker == "#" or not re.search(rf"^\s*{re.escape(self.marker)}", body, re.MULTILINE):
            return body
        indented = "\n".join(f"|{line}" for line in body.split("\n"))
        return f'_w_body() {{ {with_input("cut -b 2-", indented)}\n}}\neval "$(_w_body)"'


def split_header(script: str) -> tuple[str, str]:
    """The comments and blank lines at the top, among which schedulers look for directives, and the rest."""
    rest = re.sub(r"\A(?:[ \t]*(?:#.*)?\n)*", "", script)
    return script.removesuffix(rest), rest


def one_line(name: str, value: str | None) -> str | None:
    """Text that is safe in a directive, where a line break would start a command."""
    if value is None:
        return None
    if not isinstance(value, str):
        raise TypeError(f"{name} must be text, not {value!r}")
    if re.search(r"[\0\r\n]", value.strip()):
        raise ValueError(f"{name} cannot hold a line break or NUL: {value!r}")
    return value.strip() or None


def _remove_in_the_end(jobs: OwnedJobs, path: str) -> None:
    jobs.guard(remove := ["rm", "-f", path])
    jobs.held.callback(_run_quietly, jobs.scheduler.shell, remove)


def _run_quietly(shell: Shell, argv: Sequence[str]) -> None:
    with contextlib.suppress(ManagerError):  # if the login is lost, the guard runs the command
        shell.run(argv)


def _items(value: str | Sequence[str] | None) -> tuple[str, ...]:
    if isinstance(value, Mapping):
        raise TypeError(f"expected text or a list of texts, such as ['--name=value'], not {value!r}")
    return (value,) if isinstance(value, str) else tuple(value or ())
