"""A map's side in the caller: sending batches, and deciding what becomes of each item. Runs in the caller's thread."""

import contextlib
import queue
import time
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from workers.client import buffer_cache
from workers.client.base import Client, Snapshot
from workers.client.packing import error_of, for_workers_of, name_of, pack_code, unpack_outcome
from workers.client.state import PerClient, waits_of
from workers.client.submitting import submit
from workers.errors import PayloadError, WorkersError
from workers.maps import needs
from workers.maps.engine import Batch, MapEngine, Span, longest_first
from workers.maps.feed import Feed, Finished, in_runs
from workers.maps.news import MapNews
from workers.maps.sizing import Sizer
from workers.observe.text import name_the_item
from workers.protocol import messages, requests
from workers.protocol.calls import DRIVER_ID, CallSpec, Fault, Target
from workers.protocol.needs import Need
from workers.protocol.parcel import Payload
from workers.serialize import pickling
from workers.serialize.columns import Apart, in_columns
from workers.serialize.failures import payload_error
from workers.serialize.functions import pickler_for
from workers.serialize.streams import Streams
from workers.signal_handlers import reraise_if_from_handler
from workers.threads import Once
from workers.worker.batches import MapSpec, error_payload, run_batch, source_of
from workers.worker.item_copies import WROTE, returns_nothing
from workers.worker.running import current_call

if TYPE_CHECKING:
    from workers.maps.recall import Recall
    from workers.store.reuse import Choices

# Where a map keeps its results, if it does.


class Keeping(NamedTuple):
    journal: object
    key: Callable[..., Any] | None
    name: str | None
    choices: "Choices"

    def recall(self, client: Client, target: Target, spec: MapSpec) -> "Recall":
        """The map's `Recall`, for its journal. It takes the digests of the function as it is now."""
        from workers.maps.recall import (
            Recall,  # most maps keep nothing, and need not load the store
            file_checker,
            work_of,
        )
        from workers.store.journal import Journal

        return Recall(
            Journal(self.journal), work_of(client, spec, self.key), self.choices, file_checker(client, target)
        )


# The map

_TICK = 0.1
"""How often a waiting map looks for workers that have joined."""
_FEW = 256
_RUNNER_STARTS_WITHIN = 10.0
_sizes_learnt = PerClient(dict[Hashable, Any])
"""What earlier maps have learnt: see `workers.maps.sizing`."""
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
    need_of: needs.NeedOf | None = None
    labels_output: bool = False


class PackedMap:
    """A map's function, and the script's state, as they were when the map was made."""

    def __init__(self, client: Client, spec: MapSpec, *, waits: bool = False) -> None:
        """Pickle the function. `waits` says that the caller does nothing else until the map has ended."""
        self._client, self.streams = client, Streams(spec.f, waits=waits and client.my_id == DRIVER_ID)
        self.pack(spec)

    def pack(self, spec: MapSpec) -> None:
        self.source = source_of(self._client, pack_code(self._client, spec.code(), self.streams))
        self._code_seen = -1
        self.catch_up()

    def catch_up(self) -> None:
        """Renew the snapshot if items have brought new code, which may use further data."""
        if self._code_seen != len(self.streams.code):
            self.state, self._code_seen = self._client.state(self.streams), len(self.streams.code)


class Details(NamedTuple):
    """What a job wants to know of each item, by its index."""

    seconds: dict[int, float]
    logs: defaultdict[int, str]


class _Batch(Batch):
    def __init__(self, spec: CallSpec, span: Span, state: Snapshot, report: Callable[[tuple[Any, ...]], None]) -> None:
        super().__init__(spec, span)
        self._script_state, self._report = state, report  # holding the snapshot keeps it available to workers
        self.is_wanted = True

    def starting(self, worker: int) -> bool:
        self.worker = worker
        if not (is_wanted := self.is_wanted):
            self._report((Mapping.on_dropped, self))
        return is_wanted

    def shortened(self, keep: int) -> None:
        self._report((Mapping.on_shortened, self, keep))

    def finished(self, outcome: int, payload: Payload, seconds: float) -> None:
        self._report((Mapping.on_answer, self, outcome, payload, seconds))

    def failed(self, error: Exception, fault: Fault, item: int) -> None:
        self._report((Mapping.on_loss, self, error, fault, item))


