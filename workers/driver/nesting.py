"""Calls that workers make: passed on through the driver, which also sees when they wait for each other."""

from typing import TYPE_CHECKING, Any

from workers.context import DRIVER_ID, Fault, Target, Task
from workers.errors import WorkersError
from workers.wire import pickling
from workers.wire.parcel import Payload

if TYPE_CHECKING:
    from workers.driver.hub import Hub
    from workers.driver.worker import Worker


class RelayedTask(Task):
    """Stands here for a task in a runner, and reports all that happens to it."""

    def __init__(self, origin: "Worker", key: int, function: Payload, arguments: Payload, target: Target) -> None:
        super().__init__(function, arguments, target)
        self.origin = origin
        self._key = key
        self._generation = origin.line.generation
        origin.line.tasks[key] = self
        if running := next(iter(origin.seat.flights.values()), None):
            self.caller = running.caller

    def starting(self, worker: int) -> bool:
        self._report("starting", worker)
        return True

    def printed(self, data: bytes) -> None:
        self._report("printed", data)

    def shortened(self, keep: int) -> None:
        self._report("shortened", keep)

    def saved(self, item: int, checkpoint: Payload) -> None:
        super().saved(item, checkpoint)
        self._report("saved", item, checkpoint)

    def finished(self, outcome: int, payload: Payload, seconds: float) -> None:
        self._report("finished", outcome, payload, seconds)

    def failed(self, error: Exception, fault: Fault, item: int) -> None:
        self._report("failed", pickling.dumps(error), int(fault), item)

    def _report(self, *event: Any) -> None:
        self.origin.hub.io.soon(self._send, event)  # a call to the driver itself reports from its own thread

    def _send(self, event: tuple[Any, ...]) -> None:
        line = self.origin.line
        if self._generation == line.generation:
            if event[0] in ("finished", "failed"):
                del line.tasks[self._key]
            line.tell("task", self._key, *event)


class Nesting:
    def __init__(self, hub: "Hub") -> None:
        self._hub = hub
        self._waits: dict[int, Task] = {}
        """By worker id: the task that its runner is blocked on."""
        self._driver_waits: dict[Task, Task] = {}
        """By call that a worker made to the driver: the task that it is blocked on in turn."""

    def runs_inline(self, caller: "Worker", target: Target) -> bool:
        if type(target) is int:
            return target == caller.id
        dispatcher = self._hub.dispatcher
        if any(seat.serves(target) for seat in dispatcher.idle.values()):
            return False
        # From outside a pool, the caller's own earlier calls are worth waiting for: they cannot be waiting for it.
        own_calls = (task.seat for task in caller.line.tasks.values() if task.seat is not None)
        return caller.seat.serves(target) or not any(seat.serves(target) for seat in own_calls)

    def worker_waits(self, worker: "Worker", task: Task | None) -> None:
        if task is None:
            self._waits.pop(worker.id, None)
        else:
            self._waits[worker.id] = task
            self._break_cycle(task)

    def driver_waits(self, within: Task, task: Task | None) -> None:
        if task is None:
            self._driver_waits.pop(within, None)
        else:
            self._driver_waits[within] = task
            self._break_cycle(task)

    def _break_cycle(self, newest: Task) -> None:
        """Follow each wait to the worker that must act for it to end. If that leads back, fail a call that waits."""
        path: list[tuple[int, Task]] = []
        task: Task | None = newest
        while task is not None and all(task is not seen for _, seen in path):
            if task.seat is not None:
                owner = task.seat.id
            elif task.target == DRIVER_ID or any(task in seat.own for seat in self._pinned(task)):
                owner = task.target
            else:
                return
            path.append((owner, task))
            task = self._driver_waits.get(task) if owner == DRIVER_ID else self._waits.get(owner)
        stuck = next((task for owner, task in path if task.seat is None and owner != DRIVER_ID), None)
        if task is newest and stuck is not None:
            owners = [owner for owner, _ in path]
            cycle = " -> ".join(map(str, [owners[-1], *owners]))
            error = WorkersError(f"Deadlock: a cycle of waits, {cycle}. A worker runs one call at a time.")
            next(iter(self._pinned(stuck))).own.remove(stuck)
            stuck.failed(error, Fault.FINAL, -1)

    def _pinned(self, task: Task) -> list[Any]:
        seat = self._hub.dispatcher.seats.get(task.target) if type(task.target) is int else None
        return [seat] if seat else []
