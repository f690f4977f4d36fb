"""A map's side in the caller: sending batches, and deciding what becomes of each item. Runs in the caller's thread."""

import contextlib
import heapq
import os
import queue
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from workers.api import stash
from workers.api.batch import MapSpec, Source, error_payload, run_batch, source_of
from workers.api.feed import Feed, Span
from workers.api.packing import error_of, for_workers_of, name_of, pack_code, unpack_outcome
from workers.api.recall import Finished, Recall, in_runs
from workers.api.sizing import Sizer
from workers.client.base import Client, State
from workers.errors import PayloadError
from workers.execution.policy import Attempts, Verdict, requeued_too_often
from workers.execution.running import current_call
from workers.observe.inputs import name_the_item
from workers.protocol import messages
from workers.protocol.calls import Call, CallSpec, Fault, Target
from workers.protocol.parcel import Payload
from workers.serialize import pickling
from workers.serialize.failures import payload_error
from workers.serialize.streams import Streams
from workers.threads import on_main_thread

_TICK = 0.1
"""How often a waiting map looks for workers that have joined."""
_FEW = 256
_RUN_BATCH = pickling.dumps_any(run_batch)


class Policy(NamedTuple):
    batch_size: int | None = None
    timeout: float | None = None
    retries: int = 0
    retry_delay: float = 0
    retry_if: Callable[[Exception], bool] | None = None
    on_error: Callable[[Exception], Any] | None = None
    at_most_once: bool = False
    """Whether an item that may have run fails, rather than run again."""


class _History(Attempts):
    """Of an item that has had trouble. It runs by itself from then on."""

    failures = 0
    checkpoint: Payload | None = None


class _Batch(Call):
    def __init__(self, spec: CallSpec, span: Span, state: State, report: Callable[[tuple[Any, ...]], None]) -> None:
        super().__init__(spec)
        self.span, self._script_state, self._report = span, state, report
        self.worker: int | None = None
        self.has_output = False
        self.checkpoint_item = 0
        self.is_wanted = True

    def starting(self, worker: int) -> bool:
        self.worker = worker
        if not (is_wanted := self.is_wanted):
            self._report((Mapping.on_dropped, self))
        return is_wanted

    def returned(self) -> None:
        self.worker = None

    def printed(self, data: bytes) -> None:
        self.has_output = True

    def saved(self, item: int, checkpoint: Payload) -> None:
        self.checkpoint_item = item
        super().saved(item, checkpoint)

    def shortened(self, keep: int) -> None:
        self._report((Mapping.on_shortened, self, keep))

    def finished(self, outcome: int, payload: Payload, seconds: float) -> None:
        self._report((Mapping.on_answer, self, outcome, payload, seconds))

    def failed(self, error: Exception, fault: Fault, item: int) -> None:
        self._report((Mapping.on_loss, self, error, fault, item))


