"""The joblib backend "workers". Loaded only when joblib asks for it."""

import sys
import weakref
from collections.abc import Callable
from typing import Any

from joblib.parallel import AutoBatchingMixin, ParallelBackendBase

from workers.api.handles import Handle, share_in
from workers.api.where import Where
from workers.client.future import Future, FutureSet
from workers.integrations.executor import Executor
from workers.serialize.buffers import window_of
from workers.serialize.streams import Streams
from workers.worker.running import current_call


class _Opened:
    """A stand-in that unpickles as the value of its handle."""

    def __init__(self, handle: Handle[Any]) -> None:
        self._handle = handle

    def __reduce__(self) -> tuple[Any, ...]:
        return Handle.get, (self._handle,)


class WorkersBackend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    """joblib's backend on the workers.

    A `Parallel` inside a task gets joblib's own nested backends: threads, and below those none.
    """

    default_n_jobs = -1
    supports_retrieve_callback = supports_return_generator = supports_timeout = True

    def __init__(self, pool: Where | None = None, **options: Any) -> None:
        super().__init__(**options)
        self._executor = Executor(pool)
        self._futures = FutureSet()
        self._has_streams = False
        self._shared_from: int | None = None
        self._shared: dict[int, tuple[weakref.ref[Any], _Opened]] = {}
        """The large arrays among this call's arguments, by id."""

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs == 0 in Parallel has no meaning")
        if n_jobs is not None and n_jobs > 0:
            return n_jobs
        # Told 1, joblib would run everything in this process, which may be on a login node.
        return max(self._executor._max_workers + 1 + (n_jobs or -1), 2)

    def configure(self, n_jobs: int | None = None, parallel: Any = None, **options: Any) -> int:
        self.parallel = parallel
        self._shared_from = options.get("max_nbytes") if options.get("mmap_mode") == "r" else None
        # With callbacks joblib polls. A call blocks on each future instead, so that a deadlock is seen and raised.
        can_block = getattr(parallel, "return_ordered", True) and getattr(parallel, "timeout", None) is None
        self.supports_retrieve_callback = current_call() is None or not can_block
        return self.effective_n_jobs(n_jobs)

    def compute_batch_size(self) -> int:
        """joblib's batch size, or 1 if random generators are sent.

        A generator gives one stream to a call, so batches that followed the clock would not be reproducible.
        """
        return 1 if self._has_streams else int(super().compute_batch_size())

    def submit(self, func: Any, callback: Callable[[Any], object] | None = None) -> Future[Any]:
        future: Future[Any]
        try:
            func.items = [
                (f, tuple(map(self._by_handle, args)), {name: self._by_handle(arg) for name, arg in kwargs.items()})
                for f, args, kwargs in func.items
            ]
            future = self._executor._submit(func, (), {}, streams := Streams(func))
            self._has_streams |= streams.has_any
        except Exception as error:  # joblib submits from callbacks too, and would wait for ever for one that raised
            future = Future()
            future.set_exception(error)
        self._futures.add(future)
        if callback is not None:
            future.add_done_callback(callback)
        return future

    apply_async = submit  # its name before joblib 1.5

    def retrieve_result(self, out: Future[Any], timeout: float | None = None) -> Any:
        return out.result(timeout)

    retrieve_result_callback = retrieve_result

    def abort_everything(self, ensure_ready: bool = True) -> None:
        futures = self._futures.alive()
        for future in [future for future in futures if not future.cancel()]:  # waiting ones first, or they would start
            future.interrupt()

    def stop_call(self) -> None:
        self._shared.clear()

    def terminate(self) -> None:
        self._has_streams = False
        self.reset_batch_stats()

    def _by_handle(self, value: Any) -> Any:
        """The value, or a handle for a large array.

        That is sent once and is read-only, as with joblib's own memory maps.
        """
        numpy = sys.modules.get("numpy")
        if numpy is None or self._shared_from is None or type(value) is not numpy.ndarray:
            return value
        if value.nbytes <= self._shared_from or value.dtype.hasobject or window_of(value):
            return value
        if (known := self._shared.get(key := id(value))) is None:
            watch = weakref.ref(value, lambda _: self._shared.pop(key, None))
            known = self._shared[key] = watch, _Opened(share_in(self._executor._client, value))
        return known[1]
