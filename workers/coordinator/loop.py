"""The coordinator's event loop, on a thread of its own so that the user's thread, and its own loop, stay free."""

import asyncio
import contextlib
import os
import select
import sys
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from workers.errors import WorkersError
from workers.net.spinning import SpinningSelector
from workers.signal_handlers import undisturbed
from workers.threads import in_background

T = TypeVar("T")


class _Selector(SpinningSelector):
    """A selector that gives up the loop's turn for as long as the loop sleeps."""

    def __init__(self, turn: Any, spins: bool) -> None:
        super().__init__(spins)
        self._turn = turn

    def select(self, timeout: float | None = None) -> Any:
        if timeout == 0:
            return super().select(0)
        self._turn.release()
        try:
            return super().select(timeout)
        finally:
            self._turn.acquire()


class _Loop(asyncio.SelectorEventLoop):
    has_news = False
    """Whether something was scheduled, so that a thread which has borrowed the turn knows to wake the loop."""

    def call_soon(self, *arguments: Any, **options: Any) -> asyncio.Handle:  # type: ignore[override]
        self.has_news = True
        return super().call_soon(*arguments, **options)

    def call_at(self, *arguments: Any, **options: Any) -> asyncio.TimerHandle:  # type: ignore[override]
        self.has_news = True
        return super().call_at(*arguments, **options)


class IoLoop:
    def __init__(self, *, spins: bool = False) -> None:
        """Only a loop that has its process to itself `spins`: in a script, that would take the GIL from the user."""
        self.turn: Any = threading.RLock()
        """The lock whose holder may touch what lives on the loop."""
        selector = _Selector(self.turn, spins)
        self.loop = _Loop(selector)
        self.loop.set_debug(False)  # as set by `python -X dev`, it refuses a thread that has borrowed the turn
        if sys.platform == "linux":
            self.epoll = select.epoll.fromfd(os.dup(selector.fileno()))
        self._tasks: set[asyncio.Task[Any]] = set()
        self._thread = threading.Thread(target=self._run, name="workers-io", daemon=True)
        try:
            self._thread.start()
        except RuntimeError as error:
            self.loop.close()
            raise WorkersError(f"The cluster could not start: {error}.") from None

    def _run(self) -> None:
        self.turn.acquire()
        try:
            self.loop.run_forever()
            while leftovers := asyncio.all_tasks(self.loop):
                for task in leftovers:
                    task.cancel()
                self.loop.run_until_complete(asyncio.wait(leftovers))
        finally:
            self.loop.close()
            if sys.platform == "linux":
                self.epoll.close()

    def wake(self) -> None:
        self.soon(int)

    def stop(self) -> None:
        self.soon(self.loop.stop)
        self._thread.join()

    def soon(self, function: Callable[..., object], *arguments: Any) -> bool:
        """Schedule a function on the loop, from any thread. False if the loop has closed."""
        try:
            undisturbed(self.loop.call_soon_threadsafe, function, *arguments)  # asyncio would swallow a TimeoutError
        except RuntimeError:
            return False
        return True

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start a task, from the loop, and keep it alive, as asyncio does not."""
        task = self.loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def blocking(self, function: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        """From the loop: run `function` on a helper thread."""
        future: asyncio.Future[T] = self.loop.create_future()

        def settle(setter: Callable[[Any], None], value: Any) -> None:
            with contextlib.suppress(asyncio.InvalidStateError):  # nobody waits any more
                setter(value)

        def run() -> None:
            try:
                self.soon(settle, future.set_result, function(*arguments))
            except Exception as error:
                self.soon(settle, future.set_exception, error)

        in_background(run)
        return future


class Changes:
    """Lets coroutines wait until a condition on the loop's own state holds."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def announce(self) -> None:
        self._event.set()
        self._event.clear()

    async def until(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not condition():
                    await self._event.wait()
        return bool(condition())
