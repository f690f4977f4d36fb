"""Workers joining, losing their runner, being warned or dismissed, and going."""

import math
from collections import deque
from collections.abc import Callable, Mapping

from managers.launch import Ending, State, Status
from workers.coordinator.core.absences import CHECKS_PER_LIVENESS, Absences
from workers.coordinator.core.allocations import INTERRUPTED, Allocation, Order
from workers.coordinator.core.groups import Group
from workers.coordinator.core.launching import Launching
from workers.coordinator.core.nesting import Nesting
from workers.coordinator.core.outside import Outside, Timer
from workers.coordinator.core.placement import Placement
from workers.coordinator.core.queues import WorkerQueue
from workers.coordinator.core.workers import WORKER_MOVES, Line, Standing, Worker, WorkerRecord, WorkerState
from workers.errors import CallTimeout, WorkerLost
from workers.observe.tail import quote
from workers.protocol import messages, requests
from workers.protocol.calls import DRIVER_ID, Call, Fault, Target, with_larger_group
from workers.protocol.needs import HostShare
from workers.protocol.states import moved

_LEAVE_SECONDS = 3.0
_CANCELLED_GRACE = 3.0
_PROVEN_AFTER = 10.0
_SLOW_START = 30.0
_FULL_LOGS_KEPT = 32
"""How many departed workers keep their whole log. Older ones keep only their last few lines."""
_NOT_THE_WORK = (Ending.CANCELLED, Ending.TIME_LIMIT, Ending.LOGIN_LOST, *INTERRUPTED)
_FINAL = (Ending.CANCELLED, Ending.TIME_LIMIT)


