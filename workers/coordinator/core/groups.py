"""The workers of one `add_workers` call: how many there are, and how many are coming."""

from collections.abc import Mapping
from typing import NamedTuple

from managers.base import ClusterManager
from workers.coordinator.core.allocations import Order
from workers.coordinator.core.queues import WorkerQueue
from workers.coordinator.core.workers import Standing, Worker, WorkerState
from workers.errors import LaunchError
from workers.protocol.calls import Target
from workers.protocol.needs import HostShare

MAX_FAILURES = 5
"""Replacement gives up after this many failed launches in a row."""


class Bounds(NamedTuple):
    """The limits of a group that adapts."""

    minimum: int
    maximum: int
    idle: float


class Group:
    def __init__(self, name: str, manager: ClusterManager, connect_timeout: float) -> None:
        self.name, self.manager, self.connect_timeout = name, manager, connect_timeout
        self.title: str | None = None
        """The user's name for the group."""
        self.manager_digest = b""
        """The digest of the group's manager, if the group has a title."""
        self.is_started = False
        self.orders: list[Order] = []
        self.workers: dict[int, Worker] = {}
        self.at_work = 0
        self.bounds: Bounds | None = None
        self.owed = 0
        """Workers to order once the back-off ends."""
        self.failures = 0
        """The number of failed launches in a row."""
        self.times_full = 0
        """How often the site's queue has had no room for an order."""
        self.error: LaunchError | None = None
        """The error of the last failed launch."""
        self.established = False
        """Whether `add_workers` has returned. Until then a failure is raised, not retried."""
        self.closed = False
        self.origin = name
        """The group that a client added: this one, or the one that it serves with more memory."""
        self.larger: dict[object, Group] = {}
        """The groups with larger workers: by pool, for items out of memory, or by pool and need."""
        self.stands_in_for: WorkerQueue | None = None
        """In a group of larger workers: the smaller worker whose `everywhere` calls they replay."""
        self.lifetime = 0.0
        """The most time that any of the group's workers had left when it joined."""

    def serves(self, target: Target) -> bool:
        """Whether a new worker of this group would serve the target."""
        return self.stands_in_for is None if target is None else target == self.name

    @property
    def is_empty(self) -> bool:
        """Whether no worker or job is left of the group, or of its larger groups."""
        return not self.orders and not self.workers and all(larger.is_empty for larger in self.larger.values())

    @property
    def coming(self) -> int:
        starting = sum(worker.state is WorkerState.STARTING and worker.counts for worker in self.workers.values())
        return self.owed + starting + sum(order.expected for order in self.orders)

    @property
    def staying(self) -> list[Worker]:
        return [
            worker for worker in self.workers.values() if worker.counts and worker.state is not WorkerState.STARTING
        ]

    @property
    def size(self) -> int:
        return self.coming + len(self.staying)

    @property
    def may_grow(self) -> bool:
        """Whether work should wait for this group even if it has no worker now."""
        undecided = self.manager.replace and any(worker.counts for worker in self.workers.values())
        returning = any(worker.standing is Standing.MAY_BE_REQUEUED for worker in self.workers.values())
        return not self.closed and bool(self.coming or undecided or returning or self.bounds or self.manager.open_ended)

    @property
    def is_over(self) -> bool:
        return self.closed or (self.is_started and not self.workers and not self.may_grow)

    @property
    def may_adapt_up(self) -> bool:
        return self.bounds is not None and self.size < self.bounds.maximum

    @property
    def is_growing(self) -> bool:
        may_return = any(one.counts and not (one.takes_work and one.is_connected) for one in self.workers.values())
        return bool(self.coming) or self.may_adapt_up or may_return

    @property
    def orders_single_jobs(self) -> bool:
        """Whether the group orders a job for each worker when it adapts, as a scheduler's manager does."""
        return hasattr(self.manager, "partition")

    @property
    def expected_share(self) -> HostShare:
        manager, known = self.manager, (worker.queue.share for worker in self.workers.values() if worker.pid)
        gpus = (manager.gpus or 0) / manager.workers_per_gpu
        return next(known, HostShare(manager.cpus or 1, gpus, manager.memory or 0))

    def can_renew(self, seconds: float) -> bool:
        """Whether a new worker can be had that has this long. Starting takes it a little longer on some days."""
        return not self.closed and self.retries and seconds < 0.95 * self.lifetime

    @property
    def retries(self) -> bool:
        return self.established and self.failures < MAX_FAILURES and bool(self.manager.replace or self.bounds)

    def has(self, count: int | None) -> bool:
        """Whether that many workers are at work. With None, whether all that were coming have come."""
        return not self.coming if count is None else self.at_work >= count

    def cannot_reach(self, count: int | None, earlier_error: LaunchError | None) -> bool:
        if count is None:
            return self.closed or (self.error is not earlier_error and not self.owed and not self.retries)
        unbounded = self.bounds or any(order.has_unknown_size for order in self.orders)
        return self.closed or (not unbounded and self.size < count)

    def check_wait(self, count: int | None, earlier_error: LaunchError | None, timeout: float | None) -> None:
        """Raise LaunchError or TimeoutError if a wait for `count` workers has ended without them."""
        enough = self.has(count) and (count is not None or (self.at_work and self.retries))
        if self.cannot_reach(count, earlier_error) and not enough:
            why = "was closed" if self.closed else f"has only {self.size} of the {count} workers asked for"
            raise self.error if self.error and not self.closed else LaunchError(f"{self.manager!r} {why}.")
        if not self.has(count):
            late = [allocation for order in self.orders for allocation in order.allocations if allocation.expected]
            state = f" Job {late[0].explain(f'is {late[0].status.state.value}')}" if late else ""
            wanted = self.size if count is None else count
            raise TimeoutError(
                f"{self.at_work} of {wanted} workers of {self.manager!r} joined in {timeout:g} s.{state}"
            )


def groups_of(groups: Mapping[str, Group], target: Target) -> list[Group]:
    """The open groups whose new workers would serve this target."""
    return [group for group in groups.values() if group.serves(target) and not group.closed]
