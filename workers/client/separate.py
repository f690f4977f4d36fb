"""An ordinary cluster whose coordinator is a process of its own. The tests use it, to keep the two truly apart."""

import os
import pickle
import socket
import subprocess
import sys
from typing import Any

import cloudpickle

from workers.client.base import Reply
from workers.client.output import Output
from workers.client.session import Session
from workers.client.session_driver import SessionDriver
from workers.coordinator import descriptors
from workers.coordinator.coordinator import Settings
from workers.protocol import requests

_PROGRAM = "import sys; sys.path[:] = sys.argv[1:]; from workers.coordinator.process import main; main()"


class SeparateDriver(SessionDriver):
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

    def _end_coordinator(self) -> None:
        self.send(ended := Reply(), requests.Shutdown())
        self.closed = "This cluster is closed."
        ended.wait()
        self._socket.shutdown(socket.SHUT_RDWR)
        self.process.wait()
        self._socket.close()

    def _let_go_of_sockets(self) -> None:
        descriptors.disown([self._socket.fileno()])
