"""A named map as the coordinator runs it. Each item is a payload of its own, so none has to be opened."""

import contextlib
import itertools
import operator
import os
import re
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

from workers.coordinator.core.placement import Placement
from workers.coordinator.loop import Changes, IoLoop
from workers.coordinator.peers import Owners
from workers.coordinator.values import Shared
from workers.maps.engine import Batch, ItemHistory, MapEngine, Span, longest_first
from workers.maps.sizing import Sizer
from workers.named.work.disk import BundleFiles
from workers.named.work.map_log import Log, Sent, Tally
from workers.protocol import messages, requests
from workers.protocol.bundles import bundle, holding, plain_target, unbundle
from workers.protocol.calls import SLOW_FROM, Call, CallSpec, CallState, Fault
from workers.protocol.codec import pack, unpack
from workers.protocol.named import GIVE_UP, RETRY, ItemsNeeded, MapPolicy, MapWork
from workers.protocol.needs import Need
from workers.protocol.parcel import Payload, Ref, function_named, headline_of
from workers.protocol.relaying import pickled
from workers.store import results
from workers.store.results import KEY_SIZE, Done, Entry

MAPS, CHECKPOINTS = "maps", "checkpoints"
"""Kinds of entry in the store."""
VERSION = 2
"""The version of an entry in MAPS. The first had no number."""
_RUN_BATCH = function_named("workers.worker.batches", "run_named_batch")
_LEFTOVERS = function_named("workers.worker.batches", "hand_over_leftovers")
_TICK = 0.25


class Unopened(Exception):
    """An item's error, as it came."""

    def __init__(self, outcome: int, payload: Payload, worker: int | None, timeout: float | None) -> None:
        self.detail, self.payload = (outcome, worker, timeout), payload

    @property
    def headline(self) -> str:
        if self.detail[0] == messages.TIMED_OUT:
            return "CallTimeout: it ran past its timeout"
        return "WorkerLost" if self.detail[0] == messages.FAILED else headline_of(self.payload)[:1000]

    @classmethod
    def of(cls, error: Exception) -> "Unopened":
        return error if isinstance(error, Unopened) else cls(messages.FAILED, pickled(error), None, None)


class WorkContext(NamedTuple):
    io: IoLoop
    placement: Placement
    interrupt: Callable[[Call], None]
    generation: int
    store: BundleFiles
    announce: Callable[[requests.Request], object]
    """Sends an event to the clients."""
    report: Callable[[requests.Request], object]
    """Sends a report to the coordinator, as a client that runs a map does."""
    share: Callable[[Payload], Shared]


class _NamedBatch(Batch):
    """A batch of a named map. What may send further calls is put off, as the core is in the middle of its work."""

    def __init__(self, owner: "NamedMap", spec: CallSpec, span: Span) -> None:
        super().__init__(spec, span)
        self.owner, self.catalogue = owner, owner.work.catalogue

    def starting(self, worker: int) -> bool:
        self.owner.on_starting(self, worker)
        return super().starting(worker)

    def saved(self, item: int, checkpoint: Payload) -> None:
        if self in self.owner.out:
            self.owner.put_checkpoint(self.span.indices[item], checkpoint)
        super().saved(item, checkpoint)

    def shortened(self, keep: int) -> None:
        self._soon(lambda: self.owner.on_shortened(self, keep))

    def finished(self, outcome: int, payload: Payload, seconds: float) -> None:
        if outcome == messages.VALUE:
            self.owner.note_traces(payload)
        self._soon(lambda: self.owner.on_answer(self, outcome, payload, seconds))

    def failed(self, error: Exception, fault: Fault, item: int) -> None:
        self._soon(lambda: self.owner.on_loss(self, error, fault, item))

    def _soon(self, handle: Callable[[], None]) -> None:
        def if_still_wanted() -> None:
            if self in self.owner.out:
                handle()
                self.owner.carry_on()

        self.owner.around.io.loop.call_soon(if_still_wanted)


class _Salvage(Call):
    """A call that brings the folder of an item whose runner has died."""

    owner: "NamedMap"

    def finished(self, *_: object) -> None:
        self.owner.salvages.discard(self)
        self.owner.changes.announce()

    def failed(self, error: Exception, fault: Fault, item: int) -> None:
        self.finished()


