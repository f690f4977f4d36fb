"""Telling the user what is going on, from any thread, without ever waiting for a terminal."""

import contextlib
import contextvars
import sys
import threading
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any

from workers.threads import Once, in_background

_told: set[Hashable] = set()


def notify(text: str) -> None:
    _notices.put(contextvars.copy_context().run, _print_notice, text)


def notify_once(topic: Hashable, text: str) -> None:
    if topic not in _told:
        _told.add(topic)
        notify(text)


def flush_notices() -> None:
    _notices.flush(1.0)


def _print_notice(text: str) -> None:
    print(f"hpc-workers: {text}", file=sys.stderr, flush=True)


class Spool:
    """Runs writes in order on a helper thread."""

    def __init__(self) -> None:
        self._jobs: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self._working = threading.Lock()

    def put(self, write: Callable[..., object], *arguments: Any) -> None:
        self._jobs.append((write, arguments))
        if not self._working.locked():
            in_background(self._work)

    def flush(self, timeout: float | None) -> None:
        if self._jobs:
            self.put((reached := Once()).settle)
            reached.wait(timeout)

    def _work(self) -> None:
        while self._jobs and self._working.acquire(blocking=False):
            while self._jobs:
                write, arguments = self._jobs[0]
                with contextlib.suppress(BaseException):  # a closed terminal must not stop the computation
                    write(*arguments)
                self._jobs.popleft()
            self._working.release()


_notices = Spool()
