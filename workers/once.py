"""An outcome that one thread sets and others wait for, with no lock between them.

Ctrl-C or a call's timeout can stop the main thread between any two bytecodes, and leave held whatever lock it had.
So a thread that serves links must never wait for such a lock. Each step here is one atomic operation on a container.
"""

import contextlib
import math
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from workers.errors import WorkersError
from workers.threads import why_starved

OUTCOME, _LISTENERS = "outcome", "listeners"
_SLICE = 0.1 if sys.platform == "win32" else 2.0
"""No signal ends a wait for a lock on Windows. Elsewhere this only covers a setter that was stopped half way."""


class Once:
    def __init__(self) -> None:
        self._facts: dict[Any, Any] = {}

    def done(self) -> bool:
        return OUTCOME in self._facts

    def settle(self, value: Any = None, error: BaseException | None = None) -> bool:
        """False if it had an outcome already."""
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
    """A job's `wait` is its user's."""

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
