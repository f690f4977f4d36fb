"""Which of a map's items run again, and how. It opens no payload, so a caller and a coordinator can both run a map."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from workers.execution.policy import Attempts, Verdict, requeued_too_often
from workers.protocol import messages
from workers.protocol.calls import Call, CallSpec, Fault
from workers.protocol.parcel import Payload


class Span(NamedTuple):
    """Some items, with their positions in the map."""

    indices: Sequence[int]
    items: Sequence[Any]

    def part(self, start: int, stop: int | None = None) -> "Span":
        return Span(self.indices[start:stop], self.items[start:stop])


class History(Attempts):
    """Of an item that has had trouble. It runs by itself from then on."""

    failures = 0
    checkpoint: Payload | None = None


class Batch(Call):
    worker: int | None = None
    checkpoint_item = 0

    def __init__(self, spec: CallSpec, span: Span) -> None:
        self.spec, self.span = spec, span

    def starting(self, worker: int) -> bool:
        self.worker = worker
        return True

    def returned(self) -> None:
        self.worker = None

    def saved(self, item: int, checkpoint: Payload) -> None:
        self.checkpoint_item = item
        super().saved(item, checkpoint)


class ItemRules(ABC):
    def __init__(self) -> None:
        self._again: deque[Span] = deque()
        """These go before any new item."""
        self._histories: dict[int, History] = {}

    @abstractmethod
    def _item_failed(self, item: Span, error: Exception) -> None:
        """It may have retries left."""

    @abstractmethod
    def _give_up(self, item: Span, error: Exception) -> None: ...

    def _take_again(self, size: int) -> Span:
        span = self._again.popleft()
        if len(span.items) <= size:
            return span
        self._again.appendleft(span.part(size))
        return span.part(0, size)

    def _with_history(self, spec: CallSpec, span: Span) -> CallSpec:
        if (history := self._histories.get(span.indices[0])) is None:
            return spec
        flags = spec.flags | (messages.FRESH if history.needs_fresh_runner else 0)
        return spec._replace(flags=flags, checkpoint=history.checkpoint, alone=True)

    def _shorten(self, batch: Batch, keep: int) -> None:
        self._run_later(batch.span.part(keep))
        batch.span = batch.span.part(0, keep)

    def _after_loss(self, batch: Batch, error: Exception, fault: Fault, item: int) -> None:
        span = batch.span
        if item < 0 and fault is Fault.SUSPECT:  # any of them may have done it: each runs alone until that shows
            for at in reversed(range(len(span.items))):
                self._run_later(self._single(batch, at))
            return
        if item < 0 and batch.spec.checkpoint is None:
            self._run_later(span)
            return
        at = min(batch.checkpoint_item if item < 0 else item, len(span.items) - 1)
        self._run_later(span.part(at + 1))
        self._run_later(span.part(0, at))
        running = self._single(batch, at)
        verdict = self._histories[running.indices[0]].cut_off(fault, repeatable=True)
        self._item_failed(running, error) if fault is Fault.TIMEOUT else self._follow(verdict, running, error)

    def _requeue(self, item: Span) -> None:
        self._follow(self._histories[item.indices[0]].requeued(), item, requeued_too_often())

    def _may_retry(self, item: Span, retries: int) -> bool:
        """Counts one more failure."""
        history = self._histories.setdefault(item.indices[0], History())
        history.failures += 1
        return history.failures <= retries

    def _run_later(self, span: Span) -> None:
        if span.items:
            self._again.appendleft(span)

    def _single(self, batch: Batch, at: int) -> Span:
        """One item of the batch, with its history brought up to date."""
        history = self._histories.setdefault(batch.span.indices[at], History())
        if batch.spec.checkpoint is not None and batch.checkpoint_item == at:
            if batch.spec.checkpoint is not history.checkpoint:
                history.made_progress()
            history.checkpoint = batch.spec.checkpoint
        return batch.span.part(at, at + 1)

    def _follow(self, verdict: Verdict, item: Span, error: Exception) -> None:
        if verdict is Verdict.RUN_AGAIN:
            self._run_later(item)
        else:
            self._give_up(item, error if verdict is Verdict.FAILED else requeued_too_often())
