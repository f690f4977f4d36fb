"""One allocation of one element of a job: which items remain, what becomes of one that was cut off, and requeueing.

Like a worker's supervisor it runs no user code, so it can act whatever that code is doing. It starts, watches and kills
its runners with the supervisor's parts: `RunnerProcess`, the board, `Watchdog` and `Deaths`.
"""

import contextlib
import errno
import functools
import json
import math
import os
import shlex
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent import futures
from typing import NamedTuple, Self

from workers.errors import WorkersError
from workers.jobs import layout, outcomes, processes
from workers.jobs.folder import RegistryFolder
from workers.jobs.history import Archive, Element, Facts, read_element
from workers.jobs.items import Assignment, log_size
from workers.jobs.layout import Outcome, Plan, Spec
from workers.protocol.calls import Attempts, Fault, RerunVerdict, requeued_too_often
from workers.store.records import Writer
from workers.worker import board, scratch
from workers.worker.deaths import Deaths, Exit
from workers.worker.environment import Grant
from workers.worker.system import family, process, signals
from workers.worker.watchdog import Watchdog

# How a job on a node hears that it is about to be stopped.


class WarningSignals:
    """Catches the scheduler's signals, so that none of them ends this process."""

    def __init__(self, note: Callable[[Facts], None]) -> None:
        self._note = note
        self._heard: list[int] = []
        self._noted = False
        self._listener: subprocess.Popen[bytes] | None = None
        self._listening = False

    def __enter__(self) -> Self:
        for number in (*signals.WARNINGS, signal.SIGINT):
            signal.signal(number, self.hear)
        return self

    def __exit__(self, *_: object) -> None:
        if self._listener is not None and self._listener.stdin is not None:
            self._listener.stdin.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._listener.wait(2)
            self._listener.kill()

    def hear(self, number: int, _: object = None) -> None:
        number = signal.SIGTERM if number == signal.SIGINT else number  # LSF begins with SIGINT
        if number not in self._heard:
            self._heard.append(number)

    @property
    def signal(self) -> int | None:
        """The latest signal. Reading this also records the first one, since a signal handler cannot safely write."""
        if self._heard and not self._noted:
            self._noted = True
            self._note({"signal": signal.Signals(self._heard[0]).name})
        return self._heard[-1] if self._heard else None

    @property
    def may_be_cancellation(self) -> bool:
        """Whether a signal that came may mean that the job was cancelled.

        SIGUSR1 only ever warns of a limit. Grid Engine announces a deletion with SIGUSR2.
        """
        return any(signal.Signals(number).name != "SIGUSR1" for number in self._heard)

    def listen(self, command: list[str]) -> None:
        """Start the manager's `warning_command`, once. The job does without it where it cannot run."""
        if not self._listening:
            self._listening = True
            with contextlib.suppress(OSError):
                pipe = subprocess.PIPE
                self._listener = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
                threading.Thread(target=self._read, daemon=True).start()

    def _read(self) -> None:
        assert self._listener is not None and self._listener.stdout is not None
        for line in self._listener.stdout:
            if (name := line.decode(errors="replace").strip()) in signal.Signals.__members__:
                self.hear(signal.Signals[name])


# The element

_TICK = 0.1
_CANCEL_GRACE = 2.0
_LAST_MOMENT = 10.0
"""At most this long before the time limit, a call that is still running is stopped so that the job can go on."""
_KILL_WAIT = 900.0
"""How long to wait for a scheduler to kill a job that it has warned."""
_NOT_TWICE = (
    "It was stopped before it had saved a checkpoint, and a call is not started twice unasked. "
    "`resubmit` runs it again."
)


class _Usage(NamedTuple):
    """The time and memory used by an item that its runner could not record."""

    seconds: float
    peak_memory: int | None


_NO_USAGE = _Usage(0.0, None)


