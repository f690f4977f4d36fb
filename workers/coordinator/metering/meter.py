"""Where one worker's time goes. It sees every answer, so the way of a quick call through it is kept short."""

import asyncio
import re
import time
from collections.abc import Sequence
from time import monotonic
from typing import Any

from workers.coordinator.core.workers import Worker, WorkerState
from workers.coordinator.metering.accounts import Accounts, Work, WorkerSource
from workers.protocol import messages
from workers.protocol.calls import SLOW_FROM, CallSpec, CallState, Fault
from workers.protocol.parcel import Parcel, headline_of
from workers.protocol.views import LOST, START_UP, Bar, Example, Frame, Lane, ManagerUsage, Sample, Shares

# What one worker's supervisor has last said of it, and asking it again.

SHORTEST_SPAN = 0.25
"""The fewest seconds for a CPU rate. The system counts in hundredths, so a rate over less is noise."""
_ASLEEP = 0.02
"""The share of one CPU below which a worker is asleep. A supervisor that watches a call uses less."""


class Readings:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self.first: Sample | None = None
        self.last, self.last_at = Sample(), worker.joined_at
        self.cpu_seconds = 0.0
        self.cpu_rate: float | None = None
        self.rate_span = 0.0
        """The seconds over which that rate was taken."""
        self.peak_memory = 0
        self._mark = 0.0, 0.0
        self._asked_at = self._awake_at = worker.joined_at
        self._awaited: dict[int, asyncio.Future[Any]] = {}

    @property
    def unanswered_for(self) -> float:
        return time.monotonic() - self._asked_at if messages.SAMPLE in self._awaited else 0.0

    @property
    def item_age(self) -> float:
        """The longest that the running item or call can have run."""
        return self.last.seconds + time.monotonic() - self.last_at

    def asleep_for(self, since: float) -> float:
        """How long the worker is known to have used no CPU, counting from `since` at the earliest."""
        return self.last_at - max(self._awake_at, since) if self.last.memory else 0.0

    def sample(self) -> asyncio.Future[Any]:
        if messages.SAMPLE not in self._awaited:
            self._asked_at = time.monotonic()
        return self._ask(messages.PROBE, messages.SAMPLE)

    def dump(self) -> asyncio.Future[Sequence[Frame]]:
        return self._ask(messages.DUMP, messages.STACK)

    def hear(self, kind: int, fields: Any) -> None:
        if kind == messages.SAMPLE:
            self._note(Sample(*fields), time.monotonic())
        if (answer := self._awaited.pop(kind, None)) is not None:
            answer.set_result(fields)

    def _ask(self, question: int, answer: int) -> asyncio.Future[Any]:
        """Ask the supervisor. All who ask share one question, so that none pile up for a worker that is silent."""
        if answer not in self._awaited:
            self._awaited[answer] = asyncio.get_running_loop().create_future()
            self._worker.line.command(question)
        return self._awaited[answer]

    def _note(self, sample: Sample, now: float) -> None:
        # The count falls where a process ends without passing its share on.
        self.cpu_seconds += max(0.0, sample.cpu_seconds - self.last.cpu_seconds)
        self.peak_memory = max(self.peak_memory, sample.memory, sample.peak_memory)
        self.last, self.last_at = sample, now
        if self.first is None:
            self.first, self._mark = sample, (now, self.cpu_seconds)
        elif sample.memory and (span := now - self._mark[0]) >= SHORTEST_SPAN:
            self.cpu_rate, self.rate_span = (self.cpu_seconds - self._mark[1]) / span, span
            self._mark = now, self.cpu_seconds
            self._awake_at = now if self.cpu_rate > _ASLEEP else self._awake_at


# The meter

_GATHERED = 0.05
"""Calls of one function that end within this many seconds are booked together."""
_NO_WORK: Work = "", 0
_VALUE = messages.VALUE
_OUT_OF_MEMORY = re.compile(r"out.of.memory", re.IGNORECASE)


