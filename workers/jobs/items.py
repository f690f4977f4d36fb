"""A job's runner, which runs its items: the user's code, on the main thread, as in a script.

It imports the project from the copy that was stored with the job.
"""

import contextlib
import functools
import json
import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from workers.errors import Requeue, WorkersError
from workers.jobs import layout, outcomes, stored_code
from workers.jobs import state as stored_state
from workers.jobs.layout import Outcome, Spec
from workers.observe import reports
from workers.protocol.parcel import Payload, private_copy
from workers.serialize import pickling, travelling
from workers.serialize.by_value import Loaded, Namespace
from workers.serialize.failures import portray
from workers.signal_handlers import flush_output
from workers.snapshot import cache
from workers.snapshot.entering.follower import Follower
from workers.snapshot.surroundings import LaunchSurroundings
from workers.snapshot.taking import sources
from workers.store.records import Damaged, Reader, Writer
from workers.worker import board, interrupts, read_hooks, remote_folder, runner, running, tracing
from workers.worker.output import Outputs
from workers.worker.seeds import seed_item
from workers.worker.service import FollowingCall
from workers.worker.system import family, inside, signals


class Assignment(NamedTuple):
    """What `element` asks of this process. Paths are absolute."""

    root: str
    job: str
    """The folder of its present generation, which has the checkpoints."""
    stem: str
    """The path, without its suffix, of the .values and .states files that the runner writes."""
    log: str
    items: list[list[int]]
    place: str
    warn_before: float
    fixed_variables: list[str]
    fixed_folder: bool
    code: str
    """The folder of the work and the script's state."""
    failures: int
    """How many retries the first item has used."""
    name: str
    """The job's name."""


class ItemCall(FollowingCall):
    """Runs a stored job's items. `opening` opens one of the job's record files, or gives None."""

    def __init__(
        self, place: str, spec: Spec, opening: Callable[[str], Reader | None], namespace: Namespace | None = None
    ) -> None:
        super().__init__(place, None, namespace)
        self._spec, self._reading = spec, opening
        self._function: Loaded | None = None
        self._chunk: tuple[int, Loaded] = (-1, Loaded())
        self.earlier_seconds = 0.0
        """How long the current item had run when it saved the checkpoint that it goes on from."""

    def prepare(self, item: int) -> running.Invocation:
        """Load the item, its checkpoint and its seed."""
        self.cells[board.ITEM] = item
        self.checkpoint, self.earlier_seconds = None, 0.0
        chunk, position = divmod(item, self._spec.chunk_size)
        if self._function is None or self._function.held is not None:  # an item may have changed what it holds
            self._function = self._stored("The function", "function")
        if self._chunk[0] != chunk:
            self._chunk = chunk, self._stored("An argument", chunk)
        if (reader := self._reading(layout.checkpoint_file(".", item))) is not None:
            self._resume(reader)
        f, (args, kwargs) = self.adopt(self._function), self.adopt(self._chunk[1])[position]
        self.ready()
        self.begin_item(item)
        if self._spec.seed is not None:
            self.seed = seed_item(self._spec.seed, item)
        return f, args, kwargs

    def store_checkpoint(self, item: int, payload: Payload) -> None:
        """Does nothing: an item that is run by hand keeps its checkpoint in memory only."""

    def _resume(self, reader: Reader) -> None:
        try:
            self.checkpoint = layout.load_payload(reader, "state")
        except Damaged as error:
            raise WorkersError(f"The checkpoint {error}. Delete it to start from the beginning.") from None
        self.earlier_seconds = next(iter(reader)).label["seconds"]

    def _stored(self, what: str, label: object) -> Loaded:
        if (reader := self._reading(layout.WORK_FILE)) is None:
            raise FileNotFoundError("the job's work.records is missing")
        return self.load(what, private_copy(layout.load_payload(reader, label)))


