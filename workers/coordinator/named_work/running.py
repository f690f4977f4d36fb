"""A named map as the coordinator runs it. Each item is a payload of its own, so none has to be opened."""

import contextlib
import re
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from workers.coordinator.core.cluster import ClusterCore
from workers.coordinator.loop import Changes, IoLoop
from workers.coordinator.named_work.log import Log
from workers.coordinator.named_work.results import Results, Sent
from workers.coordinator.named_work.store import Store
from workers.coordinator.owners import Owners
from workers.coordinator.values import Shared
from workers.execution.items import Batch, History, ItemRules, Span
from workers.execution.sizing import Sizer
from workers.protocol import messages, requests
from workers.protocol.bundles import bundle, holding, plain_target, unbundle
from workers.protocol.calls import CallSpec, CallState, Fault
from workers.protocol.named_maps import DONE, FAILED, GIVE_UP, RETRY, ItemsNeeded, MapPolicy, MapWork
from workers.protocol.parcel import Payload, Ref, function_named, headline_of
from workers.protocol.relaying import pickled

MAPS, CHECKPOINTS = "maps", "checkpoints"
"""Kinds of entry in the store."""
_RUN_BATCH = function_named("workers.api.named_batch", "run_named_batch")
_TICK = 0.25


class Failure(Exception):
    """An error that stays unopened."""

    def __init__(self, outcome: int, payload: Payload, worker: int | None, timeout: float | None) -> None:
        self.detail, self.payload = (outcome, worker, timeout), payload

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        return error if isinstance(error, Failure) else cls(messages.FAILED, pickled(error), None, None)


class Surroundings(NamedTuple):
    io: IoLoop
    core: ClusterCore
    store: Store
    announce: Callable[[requests.Request], object]
    """To the clients."""
    report: Callable[[requests.Request], object]
    """To the coordinator, as a client that runs a map does."""


class _Batch(Batch):
    def __init__(self, owner: "NamedMap", spec: CallSpec, span: Span, soon: Callable[..., object]) -> None:
        """What may send further calls is left for later, since the core is in the middle of its own work."""
        super().__init__(spec, span)
        self._owner, self._soon = owner, soon

    def starting(self, worker: int) -> bool:
        self._owner.on_starting(self, worker)
        return super().starting(worker)

    def saved(self, item: int, checkpoint: Payload) -> None:
        self._owner.on_checkpoint(self.span.indices[item], checkpoint)
        super().saved(item, checkpoint)

    def shortened(self, keep: int) -> None:
        self._soon(self._owner.on_shortened, self, keep)

    def finished(self, outcome: int, payload: Payload, seconds: float) -> None:
        self._soon(self._owner.on_answer, self, outcome, payload, seconds)

    def failed(self, error: Exception, fault: Fault, item: int) -> None:
        self._soon(self._owner.on_loss, self, error, fault, item)


