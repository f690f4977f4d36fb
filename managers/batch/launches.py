"""Workers as jobs: one `Launch` for each job or array element."""

import contextlib
import os
import secrets
import socket
import threading
import time
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from shlex import quote

from managers.batch.job import Job, JobInfo
from managers.batch.owned import OwnedJobs, Polled
from managers.launch import Ending, Launch, ManagerError, Request, State, Status
from managers.shell import Shell, cache_folder

# Where jobs print, and how that is read back through a shell.

TAIL_BYTES = 1 << 17
"""How much of a log's end is read: enough for several hundred workers of one job to announce themselves."""
_NODE_FOLDER = "/tmp/hpc-workers-$(id -u)"


def redirect_output(job: Job) -> str:
    """Shell lines that open the job's log.

    A scheduler that cannot open a log kills the job without a word, so the script does it, and has a way out.
    Nobody else sees the logs that are left on the node that way, so the script also removes those a month old.
    """
    return f"""\
_w_log={quote(job.log_stem)}.$WORKERS_ARRAY_INDEX.log
if ! (: >>"$_w_log") 2>/dev/null; then
    _w_log={_NODE_FOLDER}; mkdir -m 700 "$_w_log" 2>/dev/null
    find "$_w_log" -maxdepth 1 -name '*.log' -user "$(id -u)" -mtime +30 -delete 2>/dev/null
    [ -O "$_w_log" -a ! -L "$_w_log" ] && _w_log=$_w_log/{job.name}.$WORKERS_ARRAY_INDEX.log || _w_log=/dev/null
fi
{"" if job.append else ': >"$_w_log"; '}exec >>"$_w_log" 2>&1"""


def count_runs(job: Job) -> str:
    """A shell expression for how often this job has run before."""
    runs = f'{quote(job.log_stem)}."$WORKERS_JOB".runs'
    return f"$({{ echo >>{runs} && expr $(wc -l <{runs}) - 1; }} 2>/dev/null | grep . || echo 0)" if job.append else "0"


def node_log(job: Job, index: int) -> str:
    """Where the log is on a node that could not write the proper one, as a shell word."""
    return f"{_NODE_FOLDER}/{job.name}.{index}.log"


def tail_on_node(job: Job, index: int) -> str:
    """A command that prints the end of the log on the job's node, wherever it is."""
    return f"cat {quote(job.log_path(index))} {node_log(job, index)} 2>/dev/null | tail -c {TAIL_BYTES}"


class LogFolder:
    """The logs of one request for workers: in the user's `log_dir`, or in a folder that goes when the workers do.

    Methods raise ManagerError when the machine cannot be reached.
    """

    def __init__(self, shell: Shell, request: Request) -> None:
        self._shell = shell
        self._release_guard = None
        if request.log_dir and shell.host is None:
            self.folder = os.path.abspath(request.log_dir)
        else:
            self.folder = f"{cache_folder(shell)}/logs/{request.name}"
            self._release_guard = shell.guard(["rm", "-rf", self.folder])
        self.stem = f"{self.folder}/{request.name}"
        shell.run(["mkdir", "-p", "-m", "700", self.folder])

    def read(self, paths: Sequence[str]) -> dict[str, str]:
        """The end of each file that exists, all with one command."""
        mark = secrets.token_hex(8)
        show = [
            f"[ -r {quote(path)} ] && printf {mark}{number}: && tail -c {TAIL_BYTES} {quote(path)}"
            for number, path in enumerate(paths)
        ]
        done = self._shell.run(["sh"], stdin="\n".join([*show, ""]))
        parts = (part.partition(":") for part in done.stdout.split(mark)[1:])
        return {paths[int(number)]: text for number, _, text in parts}

    def close(self) -> None:
        if self._release_guard:
            try:
                self._shell.run(["rm", "-rf", self.folder])
            except ManagerError:
                return  # the guard does it on the far side
            self._release_guard()


# The launches

LONGEST_LOG_PAUSE = 5.0
LONGEST_NODE_PAUSE = 20.0
NODE_LOG_DELAY = 1.0
"""How long a running job's log may be missing before we look for it on the node."""
_node_visits = threading.Semaphore(8)


