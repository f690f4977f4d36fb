"""Values that stay on their worker. The coordinator owns the call that makes one, so it learns how that ends.

Before a worker is given back for want of work, the values that it keeps move to the coordinator.
"""

import asyncio
import contextlib
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from workers.coordinator.core.locality import Located, Making
from workers.coordinator.core.membership import Membership
from workers.coordinator.core.placement import Placement
from workers.coordinator.core.waits import BorrowableCall
from workers.coordinator.core.workers import Worker
from workers.coordinator.loop import IoLoop
from workers.coordinator.peers import Peer
from workers.coordinator.values import KEPT, HeldValue
from workers.errors import WorkerLost
from workers.protocol import messages, requests
from workers.protocol.bundles import bundle
from workers.protocol.calls import Call, CallSpec, CallState, Fault
from workers.protocol.codec import unpack
from workers.protocol.parcel import Parcel, Payload
from workers.protocol.relaying import PickledError, pickled

_RECHECK = 0.25
"""Seconds between looks at a kept value's call, which can come back to its queue unannounced."""
_BLOCKER_STANDS = 1.0
"""Seconds before asking again what a held-back call waits for: enough for a deadlock to show twice."""


class KeepCall(BorrowableCall, Making):
    def __init__(self, kept: "Kept", spec: CallSpec) -> None:
        super().__init__(spec)
        self.made = self._kept = kept
        self.on_reads = kept.add_reads

    def starting(self, worker: int) -> bool:
        self._kept.note_home(worker)
        return True

    def finished(self, outcome: int, payload: Payload, seconds: float) -> None:
        self._kept.settle(outcome, payload)

    def failed(self, error: Exception, fault: Fault, item: int) -> None:
        if self.borrower is None:
            if fault.hides_reads and self.spec.flags & messages.TRACED:
                self.has_read(None)
            self.finished(messages.FAILED, pickled(error), 0)


class Kept(HeldValue, Located):
    call: KeepCall | None = None
    """The call that makes the value, until it has ended."""
    caller: object = None
    """The caller of that call. In a named cluster, this says which script has a value that is kept at id 1."""
    moved: Payload | None = None
    """The value's pickle, once the value has left its worker."""
    _failure: tuple[Any, ...] | None = None
    _reads: Sequence[Any] | None = ()

    def __init__(
        self,
        client: object,
        forget: Callable[[int, set[int]], object],
        maker: Peer | None,
        on_made: Callable[["Kept"], None],
        key: int = 0,
    ) -> None:
        super().__init__(client, forget, key)
        self._on_made = on_made
        self._maker = maker
        """The client that asked for the value, until it has sent the call, which may first wait there for futures."""

    @property
    def payloads(self) -> Iterable[Payload]:
        return [self._failure[1]] if self._failure else [] if self.moved is None else [self.moved]

    @property
    def contents(self) -> Parcel | None:
        """The value, or the error of its call, as a bundle to store. None unless the coordinator has either."""
        failure = self._failure and (self._failure[0], *self._failure[2:])
        return bundle((KEPT, failure), self.payloads) if self.payloads else None

    def restore(self, failure: tuple[Any, ...] | None, payload: Payload) -> None:
        """Take the value or the error from stored `contents`."""
        self.size = 0
        if failure is None:
            self.moved = payload
        else:
            self._failure = failure[0], payload, *failure[1:]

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

    def add_reads(self, reads: Sequence[Any] | None) -> Sequence[Any] | None:
        """Add to what the value's call has read. This stays with the value, as any item may get its handle later."""
        self._reads = None if reads is None or self._reads is None else (*self._reads, *reads)
        return self._reads

    def note_home(self, worker_id: int) -> None:
        self.home = worker_id
        self.users.add(worker_id)

    def lend(self, placement: Placement, worker_id: int) -> CallSpec:
        """Take the call out of its queue, for this worker to run inline."""
        assert self.call is not None
        self.call.borrower = worker_id
        placement.withdraw(self.call)
        self.note_home(worker_id)
        return self.call.spec

    def settle(self, outcome: int, payload: Payload) -> None:
        if self.call is not None or self._maker is not None:
            self.size = unpack(payload) if outcome == messages.VALUE and isinstance(payload, bytes) else 0
            if outcome not in (messages.PLAIN, messages.VALUE):
                self._failure = outcome, payload, self.home, self.call and self.call.spec.timeout
            else:
                self._on_made(self)
            self.caller = self.call and self.call.caller
            self.call = self._maker = None
            self._changes.announce()

    def runner_gone(self, peer: Peer) -> None:
        if self.call is not None and self.call.borrower == peer.id:
            error = WorkerLost(f"{peer.worker} lost its runner while that ran the call of remote_keep inline.")
            self.settle(messages.FAILED, pickled(error))

    async def fetch(self, placement: Placement, asker: Peer) -> tuple[str, Any]:
        """Wait until the value is made, and say how the asker gets it.

        Gives ("elsewhere", None), ("yours", None), ("moved", payload), ("failed", details) or ("run", spec).
        """
        while (call := self.call) is not None:
            # The call may be queued behind the very worker that waits for it.
            queue = asker.worker and asker.worker.queue
            may_run = queue and queue.closed is None and queue.serves(call.spec.target) and call.spec.needs is None
            if may_run and call.state is CallState.QUEUED:
                return "run", self.lend(placement, asker.id)
            await self._changes.until(lambda: self.call is None, _RECHECK)
        if self._failure is not None:
            return "failed", self._failure
        if self.moved is not None:
            return "moved", self.moved
        is_other_script = asker.as_caller is not None and asker.as_caller is not self.caller
        return "yours" if self.home == asker.id and not is_other_script else "elsewhere", None

    def holder(self, membership: Membership, peer_of: Callable[[int], Peer | None]) -> Peer:
        if (home := peer_of(self.home)) is None or home.is_gone:
            fate = membership.record_of(self.home).fate
            raise WorkerLost(f"The value was kept on worker {self.home}, which is gone. {fate}".rstrip())
        return home


