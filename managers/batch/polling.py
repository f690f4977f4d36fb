"""Caches a costly query. It is repeated only when a caller wants the result, and less often as time passes."""

import math
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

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
        """Ask again if the pause is over, or if the last question was put before the monotonic time `newer_than`."""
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
