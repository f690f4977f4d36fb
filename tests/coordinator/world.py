"""A scheduler, a clock and workers in memory, for the coordinator's core. Messages arrive late, but in order."""

import functools
import heapq
import itertools
import math
from collections import deque
from dataclasses import dataclass, field
from types import SimpleNamespace

from managers.launch import Ending, ManagerError, State, Status
from workers.coordinator.core import failover
from workers.coordinator.core.cluster import ClusterCore
from workers.coordinator.core.failover import Handover
from workers.coordinator.core.outside import Hooks
from workers.coordinator.core.queues import SetupCall
from workers.errors import WorkerLost
from workers.protocol import messages
from workers.protocol.calls import Call, CallSpec, CallState, Fault
from workers.protocol.frames import CALLS, CONTROL
from workers.protocol.needs import HostShare
from workers.worker.supervisor import FailoverNotes

LIVENESS, LEASE = 60, 300


class Probe(Call):
    def __init__(self, number, target, **options):
        super().__init__(CallSpec(b"f", str(number).encode(), target=target, timeout=1, **options))
        self.first_target, self.endings = target, []

    def finished(self, outcome, payload, seconds):
        self.endings.append("finished")

    def failed(self, error, fault, item):
        self.endings.append(error)

    def pass_to(self, placement):
        """A successor's. It knows of a saved call only what it is, and to whom it was sent."""
        sent_to, self.sent_to, self.state, self.attempts, self.epoch = self.sent_to, None, CallState.NEW, None, 0
        if sent_to is None:
            placement.submit(self)
        elif sent_to.id in placement.workers:
            placement.inherit(placement.workers[sent_to.id], self.ticket, self)
        else:
            self.state = CallState.ENDED
            self.failed(WorkerLost("its worker was lost meanwhile"), Fault.FINAL, -1)


@dataclass(order=True)
class Timer:
    due: float
    order: int
    action: object = field(compare=False)

    def cancel(self):
        self.action = None


class Job:
    command, remark = "start", ""

    def __init__(self, job_id, order, count):
        self.job_id, self.order, self.count, self.memo = job_id, order, count, self
        self.status, self.unstarted, self.is_cancelled = Status(State.QUEUED), list(range(count)), False


class _Setup(SetupCall):
    def __init__(self, model):
        super().__init__(CallSpec(b"set up", b"", target=model.worker.id, alone=True))
        self.model = model

    def returned(self):
        if self.model.setup is self:
            self.model.worker.queue.setup.appendleft(self)

    def finished(self, outcome, payload, seconds):
        self.model.command(messages.SET_UP, True)
        self.model.membership.note_share(
            self.model.worker, HostShare(ends_at=self.model.ends_at - self.model.world.clock)
        )
        self.model.membership.set_up(self.model.worker)

    def failed(self, error, fault, item):
        if not self.model.worker.is_leaving:
            self.model.membership.retire(self.model.worker, "it could not set itself up")


