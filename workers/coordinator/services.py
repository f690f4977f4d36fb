"""What clients may ask of the coordinator about calls, handles and channels. Runs on the loop."""

import asyncio
import contextlib
import functools
import pickle
import weakref
from collections.abc import Callable, Mapping
from typing import Any, cast

from workers.coordinator.channels import Channel
from workers.coordinator.core.deadlines import Deadlines
from workers.coordinator.core.gang_run import Rank
from workers.coordinator.core.membership import Membership
from workers.coordinator.core.nesting import Nesting
from workers.coordinator.core.placement import Placement
from workers.coordinator.core.queues import WorkerQueue
from workers.coordinator.core.waits import ForCalls, ForChannel, Waits
from workers.coordinator.core.workers import Worker
from workers.coordinator.files import FileExchange, HeldFiles
from workers.coordinator.keeping import Kept, Mover
from workers.coordinator.links import WorkerLink
from workers.coordinator.loop import IoLoop
from workers.coordinator.peers import Owners, Peer
from workers.coordinator.stuck_calls import Deadlocks, ProgressCheck
from workers.coordinator.transfers import Broker
from workers.coordinator.values import CHANNEL, CallOrigin, HeldValue, Shared
from workers.errors import WorkerLost, WorkersError
from workers.protocol import messages, relaying
from workers.protocol import requests as r
from workers.protocol.bundles import unbundle
from workers.protocol.calls import DRIVER_ID, Call, CallSpec, CallState, Fault
from workers.protocol.needs import Need
from workers.protocol.parcel import Parcel, Payload, Ref, function_named
from workers.protocol.relaying import PickledError, RelayedCall
from workers.protocol.transfers import TransferEnding, pieces

# A handle that is a global of the user's script reaches workers as their global too, and would stay there for ever.
# So once the driver has dropped a handle, each worker that still holds it when it has nothing to do is asked to look.

_DROP_GLOBALS = function_named("workers.client.holders", "drop_globals")
_INTERVAL = 0.25


class _Sweep(Call):
    """A call that drops a runner's unused handles. Nobody waits for it, and a runner that dies holds nothing either."""

    def finished(self, outcome: int, payload: Payload, seconds: float) -> None:
        pass

    def failed(self, error: Exception, fault: Fault, item: int) -> None:
        pass


class Sweeper:
    def __init__(self, io: IoLoop, placement: Placement, links: Mapping[int, WorkerLink]) -> None:
        self._io, self._placement, self._links = io, placement, links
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
        idle = [self._links[worker] for worker in self._placement.idle]
        for link in idle:
            worker = link.worker.id
            held = [ref for ref in link.references if worker not in self._asked.get(ref, {worker})]
            for ref in held:
                self._asked[ref].add(worker)
            if held:
                arguments = pickle.dumps((([ref.key for ref in held],), {}))
                self._placement.submit(_Sweep(CallSpec(_DROP_GLOBALS, arguments, messages.CHORE, worker)))
        if self._asked and (len(idle) < len(self._links) or self._placement.pools):
            self._schedule()
        else:
            self._asked.clear()


# The requests

_LOST_WITH_A_COORDINATOR = "This handle or channel was lost with an earlier coordinator of the cluster."


