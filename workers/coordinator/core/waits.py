"""Calls that workers make: passed on through the driver, which also sees when they wait for each other."""

import contextlib
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from workers.client.base import DRIVER_ID, Target, Task
from workers.coordinator.keeping import Making
from workers.errors import WorkersError
from workers.protocol.calls import Fault
from workers.protocol.parcel import Payload
from workers.serialize import pickling

if TYPE_CHECKING:
    from workers.client.local import Hub
    from workers.coordinator.core.membership import Worker


Waiter = int | Task
"""A worker, by id, or a call that a worker made to the driver."""
_CHECK_INTERVAL = 0.2


class RelayedTask(Task):
    """Stands here for a task in a runner, and reports all that happens to it."""

    def __init__(self, origin: "Worker", key: int, function: Payload, arguments: Payload, target: Target) -> None:
        super().__init__(function, arguments, target)
        self.origin = origin
        self._key = key
        self._generation = origin.line.generation
        origin.line.tasks[key] = self
        if running := next(iter(origin.seat.flights.values()), None):
            self.caller, self.state = running.caller, running.state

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
        self._waits: dict[Waiter, Task] = {}
        """The task that each is blocked on."""
        self._checking = False

    def runs_inline(self, caller: "Worker", target: Target) -> bool:
        if type(target) is int:
            return target == caller.id
        dispatcher = self._hub.dispatcher
        if any(seat.serves(target) for seat in dispatcher.idle.values()):
            return False
        # From outside a pool, the caller's own earlier calls are worth waiting for: they cannot be waiting for it.
        own_calls = (task.seat for task in caller.line.tasks.values() if task.seat is not None)
        return caller.seat.serves(target) or not any(seat.serves(target) for seat in own_calls)

    def queue_of(self, task: Task) -> deque[Task]:
        """Where the task is, if it waits."""
        dispatcher = self._hub.dispatcher
        seat = dispatcher.seats.get(task.target) if type(task.target) is int else None
        return seat.own if seat else dispatcher.queues.get(task.target, deque())

    def note_wait(self, waiter: Waiter, task: Task | None) -> None:
        if task is None:
            self._waits.pop(waiter, None)
            return
        self._waits[waiter] = task
        if not self._checking:
            self._checking = True
            self._hub.io.loop.call_later(_CHECK_INTERVAL, self._check, [])

    @contextlib.contextmanager
    def waiting(self, waiter: Waiter | None, task: Task | None) -> Iterator[None]:
        if waiter is not None and task is not None:
            self.note_wait(waiter, task)
        try:
            yield
        finally:
            if waiter is not None and self._waits.get(waiter) is task:
                self.note_wait(waiter, None)

    def _check(self, suspects: list[Task]) -> None:
        """A cycle must show twice running, since an answer that ends one of its waits may be on its way."""
        stuck = []
        for cycle in self._cycles():
            queued = [task for task in map(self._waits.__getitem__, cycle) if task in self.queue_of(task)]
            if queued and (newest := max(queued, key=lambda task: task.order)) in suspects:
                self._fail(newest, cycle)
            elif queued:
                stuck.append(newest)
        self._checking = bool(self._waits)
        if self._checking:
            self._hub.io.loop.call_later(_CHECK_INTERVAL, self._check, stuck)

    def _cycles(self) -> Iterator[list[Waiter]]:
        needs = {waiter: self._could_end(task) for waiter, task in self._waits.items()}
        while hopeful := [waiter for waiter, others in needs.items() if not others or not needs.keys() >= set(others)]:
            for waiter in hopeful:
                del needs[waiter]
        seen: set[Waiter] = set()
        for waiter in needs:
            path = []
            while waiter not in seen:
                seen.add(waiter)
                path.append(waiter)
                waiter = needs[waiter][0]
            if waiter in path:
                yield path[path.index(waiter) :]

    def _could_end(self, task: Task) -> list[Waiter]:
        """Those of whom one must get on for the task to end. Empty if it may end without them."""
        if task.seat is not None:
            return [task.seat.id]
        if isinstance(task, Making) and task.borrower is not None:
            return [task.borrower]
        if task.target == DRIVER_ID:
            return [task]
        fleets = (fleet for fleet in self._hub.fleets.values() if task.target in (None, fleet.name))
        if task not in self.queue_of(task) or any(fleet.coming or fleet.may_adapt_up for fleet in fleets):
            return []
        members: list[Waiter] = [seat.id for seat in self._hub.dispatcher.members(task.target)]
        about_to_borrow = isinstance(task, Making) and any(self._waits.get(member) is task for member in members)
        return [] if about_to_borrow else members

    def _fail(self, task: Task, cycle: list[Waiter]) -> None:
        names = " -> ".join(str(waiter if isinstance(waiter, int) else DRIVER_ID) for waiter in [*cycle, cycle[0]])
        queue = self.queue_of(task)
        queue.remove(task)
        if not queue:
            self._hub.dispatcher.queues.pop(task.target, None)
        error = WorkersError(f"Deadlock: a cycle of waits, {names}. A worker runs one call at a time.")
        task.failed(error, Fault.FINAL, -1)
