"""Values that stay on their worker. The driver owns the call that makes one, so it always learns how that ended."""

from typing import TYPE_CHECKING, Any

from workers.client.base import DRIVER_ID, Target, Task
from workers.coordinator.loop import Changes
from workers.coordinator.values import Cached
from workers.errors import WorkerLost
from workers.protocol import messages
from workers.protocol.calls import Fault
from workers.protocol.parcel import Payload
from workers.serialize import pickling

if TYPE_CHECKING:
    from workers.client.local import Hub
    from workers.coordinator.core.membership import Worker

_RECHECK = 0.25
"""A call can come back to its queue at any time, unannounced."""


class Making(Task):
    def __init__(self, kept: "Kept", function: Payload, arguments: Payload, target: Target) -> None:
        super().__init__(function, arguments, target)
        self._kept = kept
        self.borrower: int | None = None
        """The worker that runs it inline, outside the dispatcher's sight."""

    def starting(self, worker: int) -> bool:
        self._kept.note_home(worker)
        return True

    def finished(self, outcome: int, payload: Payload, seconds: float) -> None:
        self._kept.hub.io.soon(self._kept.settle, outcome, payload)  # in the driver, it runs on a thread of its own

    def failed(self, error: Exception, fault: Fault, item: int) -> None:
        if self.borrower is None:
            self.finished(messages.FAILED, pickling.dumps(error), 0)


class Kept(Cached):
    def __init__(self, hub: "Hub") -> None:
        super().__init__(hub)
        self.hub = hub
        self.making: Making | None = None
        self._home = 0
        self._failure: tuple[Any, ...] | None = None
        self._changes = Changes()

    def note_home(self, worker_id: int) -> None:
        self._home = worker_id
        self.users.add(worker_id)

    def lend(self, worker: "Worker") -> tuple[Any, ...]:
        """Take the call out of its queue, for this worker to run inline."""
        call = self.making
        assert call is not None
        call.borrower = worker.id
        self.hub.dispatcher.withdraw(call)
        self.note_home(worker.id)
        return call.function, call.arguments, call.flags, call.timeout, call.checkpoint

    def settle(self, outcome: int, payload: Payload) -> None:
        if self.making is not None:
            if outcome not in (messages.PLAIN, messages.VALUE):
                self._failure = outcome, payload, self._home, self.making.timeout
            self.making = None
            self._changes.announce()

    def runner_gone(self, worker: "Worker") -> None:
        if self.making is not None and self.making.borrower == worker.id:
            error = WorkerLost(f"{worker} lost its runner while that ran the call of remote_keep inline.")
            self.settle(messages.FAILED, pickling.dumps(error))

    async def fetch(self, asker: "Worker | None") -> tuple[str, Any]:
        """Gives ("value", payload), ("yours", None), ("failed", outcome and so on) or ("run", call)."""
        while (call := self.making) is not None:
            # The call may be queued behind the very worker that waits for it.
            if asker is not None and call.seat is None and call.borrower is None and _may_run(asker, call):
                return "run", self.lend(asker)
            await self._changes.until(lambda: self.making is None, _RECHECK)
        if self._failure is not None:
            return "failed", self._failure
        if self._home == (DRIVER_ID if asker is None else asker.id):
            return "yours", None
        if self._home == DRIVER_ID:
            return "value", await self.hub.io.blocking(pickling.dumps, self.hub.values[self.key])
        worker = self.hub.workers.get(self._home)
        if worker is None or worker.link_closed:
            fate = self.hub.record_of(self._home).fate
            raise WorkerLost(f"The value was kept on worker {self._home}, which is gone. {fate}".rstrip())
        found, payload = await worker.line.ask("give", self.key)
        if not found:
            raise pickling.loads(payload)
        return "value", payload


def _may_run(worker: "Worker", call: Task) -> bool:
    return worker.seat.closed is None and worker.seat.serves(call.target) and call in worker.hub.nesting.queue_of(call)