class _Retrieval:
    """One attempt to get a kept value's pickle from its worker."""

    def __init__(self, worker: Worker, answer: asyncio.Future[Payload]) -> None:
        self._queue, self.answer = worker.queue, answer
        self._ticket = None if worker.queue.sent else worker.queue.last_ticket

    @property
    def is_current(self) -> bool:
        """Whether the worker has run no call since, which could have changed the value."""
        return self._ticket == self._queue.last_ticket

    @property
    def has_failed(self) -> bool:
        return self.answer.done() and self.answer.exception() is not None


class Mover:
    """Brings kept values from their workers to the coordinator."""

    def __init__(self, io: IoLoop, peer_of: Callable[[int], Peer | None], driver: Peer) -> None:
        self._io, self._peer_of, self._driver = io, peer_of, driver
        self._held: dict[int, weakref.WeakKeyDictionary[Kept, _Retrieval | None]] = {}
        """The live values that each worker's present runner keeps, each with its last copy."""
        self._leaving: set[int] = set()
        self._explained: set[int] = set()

    def note_made(self, kept: Kept) -> None:
        if (home := self._peer_of(kept.home)) is not None and home.worker is not None:
            self._held.setdefault(kept.home, weakref.WeakKeyDictionary())[kept] = None

    def runner_went(self, worker: int) -> None:
        self._held.pop(worker, None)
        self._explained.discard(worker)

    async def move(self, values: Iterable[Kept]) -> None:
        """Move these values off workers that are about to end. One that cannot be pickled stays where it is."""
        copies = {kept: self._copy(kept, afresh=True) for kept in values if kept in self._held.get(kept.home, ())}
        for kept, copy in copies.items():
            with contextlib.suppress(WorkerLost, PickledError):
                kept.moved = await asyncio.shield(copy.answer)
                self._held.get(kept.home, weakref.WeakKeyDictionary()).pop(kept, None)

    def _copy(self, kept: Kept, *, afresh: bool) -> _Retrieval:
        """An attempt to copy the value here. With `afresh`, an earlier one counts only if it is current."""
        held, home = self._held[kept.home], self._peer_of(kept.home)
        assert home is not None and home.worker is not None
        if (copy := held[kept]) is None or (afresh and not copy.is_current):
            held[kept] = copy = _Retrieval(home.worker, home.ask(requests.Give(kept.key)))
            copy.answer.add_done_callback(asyncio.Future.exception)  # so that asyncio does not log it as overlooked
        return copy

    def choose_spare(self, workers: list[Worker], count: int) -> list[Worker]:
        """Up to `count` workers that can go without losing a value. Those still being copied from come next time."""
        chosen = []
        for worker in sorted(workers, key=lambda one: (bool(one.queue.sent), bool(self._held.get(one.id)))):
            if count <= 0:
                break
            calls = worker.queue.sent.values()
            copies = [self._copy(kept, afresh=not calls) for kept in list(self._held.get(worker.id, ()))]
            if any(copy.has_failed for copy in copies):
                self._explain(worker)
                continue
            count -= 1
            if all(copy.answer.done() for copy in copies) and not any(isinstance(call, Making) for call in calls):
                chosen.append(worker)
        return chosen

    def _explain(self, worker: Worker) -> None:
        if worker.id not in self._explained:
            self._explained.add(worker.id)
            text = f"adapt keeps worker {worker.id} while you have a handle to a value there that cannot be pickled."
            self._driver.tell(requests.Notice(text))

    def before_leaving(self, worker: Worker, leave: Callable[[], None]) -> None:
        async def move_and_leave() -> None:
            await self.move(list(self._held.get(worker.id, ())))
            self._leaving.remove(worker.id)
            leave()

        if worker.id in self._leaving:
            return
        if self._held.get(worker.id):
            self._leaving.add(worker.id)
            self._io.spawn(move_and_leave())
        else:
            leave()
