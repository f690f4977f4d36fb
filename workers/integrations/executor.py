"""The workers as a `concurrent.futures.Executor`."""

import atexit
import concurrent.futures
import contextlib
import contextvars
import functools
import itertools
import operator
import os
import queue
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from typing import Any, NamedTuple, TypeVar

from workers.api.where import Where, resolve
from workers.client.base import Client
from workers.client.future import Future, FutureSet
from workers.client.options import Duration, wait_limit, with_hints
from workers.client.packing import Inputs, pack_call
from workers.client.submitting import call_for
from workers.errors import PayloadError
from workers.maps.feed import Feed, Finished
from workers.maps.mapping import Mapping, Policy
from workers.maps.spec import with_overlaps
from workers.protocol import requests
from workers.protocol.calls import DRIVER_ID, Target
from workers.serialize.clones import copied
from workers.serialize.streams import Streams
from workers.signal_handlers import interruptible, uncaught_error
from workers.threads import in_background, on_helper_thread
from workers.worker.batches import MapSpec

# `Executor.map` in batches. All items are taken at once, run whether or not anyone iterates, and run at most once.


class _Failure(NamedTuple):
    error: Exception


class EagerMap:
    def __init__(self, client: Client, target: Target, spec: MapSpec, columns: Sequence[list[Any]]) -> None:
        """Raises PayloadError if the function cannot be pickled."""
        feed = Feed(tuple(columns))
        policy = Policy(on_error=_Failure, at_most_once=True)
        self._mapping = Mapping(client, target, spec, feed, policy)
        self._count = feed.total or 0
        self._finished: queue.SimpleQueue[Finished | BaseException] = queue.SimpleQueue()
        self.unsent: Future[None] = Future()
        """A future whose cancelling cancels the items that no worker has yet."""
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
                given = held.pop(due).values
                values = list(reversed(given))
                if type(given) is list:
                    given.clear()  # the helper thread may still have it in hand
                del given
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


# The executor

T = TypeVar("T")


class Executor(concurrent.futures.Executor):
    """A `concurrent.futures.Executor` on the workers of `pool`; by default on all, those that join later included.

    It starts no workers and ends none. Its futures are those of `remote_call`.

    Raises:
        TypeError: `pool` is no pool.
    """

    @with_hints
    def __init__(self, pool: Where | None = None) -> None:
        if pool is not None and not isinstance(pool, Iterable) and hasattr(pool, "__index__"):
            raise TypeError(
                f"Executor takes a pool, not a number. For {pool} new workers: Executor(add_workers({pool}))."
            )
        self._client, self._target = resolve(pool)
        self._futures = FutureSet()  # an unfinished one is held by its call
        self._shut_down = False
        self._at_exit = _awaited_at_exit(os.getpid()) if self._client.my_id == DRIVER_ID else FutureSet()

    @property
    def _max_workers(self) -> int:
        """How many workers the pool counts as, at least 1. Dask reads this, and keeps as many tasks going."""
        count: int = self._client.ask(requests.Breadth(self._target))
        return max(count, 1)

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        """Start `fn(*args, **kwargs)`. Every keyword goes to `fn`, and a pickling error goes into the future.

        Raises:
            RuntimeError: the executor was shut down.
            WorkersError: the cluster is closed.
        """
        return self._submit(fn, args, kwargs, None)

    def _submit(
        self, fn: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any], streams: Streams | None
    ) -> Future[T]:
        self._check_open()
        try:
            inputs: Inputs = []
            packed = pack_call(self._client, fn, args, kwargs, streams=streams, inputs=inputs)
            call = call_for(self._client, packed, self._target, None, inputs)
        except Exception as error:
            failed: Future[T] = Future()
            failed.set_exception(error)
            return failed
        try:
            self._futures.add(call.future)
            self._at_exit.add(call.future)
            self._check_open()
            call.submit()
        except BaseException:
            call.future.cancel()  # or `shutdown` would wait for it
            raise
        return call.future

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: Duration | None = None,
        chunksize: int | None = None,
        **options: Any,
    ) -> Iterator[T]:
        """As in `ProcessPoolExecutor`. Each `chunksize` items are one call; by default they are batched as by `pmap`.

        Raises:
            ValueError: `chunksize` is below 1.
            TimeoutError: from the iterator, if a result is not there `timeout` seconds after this was called.
        """
        if chunksize is not None and operator.index(chunksize) < 1:
            raise ValueError("chunksize must be >= 1.")
        self._check_open()
        timeout = wait_limit(timeout)
        if chunksize is None and iterables and not options and self._can_batch():
            spec, iterables = with_overlaps(self._client, MapSpec(fn, len(iterables) > 1, None, None, True), iterables)
            rows = list(zip(*map(copied, iterables), strict=False))
            iterables = columns = [[row[number] for row in rows] for number in range(len(iterables))]  # type: ignore[assignment]
            with contextlib.suppress(PayloadError):  # below, it goes into the first result
                return self._start(EagerMap(self._client, self._target, spec, columns), timeout)
        if chunksize in (None, 1):
            return super().map(fn, *iterables, timeout=timeout, **options)
        items = zip(*iterables, strict=False)
        chunks = iter(lambda: list(itertools.islice(items, chunksize)), [])
        return _unchunked(super().map(functools.partial(_run_chunk, fn), chunks, timeout=timeout, **options))

    def _can_batch(self) -> bool:
        """Whether `map` may batch.

        A helper thread sends batches, which would upset inline calls and the order to an id.
        """
        client = self._client
        is_script = client.my_id == DRIVER_ID and client.serving() is None and not getattr(client, "closed", None)
        return is_script and client.has_had_workers and not isinstance(self._target, int)

    def _start(self, eager: EagerMap, timeout: float | None) -> Iterator[Any]:
        results = eager.start(timeout)
        self._futures.add(eager.unsent)
        self._futures.add(eager.ended)
        self._at_exit.add(eager.ended)
        return results

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Refuse further calls. With `wait`, return once the calls and their callbacks are done. The workers stay."""
        self._shut_down = True
        futures = self._futures.alive()
        if cancel_futures:
            for future in futures:
                future.cancel()
        if wait:
            _join(futures)

    def _check_open(self) -> None:
        if self._shut_down:
            raise RuntimeError("cannot schedule new futures after shutdown")


def _run_chunk(fn: Callable[..., T], chunk: list[tuple[Any, ...]]) -> list[T]:
    return [fn(*args) for args in chunk]


def _unchunked(chunks: Iterator[list[T]]) -> Iterator[T]:
    for chunk in chunks:
        chunk.reverse()
        while chunk:
            yield chunk.pop()  # so that no result is held here once it has been handed out


def _join(futures: list[Future[Any]]) -> None:
    concurrent.futures.wait(futures)
    if not on_helper_thread():  # two callbacks must not wait for each other
        for future in futures:
            while future._has_callbacks_to_wait_for():
                time.sleep(0.001)


@functools.cache
def _awaited_at_exit(pid: int) -> FutureSet:
    """The futures that the program waits for at exit, as with the standard executors, unless it ends with an error."""
    futures = FutureSet()

    @atexit.register  # later than the clusters' own handler, and so run before it
    def finish() -> None:
        if os.getpid() == pid and uncaught_error() is None:
            with interruptible():
                while left := [one for one in futures.alive() if not one.done() or one._has_callbacks_to_wait_for()]:
                    _join(left)  # a callback may submit more

    return futures