class NamedMap(MapEngine):
    """One run of a named map. The next run under its name gets its store."""

    out: set[_NamedBatch]  # type: ignore[assignment]

    def __init__(
        self, around: WorkContext, name: str, log: Log, work: MapWork, policy: MapPolicy, refs: Sequence[Ref]
    ) -> None:
        """`refs` are shared values: the map's code, then bundles of its items. They go once every item is done."""
        super().__init__()
        self.around, self.name, self.id = around, name, os.path.basename(log.folder)
        self.tally = Tally(log, work.run, work.total, self._cannot_write)
        self.changes, self.owners = Changes(), Owners(f"the map {name!r}", name)
        self.questions: dict[int, tuple[bool, Unopened]] = {}
        """The errors that wait for a client's `retry_if` or `on_error`, by item, each with whether a retry is left."""
        self.obstacle: Unopened | None = None
        """Why the map cannot go on."""
        self.is_removed = False
        self.salvages: set[Call] = set()
        self.checkpoints: dict[int, Payload] = {}
        self._calls: dict[int, str] = {}
        """The calls, as text, of the last batch's items that were slow or failed."""
        self._lacks_workers = self._is_ticking = self._has_told_of_disk = False
        self._key, self._began, self._ran = int.from_bytes(os.urandom(6)), time.monotonic(), 0
        self._take(work, refs)
        self._set_policy(policy)

    @property
    def is_running(self) -> bool:
        """Whether the map has a use for workers."""
        has_work = self.out or self.delayed or (self.again and self.obstacle is None)
        return self._is_ticking and bool(has_work) and not self.work.is_cancelled

    @property
    def calls(self) -> Collection[Batch]:
        return self.out

    @property
    def has_calls_to_come(self) -> bool:
        """Whether the map will send more calls, even if none of its present calls ends."""
        is_held_up = self.out and all(batch.state is not CallState.ENDED for batch in self.out)
        return self.is_running and bool(self.delayed or not is_held_up)

    @property
    def lacks_items(self) -> bool:
        return any(not self._has(span.indices) for span in self.again)

    def key_of(self, index: int) -> bytes:
        """The item's key, or zeros for an item that the map does not have."""
        return bytes(self._keys[index * KEY_SIZE : (index + 1) * KEY_SIZE]) or bytes(KEY_SIZE)

    def supply(self, work: MapWork, refs: Sequence[Ref]) -> None:
        """Give the map its code and items again, and store it. Raises OSError."""
        self._take(work, refs)
        self.store()

    def drop_items(self) -> None:
        """Drop the map's items and code. If any must still run, the pmap that joins it has to supply both again."""
        if self.refs:
            self._take(self.work._replace(watch=b""), ())
            self._store_if_possible()

    def store(self) -> None:
        policy = self.policy._replace(target=plain_target(self.policy.target))  # type: ignore[arg-type]
        entry = bundle((self.name, self.id, self.work, policy, VERSION), [holding(self.refs)])
        self.around.store.put(MAPS, self.name, entry)

    def recover(self, checkpoints: dict[int, Payload]) -> None:
        """Go on from the stored log. Batches that an earlier coordinator sent stay with their workers."""
        running, placement = self.tally.recover(), self.around.placement
        for sent in running:
            if self._has(sent.indices) and sent.worker in placement.workers and not self.work.is_cancelled:
                batch = self._batch(Span(sent.indices, sent.indices))
                batch.worker = sent.worker
                placement.inherit(placement.workers[sent.worker], sent.ticket, batch)
        self.checkpoints = checkpoints
        self.queue_the_rest()

    def adopt(self, batch: _NamedBatch, indices: Sequence[int]) -> None:
        """Take over a batch of the run before this one, whose items have these indices here."""
        batch.owner.out.discard(batch)
        batch.owner, batch.span = self, Span(indices, indices)
        self.out.add(batch)
        if batch.sent_to is not None:
            self.tally.note_sent(Sent(batch.sent_to.id, batch.ticket, indices))

    def queue_the_rest(self) -> None:
        taken = bytearray(self.tally.has_ended)
        for index in (index for batch in self.out for index in batch.span.indices):
            taken[index] = True
        for index, checkpoint in self.checkpoints.items():
            self.histories.setdefault(index, ItemHistory()).checkpoint = checkpoint
        resumed = [index for index in self.histories if not taken[index]]
        for index in resumed:
            taken[index] = True
        runs: list[Sequence[int]] = [range(*found.span()) for found in re.finditer(b"\0+", taken)]
        for run in reversed([longest_first([*itertools.chain(*runs)], self._seconds)] if self._seconds else runs):
            self.run_later(Span(run, run))
        for index in resumed:
            self.run_later(_item(index))

    def join(self, policy: MapPolicy | None = None) -> None:
        """Go on, also after an obstacle. With more retries than before, items that had failed run again."""
        if policy is not None and policy != self.policy:
            failures = {index: one.times for index, one in self.tally.failed.items() if one.times <= policy.retries}
            self._reopen(list(failures), ())
            for index, times in failures.items():
                self.histories.setdefault(index, ItemHistory()).failures = times
            self._set_policy(policy)
            self._store_if_possible()
            for index, (may_retry, error) in list(self.questions.items()):
                del self.questions[index]
                self.decide_on(_item(index), error, may_retry=may_retry)
        if policy is not None:
            self._set_cancelled(False)
        if self.work.total >= 0:
            self.obstacle, self._lacks_workers = None, False
            self.carry_on() if self._is_ticking else self._tick()

    def run_again(self, indices: Sequence[int], damaged: Sequence[Sequence[int]]) -> None:
        """Run these items again. `damaged` are the places of values that are not to be used again. Raises OSError."""
        self._reopen([index for index in indices if self.tally.has_ended[index]], damaged)
        self.join(None if damaged else self.policy)

    def decide(self, index: int, verdict: int, value: Payload) -> None:
        """Apply a client's verdict on an item's error. The first client to answer settles it."""
        if (question := self.questions.pop(index, None)) is None:
            return
        if verdict == RETRY:
            self._retry(_item(index))
        elif verdict == GIVE_UP:
            self._record_failure(index, question[1])
        else:
            self._record(b"", Done([self.key_of(index)], [index], [0.0], [results.NO_TRACE]), [value], ())
        self.carry_on()

    def cancel(self) -> bool:
        """Stop the map, keeping its results and checkpoints. Returns whether it had anything left to do."""
        if self.tally.is_complete or self.work.is_cancelled:
            return False
        self._set_cancelled(True)
        self._stop_batches()
        self.questions.clear()
        self.drop_unsent()
        self.queue_the_rest()
        self.changes.announce()
        return True

    def end(self) -> None:
        """End this run, as the map has been deleted or another run takes its place."""
        self.is_removed = True
        self._stop_batches()
        self._report_progress(has_ended=True)
        self.changes.announce()

    def remove(self) -> None:
        self.owners.is_deleted = True
        self.end()
        self.around.store.remove(MAPS, self.name)
        self.drop_checkpoints(list(self.checkpoints))
        self.tally.log.remove()

    def put_checkpoint(self, index: int, checkpoint: Payload) -> None:
        self.around.store.put_when_possible(CHECKPOINTS, (self.id, index), bundle((self.id, index), [checkpoint]))
        self.checkpoints[index] = checkpoint

    def drop_checkpoints(self, indices: Iterable[int]) -> None:
        for index in self.checkpoints.keys() & indices if self.checkpoints else ():
            del self.checkpoints[index]
            self.around.store.remove(CHECKPOINTS, (self.id, index))

    def _take(self, work: MapWork, refs: Sequence[Ref]) -> None:
        self.work, self.refs = work, refs
        # With a new token, workers tell this coordinator all that they may have told only a dead one.
        self._watch = work.watch and pack((os.urandom(8), *unpack(work.watch)[1:]))
        has_all = bool(refs) and all(isinstance(ref, Shared) for ref in refs)
        self._items: list[Payload | None] = [None] * (work.total if has_all else 0)
        self._keys = bytearray(len(self._items) * KEY_SIZE)
        self._needs: dict[int, Need] = {}
        self._seconds: dict[int, float] = {}
        for (indices, keys, *more), items in (
            unbundle(ref.payload) for ref in refs[1:] if isinstance(ref, Shared) and has_all
        ):
            for index, (need, earlier) in zip(indices, more[0], strict=True) if more else ():
                self._needs.update({index: Need(*need)} if need else {})
                self._seconds.update({index: seconds} if (seconds := (need and Need(*need).seconds) or earlier) else {})
            if (part := results.as_slice(indices)) is not None:
                self._items[part], self._keys[part.start * KEY_SIZE : part.stop * KEY_SIZE] = items, keys
                continue
            for index, item, key in zip(indices, items, results.split_keys(keys), strict=True):
                self._items[index], self._keys[index * KEY_SIZE : (index + 1) * KEY_SIZE] = item, key

    def _has(self, indices: Sequence[int]) -> bool:
        return bool(self._items) and None not in map(self._items.__getitem__, indices)

    def _set_policy(self, policy: MapPolicy) -> None:
        self.policy, self.retries, placement = policy, policy.retries, self.around.placement
        self.sizer = Sizer(lambda: placement.capacity(policy.target), {}, policy.target, policy.batch_size, None)

    def _set_cancelled(self, is_cancelled: bool) -> None:
        if self.work.is_cancelled != is_cancelled:
            self.work = self.work._replace(is_cancelled=is_cancelled)
            self._store_if_possible()

    def _store_if_possible(self) -> None:
        with contextlib.suppress(OSError):
            self.store()

    def _reopen(self, indices: Sequence[int], damaged: Sequence[Sequence[int]]) -> None:
        if indices or damaged:
            self.tally.note((results.VOID, (self.work.run, indices, damaged)))
        for index in reversed(indices):
            self.run_later(_item(index))

    def _stop_batches(self) -> None:
        stopped, self.out = self.out, set()
        for batch in stopped:
            self.around.interrupt(batch)

    # Sending

    def carry_on(self) -> None:
        self.sizer.refresh()
        self.release_retries(self.around.io.loop.time())
        while self.again and self.has_room:
            if self.obstacle or self.tally.waits_for_room or self.work.is_cancelled or self.is_removed:
                break
            if self._has((span := self.take_again(self.sizer.size(self.left))).indices):
                self.around.placement.submit(self._batch(span))
            else:
                self.run_later(span)
                text = (
                    f"The map {self.name!r} has stopped half way. Call the pmap that made it, which goes on from there."
                )
                self.obstacle = Unopened.of(ItemsNeeded(text))
        if self.tally.done == self.work.total and self.refs:
            self.tally.write(sync=True)
            if not self.owners.scripts:  # one may want to `resubmit` some
                self.drop_items()
        self.changes.announce()

    def _tick(self) -> None:
        """Looks for workers that have joined, and for room on the disk."""
        self._is_ticking = not self.is_removed and not self.tally.is_complete and not self.work.is_cancelled
        if self.is_removed:
            return
        self.tally.write(sync=True)
        if self._lacks_workers and any(self.around.placement.members(self.policy.target)):
            self.obstacle, self._lacks_workers = None, False
        self.carry_on()
        self._report_progress(has_ended=not self._is_ticking)
        if self._is_ticking:
            self.around.io.loop.call_later(_TICK, self._tick)
        else:
            self.tally.log.close()

    def _report_progress(self, *, has_ended: bool) -> None:
        counts = self.tally.done, len(self.tally.failed), max(self.work.total, 0)
        rate = self._ran / max(time.monotonic() - self._began, 1e-6)
        self.around.report(requests.MapProgress(self._key, self.name, *counts, rate, 0, has_ended))

    @property
    def _caller(self) -> Owners | None:
        return self.owners if self.around.generation else None  # an ordinary cluster has one script

    def _batch(self, span: Span) -> _NamedBatch:
        self.out.add(batch := _NamedBatch(self, self.with_history(self._spec_for(span), span), span))
        batch.caller = self._caller
        return batch

    def _spec_for(self, span: Span) -> CallSpec:
        policy, indices = self.policy, list(span.indices)
        items: list[Any] = list(map(self._items.__getitem__, indices))
        return CallSpec(
            _RUN_BATCH,
            bundle((self.work.options, indices, self._watch), [holding(self.refs[:1]), *items]),
            messages.BATCH | messages.STABLE | messages.BUNDLED | messages.LABELLED * policy.labels_output,
            policy.target,
            policy.timeout,
            self.work.state,
            size=len(indices),
            behind=self.left,
            label=f"{self.work.function} {indices[0]}",
            name=self.work.function,
            items=(self._key, indices),
            needs=self._needs.get(indices[0]),
        )

    # What comes back

    def on_starting(self, batch: _NamedBatch, worker: int) -> None:
        if batch in self.out:
            ticket = self.around.placement.next_ticket(worker)
            self.tally.note_sent(Sent(worker, ticket, list(batch.span.indices)))

    def note_traces(self, answer: Payload) -> None:
        """Store an answer's traces, even if its batch is no longer wanted: its worker will not tell them again."""
        if not self.is_removed and (traces := unpack(answer.parts[-1])):  # type: ignore[union-attr]
            self.tally.add(b"", Done((), (), (), ()), (), [(results.TRACES, traces)])

    def on_answer(self, batch: _NamedBatch, outcome: int, payload: Payload, seconds: float) -> None:
        if outcome != messages.VALUE:  # the function cannot be loaded, or the worker was interrupted
            self.out.discard(batch)
            self.run_later(batch.span)
            self.obstacle = Unopened(outcome, payload, batch.worker, batch.spec.timeout)
            return
        (outcomes, times, traces, copied, described), payloads = unbundle(payload)
        self._calls = {batch.span.indices[at]: self.work.function + arguments for at, arguments in described}
        indices = batch.span.indices[: len(outcomes)]
        self.answered(batch, len(indices), seconds, len(payload))
        self._ran += len(indices)
        good = list(map(messages.VALUE.__eq__, outcomes))
        columns: tuple[Sequence[Any], ...] = indices, times, traces, payloads
        own, times, traces, values = (list(itertools.compress(column, good)) for column in columns)
        done = Done([results.keys_at(self._keys, own).ljust(KEY_SIZE * len(own), b"\0")], own, times, traces)
        self._record(batch.catalogue, done, values, self._logs_of(batch, copied))
        for index, took in itertools.compress(zip(own, times, strict=True), map(SLOW_FROM.__lt__, times)):
            if self.is_among_slowest(took):
                self.around.report(
                    requests.NotableItem(self.work.function, index, self._calls.get(index, ""), took, "")
                )
        for at in itertools.compress(itertools.count(), map(operator.not_, good)):
            error = Unopened(outcomes[at], payloads[at], batch.worker, batch.spec.timeout)
            if outcomes[at] != messages.REQUEUED:
                lost = (batch.spec.timeout or 0.0) * (outcomes[at] == messages.TIMED_OUT)
                self.around.report(
                    requests.ItemFailed(self.work.function, indices[at], batch.worker, error.headline, lost)
                )
            self.note_errors(batch, [(at, None if outcomes[at] == messages.REQUEUED else error)])

    def cut_off(self, batch: Batch, error: Exception, fault: Fault, item: int) -> None:
        self._record(b"", Done((), (), (), ()), (), self._logs_of(batch, ()))
        super().cut_off(batch, error, fault, item)

    def runner_died_in(self, item: Span, worker: int) -> None:
        if self.work.has_folders and self._has(item.indices):
            spec = self._spec_for(item)._replace(
                function=_LEFTOVERS, target=worker, timeout=None, items=None, needs=None
            )
            chore = _Salvage(spec._replace(flags=spec.flags & ~messages.BATCH | messages.CHORE))
            chore.caller, chore.owner = self._caller, self
            self.salvages.add(chore)
            self.around.placement.submit(chore)

    def cannot_run(self, batch: Batch, error: Exception) -> None:
        self.run_later(batch.span)
        self.obstacle = Unopened.of(error)
        self._lacks_workers = not any(self.around.placement.members(self.policy.target))

    def decide_on(self, item: Span, error: Exception, *, may_retry: bool) -> None:
        if not may_retry:
            text = error.headline if isinstance(error, Unopened) else f"{type(error).__name__}: {error}"
            index = item.indices[0]
            self.around.report(requests.NotableItem(self.work.function, index, self._calls.get(index, ""), 0.0, text))
        if self.policy.has_retry_if if may_retry else self.policy.has_on_error:
            self.questions[item.indices[0]] = may_retry, Unopened.of(error)
        elif may_retry:
            self._retry(item)
        else:
            self._record_failure(item.indices[0], Unopened.of(error))

    def _retry(self, item: Span) -> None:
        self.retry_at(self.around.io.loop.time() + self.policy.retry_delay, item)

    def _logs_of(self, batch: Batch, copied: Iterable[tuple[int, str]]) -> list[Entry]:
        return [(results.LOGS, (self.work.run, logs))] if (logs := batch.logs(copied)) else []

    def _record(self, catalogue: bytes, done: Done, values: Sequence[Payload], others: Sequence[Entry]) -> None:
        if values or others:
            self.tally.add(catalogue, done, values, others)
        self.succeeded(done.indices)
        self.drop_checkpoints(done.indices)

    def _record_failure(self, index: int, error: Unopened) -> None:
        times = max(self.histories.pop(index, ItemHistory()).failures, self.policy.retries + 1)
        if index in self.checkpoints:  # for when it is tried again
            self.histories.setdefault(index, ItemHistory()).checkpoint = self.checkpoints[index]
        self.tally.add_failure(index, (*error.detail, times), error.payload)

    def _cannot_write(self, error: OSError) -> None:
        if not self._has_told_of_disk:
            self._has_told_of_disk = True
            text = (
                f"the map {self.name!r} cannot write its results to {self.tally.log.folder}:"
                f" {error.strerror or error}. It holds those that it has, and goes on when there is room."
            )
            self.around.announce(requests.Notice(text))


def _item(index: int) -> Span:
    return Span([index], [index])
