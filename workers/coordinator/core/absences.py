"""Workers that are not heard from: how long each is waited for.

| Its link | Is waited for |
|---|---|
| was hung up | a few seconds, since a live worker comes straight back; not at all if its manager knows that it ended |
| is silent | `liveness` |
| is cut off at this end | the lease |
"""

import math
from collections.abc import Callable, Collection, Mapping

from managers.launch import State, Status
from workers.coordinator.core.groups import Group
from workers.coordinator.core.outside import Outside, Timer
from workers.coordinator.core.placement import Placement
from workers.coordinator.core.workers import Worker
from workers.protocol.calls import Fault
from workers.protocol.requests import Notice

# One line when links go, and one when they are back, however many go together.

_GATHER = 1.5
"""A notice waits until no link has gone or come for this long."""
_SAME_OUTAGE = 10.0
"""Links that are found silent within this long of the notice about others went with those."""


class OutageNotices:
    def __init__(self, outside: Outside) -> None:
        self._outside = outside
        self._away: set[Worker] = set()
        self._newly_gone: set[Worker] = set()
        self._newly_back: set[Worker] = set()
        self._said_gone_at = -math.inf
        self._timer: Timer | None = None

    def went(self, worker: Worker) -> None:
        if self._outside.now() > self._said_gone_at + _SAME_OUTAGE:
            self._newly_gone.add(worker)
        self._away.add(worker)
        self._say_soon()

    def came_back(self, worker: Worker) -> None:
        """Note that a link is back. A hang-up is reported only now, as most are deaths, which have their own notice."""
        if worker not in self._away:
            self.went(worker)
        self._away.remove(worker)
        self._newly_back.add(worker)
        self._say_soon()

    def forget(self, worker: Worker) -> None:
        self._away.discard(worker)
        if worker not in self._newly_back:
            self._newly_gone.discard(worker)

    def _say_soon(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = self._outside.later(_GATHER, self._say)

    def _say(self) -> None:
        if self._newly_gone:
            self._said_gone_at = self._outside.now()
            self._outside.announce(Notice(f"{_links_are(self._newly_gone)} down. Running calls go on meanwhile."))
        if self._newly_back:
            self._outside.announce(Notice(f"{_links_are(self._newly_back)} back."))
        if not self._away:
            self._said_gone_at = -math.inf
        self._newly_gone, self._newly_back = set(), set()


def _links_are(workers: Collection[Worker]) -> str:
    first, *others = workers
    hosts = len({worker.host for worker in workers})
    where = first.host if hosts == 1 else f"{hosts} hosts"
    return (
        f"the links to {len(workers)} workers on {where} are"
        if others
        else f"the link to worker {first.id} on {where} is"
    )


# Waiting for a worker

CHECKS_PER_LIVENESS = 4
_REDIAL_AT_CHECK = 3
_TICK = 0.25


class _Break:
    is_of_a_take_over = False

    def __init__(self, is_silent: bool) -> None:
        self.is_silent = is_silent


class Absences:
    def __init__(
        self,
        outside: Outside,
        groups: Mapping[str, Group],
        workers: Mapping[int, Worker],
        placement: Placement,
        liveness: float,
        lease: float,
    ) -> None:
        self._outside, self._groups, self._workers, self._placement = outside, groups, workers, placement
        self.liveness, self.lease = liveness, lease
        self._is_checking = False
        self._breaks: dict[Worker, _Break] = {}
        self._leases: dict[Worker, Timer] = {}
        self._notices = OutageNotices(outside)

    def watch(self) -> None:
        """Start the liveness checks, if they do not run yet. Call when a worker has joined."""
        if not self._is_checking:
            self._check_liveness()

    def went_silent(self, worker: Worker) -> None:
        """Note that the worker's link was given up because no packet came."""
        self._set_aside(worker, _Break(is_silent=True))
        self._begin_lease(worker)
        self._notices.went(worker)

    def hung_up(self, worker: Worker, grace: float, is_admitting: Callable[[], bool]) -> None:
        """Note that the worker's link was closed or reset. The worker has `grace` seconds to show that it lives."""
        if not grace or worker.queue.paused:
            worker.line.cut()
            return
        self._set_aside(worker, this := _Break(is_silent=False))

        def is_over() -> bool:
            return self._breaks.get(worker) is not this

        def has_ended(status: Status) -> bool:
            return status.state is State.ENDED or bool(status.ending) or worker.slot in status.exited

        def judge() -> None:
            if not is_over() and has_ended(worker.allocation.status):
                worker.line.cut()

        def count_down(left: float) -> None:  # in ticks, so that a stall of this process costs one
            if is_over():
                return
            if left <= 0:
                worker.line.cut()
                return
            is_held_up = is_admitting() or worker.line.is_cut_off()
            self._outside.later(_TICK, lambda: count_down(left if is_held_up else left - _TICK))

        self._outside.inquire(worker.allocation, lambda status: is_over() or has_ended(status), judge)
        count_down(grace)

    def inherited(self, worker: Worker, grace: float) -> None:
        """Wait for a worker whose link went with the last coordinator. The user is told once for all such workers."""
        self.hung_up(worker, grace, lambda: False)
        self._breaks[worker].is_of_a_take_over = True
        self.watch()

    def came_back(self, worker: Worker) -> None:
        """Note that the worker has a new link. It may have been the only one to notice the break."""
        if worker not in self._breaks or not self._breaks[worker].is_of_a_take_over:
            self._notices.came_back(worker)
        self._clear(worker)
        worker.silent_checks, worker.queue.is_away = 0, False
        self._placement.fill(worker.queue)

    def forget(self, worker: Worker) -> None:
        self._clear(worker)
        self._notices.forget(worker)

    def _set_aside(self, worker: Worker, how: _Break) -> None:
        self._breaks[worker] = how
        self._placement.set_aside(worker.queue)

    def _clear(self, worker: Worker) -> None:
        self._breaks.pop(worker, None)
        if (lease := self._leases.pop(worker, None)) is not None:
            lease.cancel()

    def _begin_lease(self, worker: Worker) -> None:
        def expire() -> None:
            del self._leases[worker]
            if worker.silent_checks or worker in self._breaks:
                worker.fault = Fault.NOBODY
                worker.drop(f"it could not be reached for {self.lease:g} s, which is the cluster's lease")

        if worker not in self._leases:
            self._leases[worker] = self._outside.later(self.lease, expire)

    def _check_liveness(self) -> None:
        """Drop workers that stay silent. It counts checks, not seconds, so a stall of this process costs one check."""
        workers = [worker for worker in self._workers.values() if worker.is_connected]
        all_are_cut_off = self._all_hosts_are_silent(workers)
        for worker in workers:
            if not worker.silent_checks and worker not in self._breaks:
                self._clear(worker)
            worker.silent_checks += 1
            if worker.silent_checks == 1:
                continue
            if (all_are_cut_off and worker in self._breaks) or worker.line.is_cut_off():
                worker.silent_checks = 1
                self._begin_lease(worker)
            elif worker.silent_checks == _REDIAL_AT_CHECK:
                worker.line.redial()
            elif worker.silent_checks > CHECKS_PER_LIVENESS + 1:
                worker.drop(f"it did not answer for {self.liveness:g} s: its process is frozen, or its link is cut")
        self._is_checking = bool(self._workers)
        if self._workers:
            self._outside.later(self.liveness / CHECKS_PER_LIVENESS, self._check_liveness)

    def _all_hosts_are_silent(self, workers: list[Worker]) -> bool:
        """Whether all remote workers, on several hosts, are silent. Then it is likely the network at this end."""
        hosts = {worker.host for worker, how in self._breaks.items() if how.is_silent}
        remote = (worker for worker in workers if not self._groups[worker.order.group].manager.loopback)
        return len(hosts) > 1 and all(worker in self._breaks for worker in remote)
