"""A runner as a client: its nested calls, handles, channels and checkpoints."""

import socket
from typing import Any

from workers.client.base import Client, Reply
from workers.client.session import Session
from workers.execution import board
from workers.execution.running import Inline, current_call
from workers.node import stacks
from workers.protocol import messages, requests
from workers.protocol.calls import Call
from workers.protocol.parcel import Payload
from workers.serialize.by_value import Namespace
from workers.state.calls import FollowingCall
from workers.threads import in_background


class RunnerClient(Client):
    def __init__(self, sock: socket.socket) -> None:
        super().__init__()
        self.my_id = 0
        self.direct_line: socket.socket | None = None
        """On which a coordinator on the same machine sends calls that need no watching."""
        self.session = Session(sock, self)

    def submit(self, call: Call) -> None:
        key, outer = id(call), current_call()
        self.session.calls[key] = call
        call.starting(0)

        def undo(how: int) -> None:
            self.tell(requests.RanInline(key))
            if how != requests.QUEUED:
                self.session.calls.pop(key, None)

        if (how := self.ask(requests.Submit(key, call.spec), undo)) == requests.QUEUED:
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
