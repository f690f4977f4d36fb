"""All that the core asks of the world. Nothing here blocks, and no `then` is called before its method has returned."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from managers.launch import Launch, Status
from workers.coordinator.core.allocations import Allocation, Order
from workers.coordinator.core.groups import Group
from workers.coordinator.core.workers import Worker
from workers.protocol.requests import Request


class Timer(Protocol):
    def cancel(self) -> object: ...


class Outside(Protocol):
    now: Callable[[], float]
    announce: Callable[[Request], None]
    """Sends an event to the driver."""
    changed: Callable[[], None]
    """Wakes whoever waits for a group, to look again."""

    def later(self, seconds: float, action: Callable[[], object]) -> Timer: ...

    def submit(self, group: Group, order: Order, then: Callable[[Sequence[Launch], Exception | None], None]) -> None:
        """Give the order to the manager. `then` gets whatever was launched, even if there is an error too."""

    def stop_admitting(self, order: Order) -> None: ...
    def look_at(self, allocations: Sequence[Allocation], then: Callable[[list[tuple[Status, str]]], None]) -> None: ...
    def dial_back(self, allocation: Allocation) -> None:
        """Dial the job's workers whose output says that they cannot reach the coordinator."""

    def inquire(self, allocation: Allocation, is_known: Callable[[Status], bool], then: Callable[[], None]) -> None:
        """Refresh the job's status and output, again and again until the status `is_known` or a few seconds are up."""

    def cancel(self, allocation: Allocation, then: Callable[[], None]) -> None: ...


class Hooks(NamedTuple):
    """The core's questions to the features around it. The defaults stand for a cluster without those."""

    choose_spare: Callable[[list[Worker], int], list[Worker]] = lambda workers, count: workers[:count]
    """Chooses up to that many of these workers, which `adapt` can give back now."""
    before_leaving: Callable[[Worker, Callable[[], None]], None] = lambda worker, leave: leave()
    """Calls `leave` when a worker that was dismissed without hurry, and has ended its calls, may go."""
    has_made_calls: Callable[[int], bool] = lambda worker: False
    """Whether that worker's runner has made calls that have not ended."""
    is_debugged: Callable[[int], bool] = lambda worker: False
