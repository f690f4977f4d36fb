"""The totals of a run, to which each worker's meter adds. However long the run, they take bounded memory."""

import collections
import heapq
import re
import time
from collections import deque
from collections.abc import Callable

from managers.base import ClusterManager
from workers.protocol.calls import SLOWEST_KEPT
from workers.protocol.parcel import Parcel
from workers.protocol.views import Asked, Bar, ErrorView, Example, Failures, FunctionUsage, Lane, ManagerUsage

# What each worker did when, in bounded memory: the longer the run, the coarser the bars.

_MOST_BARS = 20_000
_BARS_FOR_EACH_WORKER = 4
_FORMER_WORKERS = 2000
_FIRST_GRAIN = 0.1


class Timeline:
    def __init__(self) -> None:
        self._bars: dict[int, list[Bar]] = {}
        self._former: deque[Lane] = deque()
        self._count = 0
        self._grain = 0.0
        """Neighbours that together span no more seconds than this become one bar."""

    def add(self, worker: int, bar: Bar) -> None:
        self._count += self._append(self._bars.setdefault(worker, []), bar)
        if self._count > (limit := _MOST_BARS + _BARS_FOR_EACH_WORKER * len(self._bars)):
            while self._count > limit // 2:
                self._coarsen()

    def retire(self, lane: Lane) -> None:
        self._former.append(lane)
        if len(self._former) > _FORMER_WORKERS:
            self._count -= len(self._bars.pop(self._former.popleft().worker, ()))

    def lanes(self, present: list[Lane]) -> list[Lane]:
        """The lanes of all workers, former and present. The `present` ones bring the bars of calls that still run."""
        lanes = (
            lane._replace(bars=[*self._bars.get(lane.worker, ()), *lane.bars]) for lane in (*self._former, *present)
        )
        return sorted(lanes)

    def _append(self, bars: list[Bar], bar: Bar) -> bool:
        """Add the bar, or merge it into the last one. Returns whether there is one more."""
        if not bars or bar.end - bars[-1].start > self._grain:
            bars.append(bar)
            return True
        last = bars[-1]
        name = last.name if last.seconds >= bar.seconds else bar.name
        totals = last.runs + bar.runs, last.seconds + bar.seconds
        bars[-1] = Bar(
            last.start, bar.end, name, *totals, bar.error or last.error, last.item if name == last.name else None
        )
        return False

    def _coarsen(self) -> None:
        self._grain, self._count = 2 * self._grain or _FIRST_GRAIN, 0
        for worker, bars in self._bars.items():
            self._bars[worker] = fewer = list[Bar]()
            self._count += sum(self._append(fewer, bar) for bar in bars)


# Noticing that a function is sent the same large argument again and again, without opening its payload.

_LARGE = 256 << 10
_SNIPPET = 128
_SHIFT = 4096
"""How many bytes the small arguments before a large one may move it."""