class Mapping(MapEngine):
    out: set[_Batch]  # type: ignore[assignment]

    def __init__(
        self, client: Client, target: Target, spec: MapSpec, feed: Feed, policy: Policy, packed: PackedMap | None = None
    ) -> None:
        super().__init__()
        self.target, self.retries = target, policy.retries
        self._packed: PackedMap | None = packed or PackedMap(client, spec)
        self._streams = self._packed.streams
        self._label = name_of(spec.f)
        if (outer := current_call()) is not None:
            outer.maps_begun += 1
            self._label += f" {outer.maps_begun}"
        self.events: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
        self.sizer = Sizer(
            lambda: client.ask(requests.Capacity(target)),
            _sizes_learnt(client),
            target,
            policy.batch_size,
            buffer_cache.kind_of(spec.f),
        )
        self.feed = feed
        self.recall: Recall | None = None
        self.details: Details | None = None
        self._client, self._waits, self._spec, self._policy = client, waits_of(client), spec, policy
        self._may_be_in_vain = self._streams.waits and returns_nothing(spec.f) and spec.folders is None
        self._changed_copy = ""
        """The name of a worker's copy of a value that the map's items have changed."""
        self._news = MapNews(client, spec.f, feed.total)
        self._needs: dict[int, Need] = {}
        self.done = 0
        self._lost = 0.0
        """The seconds that the item which is failing has run, if they were counted as work."""
        self.last_cut_off: list[int] = []
        """The items of batches that were lost since the last answer."""
        self._finished: deque[Finished] = deque()
        self._failed = self._cancelled = self._is_stopping = self._has_told_of_waiting = False

    def plan(self) -> None:
        """Find the items' needs, and put the longest first where times are known.

        This is for a map whose results are not wanted in order.
        """
        need_of, earlier = self._policy.need_of, {} if self.recall is None else self.recall.earlier_seconds
        if not (need_of or earlier) or self.feed.is_vast or not (items := self.feed.foresee(is_lazy=False)):
            return
        if need_of is not None:
            wanted = [n for n in range(len(items)) if self.recall is None or not self.recall.has(n)]
            self._needs = needs.of_all(self._client, self.target, need_of, self._spec, items, wanted)
        if seconds := earlier | {index: need.seconds for index, need in self._needs.items() if need.seconds}:
            rest: list[int] = []
            while not self.feed.exhausted:
                rest += self._draw(len(items)).indices
            order = longest_first(rest, seconds)
            self.run_later(Span(order, [items[index] for index in order]))
            self.sizer.overran()  # what an earlier map has learnt would put the longest into one batch

    def run(self, may_draw: Callable[[], bool]) -> Iterator[Finished | None]:
        """Yields items as they finish, and None now and then while there are none. `may_draw` holds new items back."""
        self.sizer.begin(self.feed.total)
        while True:
            self._send_more(may_draw)
            if self._finished:
                while self._finished:
                    yield self._finished.popleft()
                if self.has_room and self.events.empty():
                    continue  # handing those out may have made room to draw more
            if not (self.out or self.again or self.delayed):
                if self.feed.exhausted or self._failed:
                    break
                continue
            wait = min(_TICK, max(0.0, self.delayed[0][0] - time.monotonic())) if self.delayed else _TICK
            try:
                handler, *details = self.events.get(timeout=wait if self.out or self.delayed else 0)
            except queue.Empty:
                self._has_told_of_waiting = True
                self._waits.note_blocked(not self.delayed)
                self._client.waiting_for(() if self.delayed else list(self.out))
                yield None
            else:
                self._waits.note_blocked(False)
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
        return sorted(index for batch in self.out if batch.worker is not None for index in batch.span.indices)

    def cancel(self) -> None:
        """Start nothing more, and let what workers have run on. Any thread may call this."""
        self._cancelled = True
        for batch in self.out.copy():
            batch.is_wanted = False

    def wake(self) -> None:
        """Have `run` yield soon. Any thread may call this."""
        self.events.put((Mapping._on_waking,))

    def _on_waking(self) -> None:
        self._finished.append(Finished(range(0), ()))

    def stop(self) -> list[Finished]:
        """Stop all that still runs. Returns what has finished, but was not yet handed out."""
        self._waits.note_blocked(False)
        if self._has_told_of_waiting:
            self._client.waiting_for(())
        self._is_stopping = True
        self.sizer.end()
        for batch in self.out:
            self._client.interrupt(batch)
        self._policy = Policy(at_most_once=self._policy.at_most_once)  # no more of the user's handlers
        self.retries = 0
        try:
            while not self.events.empty():
                handler, *details = self.events.get()
                if handler is not Mapping.on_loss:
                    handler(self, *details)
        except Exception as error:  # the map already has its error
            reraise_if_from_handler(error)
        self._streams.finish()
        self._news.end(self.done)
        self._packed = None
        self.out.clear()
        return [finished for finished in self._finished if finished.error is None]

    # Sending

    def _send_more(self, may_draw: Callable[[], bool]) -> None:
        self.sizer.refresh()
        self._news.update(self.done)
        if self._cancelled:
            self.cancel()
            self.drop_unsent()
            self._failed = True
        self.release_retries(time.monotonic())
        sent = 0
        # Answers go first, once a batch is out: the next item may be slow to come, or run right here.
        while self.has_room and (not sent or self.events.empty()):
            remaining = None if self.feed.total is None else self.feed.total - self.feed.drawn
            size = self.sizer.size(None if remaining is None else remaining + self.left)
            if self.again:
                span = self.take_again(size)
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
        self.run_later(rest.part(size))
        return rest.part(0, size)

    def _send(self, span: Span, behind: int) -> None:
        packed = self._packed
        assert packed is not None
        watch = self.recall.watch if self.recall else None if self.details is None else b""
        try:
            self._streams.items, self._streams.split = span
            # A few plain items need no cloudpickle, unless they come as a range.
            is_few = len(span.items) <= _FEW
            indices, items = map(list, span) if is_few else span
            items, overlaps = in_columns(items, Apart), self._spec.overlaps
            ties = overlaps and {index: overlaps.ties.get(index) for index in indices}
            call: Any = (packed.source, self._spec.options, items, indices, self._may_be_in_vain, watch, ties), {}
            dumps = pickling.dumps if is_few else pickling.dumps_any
            streams = self._streams
            arguments = for_workers_of(
                self._client, lambda: dumps(call, snapshot=False, streams=streams, kind=pickler_for(streams))
            )
        except Exception as error:
            self._isolate(span, payload_error("An argument", "pickled", error))
            return
        finally:
            self._streams.split = ()
        packed.catch_up()
        if self._may_be_in_vain:
            self._may_be_in_vain = (
                self._streams.moment.only_computes(self._streams.code) and not self._streams.holds_handles
            )
        spec = CallSpec(
            _RUN_BATCH,
            buffer_cache.thinned(self._client, arguments),
            messages.BATCH | messages.STABLE | messages.LABELLED * self._policy.labels_output,
            self.target,
            self._policy.timeout,
            packed.state.number,
            awaited=True,
            size=len(span.items),
            behind=behind,
            label=f"{self._label} {span.indices[0]}",
            planned=self.sizer.planned(len(span.items)),
            name=self._news.name,
            items=self._news.items(span.indices),
            needs=self._need_of(span),
        )
        batch = _Batch(self.with_history(spec, span), span, packed.state, self.events.put)
        self.out.add(batch)
        self._client.submit(batch)

    def _need_of(self, span: Span) -> Need | None:
        if (need_of := self._policy.need_of) is None:
            return None
        return self._needs.get(span.indices[0]) or needs.of_item(need_of, self._spec, span.indices[0], span.items[0])

    def _isolate(self, span: Span, error: Exception) -> None:
        """Halve a span in which something cannot be pickled or loaded, until that item stands alone."""
        if len(span.items) == 1:
            self.item_failed(span, error)
        else:
            half = len(span.items) // 2
            self.run_later(span.part(half))
            self.run_later(span.part(0, half))

    # What comes back

    def on_dropped(self, batch: _Batch) -> None:
        self.out.discard(batch)

    def on_answer(self, batch: _Batch, outcome: int, payload: Payload, seconds: float) -> None:
        self.out.discard(batch)
        span = batch.span
        self.last_cut_off.clear()
        if batch.output is not None:
            self._client.after_output(briefly=self._is_stopping or batch.spec.timeout is not None)
        try:
            count, values, item_errors, report, slow, unloadable = self._open(batch, outcome, payload)
        except Exception as error:
            if outcome == messages.UNLOADABLE or (outcome <= messages.VALUE and isinstance(error, PayloadError)):
                has_run = outcome != messages.UNLOADABLE and self._policy.at_most_once
                self._give_up_all(span, error) if has_run else self._isolate(span, error)
                return
            raise  # the function cannot be loaded, the reducer failed, or the worker was interrupted
        assert count <= len(span.items), "a batch ran items that it had handed back"
        self.answered(batch, count, seconds, len(payload))
        self._news.answered(batch.worker, count, len(span.items))
        self._note_details(batch, report)
        for took, at in slow:
            if self.is_among_slowest(took):
                self._news.notable(span.indices[at], self._arguments_of(span.items[at]), took)
        start = 0
        failed = sorted([*(item_error[0] for item_error in item_errors), *unloadable])
        for at in [*failed, count]:
            if start < at:
                good, own = span.part(start, at), values if not failed or self._spec.reducer else values[start:at]
                if self.recall is not None:
                    self.recall.record(good, own, report[0][start:at], report[1][start:at])
                self.succeeded(good.indices)
                for index in good.indices if self._spec.overlaps and self.details is None else ():
                    self._spec.overlaps.ties.pop(index, None)  # type: ignore[union-attr]
                self.done += len(good.indices)
                self._finished.extend(in_runs(good.indices, own, len(payload) // count))
            start = at + 1
        for one in item_errors:
            ending = one[1], error_payload(one), batch.worker, batch.spec.timeout
            self._lost = (batch.spec.timeout or 0.0) * (one[1] == messages.TIMED_OUT)
            self.note_errors(batch, [(one[0], None if one[1] == messages.REQUEUED else error_of(*ending))])
        what = f"The result from worker {batch.worker}"
        self.note_errors(batch, [(at, payload_error(what, "loaded here", cause)) for at, cause in unloadable.items()])

    def _note_details(self, batch: Batch, report: Sequence[Any] | None) -> None:
        seconds, _, new_traces, copied = report or ((), (), (), ())
        if self.recall is not None:
            self.recall.hear(new_traces, batch.logs(copied))
        if self.details is not None:
            self.details.seconds.update(zip(batch.span.indices, seconds, strict=False))
            for index, text in batch.logs(copied):
                self.details.logs[index] += text

    def _open(self, batch: _Batch, outcome: int, payload: Payload) -> tuple[Any, ...]:
        """What `run_batch` gave, and by their place in the batch, the errors of the values that cannot be loaded."""
        try:
            count, values, item_errors, effect, report, slow = unpack_outcome(
                outcome, payload, batch.worker, batch.spec.timeout
            )
            self._may_be_in_vain &= effect != WROTE
            self._changed_copy = self._changed_copy or effect
            return count, values, item_errors, report, slow, {}
        except PayloadError:
            if outcome > messages.VALUE or self._spec.reducer is not None or len(batch.span.items) == 1:
                raise
            from workers.serialize import salvage

            with contextlib.suppress(Exception):
                (count, values, item_errors, _, report, slow), damage = salvage.loads(payload)
                values = values if type(values) is list else [values] * count  # their columns are lost together
                errors = {at: error for at, error in enumerate(map(damage.error_in, values)) if error is not None}
                return count, values, item_errors, report, slow, errors
            raise

    def cannot_run(self, batch: Batch, error: Exception) -> None:
        if batch.spec.needs is not None and type(error) is WorkersError:  # others may need less
            self.decide_on(batch.span, error, may_retry=False)
            return
        raise error

    def cut_off(self, batch: Batch, error: Exception, fault: Fault, item: int) -> None:
        span = batch.span
        self._note_details(batch, None)
        self.last_cut_off += span.indices if item < 0 else span.indices[item : item + 1]
        if self._policy.at_most_once and not (batch.spec.checkpoint is not None and len(span.items) == 1):
            begun = len(span.items) if item < 0 else item + 1
            self.run_later(span.part(begun))
            self._give_up_all(span.part(0, begun), error)
        else:
            super().cut_off(batch, error, fault, item)

    def runner_died_in(self, item: Span, worker: int) -> None:
        if (folders := self._spec.folders) is not None:
            with contextlib.suppress(Exception):  # the item's own error is to come
                name = folders.name_of(item.indices[0], item.items[0] if self._spec.star else item.items[:1])
                chore = submit(self._client, worker, folders.hand_over_leftovers, (item.indices[0], name), {})
                chore.result(None if Once.wait(chore, _RUNNER_STARTS_WITHIN) or chore.running() else 0)

    def item_failed(self, item: Span, error: Exception) -> None:
        lost, self._lost = self._lost, 0.0
        self._news.item_failed(item.indices[0], error, lost)
        super().item_failed(item, error)

    def decide_on(self, item: Span, error: Exception, *, may_retry: bool) -> None:
        policy, index = self._policy, item.indices[0]
        if may_retry and (policy.retry_if is None or policy.retry_if(error)):
            self.retry_at(time.monotonic() + policy.retry_delay, item)
            return
        self.histories.pop(index, None)
        self._news.notable(index, args := self._arguments_of(item.items[0]), error=error)
        name_the_item(error, name_of(self._spec.f), index, args)
        if policy.on_error is not None:
            self._finished.append(Finished(range(index, index + 1), (policy.on_error(error),)))
        else:
            self._failed |= self.details is None  # a job goes on with its other items
            self._finished.append(Finished(range(index, index + 1), (), error))

    def _arguments_of(self, item: Any) -> Sequence[Any]:
        return item if self._spec.star else (item,)

    def _give_up_all(self, span: Span, error: Exception) -> None:
        for at in range(len(span.items)):
            self.decide_on(span.part(at, at + 1), type(error)(*error.args), may_retry=False)
