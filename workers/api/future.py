"""The future of one call."""

import concurrent.futures
import pickle
import threading
from collections.abc import Callable, Generator
from concurrent.futures._base import CANCELLED, CANCELLED_AND_NOTIFIED, FINISHED, PENDING, RUNNING
from typing import Any, TypeVar

from workers.api.packing import PackedCall, unpack_outcome
from workers.client.base import Client, Target, Task
from workers.observe.tail import Tail
from workers.protocol import messages
from workers.protocol.calls import Fault
from workers.protocol.parcel import Payload
from workers.threads import in_background
from workers.waits import result_of

T = TypeVar("T")


class _OnFirstUse:
    """The base class's condition and lists cost more than the rest of a call, and most futures never need them."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, future: "Future[Any] | None", owner: type) -> Any:
        if future is None:
            return self
        with future._lock:
            if not future._watched:
                future._condition, future._waiters, future._done_callbacks = threading.Condition(future._lock), [], []
                future._watched = True
        return getattr(future, self._name)


class Future(concurrent.futures.Future[T]):
    """A `concurrent.futures.Future` that can also be awaited. `cancel` works until the call has been sent."""

    worker: int | None
    """The id of the worker that runs or ran the call. None while it waits for one."""
    _output: Tail | None
    _task: "CallTask | None" = None
    _client: Client
    _condition: Any = _OnFirstUse()
    _waiters: Any = _OnFirstUse()
    _done_callbacks: Any = _OnFirstUse()

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._state = PENDING
        self._result = self._exception = self._output = self.worker = None
        self._watched = False
        """Whether anything has waited for it, or hung a callback on it."""

    @property
    def logs(self) -> str:
        """What this call has printed, on both streams. Complete once the call is done."""
        return "" if self._output is None else self._output.text()

    def interrupt(self) -> None:
        """Cancel the call if it waits. If it runs, raise KeyboardInterrupt in it; after 5 s its runner is killed."""
        if not self.cancel() and (task := self._task) is not None:
            self._client.interrupt(task)

    def cancel(self) -> bool:
        if not super().cancel():
            return False
        with self._condition:
            if self._state == CANCELLED:  # `wait` and `as_completed` need not wait for its turn in the queue
                self.set_running_or_notify_cancel()
            task, self._task = self._task, None
        if task is not None:
            task.release()
        return True

    def result(self, timeout: float | None = None) -> T:
        if timeout is not None or (task := self._task) is None:
            return self._value(timeout)
        try:
            self._client.waiting_for(task)
            return self._value(None)
        finally:
            self._client.waiting_for(None)

    def _value(self, timeout: float | None) -> T:
        if self._state is FINISHED and self._exception is None:
            return self._result  # type: ignore[return-value]
        return result_of(self, timeout)

    def set_result(self, result: T) -> None:
        with self._lock:
            if not self._watched and self._state is RUNNING:
                self._result = result
                self._state = FINISHED
                return
        super().set_result(result)

    def __await__(self) -> Generator[Any, None, T]:
        import asyncio

        return asyncio.wrap_future(self).__await__()

    def _invoke_callbacks(self) -> None:
        # Never on the thread that finished the call: that may be the one that serves every link.
        if self._done_callbacks:
            if self.cancelled():
                self._run_callbacks()
            else:
                in_background(self._run_callbacks)

    def _run_callbacks(self) -> None:
        super()._invoke_callbacks()  # type: ignore[misc]
        self._done_callbacks.clear()


class CallTask(Task):
    def __init__(self, client: Client, call: PackedCall, target: Target, timeout: float | None) -> None:
        function, arguments, self.flags, self.state = call
        super().__init__(function, arguments, target)
        self.timeout = timeout
        self.future: Future[Any] = Future()
        self.future._task, self.future._client = self, client

    def release(self) -> None:
        """It was cancelled, and may stay in a queue for a while yet."""
        self.function = self.arguments = b""
        self.size = 0

    def starting(self, worker: int) -> bool:
        future = self.future
        with future._lock:
            if future._state in (CANCELLED, CANCELLED_AND_NOTIFIED):
                return False
            future._state, future.worker = RUNNING, worker or None
        return True

    def returned(self) -> None:
        with self.future._lock:
            self.future._state, self.future.worker = PENDING, None

    def printed(self, data: bytes) -> None:
        if self.future._output is None:
            self.future._output = Tail()
        self.future._output.append(data)

    def finished(self, outcome: int, payload: Payload, seconds: float) -> None:
        future = self.future
        future._task = None
        if outcome == messages.PLAIN and future._output is None:
            future.set_result(pickle.loads(payload))  # type: ignore[arg-type]
        else:
            worker, timeout = future.worker, self.timeout
            in_background(_deliver, future, lambda: unpack_outcome(outcome, payload, worker, timeout))

    def failed(self, error: Exception, fault: Fault, item: int) -> None:
        future = self.future
        future._task = None
        if self.starting(future.worker or 0):
            future.set_exception(error)


def _deliver(future: Future[Any], unpack: Callable[[], Any]) -> None:
    if future._output is not None:
        future._client.after_output()
    try:
        value = unpack()
    except Exception as error:
        future.set_exception(error.with_traceback(None))
    else:
        future.set_result(value)