class NamedMap(ItemRules):
    def __init__(
        self, around: Surroundings, name: str, map_id: str, work: MapWork, policy: MapPolicy, refs: Sequence[Ref]
    ) -> None:
        """`refs` are shared values: its code, then bundles of its items. They go once every item is done."""
        super().__init__()
        self._around, self.name, self.id, self.work, self._policy, self._refs = around, name, map_id, work, policy, refs
        self.results = Results(Log(around.store, map_id), work.total, self._cannot_write)
        self.changes, self.owners = Changes(), Owners(f"the map {name!r}")
        self.questions: dict[int, tuple[bool, Failure]] = {}
        """By item: errors that wait for a client's `retry_if` or `on_error`, and whether a retry is left."""
        self.obstacle: Failure | None = None
        """Why it cannot go on."""
        self.is_removed = False
        self._items = _items_in(refs)
        self._out: set[_Batch] = set()
        self._checkpointed: set[int] = set()
        self._delayed = self._left = 0
        self._lacks_workers = self._is_ticking = self._has_told_of_disk = False
        self._sizer = self._new_sizer()
        self._key, self._began, self._ran = int(map_id[:12], 16), time.monotonic(), 0

    @property
    def is_running(self) -> bool:
        """Whether it has a use for workers."""
        has_work = self._out or self._delayed or (self._again and self.obstacle is None)
        return self._is_ticking and bool(has_work)

    @property
    def calls(self) -> Collection[Batch]:
        return self._out

    @property
    def has_calls_to_come(self) -> bool:
        """Whether it will send more, even if none of its present calls ends."""
        is_held_up = self._out and all(batch.state is not CallState.ENDED for batch in self._out)
        return self.is_running and bool(self._delayed or not is_held_up)

    @property
    def has_items(self) -> bool:
        return bool(self._refs)

    @property
    def lacks_items(self) -> bool:
        return bool(self._again) and not self._can_run

    def supply(self, work: MapWork, refs: Sequence[Ref]) -> None:
        """Raises OSError."""
        self.work, self._refs, self._items = work._replace(uses=self.work.uses), refs, _items_in(refs)
        self.store()

    def drop_items(self) -> None:
        """With its code. If any must still run, the pmap that joins it has to supply both again."""
        if self._refs:
            self._refs, self._items = (), []
            with contextlib.suppress(OSError):
                self.store()

    def run_again(self, indices: Sequence[int], damage: Exception) -> None:
        self._around.announce(requests.Notice(f"{damage}, so {len(indices)} of its items run again."))
        self._run_later(Span(indices, indices))
        self.join()

    def store(self) -> None:
        policy = self._policy._replace(target=plain_target(self._policy.target))  # type: ignore[arg-type]
        self._around.store.put(MAPS, self.name, bundle((self.name, self.id, self.work, policy), [holding(self._refs)]))

    def recover(self, checkpoints: dict[int, Payload]) -> None:
        """Find what is left to do. Batches that an earlier coordinator sent stay with their workers."""
        running, placement = self.results.recover(), self._around.core.placement
        taken = bytearray(self.results.has_ended)
        for sent in running:
            if self._can_run and sent.worker in placement.workers:
                batch = self._batch(Span(sent.indices, sent.indices))
                batch.worker = sent.worker
                placement.inherit(placement.workers[sent.worker], sent.ticket, batch)
                for index in sent.indices:
                    taken[index] = True
        for index, checkpoint in checkpoints.items():
            self._histories.setdefault(index, History()).checkpoint = checkpoint
            self._checkpointed.add(index)
        resumed = [index for index in checkpoints if not taken[index]]
        for index in resumed:
            taken[index] = True
        for run in reversed([range(*found.span()) for found in re.finditer(b"\0+", taken)]):
            self._run_later(Span(run, run))
        for index in resumed:
            self._run_later(_item(index))

    def join(self, policy: MapPolicy | None = None) -> None:
        """Go on, also after an obstacle. With more retries than before, items that had failed run again."""
        if policy is not None and policy != self._policy:
            for index, failures in self.results.reopen(policy.retries).items():
                self._histories.setdefault(index, History()).failures = failures
                self._run_later(_item(index))
            self._policy = policy
            self._sizer = self._new_sizer()
            with contextlib.suppress(OSError):
                self.store()
            for index in list(self.questions):
                self._ask_or_decide(index, *self.questions.pop(index))
        self.obstacle, self._lacks_workers = None, False
        self._carry_on() if self._is_ticking else self._tick()

    def decide(self, index: int, verdict: int, value: Payload) -> None:
        """The first client to answer a question settles it."""
        if (question := self.questions.pop(index, None)) is None:
            return
        if verdict == RETRY:
            self._retry(index)
        elif verdict == GIVE_UP:
            self._record_failure(index, question[1])
        else:
            self._record([index], [value])
        self._carry_on()

    def remove(self) -> None:
        self.is_removed = self.owners.is_deleted = True
        for batch in list(self._out):
            self._around.core.interrupt(batch)
        self._around.store.remove(MAPS, self.name)
        self._drop_checkpoints(list(self._checkpointed))
        self.results.log.remove()
        self._report_progress(has_ended=True)
        self.changes.announce()

    # Sending

    @property
    def _can_run(self) -> bool:
        return len(self._items) == self.work.total and isinstance(next(iter(self._refs), None), Shared)

    def _new_sizer(self) -> Sizer:
        placement, policy = self._around.core.placement, self._policy
        return Sizer(lambda: placement.capacity(policy.target), {}, policy.target, policy.batch_size, None)

    def _tick(self) -> None:
        """Looks for workers that have joined, and for room on the disk."""
        self._is_ticking = not self.is_removed and not self.results.are_complete
        if self.is_removed:
            return
        self.results.write(sync=True)
        if self._lacks_workers and any(self._around.core.placement.members(self._policy.target)):
            self.obstacle, self._lacks_workers = None, False
        self._carry_on()
        self._report_progress(has_ended=not self._is_ticking)
        if self._is_ticking:
            self._around.io.loop.call_later(_TICK, self._tick)
        else:
            self.results.log.close()

    def _report_progress(self, *, has_ended: bool) -> None:
        counts = self.results.done, len(self.results.failed), self.work.total
        rate = self._ran / max(time.monotonic() - self._began, 1e-6)
        self._around.report(requests.MapProgress(self._key, self.name, *counts, rate, 0, has_ended))

    def _carry_on(self) -> None:
        self._sizer.refresh()
        if self.lacks_items and self.obstacle is None:
            text = f"The map {self.name!r} has stopped half way. Call the pmap that made it, which goes on from there."
            self.obstacle = Failure.of(ItemsNeeded(text))
        while self._again and self._in_the_pool(self._out) < self._sizer.window:
            if self.obstacle or self.results.wait_for_room:
                break
            span = self._take_again(self._sizer.size(self._left))
            self._left -= len(span.indices)
            self._around.core.placement.submit(self._batch(span))
        if self.results.done == self.work.total and self._refs:
            self.results.write(sync=True)
            self.drop_items()
        self.changes.announce()

    def _run_later(self, span: Span) -> None:
        self._left += len(span.indices)
        super()._run_later(span)

    def _batch(self, span: Span) -> _Batch:
        policy, indices = self._policy, list(span.indices)
        items = [self._items[index] for index in indices]
        spec = CallSpec(
            _RUN_BATCH,
            bundle((self.work.options, indices), [holding(self._refs[:1]), *items]),
            messages.BATCH | messages.STABLE | messages.BUNDLED,
            policy.target,
            policy.timeout,
            self.work.state,
            size=len(indices),
            behind=self._left,
            label=f"{self.work.function} {indices[0]}",
            name=self.work.function,
            items=(self._key, indices),
        )
        self._out.add(batch := _Batch(self, self._with_history(spec, span), span, self._soon))
        batch.caller = self.owners if self._around.core.generation else None  # an ordinary cluster has one script
        return batch

    def _soon(self, handler: Callable[..., None], *details: Any) -> None:
        def handle() -> None:
            if not self.is_removed:
                handler(*details)
                self._carry_on()

        self._around.io.loop.call_soon(handle)

    # What comes back

    def on_starting(self, batch: _Batch, worker: int) -> None:
        if not self.is_removed:
            ticket = self._around.core.placement.workers[worker].next_ticket
            self.results.note_sent(Sent(worker, ticket, batch.span.indices))

    def on_checkpoint(self, index: int, checkpoint: Payload) -> None:
        if not self.is_removed:
            self._around.store.put_when_possible(CHECKPOINTS, (self.id, index), bundle((self.id, index), [checkpoint]))
            self._checkpointed.add(index)

    def on_shortened(self, batch: _Batch, keep: int) -> None:
        self._shorten(batch, keep)
        self._sizer.overran()

    def on_answer(self, batch: _Batch, outcome: int, payload: Payload, seconds: float) -> None:
        self._out.discard(batch)
        if outcome != messages.VALUE:  # the function cannot be loaded, or the worker was interrupted
            self._run_later(batch.span)
            self.obstacle = Failure(outcome, payload, batch.worker, batch.spec.timeout)
            return
        outcomes, payloads = unbundle(payload)
        outcomes = outcomes[: len(batch.span.indices)]
        self._sizer.measured(len(outcomes), seconds, max(len(payload), len(batch.spec.arguments)))
        self._ran += len(outcomes)
        self._run_later(batch.span.part(len(outcomes)))
        good = [at for at, one in enumerate(outcomes) if one == messages.VALUE]
        self._record([batch.span.indices[at] for at in good], [payloads[at] for at in good])
        for at, one in enumerate(outcomes):
            if one == messages.REQUEUED:
                self._requeue(self._single(batch, at))
            elif one != messages.VALUE:
                text = headline_of(payloads[at])[:1000]
                self._around.report(requests.ItemFailed(self.work.function, batch.span.indices[at], batch.worker, text))
                self._item_failed(self._single(batch, at), Failure(one, payloads[at], batch.worker, batch.spec.timeout))

    def on_loss(self, batch: _Batch, error: Exception, fault: Fault, item: int) -> None:
        self._out.discard(batch)
        if self._moved_for_memory(batch, error, fault, item):
            return
        if fault is Fault.FINAL:
            self._run_later(batch.span)
            self.obstacle = Failure.of(error)
            self._lacks_workers = not any(self._around.core.placement.members(self._policy.target))
        else:
            self._after_loss(batch, error, fault, item)

    def _item_failed(self, item: Span, error: Exception) -> None:
        self._ask_or_decide(item.indices[0], self._may_retry(item, self._policy.retries), Failure.of(error))

    def _give_up(self, item: Span, error: Exception) -> None:
        self._ask_or_decide(item.indices[0], False, Failure.of(error))

    def _ask_or_decide(self, index: int, may_retry: bool, failure: Failure) -> None:
        if self._policy.has_retry_if if may_retry else self._policy.has_on_error:
            self.questions[index] = may_retry, failure
        elif may_retry:
            self._retry(index)
        else:
            self._record_failure(index, failure)

    def _retry(self, index: int) -> None:
        def when_due() -> None:
            self._delayed -= 1
            self._run_later(_item(index))

        self._delayed += 1
        self._around.io.loop.call_later(self._policy.retry_delay, self._soon, when_due)

    def _record(self, indices: Sequence[int], values: Sequence[Payload]) -> None:
        self.results.add(DONE, indices, values)
        if len(indices) == 1:
            self._histories.pop(indices[0], None)
        if self._checkpointed:
            self._drop_checkpoints(indices)

    def _record_failure(self, index: int, failure: Failure) -> None:
        failures = max(self._histories.pop(index, History()).failures, self._policy.retries + 1)
        self.results.add(FAILED, [index], [failure.payload], (*failure.detail, failures))

    def _drop_checkpoints(self, indices: Sequence[int]) -> None:
        for index in self._checkpointed.intersection(indices):
            self._checkpointed.remove(index)
            self._around.store.remove(CHECKPOINTS, (self.id, index))

    def _cannot_write(self, error: OSError) -> None:
        if not self._has_told_of_disk:
            self._has_told_of_disk = True
            text = (
                f"the map {self.name!r} cannot write its results to {self.results.log.folder}:"
                f" {error.strerror or error}. It holds those that it has, and goes on when there is room."
            )
            self._around.announce(requests.Notice(text))


def _items_in(refs: Sequence[Ref]) -> list[Payload]:
    return [item for ref in refs[1:] if isinstance(ref, Shared) for item in unbundle(ref.payload)[1]]


def _item(index: int) -> Span:
    return Span([index], [index])
