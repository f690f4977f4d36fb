"""What becomes of a map's items: which go into the next batch, and which run again after an error or a loss.

It has no I/O and no clock, and opens no payload. A script's map and the coordinator's named map are both this engine.
"""

import heapq
import itertools
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from workers.errors import WorkerLost
from workers.maps.sizing import Sizer
from workers.observe.tail import Tail
from workers.protocol import messages
from workers.protocol.calls import (
    LARGER_GROUP,
    SLOW_FROM,
    SLOWEST_KEPT,
    Attempts,
    Call,
    CallSpec,
    Fault,
    RerunVerdict,
    requeued_too_often,
)
from workers.protocol.parcel import Payload

# Some items of a map, the call that runs them, and what is known of an item that has had trouble.

_numbers = itertools.count()


class Span(NamedTuple):
    """Some items, with their positions in the map."""

    indices: Sequence[int]
    items: Sequence[Any]

    def part(self, start: int, stop: int | None = None) -> "Span":
        return Span(self.indices[start:stop], self.items[start:stop])


class ItemHistory(Attempts):
    """What is known of an item that has had trouble. The item runs by itself from then on."""

    failures = 0
    checkpoint: Payload | None = None
    larger_group: str | None = None
    """The group in which the item runs since it ran out of memory."""


class Batch(Call):
    worker: int | None = None
    checkpoint_item = 0

    def __init__(self, spec: CallSpec, span: Span) -> None:
        self.spec, self.span, self.number = spec, span, next(_numbers)
        self.output: Tail | None = None

    def starting(self, worker: int) -> bool:
        self.worker = worker
        return True

    def logs(self, copied: Iterable[tuple[int, str]]) -> list[tuple[int, str]]:
        """What each item has printed, by its index. For a lone one, that includes what compiled code wrote."""
        if self.output and self.spec.size == 1:
            return [(index, self.output.text()) for index in self.span.indices]
        return [(self.span.indices[at], text) for at, text in copied if at < len(self.span.indices)]

    def printed(self, data: bytes) -> None:
        self.output = self.output or Tail()
        self.output.append(data if self.spec.size == 1 else b"")

    def returned(self) -> None:
        self.worker = None

    def saved(self, item: int, checkpoint: Payload) -> None:
        self.checkpoint_item = item
        super().saved(item, checkpoint)


# The engine


def longest_first(indices: Sequence[int], seconds: Mapping[int, float]) -> list[int]:
    """The indices, with the longest item first. One whose time is not known counts as an average one."""
    usual = sum(seconds.values()) / len(seconds)
    return sorted(indices, key=lambda index: -seconds.get(index, usual))


