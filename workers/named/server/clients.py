"""A named cluster's clients, none or many, as the one driver that a coordinator expects."""

import asyncio
import contextlib
import sys
import time
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, cast

from workers.coordinator.core.allocations import Order
from workers.coordinator.core.groups import Group
from workers.coordinator.core.membership import Membership
from workers.coordinator.keeping import Kept
from workers.coordinator.loop import Changes
from workers.coordinator.peers import LinkedPeer, Owners, Peer, Serve
from workers.coordinator.values import HeldValue
from workers.errors import LaunchError, WorkerLost
from workers.named.coordinator import NamedCoordinator
from workers.named.server import deposits
from workers.net.link import Link
from workers.observe.tail import Overflow
from workers.protocol import requests as r
from workers.protocol.calls import DRIVER_ID, Call, CallSpec, Fault
from workers.protocol.named import Greeting
from workers.protocol.parcel import first_few
from workers.protocol.relaying import RelayedCall, pickled
from workers.snapshot.project import is_of_library

_NOTICES_KEPT = 20
_SILENT_AFTER = 3.0
"""Seconds without an answer, after which a script is taken to be suspended or out of reach."""
_FOR_ITS_OWN_SCRIPT = {r.FindModule, r.ModulesAhead, r.TookModule, r.ImportsFailed, r.CompiledFile}
_FOR_ITS_OWN_SCRIPT |= {r.StateParts, r.LargeValue, r.Variable}
_WITHOUT_A_CLIENT: dict[type, Any] = {
    r.InstalledVersions: {},
    r.VersionsUnlike: {},
    r.EditableProjects: {},
    r.SourceOf: None,
    r.OpenDebugger: False,
    r.Prompt: None,
}
"""Answers for when no script is attached. Other requests wait for one."""


class ClientPeer(LinkedPeer):
    def __init__(self, link: Link, serve: Serve) -> None:
        super().__init__(link, serve)
        self.as_caller = self
        self.process = ""
        self.deposited = 0
        """The snapshot that this script has last left here, for work that it may be about to hand over."""
        self.told_of: weakref.WeakSet[object] = weakref.WeakSet()
        """The silent scripts and the named work that this script has been told hold workers up."""
        self.groups: list[str] = []
        """The groups that this script added without a name."""
        self.running: set[int] = set()
        """The keys of the workers' calls that this script runs."""
        self.silent_since: float | None = None
        """When this script was sent the ping that it has not answered."""
        self._pinged_at = time.monotonic()
        self._overflow: Overflow | None = None

    def send_pieces(self, pieces: Iterable[bytes | memoryview]) -> None:
        """Send data to the script. What workers print waits on disk while it is suspended, or out of reach."""
        if type(pieces) is not tuple or not self.link.congested:
            self._overflow = None
            self.link.send(pieces)
            return
        try:
            if self._overflow is not None and self._overflow.add(*pieces):
                return
        except OSError as error:  # the script loses its calls, but the named work of all scripts goes on
            self.link.reset(error)
            return
        self._overflow = Overflow()
        self._overflow.add(*pieces)
        self.link.send(self._overflow)

    @property
    def is_silent(self) -> bool:
        return self.silent_since is not None and time.monotonic() > self.silent_since + _SILENT_AFTER

    @property
    def is_awaited(self) -> bool:
        """Whether a call or a question, other than the ping, waits for this script."""
        questions = sum(not answer.done() for answer in self._asked.values())
        return bool(self.running) or questions > (self.silent_since is not None)

    def ping(self, pause: float) -> None:
        def answered(answer: asyncio.Future[Any]) -> None:
            if answer.exception() is None:
                self.silent_since = None

        if self.silent_since is None and time.monotonic() > self._pinged_at + pause:
            self.silent_since = self._pinged_at = time.monotonic()
            self.ask(r.Describe(DRIVER_ID)).add_done_callback(answered)

    def run(self, key: int, spec: CallSpec) -> None:
        self.running.add(key)
        self.tell(r.RunCall(key, spec, None))

    def close(self) -> None:
        """Close the session, and tell the workers that have asked this script something that it went."""
        for answer in self._asked.values():
            if not answer.done():
                answer.set_exception(WorkerLost("The script that was to answer has left the cluster."))
        super().close()


