"""A cluster's groups, launches and workers as plain values, from which the next coordinator takes them over."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from managers.base import ClusterManager
from managers.launch import Launch
from workers.coordinator.core.allocations import Allocation, LaunchState, Order
from workers.coordinator.core.cluster import ClusterCore
from workers.coordinator.core.groups import Bounds, Group
from workers.coordinator.core.workers import Line, Standing, Worker

_GRACE_HERE, _GRACE_ELSEWHERE = 8.0, 30.0
"""A worker looks for an heir every few seconds. One on another host may first have to find its old link silent."""


class WorkerEntry(NamedTuple):
    id: int
    host: str
    slot: int
    standing: str
    pid: int
    restarts: int
    contact: Any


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
    likeness: bytes
    connect_timeout: float
    bounds: tuple[int, int, float] | None
    unordered: int
    """Workers that are wanted, and for which no job is known."""
    orders: Sequence[OrderEntry]

    @classmethod
    def of(cls, plain: Any) -> "GroupEntry":
        def order(*fields: Any) -> OrderEntry:
            return OrderEntry._make([*fields[:-1], [allocation(*one) for one in fields[-1]]])

        def allocation(*fields: Any) -> AllocationEntry:
            return AllocationEntry._make([*fields[:-1], list(map(WorkerEntry._make, fields[-1]))])

        return cls._make([*plain[:-1], [order(*one) for one in plain[-1]]])


def describe(core: ClusterCore) -> list[GroupEntry]:
    return [
        GroupEntry(
            group.name,
            group.title,
            group.likeness,
            group.connect_timeout,
            group.bounds,
            group.owed + sum(order.expected for order in group.orders if not order.is_submitted),
            [_order_entry(group, order) for order in group.orders if order.state is LaunchState.ACTIVE],
        )
        for group in core.groups.values()
        if group.is_started and not group.is_over
    ]


def _order_entry(group: Group, order: Order) -> OrderEntry:
    def entry(worker: Worker) -> WorkerEntry:
        standing, contact = worker.standing.name, worker.line.contact
        return WorkerEntry(worker.id, worker.host, worker.slot, standing, worker.pid, worker.restarts, contact)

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


def take_over(
    core: ClusterCore,
    entry: GroupEntry,
    manager: ClusterManager,
    launches: Mapping[str, Sequence[Launch]],
    admit: Callable[[Group, Order], None],
    connect: Callable[[Worker, Any], Line],
    now: float,
) -> Group:
    """`launches` has those of each order that could be rejoined, by its name. The workers of the others are lost."""
    core.groups[entry.name] = group = Group(entry.name, manager, entry.connect_timeout)
    group.title, group.likeness = entry.title, entry.likeness
    group.is_started = group.established = core.has_had_workers = True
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
        core.launching.review(group, order)
    if entry.unordered:
        core.launching.owe(group, entry.unordered)
    return group


def carry_on(core: ClusterCore, entry: GroupEntry) -> None:
    """Once the group's workers have been given the calls that they may be running."""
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
