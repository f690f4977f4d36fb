"""The totals of a run, to which each worker's meter adds. However long the run, they take bounded memory."""

import time
from collections import deque
from collections.abc import Callable

from workers.coordinator.metering.repeats import Repeats
from workers.coordinator.metering.timeline import Timeline
from workers.protocol.usage import FunctionUsage
from workers.protocol.views import ErrorView

_MOST_FUNCTIONS = 256
_OTHERS = "(other functions)"
_ERRORS_KEPT = 20
_LONGEST_ERROR = 300

Work = tuple[str, int]
"""A function's name, and the key of its map or 0."""


class FunctionTotals:
    def __init__(self, name: str) -> None:
        self.name = name
        self.runs = self.single_calls = self.failures = self.peak_memory = 0
        self.seconds = 0.0
        self.repeats = Repeats()

    def usage(self) -> FunctionUsage:
        counts = self.runs, self.single_calls, self.failures
        return FunctionUsage(self.name, *counts, self.seconds, self.peak_memory, self.repeats.size, self.repeats.count)


class Pace:
    """How long the finished calls or items of one piece of work took."""

    runs = 0
    seconds = longest = last_at = 0.0


class Accounts:
    def __init__(self, on_work: Callable[[], None]) -> None:
        self.began = time.monotonic()
        self.timeline = Timeline()
        self.functions: dict[str, FunctionTotals] = {}
        self.busy = 0
        """How many workers have calls."""
        self.busy_since = 0.0
        """When the present spell of work began: the last moment at which none had any."""
        self.on_work, self.is_watched = on_work, False
        """Called at that moment, unless somebody is watching already."""
        self._paces: dict[Work, Pace] = {}
        self._errors: deque[ErrorView] = deque(maxlen=_ERRORS_KEPT)

    def function(self, name: str) -> FunctionTotals:
        if name not in self.functions:
            name = name if len(self.functions) < _MOST_FUNCTIONS else _OTHERS
            self.functions.setdefault(name, FunctionTotals(name))
        return self.functions[name]

    def pace(self, work: Work) -> Pace:
        """In the present spell only: the same function may have had quite different arguments in an earlier one."""
        pace = self._paces.get(work)
        return pace if pace is not None and pace.last_at >= self.busy_since else Pace()

    def note_pace(self, work: Work, runs: int, seconds: float, longest: float, ended: float) -> None:
        if ended >= self.busy_since:
            pace = self.pace(work)
            pace.runs, pace.seconds = pace.runs + runs, pace.seconds + seconds
            pace.longest, pace.last_at = max(pace.longest, longest), max(pace.last_at, ended)
            self._paces.pop(work, None)
            self._paces[work] = pace
            if len(self._paces) > _MOST_FUNCTIONS:
                del self._paces[next(iter(self._paces))]

    def note_error(self, worker: int | None, name: str | None, item: int | None, text: str) -> str:
        """Returns the text as it is kept."""
        text = text.strip().partition("\n")[0][:_LONGEST_ERROR]
        self._errors.appendleft(ErrorView(time.monotonic(), worker, name or None, item, text))
        return text

    def errors(self) -> list[ErrorView]:
        return [error._replace(age=time.monotonic() - error.age) for error in self._errors]