class Meter:
    # What has been gathered and not yet booked: see `_begin`.
    _quick_name: str | None
    _gather_until: float
    _runs: int
    _seconds: float

    def __init__(
        self, worker: Worker, source: WorkerSource, accounts: Accounts, resting: set["Meter"], local: bool
    ) -> None:
        """`resting` is shared: it holds the meters of workers that are out of work while others still have some."""
        self.worker, self.source, self.readings = worker, source, Readings(worker)
        self._accounts, self._resting, self._is_local = accounts, resting, local
        self._seen_running = worker.allocation.running_for
        self.is_busy = False
        self.since = self._before = self._woke_at = worker.joined_at
        """When the worker last answered or was woken: so about when its running call began."""
        self._occupied = self._in_calls = self._setting_up = self._tail = self._lost = 0.0
        self._ran_out_of_memory = False
        self._borrowed = 0.0
        """The CPU seconds of the other workers that its calls have held."""
        self._begin(_NO_WORK, 0.0)
        source.workers += 1
        source.most_workers = max(source.most_workers, source.workers)

    def wake(self) -> None:
        """Note that the worker had no calls, and has been sent some."""
        accounts, source = self._accounts, self.source
        self.is_busy = True
        self.since = self._woke_at = monotonic()
        if accounts.busy:
            self._resting.discard(self)
        else:
            accounts.busy_since = self.since
            if not accounts.is_watched:
                accounts.on_work()
        accounts.busy += 1
        source.busy += 1

    def rest(self) -> None:
        """Note that the worker has no calls."""
        if not self.is_busy:
            return
        self.is_busy, accounts = False, self._accounts
        self._occupied += self.since - self._woke_at
        self.source.busy -= 1
        accounts.busy -= 1
        if not accounts.busy:
            while self._resting:
                other = self._resting.pop()
                other._tail += max(0.0, self.since - other.since)
        elif self._work is not _NO_WORK or self._in_calls:
            self._resting.add(self)

    def answered(self, answers: Sequence[Any]) -> None:
        """Count the worker's answers. Call it before the core hears of them."""
        now = monotonic()
        self._before, self.since = self.since, now
        sent, name = self.worker.queue.sent, self._quick_name if now < self._gather_until else None
        runs, total = 0, 0.0
        for ticket, outcome, payload, seconds, peak_memory in answers:
            try:
                spec = sent[ticket].spec
            except KeyError:
                continue
            if spec.name == name and outcome <= _VALUE and not peak_memory and type(spec.arguments) is bytes:
                runs += 1
                total += seconds
            elif outcome != messages.SKIPPED:
                self._runs, self._seconds, runs, total = self._runs + runs, self._seconds + total, 0, 0.0
                self._note(spec, outcome, payload, seconds, peak_memory, sent[ticket].state is CallState.STOPPING)
                name = self._quick_name
        self._runs += runs
        self._seconds += total
        self._ended = now

    def runner_died(self, ticket: int, item: int, fault: int, cause: str, peak_memory: int) -> None:
        self._ran_out_of_memory |= _OUT_OF_MEMORY.search(cause) is not None
        if fault == Fault.NOBODY:
            return
        call = self.worker.queue.sent.get(ticket)
        if call is None:
            self._accounts.note_error(self.worker.id, None, None, cause)
            return
        text = self._accounts.note_error(self.worker.id, call.spec.name, item_of(call.spec, item), cause)
        if call.spec.name:
            totals = self._accounts.function(call.spec.name)
            totals.peak_memory = max(totals.peak_memory, peak_memory)
            if call.spec.items is None:  # a map tells of its items itself
                self._accounts.note_failure(Example(call.spec.name, None, "", error=text))
        self._lose(monotonic() - self.since, text, call.spec, item)

    def timed_out(self, seconds: float) -> None:
        """Book as lost the seconds of an answered batch that went to an item which timed out."""
        self.book()
        seconds = min(seconds, self._in_calls)
        self._in_calls, self._lost = self._in_calls - seconds, self._lost + seconds

    def close(self) -> None:
        """Finish the worker's accounts, as its link has closed."""
        worker = self.worker
        text = f"the worker was lost: {worker.cause or 'its link closed'}"
        if not worker.is_dismissed:
            self._accounts.note_error(worker.id, None, None, text)
        self._ran_out_of_memory |= _OUT_OF_MEMORY.search(text) is not None
        if (call := next(iter(worker.queue.sent.values()), None)) is not None:
            self._lose(monotonic() - self.since, "" if worker.is_dismissed else text, call.spec)
        self.book()
        self.rest()
        self._resting.discard(self)
        self.source.workers -= 1
        self.source.former = self.source.usage([self.usage()])
        self._accounts.timeline.retire(self.lane())

    def book(self) -> None:
        """Add what has been gathered to the accounts."""
        (name, map_key), runs, seconds = self._work, self._runs, self._seconds
        if runs:
            accounts, totals = self._accounts, self._accounts.function(name)
            totals.runs, totals.seconds = totals.runs + runs, totals.seconds + seconds
            totals.single_calls += 0 if map_key else runs
            totals.peak_memory = max(totals.peak_memory, self._peak_memory)
            accounts.note_pace(self._work, runs, seconds, max(self._longest, seconds / runs), self._ended)
            self._in_calls += seconds
            self._draw(self._started, self._ended, totals.name, runs, seconds, self._error, self._first_item)
        self._begin(_NO_WORK, 0.0)

    def usage(self) -> ManagerUsage:
        """The worker's usage so far, the running call included. Call `book` first."""
        now, worker, readings, sample = monotonic(), self.worker, self.readings, self.readings.last
        began, cpus = self._allocated_at(), sample.cpus
        running = now - self.since if self.is_busy else 0.0
        occupied = self._occupied + (now - self._woke_at if self.is_busy else 0.0)
        in_calls = self._in_calls + (running if self._is_at_work() else 0.0)
        setting_up = self._setting_up + (0.0 if self._is_at_work() else running)
        work = offered = in_calls * cpus + self._borrowed
        if readings.first is not None and sample.memory and in_calls:
            used = readings.cpu_seconds - readings.first.cpu_seconds
            work = min(work, used * in_calls / (in_calls + self._lost))
        lent = self._accounts.lent[worker.id]
        times = (
            worker.joined_at - began + setting_up,
            occupied - in_calls - setting_up - self._lost,
            now
            - worker.joined_at
            - occupied
            - lent
            - (tail := min(self._tail, max(now - worker.joined_at - occupied - lent, 0))),
            tail,
            self._lost,
        )
        return self.source.former._replace(
            cpus=cpus,
            queue_wait=began - worker.order.placed_at if self.source.former.asked.is_scheduler else 0.0,
            lifetime=now - began,
            peak_memory=max(readings.peak_memory, worker.peak_memory + sample.supervisor_memory),
            cpu_seconds=readings.cpu_seconds,
            shares=Shares(work, offered - work, *(max(0.0, seconds) * cpus for seconds in times)),
            ran_out_of_memory=self._ran_out_of_memory,
            has_lent=bool(lent or self._borrowed),
        )

    def lane(self) -> Lane:
        """The worker's lane, with a bar for the running call alone: the timeline has the others."""
        worker, zero, now = self.worker, self._accounts.began, monotonic()
        call = worker.queue.running if self.is_busy and self._is_at_work() else None
        span = self.since - zero, now - zero
        bars = [Bar(*span, call.spec.name, 1, now - self.since, "", item_of(call.spec, 0))] if call else []
        return Lane(worker.id, worker.host, self._allocated_at() - zero, now - zero, bars)

    def _is_at_work(self) -> bool:
        queue = self.worker.queue
        return queue.running is not None and _is_work(queue.running.spec) and not queue.is_setting_up

    def _allocated_at(self) -> float:
        """An estimate of when the worker's job started. Asking the scheduler would cost more than it is worth."""
        worker = self.worker
        if self._is_local:
            return worker.order.placed_at
        age = self.readings.first.age if self.readings.first else 0.0
        return max(worker.order.placed_at, worker.joined_at - max(age, self._seen_running))

    def _begin(self, work: Work, started: float) -> None:
        self._work, self._started, self._ended = work, started, self.since
        self._gather_until = started + _GATHERED
        self._quick_name = None if work is _NO_WORK or work[1] else work[0]
        self._runs = self._peak_memory = 0
        self._seconds = self._longest = 0.0
        self._error = ""
        self._first_item: int | None = None

    def _note(self, spec: CallSpec, outcome: int, payload: Any, seconds: float, peak: int, stopped: bool) -> None:
        now, accounts = self.since, self._accounts
        if not _is_work(spec) or self.worker.state in (WorkerState.STARTING, WorkerState.RESTARTING):
            self.book()
            seconds, self._before = now - self._before, now  # with the wait for a new runner
            self._setting_up += seconds
            self._draw(now - seconds, now, START_UP, 0, seconds, "")
            return
        for other in self.worker.queue.holds[1:]:
            self._borrowed += seconds * other.share.cpus
            accounts.lent[other.id] += seconds
            start, end = now - seconds - accounts.began, now - accounts.began
            accounts.timeline.add(other.id, Bar(start, end, f"(held by worker {self.worker.id})", 0, seconds, ""))
        error = ""
        if outcome > _VALUE and outcome != messages.REQUEUED and not stopped:
            text = "it ran past its timeout" if outcome == messages.TIMED_OUT else headline_of(payload)
            error = accounts.note_error(self.worker.id, spec.name, None, text)
            if spec.items is None:
                kind = "CallTimeout: " * (outcome == messages.TIMED_OUT)
                accounts.note_failure(Example(spec.name, None, "", seconds, kind + error))
        elif spec.items is None and seconds >= SLOW_FROM:
            accounts.note_slow(Example(spec.name, None, "", seconds))
        if outcome == messages.TIMED_OUT or (stopped and outcome > _VALUE):
            self._lose(seconds, error, spec)
            return
        work = spec.name, spec.items[0] if spec.items else 0
        if work != self._work or now >= self._gather_until:
            self.book()
            self._begin(work, now - seconds)
            self._first_item = item_of(spec, 0)
        runs = spec.size or 1
        self._runs, self._seconds, self._ended = self._runs + runs, self._seconds + seconds, now
        self._longest, self._peak_memory = max(self._longest, seconds / runs), max(self._peak_memory, peak)
        self._error = error or self._error
        source = self.source
        source.most_busy = max(source.most_busy, source.busy)
        if type(spec.arguments) is Parcel:
            accounts.function(spec.name).repeats.note(spec.arguments)

    def _lose(self, seconds: float, why: str, spec: CallSpec, place: int = 0) -> None:
        self.book()
        self.since = monotonic()
        self._lost += seconds
        if _is_work(spec):
            totals = self._accounts.function(spec.name)
            totals.runs, totals.seconds = totals.runs + 1, totals.seconds + seconds
        self._draw(self.since - seconds, self.since, LOST, 0, seconds, why, item_of(spec, max(place, 0)))

    def _draw(self, start: float, end: float, *fields: Any) -> None:
        zero = self._accounts.began
        self._accounts.timeline.add(self.worker.id, Bar(start - zero, end - zero, *fields))


def _is_work(spec: CallSpec) -> bool:
    """Whether the call is the user's work, as opposed to setting a worker up, as `everywhere` does."""
    return bool(spec.name) and not spec.flags & messages.CHORE


def item_of(spec: CallSpec, place: int) -> int | None:
    """The index in its map of the item at this place in a batch."""
    if spec.items is None:
        return None
    indices = spec.items[1]
    return indices + place if isinstance(indices, int) else indices[min(place, len(indices) - 1)]
