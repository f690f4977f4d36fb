"""A runner as a client: its nested calls, handles, channels and checkpoints."""

import socket
import weakref
from typing import Any

from workers.client.base import Client, Reply
from workers.client.session import Session
from workers.errors import WorkersError
from workers.execution import board
from workers.execution.running import Inline, current_call
from workers.node import stacks
from workers.protocol import messages, requests
from workers.protocol.calls import Call, Fault
from workers.protocol.parcel import Payload, Ref
from workers.serialize.by_value import Namespace
from workers.state.calls import FollowingCall
from workers.threads import in_background, on_main_thread


class RunnerClient(Client):
    def __init__(self, sock: socket.socket, cells: board.Cells) -> None:
        super().__init__()
        self.my_id, self._cells = 0, cells
        self._origin: tuple[float, weakref.ref[Ref]] | None = None
        """The latest, after the ticket of the call that it stands for."""
        self.direct_line: socket.socket | None = None
        """On which a coordinator on the same machine sends calls that need no watching."""
        self.session = Session(sock, self)

    def submit(self, call: Call) -> None:
        key, outer, ticket = id(call), current_call(), self._cells[board.STARTED]
        self.session.calls[key] = call
        call.starting(0)

        def undo(how: int) -> None:
            self.tell(requests.RanInline(key))
            if how not in (requests.QUEUED, requests.OFFERED):
                self.session.calls.pop(key, None)

        if (how := self.ask(requests.Submit(key, call.spec), undo)) == requests.QUEUED:
            return
        if how == requests.OFFERED:
            self.offered[call] = ticket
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
        if self.offered.get(call) != self._cells[board.STARTED] or not self.ask(requests.Withdraw(id(call)), undo):
            return False
        self.session.calls.pop(id(call), None)
        self.offered.pop(call, None)
        self.is_blocked &= not on_main_thread()
        self.waiting_for(())
        outer = current_call()
        assert outer is not None
        Inline(outer.place, outer.namespace).run(call, self.my_id)
        return True

    def answer(self, request: requests.Request) -> Any:
        if isinstance(request, requests.OfferShared | requests.OfferKept | requests.EndOffer):
            from workers.node.transfers.port import port  # most runners never hold anything for another

            return port.answer(self, request)
        return stacks.of_main_thread() if isinstance(request, requests.GiveStack) else super().answer(request)

    def may_cancel(self, call: Call) -> bool:
        return False

    def send(self, reply: Reply | None, request: requests.Request) -> None:
        self.session.send(reply, request)

    def abandon(self, reply: Reply) -> None:
        self.session.abandon(reply)


class RunnerCall(FollowingCall):
    def __init__(self, client: RunnerClient, cells: board.Cells, namespace: Namespace) -> None:
        super().__init__("a new worker", cells, namespace)
        self._client = client

    def store_checkpoint(self, item: int, payload: Payload) -> None:
        self._client.ask(requests.SaveCheckpoint(int(self.cells[board.STARTED]), item, payload))