class Mapping:
    def __init__(self, client: Client, target: Target, spec: MapSpec, feed: Feed, policy: Policy) -> None:
        self.target, self._key = target, int.from_bytes(os.urandom(7)) | 1
        self.state = client.state(spec.f, for_map=True)
        self._streams = Streams(spec.f)
        self._label = name_of(spec.f)
        if (outer := current_call()) is not None:
            outer.maps_begun += 1
            self._label += f" {outer.maps_begun}"
        self.events: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
        self.sizer = Sizer(client, target, policy.batch_size, stash.kind_of(spec.f))
        self.feed = feed
        self.recall: Recall | None = None
        self._client, self._spec, self._policy = client, spec, policy
        self._source: Source | None = source_of(client, pack_code(client, spec.code, self._streams))
        self.done = 0
        self.cut_off: list[int] = []
        """The items of batches that were lost since the last answer."""
        self._out: set[_Batch] = set()
        self._again: deque[Span] = deque()
        self._delayed: list[tuple[float, int, Span]] = []
        self._histories: dict[int, _History] = {}
        self._finished: deque[Finished] = deque()
        self._failed = self._cancelled = self._has_told_of_waiting = False

    def run(self, may_draw: Callable[[], bool]) -> Iterator[Finished | None]:
        """Yields items as they finish, and None now and then while there are none. `may_draw` holds new items back."""
        self.sizer.begin(self.feed.total)
        while True:
            self._send_more(may_draw)
            if self._finished:
                while self._finished:
                    yield self._finished.popleft()
                if len(self._out) < self.sizer.window and self.events.empty():
                    continue  # handing those out may have made room to draw more
            if not (self._out or self._again or self._delayed):
                if self.feed.exhausted or self._failed:
                    break
                continue
            wait = min(_TICK, max(0.0, self._delayed[0][0] - time.monotonic())) if self._delayed else _TICK
            try:
                handler, *details = self.events.get(timeout=wait if self._out or self._delayed else 0)
            except queue.Empty:
                self._has_told_of_waiting = True
                self._client.is_blocked |= on_main_thread() and not self._delayed
                self._client.waiting_for(() if self._delayed else list(self._out))
                yield None
            else:
                self._client.is_blocked &= not on_main_thread()
                handler(self, *details)
                del details
        if self.feed.error is not None:
            yield Finished(range(self.feed.drawn, self.feed.drawn + 1), (), self.feed.error)

    @property
    def with_workers(self) -> list[int]:
        """The items that have been sent to a worker, and not come back."""
        return sorted(index for batch in self._out if batch.worker is not None for index in batch.span.indices)

    def cancel(self) -> None:
        """From any thread: start nothing more, and let what workers have run on."""
        self._cancelled = True
        for batch in self._out.copy():
            batch.is_wanted = False

    def stop(self) -> list[Finished]:
        """Stop all that still runs. Returns what has finished, but was not yet handed out."""
        self._client.is_blocked &= not on_main_thread()
        if self._has_told_of_waiting:
            self._client.waiting_for(())
        self.sizer.end()
        for batch in self._out:
            self._client.interrupt(batch)
        self._policy = Policy(at_most_once=self._policy.at_most_once)  # no more of the user's handlers
        try:
            while not self.events.empty():
                handler, *details = self.events.get()
                if handler is not Mapping.on_loss:
                    handler(self, *details)
        except Exception:  # the map already has its error
            pass
        self._source = None
        self._out.clear()
        return [finished for finished in self._finished if finished.error is None]

    # Sending

    def _send_more(self, may_draw: Callable[[], bool]) -> None:
        self.sizer.refresh()
        if self._cancelled:
            self.cancel()
            self._again.clear()
            self._failed = True
        while self._delayed and self._delayed[0][0] <= time.monotonic():
            self._again.append(heapq.heappop(self._delayed)[2])
        sent = 0
        # Answers go first, once a batch is out: the next item may be slow to come, or run right here.
        while len(self._out) < self.sizer.window and (not sent or self.events.empty()):
            remaining = None if self.feed.total is None else self.feed.total - self.feed.drawn
            handed_back = len(self._again[0].items) if self._again else 0
            size = self.sizer.size(None if remaining is None else remaining + handed_back)
            if self._again:
                span = self._again.popleft()
                if len(span.items) > size:
                    self._again.appendleft(span.part(size))
                    span = span.part(0, size)
            elif self.feed.exhausted or self._failed or not may_draw() or (self._finished and remaining is None):
                return  # in the last case a stream may block, and the results in hand should not wait for it
            else:
                span = self._draw(size)
            if not span.items:  # all were in the journal, or there are no more
                return
            self._send(span, remaining or 0)
            sent += 1

    def _draw(self, size: int) -> Span:
        if self.recall is None:
            return self.feed.draw(size)
        known, rest = self.recall.split(self.feed.draw(max(size, self.recall.size)))
        self._finished.extend(known)
        self.done += sum(len(piece.indices) for piece in known)
        self._run_later(rest.part(size))
        return rest.part(0, size)

    def _send(self, span: Span, behind: int) -> None:
        try:
            self._streams.items = span.indices
            # A few plain items need no cloudpickle, unless they come as a range.
            is_few = len(span.items) <= _FEW
            indices, items = map(list, span) if is_few else span
            call: Any = (self._source, self._spec.options, items, indices), {}
            dumps = pickling.dumps if is_few else pickling.dumps_any
            arguments = for_workers_of(self._client, lambda: dumps(call, snapshot=False, streams=self._streams))
        except Exception as error:  # or NeedsOwnBatch, for which halving is the remedy too
            self._isolate(span, payload_error("An argument", "pickled", error))
            return
        history = self._histories.get(span.indices[0])
        spec = CallSpec(
            _RUN_BATCH,
            stash.thinned(self._client, arguments),
            messages.BATCH | messages.STABLE | (messages.FRESH if history and history.needs_fresh_runner else 0),
            self.target,
            self._policy.timeout,
            self.state.number,
            awaited=True,
            checkpoint=None if history is None else history.checkpoint,
            size=len(span.items),
            behind=behind,
            alone=history is not None,
            label=f"{self._label} {span.indices[0]}",
            planned=self.sizer.planned(len(span.items)),
            map_key=self._key,
        )
        batch = _Batch(spec, span, self.state, self.events.put)
        self._out.add(batch)
        self._client.submit(batch)

    def _isolate(self, span: Span, error: Exception) -> None:
        """Something in the span cannot be pickled or loaded. Halve it until that item stands alone."""
        if len(span.items) == 1:
            self._item_failed(span, error)
        else:
            half = len(span.items) // 2
            self._again.extendleft([span.part(half), span.part(0, half)])

    # What comes back

    def on_dropped(self, batch: _Batch) -> None:
        self._out.discard(batch)

    def on_shortened(self, batch: _Batch, keep: int) -> None:
        self._run_later(batch.span.part(keep))
        batch.span = batch.span.part(0, keep)
        self.sizer.overran()

    def on_answer(self, batch: _Batch, outcome: int, payload: Payload, seconds: float) -> None:
        self._out.discard(batch)
        span = batch.span
        self.cut_off.clear()
        if batch.has_output:
            self._client.after_output()
        try:
            count, values, item_errors, unloadable = self._open(batch, outcome, payload)
        except Exception as error:
            if outcome == messages.UNLOADABLE or (outcome <= messages.VALUE and isinstance(error, PayloadError)):
                has_run = outcome != messages.UNLOADABLE and self._policy.at_most_once
                self._give_up_all(span, error) if has_run else self._isolate(span, error)
                return
            raise  # the function cannot be loaded, the reducer failed, or the worker was interrupted
        assert count <= len(span.items), "a batch ran items that it had handed back"
        self.sizer.measured(count, seconds, max(len(payload), len(batch.spec.arguments)))
        self._run_later(span.part(count))
        start = 0
        failed = sorted([*(item_error[0] for item_error in item_errors), *unloadable])
        for at in [*failed, count]:
            if start < at:
                self._succeeded(
                    span.indices[start:at],
                    values if not failed or self._spec.reducer else values[start:at],
                    len(payload) // count,
                )
            start = at + 1
        for item_error in item_errors:
            item = self._single(batch, item_error[0])
            if item_error[1] == messages.REQUEUED:
                self._follow(self._histories[item.indices[0]].requeued(), item, requeued_too_often())
            else:
                self._item_failed(
                    item, error_of(item_error[1], error_payload(item_error), batch.worker, batch.spec.timeout)
                )
        for at, cause in unloadable.items():
            unloaded = payload_error(f"The result from worker {batch.worker}", "loaded here", cause)
            self._item_failed(self._single(batch, at), unloaded)

    def _open(self, batch: _Batch, outcome: int, payload: Payload) -> tuple[int, Any, Any, dict[int, BaseException]]:
        """What `run_batch` gave, and by their place in the batch, the errors of the values that cannot be loaded."""
        try:
            count, values, item_errors = unpack_outcome(outcome, payload, batch.worker, batch.spec.timeout)
            return count, values, item_errors, {}
        except PayloadError:
            if outcome > messages.VALUE or self._spec.reducer is not None or len(batch.span.items) == 1:
                raise
            from workers.serialize import salvage

            with contextlib.suppress(Exception):
                (count, values, item_errors), damage = salvage.loads(payload)
                errors = enumerate(map(damage.error_in, values))
                return count, values, item_errors, {at: error for at, error in errors if error is not None}
            raise

    def on_loss(self, batch: _Batch, error: Exception, fault: Fault, item: int) -> None:
        self._out.discard(batch)
        span = batch.span
        if fault is Fault.FINAL:
            raise error
        self.cut_off += span.indices if item < 0 else span.indices[item : item + 1]
        if self._policy.at_most_once and not (batch.spec.checkpoint is not None and len(span.items) == 1):
            begun = len(span.items) if item < 0 else item + 1
            self._run_later(span.part(begun))
            self._give_up_all(span.part(0, begun), error)
            return
        if item < 0 and fault is Fault.SUSPECT:  # any of them may have done it: each runs alone until that shows
            for at in reversed(range(len(span.items))):
                self._again.appendleft(self._single(batch, at))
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

    def _run_later(self, span: Span) -> None:
        if span.items:
            self._again.appendleft(span)

    def _single(self, batch: _Batch, at: int) -> Span:
        """One item of the batch, with its history brought up to date."""
        history = self._histories.setdefault(batch.span.indices[at], _History())
        if batch.spec.checkpoint is not None and batch.checkpoint_item == at:
            if batch.spec.checkpoint is not history.checkpoint:
                history.made_progress()
            history.checkpoint = batch.spec.checkpoint
        return batch.span.part(at, at + 1)

    def _succeeded(self, indices: Sequence[int], values: Sequence[Any], size_of_each: int) -> None:
        if self.recall is not None:
            self.recall.memory.record(indices, values)
        if len(indices) == 1:
            self._histories.pop(indices[0], None)
        self.done += len(indices)
        self._finished.extend(in_runs(indices, values, size_of_each))

    def _follow(self, verdict: Verdict, item: Span, error: Exception) -> None:
        if verdict is Verdict.RUN_AGAIN:
            self._again.appendleft(item)
        else:
            self._give_up(item, error if verdict is Verdict.FAILED else requeued_too_often())

    def _item_failed(self, item: Span, error: Exception) -> None:
        policy, index = self._policy, item.indices[0]
        history = self._histories.setdefault(index, _History())
        history.failures += 1
        if history.failures <= policy.retries and (policy.retry_if is None or policy.retry_if(error)):
            heapq.heappush(self._delayed, (time.monotonic() + policy.retry_delay, index, item))
        else:
            self._give_up(item, error)

    def _give_up_all(self, span: Span, error: Exception) -> None:
        for at in range(len(span.items)):
            self._give_up(span.part(at, at + 1), type(error)(*error.args))

    def _give_up(self, item: Span, error: Exception) -> None:
        index = item.indices[0]
        self._histories.pop(index, None)
        name_the_item(error, name_of(self._spec.f), index, item.items[0] if self._spec.star else (item.items[0],))
        if self._policy.on_error is not None:
            self._finished.append(Finished(range(index, index + 1), (self._policy.on_error(error),)))
        else:
            self._failed = True
            self._finished.append(Finished(range(index, index + 1), (), error))
