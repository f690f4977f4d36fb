"""The dispatcher against simple simulated workers, whose messages arrive late but in order."""

from collections import Counter, deque

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from workers.client.base import Task
from workers.coordinator.core.placement import Dispatcher
from workers.coordinator.core.queues import Seat
from workers.errors import WorkerLost
from workers.protocol import messages
from workers.protocol.calls import Fault

some = st.integers(0, 5)


class Probe(Task):
    def __init__(self, number, target):
        super().__init__(b"f", str(number).encode(), target)
        self.endings = []

    def finished(self, outcome, payload, seconds):
        self.endings.append("finished")

    def failed(self, error, fault, item):
        self.endings.append(fault)


class Model:
    def __init__(self, worker_id, dispatcher, log):
        self.inbox, self.outbox = deque(), deque()
        self.seat = Seat(worker_id, f"group-{worker_id % 2}", self.inbox.extend, lambda: None)
        self.dispatcher, self.log = dispatcher, log
        self.epoch = self.claimed = self.started = 0
        self.running = self.restarting = False

    def step(self):
        if self.running:
            self.running = False
            self.say(self.dispatcher.answered, self.started, messages.PLAIN, b"", 1e-5)
        elif self.inbox and not self.restarting:
            self.claimed, epoch, _, arguments, *_ = self.inbox.popleft()
            if epoch == self.epoch:
                self.started, self.running = self.claimed, True
                self.log.append((int(arguments), self.seat))
            else:
                self.say(self.dispatcher.answered, self.claimed, messages.SKIPPED, self.epoch, 0)

    def take_back(self, steps_meanwhile):
        self.epoch += 1
        for _ in range(steps_meanwhile):
            self.step()
        self.say(self.dispatcher.hand_back, self.epoch, self.claimed, 0)

    def crash(self):
        if not self.restarting:
            self.epoch += 1
            self.say(self.resume, self.epoch, self.started, 0, WorkerLost, Fault.CRASH)
            self.claimed, self.running, self.restarting = 0, False, True

    def resume(self, *details):
        self.inbox.clear()
        self.restarting = False
        self.dispatcher.runner_died(*details)

    def say(self, handler, *details):
        self.outbox.append((handler, details))

    def deliver(self):
        if self.outbox:
            handler, details = self.outbox.popleft()
            handler(self.seat, *details)
            self.dispatcher.fill(self.seat)


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.dispatcher = Dispatcher(lambda target: WorkerLost())
        self.workers, self.tasks, self.log = [], [], []
        self.next_id = 2

    def pick(self, index):
        return self.workers[index % len(self.workers)]

    @initialize()
    def begin(self):
        self.join()
        self.join()

    @rule()
    def join(self):
        self.workers.append(Model(self.next_id, self.dispatcher, self.log))
        self.dispatcher.add(self.workers[-1].seat)
        self.next_id += 1

    @rule(target_=st.sampled_from([None, 2, 3, "group-0", frozenset({3, 4})]), count=st.integers(1, 24))
    def submit(self, target_, count):
        self.tasks += [Probe(len(self.tasks) + offset, target_) for offset in range(count)]
        self.dispatcher.submit(*self.tasks[-count:])

    @precondition(lambda self: self.workers)
    @rule(index=some, moves=st.lists(st.sampled_from(["step", "step", "deliver"]), min_size=1, max_size=12))
    def work(self, index, moves):
        for move in moves:
            getattr(self.pick(index), move)()

    @precondition(lambda self: self.workers)
    @rule(index=some, steps=some)
    def take_back(self, index, steps):
        if not self.pick(index).restarting:
            self.pick(index).take_back(steps)

    @precondition(lambda self: self.workers)
    @rule(index=some, how=st.sampled_from(["crash", "close", "lose"]))
    def trouble(self, index, how):
        worker = self.pick(index)
        if how == "crash":
            worker.crash()
        elif how == "close":
            self.dispatcher.close(worker.seat, "closed")
            self.dispatcher.review()
        else:
            self.workers.remove(worker)
            self.dispatcher.remove(worker.seat, WorkerLost, Fault.SUSPECT)

    @invariant()
    def each_runs_at_most_once_and_where_it_should(self):
        assert max(Counter(number for number, _ in self.log).values(), default=0) <= 1
        assert all(seat.serves(self.tasks[number].target) for number, seat in self.log)
        for pinned in (2, 3):
            order = [number for number, _ in self.log if self.tasks[number].target == pinned]
            assert order == sorted(order)

    @invariant()
    def nothing_waits_while_its_worker_is_idle(self):
        for seat in self.dispatcher.idle.values():
            assert not seat.own and not seat.flights and not any(map(seat.serves, self.dispatcher.queues))

    def teardown(self):
        while any(worker.inbox or worker.outbox or worker.running for worker in self.workers):
            for worker in self.workers:
                worker.step()
                worker.deliver()
        ran = {number for number, _ in self.log}
        for number, task in enumerate(self.tasks):
            assert len(task.endings) == 1
            assert task.endings != ["finished"] or number in ran


TestDispatcher = Machine.TestCase
TestDispatcher.settings = settings(derandomize=True, deadline=None, max_examples=150, database=None)
