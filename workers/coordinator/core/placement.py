"""Which worker runs which task, and what becomes of tasks when workers go. No I/O, and one thread.

An idle worker gets one task, unless they come in a burst. A worker that has just answered quickly also gets more of
the same function to hold, which hides the round trip. If one of them then runs long, its supervisor hands the others
back.
"""

import itertools
import operator
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from workers.client.base import Target, Task
from workers.coordinator.core.queues import Seat
from workers.errors import RemoteError, WorkerLost
from workers.execution.policy import MAX_REQUEUES, MAX_STRIKES, requeued_too_often
from workers.protocol import messages
from workers.protocol.calls import Fault

_MAX_HELD_BYTES = 512 << 10
_PATIENCE = 3.0
"""In batch lengths: how long a call may keep work waiting behind it."""
_BURST = 16
"""When more tasks than this come at once, even an idle worker may get several."""


class Dispatcher:
    def __init__(self, hopeless: Callable[[Target], Exception | None]) -> None:
        """`hopeless` is asked about a target that has no open seat: its tasks' error, or None if a seat may come."""
        self.seats: dict[int, Seat] = {}
        self.idle: dict[int, Seat] = {}
        self.queues: dict[Target, deque[Task]] = {}
        """Tasks for pools. No queue is empty, and none has an idle seat that serves it."""
        self._hopeless = hopeless
        self._order = itertools.count()

    # From callers

    def submit(self, *tasks: Task) -> None:
        for task in tasks:
            task.order = next(self._order)
        # Target by target, in order: a worker prefers its own tasks, but an idle one is owed to whichever came first.
        for _, group in itertools.groupby(tasks, operator.attrgetter("target")):
            run = list(group)
            self._enqueue(run, front=False, ahead=len(run) > _BURST)

    def withdraw(self, task: Task) -> Seat | None:
        """Fails a waiting task. For one that has been sent, returns the seat that must interrupt it."""
        if task.seat is not None:
            task.stopped = True
            seat: Seat = task.seat
            return seat
        pinned = self.seats.get(task.target) if type(task.target) is int else None
        queue = pinned.own if pinned else self.queues.get(task.target)
        if queue and task in queue:
            queue.remove(task)
            if not queue:
                self.queues.pop(task.target, None)
            task.failed(_interrupted(), Fault.FINAL, -1)
        return None

    def members(self, target: Target) -> Iterable[Seat]:
        return (seat for seat in self.seats.values() if seat.closed is None and seat.serves(target))

    def review(self) -> None:
        """Fail the tasks that no worker is left, or coming, to run."""
        for target in list(self.queues):
            self._offer(target)

    def fail_all(self, error: Callable[[], Exception]) -> None:
        while self.queues:
            for task in self.queues.popitem()[1]:
                task.failed(error(), Fault.FINAL, -1)

    # From workers

    def add(self, seat: Seat) -> None:
        self.seats[seat.id] = seat
        self.fill(seat)

    def answered(self, seat: Seat, ticket: int, outcome: int, payload: Any, seconds: float) -> None:
        """Call `fill` after a run of these."""
        if outcome == messages.SKIPPED:
            self.hand_back(seat, payload, ticket - 1, None)
            return
        if (task := seat.flights.pop(ticket, None)) is None:
            return
        task.seat = None
        seat.timed(task, seconds)
        if outcome == messages.REQUEUED:
            self._run_again(seat, task)
        else:
            task.finished(outcome, payload, seconds)

    def hand_back(self, seat: Seat, epoch: int, ticket: int, item: int | None) -> None:
        """Of what was sent before `epoch`, nothing after that item of that ticket will start."""
        seat.epoch = max(seat.epoch, epoch)
        seat.last_function = None
        running = seat.flights.get(ticket)
        if running is not None and item is not None and running.epoch < epoch and item + 1 < running.size:
            running.size = item + 1
            running.shortened(item + 1)
        self._put_back(self._recall(seat, lambda task: task.ticket > ticket and task.epoch < epoch))

    def runner_died(
        self, seat: Seat, epoch: int, ticket: int, item: int, error: Callable[[], Exception], fault: Fault
    ) -> None:
        """`ticket` is the last that it started. The seat's `setup` must already be that of the new runner."""
        seat.epoch, seat.last_function = epoch, None
        started = self._recall(seat, lambda task: task.ticket <= ticket)
        # A task whose mere arrival kills the runner, by its size, never starts and would be sent for ever.
        seat.deaths_on_arrival = seat.deaths_on_arrival + 1 if seat.flights and not started else 0
        if seat.deaths_on_arrival >= MAX_STRIKES:
            first = next(iter(seat.flights))
            started, item = self._recall(seat, lambda task: task.ticket == first), 0
        self._put_back(self._recall(seat, lambda task: True))
        for task in started:
            self._abort(seat, task, error(), fault, item)
        self.fill(seat)

    def pause(self, seat: Seat) -> None:
        """Its link is gone. Its tasks stay put until the cause is known."""
        seat.paused = True
        self.idle.pop(seat.id, None)

    def close(self, seat: Seat, why: str) -> None:
        """It finishes what it runs, and starts nothing else."""
        seat.closed = why
        self.idle.pop(seat.id, None)
        own, seat.own = seat.own, deque()
        self._enqueue(own, front=False)
        self.fill(seat)

    def remove(self, seat: Seat, error: Callable[[], Exception], fault: Fault) -> None:
        self.pause(seat)
        del self.seats[seat.id]
        flights = self._recall(seat, lambda task: True)
        for task in flights:
            self._abort(seat, task, error(), fault, 0 if len(flights) == 1 and task.size == 1 else -1)
        while seat.own:
            seat.own.popleft().failed(error(), Fault.FINAL, -1)
        seat.setup.clear()
        self.review()

    # Sending

    def fill(self, seat: Seat, *, ahead: bool = True) -> None:
        flights = seat.flights
        if seat.paused:
            return
        if seat.closed is not None:
            if not flights:
                seat.drained()
            return
        room = seat.room() if ahead and not seat.setup else 1
        sending: list[Any] = []
        while len(flights) < room and (queue := seat.setup or seat.own or self._oldest_queue(seat)):
            target = queue[0].target
            shared = queue is not seat.own and queue is not seat.setup
            if shared and room > 1:
                room = min(room, len(flights) + seat.share(queue, len(self.seats)))
            room = self._take(seat, queue, room, sending)
            if shared and not queue:
                del self.queues[target]
                room = seat.room() if not flights and ahead else min(room, len(flights) or 1)
        if sending:
            self.idle.pop(seat.id, None)
            if len(flights) == 1:
                seat.lone_ticket, seat.lone_sent_at = seat.last_ticket, time.monotonic()
            seat.send(sending)
        elif not flights and seat.id not in self.idle:
            self.idle[seat.id], seat.idle_since = seat, time.monotonic()

    def _take(self, seat: Seat, queue: deque[Task], room: int, sending: list[Any]) -> int:
        """Move tasks from the queue to the seat. Returns the room, which is less if one could not be held."""
        flights, epoch = seat.flights, seat.epoch
        patience = _PATIENCE * seat.batch_seconds
        held, previous = len(flights), None
        while queue and held < room:
            task = queue[0]
            function, arguments = task.function, task.arguments
            if room > 1 and (
                function != seat.last_function
                or task.alone
                or task.checkpoint is not None
                or (held + 1) * (len(function) + len(arguments)) > _MAX_HELD_BYTES
            ):
                room = 1
                continue
            queue.popleft()
            if not task.starting(seat.id):
                continue
            seat.last_ticket = ticket = seat.last_ticket + 1
            task.seat, task.ticket, task.epoch = seat, ticket, epoch
            flights[ticket] = task
            held += 1
            limit: float | None = patience
            if room == 1 and task.size == 1:
                limit, seat.solo_ticket = 0, ticket
            elif previous is not None and not task.flags & messages.BATCH:
                limit = None  # calls that were all taken for quick share one limit
            if_new = None if function is previous else function
            sending.append(
                (ticket, epoch, if_new, arguments, task.flags, task.timeout, limit, task.checkpoint, task.state.number)
            )
            previous = function
        return room

    def _oldest_queue(self, seat: Seat) -> deque[Task] | None:
        oldest = None
        for target, queue in self.queues.items():
            if seat.serves(target) and (oldest is None or queue[0].order < oldest[0].order):
                oldest = queue
        return oldest

    # Queueing

    def _enqueue(self, tasks: Sequence[Task], *, front: bool, ahead: bool = False) -> None:
        passed_over = () if front else tuple(self.queues)  # no idle seat serves these
        for task in reversed(tasks) if front else tasks:
            target = task.target
            if type(target) is not int:
                if (queue := self.queues.get(target)) is None:
                    queue = self.queues[target] = deque()
            elif (seat := self.seats.get(target)) is not None and seat.closed is None:
                queue = seat.own
            else:
                error = WorkerLost(seat.closed) if seat else self._hopeless(target)
                task.failed(error or WorkerLost(f"Worker {target} is gone."), Fault.FINAL, -1)
                continue
            if front:
                queue.appendleft(task)
            else:
                queue.append(task)
        for target in {task.target for task in tasks}.difference(passed_over):
            self._offer(target, ahead=ahead)

    def _offer(self, target: Target, *, ahead: bool = False) -> None:
        if type(target) is int:
            if (pinned := self.seats.get(target)) is not None and pinned.own and not pinned.flights:
                self.fill(pinned, ahead=False)
            return
        while target in self.queues:
            seat = next((seat for seat in self.idle.values() if seat.serves(target)), None)
            if seat is None:
                break
            self.fill(seat, ahead=ahead)
        if target in self.queues and not any(self.members(target)) and self._hopeless(target):
            for task in self.queues.pop(target):
                task.failed(self._hopeless(target) or WorkerLost("No worker is left."), Fault.FINAL, -1)

    def _recall(self, seat: Seat, chosen: Callable[[Task], bool]) -> list[Task]:
        tasks = [task for task in seat.flights.values() if chosen(task)]
        for task in tasks:
            del seat.flights[task.ticket]
            task.seat = None
        return tasks

    def _put_back(self, tasks: list[Task]) -> None:
        waiting = []
        for task in tasks:
            if task.stopped:
                task.failed(_interrupted(), Fault.FINAL, -1)
            elif isinstance(task, SetupTask):
                task.again()
            else:
                task.returned()
                waiting.append(task)
        self._enqueue(waiting, front=True)

    def _abort(self, seat: Seat, task: Task, error: Exception, fault: Fault, item: int) -> None:
        """Only a call that has saved a checkpoint may run again. Maps decide for their own items."""
        if (
            task.checkpoint is not None
            and fault < Fault.TIMEOUT
            and not task.stopped
            and not task.flags & messages.BATCH
        ):
            task.strikes += fault is not Fault.NOBODY
            if task.strikes < MAX_STRIKES:
                self._run_again(seat, task, error)
                return
        task.failed(error, fault, item)

    def _run_again(self, seat: Seat, task: Task, loss: Exception | None = None) -> None:
        task.requeues += 1
        if isinstance(task, SetupTask) or task.requeues > MAX_REQUEUES:
            task.failed(requeued_too_often(), Fault.FINAL, -1)
            return
        if type(task.target) is not str and task.target is not None and not any(self.members(task.target)):
            task.target = seat.group if self._has_prospects(seat.group) else None
        if loss is not None and type(task.target) is not int and not self._has_prospects(task.target):
            task.failed(loss, Fault.FINAL, -1)
        else:
            self._put_back([task])

    def _has_prospects(self, target: Target) -> bool:
        return any(self.members(target)) or self._hopeless(target) is None


class SetupTask(Task):
    """A task for `Seat.setup`."""

    alone = True

    def again(self) -> None:
        """It was handed back unstarted."""
        raise NotImplementedError


def _interrupted() -> Exception:
    return RemoteError("KeyboardInterrupt", "the call was interrupted before it started", "")
