"""The coordinator's core in memory: whatever happens, and in whatever order."""

import math
from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from managers.launch import Ending, State, Status
from tests.coordinator.world import Probe, World
from workers.coordinator.core.allocations import LAUNCH_MOVES, LaunchState
from workers.coordinator.core.groups import MAX_FAILURES, Bounds
from workers.coordinator.core.workers import WORKER_MOVES, WorkerState
from workers.errors import LaunchError
from workers.protocol import messages, requests
from workers.protocol.calls import CALL_MOVES, CallState, Fault
from workers.protocol.needs import Need
from workers.protocol.states import moved

some = st.integers(0, 7)
has_workers = precondition(lambda self: self.world.models)


def pick(things, index):
    return things[index % len(things)]


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.world, self.calls = World(), []
        self.core = self.world.core

    @initialize(sizes=st.lists(st.integers(1, 3), min_size=1, max_size=2), ready=st.booleans(), hosts=st.integers(1, 2))
    def begin(self, sizes, ready, hosts):
        self.world.hosts = hosts
        self.wanted = {self.world.add_group(size): size for size in sizes}
        self.world.settle(2 * ready)

    @rule(where=some, count=st.integers(1, 24), resumable=st.booleans())
    def submit(self, where, count, resumable):
        target = pick([None, 2, 3, frozenset({3, 4}), *self.core.groups], where)
        checkpoint = b"saved" if resumable else None
        self.calls += [Probe(len(self.calls) + offset, target, checkpoint=checkpoint) for offset in range(count)]
        self.core.placement.submit(*self.calls[-count:])

    @rule(where=some, sizes=st.lists(st.integers(1, 4), min_size=1, max_size=6), spans=st.booleans())
    def submit_with_needs(self, where, sizes, spans):
        target = pick([None, frozenset({3, 4}), *self.core.groups], where)
        needs = [Need(ranks=size) if spans else Need(cpus=size) for size in sizes]
        self.calls += [Probe(len(self.calls) + at, target, needs=need) for at, need in enumerate(needs)]
        self.core.placement.submit(*self.calls[-len(sizes) :])

    @precondition(lambda self: self.calls)
    @rule(index=st.integers(0, 30))
    def cancel(self, index):
        self.core.membership.interrupt(pick(self.calls[::-1], index))

    @rule(index=some, size=st.integers(0, 4))
    def scale(self, index, size):
        group = pick(list(self.wanted), index)
        self.core.scale(group, size)
        self.wanted[group] = size

    @precondition(lambda self: self.world.submissions)
    @rule(refused=st.sampled_from([False, False, True]))
    def submission_returns(self, refused):
        self.world.finish_submission(refused=refused)

    @precondition(lambda self: self.world.startable())
    @rule(index=some)
    def join(self, index):
        self.world.join(pick(self.world.startable(), index))

    @precondition(lambda self: any(job.status.state is not State.ENDED for job in self.world.jobs))
    @rule(index=some, status=st.sampled_from([Status(State.QUEUED), Status(State.ENDED, ending=Ending.NODE_FAILURE)]))
    def job_is_stopped(self, index, status):
        self.world.end(pick([job for job in self.world.jobs if job.status.state is not State.ENDED], index), status)

    @rule(seconds=st.sampled_from([0, 0.1, 1, 5, 100]))
    def time_passes(self, seconds):
        self.world.advance(seconds)

    @has_workers
    @rule(index=some, moves=st.lists(st.sampled_from(["step", "step", "deliver"]), min_size=1, max_size=12))
    def work(self, index, moves):
        model = pick(self.world.models, index)
        for move in moves:
            getattr(model, move)()

    @has_workers
    @rule(index=some, steps=some)
    def take_back(self, index, steps):
        pick(self.world.models, index).take_back(steps)

    @has_workers
    @rule(index=some, how=st.sampled_from(["crash", "timeout", "leak", "spend", "requeue", "warn", "freeze", "die"]))
    def trouble(self, index, how):
        model = pick(self.world.models, index)
        {
            "crash": model.crash,
            "timeout": lambda: model.crash(Fault.TIMEOUT),
            "leak": lambda: model.crash(Fault.MAYBE_A_LEAK),
            "spend": model.make_way,
            "requeue": lambda: model.step(messages.REQUEUED),
            "warn": lambda: model.warn(must_stay=False),
            "freeze": lambda: setattr(model, "is_frozen", True),
            "die": model.die,
        }[how]()

    @invariant()
    def each_call_runs_at_most_once_and_where_it_should(self):
        plain = [(number, queue) for number, queue in self.world.runs if self.calls[number].spec.checkpoint is None]
        runs = Counter(number for number, _ in plain) - Counter(self.world.requeued)
        assert max(runs.values(), default=0) <= 1
        plain = [(number, queue) for number, queue in plain if number not in self.world.requeued]
        assert all(queue.serves(self.calls[number].first_target) for number, queue in plain)
        for pinned in (2, 3):
            order = [number for number, _ in plain if self.calls[number].first_target == pinned]
            assert order == sorted(order)

    @invariant()
    def nothing_waits_while_its_worker_is_idle(self):
        for queue in self.core.placement.idle.values():
            pools = [calls for target, calls in self.core.placement.pools.items() if queue.serves(target)]
            assert not queue.sent and not any(map(queue.may_start, filter(None, [queue.own, *pools])))

    @invariant()
    def no_worker_is_booked_twice(self):
        queues = self.core.placement.workers.values()
        held = [other for queue in queues for other in queue.holds[1:]]
        assert len(held) == len(set(held)) and {one for one in queues if one.held_by} <= set(held)
        assert not any(one.sent or one.id in self.core.placement.idle for one in held)
        for queue in queues:
            for need in [call.spec.needs for call in queue.sent.values() if call.spec.needs and queue.holds]:
                assert len(queue.sent) == 1 and len(queue.holds) == need.cpus + need.ranks
                assert need.ranks or len({one.host for one in queue.holds}) == 1

    def teardown(self):
        world, core = self.world, self.core
        world.settle(30 + sum(bool(call.spec.needs) for call in self.calls))
        ran = {number for number, _ in world.runs}
        for number, call in enumerate(self.calls):
            assert len(call.endings) == 1 and call.state is CallState.ENDED
            assert call.endings != ["finished"] or number in ran
        gave_up = any("Gave up" in event.text for event in world.events if type(event) is requests.Notice)
        for group, size in getattr(self, "wanted", {}).items():
            assert group.at_work == len(group.workers) == size or gave_up
            core.release_group(group.name)
        core.close()
        world.settle(2)
        world.advance(math.inf)
        assert all(job.is_cancelled for job in world.jobs)
        assert not (world.models or world.admitting or core.groups or core.membership.workers)
        assert not (core.placement.workers or core.placement.idle or core.placement.pools or core.packing.waiting)


