"""A driver whose coordinator is another process."""

from workers.client.base import Reply
from workers.client.driver import Driver
from workers.client.session import Session
from workers.errors import WorkersError
from workers.protocol import requests
from workers.protocol.calls import Call


class SessionDriver(Driver):
    _session: Session

    def send(self, reply: Reply | None, request: requests.Request) -> None:
        if not self.closed:
            self._session.send(reply, request)
        elif reply is not None:
            raise WorkersError(self.closed)

    def abandon(self, reply: Reply) -> None:
        self._session.abandon(reply)

    def may_cancel(self, call: Call) -> bool:
        if id(call) not in self._session.calls:  # it is the driver's own to run
            return True
        if withdrawn := bool(self.ask(requests.Withdraw(id(call)))):
            self._session.calls.pop(id(call), None)
        return withdrawn

    def _pass_on(self, call: Call) -> None:
        self._session.calls[id(call)] = call
        self._session.send(None, requests.Submit(id(call), call.spec))
