"""A map's side in the caller: sending batches, and deciding what becomes of each item. Runs in the caller's thread."""

import contextlib
import heapq
import queue
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from workers.api import stash
from workers.api.batch import MapSpec, Source, error_payload, run_batch, source_of
from workers.api.feed import Feed
from workers.api.map_news import MapNews
from workers.api.packing import error_of, for_workers_of, name_of, pack_code, unpack_outcome
from workers.api.recall import Finished, Recall, in_runs
from workers.client.base import Client, State
from workers.errors import PayloadError, WorkersError
from workers.execution.copies import WROTE, returns_nothing
from workers.execution.items import Batch, ItemRules, Span
from workers.execution.running import current_call
from workers.execution.sizing import Sizer
from workers.observe.inputs import name_the_item
from workers.protocol import messages, requests
from workers.protocol.calls import DRIVER_ID, CallSpec, Fault, Target
from workers.protocol.parcel import Payload
from workers.serialize import pickling
from workers.serialize.failures import payload_error
from workers.serialize.streams import Streams
from workers.signal_handlers import reraise_if_from_handler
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


class _Batch(Batch):
    def __init__(self, spec: CallSpec, span: Span, state: State, report: Callable[[tuple[Any, ...]], None]) -> None:
        self.spec, self.span, self._script_state, self._report = spec, span, state, report
        self.has_output = False
        self.is_wanted = True

    def starting(self, worker: int) -> bool:
        self.worker = worker
        if not (is_wanted := self.is_wanted):
            self._report((Mapping.on_dropped, self))
        return is_wanted

    def printed(self, data: bytes) -> None:
        self.has_output = True

    def shortened(self, keep: int) -> None:
        self._report((Mapping.on_shortened, self, keep))

    def finished(self, outcome: int, payload: Payload, seconds: float) -> None:
        self._report((Mapping.on_answer, self, outcome, payload, seconds))

    def failed(self, error: Exception, fault: Fault, item: int) -> None:
        self._report((Mapping.on_loss, self, error, fault, item))