class _Recorded(ItemCall):
    is_supervised = True

    def __init__(self, assignment: Assignment, cells: board.Cells) -> None:
        with open(f"{assignment.code}/job.json", "rb") as file:
            spec = layout.parse(Spec, file.read(), file.name)
        super().__init__(assignment.place, spec, self._open, Namespace(vars(sys.modules["__main__"])))
        self._assignment = assignment
        self.file_store = layout.file_store(assignment.root, assignment.name)
        self._opened = contextlib.ExitStack()
        self._values = Writer(f"{assignment.stem}.values", private=False)
        self._states = Writer(f"{assignment.stem}.states", private=False)
        self._began = 0.0
        self._has_code, self._trace = False, b""
        self._outputs = Outputs(anew=False)
        self._told: set[str] = set()
        self._timer: threading.Timer | None = None
        self.cells, self.timeout = cells, spec.timeout
        if self.timeout is not None:
            signal.signal(signal.SIGINT, self._hear_interrupt)

    def run(self) -> None:
        items = (item for start, stop in self._assignment.items for item in range(start, stop))
        with contextlib.closing(self._states), contextlib.closing(self._values):
            for position, item in enumerate(items):
                failures = 0 if position else self._assignment.failures
                if (position and self.should_stop()) or not self._run_with_retries(item, failures):
                    self._states.append([({"paused": item}, b"")])
                    return

    def should_stop(self) -> bool:
        return super().should_stop() or self.time_left() <= self._assignment.warn_before

    def store_checkpoint(self, item: int, payload: Payload) -> None:
        path = layout.checkpoint_file(self._assignment.job, item)
        about = {"seconds": self._seconds(), "saved": time.time()}
        with cache.drafted(path) as draft, contextlib.closing(Writer(draft)) as writer:
            writer.append([(about, b""), *layout.payload_records("state", payload)])

    def hear_warning(self, *_: object) -> None:
        self.cells[board.WARNED] = 1
        self.on_warning()

    def start_clock(self, seconds: float) -> None:
        """Start an attempt's clock under a new ticket, or the watchdog would take a retry for the interrupted one."""
        self.cells[board.CLAIMED] = self.cells[board.STARTED] = self.cells[board.STARTED] + 1
        self.cells[board.ARMED] = 1
        super().start_clock(seconds)

    def stop_clock(self) -> None:
        self.cells[board.ARMED] = 0
        self.timed_out |= 0 < self.cells[board.DEADLINE] < time.monotonic()
        super().stop_clock()

    def end_children(self, since: float) -> None:
        """Kill this runner's descendants only.

        The element adopts no orphans, and its other child listens for the scheduler's warnings.
        """
        family.kill_descendants(os.getpid(), since=since)

    def _hear_interrupt(self, number: int, frame: FrameType | None) -> None:
        """Handle SIGINT only if the watchdog sent it.

        LSF warns every process with SIGINT, and the element passes that on as SIGTERM.
        """
        if self.cells[board.SIGNAL_REASON]:
            interrupts.on_interrupt(self, number, frame)

    def _run_with_retries(self, item: int, failures: int) -> bool:
        """Run an item with its retries, and record it. False if it has to go on in another allocation."""
        while (ending := self._run_once(item)) is not None:
            state, message, body = ending
            if state == "done" or failures >= self._spec.retries:
                self._record(item, state, message, body)
                return True
            failures += 1
            self._states.append([(layout.retry_fact(item, failures), b"")])
            layout.log_line(f"item {item} failed. Trying again.")
            self._chunk = (-1, Loaded())  # the attempt may have changed its arguments
            if self.should_stop():
                break
        return False

    def _run_once(self, item: int) -> tuple[str, str, bytes] | None:
        """Run an item. Returns its state, message, and pickled value or exception. None if it asks to be requeued."""
        self.timed_out = False
        self._began, pid = time.monotonic(), os.getpid()
        try:
            if not self._has_code:
                self._included = stored_code.install(
                    self._assignment.root, self._spec.code, for_children=self._spec.kind == "command"
                )
                if self._spec.kind != "command":
                    self._enter_the_scripts_state()
                self._has_code = True
            if self._included is not None:
                self.files, wanted = self._included
                self.files.enter(wanted)
            with self._opened:
                f, args, kwargs = self.prepare(item)
            self._arm_warning(f)
            try:
                value = self._call_traced(f, args, kwargs)
            finally:
                self._outputs.flush()
            self.check_inputs()
            with travelling.returning():
                return "done", "", outcomes.dumps_value(value, self.place)
        except Requeue:
            return None
        except BaseException as error:
            if os.getpid() != pid:  # a child that the call forked is exiting
                raise
            self.cells[board.ARMED] = self.cells[board.DEADLINE] = 0  # the interrupt may have hit `stop_clock`
            failure = error
            if self.timed_out:  # with the frames that show where it was
                failure = outcomes.timeout_error(self.timeout or 0, self.place).with_traceback(error.__traceback__)
            self.note_error(failure)
            if self._spec.kind != "command":
                with contextlib.suppress(OSError):
                    print(portray(failure, self.place)[2].partition("\n")[2], file=sys.stderr)
            return "failed", *outcomes.dumps_error(failure, self.place)
        finally:
            self.leave()

    def _call_traced(self, f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._trace = b""
        run = functools.partial(self.call, f, args, kwargs)
        if self._spec.has_folders:
            run = functools.partial(self._call_in_its_folder, f, args)
        if self._tracer is None:
            return run()
        with self._tracer.batch(self, iter([(args, kwargs)])) as (report, items):
            next(items)
            self.after_seeding()
            value = run()
        if report.new_traces:
            self._states.append([({layout.TRACE + id.hex(): trace for id, trace in report.new_traces}, b"")])
        self._trace = report.traces[0]
        return value

    def _call_in_its_folder(self, f: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        with contextlib.closing(self._folders.for_batch(self)) as folders:
            value = folders.run(self.index, f, args)
            for error in folders.finish().values():
                raise error
        return value

    @functools.cached_property
    def _folders(self) -> Any:
        with self._opened:
            return self.adopt(self._stored("The function for folder=", "folders"))

    @functools.cached_property
    def _tracer(self) -> tracing.Tracer | None:
        """The tracer for the job's items. Without one, their results count as out of date."""
        with contextlib.suppress(Damaged), self._opened:
            if (reader := self._open(layout.EVIDENCE_FILE)) is not None:
                watch = next((reader.body(record) for record in reader if record.label == layout.WATCH), None)
                return tracing.tracer_for(self, watch) if watch else None
        return None

    def _enter_the_scripts_state(self) -> None:
        assignment = self._assignment
        stored, fetch = stored_state.load(assignment.code)
        reports.send = self._tell
        assert logging.lastResort is not None  # no handler of the script's is here, so records go to the job's log
        logging.lastResort.setLevel(logging.NOTSET)
        logging.lastResort.setFormatter(logging.Formatter(logging.BASIC_FORMAT))
        launch = LaunchSurroundings(
            stored.folder, stored.inherited, assignment.fixed_variables, assignment.fixed_folder
        )
        assert self.namespace is not None
        self.follow_with(follower := Follower(stored_state.StoredScript(fetch), launch, self.namespace))
        follower.has_other_code = stored.has_other_code
        if (folder := os.getcwd()) != stored.folder:
            remote_folder.refuse_leftovers(folder, lambda name: name in (self._included[1] if self._included else ()))
        if "project" in self._spec.code:
            copy = f"{assignment.root}/{self._spec.code['project']}"
            sources.copies.update({file: f"{copy}/{path}" for path, file in stored.files.items()})
            sys.meta_path.insert(0, stored_code.CopyFinder(copy, stored.files, follower))
        sys.path += [folder for folder in stored.folders if folder not in sys.path]  # for what the copy lacks
        self.enter_state(stored.number)

    def _tell(self, report: reports.Report) -> None:
        """Write a notice to the log, and record it for whoever takes the results."""
        notices = [(report["topic"], report["text"])] if report["kind"] == "notice" else []
        if report["kind"] == "loguru":
            print(report["text"], end="", file=sys.stderr)
        for topic, text in notices:
            if topic not in self._told:
                self._told.add(topic)
                layout.log_line(text)
                self._states.append([({f"{layout.NOTICE}{topic}": text}, b"")])

    def _record(self, item: int, state: str, message: str, body: bytes) -> None:
        value = None
        try:
            value = outcomes.append(self._values, item, body)
        except OSError as error:
            state, message = "failed", message or f"Its result could not be written to {self._assignment.job}: {error}"
        outcome = Outcome(item, state, self._seconds(), inside.peak_memory(), log_size(self._assignment.log), message)
        self._states.append([(outcome._replace(value=value, trace=self._trace), b"")])
        if state == "done" and self.checkpoint is not None:
            self._values.sync()
            self._states.sync()
            with contextlib.suppress(OSError):
                os.unlink(layout.checkpoint_file(self._assignment.job, item))

    def _arm_warning(self, f: object) -> None:
        """Set a timer that interrupts a callable with a `checkpoint` method, since it does not ask `should_stop`."""
        resumable = hasattr(f, "checkpoint") or hasattr(f, "__submitit_checkpoint__")
        if resumable and self.cells[board.ENDS_AT] and self._timer is None:
            wait = max(0.1, self.time_left() - self._assignment.warn_before)
            if sys.platform == "win32":
                self._timer = threading.Timer(wait, signal.raise_signal, [signal.SIGBREAK])
            else:
                self._timer = threading.Timer(wait, signal.pthread_kill, [threading.get_ident(), signal.SIGUSR2])
            self._timer.daemon = True
            self._timer.start()

    def _seconds(self) -> float:
        return self.earlier_seconds + time.monotonic() - self._began

    def _open(self, name: str) -> Reader | None:
        folder = self._assignment.code if name in (layout.WORK_FILE, layout.EVIDENCE_FILE) else self._assignment.job
        path = os.path.normpath(f"{folder}/{name}")
        try:
            return Reader(self._opened.enter_context(open(path, "rb")), path)
        except FileNotFoundError:
            return None


def log_size(path: str) -> int:
    flush_output()
    try:
        return os.stat(path).st_size
    except OSError:
        return 0


def spawned(argument: str) -> None:
    cells = runner.settle_in(descriptors := inside.inherited(argument))
    socket.socket(fileno=descriptors.service).close()
    with socket.socket(fileno=descriptors.calls) as calls, calls.makefile("rb") as stream:
        assignment = Assignment(*json.load(stream))
    del sys.argv[1:]
    try:
        call = running.process_call = _Recorded(assignment, cells)
        pickling.namespace = call.namespace
        read_hooks.start()
        for number in signals.WARNINGS:
            signal.signal(number, call.hear_warning)
        interrupts.default_signals_in_children(signals.WARNINGS)
        call.run()
    except OSError as error:
        layout.log_line(f"cannot write to {assignment.job}: {error}")
        os._exit(layout.exit_code_for(error))  # output that cannot be flushed would change the code