TestCore = Machine.TestCase
TestCore.settings = settings(derandomize=True, deadline=None, max_examples=100, database=None)


@pytest.fixture
def world():
    return World()


@pytest.mark.parametrize("progress", range(4))
def test_scaling_up_and_straight_down_keeps_the_first_workers(world, progress):
    group = world.add_group(2)
    world.settle(1)
    world.core.scale(group, 6)
    for step in [world.finish_submission, *[lambda: world.join(world.jobs[-1])] * 2][:progress]:
        step()
    world.core.scale(group, 2)
    world.settle()
    assert list(group.workers) == [2, 3]


def test_replacement_backs_off_and_gives_up(world):
    group, times = world.add_group(1), []
    while world.submissions:
        times.append(world.clock)
        world.finish_submission(refused=True)
        while not world.submissions and world.clock < 100:
            world.advance(0.25)
    assert times == [0, 0.5, 1.5, 3.5, 7.5]
    assert isinstance(group.error, LaunchError) and f"Gave up after {MAX_FAILURES}" in str(group.error)


def test_adapting_follows_the_backlog_and_spares_busy_workers(world):
    group = world.add_group(1)
    world.core.adapt(group, Bounds(0, 3, 30))
    world.settle(1)
    world.core.placement.submit(*(calls := [Probe(number, None) for number in range(9)]))
    world.settle(6, working=False)
    assert list(group.workers) == [2, 3, 4]
    world.settle(1)
    assert all(call.endings == ["finished"] for call in calls) and len(group.workers) == 3
    world.settle(5)
    assert not group.workers and all(job.is_cancelled for job in world.jobs)


def test_an_idle_worker_takes_the_call_that_came_first(world):
    world.add_group(1)
    world.settle(1)
    world.core.placement.submit(Probe(0, None), Probe(1, 2))
    world.work_off()
    assert [number for number, _ in world.runs] == [0, 1]


def test_withdrawing_a_call_looks_at_no_other(world):
    looks = Counter()

    class Counted(Probe):
        def __eq__(self, other):
            looks["equal"] += 1
            return self is other

        __hash__ = Probe.__hash__

    world.add_group(1)
    world.core.placement.submit(*(calls := [Counted(number, None) for number in range(1000)]))
    for call in reversed(calls):
        world.core.membership.interrupt(call)
    assert all(len(call.endings) == 1 for call in calls) and not looks and not world.core.placement.pools


@pytest.mark.parametrize(
    ("table", "old", "new"),
    [
        (CALL_MOVES, CallState.ENDED, CallState.ENDED),
        (WORKER_MOVES, WorkerState.DRAINING, WorkerState.READY),
        (LAUNCH_MOVES, LaunchState.ABANDONED, LaunchState.ACTIVE),
    ],
)
def test_a_move_that_is_not_in_the_table_is_refused(table, old, new):
    assert set(table) == set(type(old))
    with pytest.raises(AssertionError, match="cannot become"):
        moved(table, old, new)


@pytest.mark.parametrize("then", ["nothing", "its worker dies", "it is withdrawn"])
def test_a_call_that_needs_a_fresh_runner_waits_for_the_one_that_is_starting(world, then):
    world.add_group(2)
    world.settle(1)
    restarting = world.models[1]
    restarting.crash()
    restarting.deliver_all()
    world.core.placement.submit(call := Probe(0, None, flags=messages.FRESH))
    if then == "its worker dies":
        restarting.die()
    elif then == "it is withdrawn":
        world.core.membership.interrupt(call)
    world.settle()
    assert [queue.id for _, queue in world.runs] == {"nothing": [3], "its worker dies": [2]}.get(then, [])
    assert len(call.endings) == 1
