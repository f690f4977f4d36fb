"""Polling for a moment before a sleep. Waking an idle processor costs more than a quick call does."""

import os
import selectors
import sys
from collections.abc import Callable
from time import monotonic
from typing import Any, TypeVar

T = TypeVar("T")

_SPIN = 0.0004
_LOST_THE_PROCESSOR, _SHUNNED, _LONGEST_SHUNNED = 0.001, 50, 1.0
"""The wait that shows a busy machine, the multiple of it for which polling then stops, and the longest such stop.

On a busy machine, giving way costs a whole time slice.
"""


class Spinner:
    """Polls for a moment before a sleep. Each is for one thread's waits."""

    def __init__(self) -> None:
        self._spin_from = 0.0

    def spin(self, poll: Callable[[Any], T]) -> T:
        """Call `poll(0)` until it gives something true, or a moment has passed. It gives way to any other process."""
        began = now = monotonic()
        while not (ready := poll(0)) and began >= self._spin_from and now < began + _SPIN and sys.platform == "linux":
            os.sched_yield()
            now = monotonic()
        if now - began > _LOST_THE_PROCESSOR:
            self._spin_from = now + min(_SHUNNED * (now - began), _LONGEST_SHUNNED)
        return ready


class SpinningSelector(selectors.DefaultSelector):  # type: ignore[misc, valid-type, unused-ignore]
    """A selector that spins only after a wait that a spin would have covered, as between quick calls."""

    def __init__(self, spins: bool = True) -> None:
        super().__init__()
        self._spins = spins
        self._spinner, self._poll, self._was_short = Spinner(), super().select, False

    def select(self, timeout: float | None = None) -> Any:
        if timeout == 0 or not self._spins:
            return self._poll(timeout)
        began = monotonic()
        ready = (self._was_short and self._spinner.spin(self._poll)) or self._poll(timeout)
        self._was_short = monotonic() - began < _SPIN
        return ready
