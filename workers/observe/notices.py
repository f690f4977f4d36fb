"""Telling the user what is going on, from any thread, without ever waiting for a terminal."""

import contextlib
import contextvars
import sys
import threading
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any

from workers.once import Once
from workers.threads import in_background

ECHO_BACKLOG = 4 << 20
_told: set[Hashable] = set()


def notify(text: str) -> None:
    _notices.put(len(text), contextvars.copy_context().run, _print_notice, text)


def notify_once(topic: Hashable, text: str) -> None:
    if topic not in _told:
        _told.add(topic)
        notify(text)


def flush_notices(timeout: float = 1.0) -> None:
    _notices.flush(timeout)


def _print_notice(text: str) -> None:
    print(f"hpc-workers: {text}", file=sys.stderr, flush=True)


class Spool:
    """Runs writes in order on a helper thread, and refuses more when too many bytes wait."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._jobs: deque[tuple[int, Callable[..., object], tuple[Any, ...]]] = deque()
        self._working = threading.Lock()
        self._accepted = self._written = 0

    def put(self, size: int, write: Callable[..., object], *arguments: Any, always: bool = False) -> bool:
        if self._accepted - self._written > self._limit and self._jobs and not always:
            return False
        self._accepted += size + 100
        self._jobs.append((size + 100, write, arguments))
        if not self._working.locked():
            in_background(self._work)
        return True

    def flush(self, timeout: float) -> None:
        if self._jobs:
            self.put(0, (reached := Once()).settle, always=True)
            reached.wait(timeout)

    def flush_while_it_moves(self, patience: float) -> None:
        before = -1
        while self._jobs and before < self._written:
            before = self._written
            self.flush(patience)

    def _work(self) -> None:
        while self._jobs and self._working.acquire(blocking=False):
            while self._jobs:
                size, write, arguments = self._jobs[0]
                with contextlib.suppress(BaseException):  # a closed terminal must not stop the computation
                    write(*arguments)
                self._written += size
                self._jobs.popleft()
            self._working.release()


_notices = Spool(ECHO_BACKLOG)