class Model:
    """A supervisor and its runner, and the link to them."""

    def __init__(self, world, worker):
        self.world, self.contact, self.notes = world, self, FailoverNotes()
        self.ends_at = world.clock + world.lifetime
        self.serve(worker)
        self.inbox, self.outbox, self.unacknowledged = deque(), deque(), deque(maxlen=4)
        self.epoch = self.claimed = self.started = 0
        self.running, self.restarting, self.is_frozen, self.is_dead = None, False, False, False

    def serve(self, worker):
        self.worker, self.handover = worker, None
        self.membership, self.placement = self.world.core.membership, self.world.core.placement
        return self

    def meet_heir(self, generation, overlap):
        """`overlap` messages that the dead coordinator has dealt with come again. Below zero, some never come."""
        self.handover = Handover(self.worker, self.placement, generation, lambda request: None)
        for _ in range(min(overlap, len(self.unacknowledged))):
            self.outbox.appendleft(self.unacknowledged.pop())
        for _ in range(min(-overlap, len(self.outbox))):
            self.outbox.popleft()
        for _ in range(min(abs(overlap), len(self.inbox))):
            self.inbox.pop()
        self.unacknowledged.clear()
        if self.is_dead and not self.outbox:  # the successor finds that out for itself
            self.outbox.append((CONTROL, [(messages.GOODBYE,)]))
        if self.is_frozen or self.is_dead:
            return
        self.world.core.absences.came_back(self.worker)
        for message in [(messages.ADOPTED, generation, 0), *self.notes.warnings]:
            self._say(CONTROL, *message)
        if self.notes.death is not None:
            self._say(CONTROL, *self.notes.death)
        else:
            self.take_back(0) if self.notes.is_set_up else self.crash(Fault.NOBODY)

    def send_calls(self, calls):
        self.inbox.extend(calls)

    def command(self, kind, *details):
        if kind == messages.RESUME:
            self.inbox.clear()
            self.restarting, self.notes.death = False, None
        elif kind == messages.SET_UP:
            self.notes.is_set_up = not self.restarting
        elif kind == messages.INTERRUPT:
            self.take_back(0)
        elif kind == messages.LEAVE:
            self.die()

    def cut(self):
        self.die()
        self.world.later(0, self.deliver_all)

    def is_cut_off(self):
        return False

    def redial(self):
        pass

    def set_up_runner(self):
        self.setup = _Setup(self)
        self.worker.queue.setup = deque([self.setup])

    def step(self, outcome=messages.PLAIN):
        if self.is_dead or self.is_frozen:
            return
        if self.running is not None:
            if self.running and outcome == messages.REQUEUED:
                self.world.requeued.append(int(self.running))
            self._answer(self.started, outcome if self.running else messages.PLAIN, b"")
            self.running = None
        elif self.inbox and self.inbox[0][0] < self.claimed:  # a runner takes it for one that was handed back
            self.inbox.popleft()
        elif self.inbox and not self.restarting:
            self.claimed, epoch, _, arguments, *_ = self.inbox.popleft()
            if epoch != self.epoch:
                self._answer(self.claimed, messages.SKIPPED, self.epoch)
                return
            self.started, self.running = self.claimed, arguments
            if arguments:
                self.world.runs.append((int(arguments), self.worker.queue))

    def take_back(self, steps_meanwhile):
        if not self.restarting and not self.is_frozen:
            self.epoch += 1
            for _ in range(steps_meanwhile):
                self.step()
            self._say(CONTROL, messages.HANDBACK, self.epoch, self.claimed, 0)

    def make_way(self):
        """As at `max_calls`, on finishing a call."""
        if self.running and not self.restarting and not self.is_frozen:
            self._answer(0, messages.SPENT, 0)
            self.step()
            self.crash(Fault.NOBODY)

    def crash(self, fault=Fault.CRASH):
        if not self.restarting and not self.is_frozen:
            self.epoch += 1
            fault = Fault.CRASH if fault is Fault.TIMEOUT and not self.running else fault
            self._say(CONTROL, *self.notes.died(self.epoch, self.started, 0, fault, "it crashed", 0))
            self.claimed, self.running, self.restarting = 0, None, True

    def warn(self, *, must_stay):
        self.take_back(0)
        self._say(CONTROL, *self.notes.warned("it was warned", False, must_stay))

    def die(self):
        self._say(CONTROL, messages.GOODBYE)
        self.is_dead = True

    def deliver(self):
        if not self.outbox:
            return
        self.unacknowledged.append(said := self.outbox.popleft())
        handlers = {
            messages.HANDBACK: functools.partial(self.placement.hand_back, self.worker.queue),
            messages.RUNNER_DIED: functools.partial(self.membership.runner_died, self.worker),
            messages.DRAINING: functools.partial(self.membership.warned, self.worker),
            messages.GOODBYE: self._disconnect,
            messages.ADOPTED: lambda *_: None,
        }
        for lane, (message,) in [said] if self.handover is None else self.handover.sift([said]):
            self.placement.answered(self.worker.queue, *message) if lane == CALLS else handlers[message[0]](
                *message[1:]
            )
        self.placement.fill(self.worker.queue)

    def deliver_all(self):
        while self.outbox:
            self.deliver()

    def _disconnect(self):
        self.world.models.remove(self)
        job = self.worker.allocation.launch
        if job.status.state is State.RUNNING:
            job.status = Status(State.RUNNING, exited=frozenset({*job.status.exited, self.worker.slot}))
        self.membership.disconnected(self.worker, None)

    def _answer(self, ticket, outcome, payload):
        self._say(CALLS, ticket, outcome, payload, 1e-5)

    def _say(self, lane, *message):
        if not self.is_dead:
            self.outbox.append((lane, [message]))


