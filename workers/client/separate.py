"""A driver whose coordinator is a process of its own. For now the tests use it, to keep the two truly apart."""

import os
import pickle
import socket
import subprocess
import sys
from typing import Any

import cloudpickle

from workers.client.base import Reply
from workers.client.driver import Driver
from workers.client.output import Output
from workers.client.session import Session
from workers.coordinator import descriptors
from workers.coordinator.coordinator import Settings
from workers.errors import WorkersError
from workers.protocol import requests
from workers.protocol.calls import Call

_PROGRAM = "import sys; sys.path[:] = sys.argv[1:]; from workers.coordinator.process import main; main()"


class SeparateDriver(Driver):
    def __init__(self, output: Output, settings: Settings) -> None:
        super().__init__(output)
        self._socket, far = socket.socketpair()
        with far:
            argv, env = [sys.executable, "-c", _PROGRAM, *sys.path], os.environ | {"WORKERS_PATIENCE": ""}
            self.process = subprocess.Popen(
                argv, stdin=subprocess.PIPE, pass_fds=[far.fileno()], env=env, start_new_session=True
            )
            assert self.process.stdin is not None
            with self.process.stdin:
                pickle.dump((far.fileno(), settings), self.process.stdin)
        self._session = Session(self._socket, self)

    def manager_to_send(self, manager: Any) -> Any:
        return cloudpickle.dumps(manager)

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

    def _end_coordinator(self) -> None:
        self.send(ended := Reply(), requests.Shutdown())
        self.closed = "This cluster is closed."
        ended.wait()
        self._socket.shutdown(socket.SHUT_RDWR)
        self.process.wait()
        self._socket.close()

    def _let_go_of_sockets(self) -> None:
        descriptors.disown([self._socket.fileno()])
