"""The jobs of live workers: what a `remote_map` and a named map have in common, and the first of those."""

import collections
import contextlib
import contextvars
import functools
import sys
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from workers.client.base import Client
from workers.client.options import Duration
from workers.client.packing import shown_name
from workers.errors import WorkerLost
from workers.maps.engine import Span
from workers.maps.feed import Feed, Finished
from workers.maps.job import BaseJob, Code, ItemStatus, JobCancelled, JobState, JobStatus, in_order
from workers.maps.mapping import Details, Keeping, PackedMap, Policy
from workers.maps.mapping import Mapping as MapRun
from workers.protocol.calls import Target
from workers.serialize import pickling
from workers.store.index import NONE
from workers.store.journal import Journal
from workers.store.uses import parameters_of
from workers.threads import Once, in_background
from workers.worker.batches import MapSpec

_LOOK_EVERY = 0.1
_STOP_PATIENCE = 10.0


class MapCall(NamedTuple):
    """All that the user gave a map."""

    client: Client
    target: Target
    spec: MapSpec
    policy: Policy
    keeping: Keeping | None

    def with_current_code(self) -> "MapCall":
        return self._replace(spec=self.spec._replace(f=_current(self.spec.f)))


class JobProgress(NamedTuple):
    total: int | None
    """How many items the job has. None while it waits for them."""
    done: int
    errors: Mapping[int, Exception]
    running: Collection[int]
    rest: JobState
    """The state of all other items."""
    reason: str


class WorkersJob(BaseJob):
    def counts(self) -> dict[JobState, int]:
        now = self._now()
        counts = collections.Counter[JobState](map(state_after, now.errors.values()))
        counts.update({"done": now.done, "running": len(now.running)})
        counts[now.rest] += 1 if now.total is None else now.total - counts.total()
        return in_order(counts)

    def status(self) -> JobStatus:
        now, seconds = self._now(), self._seconds()
        items = [ItemStatus(now.rest, now.reason, "")] * (1 if now.total is None else now.total)
        for index in now.running:
            items[index] = ItemStatus("running", "", "")
        for index, error in now.errors.items():
            items[index] = ItemStatus(state_after(error), message_of(error), "")
        for index, time in seconds.items():
            items[index] = ItemStatus("done", "", "", time)
        return JobStatus.of(self.name, "", items)

    def errors(self) -> dict[int, str]:
        return {index: message_of(error) for index, error in sorted(self._now().errors.items())}

    def table(self) -> list[dict[str, Any]]:
        return [] if self._now().total is None else super().table()

    def _exceptions(self) -> Mapping[int, BaseException]:
        return self._now().errors

    def _error(self, now: JobProgress, obstacle: BaseException | None) -> BaseException | None:
        """What `result` raises, once it has ended."""
        if now.errors:
            return now.errors[min(now.errors)]
        if now.rest == "cancelled" and now.done != now.total:
            return JobCancelled(f"The job {self.name!r} was cancelled. `resubmit()` goes on with it.")
        return obstacle

    def _now(self) -> JobProgress:
        raise NotImplementedError

    def _seconds(self) -> dict[int, float]:
        """How long each item that is done took."""
        raise NotImplementedError


