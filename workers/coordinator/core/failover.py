"""Failover: a new coordinator takes over the groups, workers and calls of one that has died."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from managers.base import ClusterManager
from managers.launch import Launch
from workers.coordinator.core.allocations import Allocation, LaunchState, Order
from workers.coordinator.core.cluster import ClusterCore
from workers.coordinator.core.groups import Bounds, Group
from workers.coordinator.core.placement import Placement
from workers.coordinator.core.workers import Line, Standing, Worker
from workers.errors import WorkerLost
from workers.protocol import messages, requests
from workers.protocol.calls import Call, CallSpec, Fault
from workers.protocol.frames import CALLS, CONTROL
from workers.protocol.needs import HostShare

# A cluster's groups, launches and workers as plain values, from which the next coordinator takes them over.

_GRACE_HERE, _GRACE_ELSEWHERE = 8.0, 30.0
"""Seconds that a local and a remote worker have to find a successor. A remote one must first find its link silent."""


class WorkerEntry(NamedTuple):
    id: int
    host: str
    slot: int
    standing: str
    pid: int
    restarts: int
    contact: Any
    share: Sequence[Any] = ()
    """The worker's `HostShare`. Its end is in Unix time, as the next coordinator may be on another host."""


class AllocationEntry(NamedTuple):
    memo: Any
    size: int | None
    expected: Sequence[int]
    workers: Sequence[WorkerEntry]


class OrderEntry(NamedTuple):
    name: str
    cookie: str
    size: int | None
    elastic: bool
    allocations: Sequence[AllocationEntry]

    @property
    def memos(self) -> list[Any]:
        return [one.memo for one in self.allocations]


class GroupEntry(NamedTuple):
    name: str
    title: str | None
    manager_digest: bytes
    connect_timeout: float
    bounds: tuple[int, int, float] | None
    unordered: int
    """The number of workers that are wanted, and for which no job is known."""
    orders: Sequence[OrderEntry]

    @classmethod
    def of(cls, plain: Any) -> "GroupEntry":
        def order(*fields: Any) -> OrderEntry:
            return OrderEntry._make([*fields[:-1], [allocation(*one) for one in fields[-1]]])

        def allocation(*fields: Any) -> AllocationEntry:
            return AllocationEntry._make([*fields[:-1], list(map(WorkerEntry._make, fields[-1]))])

        return cls._make([*plain[:-1], [order(*one) for one in plain[-1]]])


def roster_of(core: ClusterCore, epoch: float = 0.0) -> tuple[int, list[GroupEntry]]:
    """The last worker's id, and the groups. `epoch` is the Unix time at which the core's clock was at 0."""
    return core.membership.last_id, [
        GroupEntry(
            group.name,
            group.title,
            group.manager_digest,
            group.connect_timeout,
            group.bounds,
            group.owed + sum(order.expected for order in group.orders if not order.is_submitted),
            [_order_entry(group, order, epoch) for order in group.orders if order.state is LaunchState.ACTIVE],
        )
        for group in core.groups.values()
        if group.is_started and not group.is_over
    ]


def _order_entry(group: Group, order: Order, epoch: float) -> OrderEntry:
    def entry(worker: Worker) -> WorkerEntry:
        standing, contact = worker.standing.name, worker.line.contact
        share = worker.queue.share._replace(ends_at=worker.queue.share.ends_at + epoch)
        return WorkerEntry(worker.id, worker.host, worker.slot, standing, worker.pid, worker.restarts, contact, share)

    allocations = [
        AllocationEntry(
            one.launch.memo,
            one.size,
            sorted(one.awaited | one.returning.keys()),
            [entry(group.workers[worker]) for worker in one.workers.values()],
        )
        for one in order.allocations
        if one.is_held
    ]
    return OrderEntry(order.name, order.cookie, order.count, order.elastic, allocations)


def continue_ids(core: ClusterCore, last_id: int) -> None:
    """Give new workers ids above those that earlier coordinators gave."""
    core.membership.last_id = last_id


def take_over(
    core: ClusterCore,
    entry: GroupEntry,
    manager: ClusterManager,
    launches: Mapping[str, Sequence[Launch]],
    admit: Callable[[Group, Order], None],
    connect: Callable[[Worker, Any], Line],
    now: float,
    epoch: float = 0.0,
) -> Group:
    """Rebuild a stored group. `launches` has those of each rejoined order, by name; other orders' workers are lost."""
    core.groups[entry.name] = group = Group(entry.name, manager, entry.connect_timeout)
    group.title, group.manager_digest = entry.title, entry.manager_digest
    group.is_started = True
    core.establish(group)
    grace = _GRACE_HERE if manager.loopback else _GRACE_ELSEWHERE
    for stored in entry.orders:
        if stored.name not in launches:
            if lost := sum(map(_wanted_of, stored.allocations)):
                core.launching.lost(group, lost, replaceable=True)
            continue
        group.orders.append(order := Order(group.name, stored.size, 0, elastic=stored.elastic))
        order.name, order.cookie, order.placed_at = stored.name, stored.cookie, now
        order.move(LaunchState.ACTIVE)
        admit(group, order)
        for launch, held in zip(launches[stored.name], stored.allocations, strict=True):
            order.allocations.append(allocation := Allocation(launch, open_ended=False))
            allocation.size, allocation.awaited = held.size, set(held.expected)
            for one in held.workers:
                worker = Worker(one.id, one.host, order, allocation, one.slot, now)
                worker.standing, worker.pid, worker.restarts = Standing[one.standing], one.pid, one.restarts
                core.membership.inherit(worker, lambda worker: connect(worker, one.contact), grace)  # noqa: B023
                core.membership.note_share(
                    worker, (share := HostShare(*one.share))._replace(ends_at=share.ends_at - epoch - now)
                )
        core.launching.review(group, order)
    if entry.unordered:
        core.launching.owe(group, entry.unordered)
    return group