class JobLaunch(Launch):
    """A launch whose status comes from the scheduler. A subclass says where its output is."""

    def __init__(self, jobs: OwnedJobs, job_id: str, count: int, command: str) -> None:
        self.job_id, self.count, self.command = job_id, count, command
        self._jobs = jobs
        self._scheduler = jobs.scheduler
        self._manager = jobs.scheduler.manager
        self._lock = threading.RLock()
        self._listed_by = time.monotonic() + self._manager.listing_delay
        self._info = JobInfo(job_id, Status(State.QUEUED, "submitted"), listed=False)
        """The last definite answer, with its status as interpreted."""
        self._final: Status | None = None
        self._stage: tuple[State, Ending | None, int] = (State.QUEUED, None, 0)

    def status(self) -> Status:
        info = None if self._final else self._jobs.info(self.job_id)
        with self._lock:
            if self._final:
                return self._final
            if info is None or not (info.listed or self._info.listed or time.monotonic() > self._listed_by):
                return self._info.status
            if info.status.state is State.UNKNOWN:
                return info.status
            before, self._info = self._info, replace(info, node=info.node or self._info.node)
            if (stage := (info.status.state, info.status.ending, info.restarts)) != self._stage:
                self._stage = stage
                self._stage_changed()
            status = info.status
            with contextlib.suppress(ManagerError):
                status = self._manager.interpret(self._scheduler, self._info, before, self.output)
            self._info = replace(self._info, status=status)
            # For workers there is no point in waiting for an epilogue, or for a job that will never run.
            if status.state is State.ENDED or status.ending in (Ending.NEVER_STARTS, Ending.EXITED):
                self._final = self._conclude(status, before.status.ending if not info.listed else None)
            return self._final or status

    def cancel(self) -> None:
        self._mark_cancelled()
        self._jobs.release(self.job_id, cancel=self._stage[0] is not State.ENDED)

    def expect_change(self) -> None:
        self._jobs.expect_change()

    def is_cut_off(self) -> bool:
        return self._scheduler.shell.is_cut_off()

    def dial(self, host: str, port: int, timeout: float) -> socket.socket:
        return self._scheduler.shell.dial(host, port, timeout)

    def _mark_cancelled(self) -> None:
        self._final = self._final or Status(State.ENDED, "cancelled by the driver", Ending.CANCELLED)

    def _conclude(self, status: Status, earlier: Ending | None) -> Status:
        info, reason, fix = self._info, status.reason, status.fix
        if info.exit_code is not None and status.ending is Ending.EXITED:
            meaning, advice = self._manager.explain_exit(info.exit_code)
            reason, fix = f"{reason}, {meaning}", fix or advice
        if info.node:
            reason += f" (on {info.node})"
        return Status(State.ENDED, reason, earlier or status.ending or Ending.EXITED, fix)

    @abstractmethod
    def _stage_changed(self) -> None:
        """Called when the job has started, is being stopped, has ended or was requeued."""


class LogTails:
    """Reads the logs that anyone has lately asked for, all with one command."""

    def __init__(self, logs: LogFolder) -> None:
        self._logs = logs
        self._wanted_at: dict[str, float] = {}
        self.texts = Polled[dict[str, str | None]](self._read, {}, longest_pause=LONGEST_LOG_PAUSE)
        """The end of each log, by path. None for a file that is not there."""

    def get(self, path: str, newer_than: float) -> dict[str, str | None]:
        """The latest reading, which includes `path` if `newer_than` is given and the machine answers in time."""
        now = self._wanted_at[path] = time.monotonic()
        texts = self.texts.get(newer_than)
        if path not in texts:
            self.texts.hurry()
            return self.texts.get(now) if newer_than else texts
        return texts

    def _read(self) -> dict[str, str | None]:
        lately = time.monotonic() - 2 * LONGEST_LOG_PAUSE
        paths = [path for path, wanted_at in self._wanted_at.copy().items() if wanted_at > lately]
        try:
            return {**dict.fromkeys(paths), **self._logs.read(paths)}
        except ManagerError:
            return {}


class ScriptLaunch(JobLaunch):
    def __init__(self, jobs: OwnedJobs, job_id: str, command: str, job: Job, index: int, tails: LogTails) -> None:
        super().__init__(jobs, job_id, job.tasks, command)
        self._job, self._index, self._tails = job, index, tails
        if self._scheduler.shell.host is None:  # behind SSH, the relay cancels it when its login ends
            self.memo = job.name, job_id, command, job.tasks, index
        self._path = job.log_path(index)
        self._stage_began = time.monotonic()
        self._text: str | None = None
        self._node_text = Polled[str | None](self._read_on_node, None, longest_pause=LONGEST_NODE_PAUSE, patience=0)

    def output(self) -> str:
        if self._final is None and self._info.status.state is not State.QUEUED:
            self._read_log(self._stage_began if self._info.status.ending else 0)
        return self._text or ""

    def _stage_changed(self) -> None:
        self._stage_began = time.monotonic()
        self._tails.texts.hurry()
        self._node_text.hurry()
        if self._info.status.state is State.QUEUED:
            self._text = None  # the next run starts its log afresh

    def _read_log(self, newer_than: float) -> None:
        texts = self._tails.get(self._path, newer_than)
        text = texts.get(self._path)
        running = self._info.status.state is State.RUNNING and not self._info.status.ending
        if self._path in texts and text is None and running and time.monotonic() > self._stage_began + NODE_LOG_DELAY:
            text = self._node_text.get()
        if text is not None:
            self._text = text

    def _read_on_node(self) -> str | None:
        with _node_visits, contextlib.suppress(ManagerError):
            return self._manager.read_on_node(self._scheduler, self._info, tail_on_node(self._job, self._index))
        return None

    def _conclude(self, status: Status, earlier: Ending | None) -> Status:
        status = super()._conclude(status, earlier)
        if status.ending in (Ending.NEVER_STARTS, Ending.LOGIN_LOST):
            return status
        self._read_log(self._stage_began)
        if self._text is None and self._info.node:
            where = f"{self._path} or {node_log(self._job, self._index)}"
            note = f"Its output is not visible here; if it printed any, that stayed on {self._info.node}, in {where}"
            return replace(status, reason=f"{status.reason}. {note}")
        return status
