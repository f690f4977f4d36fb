"""Values that stay on their worker. The coordinator owns the call that makes one, so it learns how that ends."""

import contextlib
from collections.abc import Callable
from typing import Any

from workers.coordinator.core.cluster import ClusterCore
from workers.coordinator.core.locality import Located, Making
from workers.coordinator.core.waits import BorrowableCall
from workers.coordinator.peers import Peer
from workers.coordinator.values import Value
from workers.errors import WorkerLost
from workers.protocol import messages, requests
from workers.protocol.calls import Call, CallSpec, CallState, Fault
from workers.protocol.codec import unpack
from workers.protocol.parcel import Payload
from workers.protocol.relaying import pickled

_RECHECK = 0.25
"""A call can come back to its queue at any time, unannounced."""
_BLOCKER_STANDS = 1.0
"""Long enough for a deadlock to show twice."""


class KeepCall(BorrowableCall, Making):
    def __init__(self, kept: "Kept", spec: CallSpec) -> None:
        super().__init__(spec)
        self.made = self._kept = kept

    def starting(self, worker: int) -> bool:
        self._kept.note_home(worker)
        return True

    def finished(self, outcome: int, payload: Payload, seconds: float) -> None:
        self._kept.settle(outcome, payload)

    def failed(self, error: Exception, fault: Fault, item: int) -> None:
        if self.borrower is None:
            self.finished(messages.FAILED, pickled(error), 0)


class Kept(Value, Located):
    call: KeepCall | None = None
    """Until it has ended."""
    _failure: tuple[Any, ...] | None = None

    def __init__(self, client: object, forget: Callable[[int, set[int]], object], maker: Peer) -> None:
        super().__init__(client, forget)
        self._maker: Peer | None = maker
        """Until it has sent the call, which may first wait there for futures."""

    @property
    def is_held_back(self) -> bool:
        if self._maker is not None and self._maker.is_gone:
            error = WorkerLost("The process that called remote_keep ended while that call waited for its futures.")
            self.settle(messages.FAILED, pickled(error))
        return self._maker is not None

    async def blocker(self) -> Call | None:
        """A call that must end before this one can be sent."""
        with contextlib.suppress(WorkerLost):
            if (maker := self._maker) is not None:
                return maker.call(await maker.ask(requests.BlockerOf(self.key)))
        return None

    async def wait_for_call(self) -> None:
        await self._changes.until(lambda: self._maker is None, _BLOCKER_STANDS)

    def make(self, spec: CallSpec) -> KeepCall:
        self.call, self._maker = KeepCall(self, spec), None
        self._changes.announce()
        return self.call

    def note_home(self, worker_id: int) -> None:
        self.home = worker_id
        self.users.add(worker_id)

    def lend(self, core: ClusterCore, worker_id: int) -> CallSpec:
        """Take the call out of its queue, for this worker to run inline."""
        assert self.call is not None
        self.call.borrower = worker_id
        core.placement.withdraw(self.call)
        self.note_home(worker_id)
        return self.call.spec

    def settle(self, outcome: int, payload: Payload) -> None:
        if self.call is not None or self._maker is not None:
            self.size = unpack(payload) if outcome == messages.VALUE and isinstance(payload, bytes) else 0
            if outcome not in (messages.PLAIN, messages.VALUE):
                self._failure = outcome, payload, self.home, self.call and self.call.spec.timeout
            self.call = self._maker = None
            self._changes.announce()

    def runner_gone(self, peer: Peer) -> None:
        if self.call is not None and self.call.borrower == peer.id:
            error = WorkerLost(f"{peer.worker} lost its runner while that ran the call of remote_keep inline.")
            self.settle(messages.FAILED, pickled(error))

    async def fetch(self, core: ClusterCore, asker: Peer) -> tuple[str, Any]:
        """Gives ("elsewhere", None), ("yours", None), ("failed", outcome and so on) or ("run", spec)."""
        while (call := self.call) is not None:
            # The call may be queued behind the very worker that waits for it.
            queue = asker.worker and asker.worker.queue
            if queue and call.state is CallState.QUEUED and queue.closed is None and queue.serves(call.spec.target):
                return "run", self.lend(core, asker.id)
            await self._changes.until(lambda: self.call is None, _RECHECK)
        if self._failure is not None:
            return "failed", self._failure
        return "yours" if self.home == asker.id else "elsewhere", None

    def holder(self, core: ClusterCore, peer_of: Callable[[int], Peer | None]) -> Peer:
        if (home := peer_of(self.home)) is None or home.is_gone:
            fate = core.record_of(self.home).fate
            raise WorkerLost(f"The value was kept on worker {self.home}, which is gone. {fate}".rstrip())
        return home
