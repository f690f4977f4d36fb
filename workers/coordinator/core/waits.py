"""Who waits for whom. A worker runs one call at a time, so workers that wait for each other would do so for ever."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from workers.coordinator.core.cluster import ClusterCore
from workers.protocol.calls import DRIVER_ID, Call, CallState

Waiter = int | Call
"""A worker's main thread, by its id, or a call that the driver runs for a worker."""


class ForCalls(NamedTuple):
    calls: Sequence[Call]
    needs_all: bool


class ForChannel(NamedTuple):
    key: int
    users: Callable[[], Collection[int] | None]
    """The workers that hold it or have a call coming that does. None if anyone may get it from a value."""
    fail: Callable[[Exception], None]


Wait = ForCalls | ForChannel


class BorrowableCall(Call):
    """One that a worker which needs its result may take from its queue, and run inline."""

    borrower: int | None = None


class Waits:
    def __init__(self, core: ClusterCore) -> None:
        self._core = core
        self.of: dict[Waiter, Wait] = {}

    def stuck(self) -> dict[Waiter, list[Waiter]]:
        """Those that only others among them could set free, each with those others. The driver is not counted."""
        if self._core.locality.holds_back:  # such a call may soon go to an idle worker
            return {}
        options = {waiter: self._ways_out(waiter, wait) for waiter, wait in self.of.items()}
        while hopeful := [one for one, needs in options.items() if not any(_is_among(need, options) for need in needs)]:
            for waiter in hopeful:
                del options[waiter]
        return {waiter: next(need for need in needs if _is_among(need, options)) for waiter, needs in options.items()}

    def _ways_out(self, waiter: Waiter, wait: Wait) -> list[list[Waiter]]:
        """It is stuck if, for one of these lists, all on it are. An empty list is a way out that needs nobody."""
        if isinstance(wait, ForChannel):
            users = wait.users()
            busy: list[Waiter] = [user for user in users or () if user not in self._core.placement.idle]
            return [] if users is None else [busy or [waiter]]
        needs = [self.could_end(call) for call in wait.calls]
        if wait.needs_all:
            return needs
        return [[other for need in needs for other in need]] if all(needs) else []

    def could_end(self, call: Call) -> list[Waiter]:
        """Those of whom one must get on for the call to end. Empty if it may end without them."""
        if call.sent_to is not None:
            return [call.sent_to.id]
        if isinstance(call, BorrowableCall) and call.borrower is not None:
            return [call.borrower]
        if call.spec.target == DRIVER_ID:
            return [call]
        if call.state is not CallState.QUEUED or self.may_get_workers(call):
            return []
        members: list[Waiter] = [
            (queue.held_by or queue).id for queue in self._core.placement.members(call.spec.target)
        ]
        needing = (self.of.get(member) for member in members) if isinstance(call, BorrowableCall) else ()
        return [] if any(isinstance(wait, ForCalls) and call in wait.calls for wait in needing) else members

    def may_get_workers(self, call: Call) -> bool:
        return any(group.coming or group.may_adapt_up for group in self._core.groups_of(call.spec.target))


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
    """The cycle, and all that it needs."""
    found = list(cycle)
    for waiter in found:
        found += [other for other in dict.fromkeys(stuck[waiter]) if other not in found]
    return found


def _is_among(need: list[Waiter], waiters: Collection[Waiter]) -> bool:
    return bool(need) and all(other in waiters for other in need)
