"""Calls with needs: which workers each takes, and in which order.

The largest that fits goes first, so that small ones are left to fill the gaps. The oldest is passed over only so often.
"""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import cast

from workers.coordinator.core.deadlines import Deadlines
from workers.coordinator.core.groups import MAX_FAILURES, Group, groups_of
from workers.coordinator.core.outside import Outside
from workers.coordinator.core.placement import Placement
from workers.coordinator.core.queues import Calls, WorkerQueue
from workers.coordinator.core.reservations import Reservations
from workers.errors import WorkersError
from workers.observe.text import counted, size
from workers.protocol import messages
from workers.protocol.calls import CALL_MOVES, Call, CallState, Fault, Target
from workers.protocol.needs import HostShare, Need, ranks_on
from workers.protocol.requests import Notice
from workers.protocol.states import moved

_IN_VIEW = 64
"""How many of each pool's calls are looked at, so that a long queue costs no more than a short one."""
_PASSED_OVER = 2
"""How often the oldest call may be passed over, for each worker of its pool."""
_EXPLAIN_AFTER = 10.0


def choose(need: Need, workers: Iterable[WorkerQueue]) -> list[WorkerQueue] | None:
    """A few of these workers that together meet the need, or None. The first is to run the call."""
    by_job: dict[str, dict[str, list[WorkerQueue]]] = {}
    for worker in workers:
        by_job.setdefault(worker.share.job, {}).setdefault(worker.host, []).append(worker)
    for hosts in by_job.values():
        room = [(ranks_on(need, [one.share for one in on_host]), on_host) for on_host in hosts.values()]
        left, chosen = need.ranks or 1, list[WorkerQueue]()
        while left and sum(count for count, _ in room) >= left:
            # The fullest host that has room for the rest leaves the emptier ones for larger calls.
            fitting = [pair for pair in room if pair[0] >= left]
            room.remove(
                best := min(fitting, key=lambda one: len(one[1])) if fitting else max(room, key=lambda one: one[0])
            )
            chosen += _fewest(need, best[1], min(best[0], left))
            left -= min(best[0], left)
        if not left:
            return chosen
    return None


def _fewest(need: Need, workers: list[WorkerQueue], ranks: int) -> list[WorkerQueue]:
    """The fewest of one host's workers for these ranks. A call that needs no GPU gets one only as a last resort."""
    workers = sorted(
        workers, key=lambda one: (bool(one.share.gpus) != bool(need.gpus), [*one.share.devices.values()], one.id)
    )
    if alone := [one for one in workers if ranks_on(need, [one.share]) >= ranks]:
        return [min(alone, key=lambda one: (bool(one.share.gpus) != bool(need.gpus), one.share.cpus))]
    enough = (count for count in itertools.count(2) if ranks_on(need, [one.share for one in workers[:count]]) >= ranks)
    return workers[: next(enough)]


class _Pool:
    def __init__(self, now: float) -> None:
        self.calls: Calls = collections.OrderedDict()
        self.passed_over = 0
        """How many calls have started ahead of the oldest since it became the oldest."""
        self.explain_at: float | None = now + _EXPLAIN_AFTER

    @property
    def in_view(self) -> list[Call]:
        return list(itertools.islice(self.calls, _IN_VIEW))


