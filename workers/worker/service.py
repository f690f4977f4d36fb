"""A runner's current call, and the runner as a client: nested calls, handles, channels and checkpoints."""

import contextlib
import functools
import os
import socket
import sys
import weakref
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

from workers import cpython
from workers.client.base import Client, Reply
from workers.client.session import ServiceLane
from workers.client.state import pending_of, waits_of
from workers.errors import WorkersError
from workers.observe import reports
from workers.protocol import messages, requests
from workers.protocol.calls import Call, Fault
from workers.protocol.parcel import Payload, Ref
from workers.serialize import buffers, caches, classes, lookups, streams
from workers.serialize.by_value import Namespace
from workers.serialize.homes import Home
from workers.snapshot.entering.follower import Follower
from workers.threads import in_background
from workers.worker import board, file_reads, stacks
from workers.worker.board import Cells
from workers.worker.running import Checkpoint, Inline, Running, current_call
from workers.worker.system import family

if TYPE_CHECKING:
    from workers.snapshot.entering.placing import IncludedFiles
    from workers.worker.channel_line import ChannelRoute

# Running calls in their snapshots: what a runner and a job have in common.


class FollowingCall(Running):
    follower: Follower | None = None
    """What takes this process into the script's snapshots. None until it has been told where it was launched from."""
    files: "IncludedFiles | None" = None
    group = ""
    _hooks_run = 0

    def __init__(self, place: str, cells: Cells | None, namespace: Namespace | None) -> None:
        super().__init__(place, cells, namespace)
        if namespace is not None:
            if (watching := sys.modules.get("workers.snapshot.taking.watcher")) is not None:
                watching.watcher.stop()
            streams.begin_running_calls()
            # Any other child would run the driver's script again, and lack the functions that came by value.
            cpython.fork_by_default()

    def follow_with(self, follower: Follower) -> None:
        self.follower, follower.on_change = follower, self.functions.clear

    def enter_state(self, number: int) -> None:
        if (follower := self.follower) is None:
            return
        if number != self.state:
            self.state = 0  # an interrupt may stop it half way
            follower.follow(number)
            self.state = number
        if follower.main_globals and self.namespace is not None:
            self.namespace.bind(follower.main_globals)
        if follower.lasting and self.namespace is not None:
            self.namespace.refresh(follower.lasting)
        if self.files is not None:
            self.files.enter(follower.manifest.files.get(self.group, {}))

    def start_afresh(self, modules: Collection[str]) -> None:
        """Forget what calls have kept in modules and caches, and import these modules anew."""
        caches.kept.clear()
        if self.follower is not None and (number := self.state):
            self.follower.reset(modules)
            self.state = 0
            self.enter_state(number)

    def note_imports(self) -> None:
        if self._hooks_run != classes.hooks_run:  # the script's modules already show what those did there
            self._hooks_run = classes.hooks_run
            self.start_afresh(())
        if self.follower is not None:
            self.follower.catch_up()
            self.follower.additions.check()

    def end_children(self, since: float) -> None:
        if self.is_supervised:
            family.kill_descendants(os.getppid(), since=since)

    def save_checkpoint(self, checkpoint: Checkpoint) -> None:
        super().save_checkpoint(checkpoint._replace(reads=file_reads.so_far() if file_reads.is_in_item else ()))

    def load_checkpoint(self) -> Checkpoint:
        checkpoint = super().load_checkpoint()
        file_reads.read_elsewhere.extend(checkpoint.reads if file_reads.is_in_item else ())
        return checkpoint

    def may_replace(self, home: Home) -> bool:
        return self.follower is None or not self.follower.has_its_own(home)

    def changed_module_data(self) -> str:
        return self.follower.changed_in_place() if self.follower else ""

    def report_draws(self, tokens: list[str]) -> None:
        reports.send({"kind": "drew", "generators": tokens})

    def leave(self) -> None:
        super().leave()
        if self.follower is not None:
            self.follower.additions.note()
        if self.files is not None:
            self.files.leave()

    def note_error(self, error: BaseException) -> None:
        notes: list[str] = []
        if isinstance(error, ValueError | TypeError) and "read-only" in str(error):
            notes += map(buffers.READ_ONLY_ADVICE.format, sorted(buffers.copied))
        if lookups.may_have_failed(error, self.looks_up_names):
            notes.append(lookups.ADVICE)
        if notes := [note for note in notes if note not in getattr(error, "__notes__", ())]:
            vars(error).setdefault("__notes__", []).extend(notes)  # even if it is frozen


# A runner as a client: its nested calls, handles, channels and checkpoints.


