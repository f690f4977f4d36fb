"""A handle that is a global of the user's script reaches workers as their global too, and would stay there for ever.

So once the driver has dropped a handle, each worker that still holds it when it has nothing to do is asked to look.
"""

import weakref
from typing import TYPE_CHECKING

from workers.api.holders import drop_globals
from workers.client.base import Task
from workers.protocol.calls import Fault
from workers.protocol.parcel import Payload, Ref
from workers.serialize import pickling

if TYPE_CHECKING:
    from workers.client.local import Hub

_INTERVAL = 0.25


class _Sweep(Task):
    """Nobody waits for it, and a runner that dies instead holds nothing either."""

    def finished(self, outcome: int, payload: Payload, seconds: float) -> None:
        pass

    def failed(self, error: Exception, fault: Fault, item: int) -> None:
        pass


class Sweeper:
    def __init__(self, hub: "Hub") -> None:
        self._hub = hub
        self._asked: weakref.WeakKeyDictionary[Ref, set[int]] = weakref.WeakKeyDictionary()
        """For each dropped object that is still alive, the workers that have looked."""
        self._due = False

    def dropped(self, ref: Ref) -> None:
        self._asked[ref] = set()
        self._schedule()

    def _schedule(self) -> None:
        if not self._due:
            self._due = True
            self._hub.io.loop.call_later(_INTERVAL, self._sweep)

    def _sweep(self) -> None:
        self._due = False
        workers = self._hub.workers.values()
        idle = [worker for worker in workers if not worker.busy]
        for worker in idle:
            held = [ref for ref in worker.holdings if worker.id not in self._asked.get(ref, {worker.id})]
            for ref in held:
                self._asked[ref].add(worker.id)
            if held:
                arguments = pickling.dumps((([ref.key for ref in held],), {}))
                self._hub.dispatcher.submit(_Sweep(pickling.dumps(drop_globals), arguments, worker.id))
        if self._asked and (len(idle) < len(workers) or self._hub.dispatcher.queues):
            self._schedule()
        else:
            self._asked.clear()
