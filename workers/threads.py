"""Helper threads, and outcomes that one thread sets and others wait for. Neither takes a lock.

Ctrl-C or a call's timeout can stop the main thread between any two bytecodes, and leave held whatever lock it had. So
a thread that serves links must never wait for such a lock. Each step here is one atomic operation on a container.
"""

import _thread
import contextlib
import math
import os
import queue
import sys
import threading
import time
import traceback
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from workers import cpython
from workers.errors import WorkersError

# Threads for whatever may block, so that I/O threads never do.
# Not a ThreadPoolExecutor: that has a fixed size, which blocked callbacks can use up, and it refuses work at exit.

OWN_THREADS = "workers-"
"""The start of the name of each thread of this library."""
_IDLE_SECONDS = 5.0
_STARVED_SECONDS = 5.0
"""How long work may wait for a busy helper when no other can start. That helper may be waiting for the work."""
_NO_THREAD = "hpc-workers needs another thread in this process, and can't start new threads."
_NAME = f"{OWN_THREADS}helper"

_Work = tuple[Callable[..., object], tuple[Any, ...]]


class _Finalizer(weakref.ref[Any]):
    work: _Work


class _Helpers:
    """The helper threads, of which one is kept spare: whichever takes the last free place first starts another.

    So no work waits behind some that blocks, and a burst of short work does not start a thread each.
    """

    def __init__(self) -> None:
        self.waiting: queue.SimpleQueue[_Work | _Finalizer] = queue.SimpleQueue()
        self.finalizers: dict[int, _Finalizer] = {}
        self.started = False
        self.busy = self._free = 0
        self._counting = threading.Lock()
        self.short_since: float | None = None
        """Since when no helper has been free, because the system refuses another thread."""

    def start(self) -> bool:
        """Start the first helper, and return whether that worked.

        `Thread.start` takes locks, so even this helper is started by a thread of its own.
        """
        try:
            _thread.start_new_thread(self._begin, ())
        except RuntimeError as error:
            self._note_refusal(error)
            return False
        self.started = True
        return True

    def _begin(self) -> None:
        self._keep_one_free()
        with self._counting:
            if self._free:
                return
            self._free, self.short_since = 1, None
        threading.current_thread().name = _NAME  # it has taken the last place, so it must be the helper itself
        self._serve()

    def _keep_one_free(self, taken: int = 0) -> None:
        with self._counting:
            self._free, self.busy = self._free - taken, self.busy + taken
            if not self._free:
                try:
                    threading.Thread(target=self._serve, name=_NAME, daemon=True).start()
                    self._free, self.short_since = 1, None
                except RuntimeError as error:
                    self._note_refusal(error)

    def _note_refusal(self, error: RuntimeError) -> None:
        if "shutdown" not in str(error) and not self._free:  # at exit, some Python versions start no threads
            self.short_since = self.short_since or time.monotonic()

    def _serve(self) -> None:
        while True:
            try:
                work = self.waiting.get(timeout=_IDLE_SECONDS if self._free > 1 else None)
            except queue.Empty:
                with self._counting:
                    if self._free > 1:
                        self._free -= 1
                        return
                continue
            self._keep_one_free(taken=1)
            if isinstance(work, _Finalizer):
                work = self.finalizers.pop(id(work)).work
            try:
                work[0](*work[1])
            except BaseException:
                traceback.print_exc()
            del work
            with self._counting:
                self._free, self.busy, self.short_since = self._free + 1, self.busy - 1, None


_helpers = _Helpers()


def in_background(function: Callable[..., object], *arguments: Any) -> None:
    _helpers.waiting.put((function, arguments))
    if not _helpers.started:
        _helpers.start()


def why_no_helper() -> str | None:
    """Start the first helper, which then stays. Returns the text of an error if it cannot start."""
    return None if _helpers.started or _helpers.start() else _NO_THREAD


def why_starved() -> str | None:
    """The text of a waiting thread's error, if work has long been waiting for a helper that cannot start."""
    if (since := _helpers.short_since) is None or _helpers.waiting.empty():
        return None
    is_late = time.monotonic() > since + _STARVED_SECONDS
    return None if _helpers.start() or not is_late else _NO_THREAD


def when_collected(watched: object, function: Callable[..., object], *arguments: Any) -> None:
    """Like `weakref.finalize`, on a helper thread. Python swallows a Ctrl-C in a finalizer, so this one is all C."""
    finalizer = _Finalizer(watched, _helpers.waiting.put)
    finalizer.work = function, arguments
    _helpers.finalizers[id(finalizer)] = finalizer
    if not _helpers.started:
        _helpers.start()