class RunnerClient(Client):
    def __init__(self, sock: socket.socket, cells: board.Cells) -> None:
        self.my_id, self._cells = 0, cells
        self._origin: tuple[float, weakref.ref[Ref]] | None = None
        """The latest origin, as (the ticket of the call that it stands for, its ref)."""
        self.direct_line: socket.socket | None = None
        """The socket on which a coordinator on the same machine sends calls that need no watching."""
        self.session = ServiceLane(sock, self)
        self.session.ticket = lambda: int(cells[board.STARTED])

    def submit(self, call: Call) -> None:
        key, outer, ticket = id(call), current_call(), self._cells[board.STARTED]
        self.session.calls[key] = call
        call.starting(0)

        def undo(how: int) -> None:
            self.tell(requests.RanInline(key))
            if how not in (requests.QUEUED, requests.OFFERED):
                self.session.calls.pop(key, None)

        spec = file_reads.traced(call) if file_reads.is_traced() else call.spec
        if (how := self.ask(requests.Submit(key, spec), undo)) == requests.QUEUED:
            return
        if how == requests.OFFERED:
            pending_of(self).offer(call, ticket)
            return
        assert outer is not None
        self.session.calls.pop(key, None)
        inline = Inline(outer.place, outer.namespace)
        try:
            in_background(inline.run, call, self.my_id) if how == requests.RUN_ON_THREAD else inline.run(
                call, self.my_id
            )
        finally:
            if call.spec.flags & messages.BATCH:  # asked, since a crash from here on is no longer the batch's
                self.ask(requests.RanInline(key))

    def origin(self) -> Ref:
        ticket, latest = self._cells[board.STARTED], self._origin
        if latest is not None and latest[0] == ticket and (known := latest[1]()) is not None:
            return known
        origin: Ref = self.ask(requests.MarkOrigin())
        self._origin = ticket, weakref.ref(origin)
        return origin

    def run_offered(self, call: Call) -> bool:
        def undo(withdrawn: bool) -> None:
            if withdrawn:
                self.session.calls.pop(id(call), None)
                call.failed(WorkersError("The call was interrupted."), Fault.FINAL, 0)

        # Inside a later call, this process may be in another of the driver's states.
        is_offered = pending_of(self).offered_within(call) == self._cells[board.STARTED]
        if not (is_offered and self.ask(requests.Withdraw(id(call)), undo)):
            return False
        self.session.calls.pop(id(call), None)
        pending_of(self).end_offer(call)
        waits_of(self).note_blocked(False)
        self.waiting_for(())
        outer = current_call()
        assert outer is not None
        Inline(outer.place, outer.namespace).run(call, self.my_id)
        return True

    def hear(self, event: requests.Request) -> None:
        self.answer(event) if isinstance(event, requests.EndBeside) else super().hear(event)

    def answer(self, request: requests.Request) -> Any:
        if isinstance(request, requests.RunBeside | requests.EndBeside):
            from workers.worker import holding

            return holding.answer(request)
        if isinstance(request, requests.OfferShared | requests.OfferKept | requests.EndOffer):
            from workers.client.transfers import transfer_server  # most runners never hold anything for another

            return transfer_server.answer(self, request)
        return stacks.of_main_thread() if isinstance(request, requests.GiveStack) else super().answer(request)

    def may_cancel(self, call: Call) -> bool:
        return False

    def send(self, reply: Reply | None, request: requests.Request) -> None:
        self.session.send(reply, request)

    def exchange(self, reply: Reply, request: requests.Put | requests.Take) -> None:
        # The write of a large item could block, and signal handlers would have to wait for it.
        if request.on_main_thread and (isinstance(request, requests.Take) or isinstance(request.item, bytes)):
            self._channel_route.exchange(reply, request)
        else:
            self.send(reply, request)

    @functools.cached_property
    def _channel_route(self) -> "ChannelRoute":
        from workers.worker.channel_line import ChannelRoute  # most runners never use a channel

        return ChannelRoute(self, self.session)

    def abandon(self, reply: Reply) -> None:
        self.session.abandon(reply)


class RunnerCall(FollowingCall):
    is_supervised = True

    def __init__(self, client: RunnerClient, cells: board.Cells, namespace: Namespace) -> None:
        super().__init__("a new worker", cells, namespace)
        self._client = client

    def take_holdings(self) -> None:
        from workers.worker import holding  # most calls have no needs

        self.on_leaving.append((undo := contextlib.ExitStack()).close)
        undo.enter_context(holding.entered(self, self._client))

    def tell_reads(self, reads: Sequence[Any]) -> None:
        self._client.ask(requests.TellReads(reads))  # asked, so that it reaches the caller before the result does

    def store_checkpoint(self, item: int, payload: Payload) -> None:
        self._client.ask(requests.SaveCheckpoint(item, payload))
