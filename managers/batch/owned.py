"""Jobs that belong to this process. They are polled together, and cancelled however the process ends."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, TypeVar
from weakref import WeakKeyDictionary

from managers.batch.commands import Description, Rejected, Scheduler, SchedulerAway, Unconfirmed
from managers.batch.job import JobInfo
from managers.launch import Ending, ManagerError, State, Status
from managers.shell import LoginLost

# Caches a costly query. It is repeated only when a caller wants the result, and less often as time passes.

T = TypeVar("T")

SHORTEST_PAUSE = 0.4
PATIENCE = 3.0
"""How long a caller waits for a new answer before it takes the old one. A controller that is away blocks for longer."""


class Polled(Generic[T]):
    """The latest result of `ask`, which must not raise."""

    def __init__(self, ask: Callable[[], T], initial: T, *, longest_pause: float, patience: float = PATIENCE) -> None:
        self._ask, self._value, self._longest_pause, self._patience = ask, initial, longest_pause, patience
        self._changed = threading.Condition()
        self._asking = False
        self._backoff_since = time.monotonic()
        self._asked_at = self._answered_at = -math.inf

    def hurry(self) -> None:
        """Go back to short pauses."""
        self._backoff_since = time.monotonic()

    def get(self, newer_than: float = -math.inf) -> T:
        """The latest result. Asks again if the pause is over, or if it last asked before `newer_than` (monotonic)."""
        with self._changed:
            self._await_answer()
            now = time.monotonic()
            pause = min(max((now - self._backoff_since) / 4, SHORTEST_PAUSE), self._longest_pause)
            if not self._asking and (self._asked_at < newer_than or now >= self._answered_at + pause):
                self._asking, self._asked_at = True, now
                in_background(self._refresh)
                self._await_answer()
            return self._value

    def _await_answer(self) -> None:
        self._changed.wait_for(lambda: not self._asking, self._asked_at + self._patience - time.monotonic())

    def _refresh(self) -> None:
        value = self._value
        try:
            value = self._ask()
        finally:
            with self._changed:
                self._value, self._asking, self._answered_at = value, False, time.monotonic()
                self._changed.notify_all()


def in_background(work: Callable[[], object]) -> None:
    try:
        threading.Thread(target=work, name="workers-scheduler", daemon=True).start()
    except RuntimeError:  # no thread can start while the interpreter exits
        work()


# The jobs

LONGEST_STATUS_PAUSE = 30.0
RETRY_PAUSES = (1, 2, 4, 8, 15, *[30] * 20)
"""The seconds between attempts to cancel while the scheduler is away."""
LATE_JOB_PAUSES = (1, 3, 6)
"""The seconds between sweeps for a job whose submission was cut short, and which may yet appear."""


class _Watcher:
    """Asks about all the jobs of one manager with one query."""

    def __init__(self) -> None:
        self.watched: dict[str, Scheduler] = {}
        self.answers = Polled[dict[str, JobInfo]](self._ask, {}, longest_pause=LONGEST_STATUS_PAUSE)

    def _ask(self) -> dict[str, JobInfo]:
        watched = self.watched.copy()
        answers: dict[str, JobInfo] = {}
        # Oldest first, so that jobs from before a lost login are not taken for jobs of the login that replaced it.
        while watched:
            scheduler = next(iter(watched.values()))
            try:
                return answers | scheduler.status(list(watched))
            except ManagerError as error:
                gone = isinstance(error, LoginLost)
                lost = Status(State.ENDED, str(error), Ending.LOGIN_LOST) if gone else Status(State.UNKNOWN, str(error))
                answers |= {id: JobInfo(id, lost) for id, owner in watched.items() if owner is scheduler}
                watched = {id: owner for id, owner in watched.items() if owner is not scheduler}
        return answers


_watchers: WeakKeyDictionary[Description, _Watcher] = WeakKeyDictionary()


class OwnedJobs:
    """The jobs of one name. `held` has their connection, guards and logs, and is closed with the last job's release."""

    def __init__(self, scheduler: Scheduler, name: str) -> None:
        self.held = contextlib.ExitStack()
        self.scheduler = self.held.enter_context(scheduler)
        self._name = name
        self._watcher = _watchers.setdefault(scheduler.manager, _Watcher())
        self._lock = threading.Lock()
        self._cancelling = threading.Lock()
        self._open: set[str] = set()
        self._to_cancel: list[str] = []
        self._fresh_after = 0.0

    @contextlib.contextmanager
    def submitting(self) -> Iterator[None]:
        """A block in which to submit. Whatever interrupts it, no job of this name is left."""
        try:
            self.guard(self.scheduler.manager.cancel_named_command(self._name))
            yield
        except SchedulerAway:
            self.held.close()
            raise
        except Rejected:
            # An earlier step may have made a job. Do not retry: a scheduler that refused it may refuse this too.
            self._cancel_named()
            self.held.close()
            raise
        except BaseException as error:
            under_way = isinstance(error, Unconfirmed) or not isinstance(error, Exception)
            self._sweep(LATE_JOB_PAUSES if under_way else ())
            raise

    def guard(self, argv: Sequence[str]) -> None:
        self.held.callback(_succeeds, self.scheduler.guard(argv))

    def watch(self, ids: Sequence[str]) -> None:
        self._open.update(ids)
        self._watcher.watched.update(dict.fromkeys(ids, self.scheduler))
        self.expect_change(within=0)

    def info(self, id: str) -> JobInfo | None:
        """The scheduler's latest entry for the job. None until the scheduler has been asked about it."""
        info = self._watcher.answers.get(self._fresh_after).get(id)
        if info and info.status.state is State.ENDED and info.listed:
            self._watcher.watched.pop(id, None)
        return info

    def expect_change(self, within: float = 0.1) -> None:
        """Have the next `info` use an answer that is at most `within` seconds old.

        That margin lets a hundred workers that are lost together share one query.
        """
        self._fresh_after = time.monotonic() - within
        self._watcher.answers.hurry()

    def release(self, id: str, *, cancel: bool) -> None:
        """Stop watching a job, and cancel it if asked. Threads that come at the same time share one command."""
        with self._lock:
            if id not in self._open:
                return
            self._open.remove(id)
            self._watcher.watched.pop(id, None)
            if cancel:
                self._to_cancel.append(id)
        if not self._cancel_released():
            in_background(lambda: self._retry(self._cancel_released, RETRY_PAUSES))

    def _cancel_released(self) -> bool:
        with self._cancelling:
            with self._lock:
                ids, last = self._to_cancel.copy(), not self._open
            if not _succeeds(lambda: self.scheduler.cancel(ids)):
                return False
            del self._to_cancel[: len(ids)]
            if last:
                self.held.close()
            return True

    def _cancel_named(self) -> bool:
        return _succeeds(lambda: self.scheduler.cancel_named(self._name))

    def _sweep(self, pauses: Sequence[float]) -> None:
        def keep_sweeping() -> None:
            for pause in pauses:
                time.sleep(pause)
                self._cancel_named()
            if self._retry(self._cancel_named, RETRY_PAUSES[:5]):
                self.held.close()

        if self._cancel_named() and not pauses:
            self.held.close()
        else:
            in_background(keep_sweeping)

    def _retry(self, attempt: Callable[[], bool], pauses: Sequence[float]) -> bool:
        """Try again after each pause, and return whether it worked.

        If it never does, or the process exits first, the guard is still in place.
        """
        if threading.current_thread() is threading.main_thread():
            return False  # no thread could be started: the interpreter is exiting
        for pause in pauses:
            time.sleep(pause)
            while self.scheduler.shell.is_cut_off():
                time.sleep(1)
            if attempt():
                return True
        return False


def _succeeds(action: Callable[[], object]) -> bool:
    try:
        action()
    except LoginLost:
        pass  # the far side cancels the jobs
    except ManagerError:
        return False
    return True