def on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def on_helper_thread() -> bool:
    return threading.current_thread().name == _NAME


def no_other_thread_runs_user_code() -> bool:
    """Whether no thread runs user code, apart from this one and the main thread."""
    ours = {one.ident for one in threading.enumerate() if one.daemon and one.name.startswith(OWN_THREADS)}
    others = cpython.running_threads() - ours - {threading.main_thread().ident, threading.get_ident()}
    return not others and _helpers.busy <= on_helper_thread()


class Crew:
    """Runs work on a bounded number of helpers. Some of it may wait for the rest, so a stall adds one more."""

    def __init__(self, size: int, patience: float = 1.0) -> None:
        self._size, self._patience = size, patience
        self._waiting: deque[_Work] = deque()
        self._running = self._ended = 0
        self._counting, self._watching = threading.Lock(), threading.Lock()

    def run(self, function: Callable[..., object], *arguments: Any) -> None:
        self._waiting.append((function, arguments))
        if not self._watching.locked():
            in_background(self._staff)

    def _staff(self) -> None:
        while self._waiting and self._watching.acquire(blocking=False):
            ended, since = self._ended, time.monotonic()
            while self._waiting and _helpers.short_since is None:
                if ended != self._ended:
                    ended, since = self._ended, time.monotonic()
                if self._running < self._size or time.monotonic() > since + self._patience:
                    since = time.monotonic()
                    with self._counting:
                        self._running += 1
                    in_background(self._work)
                time.sleep(0.001 if self._running < self._size else 0.02)
            self._watching.release()
            if _helpers.short_since is not None:  # this may be the only helper, so it must not just watch
                with self._counting:
                    self._running += 1
                self._work()

    def _work(self) -> None:
        try:
            while self._waiting:
                try:
                    function, arguments = self._waiting.popleft()
                except IndexError:
                    return
                function(*arguments)
                self._ended += 1
        finally:
            with self._counting:
                self._running -= 1


def _forget_parents_threads() -> None:
    global _helpers
    _helpers = _Helpers()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents_threads)


# An outcome that one thread sets and others wait for, with no lock between them.

OUTCOME, _LISTENERS = "outcome", "listeners"
_SLICE = 0.1 if sys.platform == "win32" else 2.0
"""The longest that one wait for a lock lasts.

No signal ends such a wait on Windows. Elsewhere this only covers a setter that was stopped half way.
"""


class Once:
    def __init__(self) -> None:
        self._facts: dict[Any, Any] = {}

    def done(self) -> bool:
        return OUTCOME in self._facts

    def settle(self, value: Any = None, error: BaseException | None = None) -> bool:
        """Set the outcome. False if there was one already."""
        facts, outcome = self._facts, (value, error)
        first = facts.setdefault(OUTCOME, outcome) is outcome
        if _LISTENERS in facts:
            self._wake()
        return first

    def listen(self, listener: Callable[[], object]) -> None:
        """`listener` runs once, now or on the thread that settles, and must not block."""
        self._facts.setdefault(_LISTENERS, deque()).append(listener)
        if OUTCOME in self._facts:
            self._wake()

    def stop_listening(self, listener: Callable[[], object]) -> None:
        with contextlib.suppress(KeyError, ValueError, IndexError):
            self._facts[_LISTENERS].remove(listener)

    def wait(self, timeout: float | None = None) -> bool:
        if OUTCOME in self._facts:
            return True
        deadline, own = time.monotonic() + (math.inf if timeout is None else timeout), threading.Lock()
        own.acquire()
        self.listen(release := own.release)
        while OUTCOME not in self._facts and (left := deadline - time.monotonic()) > 0:
            if why := why_starved():  # what it waits for may need a helper thread
                raise WorkersError(why)
            own.acquire(timeout=min(left, _SLICE))
        if OUTCOME not in self._facts:
            self.stop_listening(release)
        return OUTCOME in self._facts

    _wait = wait
    """`wait` under a name that a subclass does not override. A job's own `wait` is for its user."""

    def outcome(self) -> tuple[Any, BaseException | None]:
        """Waits for the value and the error."""
        self._wait()
        return self._facts[OUTCOME]  # type: ignore[no-any-return]

    def _wake(self) -> None:
        listeners = self._facts[_LISTENERS]
        while listeners:
            try:
                listener = listeners.popleft()
            except IndexError:
                return
            listener()