class Services:
    def __init__(
        self,
        io: IoLoop,
        placement: Placement,
        membership: Membership,
        nesting: Nesting,
        deadlines: Deadlines,
        waits: Waits,
        links: Mapping[int, WorkerLink],
        driver: Peer,
        mover: Mover,
        peer_of: Callable[[int], Peer | None],
    ) -> None:
        self._placement, self._membership, self._nesting, self._deadlines = placement, membership, nesting, deadlines
        self._io, self._links, self._driver, self._mover, self._peer_of = io, links, driver, mover, peer_of
        self._deadlocks, self._sweeper = Deadlocks(io, placement, waits, links, driver), Sweeper(io, placement, links)
        self.progress = ProgressCheck(placement, waits, links, driver, self._deadlocks)
        self._broker = Broker(io, self._is_remote)
        self.files = FileExchange(links, driver)
        self.with_driver: dict[int, Call] = {}
        """The calls that the driver is running, by key."""

    def answer(self, peer: Peer, request: r.Request) -> Any:
        """The answer, or something to await for it."""
        match request:
            case r.Submit(key, spec):
                return self._submit(peer, key, spec)
            case r.MarkOrigin():
                return self._origin(peer)
            case r.Waiting(keys, needs_all, within):
                calls = [call for call in map(peer.call, keys) if call is not None]
                if (waiter := peer.id if peer.worker else self.with_driver.get(within or 0)) is not None:
                    self._deadlocks.note(
                        waiter, ForCalls(calls, needs_all) if calls and (needs_all or len(calls) == len(keys)) else None
                    )
            case r.CanProgress(own, group, script_only_waits):
                return self.progress.of_background(
                    peer, own, group, self.with_driver.values() if script_only_waits else ()
                )
            case r.CountBackground(change):
                peer.background_calls += change
            case r.RanInline(key) if peer.worker:
                peer.worker.queue.inline.pop(key, None)
            case r.Interrupt(key) if (call := peer.call(key)) is not None:
                self._membership.interrupt(call)
            case r.Withdraw(key):
                if queued := (call := peer.call(key)) is not None and call.state is CallState.QUEUED:
                    del peer.calls[key]
                    self._placement.withdraw(call)
                return queued
            case r.SaveCheckpoint(item, payload):
                if (call := peer.asking_call) is None or peer.has_outlived_its_call:
                    raise WorkersError("save_checkpoint was called after its call had ended.")
                if call.attempts is not None:
                    call.attempts.made_progress()
                self._deadlines.note_checkpoint(call)
                call.saved(item, payload)
            case r.TellReads(reads) if (call := peer.asking_call) and not peer.has_outlived_its_call:
                call.has_read(reads)
            case r.Holdings() if peer.worker and (call := peer.asking_call):
                held = peer.worker.queue.holds or [peer.worker.queue]  # a successor does not know the others
                return call.spec.needs or Need(), [(one.id, one.share) for one in held]
            case r.RunBeside(worker) if peer.worker:
                return self._run_beside(peer.worker.queue, worker, request)
            case r.IncludedPart(part) if peer.worker:
                return self._driver.ask(r.IncludedPart(part, peer.worker.order.group))
            case _ if type(request) in r.FOR_THE_DRIVER:
                return self._driver.ask_for(peer, request)
            case _ if type(request) in r.CALL_EVENTS:
                relaying.deliver(cast(r.CallEvent, request), self.with_driver, PickledError)
            case _:
                return self._about_values(peer, request)
        return None

    def route(self, *calls: Call) -> None:
        for_workers = []
        for call in calls:
            if call.spec.target == DRIVER_ID or (call.spec.target is None and not self._membership.has_had_workers):
                self.with_driver[id(call)] = call
                self._driver.tell(r.RunCall(id(call), call.spec, call.caller))
            else:
                for_workers.append(call)
        self._placement.submit(*for_workers)

    def hand_to(self, owners: Owners, call: Call) -> None:
        """Give a call that is to outlive its script to these owners, with the calls that it has made so far."""
        call.caller, queues = owners, [] if call.sent_to is None else [call.sent_to]
        if call.spec.flags & messages.GANG:
            everyone = self._placement.workers.values()
            queues = [one for one in everyone if isinstance(one.running, Rank) and one.running.run.call is call]
        for queue in queues:
            link = self._links.get(queue.id)
            if link and (outer := link.peer.asking_call) and (outer is call or call.sent_to is None):
                outer.caller = owners
                for origin in link.references:
                    if isinstance(origin, CallOrigin) and origin.ticket == outer.ticket:
                        origin.caller = owners
                for inner in link.peer.calls.values():
                    if inner.caller is not owners:
                        self.hand_to(owners, inner)

    def share(self, payload: Payload) -> Shared:
        return Shared(self._driver.client, self._forget, payload)

    def revive(self, key: int, stored: Parcel) -> HeldValue:
        """Rebuild a value that an earlier coordinator stored."""
        client, (head, payloads) = self._driver.client, unbundle(stored)
        if head is None:
            return Shared(client, self._forget, payloads[0], key)
        if head[0] == CHANNEL:
            return Channel(client, head[1], head[2], payloads, key)
        (kept := Kept(client, self._forget, None, self._mover.note_made, key)).restore(head[1], payloads[0])
        return kept

    def runner_went(self, link: WorkerLink) -> None:
        self._deadlocks.note(link.worker.id, None)
        self._broker.runner_went(link.peer)
        self._mover.runner_went(link.worker.id)
        for call in list(link.peer.calls.values()):
            if call.spec.awaited:  # nobody else wants its result
                self._membership.interrupt(call)
        for ref in link.references:
            if isinstance(ref, Kept):
                ref.runner_gone(link.peer)

    def _run_beside(self, first: WorkerQueue, worker: int, request: r.RunBeside) -> Any:
        if (link := self._links.get(worker)) is None or link.worker.queue not in first.holds:
            raise WorkerLost(f"Worker {worker}, which this call held, has gone.")
        link.worker.queue.on_release = functools.partial(link.peer.tell, r.EndBeside())
        return link.peer.ask(request)

    def _origin(self, peer: Peer) -> CallOrigin:
        origin = CallOrigin(self._driver.client, self._forget)
        if (outer := peer.asking_call) is not None:
            origin.ticket, origin.state, origin.caller = outer.ticket, outer.spec.state, outer.caller
            self._driver.tell(r.HoldState(origin.key, origin.state))
        return origin

    def _submit(self, peer: Peer, key: int, spec: CallSpec) -> int:
        if peer.worker is None or not self._runs_inline(peer, peer.worker, spec):
            return self._queue(peer, key, spec, r.QUEUED)
        if spec.flags & messages.BATCH:
            batch = RelayedCall(key, spec, peer.tell)
            admitted = self._nesting.admit(peer.worker.queue, peer.asking_call, key, batch)
            return r.RUN_INLINE if admitted else r.QUEUED
        if (origin := _origin_of(spec)) is not None and (origin.ticket != peer.ticket or peer.has_outlived_its_call):
            return self._queue(peer, key, spec, r.QUEUED)  # there is no caller left to run it inside
        # Its caller may be the one who is to empty or fill that channel.
        if not spec.awaited and any(isinstance(ref, Channel) for ref in spec.refs):
            return r.RUN_ON_THREAD
        # One that was held back is sent by a helper thread, which must not run it beside the worker's own call.
        return r.RUN_INLINE if origin is None else self._queue(peer, key, spec, r.OFFERED)

    def _queue(self, peer: Peer, key: int, spec: CallSpec, answer: int) -> int:
        peer.calls[key] = call = RelayedCall(key, spec, functools.partial(_report, peer))
        self.route(_within(peer, call))
        return answer

    def _runs_inline(self, peer: Peer, worker: Worker, spec: CallSpec) -> bool:
        waiting = [number for number, link in self._links.items() if link.peer.calls] if spec.alone else ()
        return self._nesting.runs_inline(worker.queue, spec, peer.calls.values(), waiting)

    def _about_values(self, peer: Peer, request: r.Request) -> Any:
        match request:
            case r.Release(key, received, sent):
                peer.references.release(key, received, sent)
            case r.Dropped(ref):
                self._sweeper.dropped(ref)
            case r.Share(payload):
                return self.share(payload)
            case r.Fetch(Shared() as shared):
                shared.users.add(peer.id)
                return shared.payload
            case r.Locate(Shared() as shared):
                shared.users.add(peer.id)
                return shared.locate(peer, self._broker.is_remote(peer))
            case r.NoteCopy(Shared() as shared, location, is_whole):
                shared.note_copy(peer, location)
                self._broker.note_copy(shared, peer, is_whole)
            case r.NoteCopy(HeldFiles() as files, _, is_whole):
                self._broker.note_copy(files, peer, is_whole)
            case r.NextSource(Shared() | HeldFiles() as value):
                return self._broker.next_source(value, peer)
            case r.FetchPiece(HeldFiles() as files, start, end):
                return files.read(peer, start, end)
            case r.OpenFiles(id, holder):
                return self.files.open(id, holder)
            case r.Deliver():
                return self.files.deliver(peer, request)
            case r.FetchPiece(Shared(payload=Parcel() as parcel), start, end):
                return Parcel(pieces(parcel.parts, start, end))
            case r.TransferEnded(ticket, ending):
                self._broker.end(ticket, TransferEnding(ending))
            case r.Fetch(Kept() as kept):
                return self._pickle_of(kept)
            case r.Keep():
                return Kept(self._driver.client, self._forget, peer, self._mover.note_made)
            case r.MakeKept(Kept() as kept, spec):
                call = kept.make(spec)
                inline = peer.worker is not None and not _origin_of(spec) and self._runs_inline(peer, peer.worker, spec)
                kept.lend(self._placement, peer.id) if inline else self.route(_within(peer, call))
                return inline
            case r.SettleKept(Kept() as kept, outcome, payload):
                kept.settle(outcome, payload)
            case r.ReadsOfKept(Kept() as kept, reads):
                return kept.add_reads(reads)
            case r.FetchKept(Kept() as kept, on_main_thread, within):
                return self._fetch_kept(peer, kept, on_main_thread, within)
            case r.OpenChannel(capacity):
                return Channel(self._driver.client, capacity)
            case r.OfferChannelLine() if not self._is_remote(peer):
                return self._links[peer.id].offer_channel_line()
            case r.AcceptChannelLine():
                return self._links[peer.id].accept_channel_line()
            case r.Restore(Channel() as channel, item):
                channel.restore(item)
            case r.CloseChannel(Channel() as channel):
                channel.close()
            case _ if request and type(request[0]) is Ref:
                raise WorkerLost(_LOST_WITH_A_COORDINATOR)
        return None

    async def _fetch_kept(self, peer: Peer, kept: Kept, on_main_thread: bool, within: int | None) -> Any:
        waiter = self.with_driver.get(within or 0) if peer.worker is None else peer.id if on_main_thread else None
        if kept.call is not None and isinstance(kept.call.caller, Owners):
            kept.call.caller.add(peer, made_it=False)
        while kept.is_held_back:
            blocker = await kept.blocker() if waiter is not None else None
            with self._deadlocks.waiting(waiter, ForCalls([blocker], True) if blocker else None):
                await kept.wait_for_call()
        with self._deadlocks.waiting(waiter, ForCalls([kept.call], True) if kept.call else None):
            answer = await kept.fetch(self._placement, peer)
        if answer[0] != "elsewhere":
            return answer
        try:
            return await self._broker.kept(kept.key, peer, kept.holder(self._membership, self._peer_of))
        except WorkerLost:
            if kept.moved is None:
                raise
        return "moved", kept.moved

    async def _pickle_of(self, kept: Kept) -> Payload:
        try:
            return cast(Payload, await kept.holder(self._membership, self._peer_of).ask(r.Give(kept.key)))
        except WorkerLost:
            if kept.moved is None:
                raise
        return kept.moved

    def _is_remote(self, peer: Peer) -> bool:
        return self._membership.is_remote(peer.worker)

    def use_channel(self, peer: Peer, request: r.Put | r.Take) -> asyncio.Future[Any]:
        if not isinstance(channel := request.ref, Channel):
            raise WorkerLost(_LOST_WITH_A_COORDINATOR)
        work: asyncio.Future[Any]
        if isinstance(request, r.Put):
            work = channel.put(request.item, request.timeout)
        else:
            work = channel.take(request.timeout, request.remove)
        if work.done() or request.timeout is not None:
            return work
        waiter = peer.id if peer.worker else self.with_driver.get(request.within or 0)
        running = peer.asking_call
        blocks = request.on_main_thread and running and not running.spec.timeout
        users = functools.partial(self._deadlocks.users_of, channel)
        wait = ForChannel(channel.key, users, lambda error: None if work.done() else work.set_exception(error))
        noted = contextlib.ExitStack()
        noted.enter_context(self._deadlocks.waiting(waiter if blocks else None, wait))
        noted.enter_context(self.progress.waiting_for(channel, waiter))
        work.add_done_callback(lambda _: noted.close())
        return work

    def _forget(self, key: int, users: set[int]) -> None:
        def tell_them() -> None:
            for peer in filter(None, map(self._peer_of, {DRIVER_ID, *users})):
                peer.tell(r.Forget(key))

        self._io.soon(tell_them)


def _report(peer: Peer, event: r.CallEvent) -> None:
    # One that was withdrawn is no longer among its calls, and it needs no word of that.
    if (peer.calls.pop(event.key, None) if relaying.is_last(event) else peer.calls.get(event.key)) is not None:
        peer.tell(event)


def _origin_of(spec: CallSpec) -> CallOrigin | None:
    """The call's origin, or None. Only a call that a worker has held back has one."""
    refs = spec.arguments.refs if isinstance(spec.arguments, Parcel) else ()
    return last if refs and isinstance(last := refs[-1], CallOrigin) else None


def _within(peer: Peer, call: Call) -> Call:
    """Give a worker's call the state and caller of the call in which it is made, to show their output together."""
    call.caller = peer.as_caller
    if (origin := _origin_of(call.spec)) is not None:
        call.caller, call.spec = origin.caller, call.spec._replace(state=origin.state)
    elif (outer := peer.asking_call) is not None:
        call.caller, call.spec = outer.caller, call.spec._replace(state=outer.spec.state)
    return call