class Clients(Peer):
    def __init__(self) -> None:
        super().__init__()
        self.attached: list[ClientPeer] = []
        self.on_join: Callable[[], None] = lambda: None
        self._notices: deque[str] = deque(maxlen=_NOTICES_KEPT)
        self._calls_waiting: list[int] = []
        """The keys of the calls to id 1 whose script is not attached."""
        self._attachments = Changes()
        self._askers: list[Peer] = []
        """The runners that wait for a client to ask."""

    def work_for(self, coordinator: NamedCoordinator, groups: Mapping[str, Group], membership: Membership) -> None:
        self._coordinator, self._groups, self._membership = coordinator, groups, membership
        self.launch_configs = deposits.LaunchConfigs(store := coordinator.named_work.store)
        self.snapshots = deposits.Snapshots(store)

    def log(self, text: str) -> None:
        with contextlib.suppress(OSError):
            print(time.strftime("%Y-%m-%d %H:%M:%S"), text, file=sys.stderr, flush=True)

    # Coming and going

    def attach(self, client: ClientPeer) -> Greeting:
        if client not in self.attached:
            self._bring_in(client)
        return Greeting(self._membership.lease, self._membership.has_had_workers)

    def _bring_in(self, client: ClientPeer) -> None:
        self.attached.append(client)
        for worker in self._membership.workers.values():
            client.tell(r.WorkerJoined(worker.id, worker.host))
            if worker.takes_work:
                client.tell(r.WorkerListed(worker.id, worker.order.group, True))
        while self._notices:
            client.tell(r.Notice(self._notices.popleft()))
        asyncio.get_running_loop().call_later(0, self._attachments.announce)  # after its greeting

    def leave(self, client: ClientPeer) -> None:
        """Detach a script, and stop its calls, except those that `cluster.saved` holds."""
        self.attached.remove(client)
        for call in cast(list[RelayedCall], list(client.calls.values())):
            del call.listeners[0]
            if not call.listeners:
                self._membership.interrupt(call)
        for ref in client.references:
            if isinstance(ref, Kept) and ref.call and ref.call.caller is client:
                if ref.is_inside_another:
                    self._coordinator.services.hand_to(Owners("the call of a saved handle"), ref.call)
                else:
                    self._membership.interrupt(ref.call)
            self._coordinator.serve(client, r.Dropped(ref))
        client.calls.clear()
        client.references.clear()
        for key in client.running:
            self._fail(key, "The script that ran this call has left the cluster.")
        for group in set(client.groups) & self._groups.keys():
            self._coordinator.serve(client, r.ReleaseGroup(group))

    def waiting_for_a_script(self) -> Collection[int | Call]:
        calls = self._coordinator.services.with_driver
        return {*(calls[key] for key in self._calls_waiting), *(asker.id for asker in self._askers)}

    def review(self, ping_pause: float) -> None:
        """Pass on the calls whose script has come, and tell the scripts about workers that wait for another one."""
        waiting, self._calls_waiting = self._calls_waiting, []
        for key in waiting:
            self._run_in_its_script(key)
        for client in self.attached:
            client.ping(min(ping_pause, 1.0) if client.is_awaited else ping_pause)
            if client.is_silent and client.is_awaited:
                text = f"workers wait for another script, {client.process}, which does not answer. Is it suspended?"
                self._tell_once(client, f"{text} Resume it or end it, to free them.")
        for owners in {self._coordinator.services.with_driver[key].caller for key in self._calls_waiting} - {None}:
            text = f"workers wait, since {owners.work} has made a call to id 1 and no script waits for its result."
            self._tell_once(owners, f"{text} Ask for that, or delete it from cluster.saved, to free them.")

    def _tell_once(self, obstacle: object, text: str) -> None:
        for client in self.attached:
            if client is not obstacle and obstacle not in client.told_of:
                client.told_of.add(obstacle)
                client.tell(r.Notice(text))

    # From a client

    def serve(self, client: ClientPeer, request: r.Request) -> asyncio.Future[Any]:
        match request:
            case r.Deposit(needs, parts):
                client.deposited = needs[0][0]
                return _outcome_of(lambda: self.snapshots.add(dict(needs), parts))
            case r.DepositFiles(state, inputs):
                return asyncio.ensure_future(self._coordinator.named_work.files.deposit(client, state, inputs))
            case r.Everywhere():
                done = self._coordinator.serve(client, request)
                done.add_done_callback(lambda _: self.free_unneeded())  # before another worker replays an earlier one
                return done
            case r.OpenGroup():
                return _outcome_of(lambda: self._open_group(client, request))
            case r.CallFinished(key) | r.CallFailed(key):
                client.running.discard(key)
        return self._coordinator.serve(client, request)

    def _open_group(self, client: ClientPeer, request: r.OpenGroup) -> tuple[str, bool]:
        opened = r.OpenGroup(deposits.manager_in(request.manager), *request[1:])
        group, is_new = self._coordinator.serve(client, opened).result()
        client.groups += [group] if request.title is None else []
        if self.launch_configs.put(group, request.manager):
            raise LaunchError(
                f"A package that the group {request.title!r} includes has changed since its workers started. End them"
                " first, with remove_workers or the group's close(), or choose another name."
            )
        return group, is_new

    def free_unneeded(self) -> None:
        """Free what no script and no work needs any more. A finished map's items go with their snapshot."""
        work, replay = self._coordinator.named_work, self._coordinator.replay
        for finished in [one for one in work.maps if one.tally.done == one.work.total and not one.owners.scripts]:
            finished.drop_items()
        work.free_hidden()
        if not work.is_running:
            replay.forget_repeated()
        self.snapshots.keep_only(needed := work.states | replay.states | {one.deposited for one in self.attached})
        work.files.keep_only(needed)

    # From the coordinator

    def tell(self, event: r.Request) -> None:
        match event:
            case r.WorkerPrinted(worker, descriptor, pieces, caller):
                for client in [caller] if caller in self.attached else self.attached:
                    client.tell(r.WorkerPrinted(worker, descriptor, pieces, None))
                return
            case r.RunCall(key):
                return self._run_in_its_script(key)
            case r.Notice(text):
                self.log(text)
                if not self.attached:
                    self._notices.append(text)
            case r.WorkerJoined():
                self.on_join()
            case r.GroupGone(group):
                self.launch_configs.remove(group)
        for client in self.attached:
            client.tell(event)

    def ask(self, request: r.Request) -> asyncio.Future[Any]:
        return self.ask_for(self, request)

    def ask_for(self, asker: Peer, request: r.Request) -> asyncio.Future[Any]:
        call = asker.asking_call
        owner = call.caller if call else asker.as_caller
        caller = owner if owner in self.attached else None
        match request:
            case r.DescribeScript(group):
                return _outcome_of(lambda: self.launch_configs.script_of(self._groups[group].origin))
            case r.IncludedPart(part, group):
                return _outcome_of(
                    lambda: self.launch_configs.included(
                        part, self._groups[group].origin, self._coordinator.services.share
                    )
                )
            case r.CheckIncludes():  # the client did, as it made the launch configuration
                return _outcome_of(lambda: None)
            case r.MayUse(keys) if keys or not self.attached:  # a client that attaches later may
                return _outcome_of(lambda: (True, False, False))
            case r.StateParts(numbers) if numbers[0] in self.snapshots.parts or caller is None:
                return _outcome_of(lambda: first_few(map(self.snapshots.parts.get, numbers)))
            case r.ModulesAhead(name, has) if is_of_library(name) or caller is None:
                return _outcome_of(lambda: deposits.library_ahead(name, set(has)))
            case r.FindModule(name) if is_of_library(name):
                return _outcome_of(lambda: deposits.library_module(name))
            case r.CompiledFile() if self.attached:  # the worker checks that it is the right build
                return (caller or self.attached[-1]).ask(request)
            case _ if type(request) in _FOR_ITS_OWN_SCRIPT:  # another may have other code
                return _outcome_of(lambda: None) if caller is None else caller.ask(request)
            case r.Give(key):
                keepers = self._scripts_of(cast(Kept, HeldValue.with_key(key)).caller)
                return asyncio.ensure_future(_ask_first(keepers, request, "The value was kept in"))
            case r.ReadFiles() | r.Deliver():
                return asyncio.ensure_future(_ask_first(self._scripts_of(owner), request, "The files belong to"))
        return asyncio.ensure_future(self._ask_a_client(asker, request, owner))

    def launching(self, order: Order) -> contextlib.AbstractContextManager[object]:
        group = self._groups.get(order.group)  # a successor rejoins its launches before it has groups
        return self.launch_configs.launching(order, group.origin if group else order.group)

    async def _ask_a_client(self, asker: Peer, request: r.Request, owner: object) -> Any:
        """Ask any script, the work's own first. A silent script thus holds up only its own calls."""
        while True:
            choices = [*self._scripts_of(owner), *reversed(self.attached)]
            if client := next((one for one in choices if one is owner or not one.is_silent), None):
                answer = client.ask(request)
                try:
                    while not answer.done() and (client is owner or not client.is_silent):
                        await asyncio.wait([answer], timeout=1)
                    if answer.done():
                        return answer.result()
                finally:
                    answer.cancel()
            elif type(request) in _WITHOUT_A_CLIENT:
                return _WITHOUT_A_CLIENT[type(request)]
            else:
                self._askers.append(asker)
                try:
                    await self._attachments.until(lambda: not all(one.is_silent for one in self.attached), 1)
                finally:
                    self._askers.remove(asker)

    def _scripts_of(self, caller: object) -> list[ClientPeer]:
        """The scripts that a call belongs to, best first. Replayed set-up has no caller, and belongs to all."""
        own = caller.scripts if isinstance(caller, Owners) else self.attached[::-1] if caller is None else [caller]
        return sorted(
            (one for one in cast(list[ClientPeer], own) if one in self.attached), key=lambda one: one.is_silent
        )

    def _run_in_its_script(self, key: int) -> None:
        call = self._coordinator.services.with_driver[key]
        if scripts := self._scripts_of(call.caller):
            scripts[0].run(key, call.spec)
        elif call.caller is None or (isinstance(call.caller, Owners) and not call.caller.is_deleted):
            self._calls_waiting.append(key)
        else:
            self._fail(key, "The script that this call to id 1 is meant for has left the cluster.")

    def _fail(self, key: int, why: str) -> None:
        self._coordinator.serve(self, r.CallFailed(key, pickled(WorkerLost(why)), int(Fault.FINAL), -1))


async def _ask_first(scripts: list[ClientPeer], request: r.Request, subject: str) -> Any:
    if not scripts:
        raise WorkerLost(f"{subject} a script that has left the cluster.")
    return await scripts[0].ask(request)


def _outcome_of(work: Callable[[], object]) -> asyncio.Future[Any]:
    answer = asyncio.get_running_loop().create_future()
    try:
        answer.set_result(work())
    except Exception as error:
        answer.set_exception(error)
    return answer