def resume_group(core: ClusterCore, entry: GroupEntry) -> None:
    """Go on dismissing and adapting in a rebuilt group, once its workers have the calls that they may be running."""
    group = core.groups[entry.name]
    for worker in [worker for worker in group.workers.values() if worker.is_dismissed]:
        core.membership.dismiss(worker, "it was on its way out", at_once=False)
    if entry.bounds is not None:
        core.adapt(group, Bounds(*entry.bounds))
    if entry.title is None:
        core.release_group(group.name)


def _wanted_of(allocation: AllocationEntry) -> int:
    counted = (Standing.COUNTED.name, Standing.MAY_BE_REQUEUED.name)
    return len(allocation.expected) + sum(worker.standing in counted for worker in allocation.workers)


# An inherited worker's first messages, among which are some that were meant for the coordinator that died.
# 1. Its supervisor sends again all that the dead one had not acknowledged. Only answers and output still count.
# 2. It says ADOPTED. Then either it hands back the calls that have not started, or it reports a runner to set up.
# 3. The runner is sent a probe, which it skips. By then it has answered all that it ever will of the earlier calls.

_STALE = (messages.HANDBACK, messages.RUNNER_DIED, messages.DRAINING)
"""The kinds of message that are ignored before ADOPTED. The supervisor repeats them if they still hold."""
_NO_EPOCH = -1


def first_number(generation: int) -> int:
    """A coordinator's first ticket, key and request number. It is above all that earlier ones have used."""
    return generation << 36


class _Probe(Call):
    """A placeholder that stands last among an inherited worker's calls, so that no other is sent."""

    def starting(self, worker: int) -> bool:
        return False

    def failed(self, error: Exception, fault: Fault, item: int) -> None:
        pass


class Handover:
    def __init__(
        self, worker: Worker, placement: Placement, generation: int, tell_runner: Callable[[requests.Request], None]
    ) -> None:
        self._worker, self._placement, self._generation, self._tell_runner = worker, placement, generation, tell_runner
        self._is_adopted = self._has_probed = self._has_caught_up = False
        self._probe = _Probe(CallSpec(b"", b"", messages.CHORE, worker.id, alone=True))
        worker.queue.last_ticket = first_number(generation)
        placement.inherit(worker.queue, worker.queue.last_ticket, self._probe)
        self._probe.epoch = sys.maxsize  # no hand-back takes it

    @property
    def is_over(self) -> bool:
        return self._has_caught_up and self._probe.sent_to is None

    def sift(self, batches: list[tuple[int, Sequence[Any]]]) -> Iterator[tuple[int, Sequence[Any]]]:
        """Gives the messages that are to be dealt with as usual. Deal with each before taking the next."""
        for lane, batch in batches:
            counts = self._from_supervisor if lane == CONTROL else self._answer if lane == CALLS else self._from_runner
            yield from ((lane, [message]) for message in batch if counts(*message))

    def _from_supervisor(self, kind: int, *details: Any) -> bool:
        if kind == messages.ADOPTED and details[0] == self._generation:
            self._is_adopted, self._worker.pid = True, details[1]
        elif not self._is_adopted:
            return kind not in _STALE
        elif kind == messages.RUNNER_DIED:
            self._has_probed = self._has_caught_up = True
        elif kind == messages.HANDBACK and not self._has_probed:
            self._send_probe(running=details[1])
        return True

    def _send_probe(self, running: int) -> None:
        self._has_probed = True
        if running not in self._worker.queue.sent:  # it is a call of a client, and they have all gone
            self._worker.line.command(messages.INTERRUPT, running)
        self._tell_runner(requests.TakenOver(self._generation))
        self._worker.queue.send([(self._probe.ticket, _NO_EPOCH, b"", b"", messages.CHORE, None, 0, None, 0)])

    def _answer(self, ticket: int, outcome: int, payload: Any, *_: Any) -> bool:
        if ticket == self._probe.ticket:
            self._worker.queue.epoch = max(self._worker.queue.epoch, payload)
            text = f"The answer of {self._worker} was lost with the cluster's coordinator."
            self._placement.write_off(self._worker.queue, lambda: WorkerLost(text))
            return False
        if outcome == messages.SKIPPED:
            return ticket > self._probe.ticket
        return outcome != messages.SPENT or self._is_adopted

    def _from_runner(self, kind: int, *details: Any) -> bool:
        if self._has_caught_up:
            return True
        if kind == messages.ASK and type(request := requests.rebuild(*details[1:3])) is requests.CaughtUp:
            self._has_caught_up = request.generation == self._generation
        return False
