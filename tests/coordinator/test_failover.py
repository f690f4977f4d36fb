"""The core in memory, while links break and clients and coordinators die. WORKERS_MODEL_FAULTS sets how often."""

import os
import random

import pytest

from managers.launch import Ending, State, Status
from tests.coordinator.test_core import Machine
from workers.protocol.calls import CallState

FAULTS = int(os.environ.get("WORKERS_MODEL_FAULTS", "4000"))
FAULTS_IN_A_LIFE = 10
TROUBLES = ["crash", "timeout", "leak", "spend", "requeue", "warn", "freeze", "die"]


class Named(Machine):
    def unfinished(self):
        return [call for call in self.calls if call.state is not CallState.ENDED]

    def coordinator_dies(self, draw):
        self.world.replace_coordinator(sorted(self.unfinished(), key=lambda call: call.order), draw.randint(-3, 4))
        self.core = self.world.core
        self.wanted = {
            self.core.groups[old.name]: size for old, size in self.wanted.items() if old.name in self.core.groups
        }

    def client_dies(self, draw):
        for call in self.unfinished()[draw.randrange(3) :: 3]:
            self.core.membership.interrupt(call)

    def link_breaks(self, draw):
        for model in draw.sample(self.world.models, min(2, len(self.world.models))):
            self.core.absences.went_silent(model.worker)
            self.submit(draw.randrange(8), 2, False)
            model.step()
            if not model.is_frozen:
                self.core.absences.came_back(model.worker)

    def worker_has_trouble(self, draw):
        if self.world.models:
            self.trouble(draw.randrange(8), draw.choice(TROUBLES))

    def job_ends(self, draw):
        if any(job.status.state is not State.ENDED for job in self.world.jobs):
            status = draw.choice([Status(State.QUEUED), Status(State.ENDED, ending=Ending.NODE_FAILURE)])
            self.job_is_stopped(draw.randrange(8), status)

    def goes_on(self, draw):
        index, world = draw.randrange(8), self.world
        moves = [lambda: self.submit(index, draw.randint(1, 20), draw.random() < 0.2), lambda: world.advance(index / 8)]
        moves += [lambda: self.work(index, draw.choices(["step", "deliver"], k=8))] * 5 * bool(world.models)
        moves += [lambda: self.scale(index, draw.randint(1, 4))] * (bool(self.wanted) and index < 2)
        moves += [world.finish_submission] * bool(world.submissions) + [lambda: self.join(index)] * bool(
            world.startable()
        )
        draw.choice(moves)()


@pytest.mark.parametrize("part", range(4))
def test_every_call_ends_once_and_no_job_is_left(part):
    faults = [Named.coordinator_dies] * 3 + [Named.client_dies, Named.link_breaks, Named.job_ends]
    faults += [Named.worker_has_trouble] * 2
    finished = 0
    for seed in range(part, FAULTS // FAULTS_IN_A_LIFE, 4):
        draw, machine = random.Random(seed), Named()
        machine.begin([draw.randint(1, 3) for _ in range(draw.randint(1, 2))], draw.random() < 0.8, 1)
        try:
            for fault in draw.choices(faults, k=FAULTS_IN_A_LIFE):
                for _ in range(draw.choice([0, 1, 4, 12])):
                    machine.goes_on(draw)
                fault(machine, draw)
                machine.nothing_waits_while_its_worker_is_idle()
            machine.world.settle()
            machine.each_call_runs_at_most_once_and_where_it_should()
            machine.teardown()
        except Exception as error:
            error.add_note(f"with the seed {seed}")
            raise
        finished += sum(call.endings == ["finished"] for call in machine.calls)
    assert finished > FAULTS // 10
