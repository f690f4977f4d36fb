"""What any process may ask of the driver, through `Client.request`. Runs on the loop.

Each service takes the asker first: a worker, or None for the driver's own threads.
"""

import asyncio
import inspect
from typing import TYPE_CHECKING, Any

from workers.client.base import NO_STATE, State, Target, Task
from workers.coordinator.core.waits import RelayedTask
from workers.coordinator.keeping import Kept, Making
from workers.coordinator.sweeping import Sweeper
from workers.coordinator.values import Cached, Channel, Shared
from workers.errors import WorkersError
from workers.protocol.parcel import Parcel, Payload, Ref
from workers.serialize import buffers
from workers.state import description

if TYPE_CHECKING:
    from workers.client.local import Hub
    from workers.coordinator.core.membership import Worker

    Asker = Worker | None

_MAPPED_FROM = 1 << 20
"""A shared value with this many bytes of buffers is kept once per host."""


class Services:
    def __init__(self, hub: "Hub") -> None:
        self._hub = hub
        self._sweeper = Sweeper(hub)

    def start(self, asker: "Asker", name: str, arguments: tuple[Any, ...]) -> asyncio.Future[Any]:
        """A plain service runs at once, so that it keeps its place among the asker's other messages."""
        answer: asyncio.Future[Any] = self._hub.io.loop.create_future()
        try:
            value = getattr(self, name)(asker, *arguments)
        except Exception as error:
            answer.set_exception(error)
            return answer
        if inspect.iscoroutine(value):
            return self._hub.io.spawn(value)
        answer.set_result(value)
        return answer

    def runner_gone(self, worker: "Worker") -> None:
        self._hub.nesting.note_wait(worker.id, None)
        for ref in worker.holdings:
            if isinstance(ref, Kept):
                ref.runner_gone(worker)

    # The cluster

    def worker_ids(self, asker: "Asker") -> list[int]:
        return sorted(worker_id for fleet in self._hub.fleets.values() for worker_id in fleet.ids)

    def members(self, asker: "Asker", target: Target) -> list[int]:
        seats = self._hub.dispatcher.seats
        return [worker_id for worker_id in self.worker_ids(asker) if seats[worker_id].serves(target)]

    def capacity(self, asker: "Asker", target: Target) -> tuple[int, float]:
        """How many workers serve the target, and how long a batch should run for its round trip not to matter."""
        lengths = sorted(seat.batch_seconds for seat in self._hub.dispatcher.members(target))
        return (len(lengths), lengths[len(lengths) // 2]) if lengths else (0, 0.02)

    def breadth(self, asker: "Asker", target: Target) -> int:
        """How many calls could run at once, counting workers that are coming or that a backlog would bring."""
        if isinstance(target, frozenset):
            return len(self.members(asker, target))
        fleets = [fleet for fleet in self._hub.fleets.values() if target in (None, fleet.name)]
        return sum(fleet.maximum if fleet.adapting else fleet.size for fleet in fleets)

    def worker_info(self, asker: "Asker", worker_id: int) -> tuple[Any, ...]:
        return self._hub.record_of(worker_id).info

    def worker_logs(self, asker: "Asker", worker_id: int) -> str:
        return self._hub.record_of(worker_id).tail.text()

    def interrupt_workers(self, asker: "Asker", worker_ids: list[int]) -> None:
        for worker_id in worker_ids:
            self._hub.record_of(worker_id)
        for worker_id in worker_ids or list(self._hub.workers):
            worker = self._hub.workers.get(worker_id)
            if worker is not None and worker is not asker and worker.state in ("ready", "draining"):
                for task in list(worker.seat.flights.values())[:1]:
                    self._hub.stop(task)

    async def everywhere(
        self, asker: "Asker", function: Payload, arguments: Payload, target: Target, state: State
    ) -> Any:
        return await self._hub.replay.everywhere(function, arguments, target, state)

    def has_had_workers(self, asker: "Asker") -> bool:
        return self._hub.has_had_workers

    # Calls from workers

    def submit(
        self, asker: "Worker", key: int, function: Payload, arguments: Payload, target: Target, *rest: Any
    ) -> bool:
        """False if the asker should run it itself."""
        if self._hub.nesting.runs_inline(asker, target):
            return False
        task = RelayedTask(asker, key, function, arguments, target)
        task.flags, task.timeout, task.checkpoint, task.size, task.behind, task.awaited = rest
        self._hub.route(task)
        return True

    def interrupt_task(self, asker: "Worker", key: int) -> None:
        if key in asker.line.tasks:
            self._hub.stop(asker.line.tasks[key])

    def waiting(self, asker: "Worker", key: int | None) -> None:
        self._hub.nesting.note_wait(asker.id, None if key is None else asker.line.tasks.get(key))

    def checkpoint(self, asker: "Worker", ticket: int, item: int, payload: Payload) -> None:
        if (task := asker.seat.flights.get(ticket)) is None:
            raise WorkersError("save_checkpoint was called after its call had ended.")
        task.strikes = 0
        task.saved(item, payload)

    # Code

    async def find_module(self, asker: "Worker", name: str) -> Any:
        return await self._hub.io.blocking(self._hub.code.find_module, name)

    def state(self, asker: "Worker", number: int) -> Payload | None:
        return description.payload_of(number)

    async def mapped_file(self, asker: "Worker", *window: Any) -> Payload:
        return Parcel([await self._hub.io.blocking(buffers.read_for_worker, *window)])

    def imports_failed(self, asker: "Worker", names: list[str]) -> None:
        from workers.shipping.sources import sources

        sources.note_failures(names)

    async def included(self, asker: "Worker", part: str) -> Any:
        assert asker.order.shipment is not None
        return getattr(await self._hub.io.blocking(asker.order.shipment.contents), part)

    async def installed_versions(self, asker: "Worker", names: list[str]) -> Any:
        from workers.shipping.versions import installed_versions

        return await self._hub.io.blocking(installed_versions, names)

    # Handles

    def release(self, asker: "Worker", key: int, received: int, sent: int) -> None:
        asker.holdings.release(key, received, sent)

    def share(self, asker: "Asker", payload: Payload) -> Shared:
        return Shared(self._hub, payload)

    def fetch(self, asker: "Asker", shared: Shared) -> Payload:
        self._note_user(asker, shared)
        return shared.payload

    async def locate(self, asker: "Asker", shared: Shared) -> tuple[bool, Any, Payload]:
        """Like `fetch`, but says whether the value is to be mapped, and from where if its host has a copy."""
        payload = self.fetch(asker, shared)
        if asker is None or not isinstance(payload, Parcel) or sum(map(len, payload.parts[1:])) < _MAPPED_FROM:
            return False, None, payload
        return True, *await shared.locate(asker)

    def note_copy(self, asker: "Worker", shared: Shared, location: Any) -> None:
        shared.note_copy(asker, location)

    def dropped(self, asker: None, ref: Ref) -> None:
        self._sweeper.dropped(ref)

    def keep(self, asker: "Asker") -> Kept:
        return Kept(self._hub)

    def make_kept(self, asker: "Asker", kept: Kept, target: Target, state: State | None, *call: Any) -> bool:
        """True if the asker should run the call itself."""
        kept.making = making = Making(kept, call[0], call[1], target)
        making.flags, making.timeout = call[2:]
        making.state = state or next((task.state for task in (asker.seat.flights.values() if asker else ())), NO_STATE)
        if asker is not None and self._hub.nesting.runs_inline(asker, target):
            kept.lend(asker)
            return True
        self._hub.route(making)
        return False

    def settle(self, asker: "Worker", kept: Kept, outcome: int, payload: Payload) -> None:
        kept.settle(outcome, payload)

    async def fetch_kept(self, asker: "Asker", kept: Kept, blocks_worker: bool, within: Task | None) -> Any:
        waiter = within if asker is None else asker.id if blocks_worker else None
        with self._hub.nesting.waiting(waiter, kept.making):
            return await kept.fetch(asker)

    def _note_user(self, asker: "Asker", cached: Cached) -> None:
        if asker is not None:
            cached.users.add(asker.id)

    # Channels

    def channel(self, asker: "Asker", capacity: int) -> Channel:
        return Channel(self._hub, capacity)

    async def put(self, asker: "Asker", channel: Channel, item: Payload, timeout: float | None) -> None:
        await channel.put(item, timeout)

    async def take(self, asker: "Asker", channel: Channel, timeout: float | None, remove: bool) -> Payload:
        return await channel.take(timeout, remove)

    def restore(self, asker: "Asker", channel: Channel, item: Payload) -> None:
        channel.restore(item)

    def close_channel(self, asker: "Asker", channel: Channel) -> None:
        channel.close()