class MapEngine(ABC):
    sizer: Sizer
    retries = 0

    def __init__(self) -> None:
        self.out: set[Batch] = set()
        """The batches that have been sent, and not come back."""
        self.again: deque[Span] = deque()
        """Items that go before any new one."""
        self.left = 0
        """How many items `again` holds."""
        self.delayed: list[tuple[float, int, Span]] = []
        """A heap of the items that wait for a retry, as (time due, index, item)."""
        self.histories: dict[int, ItemHistory] = {}
        self._has_outgrown = False
        self._longest = [SLOW_FROM] * SLOWEST_KEPT

    @abstractmethod
    def decide_on(self, item: Span, error: Exception, *, may_retry: bool) -> None:
        """Decide what becomes of an item that has failed. Sooner or later this leads to `retry_at`, or to its end."""

    @abstractmethod
    def cannot_run(self, batch: Batch, error: Exception) -> None:
        """Handle a batch that no worker can or may run."""

    def runner_died_in(self, item: Span, worker: int) -> None:  # noqa: B027
        """Handle a runner's death during this item. That worker may still have the item's folder."""

    # Sending

    @property
    def has_room(self) -> bool:
        """Whether another batch may be sent.

        Batches for larger workers do not count, or the pool's own would idle while these are queued.
        """
        elsewhere = sum(self._larger_group_of(one.span) is not None for one in self.out) if self._has_outgrown else 0
        return len(self.out) - elsewhere < self.sizer.window

    def run_later(self, span: Span) -> None:
        if span.items:
            self.again.appendleft(span)
            self.left += len(span.items)

    def take_again(self, size: int) -> Span:
        span = self.again.popleft()
        if len(span.items) > size:
            self.again.appendleft(span.part(size))
            span = span.part(0, size)
        self.left -= len(span.items)
        return span

    def drop_unsent(self) -> None:
        self.again.clear()
        self.delayed.clear()
        self.left = 0

    def retry_at(self, moment: float, item: Span) -> None:
        heapq.heappush(self.delayed, (moment, item.indices[0], item))

    def release_retries(self, now: float) -> None:
        while self.delayed and self.delayed[0][0] <= now:
            self.again.append(heapq.heappop(self.delayed)[2])
            self.left += 1

    def with_history(self, spec: CallSpec, span: Span) -> CallSpec:
        if (history := self.histories.get(span.indices[0])) is None:
            return spec
        flags = spec.flags | (messages.FRESH if history.needs_fresh_runner else 0)
        if history.larger_group is not None:
            spec = spec._replace(target=history.larger_group, behind=0)
        return spec._replace(flags=flags, checkpoint=history.checkpoint, alone=True)

    @property
    def running(self) -> list[int]:
        """For each worker the first item of its oldest batch. The others have only been sent ahead."""
        first: dict[int, tuple[int, int]] = {}
        for batch in self.out.copy():
            if (worker := batch.worker) is not None and batch.span.indices:
                own = batch.number, batch.span.indices[0]
                first[worker] = min(first.get(worker, own), own)
        return [index for _, index in first.values()]

    # What comes back

    def on_shortened(self, batch: Batch, keep: int) -> None:
        self.run_later(batch.span.part(keep))
        batch.span = batch.span.part(0, keep)
        self.sizer.overran()

    def answered(self, batch: Batch, ran: int, seconds: float, size: int) -> None:
        """Note that the batch's first `ran` items have run. The caller then passes the failed ones to `note_errors`."""
        self.out.discard(batch)
        self.sizer.measured(ran, seconds, max(size, len(batch.spec.arguments)))
        self.run_later(batch.span.part(ran))

    def is_among_slowest(self, seconds: float) -> bool:
        """Whether an item that took this long is among the slowest so far. Ask once for each item."""
        return heapq.heappushpop(self._longest, seconds) < seconds

    def note_errors(self, batch: Batch, errors: Iterable[tuple[int, Exception | None]]) -> None:
        """Handle a batch's errors, given as (the item's place in the batch, error). None stands for `Requeue`."""
        for at, error in errors:
            item = self._single(batch, at)
            if error is None:
                self._follow(self.histories[item.indices[0]].requeued(), item, requeued_too_often())
            else:
                self.item_failed(item, error)

    def item_failed(self, item: Span, error: Exception) -> None:
        history = self.histories.setdefault(item.indices[0], ItemHistory())
        history.failures += 1
        self.decide_on(item, error, may_retry=history.failures <= self.retries)

    def succeeded(self, indices: Sequence[int]) -> None:
        if len(indices) == 1:  # an item with a history runs alone
            self.histories.pop(indices[0], None)

    def on_loss(self, batch: Batch, error: Exception, fault: Fault, item: int) -> None:
        """Handle a lost batch. `item` is the place of the item that was running, or -1 if that is not known."""
        self.out.discard(batch)
        span, larger_group = batch.span, vars(error).pop(LARGER_GROUP, None)
        if larger_group is not None and item >= 0:
            self.run_later(running := self._all_but(batch, item))
            history = self.histories[running.indices[0]]
            history.larger_group, history.strikes, self._has_outgrown = larger_group, 0, True
        elif fault is Fault.FINAL and self._larger_group_of(span) is not None:
            lack = WorkerLost(f"The item ran out of memory, and got no worker with more. {error}")
            self.decide_on(span, lack, may_retry=False)
        elif fault is Fault.FINAL:
            self.cannot_run(batch, error)
        else:
            self.cut_off(batch, error, fault, item)

    def cut_off(self, batch: Batch, error: Exception, fault: Fault, item: int) -> None:
        if item < 0 and fault is Fault.SUSPECT:  # any of them may have done it: each runs alone until that shows
            for at in reversed(range(len(batch.span.items))):
                self.run_later(self._single(batch, at))
        elif item < 0 and batch.spec.checkpoint is None:
            self.run_later(batch.span)
        else:
            running = self._all_but(batch, batch.checkpoint_item if item < 0 else item)
            if batch.worker is not None and fault in (Fault.CRASH, Fault.MAYBE_A_LEAK, Fault.TIMEOUT):
                self.runner_died_in(running, batch.worker)
            verdict = self.histories[running.indices[0]].cut_off(fault, repeatable=True)
            self.item_failed(running, error) if fault is Fault.TIMEOUT else self._follow(verdict, running, error)

    def _all_but(self, batch: Batch, at: int) -> Span:
        """Have all of the batch's items run again but the one at this place, and return that one."""
        at = min(at, len(batch.span.items) - 1)
        self.run_later(batch.span.part(at + 1))
        self.run_later(batch.span.part(0, at))
        return self._single(batch, at)

    def _single(self, batch: Batch, at: int) -> Span:
        """One item of the batch, with its history brought up to date."""
        history = self.histories.setdefault(batch.span.indices[at], ItemHistory())
        if batch.spec.checkpoint is not None and batch.checkpoint_item == at:
            if batch.spec.checkpoint is not history.checkpoint:
                history.made_progress()
            history.checkpoint = batch.spec.checkpoint
        return batch.span.part(at, at + 1)

    def _larger_group_of(self, span: Span) -> str | None:
        history = self.histories.get(span.indices[0]) if span.indices else None
        return None if history is None else history.larger_group

    def _follow(self, verdict: RerunVerdict, item: Span, error: Exception) -> None:
        if verdict is RerunVerdict.RUN_AGAIN:
            self.run_later(item)
        else:
            self.decide_on(item, error if verdict is RerunVerdict.FAILED else requeued_too_often(), may_retry=False)
