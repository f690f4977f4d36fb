"""What a runner does before it takes work: its settings, then every successful `everywhere`, in order."""

import asyncio
import pickle
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from workers.client.base import NO_STATE, State, Target, Task
from workers.coordinator.core.placement import SetupTask
from workers.errors import WorkerLost
from workers.observe.tail import quote
from workers.protocol import messages
from workers.protocol.calls import Fault
from workers.protocol.parcel import Payload
from workers.serialize import pickling
from workers.serialize.failures import describe_error

if TYPE_CHECKING:
    from workers.client.local import Hub
    from workers.coordinator.core.membership import Worker

_SUCCESS = (messages.PLAIN, messages.VALUE)


class _Step(NamedTuple):
    function: Payload
    arguments: Payload
    target: Target
    purpose: str = "replay an everywhere call"
    state: State = NO_STATE


class _Setup(SetupTask):
    def __init__(self, worker: "Worker", step: _Step, then: Callable[[Payload], None] | None = None) -> None:
        super().__init__(step.function, step.arguments, worker.id)
        self._worker, self._then, self._purpose = worker, then, step.purpose
        self._generation, self.state = worker.line.generation, step.state

    def again(self) -> None:
        if self._generation == self._worker.line.generation:  # a new runner starts from the top anyway
            self._worker.seat.setup.appendleft(self)

    def finished(self, outcome: int, payload: Payload, seconds: float) -> None:
        worker = self._worker
        if outcome not in _SUCCESS:
            worker.retire(f"it could not {self._purpose}.{quote('The error', describe_error(payload))}")
            return
        if self._then is not None:
            self._then(payload)
        if not worker.seat.setup and worker.state in ("starting", "restarting"):
            worker.set_state("ready")

    def failed(self, error: Exception, fault: Fault, item: int) -> None:
        if self._worker.state not in ("draining", "lost", "removed"):
            self._worker.retire(f"it could not finish its start-up and everywhere calls. {error}")


class _Everywhere(Task):
    def __init__(self, worker: "Worker", step: _Step) -> None:
        super().__init__(step.function, step.arguments, worker.id)
        self.worker, self.state = worker, step.state
        self.ran_in: int | None = None
        self.ended: asyncio.Future[tuple[int, int, Payload] | None] = worker.hub.io.loop.create_future()
        """None if the worker was taken away, which is no fault of the call's."""

    def starting(self, worker: int) -> bool:
        if worker != self.worker.id:  # a checkpoint must not move it to another
            self.ended.set_result(None)
        return worker == self.worker.id

    def finished(self, outcome: int, payload: Payload, seconds: float) -> None:
        self.ran_in = self.worker.line.generation if outcome in _SUCCESS else None
        self.ended.set_result((self.worker.id, outcome, payload))

    def failed(self, error: Exception, fault: Fault, item: int) -> None:
        taken_away = fault in (Fault.NOBODY, Fault.FINAL) and self.worker.state in ("draining", "lost", "removed")
        self.ended.set_result(None if taken_away else (self.worker.id, messages.FAILED, pickling.dumps(error)))


class Replay:
    def __init__(self, hub: "Hub") -> None:
        self._hub = hub
        self._steps: list[_Step] = []

    def prepare(self, worker: "Worker") -> None:
        """Queue all that a new runner of this worker must do first."""

        def note_pid(payload: Payload) -> None:
            assert isinstance(payload, bytes)
            worker.pid = pickle.loads(payload)
            worker.direct.accept(worker.pid)

        function, arguments = self._hub.code.settings(worker)
        first = _Step(pickling.dumps(function), pickling.dumps((arguments, {})), None, "set itself up")
        worker.seat.setup.clear()
        worker.seat.setup.append(_Setup(worker, first, note_pid))
        worker.seat.setup.extend(_Setup(worker, step) for step in self._steps if worker.seat.serves(step.target))

    def run_first(self, function: Payload, arguments: Payload) -> None:
        """Have the runners that there are now run this before further work."""
        self._queue(_Step(function, arguments, None, "follow a reload"), {})

    def _queue(self, step: _Step, done: dict[int, Any]) -> None:
        """For every runner but those that have `done` it."""
        for worker in list(self._hub.workers.values()):
            if worker.seat.serves(step.target) and done.get(worker.id) != worker.line.generation:
                worker.seat.setup.append(_Setup(worker, step))
                self._hub.dispatcher.fill(worker.seat)

    def forget(self, target: Target) -> None:
        self._steps = [step for step in self._steps if step.target != target]

    async def everywhere(
        self, function: Payload, arguments: Payload, target: Target, state: State
    ) -> list[tuple[int, int, Payload]]:
        """Gives (worker, outcome, payload) for each worker that stayed."""
        step = _Step(function, arguments, target, state=state)
        workers = [worker for worker in self._hub.workers.values() if worker.state in ("ready", "restarting")]
        tasks = [_Everywhere(worker, step) for worker in workers if worker.seat.serves(target)]
        for task in tasks:
            self._hub.dispatcher.submit(task)
        try:
            results = [await asyncio.shield(task.ended) for task in tasks]
        except asyncio.CancelledError:
            for task in tasks:
                self._hub.stop(task)
            raise
        if self._hub.closed:
            raise WorkerLost("The cluster was closed before everywhere had finished.")
        if all(task.ran_in is not None or task.ended.result() is None for task in tasks):
            self._steps.append(step)
            self._queue(step, {task.worker.id: task.ran_in for task in tasks})
        return [result for result in results if result is not None]
