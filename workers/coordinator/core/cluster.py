"""The core as a whole: its groups, their sizes, and why a call has nobody to run it.

It also opens the groups with more memory that `max_memory` asks for, and those that a need does.
"""

import itertools
from collections.abc import Callable

from managers.base import ClusterManager, differing_options, with_more_memory, with_resources
from workers.coordinator.core.absences import Absences
from workers.coordinator.core.allocations import Allocation, Order
from workers.coordinator.core.deadlines import Deadlines
from workers.coordinator.core.gangs import Gangs
from workers.coordinator.core.groups import Bounds, Group, groups_of
from workers.coordinator.core.launching import Launching
from workers.coordinator.core.locality import Locality
from workers.coordinator.core.membership import Membership
from workers.coordinator.core.nesting import Nesting
from workers.coordinator.core.outside import Hooks, Outside
from workers.coordinator.core.packing import Packing
from workers.coordinator.core.placement import Placement
from workers.coordinator.core.queues import WorkerQueue
from workers.coordinator.core.reservations import Reservations
from workers.coordinator.core.waits import Waits
from workers.coordinator.core.workers import Line, Worker, WorkerState
from workers.errors import WorkerLost, WorkersError
from workers.protocol import messages
from workers.protocol.calls import Target
from workers.protocol.needs import Need
from workers.protocol.requests import GroupGone, Notice

# `max_memory`: workers with twice the memory, for the map items that ran out of it.
# They are a group of their own, which adapts from zero, takes only such items, and ends with the group that it serves.

_IDLE_SECONDS = 5.0
"""How long a larger worker may idle: enough for the next item that runs out of memory to find it."""


class Enlarging:
    def __init__(
        self,
        outside: Outside,
        open_group: Callable[[ClusterManager, float], Group],
        adapt: Callable[[Group, Bounds], None],
    ) -> None:
        self._outside, self._open_group, self._adapt = outside, open_group, adapt

    def group_for(self, group: Group, worker: Worker) -> str | None:
        """The larger group for the item that ran out of memory here. None if it is no map's, or none may be had."""
        call = worker.queue.running
        if call is None or not call.spec.flags & messages.BATCH or group.closed:
            return None
        # One group for each pool, since its workers replay that pool's `everywhere` calls.
        if (larger := group.larger.get(call.spec.target)) is None:
            if (manager := with_more_memory(group.manager)) is None:
                return None
            larger = group.larger[call.spec.target] = self._open_group(manager, group.connect_timeout)
            larger.origin, larger.stands_in_for, larger.established = group.origin, worker.queue, True
        if not larger.size:
            more = f"{(larger.manager.memory or 0) >> 20} MiB"
            text = f"an item ran out of memory on worker {worker.id}. It runs again on a worker with {more}."
            self._outside.announce(Notice(text))
        if larger.bounds is None:
            most = group.bounds.maximum if group.bounds else max(group.size, 1)
            self._adapt(larger, Bounds(0, most, _IDLE_SECONDS))
        return larger.name

    def group_for_need(self, group: Group, target: Target, need: Need) -> str:
        """The group whose workers each meet this need. It grows to the CPUs that `group` may have, or one worker."""
        assert group.bounds is not None
        if (larger := group.larger.get((target, need))) is None or larger.closed:
            ranks = need.ranks or 1
            manager = with_resources(group.manager, (need.cpus or 1) * ranks, need.gpus * ranks, need.memory * ranks)
            larger = group.larger[target, need] = self._open_group(manager, group.connect_timeout)
            larger.origin, larger.established = group.origin, True
            larger.stands_in_for = WorkerQueue(0, group.name, lambda calls: None, lambda: None)
            most = group.bounds.maximum * (group.manager.cpus or 1) // (manager.cpus or 1)
            self._adapt(larger, Bounds(0, max(most, 1), _IDLE_SECONDS))
        return larger.name


# The core

_names = (f"group-{number}" for number in itertools.count(1))


