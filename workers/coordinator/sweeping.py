"""A handle that is a global of the user's script reaches workers as their global too, and would stay there for ever.

So once the driver has dropped a handle, each worker that still holds it when it has nothing to do is asked to look.
"""

import pickle
import weakref
from collections.abc import Mapping

from workers.coordinator.core.cluster import ClusterCore
from workers.coordinator.links import WorkerLink
from workers.coordinator.loop import IoLoop
from workers.protocol import messages
from workers.protocol.calls import Call, CallSpec, Fault
from workers.protocol.parcel import Payload, Ref, function_named

_DROP_GLOBALS = function_named("workers.api.holders", "drop_globals")
_INTERVAL = 0.25


class _Sweep(Call):
    """Nobody waits for it, and a runner that dies instead holds nothing either."""

    def finished(self, outcome: int, payload: Payload, seconds: float) -> None:
        pass

    def failed(self, error: Exception, fault: Fault, item: int) -> None:
        pass


class Sweeper:
    def __init__(self, io: IoLoop, core: ClusterCore, links: Mapping[int, WorkerLink]) -> None:
        self._io, self._core, self._links = io, core, links
        self._asked: weakref.WeakKeyDictionary[Ref, set[int]] = weakref.WeakKeyDictionary()
        """For each dropped object that is still alive, the workers that have looked."""
        self._due = False

    def dropped(self, ref: Ref) -> None:
        self._asked[ref] = set()
        self._schedule()

    def _schedule(self) -> None:
        if not self._due:
            self._due = True
            self._io.loop.call_later(_INTERVAL, self._sweep)

    def _sweep(self) -> None:
        self._due = False
        idle = [self._links[worker] for worker in self._core.placement.idle]
        for link in idle:
            worker = link.worker.id
            held = [ref for ref in link.references if worker not in self._asked.get(ref, {worker})]
            for ref in held:
                self._asked[ref].add(worker)
            if held:
                arguments = pickle.dumps((([ref.key for ref in held],), {}))
                self._core.placement.submit(_Sweep(CallSpec(_DROP_GLOBALS, arguments, messages.CHORE, worker)))
        if self._asked and (len(idle) < len(self._links) or self._core.placement.pools):
            self._schedule()
        else:
            self._asked.clear()