class Repeats:
    def __init__(self) -> None:
        self.count = self.size = 0
        self._snippets: list[bytes] = []

    def note(self, arguments: Parcel) -> None:
        part = max(arguments.parts, key=len)
        if len(part) < _LARGE:
            return
        places = [len(part) * fifth // 5 for fifth in range(1, 5)]
        windows = (bytes(part[at - _SHIFT : at + _SHIFT]) for at in places)
        if self._snippets and all(snippet in window for snippet, window in zip(self._snippets, windows, strict=True)):
            self.count, self.size = self.count + 1, self.size + len(part)
        self._snippets = [bytes(part[at : at + _SNIPPET]) for at in places]


# The workers of equal managers, counted together, so that a report can say what to ask for next time.

_PRIVATE = ("env", "setup", "prefix", "ssh_command")
"""The options that a report hides. They may hold secrets, and a report is made to be passed around."""
_LONGEST_VALUE = 60


class WorkerSource:
    def __init__(self, asked: Asked) -> None:
        self.workers = self.busy = self.most_workers = self.most_busy = 0
        self.former = ManagerUsage(asked)
        """The usage of the workers that are gone."""

    def usage(self, present: list[ManagerUsage]) -> ManagerUsage:
        total = self.former._replace(most_workers=self.most_workers, most_busy=self.most_busy)
        for one in present:
            total = total._replace(
                cpus=max(total.cpus, one.cpus),
                queue_wait=max(total.queue_wait, one.queue_wait),
                lifetime=max(total.lifetime, one.lifetime),
                peak_memory=max(total.peak_memory, one.peak_memory),
                cpu_seconds=total.cpu_seconds + one.cpu_seconds,
                shares=total.shares.plus(one.shares),
                ran_out_of_memory=total.ran_out_of_memory or one.ran_out_of_memory,
                has_lent=total.has_lent or one.has_lent,
            )
        return total


def asked_of(manager: ClusterManager) -> Asked:
    args, options = manager.made_with
    given = [*(("", value) for value in args), *options.items()]
    shown = tuple((name, _as_source(name, value)) for name, value in given if value is not None)
    is_scheduler = "memory" in manager.option_types.__annotations__ and hasattr(manager, "partition")
    kind = repr(manager).partition("(")[0]
    return Asked(kind, shown, is_scheduler, manager.memory, manager.uses_own_job, manager.reserves_memory)


def _as_source(name: str, value: object) -> str:
    members = value if isinstance(value, list | tuple) else [value]
    if name in _PRIVATE or not all(type(one) in (str, int, float, bool) for one in members):
        return "..."
    text = repr(value) if '"' in repr(value) else repr(value).replace("'", '"')
    return text if len(text) <= _LONGEST_VALUE else "..."


# The accounts

_MOST_FUNCTIONS = 256
_OTHERS = "(other functions)"
_ERRORS_KEPT = 20
_LONGEST_ERROR = 300
_MOST_KINDS, _EXAMPLES = 50, 5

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
        self.lent: collections.defaultdict[int, float] = collections.defaultdict(float)
        """The seconds for which each worker was held by other workers' calls."""
        self.began = time.monotonic()
        self.timeline = Timeline()
        self.functions: dict[str, FunctionTotals] = {}
        self.busy = 0
        """How many workers have calls."""
        self.busy_since = 0.0
        """When the present spell of work began: the last moment at which none had any."""
        self.on_work, self.is_watched = on_work, False
        """The callback for when a spell of work begins, and whether somebody is watching already, which skips it."""
        self.failures: dict[tuple[str, str], Failures] = {}
        self.slowest: list[Example] = []
        self._paces: dict[Work, Pace] = {}
        self._errors: deque[ErrorView] = deque(maxlen=_ERRORS_KEPT)

    def function(self, name: str) -> FunctionTotals:
        if name not in self.functions:
            name = name if len(self.functions) < _MOST_FUNCTIONS else _OTHERS
            self.functions.setdefault(name, FunctionTotals(name))
        return self.functions[name]

    def pace(self, work: Work) -> Pace:
        """The work's pace in the present spell only, as its function may have had quite different arguments earlier."""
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
        """Add an error to the recent ones. Returns the text as it is kept."""
        text = text.strip().partition("\n")[0][:_LONGEST_ERROR]
        self._errors.appendleft(ErrorView(time.monotonic(), worker, name or None, item, text))
        return text

    def note_failure(self, example: Example) -> None:
        """Count the failure of a call, or of an item that will not be tried again."""
        self.function(example.function).failures += 1
        example = example._replace(error=example.error.strip()[:_LONGEST_ERROR])
        kind = re.match(r"[\w.<>]+(?=:|$)", example.error)
        key = example.function, kind[0] if kind else "WorkerLost"
        key = key if key in self.failures or len(self.failures) < _MOST_KINDS else ("", "other errors")
        _, total, examples = self.failures.get(key, ("", 0, ()))
        self.failures[key] = Failures(key[1], total + 1, [*examples, example][:_EXAMPLES])

    def note_slow(self, example: Example) -> None:
        if len(self.slowest) < SLOWEST_KEPT or example.seconds > self.slowest[-1].seconds:
            self.slowest = heapq.nlargest(SLOWEST_KEPT, [*self.slowest, example], key=lambda one: one.seconds)

    def errors(self) -> list[ErrorView]:
        return [error._replace(age=time.monotonic() - error.age) for error in self._errors]
