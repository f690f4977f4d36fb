"""Who waits for whom. A worker runs one call at a time, so workers that wait for each other would do so for ever."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from workers.coordinator.core.groups import Group, groups_of
from workers.coordinator.core.locality import Locality
from workers.coordinator.core.placement import Placement
from workers.protocol import messages
from workers.protocol.calls import DRIVER_ID, Call, CallState, Target

Waiter = int | Call
"""A worker's main thread, by its id, or a call that the driver runs for a worker."""


class ForCalls(NamedTuple):
    calls: Sequence[Call]
    needs_all: bool


class ForChannel(NamedTuple):
    key: int
    users: Callable[[], Collection[int] | None]
    """The workers that hold the channel or have a call coming that does. None if anyone may get it from a value."""
    fail: Callable[[Exception], None]


Wait = ForCalls | ForChannel


class BorrowableCall(Call):
    """A call that a worker which needs its result may take from its queue, and run inline."""

    borrower: int | None = None


class Waits:
    def __init__(self, groups: Mapping[str, Group], placement: Placement, locality: Locality) -> None:
        self._groups, self._placement, self._locality = groups, placement, locality
        self.of: dict[Waiter, Wait] = {}

    def note(self, waiter: Waiter, wait: Wait | None) -> None:
        if wait is None:
            self.of.pop(waiter, None)
        else:
            self.of[waiter] = wait

    def stuck(self) -> dict[Waiter, list[Waiter]]:
        """The waiters that only others among them could free, each with those others. The driver is not counted."""
        if self._locality.holds_back:  # such a call may soon go to an idle worker
            return {}
        options = {waiter: self._ways_out(waiter, wait) for waiter, wait in self.of.items()}
        while hopeful := [one for one, needs in options.items() if not any(_is_among(need, options) for need in needs)]:
            for waiter in hopeful:
                del options[waiter]
        return {waiter: next(need for need in needs if _is_among(need, options)) for waiter, needs in options.items()}

    def _ways_out(self, waiter: Waiter, wait: Wait) -> list[list[Waiter]]:
        """Lists of whom the waiter depends on. It is stuck if all on one list are; an empty list needs nobody."""
        if isinstance(wait, ForChannel):
            users = wait.users()
            busy: list[Waiter] = [user for user in users or () if user not in self._placement.idle]
            return [] if users is None else [busy or [waiter]]
        needs = [self._could_end(call) for call in wait.calls]
        if wait.needs_all:
            return needs
        return [[other for need in needs for other in need]] if all(needs) else []

    def _could_end(self, call: Call) -> list[Waiter]:
        """The waiters of whom one must get on for the call to end. Empty if it may end without them."""
        if call.sent_to is not None:
            return [call.sent_to.id]
        if isinstance(call, BorrowableCall) and call.borrower is not None:
            return [call.borrower]
        if call.spec.target == DRIVER_ID:
            return [call]
        if call.state is not CallState.QUEUED or self.may_get_workers(call):
            return []
        members: list[Waiter] = [(queue.held_by or queue).id for queue in self._placement.members(call.spec.target)]
        needing = (self.of.get(member) for member in members) if isinstance(call, BorrowableCall) else ()
        return [] if any(isinstance(wait, ForCalls) and call in wait.calls for wait in needing) else members

    def in_the_way_of(self, call: Call) -> list[Waiter | None]:
        """The waiters that must get on for the call to end. None stands for something that is getting on."""
        others = self._could_end(call)
        if call.spec.flags & messages.GANG and call.state is CallState.SENT:  # only its ranks are sent to workers
            others = [queue.id for queue in self._placement.members(call.spec.target)]
        busy: list[Waiter | None] = [other for other in others if other not in self._placement.idle]
        return [None] if not busy or self._locality.holds_back else busy

    def no_worker_can_progress(self, stuck: Collection[Waiter]) -> bool:
        placement = self._placement
        queued = [next(iter(calls)) for calls in placement.pools.values()]
        working = [queue for queue in placement.workers.values() if queue.id not in placement.idle]
        unbounded = (queue.id in stuck and queue.running and not queue.running.spec.timeout for queue in working)
        return all(unbounded) and not any(map(self.may_get_workers, queued))

    def may_need(self, group: str, target: Target) -> bool:
        if isinstance(target, str | None):
            return target in (None, group)
        ids = {target} if isinstance(target, int) else target
        return group in self._groups and not ids.isdisjoint(self._groups[group].workers)

    def may_get_workers(self, call: Call) -> bool:
        return any(group.coming or group.may_adapt_up for group in groups_of(self._groups, call.spec.target))


def cycles(stuck: dict[Waiter, list[Waiter]]) -> Iterable[list[Waiter]]:
    seen: set[Waiter] = set()
    for waiter in stuck:
        path = []
        while waiter not in seen:
            seen.add(waiter)
            path.append(waiter)
            waiter = next((other for other in stuck[waiter] if other != waiter), waiter)
        if waiter in path:
            yield path[path.index(waiter) :]


def behind(cycle: Iterable[Waiter], stuck: dict[Waiter, list[Waiter]]) -> list[Waiter]:
    """The waiters in the cycle, and all those that they need."""
    found = list(cycle)
    for waiter in found:
        found += [other for other in dict.fromkeys(stuck[waiter]) if other not in found]
    return found


def _is_among(need: list[Waiter], waiters: Collection[Waiter]) -> bool:
    return bool(need) and all(other in waiters for other in need)