class ClusterCore:
    """The core's parts, and the decisions about groups. Only the coordinator's builders may take a part."""

    def __init__(self, outside: Outside, hooks: Hooks, liveness: float, lease: float, generation: int = 0) -> None:
        """`generation` counts a named cluster's coordinators from 1, and is 0 in an ordinary cluster."""
        self._outside, self._choose_spare, self.generation = outside, hooks.choose_spare, generation
        self.groups: dict[str, Group] = {}
        self.placement = Placement(outside.now, self._why_nobody)
        self.locality = Locality(outside, self.placement)
        self.placement.place_near_inputs = self.locality.place
        self.launching = Launching(outside, self._changed)
        workers: dict[int, Worker] = {}
        self.absences = Absences(outside, self.groups, workers, self.placement, liveness, lease)
        self.nesting, self.waits = Nesting(self.placement), Waits(self.groups, self.placement, self.locality)
        self.membership = Membership(
            outside,
            self.groups,
            workers,
            self.placement,
            self.launching,
            self.absences,
            self.nesting,
            hooks.before_leaving,
        )
        self.membership.larger_group = (enlarging := Enlarging(outside, self.open_group, self.adapt)).group_for
        self.reservations = Reservations(
            outside, self.placement, lambda worker: worker in self.waits.of or hooks.has_made_calls(worker)
        )
        self.deadlines = Deadlines(outside, self.groups, self.placement)
        self.gangs = self.placement.gangs = Gangs(
            outside,
            self.groups,
            workers,
            self.placement,
            self.reservations,
            self.membership.interrupt,
            self._why_nobody,
            hooks.is_debugged,
        )
        self.packing = self.placement.packing = Packing(
            outside, self.groups, self.placement, self.reservations, self.deadlines, self._why_nobody
        )
        self.packing.larger_group, self.deadlines.replace = enlarging.group_for_need, self.membership.renew
        self.reservations.claimants += [self.gangs, self.packing]
        self.placement.on_idle = self.reservations.worker_is_idle
        self.placement.has_time, self.placement.on_timed = self.deadlines.allows, self.deadlines.note_time
        self._released: set[str] = set()
        """Groups that the user no longer has. Each goes when nothing is left of it."""
        self._told_how_to_start: dict[str, int] = {}
        self._review_is_due = False

    @property
    def worker_count(self) -> int:
        return len(self.membership.workers)

    def queued(self) -> tuple[int, tuple[str, ...]]:
        """The number of calls that wait for a worker, and what those with needs wait for."""
        queues = *self.placement.pools.values(), *(queue.own for queue in self.placement.workers.values())
        return sum(map(len, queues)) + self.gangs.waiting + self.packing.waiting, tuple(self.packing.waits())

    def admit(
        self,
        order: Order,
        host: str,
        claim: tuple[str | None, int | None, int],
        connect: Callable[[Worker], Line],
        job_started: Callable[[Allocation], None],
    ) -> bool:
        """Let a worker join if it is wanted. `claim` is what it says of its job, slot and number of siblings."""
        group = self.groups.get(order.group)
        if group is None or (place := self.launching.slot_for(group, order, *claim)) is None:
            return False
        allocation, slot = place
        self.membership.has_had_workers = True
        is_local = allocation.open_ended or group.manager.loopback
        if not is_local and allocation.note_arrival(slot, self.membership.last_id):
            job_started(allocation)
        self.membership.join(order, allocation, slot, host, connect)
        return True

    # Groups

    def group_named(self, name: str) -> Group:
        return self.groups[name]

    def open_group(self, manager: ClusterManager, connect_timeout: float) -> Group:
        group = Group(next(_names) + (f".{self.generation}" if self.generation else ""), manager, connect_timeout)
        self.groups[group.name] = group
        return group

    def find_or_open_group(
        self, manager: ClusterManager, connect_timeout: float, title: str | None, manager_digest: bytes
    ) -> tuple[str, bool]:
        """The name of the group with this title, and whether it is new. Raises WorkersError for another manager."""
        titled = (one for one in self.groups.values() if one.title == title and not one.is_over)
        if title is None or (group := next(titled, None)) is None:
            group = self.open_group(manager, connect_timeout)
            group.title, group.manager_digest = title, manager_digest
            return group.name, True
        if group.manager_digest != manager_digest:
            raise WorkersError(
                f"The group {title!r} was made by {group.manager!r}{_unlike(group.manager, manager)}."
                " Choose another name, or end its workers first, with remove_workers or the group's close()."
            )
        return group.name, False

    def start_group(self, group: Group) -> None:
        if not group.is_started:
            group.is_started = True
            self.launching.order(group, None)

    def establish(self, group: Group) -> None:
        """From now on the group's failed launches are retried, and calls for any worker wait for one."""
        group.established = self.membership.has_had_workers = True

    def resize(self, group: Group, size: int | Bounds) -> None:
        """Scale or adapt the group as the user asks, in place of any earlier bounds."""
        if group.closed or group.manager.open_ended:
            raise WorkersError("This group is closed." if group.closed else "These workers are started by hand.")
        group.bounds = None
        self.adapt(group, size) if isinstance(size, Bounds) else self.scale(group, size)

    def scale(self, group: Group, size: int) -> None:
        if (surplus := group.size - size) >= 0:
            self._shed(group, surplus, sorted(group.workers.values(), key=self._worth_keeping))
        elif group.failures and group.retries:
            self.launching.owe(group, -surplus)
        else:
            group.failures = 0
            self.launching.order(group, -surplus)
        self._changed()

    def adapt(self, group: Group, bounds: Bounds) -> None:
        """Grow with the backlog, and give back workers that have had no work for `idle` seconds."""
        group.failures, group.bounds = 0, bounds
        minimum, maximum, idle = bounds

        def step(unwanted_since: float) -> None:
            if group.bounds is not bounds:
                return
            now, staying = self._outside.now(), group.staying
            wanted = max(minimum, min(maximum, sum(map(self._is_busy, staying)) + self._backlog(group, maximum)))
            if wanted >= group.size:
                unwanted_since = now
            if wanted > group.size:
                self.scale(group, wanted)
            elif group.size > maximum:
                self._shed(group, group.size - maximum, sorted(group.workers.values(), key=self._worth_keeping))
                self._changed()
            # Idle workers are no reason to give up a place in the queue before `idle` has passed for that too.
            elif wanted < group.size and (now - unwanted_since >= idle or not group.coming):
                rested = [one for one in staying if not self._is_busy(one) and now - one.queue.idle_since >= idle]
                self._shed(group, group.size - wanted, rested)
            self._outside.later(min(0.25, max(idle / 4, 0.02)), lambda: step(unwanted_since))

        step(self._outside.now())

    def close_group(self, group: Group, why: str) -> None:
        """Dismiss the group's workers and cancel its orders. The group is over once it has neither."""
        group.closed, group.bounds, group.owed = True, None, 0
        for worker in list(group.workers.values()):
            self.membership.dismiss(worker, why, at_once=True)
        for order in list(group.orders):
            self.launching.close(group, order)
        self._close_larger(group, why)
        self._changed()

    def release_group(self, name: str) -> None:
        self._released.add(name)
        self._changed()

    def close(self) -> None:
        self.placement.is_closed = True
        self.gangs.close()
        for calls in (self.placement, self.packing):
            calls.fail_all(lambda: WorkerLost("The cluster was closed before this call started."))
        for group in groups_of(self.groups, None):
            self.close_group(group, "the cluster was closed")

    @property
    def is_empty(self) -> bool:
        return not any(group.orders or group.workers for group in self.groups.values())

    def finish_closing(self) -> None:
        """Fail the calls that came while the last workers were leaving."""
        self.placement.review()

    def _close_larger(self, group: Group, why: str) -> None:
        for larger in [larger for larger in group.larger.values() if not larger.closed]:
            self.close_group(larger, why)
            self._released.add(larger.name)

    def _is_busy(self, worker: Worker) -> bool:
        return worker.id not in self.placement.idle

    def _worth_keeping(self, worker: Worker) -> tuple[bool, bool, int]:
        return worker.state is not WorkerState.STARTING, self._is_busy(worker), -worker.id

    def _shed(self, group: Group, count: int, workers: list[Worker]) -> None:
        """Be rid of `count` workers: first those not here yet, then these. Busy ones finish their call."""
        forgiven = min(count, group.owed)
        group.owed -= forgiven
        count -= forgiven
        for order in reversed(list(group.orders)):
            if count:
                count -= order.give_up(count)
                self.launching.review(group, order)
        counted = [worker for worker in workers if worker.counts]
        for worker in self._choose_spare(counted, count) if group.bounds else counted[:count]:
            self.membership.dismiss(worker, "its group was scaled down", at_once=False)

    def _backlog(self, group: Group, enough: int) -> int:
        """The number of calls and map items that a new worker of this group could start."""
        if self.gangs.waits_for(group):
            return enough
        pools = [calls for target, calls in self.placement.pools.items() if group.serves(target)]
        wanted = (call.spec for calls in pools for call in calls if call.spec.size)  # a cancelled call has no size
        waiting = list(itertools.islice(wanted, enough))
        return self.packing.backlog(group) + len(waiting) + max((spec.behind for spec in waiting), default=0)

    def _changed(self) -> None:
        if not self._review_is_due:  # once, however many workers have changed
            self._review_is_due = True
            self._outside.later(0, self._review)

    def _review(self) -> None:
        self._review_is_due = False
        self._outside.changed()
        self.placement.review()
        for group in [self.groups[name] for name in self._released]:
            explains = group is self.launching.last_failed and not group.closed
            if group.is_empty and not (group.owed or group.bounds or explains):
                self._close_larger(group, "the group that it served has gone")
                del self.groups[group.name]
                self._released.remove(group.name)
                self._outside.announce(GroupGone(group.name))

    def _why_nobody(self, target: Target) -> Exception | None:
        gone = self.membership.gone
        if isinstance(target, int):
            if target in gone:
                return WorkerLost(gone[target].fate)
            return WorkersError(
                f"There is no worker {target}. worker_ids() lists those there are. If {target} is meant for the"
                " function, put ANY before it."
            )
        groups = groups_of(self.groups, target)
        if any(group.may_grow for group in groups):
            for group in groups:
                self._say_how_to_start(group)
            return None
        queues, records = self.placement.workers.values(), self.membership.recently_gone
        is_closed = self.placement.is_closed
        reasons = ["This cluster is closed." if is_closed else "No worker is left to run this, and none is coming."]
        reasons += [str(group.error) for group in groups if group.error is not None]
        reasons += [queue.closed for queue in queues if queue.closed and queue.serves(target)][:1]
        reasons += [one.fate for one in records if not isinstance(target, frozenset) or one.info[0] in target][-1:]
        return WorkerLost("\n".join(reasons))

    def _say_how_to_start(self, group: Group) -> None:
        """Tell the user how to start a worker by hand, when work waits for one. Other launches explain themselves."""
        by_hand = [one for order in group.orders for one in order.allocations if one.open_ended]
        ever_joined = len(self.membership.workers) + len(self.membership.gone)
        if by_hand and self._told_how_to_start.get(group.name) != ever_joined:
            self._told_how_to_start[group.name] = ever_joined
            self._outside.announce(Notice(f"work is waiting for a worker. Start one with: {by_hand[0].launch.command}"))


def _unlike(earlier: ClusterManager, manager: ClusterManager) -> str:
    """Text on how two managers differ. Options are only named, since a value may be a secret."""
    if repr(earlier) != repr(manager):
        return f", not by {manager!r}"
    if names := differing_options(earlier, manager):
        return f" with other options. These differ: {', '.join(names)}"
    return " with other options or packages"
