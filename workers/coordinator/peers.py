"""The driver's end of a runner's service lane: requests in both directions."""

import asyncio
import functools
import itertools
from typing import TYPE_CHECKING, Any

from workers.client.base import Task
from workers.errors import WorkerLost, WorkersError
from workers.protocol import messages
from workers.protocol.codec import Message
from workers.protocol.frames import SERVICE
from workers.serialize import pickling

if TYPE_CHECKING:
    from workers.coordinator.core.membership import Worker


class ServiceLine:
    def __init__(self, worker: "Worker") -> None:
        self._worker = worker
        self._numbers = itertools.count(1)
        self._serving: dict[int, asyncio.Future[Any]] = {}
        self._asked: dict[int, asyncio.Future[Any]] = {}
        self.tasks: dict[int, Task] = {}
        """The runner's nested calls, by its own key."""
        self.generation = 0
        """Changes when the runner does."""

    def tell(self, name: str, *arguments: Any) -> None:
        self._worker.send(SERVICE, [(messages.ASK, 0, name, arguments)])

    def ask(self, name: str, *arguments: Any) -> asyncio.Future[Any]:
        number = next(self._numbers)
        self._asked[number] = answer = self._worker.hub.io.loop.create_future()
        self._worker.send(SERVICE, [(messages.ASK, number, name, arguments)])
        return answer

    def hear(self, message: Message) -> None:
        kind, number, *rest = message
        if kind == messages.ASK:
            work = self._worker.hub.services.start(self._worker, *rest)
            if number:
                self._serving[number] = work
                work.add_done_callback(functools.partial(self._answer, number, self.generation))
        elif kind == messages.ABANDON:
            if number in self._serving:
                self._serving[number].cancel()
        elif not (answer := self._asked.pop(number)).done():
            answer.set_result(rest)

    def reset(self) -> None:
        """The runner is dead."""
        self.generation += 1
        serving, asked, tasks = self._serving, self._asked, self.tasks
        self._serving, self._asked, self.tasks = {}, {}, {}
        for work in serving.values():
            work.cancel()
        for answer in asked.values():
            if not answer.done():
                answer.set_exception(WorkerLost(f"{self._worker} lost its runner, and the values kept there."))
        for task in tasks.values():
            if task.awaited:  # nobody else wants its result
                self._worker.hub.stop(task)
        self._worker.hub.services.runner_gone(self._worker)

    def _answer(self, number: int, generation: int, work: asyncio.Future[Any]) -> None:
        error = WorkersError("The request was abandoned.") if work.cancelled() else work.exception()
        if generation == self.generation:
            del self._serving[number]
            answer = (True, work.result()) if error is None else (False, pickling.dumps(error))
            self._worker.send(SERVICE, [(messages.ANSWER, number, *answer)])
