"""Telling the user what is going on, from any thread, without ever waiting for a terminal."""

import contextlib
import contextvars
import sys
import threading
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any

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
        self._changed = threading.Condition()
        self._accepted = self._written = 0

    def put(self, size: int, write: Callable[..., object], *arguments: Any, always: bool = False) -> bool:
        with self._changed:
            if self._accepted - self._written > self._limit and not always:
                return False
            if self._accepted == self._written:
                in_background(self._work)
            self._accepted += size + 100
            self._jobs.append((size + 100, write, arguments))
        return True

    def flush(self, timeout: float) -> None:
        with self._changed:
            goal = self._accepted
            self._changed.wait_for(lambda: self._written >= goal, timeout)

    def flush_while_it_moves(self, patience: float) -> None:
        before = -1
        while before < self._written < self._accepted:
            before = self._written
            self.flush(patience)

    def _work(self) -> None:
        while True:
            with self._changed:
                size, write, arguments = self._jobs.popleft()
            with contextlib.suppress(Exception):  # a closed terminal must not stop the computation
                write(*arguments)
            with self._changed:
                self._written += size
                self._changed.notify_all()
                if self._written == self._accepted:
                    return


_notices = Spool(ECHO_BACKLOG)