class Membership:
    def __init__(
        self,
        outside: Outside,
        groups: Mapping[str, Group],
        workers: dict[int, Worker],
        placement: Placement,
        launching: Launching,
        absences: Absences,
        nesting: Nesting,
        before_leaving: Callable[[Worker, Callable[[], None]], None],
    ) -> None:
        self._outside, self._groups, self._placement, self._launching = outside, groups, placement, launching
        self.workers, self._absences, self._nesting, self._before_leaving = workers, absences, nesting, before_leaving
        self.larger_group: Callable[[Group, Worker], str | None] = lambda group, worker: None
        """Names the group in which to rerun the item for which this worker had too little memory."""
        self.last_id, self.has_had_workers = DRIVER_ID, False
        self._timers: dict[int, Timer] = {}
        self._next_word_of_tidying = -math.inf
        self.gone: dict[int, WorkerRecord] = {}
        self.recently_gone: deque[WorkerRecord] = deque()

    def record_of(self, worker_id: int) -> WorkerRecord:
        if (worker := self.workers.get(worker_id)) is not None:
            return worker.record()
        if worker_id not in self.gone:
            raise ValueError(f"There has been no worker {worker_id!r} in this cluster.")
        return self.gone[worker_id]

    def serving(self, target: Target) -> list[int]:
        return [worker.id for worker in self.workers.values() if worker.takes_work and worker.queue.serves(target)]

    def is_remote(self, worker: Worker | None) -> bool:
        group = self._groups.get(worker.order.group) if worker else None
        return group is not None and not group.manager.loopback

    def interrupt(self, call: Call) -> None:
        if (queue := self._placement.withdraw(call)) is not None and queue.id in self.workers:
            self.workers[queue.id].line.command(messages.INTERRUPT, call.ticket)

    def interrupt_workers(self, ids: list[int], asker: Worker | None) -> None:
        for worker_id in set(ids) - {DRIVER_ID}:
            self.record_of(worker_id)
        for worker in filter(None, map(self.workers.get, ids)):
            is_at_work = worker.state in (WorkerState.READY, WorkerState.DRAINING)
            if is_at_work and worker is not asker and (call := worker.queue.running) is not None:
                self.interrupt(call)

    # Joining

    def join(
        self, order: Order, allocation: Allocation, slot: int, host: str, connect: Callable[[Worker], Line]
    ) -> None:
        self.last_id += 1
        former = self.workers.get(allocation.workers.get(slot, 0))
        self._enter(worker := Worker(self.last_id, host, order, allocation, slot, self._outside.now()), connect)
        worker.line.set_up_runner()
        self._give_terms(worker)
        self._placement.add(worker.queue)
        if former is not None:  # its place is taken, so it must not be given up or replaced
            former.stand(Standing.GIVEN_UP if former.counts else former.standing)
            former.drop("its job was restarted")
        self._set_timer(worker, _SLOW_START, lambda: self._explain_slow_start(worker))
        self._absences.watch()

    def inherit(self, worker: Worker, connect: Callable[[Worker], Line], grace: float) -> None:
        """Take over a worker of a coordinator that has died. It has `grace` seconds to find this one."""
        self._enter(worker, connect)
        self._give_terms(worker)
        self._absences.inherited(worker, grace)
        self._placement.add(worker.queue)
        self._move(worker, WorkerState.READY)

    @property
    def lease(self) -> float:
        return self._absences.lease

    def set_lease(self, lease: float) -> None:
        self._absences.lease = lease
        for worker in self.workers.values():
            self._give_terms(worker)

    def _enter(self, worker: Worker, connect: Callable[[Worker], Line]) -> None:
        worker.line = connect(worker)
        worker.queue = WorkerQueue(worker.id, worker.order.group, worker.line.send_calls, lambda: self._drained(worker))
        worker.queue.host = worker.host
        worker.queue.stands_in_for = self._group_of(worker).stands_in_for
        worker.allocation.workers[worker.slot] = worker.id
        self.workers[worker.id] = self._group_of(worker).workers[worker.id] = worker
        self._outside.announce(requests.WorkerJoined(worker.id, worker.host))

    def _give_terms(self, worker: Worker) -> None:
        liveness = self._absences.liveness
        worker.line.command(messages.WELCOME, liveness / CHECKS_PER_LIVENESS, liveness, self._absences.lease)

    def set_up(self, worker: Worker) -> None:
        """Mark the worker ready, as its runner has done all that comes before work."""
        if worker.state in (WorkerState.STARTING, WorkerState.RESTARTING):
            self._move(worker, WorkerState.READY)

    def note_share(self, worker: Worker, share: HostShare) -> None:
        """Record the share of its host, and the time, that the worker says it has."""
        group = self._group_of(worker)
        job = share.job and worker.allocation.launch.job_id
        worker.queue.share = share._replace(job=job, ends_at=self._outside.now() + share.ends_at)
        group.lifetime = max(group.lifetime, share.ends_at)

    def renew(self, worker_id: int) -> None:
        self.warned(self.workers[worker_id], "its time limit is too near for the work that waits", False, False)

    # What its supervisor says

    def runner_died(
        self, worker: Worker, epoch: int, ticket: int, item: int, blamed: int, cause: str, peak_memory: int
    ) -> None:
        worker.restarts += 1
        worker.peak_memory = max(worker.peak_memory, peak_memory)
        worker.line.command(messages.RESUME)
        worker.line.set_up_runner()
        if worker.state is WorkerState.READY:
            self._move(worker, WorkerState.RESTARTING)
        call, fault = worker.queue.sent.get(ticket), Fault(blamed)
        was_spent = fault is Fault.NOBODY
        kind: type[Exception] = WorkerLost
        text = f"{worker}: {cause}.{quote('Last output', worker.tail.text())}"
        if fault is Fault.TIMEOUT and call is not None:
            kind, text = CallTimeout, f"The call ran past its timeout of {call.spec.timeout:g} s. {text}"
        ran_out = call is not None and fault in (Fault.MAYBE_A_LEAK, Fault.OUT_OF_MEMORY)
        larger = self.larger_group(self._group_of(worker), worker) if ran_out else None
        fault = Fault.CRASH if fault is Fault.OUT_OF_MEMORY else fault
        crashed = fault in (Fault.CRASH, Fault.MAYBE_A_LEAK) and larger is None
        if crashed and (worker.is_leaving or self._nesting.blames_inner_item(worker.queue, call, text, fault)):
            fault = Fault.NOBODY
        if not worker.queue.sent and not was_spent:
            self._notify(f"{worker}: {cause}, while idle. It has a new runner.")
        self._placement.runner_died(
            worker.queue, epoch, ticket, item, lambda: with_larger_group(kind(text), larger), fault
        )

    def warned(self, worker: Worker, cause: str, by_deadline: bool, must_stay: bool) -> None:
        if by_deadline and worker.state is WorkerState.STARTING:
            self.retire(
                worker, "its job has less time left than warn_before. Ask for a longer time, or a shorter warn_before"
            )
        if worker.is_dismissed:
            return
        worker.cause, worker.fault = worker.cause or cause, Fault.NOBODY
        if worker.counts:
            worker.stand(Standing.MAY_BE_REQUEUED if must_stay else Standing.COUNTED)
        if not must_stay and worker.allocation.status.ending is not Ending.CANCELLED:  # it will not be back
            self._give_up_place(worker, replaceable=True)
        elif must_stay and not worker.is_leaving:
            self._inquire(worker, lambda: self._hurry_if_final(worker))
        self._stop_giving_work(worker, cause)

    def said_goodbye(self, worker: Worker, cause: str, may_be_the_call: bool) -> None:
        if not worker.is_dismissed:
            worker.cause, worker.fault = cause, Fault.SUSPECT if may_be_the_call else Fault.NOBODY

    def tidying(self, worker: Worker, seconds: int) -> None:
        """Note that the worker's runner has been in its exit handlers for this long. It says so each second."""
        if worker.is_hurried:
            worker.line.cut()
            return
        if seconds > 1 and (now := self._outside.now()) >= self._next_word_of_tidying:  # one line for all workers
            self._next_word_of_tidying = now + (most := messages.EXIT_HANDLER_SECONDS)
            self._notify(f"waiting for the exit handlers of worker {worker.id}, for up to {most} s.")
        if worker.queue.paused and worker.is_connected:
            self._set_timer(worker, _LEAVE_SECONDS, worker.line.cut)

    # Leaving

    def dismiss(self, worker: Worker, why: str, *, at_once: bool) -> None:
        """Send a worker away at the driver's wish. It is not replaced."""
        worker.cause, worker.fault = why, Fault.NOBODY
        worker.stand(worker.standing if worker.is_dismissed else Standing.DISMISSED)
        worker.may_linger = not at_once
        self._stop_giving_work(worker, why)
        if at_once:
            self._let_go(worker)
        else:
            worker.line.command(messages.INTERRUPT, 0)  # no call has this ticket: it only hands back the unstarted ones

    def remove(self, ids: list[int]) -> list[Worker]:
        """Dismiss these workers at once, and return those that were still here. A bad id removes none."""
        for worker_id in ids:
            if worker_id == DRIVER_ID:
                raise ValueError("Id 1 is the driver, which cannot be removed.")
            self.record_of(worker_id)
        workers = [self.workers[worker_id] for worker_id in ids if worker_id in self.workers]
        for worker in workers:
            self.dismiss(worker, "remove_workers was called", at_once=True)
        return workers

    def hurry(self, group: str | None) -> None:
        """Stop waiting for the exit handlers of this group's workers, or of all."""
        for worker in self.workers.values():
            worker.is_hurried |= group in (None, worker.order.group)

    def retire(self, worker: Worker, why: str) -> None:
        """Dismiss a worker that is unfit for work, and count that as a failed launch."""
        counted = worker.counts
        worker.stand(Standing.UNFIT)
        self.dismiss(worker, why, at_once=True)
        self._launching.failed(self._group_of(worker), worker.order, counted, f"{worker} was retired: {why}")

    def disconnected(self, worker: Worker, failure: Exception | None) -> None:
        expected = worker.is_dismissed or (worker.queue.paused and not worker.counts)
        worker.is_connected = False
        self._absences.forget(worker)
        self._placement.pause(worker.queue)
        if expected:
            self._bury(worker, Status(State.UNKNOWN), failure, expected=True)
        else:
            self._inquire(worker, lambda: self._bury(worker, worker.allocation.status, failure, expected=False))

    def _bury(self, worker: Worker, status: Status, failure: Exception | None, *, expected: bool) -> None:
        group, allocation, now = self._group_of(worker), worker.allocation, self._outside.now()
        text = worker.obituary(status, failure)
        fault = Fault.NOBODY if status.ending in _NOT_THE_WORK or status.state is State.QUEUED else worker.fault
        if worker.answers or now - worker.joined_at > _PROVEN_AFTER:
            group.failures = group.failures if worker.standing is Standing.UNFIT else 0
        elif (
            worker.counts
            and fault is Fault.SUSPECT
            and not allocation.open_ended
            and worker.state is WorkerState.STARTING
        ):
            worker.stand(Standing.GIVEN_UP)
            self._launching.failed(group, worker.order, 1, text)
        if allocation.workers.get(worker.slot) == worker.id:
            del allocation.workers[worker.slot]
            if worker.counts and _may_return(worker, status):
                allocation.returning[worker.slot] = now
            else:
                self._give_up_place(worker, replaceable=status.ending is not Ending.CANCELLED)
        self._move(worker, WorkerState.REMOVED if worker.is_dismissed else WorkerState.LOST)
        if not expected:
            self._notify(text.partition("\n")[0])
        self._cancel_timer(worker)
        del group.workers[worker.id], self.workers[worker.id]
        self.gone[worker.id] = record = worker.record(text)
        self.recently_gone.append(record)
        if len(self.recently_gone) > _FULL_LOGS_KEPT:
            self.recently_gone.popleft().tail.shrink(8 << 10)
        self._outside.announce(requests.WorkerLeft(worker.id))
        larger = self.larger_group(group, worker) if status.ending is Ending.OUT_OF_MEMORY else None
        self._placement.remove(worker.queue, lambda: with_larger_group(WorkerLost(text), larger), fault)
        self._launching.review(group, worker.order)

    def _stop_giving_work(self, worker: Worker, why: str) -> None:
        if not worker.queue.paused:
            self._move(worker, WorkerState.DRAINING)
            self._placement.close(worker.queue, f"{worker} takes no new work: {why}.")

    def _drained(self, worker: Worker) -> None:
        if worker.may_linger:
            self._before_leaving(worker, lambda: self._let_go(worker))
        else:
            self._let_go(worker)

    def _let_go(self, worker: Worker) -> None:
        # A job that ends by itself in its grace time is not requeued.
        if worker.standing is not Standing.MAY_BE_REQUEUED and not worker.queue.paused:
            self._placement.pause(worker.queue)
            worker.line.command(messages.LEAVE)
            self._set_timer(worker, _LEAVE_SECONDS, worker.line.cut)

    def _hurry_if_final(self, worker: Worker) -> None:
        """End a warned worker early if its job will not be requeued, instead of sitting out the scheduler's wait."""
        if worker.allocation.status.ending in _FINAL and worker.is_connected:
            worker.line.command(messages.PREEMPT, _CANCELLED_GRACE, worker.cause)

    def _give_up_place(self, worker: Worker, *, replaceable: bool) -> None:
        if worker.counts:
            worker.stand(Standing.GIVEN_UP)
            self._launching.lost(self._group_of(worker), 1, replaceable=replaceable)

    def _inquire(self, worker: Worker, then: Callable[[], None]) -> None:
        """Ask the manager what is happening to this worker's job."""
        answers_at_once = self._group_of(worker).manager.loopback or worker.allocation.open_ended

        def is_known(status: Status) -> bool:
            return (
                answers_at_once or bool(status.ending) or status.state is State.QUEUED or worker.slot in status.exited
            )

        self._outside.inquire(worker.allocation, is_known, then)

    def _move(self, worker: Worker, state: WorkerState) -> None:
        took_work = worker.takes_work
        worker.state = moved(WORKER_MOVES, worker.state, state)
        if worker.takes_work != took_work:
            self._group_of(worker).at_work += 1 if worker.takes_work else -1
            self._outside.announce(requests.WorkerListed(worker.id, worker.order.group, worker.takes_work))
        self._launching.changed()

    def _set_timer(self, worker: Worker, seconds: float, action: Callable[[], object]) -> None:
        self._cancel_timer(worker)
        self._timers[worker.id] = self._outside.later(seconds, action)

    def _cancel_timer(self, worker: Worker) -> None:
        if (timer := self._timers.pop(worker.id, None)) is not None:
            timer.cancel()

    def _explain_slow_start(self, worker: Worker) -> None:
        if worker.state is WorkerState.STARTING:
            self._notify(f"{worker} has connected, and is still receiving files or replaying everywhere calls.")

    def _group_of(self, worker: Worker) -> Group:
        return self._groups[worker.order.group]

    def _notify(self, text: str) -> None:
        self._outside.announce(requests.Notice(text))


def _may_return(worker: Worker, status: Status) -> bool:
    if status.state is State.ENDED or status.ending in _FINAL:
        return False
    stopped = status.ending in INTERRUPTED
    return worker.standing is Standing.MAY_BE_REQUEUED or stopped or status.state is State.QUEUED