class LiveJob(WorkersJob):
    """A map that a thread of this process runs."""

    def __init__(self, call: MapCall, progress: bool | str) -> None:
        super().__init__()
        self._map, self.name, self._progress = call, shown_name(call.spec.f), progress
        self._items: Sequence[Any] | None = None
        self._values: dict[int, Any] = {}
        self._errors: dict[int, Exception] = {}
        self._details = Details({}, collections.defaultdict(str))
        self._recalled: dict[int, int] = {}
        """The row in the journal of each item that came from there."""
        self._code_of: dict[int, int] = {}
        self._version = 1
        self._obstacle: BaseException | None = None
        self._run: MapRun | None = None
        self._is_cancelled, self._ended, self._lock = False, Once(), threading.Lock()
        self._pack()

    def start(self, items: Sequence[Any]) -> None:
        """Start running the items. Raises StaleResults."""
        self._items, feed = items, Feed((items,))
        self._packed.streams.note(pickling.code_in(items))
        self._packed.catch_up()
        self._launch(feed, None)

    def start_after(self, inputs: Sequence[Once], items: Callable[[], Sequence[Any]]) -> None:
        """Start once the futures in `inputs` have ended. `items` raises their errors."""

        def start_when_due() -> None:
            try:
                for future in inputs:
                    while not self._is_cancelled and not Once.wait(future, _LOOK_EVERY):
                        pass
                self._ended.settle() if self._is_cancelled else self.start(items())
            except BaseException as error:
                self._obstacle = error
                self._ended.settle()

        self._inputs = inputs, items
        in_background(contextvars.copy_context().run, start_when_due)

    def results(self) -> dict[int, Any]:
        with self._lock:
            return dict(sorted(self._values.items()))

    def inputs(self) -> list[tuple[Any, ...]]:
        return list(self._items or ()) if self._map.spec.star else list(zip(self._items or ()))

    def result(self, timeout: Duration | None = None, *, progress: bool | str = False) -> Any:
        self._wait_for_the_end(timeout, progress)
        self._ended.wait()  # its journal is free once this returns
        if (error := self._error(self._now(), self._obstacle)) is not None:
            vars(error)["partial"] = self.results()
            raise error
        return list(self.results().values())

    def cancel(self) -> bool:
        if self._ended.done():
            return False
        self._is_cancelled = True
        if (run := self._run) is not None:
            run.wake()
        self._ended.wait(_STOP_PATIENCE)  # an item that runs in this process cannot be stopped
        return True

    def _pack(self) -> None:
        client, target, spec, _, keeping = self._map
        self._recall = keeping and keeping.recall(client, target, spec)
        self._packed = PackedMap(client, spec)

    def _launch(self, feed: Feed, again: Span | None) -> None:
        client, target, spec, policy, _ = self._map
        run, recall = MapRun(client, target, spec, feed, policy, self._packed), self._recall
        run.details, run.recall = self._details, recall
        with contextlib.ExitStack() as resources:
            if recall is not None:
                resources.callback(recall.journal.close)
                recall.open()
                recall.expect(again) if again else recall.look_ahead(feed, is_lazy=False)
            if spec.folders is not None:
                resources.enter_context(spec.folders.with_drafts())
            run.plan()
            if again is not None:
                with self._lock:
                    for index in again.indices:
                        self._code_of[index] = self._version
                        for held in (self._values, self._errors, self._recalled):
                            held.pop(index, None)
                run.run_later(again)
                self._is_cancelled, self._obstacle, self._ended = False, None, Once()
            self._run = run
            in_background(contextvars.copy_context().run, self._work, run, resources.pop_all())

    def _work(self, run: MapRun, resources: contextlib.ExitStack) -> None:
        try:
            with resources:
                try:
                    for finished in run.run(lambda: True):
                        self._take(finished)
                        if self._is_cancelled:
                            break
                finally:
                    for finished in run.stop():
                        self._take(finished)
        except BaseException as error:
            self._obstacle = error
        self._run = None
        self._ended.settle()

    def _take(self, finished: Finished | None) -> None:
        with self._lock:
            if finished is not None and finished.error is not None:
                self._errors[finished.indices.start] = finished.error
            elif finished is not None:
                self._values.update(zip(finished.indices, finished.values, strict=True))
                if finished.is_recalled and self._recall is not None:
                    self._recalled.update((index, self._recall.row_of(index)) for index in finished.indices)

    def _now(self) -> JobProgress:
        has_ended, run, total = self._ended.done(), self._run, None if self._items is None else len(self._items)
        with self._lock:
            done, errors = len(self._values), self._errors.copy()
            running = [n for n in (run.running if run else ()) if n not in self._values and n not in errors]
        if not has_ended:
            reason = "waiting for the futures among its items" if total is None else "waiting for a worker"
            return JobProgress(total, done, errors, running, "queued", reason)
        if self._obstacle is None:
            return JobProgress(total, done, errors, (), "cancelled", "It was cancelled.")
        return JobProgress(total, done, errors, (), state_after(self._obstacle), message_of(self._obstacle))

    def _seconds(self) -> dict[int, float]:
        with self._lock:
            seconds = {index: self._details.seconds.get(index, 0.0) for index in self._values}
            recalled = {index: row for index, row in self._recalled.items() if row != NONE}
        if recalled and self._recall is not None:
            seconds |= {index: self._recall.journal.index.columns["seconds"][row] for index, row in recalled.items()}
        return seconds

    def _logs(self) -> dict[int, str]:
        logs, recalled = dict(self._details.logs), self._recalled.copy()
        if recalled and self._recall is not None:
            (journal := Journal(self._recall.journal.folder, with_details=True)).read()
            origins = zip(recalled, journal.index.origins(recalled.values()), strict=True)
            logs |= {index: journal.index.logs[origin] for index, origin in origins if origin in journal.index.logs}
        return logs

    def _parameters(self) -> list[str]:
        return parameters_of(self._map.spec.f)

    def _versions(self) -> dict[int, int]:
        return self._code_of

    def _await_news(self, seconds: float) -> None:
        self._ended.wait(min(seconds, _LOOK_EVERY))

    def _run_again(self, items: list[int], code: Code) -> None:
        self._ended.wait()
        if code == "current":
            self._map, self._version = self._map.with_current_code(), self._version + 1
            self._pack()
        if self._items is None:
            self._is_cancelled, self._obstacle, self._ended = False, None, Once()
            self.start_after(*self._inputs)
        else:
            self._launch(Feed(([],)), Span(items, [self._items[index] for index in items]))


def state_after(error: BaseException) -> JobState:
    return "lost" if isinstance(error, WorkerLost) else "failed"


def message_of(error: BaseException) -> str:
    with contextlib.suppress(Exception):  # from the user's own `__str__`
        return f"{type(error).__name__}: {error}".removesuffix(": ")[:1000]
    return type(error).__name__


def _current(f: Any) -> Any:
    """What the function's name means now, as after a cell has run again or a module was reloaded."""
    if type(f) is functools.partial:
        return functools.partial(_current(f.func), *f.args, **f.keywords)
    module = sys.modules.get(getattr(f, "__module__", None) or "")
    now = getattr(module, getattr(f, "__qualname__", "<"), None)
    return now if callable(now) else f
