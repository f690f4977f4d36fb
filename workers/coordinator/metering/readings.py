"""What one worker's supervisor has last said of it, and asking it again."""

import asyncio
import time
from collections.abc import Sequence
from typing import Any

from workers.coordinator.core.workers import Worker
from workers.protocol import messages
from workers.protocol.views import Frame, Sample

SHORTEST_SPAN = 0.25
"""The system counts CPU time in hundredths of a second, so a rate over less than this is noise."""
_ASLEEP = 0.02
"""Of one CPU. A supervisor that watches a call uses less."""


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
        """How long it is known to have used no CPU, counting from `since` at the earliest."""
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
        """All who ask share one question, so that none pile up for a worker that is silent."""
        if answer not in self._awaited:
            self._awaited[answer] = asyncio.get_running_loop().create_future()
            self._worker.line.command(question)
        return self._awaited[answer]

    def _note(self, sample: Sample, now: float) -> None:
        # The count falls where a process ends without passing its share on.
        self.cpu_seconds += max(0.0, sample.cpu_seconds - self.last.cpu_seconds)
        self.peak_memory = max(self.peak_memory, sample.memory)
        self.last, self.last_at = sample, now
        if self.first is None:
            self.first, self._mark = sample, (now, self.cpu_seconds)
        elif sample.memory and (span := now - self._mark[0]) >= SHORTEST_SPAN:
            self.cpu_rate, self.rate_span = (self.cpu_seconds - self._mark[1]) / span, span
            self._mark = now, self.cpu_seconds
            self._awake_at = now if self.cpu_rate > _ASLEEP else self._awake_at
