"""`Executor.map` in batches. All items are taken at once, run whether or not anyone iterates, and run at most once."""

import contextvars
import queue
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from typing import Any, NamedTuple

from workers.api.batch import MapSpec
from workers.api.feed import Feed, Finished
from workers.api.future import Future
from workers.api.mapping import Mapping, Policy
from workers.client.base import Client
from workers.protocol.calls import Target
from workers.threads import in_background


class _Failure(NamedTuple):
    error: Exception


class EagerMap:
    def __init__(self, client: Client, target: Target, f: Callable[..., Any], columns: Sequence[list[Any]]) -> None:
        """Raises PayloadError if `f` cannot be pickled."""
        feed = Feed(tuple(columns))
        policy = Policy(on_error=_Failure, at_most_once=True)
        self._mapping = Mapping(client, target, MapSpec(f, feed.star, None, None, True), feed, policy)
        self._count = feed.total or 0
        self._finished: queue.SimpleQueue[Finished | BaseException] = queue.SimpleQueue()
        self.unsent: Future[None] = Future()
        """Cancelling it cancels the items that no worker has yet."""
        self.ended: Future[None] = Future()
        self.ended.set_running_or_notify_cancel()

    def start(self, timeout: float | None) -> Iterator[Any]:
        self.unsent.listen(self._mapping.cancel)
        in_background(contextvars.copy_context().run, self._run)
        return self._results(None if timeout is None else time.monotonic() + timeout)

    def _run(self) -> None:
        ending: BaseException = CancelledError()
        try:
            for finished in filter(None, self._mapping.run(lambda: True)):
                self._finished.put(finished)
        except BaseException as error:
            ending = error
        finally:
            for finished in self._mapping.stop():
                self._finished.put(finished)
            del self._mapping
            self._finished.put(ending)
            self.unsent.settle()
            self.ended.settle()

    def _results(self, deadline: float | None) -> Iterator[Any]:
        held: dict[int, Finished] = {}
        due = 0
        try:
            while due < self._count:
                while due not in held:
                    if isinstance(news := self._next(deadline), BaseException):
                        raise news
                    held[news.indices.start] = news
                    del news
                values = list(reversed(held.pop(due).values))
                due += len(values)
                while values:
                    if type(values[-1]) is _Failure:
                        raise values.pop().error
                    yield values.pop()  # so that no result is held here once it has been handed out
        finally:
            self.unsent.cancel()

    def _next(self, deadline: float | None) -> Finished | BaseException:
        while True:
            try:  # in slices, since on Windows Ctrl-C does not end a wait
                return self._finished.get(
                    timeout=0.5 if deadline is None else max(0, min(0.5, deadline - time.monotonic()))
                )
            except queue.Empty:
                if deadline is not None and time.monotonic() >= deadline:
                    raise TimeoutError from None