class ElementRun:
    def __init__(self, folder: RegistryFolder, submission: str, plan: Plan) -> None:
        self._folder, self._submission, self._plan = folder, submission, plan
        self._job = submission.rpartition("/")[0]
        self._code = layout.code_folder(self._job, plan.code_of)
        self._spec = layout.parse(Spec, folder.read(f"{self._code}/job.json"), folder.path(f"{self._code}/job.json"))
        self._home = layout.code_folder(self._job, self._spec.generation)
        self._number = int(os.environ.pop("WORKERS_ARRAY_INDEX", None) or 0)
        os.environ.pop("WORKERS_RESTARTS", None)
        self._grant = Grant.take_from_environment()
        self._place = f"{socket.gethostname()} (job {self._grant.job})"
        self._log = folder.path(layout.log_file(submission, self._number))
        self._deadline = self._grant.deadline or math.inf
        self._began = time.time()
        self._board = process.SharedBoard()
        self._children = 0
        self._earlier = self._read()
        self._run = max(self._earlier.runs, default=0) + 1

    def main(self) -> int:
        if not (pending := self._earlier.pending) or self._is_cancelled():
            return 0
        os.makedirs(self._folder.path(f"{self._submission}/{self._number}"), exist_ok=True)
        with contextlib.closing(self._open_states()) as self._states, WarningSignals(self._note) as self._warnings:
            own, job = processes.this_process(), self._grant.job
            self._note({"job": job, "process": own, "began": self._began, "item": pending[0]})
            if self._earlier.runs:
                layout.log_line(f"run {self._run} begins on {self._place}")
            self._skip_what_must_not_run(pending)
            self._grant.cap_threads()
            if self._spec.hash_seed is not None:  # the same in every submission
                os.environ["PYTHONHASHSEED"] = self._spec.hash_seed
            if self._plan.local:
                os.environ.update(self._grant.gpu_environment(0))
            while pending := self._read().pending:
                if not self._run_items(pending[: self._plan.max_calls]) and self._read().pending:
                    return self._end_allocation()
            self._note({"end": "finished"})
        return (
            0 if all(outcome.state == "done" for outcome, _ in self._read().outcomes.values()) else layout.ITEMS_FAILED
        )

    def _open_states(self) -> Writer:
        while True:
            try:
                return Writer(f"{self._stem(0)}.states", private=False)
            except FileExistsError:  # a run that died before it wrote a record
                self._run += 1

    def _skip_what_must_not_run(self, pending: list[int]) -> None:
        runs, first = self._earlier.runs.values(), pending[0]
        if blocker := self._unmet_dependency():
            for item in pending:
                self._record_outcome(item, "failed", f"It did not run, because the job {blocker!r} did not succeed.")
        elif self._earlier.last_run.get("item") == first:
            cut_off = any("called" in run for run in runs) and not any("paused" in run for run in runs)
            self._retry_or_record(first, Fault.NOBODY if cut_off and self._spec.kind == "call" else None, _NOT_TWICE)

    def _retry_or_record(self, item: int, fault: Fault | None, loss: str, usage: _Usage = _NO_USAGE) -> bool:
        """Ask the policy whether an unfinished item runs again. If not, record why. No `fault` means a requeue."""
        noted = [run["attempts"] for _, run in sorted(self._read().runs.items()) if "attempts" in run]
        _, requeues, strikes, noted_at = noted[-1] if noted and noted[-1][0] == item else (item, 0, 0, 0)
        attempts = Attempts(requeues, strikes)
        if self._saved_since(item, noted_at):
            attempts.made_progress()
        repeatable = self._spec.kind == "map" or self._saved_since(item, 0)
        verdict = attempts.requeued() if fault is None else attempts.cut_off(fault, repeatable=repeatable)
        if verdict is RerunVerdict.RUN_AGAIN:  # the counts must outlast this allocation
            self._note({"attempts": [item, attempts.requeues, attempts.strikes, time.time()]})
        elif verdict is RerunVerdict.FAILED:
            self._record_outcome(item, "lost", loss, usage)
        else:
            self._record_outcome(item, "failed", str(requeued_too_often()), usage)
        return verdict is RerunVerdict.RUN_AGAIN

    def _unmet_dependency(self) -> str | None:
        """The name of a job in `after` that did not succeed, by its files. The scheduler only waits for it to end."""
        archive, give_up = Archive(self._folder), time.monotonic() + (0 if self._plan.local else layout.FILE_DELAY)
        for name in self._spec.after:
            while True:
                try:
                    places = archive.read(name).places
                except KeyError:
                    return name
                states = {
                    found[0].state if (found := owner.elements[number].outcomes.get(item)) else owner.cancelled or None
                    for item, (owner, number) in enumerate(places)
                }
                if states <= {"done"}:
                    break
                if states - {"done", None} or time.monotonic() > give_up:
                    return name
                time.sleep(1)
        return None

    def _run_items(self, pending: list[int]) -> bool:
        """Run one process. Returns whether another may follow in this allocation."""
        if self._warnings.signal or (self._children and time.time() >= self._deadline - self._grant.warn_before):
            return False
        self._children += 1
        self._note({"called": True})
        began = time.time()
        deaths = Deaths(family.out_of_memory_kills, lambda: self._grant.memory or family.memory_limit())
        assignment, runner = self._assignment(pending), self._start_runner()
        watchdog = Watchdog(self._board, runner)
        with futures.ThreadPoolExecutor(2) as threads, contextlib.closing(runner):
            ending = threads.submit(runner.wait)
            try:
                threads.submit(_send, assignment, runner)
                out_of_time = self._watch(runner, watchdog, ending)
            finally:
                # What a runner leaves behind when it ends by itself may be meant to last, such as a job it submitted.
                if not ending.done() or watchdog.killed_for:
                    runner.kill()
                    futures.wait([ending])
                    scratch.remove_own()
        ended = ending.result()
        element = self._read()
        # A command also notes "paused" at its time limit, but a requeue would only start it from the beginning.
        asked = "paused" in element.runs.get(self._run, {}) and self._spec.kind != "command"
        out_of_time |= bool(self._warnings.signal) and self._is_at_limit()
        if asked or not element.pending or (self._warnings.signal and not out_of_time):
            return False
        item = element.pending[0]
        seconds = time.time() - began - sum(element.outcomes[n][0].seconds for n in pending if n in element.outcomes)
        usage = _Usage(max(0.0, seconds), ended.peak_memory)
        if watchdog.killed_for and self._board.cells[board.SIGNAL_ITEM] == item:
            layout.log_line(f"item {item}: Its process {watchdog.account_of_kill}.")
            self._retry_or_time_out(item, element.failures(item) + 1, ended.peak_memory)
            return True
        if out_of_time:
            if not self._made_progress(element):
                self._record_outcome(item, "lost", f"It reached its time limit on {self._place}. Raise time=.", usage)
            return False
        if ended.code in (layout.NO_REGISTRY, layout.DISK_FULL):
            raise OSError(errno.ENOSPC if ended.code == layout.DISK_FULL else errno.EIO, "results not written")
        if item not in pending:  # it has run its `max_calls`
            return True
        how = deaths.describe(ended)
        loss = f"Its process on {self._place} {how}{' in the middle of the call' if ended.code >= 0 else ''}."
        if self._retry_or_record(item, Fault.CRASH, loss, usage):
            layout.log_line(f"{loss} Trying again.")
        return True

    def _start_runner(self) -> process.RunnerProcess:
        """Start a runner in this process's group: some schedulers warn, suspend and kill a job through the group."""
        cells = self._board.cells
        for cell in range(len(cells)):
            cells[cell] = 0
        cells[board.ENDS_AT], cells[board.CPUS] = self._grant.deadline or 0, self._grant.cpus
        return process.RunnerProcess(self._board, None, "workers.jobs.items", shares_group=True)

    def _assignment(self, pending: list[int]) -> Assignment:
        return Assignment(
            root=self._folder.root,
            job=self._folder.path(self._home),
            stem=self._stem(self._children),
            log=self._log,
            items=layout.as_ranges(pending),
            place=self._place,
            warn_before=self._grant.warn_before,
            name=self._submission.split("/")[1],
            fixed_variables=self._plan.fixed_variables,
            fixed_folder=self._plan.fixed_folder,
            code=self._folder.path(self._code),
            failures=self._read().failures(pending[0]),
        )

    def _retry_or_time_out(self, item: int, failures: int, peak_memory: int) -> None:
        """Retry an item that ignored its interrupt and was killed, or record its timeout if no retry is left."""
        error = outcomes.timeout_error(seconds := self._spec.timeout or 0.0, self._place)
        if failures <= self._spec.retries:
            self._note(layout.retry_fact(item, failures))
            layout.log_line(f"item {item}: {error} Trying again.")
            return
        message, body = outcomes.dumps_error(error, self._place)
        value = outcomes.append(self._values, item, body)
        self._values.sync()
        self._record_outcome(item, "failed", message, _Usage(seconds, peak_memory), value)

    @functools.cached_property
    def _values(self) -> Writer:
        return Writer(f"{self._stem(0)}.values", private=False)

    def _watch(self, runner: process.RunnerProcess, watchdog: Watchdog, ending: "futures.Future[Exit]") -> bool:
        """Watch the runner until it has ended or is to be killed. Returns whether that is for the time limit."""
        began = time.time()
        kill_at, passed_on, beat_at = math.inf, None, began + layout.BEAT
        last_moment = self._deadline - min(_LAST_MOMENT, self._grant.warn_before / 4)
        while not futures.wait([ending], _TICK).done:
            now, warnings = time.time(), self._warnings
            if now > began + 1 and self._plan.warning_command and self._spec.kind != "command":
                warnings.listen(self._plan.warning_command)
            if (self._plan.local or warnings.signal or now > beat_at) and self._is_cancelled():
                warnings.hear(signal.SIGTERM)
                kill_at = min(kill_at, now + _CANCEL_GRACE)
            if warnings.signal != passed_on and (passed_on := warnings.signal):
                runner.pass_on(passed_on)
                kill_at = min(kill_at, now + self._grant.grace)
            if now > beat_at:
                beat_at = now + layout.BEAT
                self._note({})
            if now > last_moment:
                element = self._read()
                # Stop early only if a requeue would help. Otherwise the item may use all the time that is left.
                if len(element.pending) > 1 or self._made_progress(element):
                    self._deadline = now
                last_moment = math.inf
                kill_at = min(kill_at, self._deadline if self._plan.local or self._deadline == now else math.inf)
            watchdog.check()
            if now >= kill_at or watchdog.killed_for:
                return now >= self._deadline
        return False

    def _made_progress(self, element: Element) -> bool:
        """Whether another allocation would get the running item further than this one did."""
        ran_others = len(element.outcomes) > len(self._earlier.outcomes)
        return ran_others or any(self._saved_since(item, self._began) for item in element.pending[:1])

    def _saved_since(self, item: int, moment: float) -> bool:
        path = layout.checkpoint_file(self._home, item)
        begins = self._folder.read(path, 0, 512) or b""
        return any(record.label["saved"] >= moment for record in list(layout.reader_of(begins, path))[:1])

    def _end_allocation(self) -> int:
        """Items remain, so have the job requeued unless it was cancelled. Returns the exit code."""
        if self._is_cancelled():
            self._note({"end": "stopped"})
            return 0
        if self._plan.local:
            self._note({"end": "requeued"})
            return layout.RUN_AGAIN
        if self._warnings.may_be_cancellation and not self._is_at_limit():
            # Only the scheduler knows whether it is preempting or cancelling. And a job that ends by itself in its
            # grace time is not requeued.
            self._note({"end": "stopped"})
            if self._wait_to_be_killed(_KILL_WAIT):
                return 0
        self._note({"end": "requeued"})
        layout.log_line("asking to be requeued")
        if (why := self._requeue()) is None:
            self._wait_to_be_killed(layout.FILE_DELAY)
        else:
            layout.log_line(f"this job cannot be requeued from {self._place}: {why}")
            self._note({"end": "stranded", "why": why})
        return layout.RUN_AGAIN

    def _requeue(self) -> str | None:
        """Ask the scheduler to requeue this job. Returns why that failed, or None."""
        if not self._plan.requeue_command:
            return f"{self._plan.system} has no command for it"
        program, *words = self._plan.requeue_command
        argv = [program if os.path.exists(program) else os.path.basename(program), *words]
        argv.append(str(self._grant.job).partition("@")[0])
        for pause in (0, 1, 3):
            time.sleep(pause)
            try:
                done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=60)
            except (OSError, subprocess.TimeoutExpired) as error:
                return f"{program} could not be run there ({error})"
            if done.returncode == 0 or self._warnings.may_be_cancellation:
                return None
        return f"`{shlex.join(argv)}` failed: {(done.stderr + done.stdout).strip()}"

    def _wait_to_be_killed(self, seconds: float) -> bool:
        """Wait up to `seconds` for the scheduler to kill this job. Returns whether it was cancelled meanwhile."""
        until = time.monotonic() + seconds
        while time.monotonic() < until and not self._is_cancelled():
            time.sleep(1)
        return self._is_cancelled()

    def _record_outcome(
        self, item: int, state: str, message: str, usage: _Usage = _NO_USAGE, value: list[int] | None = None
    ) -> None:
        layout.log_line(message if self._spec.kind != "map" else f"item {item}: {message}")
        self._states.append([(Outcome(item, state, *usage, log_size(self._log), message, value), b"")])

    def _note(self, facts: Facts) -> None:
        self._states.append([({"seen": time.time(), **facts}, b"")])
        self._states.sync()

    def _read(self) -> Element:
        return read_element(self._folder, self._submission, self._number, self._plan.items(self._number))

    def _stem(self, runner: int) -> str:
        return self._folder.path(f"{self._submission}/{self._number}/{self._run}.{runner}")

    def _is_at_limit(self) -> bool:
        """Whether a signal that comes now is taken to be for the time limit."""
        return time.time() >= self._deadline - min(_LAST_MOMENT, self._grant.warn_before)

    def _is_cancelled(self) -> bool:
        return layout.is_cancelled(self._folder.path(self._submission))


def _send(assignment: Assignment, runner: process.RunnerProcess) -> None:
    """Send a runner its assignment. If it dies before reading a long one, this may block until it is closed."""
    with contextlib.suppress(OSError), runner.calls, runner.service:
        runner.calls.sendall(json.dumps(assignment).encode())


def main(root: str, submission: str, name: str) -> int:
    folder = RegistryFolder(root)
    try:
        plan = layout.parse(Plan, folder.read(f"{submission}/plan.json"), folder.path(f"{submission}/plan.json"))
        if plan.name != name:  # this submission was given up, and its place has been taken since
            return 0
        code = ElementRun(folder, submission, plan).main()
        # HPC Pack starts no job that waits for one that has failed.
        return 0 if sys.platform == "win32" and not plan.local else code
    except (OSError, WorkersError) as error:
        layout.log_line(f"{socket.gethostname()} cannot use the registry {root}: {error}")
        return layout.exit_code_for(error)
