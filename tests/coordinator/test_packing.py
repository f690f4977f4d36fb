"""Calls with needs and time limits, in memory and in simulated time."""

import random
import sys

import pytest

from tests.coordinator.world import Probe, World
from workers.coordinator.core.groups import Bounds
from workers.protocol import messages
from workers.protocol.needs import Need


def ready(size, *, hosts=1, lifetime=None, replace=True):
    world = World()
    world.hosts, world.lifetime = hosts, lifetime or world.lifetime
    group = world.add_group(size, replace=replace)
    world.settle(1)
    return world, group


def run(world, seconds_of, until, each_step=lambda: None):
    """Each call takes its time, in steps of a second. Gives when each began."""
    began = {}
    while not until():
        assert world.clock < 20_000
        for model in list(world.models):
            if model.running and world.clock >= began[int(model.running)] + seconds_of(int(model.running)):
                model.step(), model.deliver_all()
            elif world.clock >= model.ends_at:
                model.die()
        world.advance(0)
        while world.submissions or world.startable():
            world.finish_submission() if world.submissions else world.join(world.startable()[0])
        for model in list(world.models):
            while model.outbox or (not model.running and not model.is_dead and (model.inbox or model.running == b"")):
                model.deliver_all() if model.outbox else model.step()
            if model.running:
                began.setdefault(int(model.running), world.clock)
        each_step()
        world.advance(1)
    return began


@pytest.mark.parametrize(("size", "hosts"), [(8, 1), (16, 1), (32, 4)])
def test_a_mix_keeps_the_workers_booked(size, hosts):
    (world, _), dice, booked = ready(size, hosts=hosts), random.Random(1), []
    seconds = [dice.randint(5, 30) for _ in range(200)]
    world.core.placement.submit(*[Probe(n, None, needs=Need(cpus=dice.randint(1, 8))) for n in range(200)])
    look = lambda: booked.append(1 - len(world.core.placement.idle) / size)  # noqa: E731
    run(world, seconds.__getitem__, lambda: not world.core.packing.waiting, look)
    assert sum(booked) / len(booked) > 0.9


@pytest.mark.parametrize("small", [None, Need(cpus=1)])
def test_a_large_call_does_not_starve(small):
    world, _ = ready(4)
    calls = [Probe(n, None, needs=Need(cpus=4) if n == 6 else small, alone=True) for n in range(200)]
    world.core.placement.submit(*calls)
    began = run(world, lambda n: 3 + n % 4, lambda: calls[6].endings)
    assert calls[6].endings == ["finished"] and len(began) < 25


def test_a_need_that_cannot_be_met_fails_and_one_that_can_grows_its_group():
    world, group = ready(4, hosts=2)
    world.core.placement.submit(*(calls := [Probe(0, None, needs=Need(cpus=3)), Probe(1, None, needs=Need(gpus=1))]))
    world.advance(0.1)
    assert "needs 3 CPUs, but one host has at most 2 CPUs" in str(calls[0].endings) and "0 GPUs" in str(
        calls[1].endings
    )
    world.core.adapt(group, Bounds(0, 8, 1000))
    world.core.placement.submit(call := Probe(2, None, needs=Need(ranks=7)))
    world.settle(4)
    assert call.endings == ["finished"] and len(group.workers) == 7


@pytest.mark.parametrize("needs", [None, Need(seconds=40)])
def test_items_of_like_length_lose_nothing_at_a_time_limit(needs):
    world, _ = ready(2, lifetime=110)
    calls = [Probe(n, None, needs=needs, items=(1, n), alone=True) for n in range(20)]
    for call in calls:
        call.finished = lambda *_, call=call: call.endings.append("finished")
    answered = world.core.placement.answered
    world.core.placement.answered = lambda queue, *answer: answered(queue, *answer[:-1], 40)
    world.core.placement.submit(*calls)
    run(world, lambda n: 40, lambda: all(call.endings for call in calls))
    assert [call.endings for call in calls] == [["finished"]] * 20


@pytest.mark.parametrize("why", ["no successor", "too long for any", "it has a checkpoint"])
def test_an_item_starts_all_the_same(why):
    world, _ = ready(1, lifetime=100, replace=why != "no successor")
    world.advance(50)
    need, checkpoint = Need(seconds=500 if "long" in why else 60), b"saved" if "checkpoint" in why else None
    world.core.placement.submit(Probe(0, None, needs=need, checkpoint=checkpoint))
    world.advance(0), world.work_off()
    assert [queue.id for _, queue in world.runs] == [2]


def test_queued_gangs_cost_steps_in_proportion_to_their_number():
    def steps(count):
        (world, _), calls = ready(4), [0]
        gangs = [Probe(n, None, flags=messages.GANG) for n in range(count)]
        sys.setprofile(lambda *_: calls.__setitem__(0, calls[0] + 1))
        try:
            for gang in gangs:
                world.core.placement.submit(gang)
            while not gangs[-1].endings:
                world.advance(0), world.work_off()
        finally:
            sys.setprofile(None)
        return calls[0]

    assert steps(200) < 11 * steps(20)