class Mapping(ItemRules):
    def __init__(
        self, client: Client, target: Target, spec: MapSpec, feed: Feed, policy: Policy, *, waits: bool = False
    ) -> None:
        """`waits` if the caller does nothing else until the map has ended."""
        super().__init__()
        self.target = target
        self._streams = Streams(spec.f, waits=waits and client.my_id == DRIVER_ID)
        self._streams.split = lambda call: call[0][2]
        self._label = name_of(spec.f)
        if (outer := current_call()) is not None:
            outer.maps_begun += 1
            self._label += f" {outer.maps_begun}"
        self.events: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
        self.sizer = Sizer(
            lambda: client.ask(requests.Capacity(target)),
            client.sizing,
            target,
            policy.batch_size,
            stash.kind_of(spec.f),
        )
        self.feed = feed
        self.recall: Recall | None = None
        self._client, self._spec, self._policy = client, spec, policy
        self._source: Source | None = source_of(client, pack_code(client, spec.code, self._streams))
        self.state, self._code_seen = client.state(self._streams), len(self._streams.code)
        self._may_be_in_vain = self._streams.waits and returns_nothing(spec.f)
        self._changed_copy = ""
        """Names one that its items have changed."""
        self._news = MapNews(client, spec.f, feed.total)
        self.done = 0
        self.cut_off: list[int] = []
        """The items of batches that were lost since the last answer."""
        self._out: set[_Batch] = set()
        self._delayed: list[tuple[float, int, Span]] = []
        self._finished: deque[Finished] = deque()
        self._failed = self._cancelled = self._is_stopping = self._has_told_of_waiting = False

    def run(self, may_draw: Callable[[], bool]) -> Iterator[Finished | None]:
        """Yields items as they finish, and None now and then while there are none. `may_draw` holds new items back."""
        self.sizer.begin(self.feed.total)
        while True:
            self._send_more(may_draw)
            if self._finished:
                while self._finished:
                    yield self._finished.popleft()
                if self._in_the_pool(self._out) < self.sizer.window and self.events.empty():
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
        if self._may_be_in_vain and self._changed_copy and not self._failed and self.feed.error is None:
            raise WorkersError(
                f"This map can have had no effect: {name_of(self._spec.f)} returns nothing and writes nothing, and only"
                f" changes {self._changed_copy}, of which each worker has a copy. Return the value, and use the list"
                " that the map gives."
            )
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
        self._is_stopping = True
        self.sizer.end()
        for batch in self._out:
            self._client.interrupt(batch)
        self._policy = Policy(at_most_once=self._policy.at_most_once)  # no more of the user's handlers
        try:
            while not self.events.empty():
                handler, *details = self.events.get()
                if handler is not Mapping.on_loss:
                    handler(self, *details)
        except Exception as error:  # the map already has its error
            reraise_if_from_handler(error)
        self._streams.finish()
        self._news.end(self.done)
        self._source = None
        self._out.clear()
        return [finished for finished in self._finished if finished.error is None]

    # Sending

    def _send_more(self, may_draw: Callable[[], bool]) -> None:
        self.sizer.refresh()
        self._news.update(self.done)
        if self._cancelled:
            self.cancel()
            self._again.clear()
            self._failed = True
        while self._delayed and self._delayed[0][0] <= time.monotonic():
            self._again.append(heapq.heappop(self._delayed)[2])
        sent = 0
        # Answers go first, once a batch is out: the next item may be slow to come, or run right here.
        while self._in_the_pool(self._out) < self.sizer.window and (not sent or self.events.empty()):
            remaining = None if self.feed.total is None else self.feed.total - self.feed.drawn
            handed_back = len(self._again[0].items) if self._again else 0
            size = self.sizer.size(None if remaining is None else remaining + handed_back)
            if self._again:
                span = self._take_again(size)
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
            call: Any = (self._source, self._spec.options, items, indices, self._may_be_in_vain), {}
            dumps = pickling.dumps if is_few else pickling.dumps_any
            arguments = for_workers_of(self._client, lambda: dumps(call, snapshot=False, streams=self._streams))
        except Exception as error:
            self._isolate(span, payload_error("An argument", "pickled", error))
            return
        if self._code_seen != len(self._streams.code):  # the items have brought code, which may use further data
            self.state, self._code_seen = self._client.state(self._streams), len(self._streams.code)
        if self._may_be_in_vain:
            self._may_be_in_vain = (
                self._streams.moment.only_computes(self._streams.code.values()) and not self._streams.holds_handles
            )
        spec = CallSpec(
            _RUN_BATCH,
            stash.thinned(self._client, arguments),
            messages.BATCH | messages.STABLE,
            self.target,
            self._policy.timeout,
            self.state.number,
            awaited=True,
            size=len(span.items),
            behind=behind,
            label=f"{self._label} {span.indices[0]}",
            planned=self.sizer.planned(len(span.items)),
            name=self._news.name,
            items=self._news.items(span.indices),
        )
        batch = _Batch(self._with_history(spec, span), span, self.state, self.events.put)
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
        self._shorten(batch, keep)
        self.sizer.overran()

    def on_answer(self, batch: _Batch, outcome: int, payload: Payload, seconds: float) -> None:
        self._out.discard(batch)
        span = batch.span
        self.cut_off.clear()
        if batch.has_output:
            self._client.after_output(briefly=self._is_stopping or batch.spec.timeout is not None)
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
        self._news.answered(batch.worker, count, len(span.items))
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
                self._requeue(item)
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
            count, values, item_errors, effect = unpack_outcome(outcome, payload, batch.worker, batch.spec.timeout)
            self._may_be_in_vain &= effect != WROTE
            self._changed_copy = self._changed_copy or effect
            return count, values, item_errors, {}
        except PayloadError:
            if outcome > messages.VALUE or self._spec.reducer is not None or len(batch.span.items) == 1:
                raise
            from workers.serialize import salvage

            with contextlib.suppress(Exception):
                (count, values, item_errors, _), damage = salvage.loads(payload)
                errors = enumerate(map(damage.error_in, values))
                return count, values, item_errors, {at: error for at, error in errors if error is not None}
            raise

    def on_loss(self, batch: _Batch, error: Exception, fault: Fault, item: int) -> None:
        self._out.discard(batch)
        span = batch.span
        if self._moved_for_memory(batch, error, fault, item):
            return
        if fault is Fault.FINAL:
            raise error
        self.cut_off += span.indices if item < 0 else span.indices[item : item + 1]
        if self._policy.at_most_once and not (batch.spec.checkpoint is not None and len(span.items) == 1):
            begun = len(span.items) if item < 0 else item + 1
            self._run_later(span.part(begun))
            self._give_up_all(span.part(0, begun), error)
        else:
            self._after_loss(batch, error, fault, item)

    def _succeeded(self, indices: Sequence[int], values: Sequence[Any], size_of_each: int) -> None:
        if self.recall is not None:
            self.recall.memory.record(indices, values)
        if len(indices) == 1:
            self._histories.pop(indices[0], None)
        self.done += len(indices)
        self._finished.extend(in_runs(indices, values, size_of_each))

    def _item_failed(self, item: Span, error: Exception) -> None:
        policy, index = self._policy, item.indices[0]
        self._news.item_failed(index, error)
        if self._may_retry(item, policy.retries) and (policy.retry_if is None or policy.retry_if(error)):
            heapq.heappush(self._delayed, (time.monotonic() + policy.retry_delay, index, item))
        else:
            self._give_up(item, error)

    def _give_up_all(self, span: Span, error: Exception) -> None:
        for at in range(len(span.items)):
            self._give_up(span.part(at, at + 1), type(error)(*error.args))

    def _give_up(self, item: Span, error: Exception) -> None:
        index = item.indices[0]
        self._histories.pop(index, None)
        self._news.given_up += 1
        name_the_item(error, name_of(self._spec.f), index, item.items[0] if self._spec.star else (item.items[0],))
        if self._policy.on_error is not None:
            self._finished.append(Finished(range(index, index + 1), (self._policy.on_error(error),)))
        else:
            self._failed = True
            self._finished.append(Finished(range(index, index + 1), (), error))