class World:
    def __init__(self):
        self.clock, self.timers, self._numbers = 0.0, [], itertools.count()
        self.submissions, self.jobs, self.models, self.admitting = deque(), [], [], set()
        self.runs, self.requeued, self.events = [], [], []
        self.lifetime, self.hosts = math.inf, 1
        self.announce = self.events.append
        self.core = ClusterCore(self, Hooks(), LIVENESS, LEASE)

    # What the core asks of it

    def now(self):
        return self.clock

    def changed(self):
        pass

    def later(self, seconds, action):
        heapq.heappush(self.timers, timer := Timer(self.clock + seconds, next(self._numbers), action))
        return timer

    def submit(self, group, order, then):
        order.name = str(next(self._numbers))
        self.admitting.add(order)
        self.submissions.append((order, then))

    def stop_admitting(self, order):
        self.admitting.remove(order)

    def look_at(self, allocations, then):
        self.later(0.01, lambda: then([(allocation.launch.status, "") for allocation in allocations]))

    def dial_back(self, allocation):
        pass

    def inquire(self, allocation, is_known, then):
        self.later(0.2, lambda: (setattr(allocation, "status", allocation.launch.status), then()))

    def cancel(self, allocation, then):
        allocation.launch.is_cancelled = True
        self.end(allocation.launch, Status(State.ENDED, ending=Ending.CANCELLED))
        self.later(0.1, then)

    # What happens in it

    def add_group(self, size, *, replace=True):
        manager = SimpleNamespace(n=size, replace=replace, open_ended=False, loopback=False)
        vars(manager).update(cpus=None, gpus=None, memory=None, workers_per_gpu=1, has_ranks=False)
        group = self.core.open_group(manager, 60)
        self.core.launching.order(group, None)
        group.is_started = group.established = True
        return group

    def replace_coordinator(self, calls, overlap):
        """It dies, and a successor takes its workers and these calls over."""
        dead, (last_id, entries) = self.core, failover.roster_of(self.core)
        self.timers, self.submissions, self.admitting = [], deque(), set()
        self.core = ClusterCore(self, Hooks(), LIVENESS, LEASE, dead.generation + 1)
        failover.continue_ids(self.core, last_id)

        def admit(group, order):
            self.admitting.add(order)
            for job in launches[order.name]:
                job.order = order

        for entry in entries:
            launches, manager = {order.name: order.memos for order in entry.orders}, dead.groups[entry.name].manager
            failover.take_over(self.core, entry, manager, launches, admit, lambda w, model: model.serve(w), self.clock)
        self.models = [worker.line for worker in self.core.membership.workers.values()]
        for model in self.models:
            model.meet_heir(self.core.generation, overlap)
        for job in self.jobs:
            if not any(job is one.launch for order in self._orders() for one in order.allocations):
                job.is_cancelled, job.unstarted, job.status = True, [], Status(State.ENDED)  # by its guard
        for call in calls:
            call.pass_to(self.core.placement)
        for entry in entries:
            failover.resume_group(self.core, entry)

    def _orders(self):
        return (order for group in self.core.groups.values() for order in group.orders)

    def finish_submission(self, *, refused=False):
        order, then = self.submissions.popleft()
        if refused:
            then([], ManagerError("refused"))
        else:
            self.jobs.append(Job(str(len(self.jobs)), order, order.assumed))
            then(self.jobs[-1:], None)

    def startable(self):
        return [job for job in self.jobs if job.unstarted]

    def join(self, job):
        def connect(worker):
            self.models.append(Model(self, worker))
            return self.models[-1]

        if job.status.state is State.QUEUED:
            job.status = Status(State.RUNNING)
        group = self.core.groups[job.order.group]
        place = self.core.launching.slot_for(group, job.order, job.job_id, job.unstarted.pop(0), job.count)
        if place is not None:
            self.core.membership.join(job.order, *place, f"host{place[1] % self.hosts}", connect)

    def end(self, job, status):
        """With a status of QUEUED it is requeued."""
        job.status, job.unstarted = status, list(range(job.count)) if status.state is State.QUEUED else []
        for model in self.models:
            if model.worker.allocation.launch is job:
                model.die()

    def advance(self, seconds):
        until = self.clock + seconds
        while self.timers and self.timers[0].due <= until:
            timer = heapq.heappop(self.timers)
            self.clock = timer.due
            for model in self.models:
                model.worker.silent_checks *= model.is_frozen
            if timer.action is not None:
                timer.action()
        self.clock = until if until < math.inf else self.clock

    def work_off(self):
        while busy := [one for one in self.models if one.outbox or self._has_work(one)]:
            for model in busy:
                model.step()
                model.deliver()

    def settle(self, rounds=30, *, working=True):
        """Nothing more goes wrong, and time passes."""
        for _ in range(rounds):
            while self.submissions:
                self.finish_submission()
            while self.startable():
                self.join(self.startable()[0])
            if working:
                self.work_off()
            self.advance(10)

    @staticmethod
    def _has_work(model):
        return not model.is_dead and not model.is_frozen and (model.inbox or model.running is not None)