class Packing:
    def __init__(
        self,
        outside: Outside,
        groups: Mapping[str, Group],
        placement: Placement,
        reservations: Reservations,
        deadlines: Deadlines,
        why_nobody: Callable[[Target], Exception | None],
    ) -> None:
        self._outside, self._groups, self._placement = outside, groups, placement
        self._reservations, self._deadlines, self._why_nobody = reservations, deadlines, why_nobody
        self._pools: dict[Target, _Pool] = {}
        self.larger_group: Callable[[Group, Target, Need], str] = lambda group, target, need: ""
        """Names a group of workers that each meet this need, and stand in for that group's."""

    @property
    def waiting(self) -> int:
        return sum(len(pool.calls) for pool in self._pools.values())

    def submit(self, call: Call) -> None:
        """Queue a call with needs. One that has been handed back keeps its place."""
        call.state = moved(CALL_MOVES, call.state, CallState.QUEUED)
        target = call.spec.target
        if (pool := self._pools.get(target)) is None:
            pool = self._pools[target] = _Pool(self._outside.now())
        pool.calls[call] = None
        pool.calls.move_to_end(call, last=call.order >= next(iter(pool.calls)).order)
        self._reservations.look_soon()

    def withdraw(self, call: Call, error: Exception) -> None:
        if (pool := self._pools.get(call.spec.target)) is not None and call in pool.calls:
            self._remove(call)
            call.state = moved(CALL_MOVES, call.state, CallState.ENDED)
            call.failed(error, Fault.FINAL, -1)

    def fail_all(self, error: Callable[[], Exception]) -> None:
        for call in [call for pool in self._pools.values() for call in pool.calls]:
            self.withdraw(call, error())

    def why_never(self, target: Target, need: Need) -> Exception | None:
        """The error for a need that the pool can never meet. None if it has workers for it, or may get them."""
        members = list(self._placement.members(target))
        if choose(need, members) or any(self._may_bring(group, need) for group in groups_of(self._groups, target)):
            return None
        if not members:
            failures = (group.error for group in groups_of(self._groups, target) if group.failures >= MAX_FAILURES)
            return (
                next(failures, None)
                or self._why_nobody(target)
                or WorkersError(f"It needs {need}, and the workers that are to come lack that.")
            )
        jobs = collections.defaultdict(list)
        for worker in members:
            jobs[worker.share.job, "" if need.ranks else worker.host].append(worker.share)
        most = max(jobs.values(), key=lambda shares: (ranks_on(need, shares), len(shares)))
        has = counted(sum(one.cpus for one in most), "CPU"), counted(int(sum(one.gpus for one in most)), "GPU")
        where = "one job" if most[0].job else "the pool" if need.ranks else "one host"
        text = (
            f"It needs {need}, but {where} has at most {has[0]}, {has[1]} and {size(sum(one.memory for one in most))}."
        )
        spread = " With ranks= an item may span hosts." * (not need.ranks and len({one.host for one in members}) > 1)
        return WorkersError(f"{text} Ask for less, or add workers that have more.{spread}")

    def backlog(self, group: Group) -> int:
        """How many of the group's workers the waiting calls could use."""
        share = group.expected_share
        calls = [call for target, pool in self._pools.items() if group.serves(target) for call in pool.in_view]
        counts = [_workers_for(need_of(call), share) for call in calls]
        return sum(counts) + max((call.spec.behind for call in calls), default=0) * any(counts)

    def waits(self) -> Iterator[str]:
        """Text for people on what the oldest call of each pool waits for."""
        for pool in self._pools.values():
            call = next(iter(pool.calls))
            members = list(self._placement.members(call.spec.target))
            if not choose(need := need_of(call), members):
                why = "workers that have not joined yet"
            elif not choose(need, self._with_time(call, members)):
                why = "workers with enough time left"
            else:
                why = (
                    f"busy workers; {sum(one.id in self._placement.idle for one in members)} of {len(members)} are free"
                )
            item = f" item {call.spec.label.rpartition(' ')[2]}" if call.spec.items else ""
            yield f"{call.spec.name}{item} needs {need}, and waits for {why}"

    # Looking

    def attempts(self, *, is_thorough: bool) -> Iterator[tuple[int, Callable[[], object]]]:
        for target, pool in list(self._pools.items()):
            self._weed(target, pool, is_thorough=is_thorough)
        for pool in self._pools.values():
            oldest = next(iter(pool.calls))
            if self._is_overdue(pool, oldest):
                yield oldest.order, functools.partial(self._start_or_claim, oldest)
            if pool.explain_at is not None and self._outside.now() >= pool.explain_at and not self._is_any_held():
                pool.explain_at = None
                self._outside.announce(Notice(f"{list(self.waits())[list(self._pools.values()).index(pool)]}."))

    def fill_gaps(self) -> None:
        for pool in list(self._pools.values()):
            too_large: set[Need] = set()
            calls = sorted(pool.in_view, key=lambda call: [-amount for amount in _amounts(need_of(call))])
            for call in calls:
                if not self._placement.idle:
                    return
                if (need := need_of(call)).shape in too_large or not self._start(call):
                    too_large.update(() if need.seconds else [need.shape])
                elif len(pool.calls) >= _IN_VIEW:  # another has come into view
                    self._reservations.look_soon()

    def _weed(self, target: Target, pool: _Pool, *, is_thorough: bool) -> None:
        """Drop the pool's cancelled calls, and move or fail those that none of its workers can run."""
        verdicts: dict[Need, Exception | str | None] = {}
        for call in pool.in_view:
            if not call.spec.size:
                self._remove(call)
                call.state = moved(CALL_MOVES, call.state, CallState.ENDED)
            elif is_thorough:
                if (shape := need_of(call).shape) not in verdicts:
                    verdicts[shape] = self._larger_for(target, shape) or self.why_never(target, shape)
                if isinstance(verdict := verdicts[shape], str):
                    self._remove(call)
                    call.spec = call.spec._replace(target=verdict, behind=0)
                    self.submit(call)
                elif verdict is not None:
                    self.withdraw(call, type(verdict)(*verdict.args))

    def _is_overdue(self, pool: _Pool, oldest: Call) -> bool:
        """Whether the oldest call must claim workers, as it is passed over too often or by calls with no needs."""
        members = list(self._placement.members(oldest.spec.target))
        has_rivals = any(worker.sent and not worker.holds for worker in members)
        return has_rivals or pool.passed_over >= _PASSED_OVER * len(members)

    def _is_any_held(self) -> bool:
        """Whether a call with needs is running. A wait behind such a call needs no notice."""
        return any(worker.holds for worker in self._placement.workers.values())

    def _start_or_claim(self, call: Call) -> None:
        if self._start(call):
            self._reservations.look_soon()  # the next may be overdue too
            return
        # All of one host, or for ranks of one job: whichever of them are free first will do.
        need, places = need_of(call), collections.defaultdict(list)
        for worker in self._with_time(call, self._placement.members(call.spec.target)):
            places[worker.share.job, "" if need.ranks else worker.host].append(worker)
        fitting = [workers for workers in places.values() if choose(need, workers)]
        best = max(fitting, key=lambda workers: sum(one.id in self._placement.idle for one in workers), default=[])
        is_gpu_enough = need.gpus and choose(need, with_gpus := [one for one in best if one.share.gpus])
        self._reservations.claim(with_gpus if is_gpu_enough else best, call.order)

    def _start(self, call: Call) -> bool:
        target, need = call.spec.target, need_of(call)
        free = [
            one
            for one in self._placement.idle.values()
            if one.serves(target) and self._reservations.is_free(one, call.order)
        ]
        if (workers := choose(need, self._with_time(call, free))) is None:
            return False
        self._remove(call, has_started=True)
        # A process cannot change its GPUs once it has used one.
        has_more_gpus = any(
            one.share.devices != workers[0].share.devices and one.host == workers[0].host for one in workers
        )
        call.spec = call.spec._replace(flags=call.spec.flags | messages.FRESH * has_more_gpus, alone=True)
        self._placement.start_holding(call, workers)
        return True

    def _with_time(self, call: Call, workers: Iterable[WorkerQueue]) -> list[WorkerQueue]:
        return [
            worker for worker in workers if worker.share.ends_at == math.inf or self._deadlines.allows(worker, call)
        ]

    def _remove(self, call: Call, *, has_started: bool = False) -> None:
        pool = self._pools[call.spec.target]
        pool.passed_over = 0 if call is next(iter(pool.calls)) else pool.passed_over + has_started
        del pool.calls[call]
        if not pool.calls:
            del self._pools[call.spec.target]

    # Workers that are to come

    def _may_bring(self, group: Group, need: Need) -> bool:
        if group.bounds is not None and group.orders_single_jobs:
            return group.failures < MAX_FAILURES
        if not (group.is_growing or group.manager.open_ended):
            return False
        is_unknown = group.manager.open_ended or any(order.has_unknown_size for order in group.orders)
        most = max(group.size, group.bounds.maximum if group.bounds else 0)
        return is_unknown or 0 < _workers_for(need, group.expected_share) <= most

    def _larger_for(self, target: Target, need: Need) -> str:
        """The name of a group of larger workers for this need, or empty. Separate jobs cannot share anything."""
        for group in groups_of(self._groups, target):
            is_too_small = _workers_for(need, group.expected_share) != 1 and not group.stands_in_for
            if (
                group.bounds
                and group.orders_single_jobs
                and is_too_small
                and not choose(need, self._placement.members(target))
            ):
                return self.larger_group(group, target, need)
        return ""


def need_of(call: Call) -> Need:
    return cast(Need, call.spec.needs)


def _amounts(need: Need) -> Sequence[float]:
    ranks = need.ranks or 1
    return need.gpus * ranks, (need.cpus or 1) * ranks, need.memory * ranks, need.seconds


def _workers_for(need: Need, share: HostShare) -> int:
    """How many workers with this share, on one host, meet the need. 0 if no number will do."""
    if need.gpus and not share.gpus:
        return 0
    pairs = zip(_amounts(need), (share.gpus, share.cpus, share.memory), strict=False)
    return max(math.ceil(wanted / has - 1e-9) for wanted, has in pairs if has)
